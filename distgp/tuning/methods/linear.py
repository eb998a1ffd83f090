"""The linear probe."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig
from distgp.tuning.methods.affine import affine_outputs, affine_prompts
from distgp.tuning.methods.descent import descend
from distgp.tuning.methods.ridge import fit_ridge


class LinearConfig(TunerConfig):
    steps: int = Field(100, ge=0)
    lr: PositiveFloat = 0.01
    #: The weight of the squared norm, against the summed loss of a task's examples.
    penalty: PositiveFloat = 1.0
    pooling: Literal["sum", "mean"] = "sum"


def fit_linear(
    tasks: Sequence[Task], vectors_of: Callable[[Tensor], Tensor], config: LinearConfig, device: torch.device
) -> list[Prompt]:
    """Logistic or ridge regression on each task's vectors, centred and scaled by its own training items."""
    batch = PaddedTasks.of(tasks, device)
    x = batch.gather(vectors_of(batch.items))
    if batch.regression:
        return affine_prompts(tasks, *fit_ridge(x, batch, config.penalty))
    count = batch.mask.sum(1)
    centre = x.sum(1, keepdim=True) / count[:, None, None]
    scale = batch.mean((x - centre).square().mean(2)).sqrt().clamp(min=1e-8)[:, None, None]
    x = (x - centre) / scale

    def logits(head: Tensors, x: Tensor) -> Tensor:
        return torch.baddbmm(head["bias"][..., None], head["weight"], x.mT).mT

    def loss(head: Tensors) -> Tensor:
        return batch.loss(logits(head, x)) + config.penalty * head["weight"].square().sum((1, 2)) / (2 * count)

    merit = None
    if any(task.validation for task in tasks):
        held = PaddedTasks.of(tasks, device, validation=True)
        held_x = (held.gather(vectors_of(held.items)) - centre) / scale

        def merit(head: Tensors) -> Tensor:
            return held.validation_score(logits(head, held_x))

    start = {"weight": x.new_zeros(*batch.classes.shape, x.shape[2]), "bias": x.new_zeros(batch.classes.shape)}
    head = descend(start, loss, config.steps, config.lr, merit=merit)
    weight = head["weight"] / scale
    return affine_prompts(tasks, weight, head["bias"] - (weight * centre).sum(2))


class Linear(Tuner[LinearConfig]):
    """A linear head on the frozen encoder's embeddings."""

    Config = LinearConfig
    REGRESSION = True

    def prepare(self) -> list[str]:
        _ = self.context.embeddings
        return []

    def _vectors(self, items: Tensor) -> Tensor:
        return self.context.vectors(self.context.embeddings, items, self.config.pooling, joined=True)

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return fit_linear(tasks, self._vectors, self.config, self.device)

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        return affine_outputs(prompts, self._vectors(items))
