"""Tune, score and save one chunk of tasks. One Ray task does this for one chunk."""

import dis
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.tensors import Tensors, load_tensors, prefixed, save_tensors
from distgp.store.records import ChunkRecord, TaskRecord
from distgp.tasks.metrics import TaskScores, TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt
from distgp.tuning.spec import TunerSpec

PROMPTS = "prompts.safetensors"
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
    #: The floor, on the same graph; None if no task is scored.
    floor: TunerSpec | None
    source: TaskSource
    folder: Location

    def run(self, chunk: tuple[int, Sequence[int]]) -> ChunkRecord:
        """Takes a chunk's number and tasks. A chunk that an earlier attempt finished is kept."""
        number, indices = chunk
        folder = chunk_folder(self.folder, number)
        with suppress(InputError):
            record = ChunkRecord.read(folder)
            record.verified(folder, PROMPTS)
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
        own_scores = floor_scores = _score(self.spec, tasks, prompts, test_set)
        if self.floor is not self.spec:
            floor_scores = _score(self.floor, tasks, self.floor.tuner.fit(tasks), test_set)
        constants = test_set.constant_scores([task.train.labels for task in tasks])
        results = []
        for task, prompt, own, floor, constant in zip(tasks, prompts, own_scores, floor_scores, constants, strict=True):
            scores = own.scores | {f"floor_{name}": value for name, value in floor.scores.items()} | constant
            results.append((_record(task, notes=prompt.notes, scores=scores, confusion=own.confusion), prompt.tensors))
        return results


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
