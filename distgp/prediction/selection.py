"""Saved prompts on one store, and the tasks, classes and items that a question selects."""

import copy
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from cachetools import LRUCache
from torch import Tensor

from distgp.config import choices
from distgp.errors import InputError
from distgp.formats.manifest import Level
from distgp.formats.prompts import Asked, TaskRecord, TaskType
from distgp.io.location import Location
from distgp.io.tensors import Tensors
from distgp.log import counted, logger
from distgp.nn.model import Model
from distgp.representation.context import PicklesFieldsOnly
from distgp.sampling.graph import Graph
from distgp.sampling.relational import has_appeared
from distgp.store.cache import release_pages
from distgp.store.reader import Store, unmasked
from distgp.tasks.events import Measurer
from distgp.tasks.export import Renumbering
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.tasks.population import NO_LIMIT, Population, idle_times
from distgp.tasks.task import Examples, find_label
from distgp.tuning.carry import CARRIED, carried_prompt
from distgp.tuning.prompt_set import LABELLED, PROMPTS, PromptSet, TunedTask, load_chunk, widened
from distgp.tuning.scores import label_array, label_type

#: The number of choices of tasks and classes that are cached for further questions.
KEPT_CHOICES = 32
#: The most numbers that a worker holds for the tasks that it answers together.
GROUP_VALUES = 1 << 25
#: Items that are active long after all others are outliers if they are at most this share of the items active before.
OUTLIER_SHARE = 0.05


@dataclass(frozen=True)
class SavedTask:
    """A saved task with its place in the chunks, and the classes that are asked about."""

    chunk: int
    position: int
    record: TaskRecord
    #: The classes that get a row for each item, as indices into the record's classes. None means the most likely one.
    classes: tuple[int, ...] | None = None

    @property
    def outputs(self) -> int:
        """The number of columns that the task's tuner predicts."""
        return 2 if self.record.type is TaskType.RANKING else len(self.record.classes or [None])

    @property
    def columns(self) -> list[int]:
        """The tuner's output column for each of `classes`. A ranking's only class is the second column."""
        return [index + (self.record.type is TaskType.RANKING) for index in self.classes or ()]


class AnswerLabels:
    """The names and classes of the tasks that are asked about, as Arrow arrays.

    The label column's type fits the labels of all `saved` tasks. If only regressions are asked about, it is float.
    """

    def __init__(self, tasks: Sequence[SavedTask], saved: Sequence[TaskRecord]) -> None:
        self.tasks = tasks
        label = label_type([label for task in saved for label in task.classes or ()])
        is_regression = [task.record.classes is None for task in tasks]
        if all(is_regression) or (label == pa.int64() and any(task.classes is None for task in saved)):
            label = pa.float64()
        #: Whether values share the column of labels with words, and so also need a column of their own.
        self.needs_value_column = any(is_regression) and label == pa.string()
        self.names = label_array([task.record.name for task in tasks], label_type([task.name for task in saved]))
        self.classes = label_array([label for task in tasks for label in task.record.classes or ()], label)
        self.first_class = np.cumsum([0, *(len(task.record.classes or ()) for task in tasks)])


def saved_tasks(saved: PromptSet, names: Sequence[str] | None) -> list[SavedTask]:
    """Return the tasks with these `names`, or else all tasks that have a prompt, in the order of their chunks."""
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
    """Return `TaskRecord.portable`. Format version 2 did not record it, so there the views' weights decide."""
    if task.portable is not None:
        return task.portable
    return not is_featureless or task.notes.get("weight_structure", 0) + task.notes.get("weight_labels", 0) <= 0.5


def with_all_classes(task: SavedTask) -> SavedTask:
    """Return the task with all its classes asked about. A regression counts as having one class."""
    return replace(task, classes=tuple(range(len(task.record.classes or [None]))))


