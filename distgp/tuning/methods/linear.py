"""The linear probe, and prompts that come down to one weight vector and one bias for each class."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.ops.products import linear
from distgp.ops.ridge import ridge
from distgp.tasks.items import Items
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities, stack
from distgp.tuning.methods.descent import PerTask, apply_head, default_penalty, optimise, validation_score


class LinearConfig(TunerConfig):
    steps: int = Field(100, ge=0)
    lr: PositiveFloat = 0.01
    #: The weight of the squared norm, relative to a task's summed loss. None means `default_penalty`.
    penalty: PositiveFloat | None = None
    pooling: Literal["sum", "mean"] = "sum"
    #: Whether vectors go through a `Normaliser`.
    normalise: bool = True


def affine_prompts(tasks: Sequence[Task], weight: Tensor, bias: Tensor) -> list[Prompt]:
    """Return each task's prompt, given padded [T, C, width] weights and [T, C] biases."""
    return [Prompt({"weight": weight[n, : t.outputs], "bias": bias[n, : t.outputs]}) for n, t in enumerate(tasks)]


def affine_outputs(prompts: Sequence[Tensors], vectors: Tensor) -> Tensor:
    """Return the outputs of `Tuner.predict` for [items, width] vectors. A single output is a regression's value."""
    weights = stack(prompts, "weight")
    outputs = linear(weights.flatten(0, 1), vectors).unflatten(0, weights.shape[:2])
    outputs += stack(prompts, "bias")[..., None]
    return outputs.mT if outputs.shape[1] == 1 else probabilities(outputs, [len(prompt["bias"]) for prompt in prompts])


def fit_ridge(x: Tensor, batch: PaddedTasks, penalty: float) -> tuple[Tensor, Tensor]:
    """Return [T, 1, width] weights and [T, 1] intercepts for [T, S, width] vectors. `penalty` scales their variance."""
    mask = batch.mask[..., None]
    count = mask.sum(1, keepdim=True)
    x_mean = (x * mask).sum(1, keepdim=True) / count
    y_mean = batch.mean(batch.labels)[:, None]
    x = (x - x_mean) * mask
    variance = x.double().square().sum((1, 2), keepdim=True) / count
    weight = ridge(x, (batch.labels - y_mean)[..., None] * mask, (penalty * variance).clamp(min=1e-12)).mT
    return weight, y_mean - (weight * x_mean).sum(2)


def fit_linear(
    tasks: Sequence[Task], vectors_of: Callable[[Tensor], Tensor], config: LinearConfig, device: torch.device
) -> list[Prompt]:
    """Logistic or ridge regression on each task's vectors, centred and scaled by its own training items."""
    batch = PaddedTasks.of(tasks, device)
    x = batch.gather(vectors_of(batch.items))
    penalty = config.penalty or default_penalty(batch, near_means=True)
    if batch.regression:
        return affine_prompts(tasks, *fit_ridge(x, batch, penalty))
    count = batch.mask.sum(1)
    centre = x.sum(1, keepdim=True) / count[:, None, None]
    scale = batch.mean((x - centre).square().mean(2)).sqrt().clamp(min=1e-8)[:, None, None]
    x = (x - centre) / scale

    def loss(head: Tensors) -> Tensor:
        return batch.loss(apply_head(head, x)) + penalty * head["weight"].square().sum((1, 2)) / (2 * count)

    def logits_on(examples: PaddedTasks) -> PerTask:
        vectors = (examples.gather(vectors_of(examples.items)) - centre) / scale
        return lambda head: apply_head(head, vectors)

    start = {"weight": x.new_zeros(*batch.classes.shape, x.shape[2]), "bias": x.new_zeros(batch.classes.shape)}
    head = optimise(start, loss, config.steps, config.lr, score=validation_score(tasks, device, logits_on))
    weight = head["weight"] / scale
    return affine_prompts(tasks, weight, head["bias"] - (weight * centre).sum(2))


class Linear(Tuner[LinearConfig]):
    """A linear head on the frozen encoder's embeddings."""

    Config = LinearConfig
    PLAIN = {"normalise": False, "penalty": 1.0}
    REGRESSION = True

    def survey(self) -> Tensors:
        context = self.context
        return context.fit_normaliser(context.embeddings, self.config.pooling) if self.config.normalise else {}

    def prepare(self) -> list[str]:
        self._vectors(Items.none(self.context.level).tensor)
        return []

    def _vectors(self, items: Tensor) -> Tensor:
        context = self.context
        return context.vectors(context.embeddings, items, self.config.pooling, joined=True, normaliser=self.normaliser)

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return fit_linear(tasks, self._vectors, self.config, self.device)

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        return affine_outputs(prompts, self._vectors(items))
