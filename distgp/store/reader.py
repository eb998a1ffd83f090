"""Read a store's Parquet files. Appended segments are merged in, as if everything had been sharded at once."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgp.config import digest
from distgp.errors import DistgpError, InputError
from distgp.formats.manifest import Manifest, TableName, part_file
from distgp.formats.records import StoreReference
from distgp.io.location import Location
from distgp.store import cache

#: The columns by which each table is sorted.
ORDER = {"edges": ("src", "dst"), "history": ("src", "dst", "edge_type", "time")}
#: An `ItemTable` has a row for each internal id, and a `LinkTable` is sorted by dst.
ItemTable = Literal["nodes", "graphs"]
LinkTable = Literal["edges", "history"]


class NodeTypeIndex:
    """The mapping between node ids and node types. A store without tables has the single type 0.

    Within each part, the nodes of one type form a run, and the runs are in the order of the tables.
    """

    def __init__(self, manifest: Manifest) -> None:
        sizes = [table.rows for table in manifest.tables] or [[part.nodes for part in manifest.parts]]
        self.count = len(sizes)
        #: The [parts, types] length of each run, and its first node.
        self.sizes = np.array(sizes, np.int64).T
        self.starts = self.sizes.cumsum().reshape(self.sizes.shape) - self.sizes

    def type_of(self, nodes: np.ndarray) -> np.ndarray:
        """Return the type of each node."""
        return (self.starts.ravel().searchsorted(nodes, "right") - 1) % self.count

    def nodes_of(self, node_type: int) -> np.ndarray:
        """Return all nodes of one type, in ascending order."""
        runs = zip(self.starts[:, node_type], self.sizes[:, node_type], strict=True)
        return np.concatenate([np.arange(start, start + size) for start, size in runs])

    def rows_of(self, node_type: int, nodes: np.ndarray, first_part: int = 0) -> np.ndarray:
        """Return the position of each node among those of its type, counted from the start of `first_part`."""
        starts = self.starts[first_part:, node_type]
        sizes = self.sizes[first_part:, node_type]
        offsets = sizes.cumsum() - sizes - starts
        return nodes + offsets[starts.searchsorted(nodes, "right") - 1]


def edge_key(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """Return one int64 for each edge, which sorts as (dst, src)."""
    return dst.astype(np.int64) << 32 | src


def keys_of(rows: pa.Table) -> np.ndarray:
    """Return the `edge_key` of each row of edges or history."""
    return edge_key(rows["src"].to_numpy(), rows["dst"].to_numpy())


def in_step(streams: Sequence[Iterable[pa.Table]]) -> Iterator[dict[int, pa.Table]]:
    """Advance through streams that are sorted by dst, yielding each one's rows for one range of dst at a time."""
    live = {number: filter(len, stream) for number, stream in enumerate(streams)}
    held: dict[int, pa.Table] = {}
    behind = list(live)
    while behind:
        for number in behind:
            if (rows := next(live[number], None)) is None:
                del live[number]
            else:
                held[number] = pa.concat_tables([held[number], rows]) if number in held else rows
        reached = {number: held[number]["dst"][-1].as_py() for number in live}
        bound = min(reached.values(), default=np.iinfo(np.int64).max)
        cuts = {number: rows["dst"].to_numpy().searchsorted(bound) for number, rows in held.items()}
        if ready := {number: held[number][:cut] for number, cut in sorted(cuts.items()) if cut}:
            yield ready
        held = {number: held[number][cut:] for number, cut in cuts.items()}
        behind = [number for number in live if reached[number] == bound]


def latest_edges(pieces: Sequence[pa.Table]) -> pa.Table:
    """Merge edges from several files, oldest first. A later row replaces an earlier one of the same pair."""
    rows = pa.concat_tables(pieces)
    if len(pieces) == 1 or not len(rows):
        return rows
    keys = keys_of(rows)
    order = keys.argsort(kind="stable")
    return rows.take(order[np.r_[np.diff(keys[order]) != 0, True]])


