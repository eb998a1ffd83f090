"""Timed tasks are scored on their later labels, by a prompt that has learned from the earlier ones alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from distgp.tasks.metrics import TestSet
from distgp.tasks.population import is_among
from distgp.tasks.task import Task

#: Without test rows, about this share of the labels is scored: the latest, and all that share a time with one of them.
LATER_SHARE = 0.2


def later_rows(times: np.ndarray, trains: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Return a mask of the latest labels, which can be scored by a trial on the earlier ones.

    It is empty unless the earlier labels among those that `trains` marks have every class, or two values.
    """
    distinct, counts = np.unique(times, return_counts=True)
    from_here = counts[::-1].cumsum()[::-1]
    if len(distinct) < 2:
        return np.zeros(len(times), bool)
    is_later = times >= distinct[1:][np.abs(from_here[1:] - LATER_SHARE * len(times)).argmin()]
    if classes is None:
        return is_later & (np.sum(trains & ~is_later) > 1)
    return is_later & np.isin(classes[trains], classes[trains & ~is_later]).all()


def before_scored(task: Task, scored: Tensor) -> Task:
    """Return a timed task without its labels from the first scored time on, if it has scored or later ones."""
    times = task.train.items[:, -1]
    if not len(scored):
        return task
    first = scored[:, -1].min()
    if times.max() <= first and not is_among(scored.numpy(), task.train.items.numpy()).any():
        return task
    return replace(task, train=task.train.subset(times < first))


@dataclass(frozen=True)
class LaterTestSet(TestSet):
    def hidden_from(self, tasks: Sequence[Task]) -> list[Task]:
        hidden = []
        for task, truth in zip(tasks, self.truth, strict=True):
            scored = self.items[~truth.isnan() if truth.is_floating_point() else truth >= 0]
            hidden.append(before_scored(task, scored))
        return hidden
