"""Gradient descent on many tasks at once. The first axis of every parameter is the task."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.optim import adamw, minimise
from distgp.tasks.task import PaddedTasks, Task

#: From parameters to each task's logits, loss or validation score.
PerTask = Callable[[Tensors], Tensor]


def validation_score(
    tasks: Sequence[Task], device: torch.device, logits_on: Callable[[PaddedTasks], PerTask]
) -> PerTask | None:
    """The score of `logits_on` the tasks' validation examples, if there are any."""
    if not any(task.validation for task in tasks):
        return None
    batch = PaddedTasks.of(tasks, device, validation=True)
    logits = logits_on(batch)
    return lambda params: batch.score(logits(params))


class BestStep:
    """Each task's parameters at its highest `score`, the latest of equal ones; without a score, at its last step."""

    def __init__(self, start: Tensors, score: PerTask | None) -> None:
        self.params = start
        self._score = score
        self._best: Tensor | None = None

    @torch.no_grad()
    def update(self, params: Tensors) -> None:
        if self._score is None:
            self.params = {name: tensor.detach() for name, tensor in params.items()}
            return
        score = self._score(params)
        if self._best is None:
            self.params = dict(params)
            self._best = score
        better = score >= self._best
        self._best = self._best.maximum(score)
        for name, tensor in params.items():
            self.params[name] = torch.where(better.view(-1, *[1] * (tensor.dim() - 1)), tensor, self.params[name])


def optimise(start: Tensors, loss: PerTask, steps: int, lr: float, score: PerTask | None = None) -> Tensors:
    """Adam on the sum of the tasks' losses, so the tasks stay apart. `score` picks a `BestStep`."""
    params = {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in start.items()}
    optimiser = adamw([tensor.requires_grad_() for tensor in params.values()], lr)
    best = BestStep(start, score)
    best.update(params)
    for _ in range(steps):
        with torch.enable_grad():
            minimise(optimiser, loss(params).sum())
        best.update(params)
    return best.params
