"""Saved prompts on one store: all that the questions to them have in common."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from distgp.errors import InputError
from distgp.log import counted, logger
from distgp.nn.model import Model
from distgp.prediction.answers import AnswerLabels
from distgp.prediction.selection import PromptReader, SavedTask, is_portable, saved_tasks, with_all_classes, with_label
from distgp.store.reader import Store, unmasked
from distgp.tasks.items import Ids
from distgp.tasks.population import Population
from distgp.tuning.carry import CARRIED
from distgp.tuning.saved import MODEL, SavedPrompts

#: This many choices of tasks and classes are kept ready for further questions.
KEPT_CHOICES = 32


class Group(NamedTuple):
    """Some of a question's tasks that answer for the same items."""

    #: The table that they are about, in a typed graph; and the name of their listed population.
    table: str | None
    population: str | None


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
    """What all questions share. If it is `warm`, it holds the prompts in memory, and an index of the ids."""

    def __init__(self, saved: SavedPrompts, store: Store, warm: bool = False) -> None:
        """`store` is as the prompts see it, as `SavedPrompts.store` gives it."""
        if saved.model_record.layout:
            Model.load_for(saved.folder / MODEL, store)
        self.saved = saved
        self.store = store
        renumbering = saved.renumbering(store)
        if renumbering:
            known = np.mean(renumbering.earlier_ids >= 0)
            logger.info(f"This is a new export, so the prompts carry over by your ids, of which they know {known:.0%}.")
        #: Whether the store has the prompts' own items, be it under other internal ids.
        self.has_own_items = saved.is_own(store) or renumbering is not None
        self.reader = PromptReader(saved.folder, warm, renumbering, saved.record.method in CARRIED)
        self.ids = Ids(unmasked(store), saved.record.level, indexed=warm)
        self.all_items = Population(self.ids.store, saved.record.level)
        self.choice = lru_cache(KEPT_CHOICES)(self._choice)
        self.listed = lru_cache(KEPT_CHOICES)(self._listed)

    @cached_property
    def population(self) -> Population | None:
        if not self.has_own_items:
            logger.info("This is not the store that the prompts were tuned on, so no item is left out as labelled.")
            return None
        if self.saved.record.version == 1:
            logger.warning("these prompts do not record their labelled items, so lists may hold them. Tune again.")
        return self.all_items

    def _listed(self, name: str) -> Population:
        """Return a population that the user has listed, with the ids that its items have in this store."""
        if (items := self.saved.items_in(self.store, self.saved.population(name))) is None:
            raise InputError(
                f"{self.saved.name} are about a population of another store's items. Name this one's with --items."
            )
        return self.all_items.listing(items)

    def _choice(self, names: tuple[str, ...] | None, label: str | None, all_classes: bool, timed: bool) -> Choice:
        saved = self.saved
        tasks = saved_tasks(saved, names)
        if saved.record.failed and names is None:
            logger.warning(f"{saved.record.failed:,} tasks failed in tuning, and have no predictions.")
        if label is not None:
            tasks = with_label(tasks, label, saved.name)
        else:
            tasks = [task if task.has_classes and not all_classes else with_all_classes(task) for task in tasks]
        if not saved.record.timed and (timed or not self.has_own_items):
            tasks = self._portable(tasks, "at a time" if timed else "on this store", strict=names is not None)
        if doubtful := [task.record.name for task in tasks if task.record.reliable is False]:
            logger.info(f'Not reliable: {len(doubtful):,} of {counted(len(tasks), "task")}, such as "{doubtful[0]}".')
        members: dict[Group, list[int]] = {}
        for index, task in enumerate(tasks):
            members.setdefault(Group(task.record.kind, task.record.population), []).append(index)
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