def with_label(tasks: Sequence[SavedTask], label: str, prompts: str) -> list[SavedTask]:
    """Return the tasks that have this label, each with only that class asked about."""
    found = ((task, find_label(label, task.record.classes or [])) for task in tasks)
    chosen = [replace(task, classes=(index,)) for task, index in found if index is not None]
    if not chosen:
        known = choices((name for task in tasks for name in task.record.classes or ()), label)
        way_out = f"Choose from: {known}." if known else "They predict values, so leave out --label."
        raise InputError(f'Among {prompts}, no task that was asked for has the label "{label[:60]}". {way_out}')
    if len(chosen) < len(tasks):
        logger.info(f'Left out {counted(len(tasks) - len(chosen), "task")} without the label "{label}".')
    return chosen


def _values_in(tasks: Sequence[Tensors]) -> int:
    """Return the size that a chunk counts for in the cache, in which any one chunk must fit."""
    return min(GROUP_VALUES, sum(sum(map(torch.numel, tensors.values())) for tensors in tasks))


@dataclass
class PromptReader(PicklesFieldsOnly):
    """Reads the tensors of saved tasks. It caches the chunks of about one group of tasks, or all if `keeps_all`."""

    folder: Location
    level: Level
    keeps_all: bool = False
    #: On a new export of the prompts' store: the items' new ids, and whether the prompts hold ids to renumber.
    renumbering: Renumbering | None = None
    holds_ids: bool = False

    @cached_property
    def cache(self) -> MutableMapping[tuple[str, int], list[Tensors]]:
        """Each task's tensors in the latest files that were read, by the file's name and its chunk's number."""
        return {} if self.keeps_all else LRUCache(1.25 * GROUP_VALUES, _values_in)

    def _tensors(self, task: SavedTask, file: str) -> Tensors:
        """Return a task's tensors in one file of its chunk, or an empty mapping if the chunk has no such file."""
        if (tasks := self.cache.get(key := (file, task.chunk))) is None:
            self.cache[key] = tasks = [one.tensors.get(file, {}) for one in load_chunk(self.folder, task.chunk, file)]
        return tasks[task.position]

    def prompt(self, task: SavedTask) -> Tensors:
        prompt = self._tensors(task, PROMPTS)
        return carried_prompt(prompt, self.renumbering) if self.renumbering and self.holds_ids else prompt

    def _renumbered(self, saved: Tensor) -> tuple[Items, np.ndarray]:
        """Return those of the saved items that the store has, and a mask of them."""
        items = Items.unpack(self.level, saved.numpy())
        return self.renumbering.of_items(items) if self.renumbering else (items, np.ones(len(items), bool))

    def labelled(self, task: SavedTask) -> Items:
        """Return the items that a task has labels for. In format version 1, which did not save them, there are none."""
        saved = self._tensors(task, LABELLED)
        return self._renumbered(saved["items"])[0] if saved else Items.none(self.level)

    def examples(self, task: SavedTask) -> Examples:
        """Return the examples that a task trained on. Those of a ranking all have the label 0, its only class."""
        saved = self._tensors(task, LABELLED)
        labels = widened(saved["labels"])
        items, is_kept = self._renumbered(saved["items"][: len(labels)])
        return Examples(items, labels[torch.from_numpy(is_kept)])


class Group(NamedTuple):
    """Some of a question's tasks that answer for the same items."""

    #: The linked table that the tasks are about, and the name of their listed population. Either may be None.
    table: str | None
    population: str | None
    #: For the tasks of a question, which items that is about.
    question: Asked | None


@dataclass(frozen=True)
class Choice:
    """Some tasks, with the classes that are asked about."""

    tasks: list[SavedTask]
    labels: AnswerLabels
    #: The indices of each group's tasks, and what `ItemAnswerer` has bound for them.
    groups: dict[Group, np.ndarray]
    bound: dict[Group, dict]

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(group.table for group in self.groups if group.table))


