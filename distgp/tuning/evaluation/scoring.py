"""Score a chunk's prompts on its test labels, beside the floor, the baseline and a constant answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from distgp.formats.manifest import Label
from distgp.tasks.evidence import Evidence
from distgp.tasks.metrics import RARER, TaskScores, TestSet
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt
from distgp.tuning.evaluation.calibration import Calibrator, Correction, corrected
from distgp.tuning.evaluation.leakage import LeakGuard
from distgp.tuning.spec import TunerSpec

#: Probabilities held at once while scoring.
SCORING_VALUES = 1 << 23


class Scored(NamedTuple):
    result: TaskScores
    #: How many of its test items were not scored, because a start has read their labels.
    withheld: int = 0


@dataclass(frozen=True)
class Scorer:
    calibrator: Calibrator
    #: The yardsticks, on the same graph.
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
        for yardstick, chosen in ((self.floor, list(range(len(tasks)))), (self.baseline, compared)):
            results = [own[n] for n in chosen]
            if chosen and yardstick is not spec:
                results = self._fit_and_score(yardstick, [trials[n] for n in chosen], test_set.select(chosen))
            for n, result in zip(chosen, results, strict=True):
                scores[n] |= {f"{yardstick.method}_{metric}": value for metric, value in result.scores.items()}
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
        if not tasks[0].is_ranking:  # whose scores no correction changes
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
