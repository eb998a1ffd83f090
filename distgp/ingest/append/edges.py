"""Write an append's new edges and links, and the stored edges whose values it changes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import Manifest, Revision
from distgp.ingest.append.fit import (
    LabelMap,
    Overlap,
    differing_labels,
    differing_rows,
    find_matches,
    other_values,
    stored_name,
)
from distgp.ingest.append.placing import CHECKED, Placement
from distgp.ingest.append.segment import Appender, NodeAppender, SegmentWriter, compacted, with_new_nodes
from distgp.ingest.builder import count_labels, link_rows, plain_rows
from distgp.ingest.layout import MIRRORED, SEEN, merge_edges
from distgp.ingest.steps import StagedGraph, StepWorker
from distgp.store.reader import Store, edge_key, keys_of, matrix
from distgp.tables.hashing import hash_matrix, mix_hashes
from distgp.tables.table import as_array


def _with_column(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, values.cast(rows[name].type))


def _link_columns(links: pa.Table) -> np.ndarray:
    """Return one int64 for each row of a history, which encodes its node and its edge type."""
    return links["dst"].to_numpy() << 16 | links["edge_type"].to_numpy()


def _places(links: pa.Table) -> np.ndarray:
    """Return a hash of each link's ends, type and time."""
    return mix_hashes(mix_hashes(keys_of(links), links["edge_type"].to_numpy()), links["time"].to_numpy())


