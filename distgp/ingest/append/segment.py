"""Write a segment's nodes and graphs, and merge small segments so that readers open few files."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.formats.manifest import SEGMENTS, Level, Manifest, Part, Segment, TableName, part_file
from distgp.ingest.append.fit import (
    LabelMap,
    Overlap,
    differing_labels,
    differing_rows,
    like_stored,
    other_values,
    stored_name,
)
from distgp.ingest.append.placing import CHECKED, PLACED_GRAPHS, Placement, has_labels
from distgp.ingest.builder import TableWriter, gather_nodes
from distgp.ingest.steps import StagedGraph, StepWorker
from distgp.store.reader import Store, in_step, latest_edges, ordered_history
from distgp.tables.table import as_array

MAX_SEGMENTS = 8
#: A segment is merged with the newer ones if it has at most this many times their bytes. So a row is rewritten only a
#: few times.
SIZE_RATIO = 2


class SegmentWriter(TableWriter):
    """Writes one segment in the columns of the store's own files. A table that gets no row has no file."""

    def __init__(self, store: Store, name: str, bounds: np.ndarray) -> None:
        super().__init__(store.location, Segment(name=name).file, store.manifest, bounds)
        self.store = store
        self._name = name
        self._schema = cache(store.schema)

    def add(self, table: TableName, rows: pa.Table) -> None:
        if len(rows):
            super().add(table, rows.select(self._schema(table).names).cast(self._schema(table)))

    @property
    def segment(self) -> Segment:
        rows = {table: writer.rows for table, writer in self.writers.items()}
        return Segment(name=self._name, nodes=rows.get("nodes", 0), graphs=rows.get("graphs", 0))


@dataclass
class Appender:
    """What the writers of an append's nodes and of its edges share."""

    worker: StepWorker
    #: The input, whose slices have been routed to buckets.
    graph: StagedGraph
    placement: Placement
    labels: LabelMap
    overlap: Overlap
    writer: SegmentWriter

    def __post_init__(self) -> None:
        self.store = self.writer.store
        self.counts = self.writer.written.counts


class NodeAppender(Appender):
    """Writes an append's new nodes and graphs, and compares the others with the store's."""

    def run(self) -> None:
        checked = self.worker.get(CHECKED)
        for bucket, (first, stop) in enumerate(pairwise(self.placement.layout.node_buckets)):
            batches = [self.worker.get(name, bucket) for name in self.graph.node_slices]
            rows = gather_nodes(batches, first, np.zeros(stop - first, np.int64), self.graph, self.store.manifest.dtype)
            rows = self.labels(rows, "node")
            internal = checked["internal"][first:stop].to_numpy()
            is_new = internal >= self.store.manifest.nodes
            if not is_new.all():
                has_features = checked["has_features"][first:stop].to_numpy()
                labelled = [one["node"].to_numpy() for one in batches if has_labels(one)]
                has_label_cells = np.isin(np.arange(first, stop), np.concatenate([[-1], *labelled]))
                self._compare(rows.filter(~is_new), internal[~is_new], has_features[~is_new], has_label_cells[~is_new])
                rows = rows.filter(is_new)
            if len(rows):
                self._write(rows, internal[is_new])
        if self.graph.graphs:
            self._graphs()

    def _compare(
        self, rows: pa.Table, internal: np.ndarray, has_features: np.ndarray, has_label_cells: np.ndarray
    ) -> None:
        """Refuse known nodes whose features, labels or times differ from the stored ones."""
        manifest = self.store.manifest
        compared = set(self.store.schema("nodes").names) - {"row"}
        stored = self.store.take("nodes", [name for name in rows.column_names if name in compared], internal)
        differences = self._other_labels(rows, stored, "node", has_label_cells)
        if "time" in stored.column_names:
            differences["values for its time"] = rows["time"].to_numpy() != stored["time"].to_numpy()
        if manifest.node_features.origin != "degree":
            differs = differing_rows(rows["x"], stored["x"], manifest.node_features)
            if "text" in stored.column_names:
                given, kept = (pc.utf8_trim_whitespace(one["text"].fill_null("")) for one in (rows, stored))
                differs |= pc.not_equal(given, kept).to_numpy()
            differences["values in its columns"] = differs & has_features
        for what, differs in differences.items():
            if differs.any():
                raise other_values(self.graph, stored_name(self.store, internal[differs.argmax()]), what)
        self.counts["known"] += 0 if self.graph.graphs else int(has_features.sum())

    def _other_labels(
        self, rows: pa.Table, stored: pa.Table, level: Level, has_label_cells: np.ndarray | bool = True
    ) -> dict[str, np.ndarray]:
        """Return for each label a mask of the rows that change it. A row without a cell for it says nothing."""
        found = {}
        for index, column in enumerate(self.labels.stored.get(level, [])):
            differs = differing_labels(rows[f"label_{index}"], stored[f"label_{index}"])
            found[f'values for the label "{column.name}"'] = (
                differs & has_label_cells & self.labels.gives(level, column)
            )
        return found

    def _write(self, rows: pa.Table, internal: np.ndarray) -> None:
        id_type = self.store.schema("nodes").field("id").type
        ids = pa.array(internal) if self.graph.numbered_nodes else as_array(rows["id"])
        if self.graph.tables:
            ids = self._with_row_numbers(ids, internal)
        self.writer.add("nodes", rows.set_column(0, "id", like_stored(ids, id_type, self.graph.source)))

    def _with_row_numbers(self, ids: pa.Array, internal: np.ndarray) -> pa.Array:
        """Return the ids, with the rows of each table without a key numbered on from its stored rows."""
        start = self.store.manifest.nodes
        for table, count in zip(self.store.manifest.tables, self.placement.type_rows, strict=True):
            is_own = (internal >= start) & (internal < start + count)
            if table.key is None:
                ids = pc.if_else(is_own, pa.array(internal - start + sum(table.rows)).cast(ids.type), ids)
            elif table.integer_ids:
                like_stored(ids.filter(is_own), pa.int64(), f'{self.graph.source}, table "{table.name}"')
            start += count
        return ids

    def _graphs(self) -> None:
        """Write the new graphs, and refuse known ones whose labels differ."""
        graphs = self.labels(self.worker.get(PLACED_GRAPHS), "graph")
        internal = graphs["internal"].to_numpy()
        known = graphs.filter(internal >= 0)
        stored = self.store.take("graphs", self.store.schema("graphs").names, internal[internal >= 0])
        for what, differs in self._other_labels(known, stored, "graph").items():
            if differs.any():
                raise other_values(self.graph, f'graph "{known["graph"][int(differs.argmax())]}"', what)
        self.counts["known"] += len(known)
        graphs = graphs.filter(internal < 0)
        if self.store.manifest.grouped:
            groups = graphs["group"].to_numpy() if self.graph.grouped else np.arange(len(graphs))
            first = pc.max(self.store.table("graphs", ["group"])["group"]).as_py() + 1
            graphs = graphs.drop_columns("group") if self.graph.grouped else graphs
            graphs = graphs.append_column("group", pa.array(groups + first))
        self.writer.add("graphs", graphs)


