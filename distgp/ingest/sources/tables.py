"""From the user's tables to slices: the order of the steps, and what is said about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distgp.errors import InputError
from distgp.ingest.columns.chunks import StagedTable, infer_labels, row_numbers, stage_table
from distgp.ingest.columns.features import FeatureEncoder, fit_encoder
from distgp.ingest.columns.flags import flag_names
from distgp.ingest.columns.labels import describe_labels
from distgp.ingest.columns.roles import assign_roles
from distgp.ingest.inputs import open_inputs
from distgp.ingest.outline import Dtype, StagedGraph, check_size
from distgp.ingest.request import EDGE_INPUTS, INPUTS, NODE_INPUTS, Request
from distgp.ingest.sources import convert, text
from distgp.ingest.sources.collection import stage_collection
from distgp.ingest.sources.convert import Context, EdgeColumns
from distgp.ingest.sources.ids import IdScheme, build_index
from distgp.ingest.sources.matrices import matrix_source, stage_matrix
from distgp.ingest.sources.molecules import stage_molecules
from distgp.ingest.steps import Steps
from distgp.io.location import Location
from distgp.log import counted
from distgp.store.manifest import FeatureSpace, LabelColumn
from distgp.tables import names
from distgp.tables.sniff import Hints


@dataclass
class _Features:
    """The features of one level, as they are lined up."""

    width: int = 0
    names: list[str] | None = field(default_factory=list)
    text_model: str | None = None
    described: list[str] = field(default_factory=list)

    def add(self, width: int, names: list[str] | None, description: str) -> None:
        self.width += width
        self.names = None if self.names is None or names is None else self.names + names
        self.described.append(description)

    def add_encoder(self, encoding: FeatureEncoder, staged: StagedTable) -> None:
        parts = [feature.names for feature in encoding.features]
        spelled = [name for part in parts for name in part or []]
        numbered = any(names.is_unnamed(feature.column) for feature in encoding.features)
        columns = names.listing([feature.column for feature in encoding.features])
        categorical = [feature.column for feature in encoding.features if feature.kind == "category"]
        one_hot = f" (one-hot: {names.listing(categorical)})" if categorical else ""
        self.add(encoding.width, None if None in parts or numbered else spelled, f"{columns} of {staged.name}{one_hot}")

    def space(self) -> FeatureSpace | None:
        if not self.width:
            return None
        if self.text_model:
            return FeatureSpace(width=self.width, origin="text", text_model=self.text_model)
        return FeatureSpace(width=self.width, names=self.names)

    def notes(self, level: str) -> list[str]:
        return [f"{level} features ({self.width:,}): {'; '.join(self.described)}."] if self.width else []


class Tables:
    """The user's tables, opened and with their columns' roles settled."""

    def __init__(self, request: Request, dtype: Dtype, name: str | None) -> None:
        self.options, self.dtype = request.options, dtype
        self.matrix = None if request.features is None else matrix_source(request.features)
        given = {what: [getattr(request, what)] for what in INPUTS} | {"hold_out": request.hold_out or []}
        if self.matrix is not None:
            del given["features"]
        if request.edges is None and (other := [what for what in INPUTS[:-1] if getattr(request, what) is not None]):
            raise InputError(f"--{other[0].replace('_', '-')} needs --edges.")
        sources = [(source, what) for what in given for source in given[what] if source is not None]
        self.inputs = open_inputs(sources, Hints(request.header, request.encoding, flag_names(self.options)))
        self.roles = assign_roles(self.options, self.inputs)
        self.name = name or self.inputs[0].name
        self.text_model = text.model_source(request.text_model) if self.embeds else ""
        if request.edges is None and "smiles" not in self.roles[0].columns:
            raise InputError(f'{self.name}: has no column "smiles". Name it with --smiles, or give --edges too.')

    @property
    def embeds(self) -> bool:
        return any("text" in roles.columns for roles in self.roles)

    @property
    def files(self) -> list[Location]:
        return [
            *(file for table in self.inputs for file in table.files),
            *([self.matrix] if isinstance(self.matrix, Location) else []),
        ]

    def stage(self, steps: Steps) -> StagedGraph:
        pairs = enumerate(zip(self.inputs, self.roles, strict=True))
        staged = [stage_table(steps, f"table{index}", table, roles) for index, (table, roles) in pairs]
        if staged[0].what == "graphs":
            return stage_molecules(steps, self.name, staged[0], self.dtype, self.options.label_type)
        return _Staging(self, steps, staged).outline()


class _Staging:
    def __init__(self, tables: Tables, steps: Steps, staged: Sequence[StagedTable]) -> None:
        self.tables, self.steps, self.options = tables, steps, tables.options
        self.edges = [table for table in staged if table.what in EDGE_INPUTS]
        self.nodes = [table for table in staged if table.what in NODE_INPUTS]
        self.graphs = next((table for table in staged if table.what == "graphs"), None)
        self.notes = [note for table in staged for note in table.notes]
        self.node_slices: list[str] = []
        self.features = _Features()

    def _matrix(self) -> int | None:
        """Stage a feature matrix, if there is one, and return its rows."""
        if (source := self.tables.matrix) is None:
            return None
        run = self.steps.one if isinstance(source, Location) else self.steps.here
        self.node_slices, rows, width = run(stage_matrix, source, 0, self.tables.dtype, self.options.missing)
        self.features.add(width, None, f"the rows of {self._matrix_name}, in the nodes' order")
        return rows

    @property
    def _matrix_name(self) -> str:
        return str(self.tables.matrix) if isinstance(self.tables.matrix, Location) else "the feature matrix"

    def _node_list(self, matrix_rows: int | None) -> StagedTable | None:
        """The table that lists the nodes. Where rows have no ids, the nodes are 0, 1, 2 ..."""
        first = next((table for table in self.nodes if table.what != "labels" or not table.roles.id_columns), None)
        if matrix_rows is None or (first and first.what == "nodes"):
            return first
        if self.options.kinds:
            raise InputError(f"{self._matrix_name}: with --kinds, its rows need a --nodes table to name them.")
        return row_numbers(self.steps, self._matrix_name, matrix_rows)

    def _context(self) -> Context:
        """Number the nodes, and check that the node tables agree."""
        matrix_rows = self._matrix()
        node_list = self._node_list(matrix_rows)
        others = [table for table in (*self.nodes, *self.edges) if table is not node_list]
        everything = [*filter(None, [node_list]), *others]
        by_graph = all(
            "graph" in table.roles.columns for table in everything if table is node_list or table.roles.id_columns
        )
        naming = IdScheme(
            integers=all(chunk.integer_ids for table in everything for chunk in table.chunks),
            scope="kind" if self.options.kinds else "graph" if by_graph else None,
            kinds=self.options.kinds,
        )
        index = self.steps.one(build_index, naming, node_list, others, self.options.unknown == "add")
        check_size(self.tables.name, index.nodes, 0)
        self.node_slices += index.slices
        if index.qualified:
            self.notes.append('Ids repeat across graphs, so a node is called "graph/id".')
        where = node_list.name + " (0, 1, 2 ... for its rows)" * (not node_list.roles.id_columns) if node_list else ""
        context = Context(self.options, self.tables.dtype, index, where)
        listed = node_list.rows if node_list else index.nodes
        for table in self.nodes:
            covered = self.steps.one(convert.check_rows, table, context, listed)
            if table.what == "features" and covered < listed and self.options.missing == "error":
                raise InputError(
                    f"{table.name}: has no row for {listed - covered:,} of the nodes in {where}. "
                    "Add them, or pass --missing zero."
                )
        if matrix_rows not in (None, listed):
            raise InputError(
                f"{self._matrix_name}: has {matrix_rows:,} rows, but {where} has {listed:,}. Make them agree."
            )
        if node_list and index.nodes > listed:
            self.notes.append(f"{index.nodes - listed:,} nodes are not in {node_list.name}, and take nothing from it.")
        return context

    def _collection(self, context: Context) -> tuple[int, list[LabelColumn]]:
        members = [table for table in (*self.nodes, *self.edges) if "graph" in table.roles.columns]
        if self.graphs and not (members and "graph" in self.graphs.roles.columns):
            raise InputError(
                f'{self.graphs.name}: it and the node table both need a column "graph". Name it with --graph; '
                "or, for SMILES, leave out --edges."
            )
        labels = infer_labels([self.graphs], self.options.label_type) if self.graphs else []
        return self.steps.one(stage_collection, context.index, members, self.graphs, labels) if members else 0, labels

    def _embed(self, slices: Sequence[str], staged: StagedTable, features: _Features, column: str) -> list[str]:
        model = self.tables.text_model
        text.check_installed(staged.name, staged.roles.columns["text"])
        done = self.steps.map("Embedding text", text.embed_slice, slices, model, column, self.tables.dtype)
        features.text_model = text.model_identity(model)
        features.add(done[0][1], None, f'"{staged.roles.columns["text"]}" embedded by {features.text_model}')
        return [name for name, _ in done]

    def _encoding(
        self, staged: StagedTable, context: Context, features: _Features, *labels: Any
    ) -> tuple[FeatureEncoder, bool]:
        """How a table's feature columns are encoded, and whether its text is embedded."""
        if not staged.roles.features and not {"text", "weight"} & staged.roles.columns.keys():
            return FeatureEncoder([], None), False
        chosen, embeds, notes = self.steps.one(convert.review_columns, staged, context, *labels)
        encoding = fit_encoder(self.steps, staged, chosen, self.options.missing)
        self.notes += [*notes, *encoding.warnings]
        check_size(staged.name, context.index.nodes, features.width + encoding.width)
        if encoding.width:
            features.add_encoder(encoding, staged)
        return encoding, embeds

    def _node_columns(self, context: Context, graph_labels: list[LabelColumn]) -> list[LabelColumn]:
        steps, features = self.steps, self.features
        labels: list[LabelColumn] = []
        label_slices: list[str] = []
        for table in self.nodes:
            if own := infer_labels([table], self.options.label_type):
                shared = table.light, context, own, len(labels)
                label_slices += steps.map("Reading labels", convert.label_nodes, table.chunks, *shared)
                labels += own
        if len({label.name for label in labels}) < len(labels):
            raise InputError(
                f"{self.nodes[-1].name}: another node table has a label of the same name. "
                "Leave one out, as with --ignore nodes:label."
            )
        self.node_slices += label_slices
        with_text = []
        for table in self.nodes:
            offset = features.width
            encoding, embeds = self._encoding(table, context, features, labels, label_slices, graph_labels)
            with_text += [table] * embeds
            chunks = table.chunks if encoding.width else []
            for some in steps.map(
                "Reading features", convert.feature_nodes, chunks, table.light, context, encoding, offset
            ):
                self.node_slices += some
        if self.options.kinds and features.width:
            self.node_slices += steps.map(
                "Marking kinds", convert.mark_kinds, context.index.slices, context, features.width
            )
            features.add(2, [f"kind={kind}" for kind in self.options.kinds], "the node's kind")
        for table in with_text[-1:]:
            texts = steps.map("Reading text", convert.text_nodes, table.chunks, table.light, context)
            self.node_slices += self._embed(
                [name for some in texts for name in some], table, features, f"x_{features.width}"
            )
        return labels

    def outline(self) -> StagedGraph:
        context = self._context()
        graphs, graph_labels = self._collection(context)
        context = replace(context, collection=graphs > 0)
        node_labels = self._node_columns(context, graph_labels)

        main, edge_features = self.edges[0], _Features()
        for table in self.edges:
            if table.roles.labels and len(table.roles.labels) != len(main.roles.labels):
                raise InputError(f"{table.name}: has other label columns than {main.name}. Make them agree.")
        edge_labels = infer_labels([main, *(t for t in self.edges[1:] if t.roles.labels)], self.options.label_type)
        encoding, embeds = self._encoding(main, context, edge_features, edge_labels, (), graph_labels)
        plan, slices = EdgeColumns("weight" in main.roles.columns, encoding, embeds, edge_labels), []
        for table in self.edges:
            for some in self.steps.map(
                "Reading edges", convert.convert_edges, table.chunks, table.light, context, plan
            ):
                slices += some
        edge_slices, rows = [name for name, _ in slices], sum(count for _, count in slices)
        if embeds:
            edge_slices = self._embed(edge_slices, main, edge_features, "x")
        if context.index.unknown:
            skipped = sum(table.rows for table in self.edges) - rows
            self.notes.append(
                f"Skipped {counted(context.index.unknown, 'unknown id')} and {counted(skipped, 'edge row')}."
            )

        labels: dict = {"node": node_labels, "edge": edge_labels, "graph": graph_labels}
        self.notes += [*self.features.notes("Node"), *edge_features.notes("Edge")]
        return StagedGraph(
            source=self.tables.name,
            nodes=context.index.nodes,
            edges=rows,
            graphs=graphs,
            node_slices=self.node_slices,
            edge_slices=edge_slices,
            node_features=self.features.space(),
            edge_features=edge_features.space(),
            labels=labels,
            directed=bool(self.options.directed),
            weighted=plan.weighted,
            kinds=self.options.kinds,
            notes=[*self.notes, *(note for level in labels for note in describe_labels(level, labels[level]))],
        )
