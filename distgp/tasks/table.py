"""Tasks from a user's labels table."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from distgp.errors import InputError
from distgp.formats.manifest import Label, Level
from distgp.formats.prompts import TaskType
from distgp.log import counted, log_notes
from distgp.store.reader import Store, are_edges
from distgp.tables.delimited import Hints
from distgp.tasks import trials
from distgp.tasks.items import Items
from distgp.tasks.label_columns import TEST, TRAIN
from distgp.tasks.label_table import NO_EARLIER_LABELS, EarlierLabels, LabelTable, TaskRows
from distgp.tasks.metrics import TestSet
from distgp.tasks.population import Population
from distgp.tasks.source import (
    MIN_PAIRS,
    Hidden,
    TaskSource,
    affordable_pairs,
    are_labelled_at_their_links,
    edges_among,
    hiding_budget,
    own_edges_tell,
)
from distgp.tasks.task import GivenLabels, Task, make_task
from distgp.tasks.trials import LaterTestSet, later_rows


class TableTasks(TaskSource):
    """The tasks of a labels table. A `split` column may mark rows as validation or test; otherwise every row trains."""

    def __init__(
        self,
        source: Any,
        store: Store,
        level: Level | None = None,
        skip_unknown: bool = False,
        regression: bool | None = None,
        multi_label: bool | None = None,
        hints: Hints | None = None,
        earlier: EarlierLabels = NO_EARLIER_LABELS,
    ) -> None:
        """Read the table. In an update, each task's `earlier` labels are merged with its new ones."""
        table = LabelTable(source, store, level, skip_unknown, regression, multi_label, hints, earlier)
        log_notes(table.summary)
        self.level = table.level
        self.notes = table.notes
        self.timed = table.timed
        self.population = Population(store, self.level)
        self._table_name = table.name
        self._tables = [self._checked_table(task) for task in table.tasks] if store.manifest.tables else []
        is_undirected = self.level == "edge" and not store.manifest.directed
        self._use([_without_mirrors(task) for task in table.tasks] if is_undirected else table.tasks)
        checksum = hashlib.sha256(repr([self.level, self.names, [task.classes for task in self._tasks]]).encode())
        for task in self._tasks:
            checksum.update(task.items.packed().tobytes() + task.labels.tobytes() + task.split.tobytes() + b";")
            if task.given.descriptions:
                checksum.update(repr(task.given.descriptions).encode())
        self.fingerprint = checksum.hexdigest()[:32]

    def _use(self, tasks: list[TaskRows]) -> None:
        self._tasks = tasks
        self.names = [task.name for task in tasks]
        self.sizes = [_size(task) for task in tasks]
        self.class_counts = [len(task.classes or ()) for task in tasks]
        self.lacks_labels = any(
            task.given.descriptions and len(np.unique(task.labels[task.split == TRAIN])) < len(task.classes or ())
            for task in tasks
        )
        #: For each task, a mask of the rows that are scored.
        self._tested = [_tested_rows(task) for task in tasks]
        self.scored = any(map(_has_trial, tasks)) or any(map(np.any, self._tested))

    def _checked_table(self, task: TaskRows) -> str:
        if not len(_learned(task)) and self.population.type_without_labels is None:
            raise InputError(
                f'Several tables have text, so it is unclear which one task "{task.name}" is about. Label a row for it.'
            )
        if (name := self.population.table_of(task.items)) is None:
            raise InputError(
                f'{self._table_name}: task "{task.name}" labels rows of several tables. Make a task of each.'
            )
        return name

    def table_of(self, index: int) -> str | None:
        return self._tables[index] if self._tables else None

    def confine(self, listed: Mapping[str | None, Items]) -> None:
        """Settle each task's population, and what the tasks must not see. `tune` calls this before it fits any task.

        Args:
            listed: The items that the user has listed, by task name as text. The key None stands for all other tasks.
        """
        listings = {name: self.population.listing(items) for name, items in listed.items()}
        self.shared_population = listings.get(None)
        of_type = cache(lambda population, node_type: population.listing(population.listed_of(node_type)))
        populations = {}
        for task in self._tasks:
            if population := listings.get(str(task.name), self.shared_population):
                if (node_type := self.population.node_type_of(task.items)) is not None:
                    population = of_type(population, node_type)
                if population.listed is None or not len(population.listed):
                    raise InputError(f'--population: lists no item that task "{task.name}" could be about. Add some.')
                populations[task.name] = population
            elif self.timed:
                populations[task.name] = self.population.as_active_as(_learned(task))
        self.populations = populations
        if self.timed:
            self._hide_later_rows()
        elif self.level == "edge":
            self._hide_own_edges()
        self._check_rankings()

    def _hide_later_rows(self) -> None:
        """Limit the model to the rows up to the first scored time.

        An unscored task limits it to its last label's time.
        """
        tasks = list(zip(self._tasks, self._tested, strict=True))
        until = min(int(task.items.times[rows].min() if rows.any() else task.items.times.max()) for task, rows in tasks)
        every_item = Items.concat([task.items for task in self._tasks])
        reads_before = self.level == "edge" and are_labelled_at_their_links(self.population.store, every_item)
        self.hidden = Hidden(until=until - reads_before, reads_before=reads_before)
        if reads_before:
            self.notes.append(
                "Pairs are labelled at the times of their own links, so each is read just before its time."
            )
        if any(rows.any() and TEST not in task.split for task, rows in tasks):
            self.notes.append(
                "Scores are on each task's latest labels, after a trial on the earlier ones. Prompts use all."
            )
        if mixed := [task.name for task, rows in tasks if (task.split[~rows] == TEST).any()]:
            self.notes.append(
                f'Task "{mixed[0]}" has training labels that are later than some of its test labels. So only those '
                "test labels are scored that are among its latest labels, after a trial on the labels before them."
            )

    def _hide_own_edges(self) -> None:
        """Hide the edges of all labelled and listed pairs, unless they say nothing about the labels."""
        store = self.population.store
        of_edges = [task for task in self._tasks if task.type is TaskType.RANKING and task.name not in self.populations]
        listed = Items.concat(
            [Items.none("edge"), *(one.listed for one in set(self.populations.values()) if one.listed)]
        ).ids
        learned = [
            (_learned(task).ids, task.labels[task.split != TEST])
            for task in self._tasks
            if task.type is not TaskType.RANKING
        ]
        pairs = np.concatenate([listed, *(task.items.ids for task in self._tasks)])
        if len(of_edges) == len(self._tasks) or not own_edges_tell(store, pairs, learned):
            return
        if of_edges:
            raise InputError(
                f'{self._table_name}: task "{of_edges[0].name}" ranks the store\'s edges, but the edges of other '
                "tasks' pairs have to be hidden. Tune it by itself."
            )
        listed = edges_among(store, listed)
        if len(listed) > max(hiding_budget(store), MIN_PAIRS):
            if any(task.type is TaskType.RANKING for task in self._tasks):
                raise InputError(
                    f"--population: {len(listed):,} of its pairs are edges, which is too many to hide them from a "
                    "ranking. To rank edges, list and label nothing but edges; otherwise list fewer of them."
                )
            listed = listed[:0]
        groups = [(task.items.ids, task.split + 3 * (task.labels if task.classes else 0)) for task in self._tasks]
        masks = affordable_pairs(store, groups)
        kept = [task.subset(rows) for task, rows in zip(self._tasks, masks, strict=True)]
        self._use(kept)
        self.hidden = Hidden(edges_among(store, np.concatenate([listed, *(task.items.ids for task in kept)])))
        if unused := sum(int((~rows).sum()) for rows in masks):
            self.notes.append(
                f"The labelled pairs cover too many edges to hide them all. So {unused:,} random labels of "
                f"{sum(map(len, masks)):,} are neither learned from nor scored, and their edges stay in the graph."
            )

    def unused(self, index: int) -> Items | None:
        task = self._tasks[index]
        if self.level != "edge" or len(task.items) == len(task.given.items):
            return None
        given = task.given.items[task.given.split != TEST]
        return given[~given.isin(task.items)]

    def refuse_times(self, verb: str) -> None:
        if self.timed:
            raise InputError(f"{self._table_name}: has times, but {verb} cannot use times. Remove that column.")

    def _check_rankings(self) -> None:
        """Refuse any ranking that has nothing to rank, and add a note about the other rankings."""
        table = self._table_name
        rankings = [task for task in self._tasks if task.type is TaskType.RANKING]
        if rankings and self.level == "edge" and self.timed:
            raise InputError(f'{table}: task "{rankings[0].name}" has one class. Timed pairs need a second one.')
        of_edges = [task.items.ids for task in rankings if self.level == "edge" and task.name not in self.populations]
        if of_edges and not are_edges(self.population.store, np.concatenate(of_edges)).all():
            raise InputError(
                f'{table}: task "{rankings[0].name}" has one class, so it would rank the store\'s edges, but some of '
                "its pairs are no edges. Label some pairs with a second class, or give the pairs to rank as "
                "--population; or to find new links, use --links."
            )
        for task in rankings:
            if self.population_of(task.name).sample(_learned(task))[0].isin(_learned(task)).all():
                raise InputError(
                    f'{table}: task "{task.name}" gives every item the one class "{_class_of(task)}", so nothing '
                    "is left to rank. Keep only the positives."
                )
        if rankings := list(filter(_has_trial, rankings)):
            self.notes.append(_ranking_note(rankings))

    def classes_of(self, index: int) -> list[Label] | None:
        return self._tasks[index].classes

    def given(self, index: int) -> GivenLabels | None:
        return self._tasks[index].given

    def withhold(self, seen: np.ndarray) -> None:
        withheld = 0
        for task, is_tested in zip(self._tasks, self._tested, strict=True):
            is_seen = is_tested & task.items.involve(seen)
            is_tested &= ~is_seen
            withheld += int(is_seen.sum())
        if withheld:
            self.notes.append(f"--start has read labels of {counted(withheld, 'test item')}, which are not scored.")

    def without_test_rows(self) -> list[Task]:
        """Return every task with its validation rows as training rows. A ranking has only its one class."""
        tasks = []
        for rows in self._tasks:
            kept = rows.split != TEST
            labels = np.zeros(kept.sum(), np.int64) if rows.type is TaskType.RANKING else rows.labels[kept]
            tasks.append(make_task(rows.name, rows.classes, rows.items[kept], labels, np.ones(kept.sum(), bool)))
        return tasks

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        chosen = [self._tasks[index] for index in indices]
        if chosen[0].type is TaskType.RANKING:
            tasks, items, labels, scales, joining = zip(*map(self._ranking, indices), strict=True)
            return list(tasks), trials.PositivesTestSet(*_side_by_side(items, labels), torch.tensor(scales), joining)
        tested = [self._tested[index] for index in indices]
        items = [task.items[rows] for task, rows in zip(chosen, tested, strict=True)]
        labels = [task.labels[rows] for task, rows in zip(chosen, tested, strict=True)]
        test_set = LaterTestSet if self.timed else TestSet
        return list(map(self._task, chosen)), test_set(*_side_by_side(items, labels)) if any(map(len, labels)) else None

    def _task(self, rows: TaskRows) -> Task:
        """Return the task for a tuner. A timed task also trains on its validation rows, which are its most recent."""
        kept = rows.split != TEST
        task = make_task(
            rows.name, rows.classes, rows.items[kept], rows.labels[kept], (rows.split[kept] == TRAIN) | self.timed
        )
        unlabelled = self.population_of(rows.name).unlabelled(task)
        return replace(task, unlabelled=unlabelled, descriptions=rows.given.descriptions)

    def _ranking(self, index: int) -> tuple[Task, Items, np.ndarray, float, Items]:
        """Return the task, its test items and their labels, and the `scale` and `joining` of `PositivesTestSet`."""
        rows = self._tasks[index]
        positives = _learned(rows)
        population = self.population_of(rows.name)
        sample, size = population.sample(positives)
        task = trials.ranking_task(rows.name, _class_of(rows), positives, sample)
        task = replace(task, descriptions=rows.given.descriptions)
        tested = rows.items[self._tested[index]]
        if not rows.labels.all():  # The user has named the negatives to rank against.
            return task, tested, rows.labels[self._tested[index]], 1.0, tested[:0]
        if not len(tested):
            tested = trials.held_out(positives)
        joining = trials.joining(tested[tested.isin(positives) | ~population.may_hold(tested)], task, size)
        if self.timed and len(tested):
            sample, size = population.sample(tested)
        items = Items.concat([tested, sample[~sample.isin(rows.items)]])
        return task, items, (np.arange(len(items)) < len(tested)).astype(np.int64), size / max(len(sample), 1), joining


