"""The first seam: who is whose neighbour. Code above it cannot tell where the edges are kept."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor

from distgp.sampling import backends
from distgp.sampling.segments import locate, runs, to_ptr, to_rows
from distgp.store.decode import CsrArrays

#: The fan-out that takes every neighbour.
ALL = -1


@dataclass(frozen=True)
class Neighbours:
    """Edges into a list of nodes: those into the i-th come from `col[ptr[i]:ptr[i + 1]]`. Indices are int64."""

    ptr: Tensor
    col: Tensor
    weight: Tensor | None = None
    attr: Tensor | None = None

    def rows(self) -> Tensor:
        return to_rows(self.ptr, len(self.col))

    def select(self, keep: Tensor) -> "Neighbours":
        """Only the edges where `keep` is true."""
        weight, attr = (None if values is None else values[keep] for values in (self.weight, self.attr))
        return Neighbours(to_ptr(keep)[self.ptr], self.col[keep], weight, attr)

    @staticmethod
    def concatenate(pieces: "list[Neighbours]") -> "Neighbours":
        if len(pieces) == 1:
            return pieces[0]
        weights = [piece.weight for piece in pieces if piece.weight is not None]
        attrs = [piece.attr for piece in pieces if piece.attr is not None]
        return Neighbours(
            to_ptr(torch.cat([piece.ptr.diff() for piece in pieces])),
            torch.cat([piece.col for piece in pieces]),
            torch.cat(weights) if weights else None,
            torch.cat(attrs) if attrs else None,
        )


def check_ids(ids: Tensor, start: int, stop: int) -> None:
    """Native code does not check. A GPU does, and asking it here would make the host wait."""
    if ids.is_cpu and ids.numel():
        low, high = ids.aminmax()
        if low < start or high >= stop:
            raise IndexError(f"node ids must lie in [{start}, {stop}), but range from {int(low)} to {int(high)}")


class GraphStore(ABC):
    """A node's neighbours are the sources of the edges into it. Node ids are int64 tensors on `degree`'s device."""

    #: Per node: how many edges end there, their summed weight, and its self-loop's weight (-1 if it has none).
    degree: Tensor
    strength: Tensor
    loop: Tensor

    @abstractmethod
    def neighbours(self, nodes: Tensor, fanout: int = ALL, key: int = 0, keyed: bool = True) -> Neighbours:
        """Up to `fanout` neighbours of each node; with `ALL`, in ascending order.

        If `keyed`, a node's sample depends on `key` and the node alone. Otherwise pyg-lib may draw it.
        """

    @abstractmethod
    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        """Whether each src is a neighbour of its dst."""

    def induce(self, nodes: Tensor, groups: Tensor) -> Neighbours:
        """The edges inside each group `nodes[groups[g]:groups[g + 1]]`, with `col` as positions in `nodes`.

        A group's nodes must be distinct and ascending.
        """
        check_ids(nodes, 0, len(self.degree))
        offset = to_rows(groups, len(nodes)) * len(self.degree)
        members = offset + nodes
        pieces = []
        for run in list(runs(self.degree[nodes], 1 << 22)) or [slice(0, 0)]:
            found = self.neighbours(nodes[run])
            position, inside = locate(offset[run][found.rows()] + found.col, members)
            pieces.append(Neighbours(found.ptr, position, found.weight, found.attr).select(inside))
        return Neighbours.concatenate(pieces)


def on_device(topology: GraphStore) -> "TypeGuard[CsrGraphStore]":
    """Whether to sample `padded`, so that the host never waits to learn a size."""
    return isinstance(topology, CsrGraphStore) and not topology.col.is_cpu and len(topology.col) > 0


class CsrGraphStore(GraphStore):
    """Edges in the host cache or on a GPU. A shard answers for its own nodes, and its arrays start at `first`."""

    def __init__(self, arrays: CsrArrays, device: torch.device | str = "cpu") -> None:
        self.first = arrays.first
        self.ptr, self.col, self.strength, self.loop = (
            torch.from_numpy(array).to(device) for array in (arrays.ptr, arrays.col, arrays.strength, arrays.loop)
        )
        self.weight, self.attr = (
            None if array is None else torch.from_numpy(array).to(device) for array in (arrays.weight, arrays.attr)
        )
        self.degree = self.ptr.diff()

    def _rows(self, nodes: Tensor) -> Tensor:
        check_ids(nodes, self.first, self.first + len(self.degree))
        return (nodes - self.first if self.first else nodes).contiguous()

    def _with_values(self, ptr: Tensor, col: Tensor, edges: Tensor) -> Neighbours:
        weight, attr = (None if values is None else values[edges].float() for values in (self.weight, self.attr))
        return Neighbours(ptr, col.long(), weight, attr)

    def neighbours(self, nodes: Tensor, fanout: int = ALL, key: int = 0, keyed: bool = True) -> Neighbours:
        rows = self._rows(nodes)
        limit = len(self.col) if fanout == ALL else min(fanout, len(self.col))
        starts, degrees = self.ptr.index_select(0, rows).long(), self.degree.index_select(0, rows).long()
        ptr = to_ptr(degrees.clamp(max=limit))
        if not keyed and rows.is_cpu and fanout != ALL and limit and len(rows) and backends.has_pyg_lib():
            edges = backends.pick_with_pyg_lib(self.ptr, self.col, rows, limit, key)
        elif compiled := backends.kernels(rows):
            arrays = (tensor.contiguous().numpy() for tensor in (starts, degrees, nodes.long(), ptr))
            edges = torch.from_numpy(compiled.pick_edges(*arrays, key))
        else:
            edges = backends.pick_with_torch(starts, degrees, nodes, limit, key)
        return self._with_values(ptr, self.col.index_select(0, edges), edges)

    def padded(self, nodes: Tensor, fanout: int, key: int) -> tuple[Neighbours, Tensor]:
        """The keyed sample as exactly `fanout` edges per node, and which are real. No shape depends on the data."""
        degrees = self.degree[nodes].long()
        slots = backends.pick_slots(degrees, nodes, fanout, key)
        real = (slots < degrees[:, None]).flatten()
        chosen = (self.ptr[nodes, None] + slots).flatten() * real
        return self._with_values(to_ptr(torch.full_like(degrees, fanout)), self.col[chosen], chosen), real

    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        rows = self._rows(dst)
        if not len(self.col) or not len(rows):
            return torch.zeros_like(src, dtype=torch.bool)
        low, size = self.ptr[rows].long(), self.degree[rows].long()
        present = size > 0
        for _ in range(int(size.max()).bit_length()):  # a binary search in every row at once
            half = size // 2
            low = torch.where(self.col[(low + half).clamp(max=len(self.col) - 1)] <= src, low + half, low)
            size = size - half
        return present & (self.col[low.clamp(max=len(self.col) - 1)] == src)

    def induce(self, nodes: Tensor, groups: Tensor) -> Neighbours:
        if not (compiled := backends.kernels(nodes)):
            return super().induce(nodes, groups)
        arrays = (tensor.numpy() for tensor in (self.ptr, self.col, self._rows(nodes), groups.contiguous()))
        return self._with_values(*map(torch.from_numpy, compiled.induce(*arrays)))
