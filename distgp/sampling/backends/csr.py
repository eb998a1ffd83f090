"""The graph store over arrays that this process can address."""

import numpy as np
import torch
from torch import Tensor

from distgp.sampling import backends
from distgp.sampling.backends import keyed, pyg_lib
from distgp.store.decode import CsrArrays
from distgp.store.graph_store import (
    ALL,
    GraphStore,
    HopInput,
    Neighbours,
    PaddedNeighbours,
    check_ids,
    select_optional,
    to_ptr,
)

#: Above this fan-out, padding would cost a GPU more than waiting does.
MAX_PADDED_FANOUT = 32


class CsrGraphStore(GraphStore):
    """Edges in the host cache or on a GPU. A shard answers for its own nodes, and its arrays start at `first`."""

    def __init__(self, arrays: CsrArrays, device: torch.device | str = "cpu") -> None:
        def placed(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        self.first = arrays.first
        self.ptr = placed(arrays.ptr)
        self.col = placed(arrays.col)
        self.weight = None if arrays.weight is None else placed(arrays.weight)
        self.attr = None if arrays.attr is None else placed(arrays.attr)
        self.degree = self.ptr.diff()
        self.strength = placed(arrays.strength)
        self.loop = placed(arrays.loop)
        if not self.col.is_cpu and len(self.col):
            self.max_padded_fanout = MAX_PADDED_FANOUT

    def _rows(self, nodes: Tensor) -> Tensor:
        check_ids(nodes, self.first, self.first + len(self.degree))
        return (nodes - self.first).contiguous()

    def _values(self, edges: Tensor | slice) -> tuple[Tensor | None, Tensor | None]:
        return select_optional(self.weight, edges), None if self.attr is None else self.attr[edges].float()

    def _with_values(self, ptr: Tensor, col: Tensor, edges: Tensor | slice) -> Neighbours:
        return Neighbours(ptr, col.long(), *self._values(edges))

    def sample(self, hop: HopInput) -> Neighbours:
        rows = self._rows(hop.nodes)
        degrees = self.degree.index_select(0, rows).long()
        fanout = len(self.col) if hop.fanout == ALL else min(hop.fanout, len(self.col))
        starts = self.ptr.index_select(0, rows).long()
        if hop.backend == "pyg-lib" and rows.is_cpu and len(rows) and 0 < fanout < len(self.col):
            edges = pyg_lib.pick_edges(starts, degrees, self.col, fanout, hop.key)
        else:
            edges = keyed.pick_edges(starts, degrees, hop.nodes, fanout, hop.key)
        return self._with_values(to_ptr(degrees.clamp(max=fanout)), self.col.index_select(0, edges), edges)

    def span(self, start: int, stop: int) -> Neighbours:
        ptr = self.ptr[start - self.first : stop - self.first + 1].long()
        edges = slice(*ptr[[0, -1]].tolist())
        return self._with_values(ptr - edges.start, self.col[edges], edges)

    def padded(self, nodes: Tensor, fanout: int, key: int | Tensor) -> PaddedNeighbours:
        degrees = self.degree[nodes].long()
        slots = keyed.pick_slots(degrees, nodes, fanout, key)
        real = slots < degrees[..., None]
        edges = (self.ptr[nodes][..., None] + slots) * real
        return PaddedNeighbours(self.col[edges].long(), real, *self._values(edges))

    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        rows = self._rows(dst)
        if not len(self.col) or not len(rows):
            return torch.zeros_like(src, dtype=torch.bool)
        low = self.ptr[rows].long()
        size = self.degree[rows].long()
        has_neighbours = size > 0
        for _ in range(int(size.max()).bit_length()):  # a binary search in every row at once
            half = size // 2
            low = torch.where(self.col[(low + half).clamp(max=len(self.col) - 1)] <= src, low + half, low)
            size = size - half
        return has_neighbours & (self.col[low.clamp(max=len(self.col) - 1)] == src)

    def induce(self, nodes: Tensor, groups: Tensor) -> Neighbours:
        compiled = backends.kernels(nodes)
        if not compiled:
            return super().induce(nodes, groups)
        arrays = (tensor.numpy() for tensor in (self.ptr, self.col, self._rows(nodes), groups.contiguous()))
        return self._with_values(*map(torch.from_numpy, compiled.induce(*arrays)))
