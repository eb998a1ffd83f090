"""Say which of the user's columns a task's answers rest on, in a typed or timed graph.

A column's effect on an answer is how much that answer changes when all summaries of the column are replaced by their
means. That covers every view of the history alike, whether it is linear, a tree or the encoder.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from distgp.formats.prompts import ColumnWeight
from distgp.ops.grouping import slices_of
from distgp.representation.history import SummarisedItems
from distgp.representation.summaries import ROWS, Summariser
from distgp.sampling.relational import hops
from distgp.tasks.items import Items
from distgp.tasks.task import Examples, target_rows

#: The number of a task's labelled items whose answers are changed, and the most on which columns are tried alone.
CHANGED_ITEMS, JUDGED_ITEMS = 128, 1024
#: Labels with times are divided into this many periods, within which columns are judged.
PERIODS = 8
#: The most values of summaries that are answered for at once.
VALUES_AT_ONCE = 1 << 23
#: A column's skill is twice its AUROC less 1, or its rank correlation. It needs this many labels in each class.
MIN_LABELS = 15
#: Any column is suspicious from this skill on, for classes and for values. A value often follows its own past closely.
SUSPICIOUS_SKILL, SUSPICIOUS_CORRELATION = 0.9, 0.98
#: A column of the item's own row has no history, so it may have been overwritten. For labels with times it is
#: suspicious from this skill on, if it also leaves only this share of the errors of the best column with a history.
OWN_SKILL, OWN_ERRORS = 0.5, 0.75


@dataclass
class UserColumns:
    """The user's columns behind the summaries of one node type."""

    summariser: Summariser
    node_type: int

    @cached_property
    def _sources(self) -> list[tuple[str, str]]:
        return [
            source
            for one in self.summariser.segments(self.node_type)
            for source in self.summariser.sources(self.node_type, one)
        ]

    @cached_property
    def names(self) -> list[tuple[str, str]]:
        """The table and the name of each column."""
        return list(dict.fromkeys(self._sources))

    @cached_property
    def masks(self) -> Tensor:
        """A [columns, width] mask of the summaries that are made of each column."""
        index = {name: number for number, name in enumerate(self.names)}
        return torch.tensor([index[source] for source in self._sources]) == torch.arange(len(index))[:, None]

    def effects(self, predict: Callable[[Items], Tensor], items: SummarisedItems, typical: Tensor) -> Tensor:
        """Return each column's [columns, items, outputs] effects, in log odds or in the unit of a regression's values.

        Args:
            predict: Gives one task's [1, items, outputs] probabilities or values.
            items: The items.
            typical: The [ends, 1, width] mean summaries.
        """
        table = items.table()
        nothing = torch.zeros_like(self.masks[:1])
        found = []
        for masks in slices_of(list(torch.cat([nothing, self.masks])), max(1, VALUES_AT_ONCE // table.numel())):
            changed = torch.cat([typical.where(mask, table) for mask in masks], 1)
            found.append(predict(items.repeated_with(changed))[0].unflatten(0, (len(masks), -1)).cpu())
        answers = torch.cat(found)
        answers = answers if answers.shape[2] == 1 else answers.double().logit(1e-7).float()
        return answers[:1] - answers[1:]

    def weights(self, predict: Callable[[Items], Tensor], examples: Examples) -> list[ColumnWeight]:
        """Return each column's share of all effects on a task's examples of `SummarisedItems`, largest first."""
        if not self.names:
            return []
        items = examples.evenly_spaced(CHANGED_ITEMS).about
        assert isinstance(items, SummarisedItems)
        sizes = self.effects(predict, items, items.table().mean(1, keepdim=True)).abs().mean((1, 2))
        shares = (sizes / sizes.sum().clamp(min=torch.finfo().tiny)).tolist()
        found = zip(self.names, shares, *self._alone(examples), strict=True)
        weights = [
            ColumnWeight(table=table, column=column, weight=round(share, 4), alone=round(skill, 3), suspicious=is_odd)
            for (table, column), share, skill, is_odd in found
        ]
        return sorted(weights, key=lambda one: -one.weight)

    def _alone(self, examples: Examples) -> tuple[list[float], list[bool]]:
        """Return the skill of each column's best summary by itself, and whether that is suspicious."""
        examples = _balanced(examples)
        assert isinstance(examples.about, SummarisedItems)
        is_regression = examples.labels.is_floating_point()
        # A date such as the last login gives labels away only among those of about the same time.
        times = examples.about.times if examples.about.is_timed else np.zeros(len(examples.labels))
        periods = np.quantile(times, np.linspace(0, 1, PERIODS + 1)).searchsorted(times)
        skills = _skills(examples.about.table(), examples.labels, periods)
        best = (self.masks * skills).amax(1)
        is_odd = best >= (SUSPICIOUS_CORRELATION if is_regression else SUSPICIOUS_SKILL)
        if examples.about.is_timed:
            segments = self.summariser.segments(self.node_type)
            is_own = torch.tensor(np.repeat([not hops(one.path) for one in segments], [one.width for one in segments]))
            own = (self.masks * skills * is_own).amax(1)
            is_odd |= (own >= OWN_SKILL) & (1 - own < OWN_ERRORS * (1 - (skills * ~is_own).max()))
        is_enough = (len(examples.labels) / 2 if is_regression else examples.labels.bincount().min()) >= MIN_LABELS
        return best.tolist(), [
            bool(odd and is_enough) and name != ROWS for odd, (_, name) in zip(is_odd, self.names, strict=True)
        ]


def _balanced(examples: Examples) -> Examples:
    """Return at most about `JUDGED_ITEMS` examples, with as many as possible of each rare class."""
    if examples.labels.is_floating_point():
        return examples.evenly_spaced(JUDGED_ITEMS)
    members = [(examples.labels == label).nonzero()[:, 0] for label in examples.labels.unique()]
    return examples.subset(torch.cat([rows[:: len(rows) * len(members) // JUDGED_ITEMS + 1] for rows in members]))


def _skills(table: Tensor, labels: Tensor, periods: np.ndarray) -> Tensor:
    """Return how well each column of [ends, items, width] summaries orders the labels of one period, from 0 to 1."""

    def ranks(values: Tensor) -> Tensor:
        """Return the ranks of [..., items, columns] values within each period, from −0.5 to 0.5."""
        found = torch.empty(values.shape)
        for rows in (periods == period for period in np.unique(periods)):
            found[..., rows, :] = torch.tensor(rankdata(values[..., rows, :], axis=-2) - 0.5).float() / rows.sum() - 0.5
        return found

    if labels.is_floating_point():
        return torch.cosine_similarity(ranks(table), ranks(labels[:, None]), 1).abs().amax(0)
    members = target_rows(labels, int(labels.max()) + 1)
    at_best = (ranks(members) * members).sum(0).clamp(min=torch.finfo().tiny)
    return (ranks(table).mT @ members / at_best).abs().mean(2).amax(0)
