"""Stage an edge list with its node and graph tables: the order of the steps, and the notes on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from distgp.errors import InputError
from distgp.formats.manifest import FeatureEncoder, FeatureSpace, Labels, Manifest, Reading, Relation, TextModel
from distgp.ingest.chunks import StagedTable, infer_labels, row_numbers
from distgp.ingest.features import check_new_categories, cut_note, embed_slice, feature_names, fit_encoder
from distgp.ingest.inputs import ACTIVE, EDGE_INPUTS, NODE_INPUTS
from distgp.ingest.labels import describe_labels
from distgp.ingest.like import ShardJob
from distgp.ingest.matrices import stage_matrix
from distgp.ingest.sources.ids import IdScheme, NodeIndex, StoredIds, build_index, stage_collection
from distgp.ingest.sources.slices import (
    EdgeColumns,
    EdgeTimes,
    check_rows,
    convert_edges,
    edge_times,
    feature_nodes,
    hash_nodes,
    label_nodes,
    mark_kinds,
    review_columns,
    text_nodes,
)
from distgp.ingest.steps import StagedGraph, StepRunner, check_size
from distgp.io.location import Location
from distgp.log import counted
from distgp.tables.names import listing
from distgp.tables.table import lookalikes
from distgp.text import check_installed, text_width


@dataclass
class _FeatureLayout:
    """The feature vector of the nodes or of the edges, as tables add their columns to it."""

    width: int = 0
    names: list[str] | None = field(default_factory=list)
    text_model: str | None = None
    descriptions: list[str] = field(default_factory=list)
    #: The store's feature space, if an append gives no features.
    stored: FeatureSpace | None = None

    def add(self, width: int, names: list[str] | None, description: str) -> None:
        self.width += width
        self.names = None if self.names is None or names is None else self.names + names
        self.descriptions.append(description)

    def space(self) -> FeatureSpace | None:
        if self.text_model:
            return FeatureSpace(width=self.width, origin="text", text_model=self.text_model)
        return FeatureSpace(width=self.width, names=self.names) if self.width else None


class TableConverter:
    """Turns staged tables of edges, nodes and graphs into slices."""

    def __init__(self, steps: StepRunner, tables: list[StagedTable], job: ShardJob, first_id: int) -> None:
        """Prepare to convert `tables`. If the node tables have no ids, their rows count from `first_id`."""
        self.steps = steps
        self.job = job
        self.settings = job.settings
        self.dtype = job.options.dtype
        self.first = first_id
        self.edge_tables = [staged for staged in tables if staged.what in EDGE_INPUTS]
        self.node_tables = [staged for staged in tables if staged.what in NODE_INPUTS]
        self.graph_table = next((staged for staged in tables if staged.what == "graphs"), None)
        self.encoders = {staged.what: staged.roles.encoder for staged in tables if staged.roles.encoder}
        self.notes = [note for staged in tables for note in staged.notes]
        #: The number of nodes that a table or a matrix lists.
        self.listed = 0
        self.kind_features: int | None = None
        self.text_model: TextModel | None = None
        self.node_slices: list[str] = []
        self.node_features = _FeatureLayout()
        self.edge_features = _FeatureLayout()
        self.labels: Labels = {"node": [], "edge": [], "graph": []}

    def run(self, source: str, matrix: Any) -> StagedGraph:
        """Write all slices. `matrix` is a file or an array of node features, or None."""
        index = self._nodes(source, matrix)
        graphs = self._graphs(index)
        label_slices = self._node_labels(index)
        if self.job.stored and not self.listed and not graphs:
            self._blank_features(index, self.job.stored)
        else:
            self._node_features(index, label_slices)
        if self.settings.time and graphs:
            raise InputError(f"{source}: is a collection of graphs, and --time is for a single one. Leave it out.")
        if times := edge_times(self.steps, self.edge_tables[0], self.job):
            self.notes += times.notes
            self.node_slices += self.steps.map("Hashing ids", hash_nodes, index.slices)
        edge_slices, edges = self._edges(index, graphs > 0, times)
        weighted = "weight" in self.edge_tables[0].roles.columns
        symmetric = not (self.settings.directed or self.settings.kinds)
        relation = Relation(name="edge", symmetric=symmetric, width=weighted + self.edge_features.width)
        for level, features in (("Node", self.node_features), ("Edge", self.edge_features)):
            if features.width:
                self.notes.append(f"{level} features ({features.width:,}): {'; '.join(features.descriptions)}.")
        return StagedGraph(
            source=source,
            nodes=index.nodes,
            edges=edges,
            graphs=graphs,
            node_slices=self.node_slices,
            edge_slices=edge_slices,
            node_features=self.node_features.stored or self.node_features.space(),
            edge_features=self.edge_features.space(),
            labels=self.labels,
            directed=bool(self.settings.directed),
            weighted=weighted,
            kinds=self.settings.kinds,
            notes=self.notes + describe_labels(self.labels),
            relations=[relation] if times else [],
            dated=times.written.style != "numbers" if times else None,
            reading=Reading(
                encoders=self.encoders,
                open_kinds=index.open_kinds,
                kind_features=self.kind_features,
                time_format=times.written if times else None,
                text_model=self.text_model,
            ),
            listed=self.listed,
            marks_held_out=len(self.edge_tables) > 1 or self.settings.hold_out_after is not None,
        )

    def _nodes(self, source: str, matrix: Any) -> NodeIndex:
        """Find the table that lists the nodes, and number them. Rows without ids are the nodes 0, 1, 2 and so on."""
        node_list = next((t for t in self.node_tables if t.what != "labels" or not t.roles.id_columns), None)
        if matrix is None:
            return self._index(source, node_list)
        name = str(matrix) if isinstance(matrix, Location) else "the feature matrix"
        run = self.steps.one if isinstance(matrix, Location) else self.steps.here
        self.node_slices, rows, width = run(stage_matrix, matrix, self.dtype, self.settings.missing)
        self.node_features.add(width, None, f"the rows of {name}, in the nodes' order")
        if node_list is None or node_list.what != "nodes":
            if self.settings.kinds:
                raise InputError(f"{name}: with --kinds, its rows need a --nodes table to name them.")
            node_list = row_numbers(self.steps, name, rows)
        index = self._index(source, node_list)
        if rows != node_list.rows:
            where = index.node_list
            raise InputError(f"{name}: has {rows:,} rows, but {where} has {node_list.rows:,}. Make them agree.")
        return index

    def _index(self, source: str, node_list: StagedTable | None) -> NodeIndex:
        """Number the nodes, and check that the node tables agree."""
        tables = [t for t in (*self.node_tables, *self.edge_tables) if t is not node_list and t.roles.id_columns]
        where = ""
        if node_list:
            tables.insert(0, node_list)
            where = (
                node_list.name
                if node_list.roles.id_columns
                else f"{node_list.name} ({self.first}, {self.first + 1}, {self.first + 2} ... for its rows)"
            )
            self.listed = node_list.rows
        integers = all(chunk.integer_ids for staged in tables for chunk in staged.chunks)
        stored = StoredIds(self.job.appends_to) if self.job.appends_to else None
        if stored and not stored.store.manifest.graphs:
            where = " or ".join(filter(None, [where, "the store"]))
            integers = integers and stored.are_integers
        are_in_graphs = all("graph" in staged.roles.columns for staged in tables)
        scheme = IdScheme(integers, self.settings.kinds, are_in_graphs, self.first)
        index = self.steps.one(build_index, scheme, node_list, tables, self.settings.unknown == "add", stored)
        index = index.model_copy(update={"node_list": where, "strict": self.settings.unknown == "error"})
        check_size(source, index.nodes, 0)
        self.node_slices += index.slices
        if index.qualified:
            self.notes.append('Ids repeat across graphs, so a node is called "graph/id".')
        listed = node_list.rows if node_list else index.nodes
        for staged in self.node_tables:
            covered = self.steps.one(check_rows, staged, index, listed)
            if staged.what == "features" and covered < listed and self.settings.missing == "error":
                raise InputError(
                    f"{staged.name}: has no row for {listed - covered:,} of the nodes in {where}. "
                    "Add them, or pass --missing zero."
                )
        if node_list and index.nodes > listed:
            self.notes.append(f"{index.nodes - listed:,} nodes are not in {node_list.name}, and take nothing from it.")
        return index

    def _graphs(self, index: NodeIndex) -> int:
        """Stage the graphs of a collection and return their number, or return 0 for a single graph."""
        members = [staged for staged in (*self.node_tables, *self.edge_tables) if "graph" in staged.roles.columns]
        if self.graph_table:
            if not members or "graph" not in self.graph_table.roles.columns:
                raise InputError(
                    f'{self.graph_table.name}: it and the node table both need a column "graph". '
                    "Name it with --graph; or, for SMILES, leave out --edges."
                )
            self.labels["graph"] = infer_labels([self.graph_table], self.job.label_typing, "graph")
        if not members:
            return 0
        return self.steps.one(stage_collection, index, members, self.graph_table, self.labels["graph"])

    def _embed(self, slices: Sequence[str], staged: StagedTable, features: _FeatureLayout, column: str) -> list[str]:
        check_installed(staged.name, staged.roles.columns["text"])
        self.text_model = model = self.text_model or self.job.text_model(self.steps)
        done = self.steps.map("Embedding text", embed_slice, slices, model, column, self.dtype)
        features.text_model = str(model)
        features.add(text_width(model), None, f'"{staged.roles.columns["text"]}" embedded by {model}')
        if cut := sum(count for _, count in done):
            self.notes.append(cut_note(staged.name, cut))
        return [name for name, _ in done]

    def _encoder(
        self, staged: StagedTable, index: NodeIndex, features: _FeatureLayout, label_slices: Sequence[str] = ()
    ) -> tuple[FeatureEncoder, bool]:
        """Return how a table's feature columns are encoded, and whether its text is embedded."""
        if not staged.roles.features and not {"text", "weight"} & staged.roles.columns.keys():
            return FeatureEncoder(), False
        if (like := self.job.like) and (encoder := staged.roles.encoder):
            if self.job.appends_to:
                self.notes += check_new_categories(self.steps, staged, encoder)
            space = like.edge_features if staged.what in EDGE_INPUTS else like.node_features
            embeds = "text" in staged.roles.columns and bool(space and space.text_model and staged.rows)
        else:
            reviewed = staged, index, self.labels, label_slices, self.settings.time is not None
            chosen, embeds, notes = self.steps.one(review_columns, *reviewed)
            if chosen and self.settings.missing == "mean" and "time" in staged.roles.columns:
                raise InputError(f"{staged.name}: --missing mean would carry later rows into earlier ones. Use zero.")
            encoder = fit_encoder(self.steps, staged, chosen, self.settings.missing)
            self.encoders[staged.what] = encoder
            self.notes += notes
        for column in encoder.columns:
            self.notes += lookalikes(list(column.words), f'in "{column.name}", the categories')
            if words := column.blank_words:
                self.notes.append(f'Warning: among the numbers in "{column.name}", {listing(words)} count as blank.')
        check_size(staged.name, index.nodes, features.width + encoder.width)
        if encoder.width:
            used = [column.name for column in encoder.columns]
            description = f"{listing(used, whole=not used[-1][-1].isdecimal())} of {staged.name}"
            if categorical := [column.name for column in encoder.columns if column.words and column.name != ACTIVE]:
                description += f" (one-hot: {listing(categorical, whole=True)})"
            features.add(encoder.width, feature_names(encoder), description)
        return encoder, embeds

    def _node_labels(self, index: NodeIndex) -> list[str]:
        labels = self.labels["node"]
        slices: list[str] = []
        for staged in self.node_tables:
            if own := infer_labels([staged], self.job.label_typing, "node"):
                shared = staged.roles, index, own, len(labels)
                slices += self.steps.map("Reading labels", label_nodes, staged.chunks, *shared)
                labels += own
        if len({label.name for label in labels}) < len(labels):
            raise InputError(
                f"{self.node_tables[-1].name}: another node table has a label of the same name. "
                "Leave one out, as with --ignore nodes:label."
            )
        self.node_slices += slices
        return slices

    def _node_features(self, index: NodeIndex, label_slices: Sequence[str]) -> None:
        features = self.node_features
        with_text = None
        for staged in self.node_tables:
            offset = features.width
            encoder, embeds = self._encoder(staged, index, features, label_slices)
            if embeds:
                with_text = staged
            chunks = staged.chunks if encoder.width else []
            shared = staged.roles, index, encoder, self.dtype, offset
            self.node_slices += chain(*self.steps.map("Reading features", feature_nodes, chunks, *shared))
        if self.settings.kinds and features.width:
            self._mark_kinds(index, features.width)
            features.add(2, [f"kind={kind}" for kind in self.settings.kinds], "the node's kind")
        if with_text:
            texts = self.steps.map("Reading text", text_nodes, with_text.chunks, with_text.roles, index)
            self.node_slices += self._embed(list(chain(*texts)), with_text, features, f"x_{features.width}")

    def _mark_kinds(self, index: NodeIndex, offset: int) -> None:
        self.kind_features = offset
        marking = self.settings.kinds, self.dtype, offset
        self.node_slices += self.steps.map("Marking kinds", mark_kinds, index.slices, *marking)

    def _blank_features(self, index: NodeIndex, manifest: Manifest) -> None:
        """Give blank features to the new nodes of an append that has no node table."""
        space = manifest.node_features
        if space.origin == "degree":
            return
        self.node_features.stored = space
        if self.settings.kinds and (offset := manifest.reading.kind_features):
            self._mark_kinds(index, offset)

    def _edges(self, index: NodeIndex, collection: bool, times: EdgeTimes | None) -> tuple[list[str], int]:
        """Write the edge slices, and return them with their total number of rows."""
        main, *held_out = self.edge_tables
        labelled = [staged for staged in held_out if staged.roles.labels]
        for staged in labelled:
            if len(staged.roles.labels) != len(main.roles.labels):
                raise InputError(f"{staged.name}: has other label columns than {main.name}. Make them agree.")
        self.labels["edge"] = infer_labels([main, *labelled], self.job.label_typing, "edge")
        encoder, embeds = self._encoder(main, index, self.edge_features)
        has_seen_rows = any(chunk.seen_until >= 0 for chunk in main.chunks)
        weighted = "weight" in main.roles.columns
        labels = self.labels["edge"]
        plan = EdgeColumns(weighted, encoder, self.dtype, embeds, labels, collection, times, has_seen_rows)
        sizes: dict[str, int] = {}
        for staged in self.edge_tables:
            shared = staged.roles, index, plan, staged.what == "hold_out"
            sizes.update(chain(*self.steps.map("Reading edges", convert_edges, staged.chunks, *shared)))
        slices = self._embed(list(sizes), main, self.edge_features, "x") if embeds else list(sizes)
        rows = sum(sizes.values())
        if unknown := index.unknown:
            skipped = sum(staged.rows for staged in self.edge_tables) - rows
            self.notes.append(f"Skipped {counted(unknown, 'unknown id')} and {counted(skipped, 'edge row')}.")
        return slices, rows
