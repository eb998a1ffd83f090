"""A linear head for each task, trained while a prompt moves the vectors under it."""

import torch
from torch import Tensor

from distgp.tasks.task import Padded
from distgp.training.adam import Adam
from distgp.training.tensors import Tensors

HEAD = ("weight", "bias")


def answer(parameters: Tensors, vectors: Tensor, regression: bool = False) -> Tensor:
    """[tasks, items, outputs] from [tasks, items, width]. Without a head these are logits; a value is σ of one."""
    if "weight" not in parameters:
        return vectors.sigmoid() if regression else vectors
    return torch.baddbmm(parameters["bias"][..., None], parameters["weight"], vectors.mT).mT


class Head:
    """It learns a correction to `start`, on vectors that are centred and scaled as the task's first ones were.

    Pooled embeddings differ little beside what they share. On them as they are, a head needs thousands of steps.
    """

    def __init__(self, start: Tensors, vectors: Tensor, batch: Padded, lr: float, penalty: float) -> None:
        self._start, self._batch, self._penalty = start, batch, penalty
        self._count = batch.mask.sum(1)
        self._centre = vectors.sum(1, keepdim=True) / self._count[:, None, None]
        # Logits want entries of about 1; values in [0, 1] want whole vectors of about that length.
        power = (vectors - self._centre).square()
        spread = batch.mean(power.sum(2) if batch.regression else power.mean(2)).sqrt()
        self._scale = torch.where(spread > 1e-5, spread, 1)[:, None, None]
        self._change = {name: torch.zeros_like(start[name]) for name in HEAD}
        if batch.regression:
            self._change["bias"] = batch.mean(batch.labels - answer(start, vectors)[..., 0])[:, None]
        self._optimiser = Adam([tensor.requires_grad_() for tensor in self._change.values()], lr)

    def train(self, vectors: Tensor, steps: int) -> Tensors:
        """The head after so many more steps, as it applies to vectors that are not centred or scaled."""
        given, x = answer(self._start, vectors), (vectors - self._centre) / self._scale
        for _ in range(steps):
            size = self._change["weight"].square().sum((1, 2)) / (2 * self._count)
            loss = self._batch.loss(given + answer(self._change, x)) + self._penalty * size
            self._optimiser.step(self._optimiser.gradients(loss.sum()))
        weight = self._change["weight"].detach() / self._scale
        bias = self._change["bias"].detach() - (weight * self._centre).sum(2)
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
