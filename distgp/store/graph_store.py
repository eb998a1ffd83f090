"""The interface that gives nodes' neighbours, from the host cache, a GPU or shard actors, and helpers for CSR rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

#: The fan-out that takes every neighbour.
ALL = -1
#: The number of edges that are read at once, where all edges of many nodes are needed.
EDGES_AT_ONCE = 1 << 22
#: Both samplers draw uniformly without replacement. A "keyed" sample depends only on the key and the node. pyg-lib
#: draws from a generator that the key seeds, so its sample for a node also depends on the rest of the batch.
SamplerBackend = Literal["pyg-lib", "keyed"]


@dataclass(frozen=True)
class HopInput:
    """A request for up to `fanout` neighbours of each node. With `ALL`, they come in ascending order."""

    nodes: Tensor
    fanout: int = ALL
    key: int = 0
    backend: SamplerBackend = "keyed"


@dataclass(frozen=True)
class Neighbours:
    """The edges into a list of nodes. Those into the i-th come from the int64 ids `col[ptr[i]:ptr[i + 1]]`."""

    ptr: Tensor
    col: Tensor
    weight: Tensor | None = None
    attr: Tensor | None = None

    def rows(self) -> Tensor:
        """Return for each edge the position of its target in the list of nodes."""
        return to_rows(self.ptr, len(self.col))

    def select(self, keep: Tensor) -> "Neighbours":
        """Return only the edges for which the mask `keep` is true."""
        ptr = to_ptr(keep)[self.ptr]
        return Neighbours(ptr, self.col[keep], select_optional(self.weight, keep), select_optional(self.attr, keep))

    def of_rows(self, rows: Tensor) -> "Neighbours":
        """Return the edges into the nodes at these positions of the list."""
        counts = self.ptr.diff().index_select(0, rows)
        edges = concat_ranges(self.ptr.index_select(0, rows), counts)
        col = self.col.index_select(0, edges)
        return Neighbours(to_ptr(counts), col, select_optional(self.weight, edges), select_optional(self.attr, edges))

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


@dataclass(frozen=True)
class PaddedNeighbours:
    """A fixed number of edges into each node. Every tensor starts with the axes [*nodes.shape, fanout]."""

    col: Tensor
    #: Whether the edge exists, and is not padding.
    real: Tensor
    weight: Tensor | None
    attr: Tensor | None


def check_ids(ids: Tensor, start: int, stop: int) -> None:
    """Raise an `IndexError` for ids outside [start, stop), because native code does not check them.

    Ids on a GPU are skipped. The GPU checks them itself, and reading them here would make the host wait.
    """
    if ids.is_cpu and ids.numel():
        low, high = ids.aminmax()
        if low < start or high >= stop:
            raise IndexError(f"node ids must lie in [{start}, {stop}), but range from {int(low)} to {int(high)}")


class GraphStore(ABC):
    """The edges of a graph. A node's neighbours are the sources of the edges into it.

    Node ids are int64 tensors on the device of `degree`.
    """

    #: For each node: the number of edges into it, their summed weight, and its self-loop's weight or -1 if it has none.
    degree: Tensor
    strength: Tensor
    loop: Tensor
    #: The largest fan-out at which `padded` is the cheaper way to sample. It is 0 except on a GPU.
    max_padded_fanout = 0

    @abstractmethod
    def sample(self, hop: HopInput) -> Neighbours:
        """Return the sampled edges into `hop.nodes`."""

    @abstractmethod
    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        """Return a mask of the pairs in which `src[i]` is a neighbour of `dst[i]`."""

    def neighbours(self, nodes: Tensor, fanout: int = ALL, key: int = 0) -> Neighbours:
        """Return up to `fanout` edges into each of the [n] `nodes`. The sample depends only on `key` and the node."""
        return self.sample(HopInput(nodes, fanout, key))

    def span(self, start: int, stop: int) -> Neighbours:
        """Return all edges into a range of nodes. Never write to them."""
        return self.neighbours(torch.arange(start, stop, device=self.degree.device))

    @cached_property
    def gcn_scale(self) -> Tensor:
        """GCN's factor D^-½ for each node, where a node without a self-loop counts one of weight 1."""
        degree = self.strength + (self.loop < 0)
        return torch.where(degree > 0, degree.rsqrt(), 0)

    def padded(self, nodes: Tensor, fanout: int, key: int | Tensor) -> PaddedNeighbours:
        """Return the sample of `neighbours`, padded to `fanout` edges per node so that no shape depends on the data."""
        raise ValueError(f"only fan-outs up to max_padded_fanout can be padded, and that is {self.max_padded_fanout}")

    def induce(self, nodes: Tensor, groups: Tensor) -> Neighbours:
        """Return the edges within each group of nodes, with `col` as positions in `nodes`.

        Args:
            nodes: [n] The nodes of all groups. Within a group they must be distinct and ascending.
            groups: [groups + 1] Offsets, so that group g is `nodes[groups[g]:groups[g + 1]]`.
        """
        check_ids(nodes, 0, len(self.degree))
        offset = to_rows(groups, len(nodes)) * len(self.degree)
        members = offset + nodes
        pieces = []
        for part in list(split_by_cost(self.degree[nodes], EDGES_AT_ONCE)) or [slice(0, 0)]:
            found = self.neighbours(nodes[part])
            position, inside = locate(offset[part][found.rows()] + found.col, members)
            pieces.append(Neighbours(found.ptr, position, found.weight, found.attr).select(inside))
        return Neighbours.concatenate(pieces)


def to_ptr(counts: Tensor) -> Tensor:
    """Return the [n + 1] int64 offsets of rows with these [n] lengths."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def to_rows(ptr: Tensor, total: int | None = None) -> Tensor:
    """Return the row of each element, given the rows' offsets. With the `total` length, a GPU need not synchronise."""
    return torch.repeat_interleave(ptr.diff(), output_size=total)


def concat_ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """Return `range(start, start + count)` for each start and count, concatenated."""
    offsets = torch.repeat_interleave(starts - to_ptr(counts)[:-1], counts)
    return offsets + torch.arange(len(offsets), device=starts.device)


def split_by_cost(costs: Tensor, budget: int) -> Iterator[slice]:
    """Cut a sequence into slices whose summed cost fits the budget. An element above it gets a slice of its own."""
    ptr = to_ptr(costs.cpu())
    start = 0
    while start < len(costs):
        stop = max(int(torch.searchsorted(ptr, ptr[start] + budget, right=True)) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def locate(wanted: Tensor, ordered: Tensor) -> tuple[Tensor, Tensor]:
    """Return the position of each `wanted` value in the sorted tensor `ordered`, and whether it is there."""
    if not len(ordered):
        return torch.zeros_like(wanted), torch.zeros_like(wanted, dtype=torch.bool)
    position = torch.searchsorted(ordered, wanted.contiguous()).clamp_(max=len(ordered) - 1)
    return position, ordered[position] == wanted


def select_optional(values: Tensor | None, index: Tensor | slice) -> Tensor | None:
    """Return `values[index]`, or None for edge weights or features that the graph does not have."""
    return None if values is None else values[index]
