"""Sums over all workers, of values and of gradients. With one worker each is the identity.

Every rank computes its *share* of a loss: the shares sum to the loss of the global batch, and so do their gradients.
All ranks must make the same calls in the same order, also a rank whose part of the batch is empty.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from distgp.errors import PeerLost
from distgp.executor import Rank
from distgp.nn import optim

#: The size from which a bucket of gradients is full. A smaller message would spend most of its time in latency. The
#: default model is far smaller, so it takes one all-reduce.
BUCKET_BYTES = 4 << 20


@dataclass
class World:
    """One worker's view of the data-parallel group: its `rank` among `size` workers, and their collectives."""

    rank: int = 0
    size: int = 1
    #: The time spent in collectives so far.
    seconds: float = 0.0
    #: The collectives begun so far.
    calls: int = field(default=0, init=False)
    #: The bytes that `exchange` has brought from other ranks so far.
    received: int = field(default=0, init=False)
    _gpu_waits: list[tuple[Any, Any]] = field(default_factory=list, init=False)
    _waiting: bool = field(default=False, init=False)
    _seconds_when_asked: float = field(default=0.0, init=False)

    @staticmethod
    def of(rank: Rank) -> "World":
        world = World(rank.index, rank.size)
        rank.is_making_progress = world._is_making_progress
        return world

    def _is_making_progress(self) -> bool:
        """Return whether this rank has yet to begin, is waiting for others, or has met them since it was last asked."""
        met = self.seconds > self._seconds_when_asked
        self._seconds_when_asked = self.seconds
        return met or self._waiting or not self.seconds

    def part(self, count: int) -> slice:
        """Return the slice that this rank takes of a global batch of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        start = time.perf_counter()
        self._waiting = True
        try:
            yield
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        self._waiting = False
        self.seconds += time.perf_counter() - start

    @contextmanager
    def _timed_on_gpu(self) -> Iterator[None]:
        """Mark a wait that only the GPU makes. NCCL returns to the host at once, so its clock cannot see that."""
        start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self._gpu_waits.append((start, end))

    def catch_up(self) -> None:
        """Wait until the GPU has finished its collectives, and add their time to `seconds`.

        The process sleeps meanwhile, where CUDA's other waits spin. So the watchdog can tell if it hangs here.
        """
        for start, end in self._gpu_waits:
            end.synchronize()
            self.seconds += start.elapsed_time(end) / 1000
        self._gpu_waits.clear()

    def reduce_later_(self, values: Tensor) -> Callable[[], Tensor]:
        """Begin to sum `values` over all ranks in place, and return a function that waits for the sum."""
        if self.size == 1:
            return lambda: values
        self.calls += 1
        with self._collective():
            work = dist.all_reduce(values, async_op=True)

        def finish() -> Tensor:
            with self._collective(), self._timed_on_gpu() if values.is_cuda else nullcontext():
                work.wait()
            return values

        return finish

    def reduce_(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks, in place and outside autograd."""
        return self.reduce_later_(values)()

    def exchange(self, outgoing: Callable[[int], Tensor], incoming: Sequence[Tensor]) -> None:
        """Send `outgoing(r)` to each rank r, and fill `incoming[r]` with what r sends here.

        The ranks take turns, so that each holds only one outgoing tensor at a time.
        """
        incoming[self.rank].copy_(outgoing(self.rank))
        for shift in range(1, self.size):
            target, source = (self.rank + shift) % self.size, (self.rank - shift) % self.size
            messages = [(dist.isend, outgoing(target).contiguous(), target), (dist.irecv, incoming[source], source)]
            operations = [dist.P2POp(*message) for message in messages if message[1].numel()]
            with self._collective():
                for work in dist.batch_isend_irecv(operations) if operations else ():
                    work.wait()
            self.received += incoming[source].nbytes

    def total_later(self, values: Tensor) -> Callable[[], Tensor]:
        """Begin a differentiable sum over all ranks, and return a function that waits for it.

        Work that is done before that call hides the wait for other ranks, in both the forward and the backward pass.
        """
        if self.size == 1:
            return lambda: values
        exchange = _Exchange(self)
        return partial(_Receive.apply, _Send.apply(values, exchange), exchange)

    def total(self, values: Tensor) -> Tensor:
        """Return the differentiable sum of `values` over all ranks."""
        return self.total_later(values)()

    def count(self, local: int, like: Tensor) -> Tensor | int:
        """Return the sum of every rank's `local`, but at least 1, so that it can divide. `like` gives the device."""
        if self.size == 1:
            return max(local, 1)
        return self.reduce_(torch.full((), local, device=like.device)).clamp(min=1)

    def mean(self, values: Tensor) -> Tensor:
        """Return this rank's share of the mean over all ranks' values. The shares add up to that mean."""
        return values.sum() / self.count(values.numel(), values)

    def gather(self, rows: Tensor, count: int | None = None) -> tuple[Tensor, int]:
        """Return all ranks' rows in rank order, differentiably, and the position at which this rank's begin.

        If the rows are each rank's `part` of a known `count`, passing it saves a collective and a wait for the GPU.
        """
        if self.size == 1:
            return rows, 0
        if count is None:
            counts = torch.zeros(self.size, dtype=torch.long, device=rows.device)
            counts[self.rank] = len(rows)
            sizes = self.reduce_(counts).tolist()
            count = sum(sizes)
            before = sum(sizes[: self.rank])
        else:
            before = self.part(count).start
        after = count - before - len(rows)
        padded = torch.cat([rows.new_zeros(before, *rows.shape[1:]), rows, rows.new_zeros(after, *rows.shape[1:])])
        return self.total(padded), before


