"""Correct a tuner's probabilities to the true share of the positive class."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from distgp.formats.manifest import Label
from distgp.formats.prompts import TaskRecord
from distgp.log import counted
from distgp.tasks.labels.prevalence import Prevalence
from distgp.tasks.metrics import log_odds
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task, positive_class
from distgp.tuning.base import Prompt, ValidatedPrompt
from distgp.tuning.spec import TunerSpec

#: See `TaskRecord.correction`.
Correction: TypeAlias = tuple[float, float] | None

#: The random items whose mean probability is made the true share.
SAMPLE = 8192
#: Positives alone say nothing of their share. By default it is this; or that of twice their number, up to half.
RANKING_SHARE = 0.01
#: Enough halvings to find a shift to float32's precision.
BISECTIONS = 40


@dataclass(frozen=True)
class Calibrator:
    source: TaskSource
    given: Mapping[Label, Prevalence]

    def wanted(self, task: Task) -> Prevalence | None:
        """The share that a task's probabilities are corrected to, if any."""
        if task.name in self.given or not task.is_ranking:
            return self.given.get(task.name)
        _, population = self.source.population_of(task.name).sample(task.labelled.numpy())
        return Prevalence(1, min(max(RANKING_SHARE, 2 * len(task.labelled) / population), 0.5))

    def positive(self, task: Task) -> int | None:
        wanted = self.wanted(task)
        return wanted.positive if wanted else positive_class(task.classes)

    def share(self, task: Task, prompt: Prompt) -> float | None:
        """See `TaskRecord.prevalence`."""
        if wanted := self.wanted(task):
            return wanted.share
        if (positive := self.positive(task)) is None:
            return None
        if isinstance(prompt, ValidatedPrompt) and prompt.shares:
            return prompt.shares[positive]
        return float((task.train.labels == positive).double().mean())

    def corrections(
        self, spec: TunerSpec, tasks: Sequence[Task], prompts: Sequence[Prompt], slopes: Sequence[float]
    ) -> list[Correction]:
        """Each shifts the log odds until the mean probability over the task's population is the share.

        A task of pairs is asked about no known population. So there, the labels' own share is replaced by Bayes' rule.
        """
        corrections: list[Correction] = [None] * len(tasks)
        by_kind: dict[object, dict[int, float]] = {}
        for n, task in enumerate(tasks):
            if (wanted := self.wanted(task)) is None:
                continue
            share = wanted.share if wanted.positive else 1 - wanted.share
            if spec.level == "edge" and not task.is_ranking:
                corrections[n] = (
                    slopes[n],
                    _logit(share) - slopes[n] * _logit(float(task.train.labels.float().mean())),
                )
            elif task.timed:  # its sample lies at its own times
                by_kind[task.name,] = {n: share}
            else:
                population = self.source.population_of(task.name)
                by_kind.setdefault((population.name, population.kind_of(task.labelled.numpy())), {})[n] = share
        for shares in by_kind.values():
            first = tasks[next(iter(shares))]
            sample, _ = self.source.population_of(first.name).sample(first.labelled.numpy())
            outputs = spec.predict([prompts[n].tensors for n in shares], torch.from_numpy(sample[:SAMPLE]))
            for (n, share), scores in zip(shares.items(), log_odds(outputs.float()), strict=True):
                corrections[n] = (slopes[n], _shift_to(share, slopes[n] * scores.double()))
        return corrections


def _logit(share: float) -> float:
    return math.log(share / (1 - share))


def _shift_to(share: float, scores: Tensor) -> float:
    low = _logit(share) - float(scores.max())
    high = _logit(share) - float(scores.min())
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if (scores + middle).sigmoid().mean() < share:
            low = middle
        else:
            high = middle
    return (low + high) / 2


def corrected(outputs: Tensor, corrections: Sequence[Correction]) -> Tensor:
    """[tasks, items, classes] probabilities, changed in place."""
    if tasks := [task for task, correction in enumerate(corrections) if correction is not None]:
        slopes, shifts = outputs.new_tensor([corrections[task] for task in tasks]).T[..., None]
        index = torch.tensor(tasks)
        scores = log_odds(outputs[index, :, :2]).mul_(slopes).add_(shifts)
        outputs[index, :, 1] = scores.sigmoid()
        outputs[index, :, 0] = scores.neg_().sigmoid_()
    return outputs


def assumed_shares(tasks: Sequence[TaskRecord], given: Container[Label]) -> list[str]:
    """A line for the user on the tasks that look for one class, and were not told its share."""
    shares = [task.prevalence for task in tasks if task.prevalence is not None and task.name not in given]
    if not shares:
        return []
    low, high = (f"{share:.0%}" if share >= 0.01 else f"{share:.2%}" for share in (min(shares), max(shares)))
    extent = low if low == high else f"{low} to {high}"
    return [
        f"The probabilities of {counted(len(shares), 'task')} assume that the positive class has a share of {extent}. "
        "If its true share is another, give that as --prevalence."
    ]
