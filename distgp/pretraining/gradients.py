"""Sum a phase's gradients over all workers, in buckets that leave while the backward pass goes on."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from distgp.nn import optim
from distgp.pretraining.collectives import World

#: Below this a message's time is mostly latency. The default model is far smaller, so it takes one all-reduce.
BUCKET_BYTES = 4 << 20


def _buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Last parameters first, which is about the order in which their gradients are complete."""
    buckets: list[list[Tensor]] = [[]]
    for parameter in reversed(parameters):
        if sum(one.nbytes for one in buckets[-1]) >= BUCKET_BYTES:
            buckets.append([])
        buckets[-1].append(parameter)
    return buckets


class GradientSum:
    """One step's. Buckets leave in one order on every worker, whichever parameters its batch has used."""

    def __init__(self, world: World, optimiser: Optimizer) -> None:
        self._world = world
        self._optimiser = optimiser
        self._buckets = _buckets(optim.parameters_of(optimiser))
        self._complete: set[Tensor] = set()
        #: For each bucket that has left: its tensors, and what waits for their sum.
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
        """Send the other buckets, and the loss with the last. The result waits for all, and gives the global loss."""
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