@dataclass
class _Exchange:
    """One sum in progress: of the values in the forward pass, and of their gradients in the backward pass."""

    world: World
    finish: Callable[[], Tensor] = field(init=False)

    def start(self, values: Tensor) -> None:
        self.finish = self.world.reduce_later_(values.clone(memory_format=torch.contiguous_format))


class _Send(torch.autograd.Function):
    """The first half of a sum, which `_Receive` completes.

    Only an empty token joins the halves, and they swap roles in the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        exchange.start(values)
        return values.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.finish(), None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.finish().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.exchange.start(grad)
        return grad.new_empty(0), None


def _buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group the parameters from last to first, which is about the order in which their gradients are complete."""
    buckets: list[list[Tensor]] = [[]]
    for parameter in reversed(parameters):
        if sum(one.nbytes for one in buckets[-1]) >= BUCKET_BYTES:
            buckets.append([])
        buckets[-1].append(parameter)
    return buckets


class GradientSum:
    """Sums one step's gradients over all workers, in buckets that leave while the backward pass goes on.

    Buckets leave in the same order on every worker, whichever parameters its batch has used.
    """

    def __init__(self, world: World, optimiser: Optimizer) -> None:
        self._world = world
        self._optimiser = optimiser
        self._buckets = _buckets(optim.parameters_of(optimiser))
        self._complete: set[Tensor] = set()
        #: For each bucket that has left: its tensors, and the function that waits for their sum.
        self._sent: list[tuple[list[Tensor], Callable[[], Tensor]]] = []

    def backward(self, loss: Tensor, overlap: bool) -> None:
        """Set this worker's gradients. `overlap` must be off if the pass has collectives of its own."""
        with ExitStack() as hooks:
            for bucket in self._buckets[:-1] if overlap else ():
                for parameter in bucket:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(self._on_complete).remove)
            optim.backward(self._optimiser, loss)

    def _on_complete(self, parameter: Tensor) -> None:
        self._complete.add(parameter)
        while len(self._sent) + 1 < len(self._buckets) and self._complete.issuperset(self._buckets[len(self._sent)]):
            self._send_next()

    def _send_next(self, *more: Tensor) -> None:
        grads = [parameter.grad for parameter in self._buckets[len(self._sent)] if parameter.grad is not None]
        tensors = [*grads, *more]
        self._sent.append((tensors, self._world.reduce_later_(torch.cat([one.reshape(-1) for one in tensors]))))

    def send(self, loss: Tensor) -> Callable[[], Tensor]:
        """Send the remaining buckets and the loss. Return a function that waits for them and gives the global loss."""
        total = loss.detach().float().clone()
        while len(self._sent) + 1 < len(self._buckets):
            self._send_next()
        self._send_next(total)

        def finish() -> Tensor:
            for tensors, wait in self._sent:
                for tensor, summed in zip(tensors, wait().split([one.numel() for one in tensors]), strict=True):
                    tensor.copy_(summed.view(tensor.shape))
            return total

        return finish
