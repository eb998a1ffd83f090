"""Collectives. With one worker each is the identity, so the same code serves any number.

Every rank computes its *share* of a loss: the shares sum to the loss of the global batch, and so do their gradients.
All ranks must make the same calls in the same order, also a rank whose part of the batch is empty.
"""

import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class PeerLost(RuntimeError):
    """A collective failed, because another worker has stopped."""


@dataclass
class World:
    rank: int = 0
    size: int = 1
    #: The time spent in collectives so far.
    seconds: float = 0.0

    def part(self, count: int) -> slice:
        """This rank's part of a global batch of `count`."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def reduce_(self, values: Tensor) -> Tensor:
        """Sum over all ranks, in place and outside autograd."""
        if self.size > 1:
            start = time.perf_counter()
            try:
                dist.all_reduce(values)
            except RuntimeError as error:
                raise PeerLost(str(error)) from error
            self.seconds += time.perf_counter() - start
        return values

    def total(self, values: Tensor) -> Tensor:
        """The differentiable sum over all ranks."""
        return values if self.size == 1 else _Total.apply(values, self)

    def count(self, local: int, like: Tensor) -> Tensor | int:
        """The sum of every rank's `local`; at least 1, so that it can divide."""
        return max(local, 1) if self.size == 1 else self.reduce_(torch.full((), local, device=like.device)).clamp(min=1)

    def mean(self, values: Tensor) -> Tensor:
        """This rank's share of the mean over all ranks' values."""
        return values.sum() / self.count(values.numel(), values)

    def gather(self, rows: Tensor) -> tuple[Tensor, int]:
        """All ranks' rows in rank order, differentiably, and where this rank's begin."""
        if self.size == 1:
            return rows, 0
        counts = torch.zeros(self.size, dtype=torch.long, device=rows.device)
        counts[self.rank] = len(rows)
        sizes = self.reduce_(counts).tolist()
        before, after = sum(sizes[: self.rank]), sum(sizes[self.rank + 1 :])
        padded = torch.cat([rows.new_zeros(before, *rows.shape[1:]), rows, rows.new_zeros(after, *rows.shape[1:])])
        return self.total(padded), before


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, world: World) -> Tensor:
        ctx.world = world
        return world.reduce_(values.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.world.reduce_(grad.clone(memory_format=torch.contiguous_format)), None