def _files_of(manifest: Manifest, segment: Segment) -> list[str]:
    return [name for name in manifest.files if name.startswith(f"{SEGMENTS}/{segment.name}/")]


def _newest_small(manifest: Manifest) -> list[Segment]:
    """Return the newest segments, at least two, that are small enough to merge."""
    sizes = [sum(manifest.files[name].bytes for name in _files_of(manifest, one)) for one in manifest.segments]
    count = 2
    while count < len(sizes) and sizes[-count - 1] <= SIZE_RATIO * sum(sizes[-count:]):
        count += 1
    return manifest.segments[-count:]


def compacted(store: Store) -> Manifest:
    """Return the store's manifest, after a merge if it has too many segments. Old files stay, for running jobs."""
    manifest = store.manifest
    if len(manifest.segments) <= MAX_SEGMENTS:
        return manifest
    chosen = _newest_small(manifest)
    store = replace(store, verifies=True)  # Otherwise damaged rows would get a new checksum.
    name = f"{chosen[0].name.partition('-')[0]}-{chosen[-1].name}"
    with SegmentWriter(store, name, store.bounds) as writer:
        for table in ("nodes", "graphs"):
            for rows in store.row_groups(manifest.segment_files(table, chosen)):
                writer.add(table, rows)
        for pieces in in_step([store.row_groups([name]) for name in manifest.segment_files("edges", chosen)]):
            writer.add("edges", latest_edges(list(pieces.values())))
        for pieces in in_step([store.row_groups([name]) for name in manifest.segment_files("history", chosen)]):
            writer.add("history", ordered_history(pieces, None))
    merged = {name for segment in chosen for name in _files_of(manifest, segment)}
    kept = {name: checksum for name, checksum in manifest.files.items() if name not in merged}
    update = {
        "segments": [*manifest.segments[: -len(chosen)], writer.segment],
        "retired": [segment.name for segment in chosen[:-1]],  # No reader has seen the last one.
        "files": kept | writer.written.files,
    }
    return manifest.model_copy(update=update)


def with_new_nodes(manifest: Manifest, graph: StagedGraph, placement: Placement) -> Manifest:
    """Return the manifest with the new nodes in its last part, or in a new part if that one cannot take them.

    A typed graph always needs a new part, because a part's nodes are grouped by type.
    """
    if not placement.nodes:
        return manifest
    *parts, last = manifest.parts
    history = manifest.history
    if manifest.tables or part_file("nodes", len(parts)) in manifest.files:
        parts.append(last)
        last = Part(nodes=0, edges=0)
        history = history and [*history, 0]
    parts.append(last.model_copy(update={"nodes": last.nodes + placement.nodes}))
    tables = []
    for table, given, rows in zip(manifest.tables, graph.tables, placement.type_rows, strict=True):
        # A column that was blank so far may have got its type.
        tables.append(table.model_copy(update={"rows": [*table.rows, rows], "columns": given.columns}))
    return manifest.model_copy(update={"parts": parts, "history": history, "tables": tables})
