"""The default tuner: it weighs several views of an item by the graph and by the task's own labels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.sampling import keys
from distgp.tasks.task import Examples, PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities, stack
from distgp.tuning.methods.auto.featurizers import Featurizer, GraphFeaturizer, NodeFeaturizer, PairFeaturizer
from distgp.tuning.methods.auto.kernel_ridge import CENTRES

FEATURIZERS: dict[str, type[Featurizer]] = {"node": NodeFeaturizer, "edge": PairFeaturizer, "graph": GraphFeaturizer}
#: How many unlabelled items refine the prototypes, and how often.
POOL, ROUNDS = 2048, 3
#: Kernel values held at once while predicting.
KERNEL_VALUES = 1 << 21


class AutoConfig(TunerConfig):
    #: Whether unlabelled items may move the prototypes and set the classes' shares.
    unlabelled: bool = True


class Auto(Tuner[AutoConfig]):
    """A `Featurizer` for the level makes the views, and its `PrototypeKernelRidge` learns from them."""

    Config = AutoConfig
    REGRESSION = True
    CHUNK = 1024

    def survey(self) -> Tensors:
        return FEATURIZERS[self.context.level](self.context, {}).state

    @cached_property
    def _featurizer(self) -> Featurizer:
        return FEATURIZERS[self.context.level](self.context, self.state)

    @cached_property
    def _pool(self) -> Tensor:
        return self._featurizer.vectors(self._featurizer.sample(POOL))

    def prepare(self) -> list[str]:
        return self._featurizer.notes()

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        learner = self._featurizer.learner
        batch = PaddedTasks.of([Task(task.name, task.classes, _mixed(task.train)) for task in tasks], self.device)
        z = batch.gather(self._featurizer.vectors(batch.items))
        rounds = ROUNDS * (self.config.unlabelled and self._featurizer.TRANSDUCTIVE and not batch.regression)
        if batch.regression:
            fit = learner.regress(z, batch.labels, batch.mask)
        else:
            fit = learner.classify(z, batch.one_hot(), self._pool, rounds)
        prompts = []
        for n, task in enumerate(tasks):
            centres, outputs = len(task.train.labels), task.outputs
            tensors = {
                "weights": fit["weights"][n],
                "centres": fit["centres"][n, :centres],
                "coefficients": fit["coefficients"][n, :centres, :outputs],
                "prototypes": fit["prototypes"][n, :outputs],
                "bias": fit["bias"][n, 0, :outputs],
            }
            notes: dict[str, Any] = {
                f"weight_{view.name}": round(weight, 2)
                for view, weight in zip(learner.views, tensors["weights"].tolist(), strict=True)
            }
            notes["unlabelled_items"] = len(self._pool) if rounds else 0
            if not batch.regression:
                notes["expected_accuracy"] = round(float(fit["expected"][n]), 2)
            prompts.append(Prompt(tensors, notes))
        return prompts

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        fit = {name: stack(prompts, name) for name in ("weights", "centres", "prototypes")}
        fit["bias"] = stack(prompts, "bias")[:, None]
        fit["coefficients"] = fit["bias"].new_zeros(*fit["centres"].shape[:2], fit["bias"].shape[2])
        for padded, prompt in zip(fit["coefficients"], prompts, strict=True):
            padded[: len(prompt["centres"]), : len(prompt["bias"])] = prompt["coefficients"]
        blocks = self._featurizer.vectors(items).split(max(1, KERNEL_VALUES // fit["centres"].shape[:2].numel()))
        scores = torch.cat([self._featurizer.learner.scores(fit, block).mT for block in blocks], 2)
        return scores.mT if scores.shape[1] == 1 else probabilities(scores, [len(p["bias"]) for p in prompts])


def _mixed(examples: Examples) -> Examples:
    """Only the first examples become the kernel's centres, so many are shuffled, with the classes taking turns."""
    if len(examples.labels) <= CENTRES:
        return examples
    order = torch.randperm(len(examples.labels), generator=keys.generator("centres"))
    if not examples.labels.is_floating_point():
        labels, grouped = examples.labels[order].sort(stable=True)
        turn = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
        order = order[grouped][turn.argsort(stable=True)]
    return Examples(examples.items[order], examples.labels[order])
