"""Write an append's new links, and the edges whose weights or labels they change."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import digest
from distgp.ingest.append.appender import Appender
from distgp.ingest.append.fit import find_repeats
from distgp.ingest.append.nodes import stored_name
from distgp.ingest.append.placing import other_values
from distgp.ingest.build.history import link_rows, plain_rows
from distgp.ingest.build.parts import count_labels, extremes
from distgp.ingest.build.shuffle import MIRRORED, merge_edges
from distgp.ingest.schema.slices import content_hashes
from distgp.store.merge import edge_key, keys_of
from distgp.store.reader import matrix
from distgp.tables.cells import as_array
from distgp.tables.keys import mixed


def _link_hashes(links: pa.Table, with_values: bool) -> np.ndarray:
    x = matrix(as_array(links["x"])) if with_values and "x" in links.column_names else np.zeros((len(links), 0), "f")
    return content_hashes(mixed(keys_of(links), links["edge_type"].to_numpy()), links["time"].to_numpy(), x)


@dataclass
class EdgeAppender(Appender):
    #: Of the parts, as they will be.
    bounds: np.ndarray

    def run(self) -> str:
        """Returns a hash of weighted edges, by which they are known if they come again; for others, nothing."""
        seen = ""
        replaces_weights = False
        if self.graph.weighted and not self.graph.is_relational and not self.graph.graphs:
            seen, replaces_weights = self._survey_weights()
            if self.store.manifest.has_appended(seen):
                self.counts["repeats"] += self.graph.edges
                return seen
        for rows in self._buckets():
            if self.graph.is_relational:
                rows = plain_rows(self._write_history(rows), self.graph)
            self._write_edges(rows, replaces_weights or bool(self.graph.graphs))
        return seen

    def _buckets(self) -> Iterator[pa.Table]:
        for bucket in range(len(self.placement.layout.edge_buckets)):
            rows = pa.concat_tables(self.worker.get(name, bucket) for name in self.graph.edge_slices)
            if self.store.manifest.held_out:
                rows = rows.filter(~np.isin(rows["key"].to_numpy(), self._held_out))
            if len(rows):
                yield self.labels(rows, "edge")

    @cached_property
    def _held_out(self) -> np.ndarray:
        """Those pairs stay out of the graph, in both directions."""
        src, dst = (column.to_numpy() for column in self.store.table("held-out", ["src", "dst"]).columns)
        return np.r_[edge_key(src, dst), edge_key(dst, src)]

    def _between_known(self, keys: np.ndarray) -> np.ndarray:
        """The distinct ones that the store may have."""
        keys = np.sort(keys[np.maximum(keys >> 32, keys & 0xFFFFFFFF) < self.store.manifest.nodes])
        return keys[np.diff(keys, prepend=-1) > 0]  # several times faster than np.unique, which hashes

    def _survey_weights(self) -> tuple[str, bool]:
        """Their hash; and whether they mostly repeat the store's, and so are a later export and no further rows."""
        total = pairs = repeats = 0
        for rows in self._buckets():
            edges, _ = merge_edges(rows, self.graph.directed, Counter())
            stored = self.store.links("edges", self._between_known(keys_of(edges)))
            own, known = (mixed(keys_of(one), one["weight"].to_numpy().view(np.uint32)) for one in (edges, stored))
            total += int(own.sum())
            pairs += len(own)
            repeats += int(np.isin(known, own).sum())
        return digest(total % 2**64), 2 * repeats > min(pairs, self.store.manifest.edges)

    def _write_history(self, rows: pa.Table) -> pa.Table:
        """Returns the rows that repeat no stored link with its time and values."""
        manifest = self.store.manifest
        links = link_rows(rows, self.graph)
        stored = self.store.links("history", self._between_known(rows["key"].to_numpy()))
        is_exact = not (manifest.edge_features and manifest.edge_features.text_model)
        is_new = find_repeats(_link_hashes(links, is_exact), _link_hashes(stored, is_exact)) < 0
        self.counts["repeated links"] += int(np.sum(~is_new))
        links = links.filter(is_new)
        dst = links["dst"].to_numpy()
        edge_type = links["edge_type"].to_numpy()
        for number, relation in enumerate(manifest.relations):
            is_changed = (edge_type == 2 * number + 1) & (dst < manifest.nodes)
            if relation.to_one and is_changed.any():
                item = stored_name(self.store, dst[is_changed.argmax()])
                raise other_values(self.graph, item, f'values in its column "{relation.name}"')
        self.writer.add("history", links.take(dst.argsort(kind="stable")))
        self._count("history", self._part_of(dst))
        self._count("relation", edge_type // 2)
        self.times += extremes(links["time"])
        return rows.filter(is_new)

    def _write_edges(self, rows: pa.Table, replaces_weights: bool) -> None:
        """A stored edge counts as its pair's first row."""
        stored = self.store.links("edges", self._between_known(rows["key"].to_numpy()))
        known = keys_of(stored)
        earlier = dict(zip(stored.column_names, stored.columns, strict=True))
        earlier |= {"key": known, "flags": np.where(stored["given"].to_numpy(), 0, MIRRORED)}
        if replaces_weights:
            earlier["weight"] = np.zeros(len(stored))
        rows = pa.concat_tables([pa.table(earlier).select(rows.column_names).cast(rows.schema), rows])
        edges, _ = merge_edges(rows, self.graph.directed, Counter())

        is_new = ~np.isin(keys_of(edges), known)
        has_changed = np.zeros(len(stored), bool)
        for name in stored.column_names:
            if name == "weight" or name.startswith("label_"):
                now = edges[name].filter(~is_new)
                has_changed |= pc.and_not(now.is_valid(), pc.equal(now, stored[name]).fill_null(False)).to_numpy()
        is_written = is_new.copy()
        is_written[~is_new] = has_changed
        written = edges.filter(is_written)
        if self.graph.graphs and len(written) and (first := written["dst"][0].as_py()) < self.store.manifest.nodes:
            raise other_values(self.graph, f"the graph of {stored_name(self.store, first)}", "edges")
        self.writer.add("edges", written)

        owner, source = (self._part_of(edges[end].to_numpy()[is_new]) for end in ("dst", "src"))
        self._count("edges", owner)
        self._count("cut", owner[owner != source])
        count_labels(self.counts, "edge", written)
        count_labels(replaced := Counter[str](), "edge", stored.filter(has_changed))
        self.counts.subtract(replaced)
        if not (self.graph.is_relational or self.graph.graphs):
            self.counts["repeats"] += int(np.sum(stored["given"].to_numpy() & ~has_changed))
            self.counts["changed"] += int(np.sum(stored["given"].to_numpy() & has_changed))

    def _part_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.bounds[1:].searchsorted(nodes, "right")

    def _count(self, what: str, numbers: np.ndarray) -> None:
        totals = np.bincount(numbers)
        self.counts.update({f"{what}/{number}": int(totals[number]) for number in np.flatnonzero(totals)})
