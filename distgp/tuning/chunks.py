"""Tune, score and save one chunk of tasks. One Ray task does this for one chunk."""

import dis
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.tensors import Tensors, load_tensors, prefixed, save_tensors
from distgp.store.manifest import Label
from distgp.store.records import ChunkRecord, TaskRecord
from distgp.tasks.metrics import TaskScores, TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt
from distgp.tuning.leakage import LeakGuard
from distgp.tuning.spec import TunerSpec

PROMPTS = "prompts.safetensors"
#: The note of a task that was not scored on some of its test items.
WITHHELD = "test_items_read_by_start"
#: Probabilities held at once while scoring.
SCORING_VALUES = 1 << 23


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


@dataclass(frozen=True)
class ChunkTuner:
    spec: TunerSpec
    source: TaskSource
    folder: Location
    #: The yardsticks, on the same graph; None if no task is scored.
    floor: TunerSpec | None = None
    baseline: TunerSpec | None = None
    #: The tasks that are compared with the baseline.
    compared: Collection[Label] = ()
    guard: LeakGuard | None = None

    def run(self, chunk: tuple[int, Sequence[int]]) -> ChunkRecord:
        """Takes a chunk's number and tasks. A chunk that an earlier attempt finished is kept."""
        number, indices = chunk
        folder = chunk_folder(self.folder, number)
        with suppress(InputError):
            record = ChunkRecord.read(folder)
            record.verified(folder, PROMPTS)
            if record.version == ChunkRecord.VERSION:  # else its prompts may be of another kind than the rest
                return record
        results = self._attempt(*self.source.chunk(indices))
        tensors: Tensors = {}
        for position, (_, prompt) in enumerate(results):
            tensors |= prefixed(str(position), prompt)
        record = ChunkRecord(tasks=[task for task, _ in results], files=save_tensors(folder, PROMPTS, tensors))
        record.write(folder)
        return record

    def _attempt(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        """Halve a failing group until the tasks at fault stand alone."""
        try:
            return self._tune(tasks, test_set)
        except Exception as error:
            if not _is_the_tasks_fault(error):
                raise
            if len(tasks) == 1:
                return [(_record(tasks[0], error=f"{type(error).__name__}: {error}"), {})]
        results = []
        for half in (range(len(tasks) // 2), range(len(tasks) // 2, len(tasks))):
            results += self._attempt([tasks[n] for n in half], test_set.select(list(half)) if test_set else None)
        return results

    def _tune(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        prompts = self.spec.tuner.fit(tasks)
        if any(tensor.isnan().any() for prompt in prompts for tensor in prompt.tensors.values()):
            raise FloatingPointError("the prompt is not finite; try a lower --set lr=VALUE")
        if test_set is None or self.floor is None:
            return [(_record(task, notes=p.notes), p.tensors) for task, p in zip(tasks, prompts, strict=True)]
        withheld = [0] * len(tasks)
        if self.guard:
            test_set, withheld = self.guard.cleared(tasks, test_set)
        own = _score(self.spec, tasks, prompts, test_set)
        scores = [dict(task.scores) for task in own]
        compared = [n for n, task in enumerate(tasks) if task.name in self.compared]
        for name, spec, chosen in (
            ("floor", self.floor, list(range(len(tasks)))),
            ("baseline", self.baseline, compared),
        ):
            if spec is None or not chosen:
                continue
            results = [own[n] for n in chosen]
            if spec is not self.spec:
                subset = [tasks[n] for n in chosen]
                results = _score(spec, subset, spec.tuner.fit(subset), test_set.select(chosen))
            for n, result in zip(chosen, results, strict=True):
                scores[n] |= {f"{name}_{metric}": value for metric, value in result.scores.items()}
        constants = test_set.constant_scores([task.train.labels for task in tasks])
        records = []
        for n, (task, prompt) in enumerate(zip(tasks, prompts, strict=True)):
            notes = prompt.notes | ({WITHHELD: withheld[n]} if withheld[n] else {})
            record = _record(task, notes=notes, scores=scores[n] | constants[n], confusion=own[n].confusion)
            records.append((record, prompt.tensors))
        return records


def _is_the_tasks_fault(error: Exception) -> bool:
    """Whether its numbers broke down, or the tuner refused it by raising ValueError or RuntimeError.

    Anything else is a bug or a lack of memory, and must stop the run. Native code reports those as RuntimeError too,
    so the error has to come from a `raise` statement.
    """
    if isinstance(error, FloatingPointError | torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return True
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    deliberate = origin is not None and dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return deliberate and type(error) in (ValueError, RuntimeError) and "out of memory" not in str(error)


def _record(task: Task, **fields: Any) -> TaskRecord:
    return TaskRecord(name=task.name, classes=task.classes, labelled=len(task.train.labels), **fields)


def _score(spec: TunerSpec, tasks: list[Task], prompts: list[Prompt], test_set: TestSet) -> list[TaskScores]:
    size = max(1, SCORING_VALUES // (len(test_set.items) * max(task.outputs for task in tasks)))
    scores = []
    for start in range(0, len(tasks), size):
        group = list(range(start, min(start + size, len(tasks))))
        scores += test_set.select(group).score(spec.predict([prompts[n].tensors for n in group], test_set.items))
    return scores