@dataclass
class EdgeAppender(Appender):
    """Writes the edges and the history of one append, a bucket at a time."""

    #: For a schema's store, the `_link_columns` of the stored links that the input has too.
    _confirmed: list[np.ndarray] = field(default_factory=list)

    def run(self) -> None:
        for rows in self._buckets() if self.graph.edges else ():
            if self.graph.is_relational:
                rows = plain_rows(self._write_history(rows), self.graph)
            self._write_edges(rows)
        if self._has_link_columns:
            self._refuse_changed_links()

    @property
    def _has_link_columns(self) -> bool:
        """Whether links are cells of a schema's rows, and so are new or known with their row."""
        return any(relation.to_one for relation in self.graph.relations)

    def _buckets(self) -> Iterator[pa.Table]:
        """Yield the edge rows of each bucket, with the store's labels and without held-out pairs."""
        for bucket in range(len(self.placement.layout.edge_buckets)):
            rows = pa.concat_tables(self.worker.get(name, bucket) for name in self.graph.edge_slices)
            if self.store.manifest.held_out:
                is_held = np.isin(rows["key"].to_numpy(), self._held_out)
                self.counts["held"] += int(np.sum(is_held & (rows["flags"].to_numpy() & MIRRORED == 0)))
                rows = rows.filter(~is_held)
            if len(rows):
                yield self.labels(rows, "edge")

    @cached_property
    def _held_out(self) -> np.ndarray:
        """The keys of the store's held-out pairs in both directions, which must stay out of the graph."""
        src, dst = (column.to_numpy() for column in self.store.table("held-out", ["src", "dst"]).columns)
        return np.r_[edge_key(src, dst), edge_key(dst, src)]

    def _between_known(self, keys: np.ndarray) -> np.ndarray:
        """Return the distinct, ascending keys whose ends the store has both."""
        keys = np.sort(keys[np.maximum(keys >> 32, keys & 0xFFFFFFFF) < self.store.manifest.nodes])
        return keys[np.diff(keys, prepend=-1) > 0]  # This is several times faster than np.unique, which hashes.

    def _is_seen(self, rows: pa.Table) -> np.ndarray:
        """Return a mask of the rows that come from a file which the store has ingested before."""
        return (rows["flags"].to_numpy() & SEEN != 0) | self.overlap.is_repeat

    def _identities(self, links: pa.Table, stored: pa.Table) -> np.ndarray:
        """Return the identities of rows of a history. Where the store has none to compare, its values stand in."""
        if self._has_link_columns:
            return mix_hashes(keys_of(links), links["edge_type"].to_numpy())
        hashes = _places(links)
        if "row" in stored.column_names and self.graph.has_identities:
            return mix_hashes(hashes, links["row"].to_numpy())
        space = self.store.manifest.edge_features
        if "x" in links.column_names and not (space and space.text_model):
            return mix_hashes(hashes, hash_matrix(matrix(as_array(links["x"]))))
        return hashes

    def _write_history(self, rows: pa.Table) -> pa.Table:
        """Write the new links, and return the rows for the plain edges, in which a repeat adds no weight."""
        links = link_rows(rows, self.graph)
        stored = self.store.links("history", self._between_known(rows["key"].to_numpy()))
        given, known = (self._identities(one, stored) for one in (links, stored))
        is_seen = self._is_seen(rows)
        if self._has_link_columns:
            is_new = find_matches(given, known) < 0
            self._confirmed.append(_link_columns(links)[~is_new])
        else:
            repeats = self.overlap.find_repeats(given, known, is_seen, "edges")
            places = _places(links), _places(stored)
            self.overlap.refuse_restamped(repeats, *places, "edges")
            is_past = stored["time"].to_numpy() < self.store.manifest.latest
            self.overlap.refuse_corrections(repeats, *places, "edges", is_past)
            is_new = repeats < 0
            self.counts["repeated links"] += int(np.sum(~is_new))
        links = links.filter(is_new)
        self.writer.add("history", links.take(links["dst"].to_numpy().argsort(kind="stable")))
        if self.graph.weighted:
            rows = _with_column(rows, "weight", pa.array(rows["weight"].to_numpy() * is_new))
        return rows.filter(is_new | ~is_seen if self.graph.label_names("edge") else is_new)

    def _refuse_changed_links(self) -> None:
        """Refuse a known row that links elsewhere than in the store, or to nothing. A blank link may be filled in."""
        manifest = self.store.manifest
        known = self.worker.get(CHECKED)["internal"].to_numpy()
        known = known[known < manifest.nodes]
        if not len(known):
            return
        confirmed = np.sort(np.concatenate([[-1], *self._confirmed]))
        is_known = np.zeros(manifest.nodes, bool)
        is_known[known] = True
        for links in self.store.row_groups(manifest.table_files("history"), ["dst", "edge_type"]):
            cells = _link_columns(links)
            cells = cells[(cells & 1 == 1) & is_known[cells >> 16]]
            if len(lost := cells[confirmed[confirmed.searchsorted(cells, "right") - 1] != cells]):
                column = manifest.relations[(lost[0] & 0xFFFF) // 2].name
                raise other_values(
                    self.graph, stored_name(self.store, lost[0] >> 16), f'values in its column "{column}"'
                )

    def _write_edges(self, rows: pa.Table) -> None:
        """Write a bucket's new edges, and its stored edges whose values change."""
        stored = self.store.links("edges", self._between_known(rows["key"].to_numpy()))
        given_before = int(stored["given"].to_numpy().sum())
        if not (self.graph.is_relational or self.overlap.replaces) and (is_seen := self._is_seen(rows)).any():
            rows = rows.filter(~(is_seen & np.isin(rows["key"].to_numpy(), keys_of(stored))))
            stored = stored.filter(np.isin(keys_of(stored), rows["key"].to_numpy()))
        edges, _ = merge_edges(rows, self.graph, Counter())
        is_new = ~np.isin(keys_of(edges), keys_of(stored))
        updated, has_changed = self._updated(stored, edges.filter(~is_new))
        new = edges.filter(is_new)
        written = pa.concat_tables([new.select(stored.column_names).cast(stored.schema), updated.filter(has_changed)])
        if has_changed.any():
            written = written.take(keys_of(written).argsort())
        if self.graph.graphs and len(written) and (first := written["dst"][0].as_py()) < self.store.manifest.nodes:
            raise other_values(self.graph, f"the graph of {stored_name(self.store, first)}", "edges")
        self.writer.add("edges", written)

        self.writer.count_edges(new)
        self.counts.subtract(count_labels("edge", stored.filter(has_changed)))
        if not (self.graph.is_relational or self.graph.graphs):
            changed = int(np.sum(stored["given"].to_numpy() & has_changed))
            self.counts.update(changed=changed, repeats=given_before - changed)

    def _updated(self, stored: pa.Table, given: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """Return the stored edges with the values that the same edges of the input bring, and a mask of the changed."""
        is_timed = self.graph.is_relational
        replaces = self.overlap.replaces or bool(self.graph.graphs)
        updated = stored
        has_changed = np.zeros(len(stored), bool)
        if self.graph.weighted and len(stored):
            if not (is_timed or replaces or self.overlap.choice):
                raise self.overlap.undecided(f"the store has {self._edge_name(stored, 0)} already")
            weight = given["weight"].to_numpy().astype(np.float64)
            if is_timed or not replaces:
                weight = np.minimum(weight + stored["weight"].to_numpy(), np.finfo(np.float32).max)
            updated = _with_column(updated, "weight", pa.array(weight.astype(np.float32)))
            has_changed |= updated["weight"].to_numpy() != stored["weight"].to_numpy()

        conflicts = {}
        space = self.store.manifest.edge_features
        if space and not is_timed:  # A timed graph's history keeps the features of every link.
            conflicts["features"] = differing_rows(given["x"], stored["x"], space)
            updated = _with_column(updated, "x", pc.if_else(conflicts["features"], given["x"], stored["x"]))
            has_changed |= conflicts["features"]
        for index, label in enumerate(self.labels.stored.get("edge", [])):
            name = f"label_{index}"
            is_same = pc.equal(given[name], stored[name])
            conflicts[f'values for the label "{label.name}"'] = ~is_same.fill_null(True).to_numpy()
            blank_wins = replaces and not is_timed and self.labels.gives("edge", label)
            values = given[name] if blank_wins else pc.coalesce(given[name], stored[name])
            updated = _with_column(updated, name, values)
            has_changed |= differing_labels(values, stored[name])
        for what, differs in conflicts.items():
            if differs.any() and not replaces:
                raise InputError(
                    f"{self.graph.source}: the store has {self._edge_name(stored, int(differs.argmax()))} with other "
                    f"{what}. Pass --overlap replace to let the new values win, or leave the row out."
                )
        return updated, has_changed

    def _edge_name(self, edges: pa.Table, row: int) -> str:
        src, dst = (stored_name(self.store, edges[end][row].as_py()) for end in ("src", "dst"))
        return f"the edge from {src} to {dst}" if self.graph.directed else f"the edge between {dst} and {src}"


def write_segment(
    worker: StepWorker, graph: StagedGraph, store: Store, placement: Placement, labels: LabelMap, overlap: Overlap
) -> tuple[Manifest | None, Counter[str]]:
    """Write what is new in the routed slices of `graph` as a further segment of the store.

    Returns:
        The manifest that lists the segment, or None if nothing is new. Also the counts of `Written`, with the numbers
        of "known" rows, of edges that are "repeats" or have "changed", and of edge rows whose pair is "held" out.
    """
    before = store.manifest
    manifest = with_new_nodes(before, graph, placement)
    bounds = np.cumsum([0, *(part.nodes for part in manifest.parts)])
    with SegmentWriter(store, str(len(before.revisions) + 1), bounds) as writer:
        NodeAppender(worker, graph, placement, labels, overlap, writer).run()
        EdgeAppender(worker, graph, placement, labels, overlap, writer).run()
    counts = writer.written.counts
    counts["repeats"] += counts["repeated links"] // 2
    if not writer.written.files:
        return None, counts
    counts[f"graphs/{len(manifest.parts) - 1}"] = writer.segment.graphs
    update = {
        "labels": labels.stored,
        "segments": [*before.segments, writer.segment],
        "revisions": [*before.revisions, Revision.of(before)],
    }
    manifest = writer.written.added_to(manifest.model_copy(update=update))
    return compacted(Store(store.location, manifest)).with_fingerprint(), counts
