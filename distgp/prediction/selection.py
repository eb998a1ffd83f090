"""Which of the saved tasks, and which of their classes, a user has asked about."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from distgp.config import choices
from distgp.errors import InputError
from distgp.formats.prompts import TaskRecord
from distgp.io.location import Location
from distgp.io.tensors import Tensors
from distgp.log import counted, logger
from distgp.tasks.export import Renumbering
from distgp.tasks.task import Examples, find_label
from distgp.tuning.carry import carried_prompt
from distgp.tuning.chunk_files import load_chunk, load_labelled
from distgp.tuning.saved import SavedPrompts

T = TypeVar("T")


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
    def has_classes(self) -> bool:
        return self.record.form == "classes"


def saved_tasks(saved: SavedPrompts, names: Sequence[str] | None) -> list[SavedTask]:
    """Those that have a prompt, chunk by chunk; if `names` are given, only those."""
    chunks = saved.chunks.items()
    tasks = [SavedTask(number, position, task) for number, chunk in chunks for position, task in enumerate(chunk.tasks)]
    if names is None:
        return [task for task in tasks if task.record.error is None]
    known = [task.record.name for task in tasks]
    index_of = {str(name): index for index, name in enumerate(known)}
    chosen = set()
    for name in names:
        if (index := index_of[name] if name in index_of else find_label(name, known)) is None:
            raise InputError(
                f'Among {saved.name}, there is no task "{name[:60]}". Choose from: {choices(known, name)}.'
            )
        if error := tasks[index].record.error:
            raise InputError(f'Task "{name}" of {saved.name} failed in tuning, and has no prompt: {error}')
        chosen.add(index)
    return [tasks[index] for index in sorted(chosen)]


def is_portable(task: TaskRecord, is_featureless: bool) -> bool:
    """Return `TaskRecord.portable`. Version 2 did not record it, and there the views' weights have to tell."""
    if task.portable is not None:
        return task.portable
    return not is_featureless or task.notes.get("weight_structure", 0) + task.notes.get("weight_labels", 0) <= 0.5


def with_all_classes(task: SavedTask) -> SavedTask:
    """A regression's values count as its one class."""
    return replace(task, classes=tuple(range(len(task.record.classes or [None]))))


def with_label(tasks: Sequence[SavedTask], label: str, prompts: str) -> list[SavedTask]:
    """The tasks that have this class, asked about it alone."""
    found = ((task, find_label(label, task.record.classes or [])) for task in tasks)
    chosen = [replace(task, classes=(index,)) for task, index in found if index is not None]
    if not chosen:
        known = choices((name for task in tasks for name in task.record.classes or ()), label)
        way_out = f"Choose from: {known}." if known else "They predict values, so leave out --label."
        raise InputError(f'Among {prompts}, no task that was asked for has the label "{label[:60]}". {way_out}')
    if len(chosen) < len(tasks):
        logger.info(f'Left out {counted(len(tasks) - len(chosen), "task")} without the label "{label}".')
    return chosen


@dataclass
class PromptReader:
    """Reads tasks' tensors, and keeps the chunk that it has read last, or all."""

    folder: Location
    keeps_all: bool = False
    #: On a new export of the prompts' store: the ids that their items have there; and whether prompts hold such ids.
    renumbering: Renumbering | None = None
    holds_ids: bool = False
    _prompts: dict[int, list[tuple[TaskRecord, Tensors]]] = field(default_factory=dict)
    _labelled: dict[int, list[Tensors] | None] = field(default_factory=dict)

    def _chunk(self, kept: dict[int, T], load: Callable[[Location, int], T], number: int) -> T:
        if number not in kept:
            if not self.keeps_all:
                kept.clear()
            kept[number] = load(self.folder, number)
        return kept[number]

    def prompt(self, task: SavedTask) -> Tensors:
        prompt = self._chunk(self._prompts, load_chunk, task.chunk)[task.position][1]
        return carried_prompt(prompt, self.renumbering) if self.renumbering and self.holds_ids else prompt

    def _renumbered(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """Return those of the saved items that the store has, and a mask of them."""
        if self.renumbering is None:
            return items, torch.ones(len(items), dtype=torch.bool)
        found, is_kept = self.renumbering.of_items(items.numpy())
        return torch.from_numpy(found), torch.from_numpy(is_kept)

    def labelled(self, task: SavedTask) -> Tensor:
        """The items that it learned from; none in format version 1, which has not recorded them."""
        tasks = self._chunk(self._labelled, load_labelled, task.chunk)
        return torch.zeros(0, dtype=torch.long) if tasks is None else self._renumbered(tasks[task.position]["items"])[0]

    def examples(self, task: SavedTask) -> Examples:
        """Those that it trained on. A ranking's all have the label 0, which is its one class."""
        tasks = self._chunk(self._labelled, load_labelled, task.chunk)
        assert tasks is not None
        labels = tasks[task.position]["labels"]
        items, is_kept = self._renumbered(tasks[task.position]["items"][: len(labels)])
        return Examples(items, labels[is_kept])
