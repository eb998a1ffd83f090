"""Tune, score and save one chunk of tasks. One Ray task does this for one chunk."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.tensors import Tensors, load_tensors, prefixed, save_tensors
from distgp.store.records import ChunkRecord, TaskRecord
from distgp.tasks.evidence import Evidence
from distgp.tasks.metrics import TaskScores, TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, ValidatedPrompt
from distgp.tuning.evaluation.calibration import Calibrator
from distgp.tuning.evaluation.scoring import Scored, Scorer
from distgp.tuning.evaluation.validation import Validation, cross_validate
from distgp.tuning.failures import is_the_tasks_fault
from distgp.tuning.spec import TunerSpec

PROMPTS = "prompts.safetensors"
LABELLED = "labelled.safetensors"
#: The note of a task that was not scored on some of its test items.
WITHHELD = "test_items_read_by_start"


def chunk_folder(prompts: Location, number: int) -> Location:
    return prompts / "chunks" / str(number)


def load_chunk(prompts: Location, number: int) -> list[tuple[TaskRecord, Tensors]]:
    """The chunk's tasks, each with its prompt; that of a failed task is empty."""
    folder = chunk_folder(prompts, number)
    record = ChunkRecord.read(folder)
    tensors: list[Tensors] = [{} for _ in record.tasks]
    for key, tensor in load_tensors(folder, record, PROMPTS).items():
        task, _, name = key.partition(".")
        tensors[int(task)][name] = tensor
    return list(zip(record.tasks, tensors, strict=True))


def load_labelled(prompts: Location, number: int) -> list[Tensor] | None:
    """The items that each of the chunk's tasks learned from; None in format version 1."""
    folder = chunk_folder(prompts, number)
    record = ChunkRecord.read(folder)
    if LABELLED not in record.files:
        return None
    items = load_tensors(folder, record, LABELLED)
    return [items[str(position)].long() for position in range(len(record.tasks))]


def _narrowed(items: Tensor) -> Tensor:
    """Ids fit 32 bits. Times need not."""
    return items.int() if items.int().long().equal(items.long()) else items


def save_chunk(folder: Location, results: list[tuple[TaskRecord, Tensors]], labelled: list[Tensor]) -> ChunkRecord:
    tensors: Tensors = {}
    for position, (_, prompt) in enumerate(results):
        tensors |= prefixed(str(position), prompt)
    files = save_tensors(folder, PROMPTS, tensors)
    files |= save_tensors(
        folder, LABELLED, {str(position): _narrowed(items) for position, items in enumerate(labelled)}
    )
    record = ChunkRecord(tasks=[task for task, _ in results], files=files)
    record.write(folder)
    return record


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
        return save_chunk(folder, self._attempt(tasks, test_set), [task.labelled for task in tasks])

    def _attempt(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        """Halve a failing group until the tasks at fault stand alone."""
        try:
            return self._tune(tasks, test_set)
        except Exception as error:
            if not is_the_tasks_fault(error):
                raise
            if len(tasks) == 1:
                return [(_record(tasks[0], Evidence(), error=f"{type(error).__name__}: {error}"), {})]
        results = []
        for half in (range(len(tasks) // 2), range(len(tasks) // 2, len(tasks))):
            results += self._attempt([tasks[n] for n in half], test_set.select(list(half)) if test_set else None)
        return results

    def _tune(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        prompts = self.spec.tuner.fit(tasks)
        if any(tensor.isnan().any() for prompt in prompts for tensor in prompt.tensors.values()):
            raise FloatingPointError("the prompt is not finite; try a lower --set lr=VALUE")
        validations = self._validate(tasks, prompts, test_set)
        corrections = self.calibrator.corrections(self.spec, tasks, prompts, [one.slope for one in validations])
        results = [Scored(TaskScores({}))] * len(tasks)
        if test_set is not None and self.scorer is not None:
            results = self.scorer.score(self.spec, tasks, prompts, corrections, test_set)
        records = []
        for n, (task, prompt) in enumerate(zip(tasks, prompts, strict=True)):
            tested, withheld = results[n]
            record = _record(
                task,
                validations[n].evidence + tested.evidence,
                notes=prompt.notes | ({WITHHELD: withheld} if withheld else {}),
                scores=tested.scores,
                confusion=tested.confusion,
                calibration=tested.calibration,
                kind=self.source.population.table_of(task.labelled.numpy()),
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
