"""The first seam: who is whose neighbour, whether the edges are in the host cache, on a GPU or with shard actors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

#: The fan-out that takes every neighbour.
ALL = -1
#: Edges that are read at once where all of many nodes' edges are needed.
EDGES_AT_ONCE = 1 << 22
#: Both draw uniformly without replacement. A keyed sample follows from the key and the node alone. pyg-lib draws from
#: a generator that the key seeds, so its sample for a node also depends on the rest of the batch.
SamplerBackend = Literal["pyg-lib", "keyed"]


@dataclass(frozen=True)
class HopInput:
    """Asks for up to `fanout` neighbours of each node; with `ALL`, in ascending order."""

    nodes: Tensor
    fanout: int = ALL
    key: int = 0
    backend: SamplerBackend = "keyed"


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
        ptr = to_ptr(keep)[self.ptr]
        return Neighbours(ptr, self.col[keep], select_optional(self.weight, keep), select_optional(self.attr, keep))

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
    """Each tensor has the shape of the nodes that were asked about, and then an axis of `fanout` edges."""

    col: Tensor
    #: Whether the edge exists.
    real: Tensor
    weight: Tensor | None
    attr: Tensor | None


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
    #: The largest fan-out at which `padded` is the cheaper way to sample. Only on a GPU is there one.
    max_padded_fanout = 0

    @abstractmethod
    def sample(self, hop: HopInput) -> Neighbours: ...

    @abstractmethod
    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        """Whether each src is a neighbour of its dst."""

    def neighbours(self, nodes: Tensor, fanout: int = ALL, key: int = 0) -> Neighbours:
        """Short for `sample`."""
        return self.sample(HopInput(nodes, fanout, key))

    def span(self, start: int, stop: int) -> Neighbours:
        """All edges into a range of nodes. Never write to them."""
        return self.neighbours(torch.arange(start, stop, device=self.degree.device))

    @cached_property
    def gcn_scale(self) -> Tensor:
        """Per node: GCN's D^-½, where the degree counts a loop of weight 1 for each node that has none."""
        degree = self.strength + (self.loop < 0)
        return torch.where(degree > 0, degree.rsqrt(), 0)

    def padded(self, nodes: Tensor, fanout: int, key: int | Tensor) -> PaddedNeighbours:
        """The keyed sample as exactly `fanout` edges per node. No shape depends on the data."""
        raise ValueError(f"only fan-outs up to max_padded_fanout can be padded, and that is {self.max_padded_fanout}")

    def induce(self, nodes: Tensor, groups: Tensor) -> Neighbours:
        """The edges inside each group `nodes[groups[g]:groups[g + 1]]`, with `col` as positions in `nodes`.

        A group's nodes must be distinct and ascending.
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
    """[n] lengths to [n + 1] int64 offsets."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def to_rows(ptr: Tensor, total: int | None = None) -> Tensor:
    """The row of each element. Passing the `total` spares a GPU a wait."""
    return torch.repeat_interleave(ptr.diff(), output_size=total)


def concat_ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """`range(start, start + count)` for each pair, concatenated."""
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
    """For each wanted value: its position in the sorted tensor, and whether it is really there."""
    if not len(ordered):
        return torch.zeros_like(wanted), torch.zeros_like(wanted, dtype=torch.bool)
    position = torch.searchsorted(ordered, wanted.contiguous()).clamp_(max=len(ordered) - 1)
    return position, ordered[position] == wanted


def select_optional(values: Tensor | None, index: Tensor | slice) -> Tensor | None:
    """`values[index]`, for edge weights and features, which a graph need not have."""
    return None if values is None else values[index]
