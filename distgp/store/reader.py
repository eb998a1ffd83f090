"""Stream a store's Parquet files. Readers get its appended segments merged in, as if it had been sharded at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgp.errors import DistgpError, InputError
from distgp.formats.manifest import Manifest, TableName, part_file
from distgp.formats.records import StoreReference
from distgp.io.location import Location
from distgp.store import cache, merge
from distgp.store.kinds import NodeTypeIndex

#: The tables with a row for each internal id, and those that are sorted by dst.
ItemTable = Literal["nodes", "graphs"]
LinkTable = Literal["edges", "history"]


@dataclass
class Store:
    location: Location
    manifest: Manifest
    #: Whether a file's checksum is confirmed before it is first read. That takes reading all of it.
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
        """Part p owns the nodes from `bounds[p]` up to `bounds[p + 1]`."""
        return np.cumsum([0, *(part.nodes for part in self.manifest.parts)])

    def reference(self, seen_from: Location | None = None) -> StoreReference:
        """What a record in the folder `seen_from` keeps, to find this store again."""
        relative = None
        if seen_from and seen_from.is_local and self.location.is_local:
            relative = os.path.relpath(self.location.uri, seen_from.uri)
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
        """Of some of its files, as they are."""
        for name in names:
            with self._open(name) as file:
                for group in range(file.num_row_groups):
                    yield _read(file, group, columns)

    def batches(
        self, table: TableName, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of `table` in internal order. For edges and history, `parts` follow each other."""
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
        self, kind: int, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of nodes/ that are of one kind."""
        kinds = NodeTypeIndex(self.manifest)
        chosen = slice(None) if parts is None else parts
        starts = kinds.starts[chosen, kind]
        runs = self._runs("nodes", columns, starts, starts + kinds.sizes[chosen, kind])
        return (batch for rows in runs for batch in rows.to_batches())

    def table(self, table: TableName, columns: Sequence[str]) -> pa.Table:
        """Whole columns in memory. Meant for narrow ones, such as ids and labels."""
        batches = list(self.batches(table, columns))
        return pa.Table.from_batches(batches) if batches else self.schema(table).empty_table().select(columns)

    def take(self, table: ItemTable, columns: Sequence[str], ids: np.ndarray) -> pa.Table:
        """The rows of some internal ids. Only the row groups that hold them are read."""
        order = ids.argsort()
        wanted = ids[order]
        pieces = [self.schema(table).empty_table().select(columns)]
        for first, rows in self._groups(table, columns, lambda *span: bool(np.ptp(wanted.searchsorted(span)))):
            pieces.append(rows.take(wanted[slice(*wanted.searchsorted([first, first + len(rows)]))] - first))
        return pa.concat_tables(pieces).take(order.argsort())

    def links(self, table: LinkTable, keys: np.ndarray) -> pa.Table:
        """The rows of some distinct, ascending `edge_key`s. Only the parts that own their targets are read."""
        parts = np.flatnonzero(np.diff((keys >> 32).searchsorted(self.bounds))).tolist()
        pieces = [self.schema(table).empty_table()]
        for name in self.manifest.part_files(table, parts) + (self.manifest.segment_files(table) if parts else []):
            with self._open(name) as file:
                for group in range(file.num_row_groups):
                    stored = merge.keys_of(_read(file, group, ["src", "dst"]))
                    if len(found := _positions(stored, keys, is_sorted=table == "edges")):
                        pieces.append(_read(file, group, None).take(found))
        return merge.latest_edges(pieces) if table == "edges" else pa.concat_tables(pieces)

    def _groups(
        self, table: ItemTable, columns: Sequence[str], is_wanted: Callable[[int, int], bool]
    ) -> Iterator[tuple[int, pa.Table]]:
        """The row groups whose range of internal ids is wanted, each with its first id."""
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
        """The rows of ascending ranges of internal ids."""
        ranges = np.stack([starts, stops], 1)[stops > starts]

        def within(first: int, stop: int) -> np.ndarray:
            return ranges[ranges[:, 1].searchsorted(first, "right") : ranges[:, 0].searchsorted(stop)].clip(first, stop)

        for first, rows in self._groups(table, columns, lambda *span: len(within(*span)) > 0):
            yield from (rows[start - first : stop - first] for start, stop in within(first, first + len(rows)))

    @cached_property
    def _hashes(self) -> np.ndarray:
        return self.table("nodes", ["hash"])["hash"].to_numpy()

    def _merged(self, table: LinkTable, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.Table]:
        read = list(dict.fromkeys([*columns, *merge.ORDER[table]]))
        span = self.bounds[[parts[0], parts[-1] + 1]]

        def inside(name: str) -> Iterator[pa.Table]:
            return (rows[slice(*rows["dst"].to_numpy().searchsorted(span))] for rows in self.row_groups([name], read))

        sharded = self.row_groups(self.manifest.part_files(table, parts), read)
        for pieces in merge.in_step([sharded, *map(inside, self.manifest.segment_files(table))]):
            if table == "edges":
                yield merge.latest_edges(list(pieces.values())).select(columns)
            else:
                yield merge.ordered_history(pieces, self._hashes).select(columns)


def _read(file: pq.ParquetFile, group: int, columns: Sequence[str] | None) -> pa.Table:
    return file.read_row_group(group, columns=None if columns is None else list(columns), use_threads=False)


def _positions(stored: np.ndarray, wanted: np.ndarray, is_sorted: bool) -> np.ndarray:
    """Of the stored keys that are among the ascending `wanted` ones."""
    if not len(stored):
        return stored
    wanted = wanted[wanted.searchsorted(stored.min()) : wanted.searchsorted(stored.max(), "right")]
    if not is_sorted:
        return np.flatnonzero(np.isin(stored, wanted))
    at = stored.searchsorted(wanted)
    return at[stored[at] == wanted]


def find_store(reference: StoreReference, folder: Location, way_out: str = "") -> Store:
    """The store that a record in `folder` refers to, if it is still there, and unchanged but for appended rows."""
    places = [Location.of(reference.path)]
    if reference.relative and folder.is_local:
        places.insert(0, Location.of(os.path.join(folder.uri, reference.relative)))
    for place in places:
        if Manifest.found_in(place) and (store := Store.open(place)).manifest.continues(reference.fingerprint):
            return store
    raise InputError(f"{folder}: its store {reference.path} has moved or changed. {way_out}".rstrip())


def matrix(column: pa.FixedSizeListArray) -> np.ndarray:
    """A list column as a [rows, width] array, without a copy."""
    return column.flatten().to_numpy().reshape(len(column), column.type.list_size)


def list_column(rows: np.ndarray) -> pa.FixedSizeListArray:
    """A [rows, width] array as a list column."""
    return pa.FixedSizeListArray.from_arrays(pa.array(np.ascontiguousarray(rows).reshape(-1)), rows.shape[1])
