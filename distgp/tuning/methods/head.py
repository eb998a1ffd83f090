"""A linear head for each task, trained while a prompt moves the vectors under it."""

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.optim import adamw, minimise
from distgp.tasks.task import PaddedTasks

HEAD = ("weight", "bias")


def answer(parameters: Tensors, vectors: Tensor, regression: bool = False) -> Tensor:
    """[tasks, items, outputs] from [tasks, items, width]. Without a head these are logits; a value is σ of one."""
    if "weight" not in parameters:
        return vectors.sigmoid() if regression else vectors
    weight = parameters["weight"][..., : vectors.shape[2]]  # a head that also serves pairs is wider than other items
    return torch.baddbmm(parameters["bias"][..., None], weight, vectors.mT).mT


class Head:
    """It learns a correction to `start`, on vectors that are centred on the task's training items, and scaled.

    Prompted embeddings differ little beside what they share, and each step of the prompt moves the shared part. A head
    on them as they are is always out of date.
    """

    def __init__(self, start: Tensors, batch: PaddedTasks, lr: float, penalty: float | None) -> None:
        self._start, self._batch = start, batch
        self._penalty = (1.0 if batch.regression else 10.0) if penalty is None else penalty
        self._count = batch.mask.sum(1)
        self._change = {name: torch.zeros_like(start[name]) for name in HEAD}
        # A regression's bias has a closed form. Adam would turn the rounding errors in its gradient into whole steps.
        learned = ["weight"] if batch.regression else HEAD
        self._optimiser = adamw([self._change[name].requires_grad_() for name in learned], lr)

    def train(self, vectors: Tensor, steps: int) -> Tensors:
        """The head after so many more steps, as it applies to the vectors as they are.

        Gradients flow through the centre and the scale, so a prompt gains nothing by shifting or stretching them all.
        """
        centre = vectors.sum(1, keepdim=True) / self._count[:, None, None]
        # Logits want entries of about 1; values in [0, 1] want whole vectors of about that length.
        squares = (vectors - centre).square()
        power = self._batch.mean(squares.sum(2) if self._batch.regression else squares.mean(2))
        scale = torch.where(power > 1e-10, power, 1).sqrt()[:, None, None]
        given, x = answer(self._start, vectors.detach()), ((vectors - centre) / scale).detach()
        if self._batch.regression:
            self._change["bias"] = self._batch.mean(self._batch.labels - given[..., 0])[:, None]
        for _ in range(steps):
            size = self._change["weight"].square().sum((1, 2)) / (2 * self._count)
            loss = self._batch.loss(given + answer(self._change, x)) + self._penalty * size
            minimise(self._optimiser, loss.sum())
        weight = self._change["weight"].detach() / scale
        bias = self._change["bias"].detach() - (weight * centre).sum(2)
        return {"weight": self._start["weight"] + weight, "bias": self._start["bias"] + bias}


class Best:
    """Each task's parameters at its best step, the latest of equally good ones; without a merit, at its last."""

    def __init__(self, parameters: Tensors) -> None:
        self.parameters = parameters
        self._merit: Tensor | None = None

    def offer(self, parameters: Tensors, merit: Tensor | None) -> None:
        if merit is None or self._merit is None:
            self.parameters, self._merit = {name: t.detach().clone() for name, t in parameters.items()}, merit
            return
        better, self._merit = merit >= self._merit, self._merit.maximum(merit)
        for name, tensor in parameters.items():
            self.parameters[name][better] = tensor.detach()[better]
