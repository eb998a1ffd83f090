"""Write an append's new nodes and graphs, and compare the others with the store's."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.formats.manifest import Level
from distgp.ingest.append.appender import Appender
from distgp.ingest.append.fit import differing_labels, differing_rows, like_stored, other_values, stored_name
from distgp.ingest.append.placing import CHECKED, PLACED_GRAPHS, has_labels
from distgp.ingest.build.parts import count_labels, extremes, gather_nodes
from distgp.ingest.staged import StoreOptions
from distgp.tables.cells import as_array


class NodeAppender(Appender):
    def run(self) -> None:
        checked = self.worker.get(CHECKED)
        options = StoreOptions(dtype=self.store.manifest.dtype)
        for bucket, (first, stop) in enumerate(pairwise(self.placement.layout.node_buckets)):
            batches = [self.worker.get(name, bucket) for name in self.graph.node_slices]
            rows = gather_nodes(batches, first, np.zeros(stop - first, np.int64), self.graph, options)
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
        manifest = self.store.manifest
        stored = self.store.take("nodes", [name for name in rows.column_names if name != "row"], internal)
        differences = self._other_labels(rows, stored, "node", has_label_cells)
        if manifest.is_relational:
            differences["values for its time"] = rows["time"].to_numpy() != stored["time"].to_numpy()
        if manifest.node_features.origin != "degree":
            differs = differing_rows(rows["x"], stored["x"], manifest.node_features)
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
        kind = self.store.schema("nodes").field("id").type
        ids = pa.array(internal) if self.graph.numbered_nodes else as_array(rows["id"])
        if self.graph.tables:
            ids = self._with_row_numbers(ids, internal)
        self.writer.add("nodes", rows.set_column(0, "id", like_stored(ids, kind, self.graph.source)))
        count_labels(self.counts, "node", rows)
        if self.graph.is_relational:
            self.times += extremes(rows["time"])

    def _with_row_numbers(self, ids: pa.Array, internal: np.ndarray) -> pa.Array:
        """The ids of a table without a key go on counting its rows."""
        start = self.store.manifest.nodes
        for table, count in zip(self.store.manifest.tables, self.placement.kind_rows, strict=True):
            is_own = (internal >= start) & (internal < start + count)
            if table.key is None:
                ids = pc.if_else(is_own, pa.array(internal - start + sum(table.rows)).cast(ids.type), ids)
            elif table.integer_ids:
                like_stored(ids.filter(is_own), pa.int64(), f'{self.graph.source}, table "{table.name}"')
            start += count
        return ids

    def _graphs(self) -> None:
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
            graphs = graphs.drop_columns(["group"] * self.graph.grouped).append_column(
                "group", pa.array(groups + first)
            )
        self.writer.add("graphs", graphs)
        count_labels(self.counts, "graph", graphs)
