"""Structure vectors on disk: one row for each node of one store, in files of a fixed number of rows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from distgp.config import digest
from distgp.formats.records import StructureRecord
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.tensors import load_tensors, save_tensors

#: At the default width a file has 8 MB, so that a worker reads little more than the rows that it needs.
ROWS_PER_FILE = 1 << 14


def _file(number: int) -> str:
    return f"part-{number}.safetensors"


@dataclass(frozen=True)
class Structure:
    """The saved structure vectors of one store."""

    folder: Location
    record: StructureRecord
    #: The file that was read last, by its number.
    _loaded: dict[int, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def __reduce__(self) -> tuple:
        return Structure, (self.folder, self.record)

    @staticmethod
    def open(folder: Location) -> "Structure":
        return Structure(folder, StructureRecord.read(folder))

    @staticmethod
    def write(folder: Location, record: StructureRecord, rows: Callable[[int, int], Tensor]) -> "Structure":
        """Save the vectors in `folder`. `rows(start, stop)` must return those of that range of nodes."""
        files: dict[str, Checksum] = {}
        for number, start in enumerate(range(0, record.nodes, ROWS_PER_FILE)):
            vectors = rows(start, min(start + ROWS_PER_FILE, record.nodes))
            files |= save_tensors(folder, _file(number), {"vectors": vectors})
        record = record.model_copy(update={"files": files})
        record.write(folder)
        return Structure(folder, record)

    @property
    def fingerprint(self) -> str:
        return digest(self.record.model_dump(mode="json"))

    @property
    def width(self) -> int:
        return len(self.record.eigenvalues)

    @property
    def known_nodes(self) -> int:
        """The number of nodes, counted from the first, that are sure to have a vector of their own."""
        return self.record.nodes

    def _vectors_in(self, number: int) -> Tensor:
        if number not in self._loaded:
            self._loaded.clear()
            self._loaded[number] = load_tensors(self.folder, self.record, _file(number))["vectors"]
        return self._loaded[number]

    def span(self, start: int, stop: int) -> Tensor:
        """Return the [stop - start, width] vectors of a range of nodes."""
        pieces = []
        for number in range(start // ROWS_PER_FILE, (stop - 1) // ROWS_PER_FILE + 1):
            first = number * ROWS_PER_FILE
            pieces.append(self._vectors_in(number)[max(start - first, 0) : stop - first])
        return torch.cat(pieces)

    def take(self, nodes: Tensor) -> Tensor:
        """Return the [len(nodes), width] vectors of some nodes, reading each file once."""
        rows = torch.empty(len(nodes), self.width)
        files = nodes // ROWS_PER_FILE
        for number in files.unique().tolist():
            inside = files == number
            rows[inside] = self._vectors_in(number)[nodes[inside] % ROWS_PER_FILE]
        return rows

    def copy_to(self, folder: Location) -> "Structure":
        if folder != self.folder:
            for name in self.record.files:
                self.record.verified(self.folder, name).copy_to(folder / name)
            self.record.write(folder)
        return Structure(folder, self.record)
