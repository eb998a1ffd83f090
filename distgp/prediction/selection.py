"""Which of the saved tasks, and which of their classes, a user has asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from distgp.config import choices
from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.tensors import Tensors
from distgp.log import counted, logger
from distgp.store.records import TaskRecord
from distgp.tasks.task import find_label
from distgp.tuning.chunks import load_chunk, load_labelled
from distgp.tuning.saved import SavedPrompts


@dataclass(frozen=True)
class SavedTask:
    chunk: int
    position: int
    record: TaskRecord
    #: The classes that get a row for each item, as indices into the record's. None gives a row for the likeliest one.
    classes: tuple[int, ...] | None = None

    @property
    def outputs(self) -> int:
        """The columns that its tuner gives."""
        return 2 if self.record.is_ranking else len(self.record.classes or [None])

    @property
    def columns(self) -> list[int]:
        """Those of `classes`. A ranking's one class is its tuner's second."""
        return [index + self.record.is_ranking for index in self.classes or ()]

    @property
    def kind(self) -> int:
        """Only tasks of one kind are predicted together: values, rankings or classes."""
        return min(len(self.record.classes or ()), 2)


def saved_tasks(saved: SavedPrompts, names: Sequence[str] | None) -> list[SavedTask]:
    """Those that have a prompt, chunk by chunk; if `names` are given, only those."""
    chunks = enumerate(saved.chunks)
    tasks = [SavedTask(chunk, position, record) for chunk, records in chunks for position, record in enumerate(records)]
    if names is None:
        return [task for task in tasks if task.record.error is None]
    known = [task.record.name for task in tasks]
    chosen = set()
    for name in names:
        if (index := find_label(name, known)) is None:
            raise InputError(f'{saved.folder}: has no task "{name}". Choose from: {choices(known, name)}.')
        if error := tasks[index].record.error:
            raise InputError(f'{saved.folder}: task "{name}" failed in tuning, and has no prompt: {error}')
        chosen.add(index)
    return [tasks[index] for index in sorted(chosen)]


def with_all_classes(task: SavedTask) -> SavedTask:
    """A regression's values count as its one class."""
    return replace(task, classes=tuple(range(len(task.record.classes or [None]))))


def with_label(tasks: Sequence[SavedTask], label: str, folder: Location) -> list[SavedTask]:
    """The tasks that have this class, asked about it alone."""
    found = ((task, find_label(label, task.record.classes or [])) for task in tasks)
    chosen = [replace(task, classes=(index,)) for task, index in found if index is not None]
    if not chosen:
        known = choices((name for task in tasks for name in task.record.classes or ()), label)
        way_out = f"Choose from: {known}." if known else "They predict values, so leave out --label."
        raise InputError(f'{folder}: no task that was asked for has the label "{label}". {way_out}')
    if len(chosen) < len(tasks):
        logger.info(f'Left out {counted(len(tasks) - len(chosen), "task")} without the label "{label}".')
    return chosen


@dataclass
class PromptReader:
    """Reads tasks' tensors, and keeps the chunk that it has read last."""

    folder: Location
    _prompts: dict[int, list[tuple[TaskRecord, Tensors]]] = field(default_factory=dict)
    _labelled: dict[int, list[Tensor] | None] = field(default_factory=dict)

    def prompt(self, task: SavedTask) -> Tensors:
        if task.chunk not in self._prompts:
            self._prompts = {task.chunk: load_chunk(self.folder, task.chunk)}
        return self._prompts[task.chunk][task.position][1]

    def labelled(self, task: SavedTask) -> Tensor:
        """The items that it learned from; none in format version 1, which has not recorded them."""
        if task.chunk not in self._labelled:
            self._labelled = {task.chunk: load_labelled(self.folder, task.chunk)}
        items = self._labelled[task.chunk]
        return torch.zeros(0, dtype=torch.long) if items is None else items[task.position]