def ordered_history(pieces: dict[int, pa.Table], hashes: np.ndarray | None) -> pa.Table:
    """Merge pieces of history from `in_step`, where stream 0 is already in order.

    Given the nodes' `hashes`, the order is that of a store sharded at once. Without them, rows are sorted by dst alone.
    """
    rows = pa.concat_tables(pieces.values())
    if pieces.keys() == {0}:
        return rows
    src, dst, edge_type, time = (rows[name].to_numpy() for name in ORDER["history"])
    order = dst.argsort(kind="stable")
    if hashes is not None:
        is_touched = np.isin(dst[order], dst[len(pieces.get(0, ())) :])
        touched = order[is_touched]
        within = np.lexsort((hashes[src[touched]], time[touched], edge_type[touched], dst[touched]))
        order[is_touched] = touched[within]
    return rows.take(order)


@dataclass
class Store:
    """A sharded graph on disk or in object storage."""

    location: Location
    manifest: Manifest
    #: Whether a file's checksum is confirmed before its first use, which means reading all of the file.
    verifies: bool = True
    _verified: set[str] = field(default_factory=set, repr=False)

    @staticmethod
    def open(path: str | os.PathLike[str] | Location) -> "Store":
        location = Location.of(path)
        return Store(location, Manifest.read(location))

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name != "_hashes"}

    @cached_property
    def bounds(self) -> np.ndarray:
        """The first node of each part, and finally the number of nodes."""
        return np.cumsum([0, *(part.nodes for part in self.manifest.parts)])

    def span(self, parts: range | None) -> tuple[range, int, int]:
        """Return a run of parts, which is all of them for None, with its first node and its number of nodes."""
        parts = range(len(self.manifest.parts)) if parts is None else parts
        return parts, int(self.bounds[parts.start]), int(self.bounds[parts.stop] - self.bounds[parts.start])

    def reference(self, seen_from: Location | None = None) -> StoreReference:
        """Return what a record in the folder `seen_from` keeps in order to find this store again."""
        relative = self.location.relative_to(seen_from) if seen_from else None
        manifest = self.manifest
        return StoreReference(
            path=self.location.uri, relative=relative, fingerprint=manifest.fingerprint, source=manifest.source
        )

    @contextmanager
    def _open(self, name: str) -> Iterator[pq.ParquetFile]:
        cache.store_paths[self.manifest.fingerprint] = self.location.uri
        if self.verifies and name not in self._verified:
            self._verify(name)
        try:
            with (self.location / name).open() as stream:
                yield pq.ParquetFile(stream)
        except (pa.ArrowException, OSError):
            self._verify(name)
            raise

    def _verify(self, name: str) -> None:
        try:
            self.manifest.verified(self.location, name)
        except InputError:
            if Manifest.found_in(self.location) and name not in Manifest.read(self.location).files:
                problem = "its segments were merged or replaced while this job read them"
                raise DistgpError(f"{self.location}: {problem}. Repeat the command.") from None
            raise
        self._verified.add(name)

    def schema(self, table: TableName) -> pa.Schema:
        with self._open(part_file(table, 0)) as file:
            return file.schema_arrow

    def row_groups(self, names: Sequence[str], columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the row groups of some of the store's files, without merging them."""
        for name in names:
            with self._open(name) as file:
                for group in range(file.num_row_groups):
                    yield _read(file, group, columns)

    def batches(
        self, table: TableName, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `table` in internal order. For edges and history, `parts` must be consecutive."""
        manifest = self.manifest
        parts = range(len(manifest.parts)) if parts is None else parts
        if table == "nodes" or table == "graphs":
            bounds = np.cumsum([0, *(getattr(part, table) for part in manifest.parts)])
            groups = self._runs(table, columns, bounds[:-1][parts], bounds[1:][parts])
        elif (table == "edges" or table == "history") and manifest.segment_files(table):
            groups = self._merged(table, columns, parts)
        else:
            groups = self.row_groups(manifest.part_files(table, parts), columns)
        return (batch for rows in groups for batch in rows.to_batches())

    def batches_of_type(
        self, node_type: int, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of the nodes of one type, in internal order."""
        index = NodeTypeIndex(self.manifest)
        chosen = slice(None) if parts is None else parts
        starts = index.starts[chosen, node_type]
        runs = self._runs("nodes", columns, starts, starts + index.sizes[chosen, node_type])
        return (batch for rows in runs for batch in rows.to_batches())

    def table(self, table: TableName, columns: Sequence[str]) -> pa.Table:
        """Return whole columns in memory. This is meant for narrow columns, such as ids and labels."""
        batches = list(self.batches(table, columns))
        return pa.Table.from_batches(batches) if batches else self.schema(table).empty_table().select(columns)

    def take(self, table: ItemTable, columns: Sequence[str], ids: np.ndarray) -> pa.Table:
        """Return the rows of some internal ids. Only the row groups that hold them are read."""
        order = ids.argsort()
        wanted = ids[order]
        pieces = [self.schema(table).empty_table().select(columns)]
        for first, rows in self._groups(table, columns, lambda *span: bool(np.ptp(wanted.searchsorted(span)))):
            pieces.append(rows.take(wanted[slice(*wanted.searchsorted([first, first + len(rows)]))] - first))
        return pa.concat_tables(pieces).take(order.argsort())

    def links(self, table: LinkTable, keys: np.ndarray) -> pa.Table:
        """Return the rows of some distinct, ascending `edge_key`s. Only the parts that own their targets are read."""
        parts = np.flatnonzero(np.diff((keys >> 32).searchsorted(self.bounds))).tolist()
        pieces = [self.schema(table).empty_table()]
        for name in self.manifest.part_files(table, parts) + (self.manifest.segment_files(table) if parts else []):
            with self._open(name) as file:
                for group in range(file.num_row_groups):
                    stored = keys_of(_read(file, group, ["src", "dst"]))
                    if len(found := _positions(stored, keys, is_sorted=table == "edges")):
                        pieces.append(_read(file, group, None).take(found))
        return latest_edges(pieces) if table == "edges" else pa.concat_tables(pieces)

    def _groups(
        self, table: ItemTable, columns: Sequence[str], is_wanted: Callable[[int, int], bool]
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield each row group for which `is_wanted(first, stop)` holds, with its first internal id."""
        manifest = self.manifest
        names = manifest.part_files(table, range(len(manifest.parts)))
        files = [(name, getattr(part, table)) for name, part in zip(names, manifest.parts, strict=False)]
        files += [(segment.file(table), getattr(segment, table)) for segment in manifest.segments]
        stop = 0
        for name, size in files:
            first = stop
            stop += size
            if size and is_wanted(first, stop):
                with self._open(name) as file:
                    for group in range(file.num_row_groups):
                        rows = file.metadata.row_group(group).num_rows
                        if is_wanted(first, first + rows):
                            yield first, _read(file, group, columns)
                        first += rows

    def _runs(
        self, table: ItemTable, columns: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Iterator[pa.Table]:
        """Yield the rows of ascending ranges of internal ids."""
        ranges = np.stack([starts, stops], 1)[stops > starts]

        def within(first: int, stop: int) -> np.ndarray:
            return ranges[ranges[:, 1].searchsorted(first, "right") : ranges[:, 0].searchsorted(stop)].clip(first, stop)

        for first, rows in self._groups(table, columns, lambda *span: len(within(*span)) > 0):
            yield from (rows[start - first : stop - first] for start, stop in within(first, first + len(rows)))

    @cached_property
    def _hashes(self) -> np.ndarray:
        return self.table("nodes", ["hash"])["hash"].to_numpy()

    def _merged(self, table: LinkTable, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.Table]:
        read = list(dict.fromkeys([*columns, *ORDER[table]]))
        span = self.bounds[[parts[0], parts[-1] + 1]]

        def inside(name: str) -> Iterator[pa.Table]:
            return (rows[slice(*rows["dst"].to_numpy().searchsorted(span))] for rows in self.row_groups([name], read))

        sharded = self.row_groups(self.manifest.part_files(table, parts), read)
        for pieces in in_step([sharded, *map(inside, self.manifest.segment_files(table))]):
            if table == "edges":
                yield latest_edges(list(pieces.values())).select(columns)
            else:
                yield ordered_history(pieces, self._hashes).select(columns)


def _read(file: pq.ParquetFile, group: int, columns: Sequence[str] | None) -> pa.Table:
    return file.read_row_group(group, columns=None if columns is None else list(columns), use_threads=False)


def _positions(stored: np.ndarray, wanted: np.ndarray, is_sorted: bool) -> np.ndarray:
    """Return the positions of the `stored` keys that are among the ascending `wanted` ones."""
    if not len(stored):
        return stored
    wanted = wanted[wanted.searchsorted(stored.min()) : wanted.searchsorted(stored.max(), "right")]
    if not is_sorted:
        return np.flatnonzero(np.isin(stored, wanted))
    at = stored.searchsorted(wanted)
    return at[stored[at] == wanted]


def find_store(reference: StoreReference, folder: Location, way_out: str = "") -> Store:
    """Open the store that a record in `folder` refers to. It must be unchanged, except for appended rows."""
    for place in folder.places(reference.path, reference.relative):
        if Manifest.found_in(place) and (store := Store.open(place)).manifest.continues(reference.fingerprint):
            return store
    raise InputError(f"{folder}: its store {reference.path} has moved or changed. {way_out}".rstrip())


def matrix(column: pa.FixedSizeListArray) -> np.ndarray:
    """Return a list column as a [rows, width] array, without a copy."""
    return column.flatten().to_numpy().reshape(len(column), column.type.list_size)


def list_column(rows: np.ndarray) -> pa.FixedSizeListArray:
    """Return a [rows, width] array as a list column."""
    return pa.FixedSizeListArray.from_arrays(pa.array(np.ascontiguousarray(rows).reshape(-1)), rows.shape[1])


@dataclass(kw_only=True)
class MaskedStore(Store):
    """A view of a store without some of its edges, in both directions and at all times.

    Every back end builds its graph from `batches`, so nothing that is sampled or derived can see those edges. The view
    has its own fingerprints, which keep its cached arrays and structure vectors apart from the whole store's. Its
    degree features must be read through `cached_features`, which recomputes them.
    """

    whole: Store
    #: The ascending `edge_key`s of the hidden edges.
    keys: np.ndarray

    def reference(self, seen_from: Location | None = None) -> StoreReference:
        return self.whole.reference(seen_from)

    def batches(
        self, table: TableName, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        if table in ("edges", "history"):
            batches = self.whole.batches(table, list(dict.fromkeys([*columns, "src", "dst"])), parts)
            return (batch.filter(~self._are_hidden(keys_of(batch))).select(columns) for batch in batches)
        return self.whole.batches(table, columns, parts)

    def _are_hidden(self, keys: np.ndarray) -> np.ndarray:
        return self.keys[self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)] == keys


def _keys_both_ways(pairs: np.ndarray) -> np.ndarray:
    return np.unique(np.r_[edge_key(*pairs.T), edge_key(*pairs.T[::-1])])


def are_edges(store: Store, pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the [n, 2] pairs of nodes that an edge of the store joins, in either direction."""
    stored = keys_of(store.links("edges", _keys_both_ways(pairs)))
    return np.isin(edge_key(*pairs.T), stored) | np.isin(edge_key(*pairs.T[::-1]), stored)


def without_edges(store: Store, pairs: np.ndarray) -> Store:
    """Return the store without the edges between these [n, 2] pairs of nodes."""
    if not len(pairs):
        return store
    keys = _keys_both_ways(pairs)
    name = hashlib.sha256(keys.tobytes()).hexdigest()

    def hidden_rows(table: LinkTable) -> list[int]:
        owners = store.bounds.searchsorted(store.links(table, keys)["dst"].to_numpy(), "right") - 1
        return np.bincount(owners, minlength=len(store.manifest.parts)).tolist()

    manifest = store.manifest.model_copy(deep=True)
    manifest.parts[:] = [
        part.model_copy(update={"edges": part.edges - hidden})
        for part, hidden in zip(manifest.parts, hidden_rows("edges"), strict=True)
    ]
    if manifest.history:
        manifest.history[:] = np.subtract(manifest.history, hidden_rows("history")).tolist()
    manifest.revisions[:] = [
        revision.model_copy(update={"fingerprint": digest(revision.fingerprint, name)})
        for revision in manifest.revisions
    ]
    manifest = manifest.model_copy(update={"fingerprint": digest(manifest.fingerprint, name)})
    return MaskedStore(store.location, manifest, whole=store, keys=keys)


def unmasked(store: Store) -> Store:
    """Return the store with all of its edges."""
    return store.whole if isinstance(store, MaskedStore) else store
