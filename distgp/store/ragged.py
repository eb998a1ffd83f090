"""Helpers for rows of differing length, held flat with a pointer array as in CSR."""

from collections.abc import Iterator

import torch
from torch import Tensor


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
