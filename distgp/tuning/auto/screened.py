"""Experts for wide tables in which few columns matter. Each column is weighted by its own correlation with the labels.

Every fit screens the columns on its own labels, so that the held-out scores stay unbiased.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.ops.ridge import ridge, ridge_likeness
from distgp.tasks.items import Items
from distgp.tasks.task import target_rows
from distgp.tuning.auto.linear import LinearView
from distgp.tuning.auto.trees import BoostedTrees
from distgp.tuning.auto.view import Expert, Folds, Influence, task_by_task

#: A column is multiplied by this power of its correlation with the labels.
SCREENING_POWER = 0.75
#: Columns are ranked by this power of it, times their size.
RANK_POWER = 0.5
#: The penalty, for rows of length 1, is this power of the number of labels. A second expert has a fraction of that.
PENALTY_POWER = 0.3
LIGHT_PENALTY = 1 / 16
LIGHT_SHARE = 0.15
#: The number of labels at which the view's prior is halved. With few labels, some columns correlate by chance.
SCREENING_LABELS = 10
#: The numbers of best columns that ridge regression and trees read. More gain nothing, and cost their square.
RIDGE_COLUMNS = 640
TREE_COLUMNS = 512
#: A lower bound that avoids dividing by zero for a column that is constant in one fit.
MIN_SQUARES = 1e-6


def correlations(x: Tensor, y: Tensor) -> Tensor:
    """Return the correlation of each of [n, columns] centred columns with the [n, outputs] centred targets.

    With several outputs, it is the root of the summed squares of their correlations.
    """
    return (x.T @ y / y.norm(dim=0).clamp(min=MIN_SQUARES)).norm(dim=1) * (x.square().sum(0) + MIN_SQUARES).rsqrt()


@dataclass
class ScreenedRidge(LinearView):
    """A view whose experts are ridge regressions on screened columns."""

    @task_by_task
    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        x = self.vectors(folds.items)
        targets = folds.targets()
        weights = torch.stack([_fit(x[used], targets[used]) for used in folds.used], 1)
        held_out = self._inputs(folds.items[: folds.held_out])
        pool = self.pool(unlabelled)
        trust = len(x) / (len(x) + SCREENING_LABELS)
        return [
            Expert(
                name,
                trust * share,
                folds.out_of_sample(held_out @ weight),
                pool.scores(weight[-1]),
                {"weight": weight[-1]},
            )
            for name, share, weight in zip(("ridge", "light"), (1 - LIGHT_SHARE, LIGHT_SHARE), weights, strict=True)
        ]

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> Influence:
        """Return the influence of each label, treating the screening as fixed."""
        if expert not in ("ridge", "light"):
            return super().influence(expert, tensors, folds, unlabelled, items)
        x = self.vectors(folds.items)
        asked = self.vectors(items) - x.mean(0)
        x = x - x.mean(0)
        y = folds.targets() - folds.targets().mean(0)
        factors = _screening(x, y)
        penalty = (1 if expert == "ridge" else LIGHT_PENALTY) * len(x) ** PENALTY_POWER
        return Influence(ridge_likeness(x * factors, asked * factors, penalty), y - x @ tensors["weight"][:-1])


def _ranked(x: Tensor, y: Tensor) -> Tensor:
    """Return the indices of the centred columns, best first. A far path's columns are smaller, and so rank lower."""
    return (correlations(x, y) ** RANK_POWER * x.norm(dim=0)).argsort(descending=True, stable=True)


def _screening(x: Tensor, y: Tensor) -> Tensor:
    """Return the [columns] factors on the centred columns, scaled so that the rows have a length of about 1."""
    factors = correlations(x, y) ** SCREENING_POWER
    factors[_ranked(x, y)[RIDGE_COLUMNS:]] = 0
    return factors / (x.square().mean(0) @ factors.square()).sqrt().clamp(min=MIN_SQUARES)


def _fit(x: Tensor, y: Tensor) -> Tensor:
    """Return the [2, columns + 1, outputs] weights under both penalties. Only a regression has an intercept."""
    x_mean = x.mean(0)
    y_mean = y.mean(0)
    x = x - x_mean
    factors = _screening(x, y - y_mean)
    kept = factors.nonzero()[:, 0]
    penalties = len(x) ** PENALTY_POWER * x.new_tensor([1, LIGHT_PENALTY])[:, None, None]
    weights = x.new_zeros(2, len(factors), y.shape[1])
    weights[:, kept] = factors[kept, None] * ridge(x[:, kept].mul_(factors[kept]), y - y_mean, penalties)
    return torch.cat([weights, (y_mean * (y.shape[1] == 1) - x_mean @ weights)[:, None]], 1)


class ScreenedTrees(BoostedTrees):
    """Boosted trees on the columns that correlate best with the labels."""

    #: A history has hundreds of noisy columns, so these trees learn more slowly and have larger leaves than others.
    RATE = 0.035
    MAX_LEAF = 50
    MAX_VALUES = 1 << 26

    def chosen_columns(self, table: np.ndarray, labels: np.ndarray, outputs: int) -> np.ndarray:
        x = torch.from_numpy(table)
        y = target_rows(torch.from_numpy(labels), outputs)
        return _ranked(x - x.mean(0), y - y.mean(0))[:TREE_COLUMNS].numpy()