class PromptsOnStore:
    """Saved prompts on one store, with all that the questions to them share."""

    def __init__(self, saved: PromptSet, store: Store, warm: bool = False) -> None:
        """Open the prompts on a `store` from `PromptSet.store`.

        If `warm`, the prompts and an id index stay in memory.
        """
        if saved.model_record and saved.model_record.layout:
            Model.load_for(saved.model_folder, store)
        self.saved = saved
        self.store = store
        renumbering = saved.renumbering(store)
        if renumbering:
            known = np.mean(renumbering.earlier_ids >= 0)
            logger.info(f"This is a new export, so the prompts carry over by your ids, of which they know {known:.0%}.")
        #: Whether the store has the items that the prompts were tuned on, even if under other internal ids.
        self.has_own_items = saved.is_own(store) or renumbering is not None
        self.reader = PromptReader(saved.folder, saved.record.level, warm, renumbering, saved.record.method in CARRIED)
        self.ids = Ids(unmasked(store), saved.record.level, indexed=warm)
        self.all_items = Population(self.ids.store, saved.record.level)
        self.choice = lru_cache(KEPT_CHOICES)(self._choice)
        self.listed = lru_cache(KEPT_CHOICES)(self._listed)
        self.meeting = lru_cache(KEPT_CHOICES)(self._meeting)

    def with_tasks(self, tasks: list[TunedTask]) -> "PromptsOnStore":
        """Return a copy whose only tasks are these, which were tuned on this very store and are not saved."""
        prompts = copy.copy(self)
        prompts.saved = self.saved.with_tasks([task.record for task in tasks])
        prompts.reader = PromptReader(self.saved.folder, self.saved.record.level, keeps_all=True)
        prompts.reader.cache.update({(file, 0): [task.tensors[file] for task in tasks] for file in (PROMPTS, LABELLED)})
        prompts.choice = lru_cache(KEPT_CHOICES)(prompts._choice)
        return prompts

    @cached_property
    def population(self) -> Population | None:
        """The population in which top lists leave out labelled items, or None on a store of other data."""
        if not self.has_own_items:
            logger.info("This is not the store that the prompts were tuned on, so no item is left out as labelled.")
            return None
        if not self.saved.record.keeps_labels:
            logger.warning("these prompts do not record their labelled items, so lists may hold them. Tune again.")
        return self.all_items

    def _listed(self, name: str) -> Population:
        """Return a population that the user has listed, with the ids that its items have in this store."""
        if (items := self.saved.items_in(self.store, self.saved.population(name))) is None:
            raise InputError(
                f"{self.saved.name} are about a population of another store's items. Name this one's with --items."
            )
        return self.all_items.listing(items)

    def _meeting(self, question: Asked) -> Items:
        """Return the items that a question is about, at the store's latest time."""
        measurer = Measurer(self.all_items.graph, question.table)
        items = measurer.latest_population(question.where)
        release_pages()
        when = f" as of {measurer.span.show(int(items.times[0]))}" if len(items) else ""
        logger.info(f'Answering for {len(items):,} of the {len(measurer.nodes):,} "{question.table}"{when}.')
        return items

    def _choice(self, names: tuple[str, ...] | None, label: str | None, all_classes: bool, unusual: str = "") -> Choice:
        """Choose tasks and classes. `unusual` says if the items are such that only portable tasks can answer."""
        saved = self.saved
        tasks = saved_tasks(saved, names)
        if not tasks:
            raise InputError("This is a model, which has no tasks of its own. Define one in words, with classes.")
        if saved.record.failed and names is None:
            logger.warning(f"{saved.record.failed:,} tasks failed in tuning, and have no predictions.")
        if label is not None:
            tasks = with_label(tasks, label, saved.name)
        else:
            tasks = [
                task if task.record.type is TaskType.CLASSIFICATION and not all_classes else with_all_classes(task)
                for task in tasks
            ]
        if not saved.record.timed and (unusual or not self.has_own_items):
            tasks = self._portable(tasks, unusual or "on this store", strict=names is not None)
        if unreliable := [task.record.name for task in tasks if task.record.reliable is False]:
            logger.info(
                f'Not reliable: {len(unreliable):,} of {counted(len(tasks), "task")}, such as "{unreliable[0]}".'
            )
        members: dict[Group, list[int]] = {}
        for index, task in enumerate(tasks):
            members.setdefault(Group(task.record.kind, task.record.population, task.record.question), []).append(index)
        groups = {group: np.array(indices) for group, indices in members.items()}
        return Choice(tasks, AnswerLabels(tasks, saved.tasks), groups, {group: {} for group in groups})

    def _portable(self, tasks: list[SavedTask], where: str, strict: bool) -> list[SavedTask]:
        """Return the tasks that can answer without their own graph's structure vectors and labels."""
        is_featureless = self.saved.record.features.origin == "degree"
        portable = [task for task in tasks if is_portable(task.record, is_featureless)]
        if len(portable) == len(tasks):
            return tasks
        name = next(task.record.name for task in tasks if not is_portable(task.record, is_featureless))
        problem = (
            f'task "{name}" rests on the structure of the whole graph that it was tuned on, so it would answer at '
            f"chance {where}"
        )
        if strict or not portable:
            way_out = "Tune it on labels with times" if where == "at a time" else "Tune it on this store"
            raise InputError(f"Among {self.saved.name}, {problem}. {way_out}.")
        logger.warning(f"{len(tasks) - len(portable):,} of {counted(len(tasks), 'task')} get no answers: {problem}.")
        return portable


