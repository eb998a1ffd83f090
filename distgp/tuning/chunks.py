"""Tune, score and save one chunk of tasks. One Ray task does this for one chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distgp.errors import DistgpError, InputError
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
class Tuning:
    spec: TunerSpec
    #: The floor, on the same graph; None if no task is scored.
    floor: TunerSpec | None
    source: TaskSource
    folder: Location

    def run_chunk(self, chunk: tuple[int, Sequence[int]]) -> ChunkRecord:
        """A chunk that an earlier attempt finished is kept."""
        folder = chunk_folder(self.folder, chunk[0])
        try:
            record = ChunkRecord.read(folder)
            record.verified(folder, PROMPTS)
            return record
        except InputError:
            pass
        tasks, test_set = self.source.chunk(chunk[1])
        results = self._attempt(tasks, test_set)
        tensors = {k: t for n, (_, prompt) in enumerate(results) for k, t in prefixed(str(n), prompt).items()}
        record = ChunkRecord(tasks=[task for task, _ in results], files=save_tensors(folder, PROMPTS, tensors))
        record.write(folder)
        return record

    def _attempt(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        """Halve a failing group until the tasks at fault stand alone."""
        try:
            return self._tune(tasks, test_set)
        except (DistgpError, OSError):
            raise
        except Exception as error:
            if len(tasks) == 1:
                return [(_record(tasks[0], error=f"{type(error).__name__}: {error}"), {})]
        halves = (list(range(len(tasks) // 2)), list(range(len(tasks) // 2, len(tasks))))
        return [
            done for half in halves for done in self._attempt([tasks[n] for n in half], test_set and test_set.of(half))
        ]

    def _tune(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        prompts = self.spec.tuner.fit(tasks)
        if any(tensor.isnan().any() for prompt in prompts for tensor in prompt.tensors.values()):
            raise FloatingPointError("the prompt is not finite; try a lower --set lr=VALUE")
        if test_set is None or self.floor is None:
            return [(_record(task, notes=p.notes), p.tensors) for task, p in zip(tasks, prompts, strict=True)]
        marks = _marks(self.spec, tasks, prompts, test_set)
        floors = marks if self.floor is self.spec else _marks(self.floor, tasks, self.floor.tuner.fit(tasks), test_set)
        constants = test_set.baseline([task.train.labels for task in tasks])
        results = []
        for task, prompt, mark, floor, constant in zip(tasks, prompts, marks, floors, constants, strict=True):
            scores = mark.scores | {f"floor_{name}": value for name, value in floor.scores.items()} | constant
            results.append((_record(task, notes=prompt.notes, scores=scores, confusion=mark.confusion), prompt.tensors))
        return results


def _record(task: Task, **fields: Any) -> TaskRecord:
    return TaskRecord(name=task.name, classes=task.classes, labelled=len(task.train.labels), **fields)


def _marks(spec: TunerSpec, tasks: list[Task], prompts: list[Prompt], test_set: TestSet) -> list[TaskScores]:
    size = max(1, SCORING_VALUES // (len(test_set.items) * max(task.outputs for task in tasks)))
    marks = []
    for start in range(0, len(tasks), size):
        group = list(range(start, min(start + size, len(tasks))))
        marks += test_set.of(group).score(spec.predict([prompts[n].tensors for n in group], test_set.items))
    return marks
