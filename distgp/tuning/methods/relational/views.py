"""Views of `Described` items. Their items are row numbers, and their columns are scaled for each task by itself."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import deviation, unit
from distgp.tuning.methods.auto.folds import Folds
from distgp.tuning.methods.auto.views.base import AddScores, Expert, Experts, Ranker, View
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.relational.described import Described
from distgp.tuning.methods.relational.groups import ColumnGroup

#: Added to a column's variance, so that one that hardly varies stays small. A row's own numbers have a variance of 1.
MIN_VARIANCE = 0.1
#: Standardised columns are cut off here. Later times bring values that no labelled item had.
MAX_DEVIATIONS = 3.0
#: A column with less variance is constant but for rounding.
ROUNDING = 1e-10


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
