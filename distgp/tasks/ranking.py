"""Tasks of positives alone. They rank all other items, and are scored by how high held-out positives come."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distgp.formats.manifest import Label
from distgp.sampling import keys
from distgp.tasks.evidence import Evidence, auroc_information
from distgp.tasks.metrics import TOP, TaskScores, TestSet, log_odds
from distgp.tasks.population import is_among
from distgp.tasks.task import Examples, Task

#: The class of the random items that stand in for negatives.
OTHER = "(other)"
#: Enough unlabelled items to tell what the top few per cent of a ranking look like.
CANDIDATES = 4096
#: A tuner that needs two classes gets so many stand-ins for each positive, within these bounds or one for each.
STAND_INS_PER_POSITIVE = 4
MIN_STAND_INS = 32
MAX_STAND_INS = 256
#: Without test rows, one positive in so many is held out for the scores.
HELD_OUT_ONE_IN = 4


def ranking_task(name: Label, label: Label, positives: np.ndarray, sample: np.ndarray) -> Task:
    """`sample` has the population's items in random order."""
    sample = sample[: CANDIDATES + len(positives)]
    candidates = sample[~is_among(sample, positives)][:CANDIDATES]
    negatives = candidates[: stand_ins(len(positives))]
    labels = torch.arange(len(positives) + len(negatives)) < len(positives)
    train = Examples(torch.from_numpy(np.concatenate([positives, negatives])), labels.long())
    return Task(name, [OTHER, label], train, candidates=torch.from_numpy(candidates))


def stand_ins(positives: int) -> int:
    return max(positives, min(max(STAND_INS_PER_POSITIVE * positives, MIN_STAND_INS), MAX_STAND_INS))


def held_out(positives: np.ndarray) -> np.ndarray:
    """Some of them, and never all."""
    count = min(len(positives) - 1, -(-len(positives) // HELD_OUT_ONE_IN))
    return np.random.default_rng(keys.subkey("held-out positives")).permutation(positives)[:count]


@dataclass(frozen=True)
class PositivesTestSet(TestSet):
    """In `truth`, 1 is a held-out positive, and 0 an item that it is ranked against."""

    #: [T] how many items of the population each of the latter stands for.
    scale: Tensor
    #: For each task, the scored positives that join the random items of its trial; see `joining`.
    joining: Sequence[np.ndarray]

    def select(self, tasks: list[int]) -> "PositivesTestSet":
        return PositivesTestSet(self.items, self.truth[tasks], self.scale[tasks], [self.joining[n] for n in tasks])

    def hidden_from(self, tasks: Sequence[Task]) -> list[Task]:
        cases = zip(tasks, self.truth, self.joining, strict=True)
        return [_trial(task, self.items[truth == 1].numpy(), joining) for task, truth, joining in cases]

    def score(self, outputs: Tensor, positives: Sequence[int | None] = ()) -> list[TaskScores]:
        tasks = zip(log_odds(outputs.cpu()).numpy(), self.truth.numpy(), self.scale.tolist(), strict=True)
        return [_ranking_scores(scores[truth == 1], scores[truth == 0], scale) for scores, truth, scale in tasks]

    def constant_scores(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """A constant answer ranks nothing."""
        return [{} for _ in training_labels]


def joining(outside: np.ndarray, task: Task, population: int) -> np.ndarray:
    """Return those of some scored positives that a trial must treat as random items.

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


def _trial(task: Task, scored: np.ndarray, joined: np.ndarray) -> Task:
    """Return the task as if its scored positives were unknown. A timed one also loses all that is later than those."""
    assert task.candidates is not None
    positives = task.positives.numpy()
    is_kept = ~is_among(positives, scored)
    if task.timed and len(scored):
        is_kept &= positives[:, -1] <= scored[:, -1].min()
    if is_kept.all() and not len(joined):
        return task
    pool = task.candidates.numpy()
    places = np.random.default_rng(keys.subkey("trial")).integers(len(pool) + 1, size=len(joined))
    pool = np.insert(pool, places, joined, 0)
    if task.timed and (is_earlier := pool[:, -1] <= positives[is_kept, -1].max()).any():
        pool = pool[is_earlier]
    return replace(ranking_task(task.name, 1, positives[is_kept], pool), classes=task.classes, timed=task.timed)


def _ranking_scores(positives: np.ndarray, others: np.ndarray, scale: float) -> TaskScores:
    """A positive comes after half of the others that it ties with."""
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
