"""The arrays that a model saves for one store: a row for each node, in Parquet files that match the store's parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.formats.records import ArrayRecord, RepresentationRecord, StructureRecord
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.tensors import Tensors, load_tensors

#: A row group is the least that can be read, so small ones make a few scattered rows cheap.
GROUP_ROWS = 256
#: The most rows that are read or written at once.
BLOCK_ROWS = 64 * GROUP_ROWS
#: Each row is one binary value of this column, which Arrow reads ten times as fast as a list of numbers.
COLUMN = "row"
#: The metadata of each Parquet file names its array and its part under this key.
IDENTITY = b"distgp.part"
STATISTICS = "statistics.safetensors"


@dataclass(frozen=True)
class SavedArray:
    """A saved [nodes, width] array."""

    folder: Location
    record: ArrayRecord

    def write_part(self, part: int, rows: Callable[[int, int], Tensor]) -> tuple[str, Checksum]:
        """Write the file of one part, and return its name and checksum. `rows(start, stop)` gives a range of nodes."""
        record = self.record
        file = self.folder / f"part-{part}.parquet"
        first, stop = self.bounds[part : part + 2].tolist()
        row_type = pa.binary(record.width * np.dtype(record.dtype).itemsize)
        schema = pa.schema([pa.field(COLUMN, row_type, False)], {IDENTITY: f"{record.fingerprint}-{part}"})
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        with file.writer() as stream, pq.ParquetWriter(stream, schema, write_page_checksum=True, **plain) as writer:
            for start in range(first, stop, BLOCK_ROWS):
                block = rows(start, min(start + BLOCK_ROWS, stop)).to(getattr(torch, record.dtype)).cpu()
                column = pa.Array.from_buffers(row_type, len(block), [None, pa.py_buffer(block.contiguous().numpy())])
                writer.write_table(pa.table([column], schema=schema), GROUP_ROWS)
        return file.name, Checksum.of(file)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The first node of each part, and finally the number of nodes."""
        return np.cumsum([0, *self.record.parts])

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield all rows in order, in the precision that they are saved in."""
        nodes = self.record.nodes
        return (self.read(np.arange(start, min(start + BLOCK_ROWS, nodes))) for start in range(0, nodes, BLOCK_ROWS))

    def read(self, nodes: np.ndarray) -> np.ndarray:
        """Return the [len(nodes), width] rows of some nodes. Only the row groups that hold them are read."""
        rows = np.empty((len(nodes), self.record.width), self.record.dtype)
        parts = self.bounds.searchsorted(nodes, "right") - 1
        for part in np.unique(parts).tolist():
            inside = parts == part
            rows[inside] = self._read_part(part, nodes[inside] - self.bounds[part])
        return rows

    def _read_part(self, part: int, rows: np.ndarray) -> np.ndarray:
        if (name := f"part-{part}.safetensors") in self.record.files:  # Structure vectors of format version 1.
            return load_tensors(self.folder, self.record, name)["vectors"].numpy()[rows]
        groups, position = np.unique(rows // GROUP_ROWS, return_inverse=True)
        with self._open(part) as file:
            column = file.read_row_groups(groups, use_threads=False)[COLUMN].combine_chunks()
        values = np.frombuffer(column.buffers()[1], self.record.dtype, len(column) * self.record.width)
        return values.reshape(len(column), -1)[position * GROUP_ROWS + rows % GROUP_ROWS]

    @contextmanager
    def _open(self, part: int) -> Iterator[pq.ParquetFile]:
        """Open a part without reading all of it. Its pages have checksums, and its metadata shows a swap."""
        name = f"part-{part}.parquet"
        try:
            with (self.folder / name).open() as stream:
                file = pq.ParquetFile(stream, page_checksum_verification=True)
                if (file.metadata.metadata or {}).get(IDENTITY) != f"{self.record.fingerprint}-{part}".encode():
                    raise InputError(f"{self.folder / name} was replaced while this job read it. Repeat the command.")
                yield file
        except (pa.ArrowException, OSError):
            self.record.verified(self.folder, name)
            raise

    def copy_to(self, folder: Location) -> Self:
        """Return the array in another folder. On one local file system, both share their files' bytes."""
        if folder != self.folder:
            for name in self.record.files:
                self.record.verified(self.folder, name).link_or_copy_to(folder / name)
            self.record.write(folder)
        return type(self)(folder, self.record)


@dataclass(frozen=True)
class Structure(SavedArray):
    """The saved structure vectors of one store."""

    record: StructureRecord

    @staticmethod
    def open(folder: Location) -> "Structure":
        return Structure(folder, StructureRecord.read(folder))

    @property
    def known_nodes(self) -> int:
        """The number of nodes, counted from the first, that are sure to have a vector of their own."""
        return self.record.nodes


@dataclass(frozen=True)
class SavedRepresentation:
    """The arrays that pretraining has derived from one store, and the statistics that they were derived with."""

    folder: Location
    record: RepresentationRecord

    @staticmethod
    def open(folder: Location) -> "SavedRepresentation":
        return SavedRepresentation(folder, RepresentationRecord.read(folder))

    def array(self, name: str) -> SavedArray | None:
        record = self.record.arrays.get(name)
        return SavedArray(self.folder / name, record) if record else None

    def statistics(self) -> Tensors:
        return load_tensors(self.folder, self.record, STATISTICS)

    def copy_to(self, folder: Location) -> "SavedRepresentation":
        for name, record in self.record.arrays.items():
            SavedArray(self.folder / name, record).copy_to(folder / name)
        self.record.verified(self.folder, STATISTICS).copy_to(folder / STATISTICS)
        self.record.write(folder)
        return SavedRepresentation(folder, self.record)
