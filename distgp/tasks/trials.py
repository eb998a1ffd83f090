"""The test sets of rankings and of timed tasks.

The saved prompt of such a task learns from all its labels. Its scores come from a trial: a second fit without the
labels that are scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distgp.formats.manifest import Label
from distgp.sampling import keys
from distgp.tasks.items import Items
from distgp.tasks.metrics import TOP, Evidence, TaskScores, TestSet, auroc_information, log_odds
from distgp.tasks.task import Examples, Task

#: The class of a ranking's pseudo-negatives, which are random items that are treated as negatives.
OTHER = "(other)"
#: The number of unlabelled items that a ranking gets. It is enough to show what the top few per cent look like.
CANDIDATES = 4096
#: A tuner that needs two classes gets this many pseudo-negatives per positive, within these bounds but at least one
#: each.
PSEUDO_NEGATIVES_PER_POSITIVE = 4
MIN_PSEUDO_NEGATIVES = 32
MAX_PSEUDO_NEGATIVES = 256
#: If a ranking has no test rows, one in this many positives is held out for scoring.
HELD_OUT_ONE_IN = 4
#: If a timed task has no test rows, about this share of its labels is scored: the latest ones, including ties in time.
LATER_SHARE = 0.2


def ranking_task(name: Label, label: Label, positives: Items, sample: Items) -> Task:
    """Return the task of ranking items like these positives. `sample` has its population's items in random order."""
    sample = sample[: CANDIDATES + len(positives)]
    candidates = sample[~sample.isin(positives)][:CANDIDATES]
    negatives = candidates[: pseudo_negatives(len(positives))]
    labels = torch.arange(len(positives) + len(negatives)) < len(positives)
    train = Examples(Items.concat([positives, negatives]), labels.long())
    return Task(name, [OTHER, label], train, candidates=candidates)


def pseudo_negatives(positives: int) -> int:
    return max(
        positives, min(max(PSEUDO_NEGATIVES_PER_POSITIVE * positives, MIN_PSEUDO_NEGATIVES), MAX_PSEUDO_NEGATIVES)
    )


