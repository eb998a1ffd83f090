"""The floor and the baseline for kinds and times. Like the default tuner, they read nothing after an item's time."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.features import unit
from distgp.representation.summaries import Segment
from distgp.sampling.relational import hops
from distgp.tasks.task import Task, target_rows
from distgp.tuning.base import Prompt, TunerConfig
from distgp.tuning.methods.floor import TEMPERATURE, FloorConfig
from distgp.tuning.methods.linear import affine_outputs
from distgp.tuning.methods.relational.tuner import KIND, SCALERS, DescribingTuner
from distgp.tuning.methods.relational.views import scaled, standardiser
from distgp.tuning.spec import BLOCK

#: The penalty of ridge regression on standardised columns. It is also scikit-learn's default for logistic regression.
PENALTY = 1.0


class _TimedYardstick(DescribingTuner[TunerConfig]):
    """An affine map of some standardised summaries."""

    NEEDS_MODEL = False

    @abstractmethod
    def _reads(self, segment: Segment) -> bool: ...

    @abstractmethod
    def _classifier(self, x: Tensor, task: Task) -> tuple[Tensor, Tensor]:
        """[classes, width] weights and [classes] biases."""

    def _columns(self, items: Tensor) -> Tensor:
        kind = self.kind_of(items)
        segments = list(filter(self._reads, self.context.summariser.segments(kind)))
        if not segments:
            return torch.zeros(len(items), 1)
        return torch.cat([self.describe(kind, block).columns(segments) for block in items.split(BLOCK)])

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        prompts = []
        for task in tasks:
            columns = self._columns(task.train.items)
            scaler = standardiser(columns)
            x = scaled(scaler, columns)
            weight, bias = _ridge(x, task.train.labels) if task.classes is None else self._classifier(x, task)
            tensors = {"weight": weight, "bias": bias, KIND: torch.tensor(self.kind_of(task.train.items))}
            prompts.append(
                Prompt({name: one.to(self.device) for name, one in (tensors | prefixed(SCALERS, scaler)).items()})
            )
        return prompts

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        columns = self._columns(items).to(self.device)
        outputs = columns.new_zeros(len(prompts), len(items), max(len(prompt["bias"]) for prompt in prompts))
        for of_task, prompt in zip(outputs, prompts, strict=True):
            if int(prompt[KIND]) == self.kind_of(items):
                of_task[:, : len(prompt["bias"])] = affine_outputs([prompt], scaled(under(SCALERS, prompt), columns))[0]
        return outputs


def _ridge(x: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    from sklearn.linear_model import Ridge

    model = Ridge(PENALTY).fit(x.double().numpy(), values[:, None].double().numpy())
    return torch.tensor(model.coef_).float().view(1, -1), torch.tensor(model.intercept_).float().view(1)


class RelationalFloor(_TimedYardstick):
    """The nearest class mean, or ridge regression, on a node's own columns and those of its direct neighbours."""

    Config = FloorConfig

    def _reads(self, segment: Segment) -> bool:
        return len(segment.path) <= 1 and (segment.part != "counts" or not self.context.graph.manifest.tables)

    def _classifier(self, x: Tensor, task: Task) -> tuple[Tensor, Tensor]:
        means = target_rows(task.train.labels, task.outputs).T @ unit(x)
        length = x.norm(dim=1).mean().clamp(min=1)
        return unit(means) / (TEMPERATURE * length), torch.zeros(task.outputs)


class TimedBaseline(_TimedYardstick):
    """Logistic or ridge regression on how recently and how often the item was linked, by each relation."""

    def _reads(self, segment: Segment) -> bool:
        return segment.part == "counts" and hops(segment.path) == 1

    def _classifier(self, x: Tensor, task: Task) -> tuple[Tensor, Tensor]:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(max_iter=1000).fit(x.double().numpy(), task.train.labels.numpy())
        weight = model.coef_
        bias = model.intercept_
        if task.outputs == 2:
            weight = np.concatenate([np.zeros_like(weight), weight])
            bias = np.r_[0, bias]
        return torch.tensor(weight).float(), torch.tensor(bias).float()
