"""Views of `Described` items. Their items are row numbers, and their columns are scaled for each task by itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import deviation, unit
from distgp.tuning.methods.auto.folds import Folds
from distgp.tuning.methods.auto.views.base import AddScores, Expert, Experts, Influence, Ranker, View
from distgp.tuning.methods.auto.views.linear import LinearView, summed_weights
from distgp.tuning.methods.relational.described import Described
from distgp.tuning.methods.relational.groups import ColumnGroup

#: Added to a column's variance, so that one that hardly varies stays small. A row's own numbers have a variance of 1.
MIN_VARIANCE = 0.1
#: Standardised columns are cut off here. Later times bring values that no labelled item had.
MAX_DEVIATIONS = 3.0
#: A column with less variance is constant but for rounding.
ROUNDING = 1e-10
#: Bounds the tasks × items × columns that are scaled at once.
SCALED_VALUES = 1 << 20


def standardiser(x: Tensor) -> Tensors:
    variance, mean = torch.var_mean(x, 0, correction=0)
    return {"mean": mean, "scale": (variance + MIN_VARIANCE).rsqrt() * (variance > ROUNDING)}


def fit_scaler(group: ColumnGroup, x: Tensor) -> Tensors:
    """What `scaled` needs to centre rows like these, and make them about 1 long."""
    if group.form == "vectors":
        return {"mean": unit(x).mean(0)}
    scaler = standardiser(x)
    if group.form == "embedding":
        scaler["scale"] = scaler["scale"].mean().expand(x.shape[1])
    factors = torch.ones_like(scaler["mean"])
    if group.factors is not None:
        factors[: len(group.factors)] = group.factors
    length = (scaled(scaler, x) * factors).square().sum(1).mean().sqrt()
    return scaler | {"factors": factors / length.clamp(min=1)}


def scaled(scaler: Tensors, x: Tensor) -> Tensor:
    if "scale" not in scaler:
        return unit(deviation(unit(x), scaler["mean"])) * x.any(1, keepdim=True)
    x = (x - scaler["mean"]).mul_(scaler["scale"]).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    return x.mul_(scaler["factors"]) if "factors" in scaler else x


def group_view(group: ColumnGroup, items: Described, scaler: Tensors, device: torch.device) -> View:
    @cache
    def table() -> Tensor:
        return scaled(scaler, group.read(items).to(device))

    view = group.view(group.name, group.prior, True, lambda rows: table()[rows])
    view.knows_outcomes = items.is_timed and group.form == "embedding"
    if isinstance(view, LinearView) and items.is_timed:  # a discriminant needs a sample of unlabelled items
        view.discriminates = False
    return view


@dataclass
class OnRows(View):
    """A view of the plain graph, which takes nodes or pairs, for the row numbers of these `items`."""

    view: View
    items: Tensor

    def fit(self, folds: Folds, unlabelled: Tensor) -> list[Expert]:
        return self.view.fit(replace(folds, items=self.items[folds.items]), self.items[unlabelled])

    def rank(self, folds: Folds, candidates: Tensor) -> list[Ranker]:
        return self.view.rank(replace(folds, items=self.items[folds.items]), self.items[candidates])

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        add_scores = self.view.bind(experts, outputs)
        return lambda total, rows: add_scores(total, self.items[rows])

    def influence(
        self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Tensor, items: Tensor
    ) -> Influence | None:
        own = replace(folds, items=self.items[folds.items])
        return self.view.influence(expert, tensors, own, self.items[unlabelled], self.items[items])


@dataclass
class PlainScorer:
    """A view of the plain graph, to predict for `Described` items."""

    name: str
    view: View

    def bind(self, experts: Experts, outputs: int) -> Callable[[Tensor, Described], None]:
        add_scores = self.view.bind(experts, outputs)
        return lambda total, described: add_scores(total, described.items)


@dataclass
class GroupScorer:
    """A group of columns, to predict for `Described` items with several tasks, which each scale it in their own way."""

    name: str
    group: ColumnGroup
    #: For each task; empty where it does not use the group.
    scalers: list[Tensors]

    def bind(self, experts: Experts, outputs: int) -> Callable[[Tensor, Described], None]:
        tasks = [task for task, own in enumerate(experts) if own]
        view = self.group.view(self.name, self.group.prior, True, lambda table: table)
        if isinstance(view, LinearView):
            return self._bind_linear(tasks, summed_weights([experts[task] for task in tasks], outputs))
        bound = [view.bind([experts[task]], outputs) for task in tasks]

        def add_scores(total: Tensor, items: Described) -> None:
            x = self.group.read(items).to(total.device)
            for task, add in zip(tasks, bound, strict=True):
                add(total[task : task + 1], scaled(self.scalers[task], x))

        return add_scores

    def _bind_linear(self, tasks: list[int], weights: Tensor) -> Callable[[Tensor, Described], None]:
        stacked = {
            name: torch.stack([self.scalers[task][name] for task in tasks])[:, None] for name in self.scalers[tasks[0]]
        }
        index = torch.tensor(tasks, device=weights.device)

        def add_scores(total: Tensor, items: Described) -> None:
            x = self.group.read(items).to(total.device)
            size = max(1, SCALED_VALUES // x.numel())
            for part in (slice(first, first + size) for first in range(0, len(tasks), size)):
                tables = scaled({name: values[part] for name, values in stacked.items()}, x)
                total.index_add_(0, index[part], weights[part, :, -1:].baddbmm(weights[part, :, :-1], tables.mT))

        return add_scores