def _has_trial(task: TaskRows) -> bool:
    """Return whether a task is a ranking that has positives, of which some can be held out and scored."""
    return task.type is TaskType.RANKING and len(task.items) > 0


def _class_of(ranked: TaskRows) -> Label:
    assert ranked.classes
    return ranked.classes[0]


def _ranking_note(rankings: list[TaskRows]) -> str:
    first = rankings[0]
    others = f" and {counted(len(rankings) - 1, 'other')}" if len(rankings) > 1 else ""
    note = f'Positives alone: task "{first.name}" (class "{_class_of(first)}"){others} will rank all other items.'
    if not all((task.split == TEST).any() for task in rankings):
        note += f" Scores come from a trial without one in {trials.HELD_OUT_ONE_IN} positives; the prompts use all."
    return note


def _learned(task: TaskRows) -> Items:
    """Return the items that a task learns from. For a ranking, those are its positives."""
    return task.items[task.split != TEST]


def _without_mirrors(task: TaskRows) -> TaskRows:
    """Leave out the pairs that repeat another in reverse, so that no pair is both learned from and scored."""
    order = task.split.argsort(kind="stable")
    unordered = replace(task.items, ids=np.sort(task.items.ids, 1))
    first = order[unordered.positions_in(unordered[order])]
    says_more = (task.labels != task.labels[first]) & (task.split != TEST)
    return task.subset((first == np.arange(len(first))) | says_more)


