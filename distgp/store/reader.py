"""Stream a store's Parquet parts."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.store.manifest import Manifest, TableName, part_file
from distgp.store.records import StoreReference


@dataclass
class Store:
    location: Location
    manifest: Manifest
    _verified: dict[str, Location] = field(default_factory=dict, repr=False)

    @staticmethod
    def open(path: str | os.PathLike[str] | Location) -> "Store":
        location = Location.of(path)
        return Store(location, Manifest.read(location))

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

    def batches(
        self, table: TableName, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Row groups of `table` in internal order. Each file's checksum is confirmed before it is first read."""
        for part in range(len(self.manifest.parts)) if parts is None else parts:
            name = part_file(table, part)
            if name not in self._verified:
                self._verified[name] = self.manifest.verified(self.location, name)
            with self._verified[name].open() as stream:
                file = pq.ParquetFile(stream)
                for group in range(file.num_row_groups):
                    yield from file.read_row_group(group, columns=list(columns), use_threads=False).to_batches()

    def batches_of_kind(
        self, kind: int, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of nodes/ that are of one kind."""
        tables = self.manifest.tables
        for part in range(len(self.manifest.parts)) if parts is None else parts:
            start = sum(table.rows[part] for table in tables[:kind])
            stop = start + tables[kind].rows[part]
            for batch in self.batches("nodes", columns, [part]) if stop > start else ():
                if start < len(batch):
                    yield batch[max(start, 0) : stop]
                start -= len(batch)
                stop -= len(batch)
                if stop <= 0:
                    break

    def table(self, table: TableName, columns: Sequence[str]) -> pa.Table:
        """Whole columns in memory. Meant for narrow ones, such as ids and labels."""
        batches = list(self.batches(table, columns))
        if batches:
            return pa.Table.from_batches(batches)
        with (self.location / part_file(table, 0)).open() as stream:
            return pq.read_table(stream, columns=list(columns))


def find_store(reference: StoreReference, folder: Location, way_out: str = "") -> Store:
    """The store that a record in `folder` refers to, if it is still there and unchanged."""
    places = [Location.of(reference.path)]
    if reference.relative and folder.is_local:
        places.insert(0, Location.of(os.path.join(folder.uri, reference.relative)))
    for place in places:
        if Manifest.found_in(place) and (store := Store.open(place)).manifest.fingerprint == reference.fingerprint:
            return store
    raise InputError(f"{folder}: its store {reference.path} has moved or changed. {way_out}".rstrip())


def matrix(column: pa.FixedSizeListArray) -> np.ndarray:
    """A list column as a [rows, width] array, without a copy."""
    return column.flatten().to_numpy().reshape(len(column), column.type.list_size)


def list_column(rows: np.ndarray) -> pa.FixedSizeListArray:
    """A [rows, width] array as a list column."""
    return pa.FixedSizeListArray.from_arrays(pa.array(np.ascontiguousarray(rows).reshape(-1)), rows.shape[1])
