"""Gradient descent on many tasks at once, and a linear head for each. The first axis of every parameter is the task."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import unit
from distgp.nn.optim import adamw, minimise
from distgp.tasks.task import PaddedTasks, Task

#: A function from parameters to each task's logits, loss or validation score.
PerTask = Callable[[Tensors], Tensor]

HEAD_PARAMS = ("weight", "bias")
#: Vectors that vary less than this are taken as constant, and not scaled.
MIN_VARIANCE = 1e-10
#: The temperature that divides the cosines of a prototype head.
PROTOTYPE_TEMPERATURE = 0.2


def validation_score(
    tasks: Sequence[Task], device: torch.device, logits_on: Callable[[PaddedTasks], PerTask]
) -> PerTask | None:
    """Return the function that scores parameters on the tasks' validation examples, or None if there are none.

    `logits_on(examples)` returns the function from parameters to the logits of those examples.
    """
    if not any(task.validation for task in tasks):
        return None
    batch = PaddedTasks.of(tasks, device, validation=True)
    logits = logits_on(batch)
    return lambda params: batch.score(logits(params))


class BestStep:
    """Keeps each task's parameters at its best `score`, the latest of equal ones, or without a score at the end."""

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
    """Run Adam on the sum of the tasks' losses, which keeps the tasks apart, and return the parameters.

    With a `score`, each task gets the parameters of its best step.
    """
    params = {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in start.items()}
    optimiser = adamw([tensor.requires_grad_() for tensor in params.values()], lr)
    best = BestStep(start, score)
    best.update(params)
    for _ in range(steps):
        with torch.enable_grad():
            minimise(optimiser, loss(params).sum())
        best.update(params)
    return best.params


def default_penalty(batch: PaddedTasks, near_means: bool) -> float:
    """Return the default weight of a head's squared norm.

    `near_means` asks for a large one, which with few labels keeps a classifier close to the nearest class mean.
    """
    if batch.regression:
        return 1.0
    return 50.0 if near_means else 10.0


def with_prototypes(params: Tensors, vectors: Tensor, batch: PaddedTasks) -> Tensors:
    """Return `params` with the nearest class mean by cosine added to their head. Entries must be of about size 1.

    The means are those of the batch's [tasks, examples, width] vectors, and gradients flow through them.
    """
    width = vectors.shape[2]
    weight = unit(batch.class_means(vectors)) / (PROTOTYPE_TEMPERATURE * width**0.5)
    return params | {"weight": params["weight"][..., :width] + weight}


def held_out_loss(vectors: Tensor, batch: PaddedTasks) -> Tensor:
    """Return each task's leave-one-out loss of the nearest class mean, on [tasks, examples, width] vectors.

    An example that is alone in its class counts for nothing.
    """
    members = batch.one_hot()
    sums = members.mT @ vectors
    own_class = members @ sums - vectors
    cosines = unit(vectors) @ unit(sums).mT
    cosines = torch.where(members > 0, (unit(vectors) * unit(own_class)).sum(2, keepdim=True), cosines)
    has_others = (members * members.sum(1, keepdim=True)).sum(2) > 1
    return dataclasses.replace(batch, mask=batch.mask & has_others).loss(cosines / PROTOTYPE_TEMPERATURE)


def apply_head(params: Tensors, vectors: Tensor, regression: bool = False) -> Tensor:
    """Map [tasks, items, width] vectors to [tasks, items, outputs].

    If `params` has no head, the vectors are already logits, and a regression's value is their sigmoid.
    """
    if "weight" not in params:
        return vectors.sigmoid() if regression else vectors
    weight = params["weight"][..., : vectors.shape[2]]  # a head that also serves pairs is wider than other items
    return torch.baddbmm(params["bias"][..., None], weight, vectors.mT).mT


class Head:
    """Each task's linear head, trained while a prompt moves the vectors under it.

    It learns a correction to `start`, on vectors that are centred on the task's training items, and scaled. Prompted
    embeddings differ little beside what they share, and each step of the prompt moves the shared part, so a head on the
    raw vectors would always be out of date. With `prototypes`, `start` first gains those of the current vectors.
    """

    def __init__(
        self, start: Tensors, batch: PaddedTasks, lr: float, penalty: float | None, prototypes: bool = False
    ) -> None:
        self._start = start
        self._prototypes = prototypes and not batch.regression
        self._batch = batch
        self._penalty = default_penalty(batch, prototypes) if penalty is None else penalty
        self._count = batch.mask.sum(1)
        self._delta = {name: torch.zeros_like(start[name]) for name in HEAD_PARAMS}
        # A regression's bias has a closed form. Adam would turn the rounding errors in its gradient into whole steps.
        trained = ["weight"] if batch.regression else HEAD_PARAMS
        self._optimiser = adamw([self._delta[name].requires_grad_() for name in trained], lr)

    def train(self, vectors: Tensor, steps: int) -> Tensors:
        """Take `steps` more steps on [tasks, examples, width] vectors, and return the head for the raw vectors.

        Gradients flow through the centre and the scale, so a prompt gains nothing by shifting or stretching them all.
        """
        centre = vectors.sum(1, keepdim=True) / self._count[:, None, None]
        # Logits want entries of about 1; values in [0, 1] want whole vectors of about that length.
        squares = (vectors - centre).square()
        variance = self._batch.mean(squares.sum(2) if self._batch.regression else squares.mean(2))
        scale = torch.where(variance > MIN_VARIANCE, variance, 1).sqrt()[:, None, None]
        start = with_prototypes(self._start, vectors, self._batch) if self._prototypes else self._start
        initial = apply_head(start, vectors).detach()
        x = ((vectors - centre) / scale).detach()
        if self._batch.regression:
            self._delta["bias"] = self._batch.mean(self._batch.labels - initial[..., 0])[:, None]
        for _ in range(steps):
            norm = self._delta["weight"].square().sum((1, 2)) / (2 * self._count)
            loss = self._batch.loss(initial + apply_head(self._delta, x)) + self._penalty * norm
            minimise(self._optimiser, loss.sum())
        weight = self._delta["weight"].detach() / scale
        bias = self._delta["bias"].detach() - (weight * centre).sum(2)
        return {"weight": start["weight"] + weight, "bias": start["bias"] + bias}