def _size(task: TaskRows) -> int:
    labelled = int((task.split != TEST).sum())
    return labelled + trials.pseudo_negatives(labelled) if task.type is TaskType.RANKING else labelled


def _tested_rows(task: TaskRows) -> np.ndarray:
    """Return a mask of the rows that are scored: those marked as test rows, or else a timed task's latest.

    Test rows that are earlier than training rows cannot be scored fairly, so in that case only the latest test rows
    count.
    """
    is_test = task.split == TEST
    times = task.items.time
    if times is None or (is_test.any() and times[~is_test].max() <= times[is_test].min()):
        return is_test
    is_later = later_rows(times, ~is_test, None if task.classes is None else task.labels)
    return is_later & is_test if is_test.any() else is_later


def _side_by_side(items: Sequence[Items], labels: Sequence[np.ndarray]) -> tuple[Items, torch.Tensor]:
    """Return `TestSet.items` and `TestSet.truth`, given each task's own test items and labels."""
    shared, positions = Items.concat(items).sorted_distinct()
    values = torch.from_numpy(np.concatenate(labels))
    truth = torch.full((len(items), len(shared)), torch.nan if values.is_floating_point() else -1)
    truth[torch.repeat_interleave(torch.tensor(list(map(len, labels)))), torch.from_numpy(positions)] = values
    return shared, truth