def held_out(positives: Items) -> Items:
    """Return a random share of the positives to score on, which is never all of them."""
    count = min(max(len(positives) - 1, 0), -(-len(positives) // HELD_OUT_ONE_IN))
    return positives[np.random.default_rng(keys.subkey("held-out positives")).permutation(len(positives))[:count]]


@dataclass(frozen=True)
class PositivesTestSet(TestSet):
    """The test set of rankings. In `truth`, 1 is a held-out positive, and 0 is an item that it is ranked against."""

    #: For each task, the number of items of its population that each 0 in `truth` stands for.
    scale: Tensor
    #: For each task, the scored positives that are mixed into its trial's random items, as `joining` chooses them.
    joining: Sequence[Items]

    def select(self, tasks: list[int]) -> "PositivesTestSet":
        return PositivesTestSet(self.items, self.truth[tasks], self.scale[tasks], [self.joining[n] for n in tasks])

    def hidden_from(self, tasks: Sequence[Task]) -> list[Task]:
        cases = zip(tasks, self.truth, self.joining, strict=True)
        return [_trial(task, self.items[truth == 1], joining) for task, truth, joining in cases]

    def score(self, outputs: Tensor, positives: Sequence[int | None] = ()) -> list[TaskScores]:
        tasks = zip(log_odds(outputs.cpu()).numpy(), self.truth.numpy(), self.scale.tolist(), strict=True)
        return [_ranking_scores(scores[truth == 1], scores[truth == 0], scale) for scores, truth, scale in tasks]

    def constant_scores(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """Return no scores, because a constant answer ranks nothing."""
        return [{} for _ in training_labels]


def joining(outside: Items, task: Task, population: int) -> Items:
    """Return the scored positives that a trial must mix into its random items.

    A ranking learns to score its random items low. An unknown positive is as likely to be one of them as any other
    item is, so a scored positive that could never be drawn would rank higher than the user's unknown ones will.

    Args:
        outside: The scored positives that the task's random items were not drawn from.
        task: The ranking.
        population: The number of items that they were drawn from.
    """
    assert task.candidates is not None
    share = len(task.candidates) / max(population - len(task.positives), 1)
    return outside[np.random.default_rng(keys.subkey("joining")).random(len(outside)) < share]


def _trial(task: Task, scored: Items, joined: Items) -> Task:
    """Return a ranking as if its scored positives were unknown. A timed one also loses all later positives."""
    assert task.candidates is not None
    positives = task.positives
    is_kept = ~positives.isin(scored)
    if scored.is_timed and len(scored):
        is_kept &= positives.times <= scored.times.min()
    if is_kept.all() and not len(joined):
        return task
    count = len(task.candidates)
    places = np.random.default_rng(keys.subkey("trial")).integers(count + 1, size=len(joined))
    pool = Items.concat([task.candidates, joined])[np.insert(np.arange(count), places, count + np.arange(len(joined)))]
    if pool.is_timed and (is_earlier := pool.times <= positives.times[is_kept].max()).any():
        pool = pool[is_earlier]
    return replace(ranking_task(task.name, 1, positives[is_kept], pool), classes=task.classes)


def _ranking_scores(positives: np.ndarray, others: np.ndarray, scale: float) -> TaskScores:
    """Return the metrics of a ranking from the scores of its positives and other items. Ties count as half."""
    if not (len(positives) and len(others)):
        return TaskScores({})
    positives = np.sort(positives)[::-1]
    others = np.sort(others)
    above = len(others) - (others.searchsorted(positives, "left") + others.searchsorted(positives, "right")) / 2
    found = np.arange(1, len(positives) + 1)
    ranks = found + scale * above
    auroc = 1 - float(above.mean()) / len(others)
    scores = {"average_precision": float((found / ranks).mean()), "auroc": auroc}
    for count in TOP:
        hits = int((ranks <= count).sum())
        scores[f"precision_{count}"] = hits / min(count, len(positives) + scale * len(others))
        scores[f"recall_{count}"] = hits / len(positives)
    return TaskScores(scores, evidence=Evidence(auroc - 0.5, auroc_information([len(positives), len(others)])))


def later_rows(times: np.ndarray, trains: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Return a mask of the latest labels, which can be scored by a trial on the earlier ones.

    The mask is empty unless the earlier training labels include every class, or at least two values.

    Args:
        times: The [n] times of the labels.
        trains: An [n] mask of the training labels.
        classes: The [n] classes, or None for a regression.
    """
    distinct, counts = np.unique(times, return_counts=True)
    from_here = counts[::-1].cumsum()[::-1]
    if len(distinct) < 2:
        return np.zeros(len(times), bool)
    is_later = times >= distinct[1:][np.abs(from_here[1:] - LATER_SHARE * len(times)).argmin()]
    if classes is None:
        return is_later & (np.sum(trains & ~is_later) > 1)
    return is_later & np.isin(classes[trains], classes[trains & ~is_later]).all()


def _before_scored(task: Task, scored: Items) -> Task:
    """Return a timed task without its labels from the first scored time on, if it has any scored or later ones."""
    if not len(scored):
        return task
    train = task.train.about
    first = scored.times.min()
    if train.times.max() <= first and not scored.isin(train).any():
        return task
    return replace(task, train=task.train.subset(torch.from_numpy(train.times < first)))


@dataclass(frozen=True)
class LaterTestSet(TestSet):
    """The test items of timed tasks, which are scored by a trial on the labels before them."""

    def hidden_from(self, tasks: Sequence[Task]) -> list[Task]:
        return [_before_scored(task, self.items[rows]) for task, rows in zip(tasks, self.is_scored, strict=True)]
