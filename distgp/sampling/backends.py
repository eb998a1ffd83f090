"""The graph store over CSR arrays, and its two samplers: by hashed keys on any device, and by pyg-lib on a CPU."""

import importlib
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.sampling import keys
from distgp.sampling.batches import to_device
from distgp.store.decode import CsrArrays
from distgp.store.graph_store import (
    ALL,
    GraphStore,
    HopInput,
    Neighbours,
    PaddedNeighbours,
    check_ids,
    concat_ranges,
    select_optional,
    to_ptr,
)

#: Above this fan-out, padding would cost a GPU more than waiting does.
MAX_PADDED_FANOUT = 32


@cache
def optional_import(name: str) -> ModuleType | None:
    """Return the module `name`, or None if it cannot be imported."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):  # OSError: a native library built for another torch
        return None


def kernels(tensor: Tensor) -> ModuleType | None:
    """Return the module of Numba kernels if they can work on `tensor`, and otherwise None."""
    return optional_import("distgp.sampling.numba_kernels") if tensor.is_cpu else None


def has_pyg_lib() -> bool:
    return optional_import("pyg_lib") is not None and hasattr(torch.ops.pyg, "dist_neighbor_sample")


def pick_slots(degrees: Tensor, nodes: Tensor, fanout: int, key: keys.Key) -> Tensor:
    """Return [..., fanout] random positions within each node's row, by Floyd's algorithm.

    A node with fewer neighbours gets the positions in order, and the caller must ignore those past its degree.
    """
    slots = torch.arange(fanout, device=nodes.device)
    last = (degrees[..., None] - fanout).clamp(min=0) + slots
    chosen = keys.bits(key, nodes[..., None], slots) % (last + 1)
    for slot in range(1, fanout):
        taken = (chosen[..., :slot] == chosen[..., slot, None]).any(-1)
        chosen[..., slot] = torch.where(taken, last[..., slot], chosen[..., slot])
    return torch.where(degrees[..., None] > fanout, chosen, slots)


def pick_keyed(starts: Tensor, degrees: Tensor, nodes: Tensor, fanout: int, key: int) -> Tensor:
    """Pick up to `fanout` edges of each node, by hashing the key with the node's id.

    Args:
        starts: [n] the position of each node's first edge.
        degrees: [n] each node's number of edges.
        nodes: [n] the nodes' ids.
        fanout: The most edges to pick for a node.
        key: The source of randomness.

    Returns:
        The positions of the picked edges, node after node.
    """
    counts = degrees.clamp(max=fanout)
    ptr = to_ptr(counts)
    if compiled := kernels(nodes):
        arrays = (tensor.contiguous().numpy() for tensor in (starts, degrees, nodes.long(), ptr))
        return torch.from_numpy(compiled.pick_edges(*arrays, key))
    edges = concat_ranges(starts, counts)
    crowded = (degrees > fanout).nonzero().flatten()
    if len(crowded):
        places = ptr[crowded, None] + torch.arange(fanout, device=nodes.device)
        edges[places] = starts[crowded, None] + pick_slots(degrees[crowded], nodes[crowded], fanout, key)
    return edges


def pick_with_pyg_lib(starts: Tensor, degrees: Tensor, col: Tensor, fanout: int, key: int) -> Tensor:
    """Pick edges as `pick_keyed` does, but by pyg-lib's sampler. `col` holds the sources of all edges.

    On a large CSR that sampler waits for memory at each row and edge. So it is given only these rows, laid end to end,
    and its picks are shifted back. The columns that it reports are ignored.
    """
    if not has_pyg_lib():
        raise InputError(
            "This run samples with pyg-lib, which this host lacks. `distgp doctor` shows how to install it; "
            "or start again with --overwrite --set sampler=keyed."
        )
    ptr = to_ptr(degrees)
    if ptr[-1] > len(col):  # rows repeat. Zeros that are only read take no memory.
        col = torch.from_numpy(np.zeros(int(ptr[-1]), np.int64))
    rows = torch.arange(len(degrees), dtype=col.dtype)
    with keys.seeded(key):
        _, edges, _ = torch.ops.pyg.dist_neighbor_sample(ptr.to(col.dtype), col, rows, fanout)
    return (starts - ptr[:-1]).repeat_interleave(degrees.clamp(max=fanout), output_size=len(edges)).add_(edges)


class CsrGraphStore(GraphStore):
    """Edges in the host cache or on a GPU.

    If they `stay_on_host`, a GPU holds only the arrays with an entry for each node, and is sent the edges it reads.
    """

    def __init__(self, arrays: CsrArrays, device: torch.device | str = "cpu", stay_on_host: bool = False) -> None:
        def per_edge(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to("cpu" if stay_on_host else device)

        self.col = per_edge(arrays.col)
        self.weight = None if arrays.weight is None else per_edge(arrays.weight)
        self.attr = None if arrays.attr is None else per_edge(arrays.attr)
        self.ptr = torch.from_numpy(arrays.ptr).to(device)
        self.degree = self.ptr.diff()
        self.strength = torch.from_numpy(arrays.strength).to(device)
        self.loop = torch.from_numpy(arrays.loop).to(device)
        self._ptr_on_host = arrays.ptr
        if not self.col.is_cpu and len(self.col):
            self.max_padded_fanout = MAX_PADDED_FANOUT

    def _rows(self, nodes: Tensor) -> Tensor:
        check_ids(nodes, 0, len(self.degree))
        return nodes.contiguous()

    def _values(self, edges: Tensor | slice) -> tuple[Tensor | None, Tensor | None]:
        return select_optional(self.weight, edges), None if self.attr is None else self.attr[edges].float()

    def _with_values(self, ptr: Tensor, col: Tensor, edges: Tensor | slice) -> Neighbours:
        values = (col, *self._values(edges))
        col, weight, attr = values if col.device == ptr.device else to_device(values, ptr.device)
        return Neighbours(ptr, col.long(), weight, attr)

    def sample(self, hop: HopInput) -> Neighbours:
        rows = self._rows(hop.nodes)
        degrees = self.degree.index_select(0, rows).long()
        fanout = len(self.col) if hop.fanout == ALL else min(hop.fanout, len(self.col))
        starts = self.ptr.index_select(0, rows).long()
        if hop.backend == "pyg-lib" and rows.is_cpu and len(rows) and 0 < fanout < len(self.col):
            edges = pick_with_pyg_lib(starts, degrees, self.col, fanout, hop.key)
        else:
            edges = pick_keyed(starts, degrees, hop.nodes, fanout, hop.key).to(self.col.device)
        return self._with_values(to_ptr(degrees.clamp(max=fanout)), self.col.index_select(0, edges), edges)

    def span(self, start: int, stop: int) -> Neighbours:
        ptr = self.ptr[start : stop + 1].long()
        edges = slice(int(self._ptr_on_host[start]), int(self._ptr_on_host[stop]))
        return self._with_values(ptr - edges.start, self.col[edges], edges)

    def padded(self, nodes: Tensor, fanout: int, key: int | Tensor) -> PaddedNeighbours:
        degrees = self.degree[nodes].long()
        slots = pick_slots(degrees, nodes, fanout, key)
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
        compiled = kernels(nodes)
        if not compiled:
            return super().induce(nodes, groups)
        arrays = (tensor.numpy() for tensor in (self.ptr, self.col, self._rows(nodes), groups.contiguous()))
        return self._with_values(*map(torch.from_numpy, compiled.induce(*arrays)))
