"""Score prompts on test labels that no start has read, beside the floor, the baseline and a constant answer."""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distgp.formats.manifest import Label
from distgp.formats.prompts import TaskType
from distgp.io.tensors import Tensors
from distgp.tasks.evidence import Evidence
from distgp.tasks.metrics import RARER, TaskScores, TestSet
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, TunerSpec
from distgp.tuning.calibration import Calibrator, Correction, corrected

#: Probabilities held at once while scoring.
SCORING_VALUES = 1 << 23
#: A task repeats an earlier one if so many of their labels are the same, both in its largest class and outside it.
AGREEMENT = 0.95
#: Unless the two have one name, that takes so many common items outside the largest class: rare labels agree by chance.
EVIDENCE = 10


def _code(text: Label) -> int:
    return zlib.crc32(str(text).encode())


def _label_codes(task: Task, labels: Tensor) -> np.ndarray:
    """Numbers that are equal where the labels are, as the user wrote them. None is zero."""
    if task.classes is None:
        return labels.float().numpy().view(np.uint32).astype(np.int64) + 1
    return np.array([_code(label) + 1 for label in task.classes])[labels.numpy()]


def read_labels(tasks: Sequence[Task], population: int) -> Tensors:
    """What a start records of the tasks that it has learned from: a sparse [items, tasks] table, and their names."""
    rows = torch.cat([task.train.items for task in tasks]).numpy()
    columns = np.repeat(np.arange(len(tasks)), [len(task.train.items) for task in tasks])
    codes = np.concatenate([_label_codes(task, task.train.labels) for task in tasks])
    table = scipy.sparse.csr_array((codes, (rows, columns)), (population, len(tasks)))
    arrays = {"codes": table.data, "tasks": table.indices.astype(np.int32), "ptr": table.indptr}
    return {name: torch.from_numpy(array) for name, array in arrays.items()} | {
        "names": torch.tensor([_code(task.name) for task in tasks])
    }


@dataclass(frozen=True)
class LeakGuard:
    """Keeps a new task from being scored on labels that its start has read as those of an earlier task.

    Other tasks' labels of the same items are what a start is for. Only a repeat of the task itself is a leak.
    """

    #: From `read_labels`.
    read: Tensors

    def cleared(self, tasks: Sequence[Task], test_set: TestSet) -> tuple[TestSet, list[int]]:
        """The test set without the labels that the start has read, and how many of each task's those are."""
        codes, columns, ptr, names = (self.read[name].numpy() for name in ("codes", "tasks", "ptr", "names"))
        table = scipy.sparse.csr_array((codes, columns, ptr), (len(ptr) - 1, len(names)))
        truth = test_set.truth.clone()
        counts = []
        for task, labels, is_scored in zip(tasks, truth, test_set.is_scored, strict=True):
            scored = is_scored.nonzero()[:, 0]
            if task.type is TaskType.RANKING:  # the items that its positives are ranked against have no label
                scored = scored[labels[scored] == 1]
            earlier = table[test_set.items[scored].ids].tocoo()
            leaked = _repeated(earlier, _label_codes(task, labels[scored]), names == _code(task.name))
            labels[scored[leaked]] = torch.nan if task.classes is None else -1
            counts.append(len(leaked))
        return replace(test_set, truth=truth), counts


def _repeated(earlier: scipy.sparse.coo_array, own: np.ndarray, same_name: np.ndarray) -> np.ndarray:
    """The rows that are labelled in an earlier task which repeats this one."""
    if not earlier.nnz:
        return np.zeros(0, np.int64)
    values, sizes = np.unique(own, return_counts=True)
    group = 2 * earlier.col + (own != values[sizes.argmax()])[earlier.row]
    common = np.bincount(group, minlength=2 * len(same_name)).reshape(-1, 2)
    equal = np.bincount(group, earlier.data == own[earlier.row], 2 * len(same_name)).reshape(-1, 2)
    repeats = (equal >= AGREEMENT * common).all(1) & (same_name | (common[:, 1] >= EVIDENCE))
    return np.unique(earlier.row[repeats[earlier.col]]).astype(np.int64)