def before_outliers(graph: Graph, tasks: Sequence[SavedTask], items: Items) -> Items | None:
    """Move timed items to a time before a few rows that are dated long after all others. Return None if none is.

    As of such a row, for example an order for next spring, all other items would seem to have been idle for months.
    """
    limit = min((task.record.idle_limits[0] for task in tasks if task.record.idle_limits), default=NO_LIMIT)
    if limit == NO_LIMIT:
        return None
    idle = np.sort(idle_times(graph, items)[:, 0])
    newer = np.arange(1, len(idle))
    active_then = idle.searchsorted(idle[1:] + limit, "right") - newer
    is_gap = (np.diff(idle) > limit / 2) & (newer <= OUTLIER_SHARE * active_then) & (idle[1:] < NO_LIMIT)
    if not is_gap.any():
        return None
    items = items.at(items.times - int(idle[1:][is_gap][0]))
    return items[np.all([has_appeared(graph, nodes, items.times) for nodes in items.ends], 0)]


@dataclass(frozen=True)
class ActiveItems:
    """The test of whether an item is as recently active as a timed task's labelled items were, for several tasks."""

    graph: Graph
    #: How long each task's items may be idle, as [tasks, columns of `idle_times`].
    limits: np.ndarray

    @staticmethod
    def among(graph: Graph, tasks: Sequence[SavedTask], items: Items) -> tuple["ActiveItems | None", Items]:
        """Return the tasks' limits if they have any, and those of the timed items that some task is about.

        Idle time counts from the newest link of any of the items, because tables are not all exported at once.
        """
        limits = [task.record.idle_limits for task in tasks]
        if not (any(limits) and len(items)):
            return None, items
        idle = idle_times(graph, items)
        table = np.array([own or [NO_LIMIT] * idle.shape[1] for own in limits]) + idle.min(0)
        return ActiveItems(graph, table), items[(idle <= table.max(0)).all(1)]

    def mask(self, tasks: np.ndarray, items: Items) -> np.ndarray:
        """Return whether each task is about each item. `tasks` are indices that broadcast against the [n] items."""
        is_active = np.ones(np.broadcast_shapes(tasks.shape, (len(items),)), bool)
        for idle, limits in zip(idle_times(self.graph, items).T, self.limits.T, strict=True):
            is_active &= idle <= limits[tasks]
        return is_active
