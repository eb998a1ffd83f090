"""The files of one chunk of tasks. In each of its safetensors files, the I-th task's tensors are `I.*`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgp.formats.manifest import Level
from distgp.formats.prompts import ChunkRecord, GivenRecord, TaskRecord, TaskType
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.tensors import Tensors, load_tensors, prefixed, save_tensors
from distgp.tasks.items import Items
from distgp.tasks.labels.given import GivenLabels
from distgp.tasks.task import Task

PROMPTS = "prompts.safetensors"
#: The `items` that a task has learned from, and the `labels` of those that it trained on, which come first.
LABELLED = "labelled.safetensors"
#: For tasks from a table: all their rows, as `items`, `labels` and `split`.
GIVEN = "given.safetensors"


class TunedTask(NamedTuple):
    record: TaskRecord
    #: By file. A failed task's prompt is empty.
    tensors: dict[str, Tensors]
    given: GivenRecord | None = None


def chunk_folder(prompts: Location, number: int) -> Location:
    return prompts / "chunks" / str(number)


def _narrowed(values: Tensor | np.ndarray) -> Tensor:
    """Ids and classes fit 32 bits. Times need not."""
    values = torch.as_tensor(values)
    return values.int() if values.dtype == torch.long and values.int().long().equal(values) else values


def _widened(values: Tensor) -> Tensor:
    return values.long() if values.dtype == torch.int32 else values


def labelled_tensors(task: Task, unused: Items | None) -> Tensors:
    """Return a task's tensors of `LABELLED`. Its `unused` labelled items come last."""
    items = task.labelled if unused is None else Items.concat([task.labelled, unused])
    labels = torch.zeros(len(task.positives), dtype=torch.long) if task.type is TaskType.RANKING else task.train.labels
    return {"items": _narrowed(items.packed()), "labels": _narrowed(labels)}


def given_tensors(given: GivenLabels) -> Tensors:
    """Return a task's tensors of `GIVEN`."""
    return {
        "items": _narrowed(given.items.packed()),
        "labels": _narrowed(given.labels),
        "split": _narrowed(given.split),
    }


def given_labels(task: TunedTask, level: Level) -> GivenLabels:
    """Return the rows that the user gave for a saved task."""
    assert task.given
    items, labels, split = (_widened(task.tensors[GIVEN][name]).numpy() for name in ("items", "labels", "split"))
    return GivenLabels(
        task.record.name, task.given.classes, Items.unpack(level, items), labels, split, task.given.group
    )


def save_chunk(folder: Location, tasks: Sequence[TunedTask]) -> ChunkRecord:
    files: dict[str, Checksum] = {}
    for name in tasks[0].tensors:
        tensors: Tensors = {}
        for position, task in enumerate(tasks):
            tensors |= prefixed(str(position), task.tensors[name])
        files |= save_tensors(folder, name, tensors)
    given = [task.given for task in tasks if task.given]
    record = ChunkRecord(tasks=[task.record for task in tasks], given=given, files=files)
    record.write(folder)
    return record


def _by_task(folder: Location, record: ChunkRecord, file: str) -> list[Tensors]:
    tensors: list[Tensors] = [{} for _ in record.tasks]
    for key, tensor in load_tensors(folder, record, file).items():
        task, _, name = key.partition(".")
        tensors[int(task)][name] = tensor
    return tensors


def load_whole_chunk(prompts: Location, number: int) -> list[TunedTask]:
    folder = chunk_folder(prompts, number)
    record = ChunkRecord.read(folder)
    files = {name: _by_task(folder, record, name) for name in record.files}
    return [
        TunedTask(
            task, {name: tensors[n] for name, tensors in files.items()}, record.given[n] if record.given else None
        )
        for n, task in enumerate(record.tasks)
    ]


def load_chunk(prompts: Location, number: int) -> list[tuple[TaskRecord, Tensors]]:
    """The chunk's tasks, each with its prompt."""
    folder = chunk_folder(prompts, number)
    record = ChunkRecord.read(folder)
    return list(zip(record.tasks, _by_task(folder, record, PROMPTS), strict=True))


def load_labelled(prompts: Location, number: int) -> list[Tensors] | None:
    """Each task's tensors of `LABELLED`; None in format version 1."""
    folder = chunk_folder(prompts, number)
    record = ChunkRecord.read(folder)
    if LABELLED not in record.files:
        return None
    return [{name: _widened(values) for name, values in one.items()} for one in _by_task(folder, record, LABELLED)]