class Scored(NamedTuple):
    result: TaskScores
    #: How many of its test items were not scored, because a start has read their labels.
    withheld: int = 0


@dataclass(frozen=True)
class Scorer:
    calibrator: Calibrator
    #: The floor and the baseline, on the same graph.
    floor: TunerSpec
    baseline: TunerSpec
    #: The tasks that are compared with the baseline.
    compared: Collection[Label]
    guard: LeakGuard | None = None

    def score(
        self,
        spec: TunerSpec,
        tasks: list[Task],
        prompts: list[Prompt],
        corrections: list[Correction],
        test_set: TestSet,
    ) -> list[Scored]:
        """A task that has learned from some of its test items is fitted again without them."""
        trials = test_set.hidden_from(tasks)
        refitted = [n for n, task in enumerate(tasks) if trials[n] is not task]
        prompts = list(prompts)
        for n, prompt in zip(refitted, spec.tuner.fit([trials[n] for n in refitted]) if refitted else [], strict=True):
            prompts[n] = prompt
        withheld = [0] * len(tasks)
        if self.guard:
            test_set, withheld = self.guard.cleared(tasks, test_set)
        own = self._score(spec, trials, prompts, corrections, test_set)
        scores = [dict(result.scores) for result in own]
        compared = [n for n, task in enumerate(tasks) if task.name in self.compared]
        for reference, chosen in ((self.floor, list(range(len(tasks)))), (self.baseline, compared)):
            results = [own[n] for n in chosen]
            if chosen and reference is not spec:
                results = self._fit_and_score(reference, [trials[n] for n in chosen], test_set.select(chosen))
            for n, result in zip(chosen, results, strict=True):
                scores[n] |= {f"{reference.method}_{metric}": value for metric, value in result.scores.items()}
        constants = test_set.constant_scores([task.train.labels for task in tasks])
        for of_task, constant in zip(scores, constants, strict=True):
            of_task |= constant
            if "brier" in of_task:
                of_task["constant_brier"] = constant["majority"] * (1 - constant["majority"])
        for n in refitted:
            if len(trials[n].labelled) < len(tasks[n].labelled):  # cross-validation has already counted those labels
                own[n] = replace(own[n], evidence=Evidence())
        return [Scored(replace(own[n], scores=scores[n]), withheld[n]) for n in range(len(tasks))]

    def _fit_and_score(self, spec: TunerSpec, tasks: list[Task], test_set: TestSet) -> list[TaskScores]:
        prompts = spec.tuner.fit(tasks)
        corrections: list[Correction] = [None] * len(tasks)
        if tasks[0].type is not TaskType.RANKING:  # whose scores no correction changes
            corrections = self.calibrator.corrections(spec, tasks, prompts, [1.0] * len(tasks))
        return self._score(spec, tasks, prompts, corrections, test_set)

    def _score(
        self,
        spec: TunerSpec,
        tasks: Sequence[Task],
        prompts: Sequence[Prompt],
        corrections: Sequence[Correction],
        test_set: TestSet,
    ) -> list[TaskScores]:
        size = max(1, SCORING_VALUES // (len(test_set.items) * max(task.outputs for task in tasks)))
        scores = []
        for start in range(0, len(tasks), size):
            group = list(range(start, min(start + size, len(tasks))))
            outputs = spec.predict([prompts[n].tensors for n in group], test_set.items)
            outputs = corrected(outputs, [corrections[n] for n in group])
            scores += test_set.select(group).score(outputs, [self._looked_for(tasks[n]) for n in group])
        return scores

    def _looked_for(self, task: Task) -> int | None:
        positive = self.calibrator.positive(task)
        return RARER if positive is None and task.outputs == 2 else positive
