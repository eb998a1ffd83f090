"""Tune, score and save one chunk of tasks. One Ray task does this for one chunk."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distgp.errors import InputError, TaskError
from distgp.formats.prompts import ChunkRecord, GivenRecord, TaskRecord
from distgp.io.location import Location
from distgp.io.tensors import Tensors
from distgp.tasks.evidence import Evidence
from distgp.tasks.metrics import TaskScores, TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, ValidatedPrompt
from distgp.tuning.chunk_files import (
    GIVEN,
    LABELLED,
    PROMPTS,
    TunedTask,
    chunk_folder,
    given_tensors,
    labelled_tensors,
    save_chunk,
)
from distgp.tuning.evaluation.calibration import Calibrator
from distgp.tuning.evaluation.scoring import Scored, Scorer
from distgp.tuning.evaluation.validation import Validation, cross_validate
from distgp.tuning.spec import TunerSpec

#: The note of a task that was not scored on some of its test items.
WITHHELD = "test_items_read_by_start"


@dataclass(frozen=True)
class ChunkTuner:
    spec: TunerSpec
    source: TaskSource
    folder: Location
    calibrator: Calibrator
    #: None if no task is scored.
    scorer: Scorer | None = None

    def run(self, chunk: tuple[int, Sequence[int]]) -> ChunkRecord:
        """Takes a chunk's number and tasks. A chunk that an earlier attempt finished is kept."""
        number, indices = chunk
        folder = chunk_folder(self.folder, number)
        with suppress(InputError):
            record = ChunkRecord.read(folder)
            record.verified(folder, PROMPTS)
            if record.version == ChunkRecord.VERSION:  # else its prompts may be of another kind than the rest
                return record
        tasks, test_set = self.source.chunk(indices)
        results = zip(indices, tasks, self._attempt(tasks, test_set), strict=True)
        return save_chunk(folder, [self._with_labels(index, task, *result) for index, task, result in results])

    def _with_labels(self, index: int, task: Task, record: TaskRecord, prompt: Tensors) -> TunedTask:
        tensors = {PROMPTS: prompt, LABELLED: labelled_tensors(task, self.source.unused(index))}
        if (given := self.source.given(index)) is None:
            return TunedTask(record, tensors)
        wanted = self.calibrator.given.get(task.name)
        prevalence = (task.classes[wanted.positive], wanted.share) if wanted and task.classes else None
        described = GivenRecord(classes=given.classes, group=given.group, prevalence=prevalence)
        return TunedTask(record, tensors | {GIVEN: given_tensors(given)}, described)

    def _attempt(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        """Halve a failing group until the tasks at fault stand alone."""
        try:
            return self._tune(tasks, test_set)
        except TaskError as error:
            if len(tasks) == 1:
                return [(_record(tasks[0], Evidence(), error=str(error)), {})]
        results = []
        for half in (range(len(tasks) // 2), range(len(tasks) // 2, len(tasks))):
            results += self._attempt([tasks[n] for n in half], test_set.select(list(half)) if test_set else None)
        return results

    def _tune(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        prompts = self.spec.tuner.fit(tasks)
        if any(tensor.isnan().any() for prompt in prompts for tensor in prompt.tensors.values()):
            raise TaskError("the prompt is not finite; try a lower --set lr=VALUE")
        validations = self._validate(tasks, prompts, test_set)
        corrections = self.calibrator.corrections(self.spec, tasks, prompts, [one.slope for one in validations])
        results = [Scored(TaskScores({}))] * len(tasks)
        if test_set is not None and self.scorer is not None:
            results = self.scorer.score(self.spec, tasks, prompts, corrections, test_set)
        records = []
        for n, (task, prompt) in enumerate(zip(tasks, prompts, strict=True)):
            tested, withheld = results[n]
            population = self.source.population_of(task.name)
            record = _record(
                task,
                validations[n].evidence + tested.evidence,
                notes=prompt.notes | ({WITHHELD: withheld} if withheld else {}),
                scores=tested.scores,
                confusion=tested.confusion,
                calibration=tested.calibration,
                kind=population.table_of(task.labelled.numpy()),
                population=population.name,
                idle_limits=None if population.limits is None else population.limits.tolist(),
                portable=prompt.portable if isinstance(prompt, ValidatedPrompt) else None,
                prevalence=self.calibrator.share(task, prompt),
                correction=corrections[n],
            )
            records.append((record, prompt.tensors))
        return records

    def _validate(self, tasks: list[Task], prompts: list[Prompt], test_set: TestSet | None) -> list[Validation]:
        """Further fits are spent only on a task that has no test labels, or whose probabilities are corrected."""
        validations = list(map(Validation.of, prompts))
        is_tested = test_set.has_labels() if test_set else [False] * len(tasks)
        unchecked = [
            n
            for n, task in enumerate(tasks)
            if not isinstance(prompts[n], ValidatedPrompt) and (not is_tested[n] or self.calibrator.wanted(task))
        ]
        for n, validation in zip(unchecked, cross_validate(self.spec, [tasks[n] for n in unchecked]), strict=True):
            validations[n] = validation
        return validations


def _record(task: Task, evidence: Evidence, **fields: Any) -> TaskRecord:
    return TaskRecord(
        name=task.name,
        classes=task.classes[1:] if task.classes and task.is_ranking else task.classes,
        labelled=len(task.positives if task.is_ranking else task.train.labels),
        reliable=evidence.reliable,
        deviations=evidence.deviations,
        **fields,
    )
