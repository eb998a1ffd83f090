"""Tasks from a user's labels table."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from distgp.errors import InputError
from distgp.log import counted, log_notes
from distgp.store.manifest import Label, Level
from distgp.store.reader import Store
from distgp.tables.dialect import Hints
from distgp.tasks import ranking
from distgp.tasks.labels.given import EarlierLabels, GivenLabels
from distgp.tasks.labels.roles import TEST, TRAIN
from distgp.tasks.labels.table import LabelTable, TaskRows
from distgp.tasks.later import LaterTestSet, later_rows
from distgp.tasks.links import NonEdges
from distgp.tasks.metrics import TestSet
from distgp.tasks.population import Population, is_among
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task, distinct, make_task


class TableTasks(TaskSource):
    """A `split` column may mark rows as validation or test; without one, every row trains."""

    def __init__(
        self,
        source: Any,
        store: Store,
        level: Level | None = None,
        skip_unknown: bool = False,
        regression: bool | None = None,
        multi_label: bool | None = None,
        hints: Hints | None = None,
        earlier: EarlierLabels | None = None,
    ) -> None:
        """With `earlier` labels, it has the tasks that the table names, with both."""
        table = LabelTable(source, store, level, skip_unknown, regression, multi_label, hints, earlier)
        log_notes(table.summary)
        self.level = table.level
        self.notes = table.notes
        self._tasks = table.tasks
        self.population = Population(store, self.level)
        self.names = [task.name for task in self._tasks]
        self.sizes = [_size(task) for task in self._tasks]
        self.class_counts = [len(task.classes or ()) for task in self._tasks]
        self.timed = table.timed
        #: For each task, which of its rows are scored.
        self._tested = [_tested_rows(task, self.timed) for task in self._tasks]
        self.scored = any(task.is_ranking for task in self._tasks) or any(map(np.any, self._tested))
        self._table_name = table.name
        self._span = store.manifest.time
        self._tables = [self._checked_table(task) for task in self._tasks] if store.manifest.tables else []
        if self.timed:
            self._read_times()
        checksum = hashlib.sha256(repr([self.level, self.names, [task.classes for task in self._tasks]]).encode())
        for task in self._tasks:
            checksum.update(task.items.tobytes() + task.labels.tobytes() + task.split.tobytes() + b";")
        self.fingerprint = checksum.hexdigest()[:32]

    def _checked_table(self, task: TaskRows) -> str:
        if (name := self.population.table_of(task.items)) is None:
            raise InputError(
                f'{self._table_name}: task "{task.name}" labels rows of several tables. Make a task of each.'
            )
        return name

    def table_of(self, index: int) -> str | None:
        return self._tables[index] if self._tables else None

    def _read_times(self) -> None:
        assert self._span
        times = [
            (task, task.items[~rows, -1], task.items[rows, -1])
            for task, rows in zip(self._tasks, self._tested, strict=True)
        ]
        self.learned_until = int(min(learned.max() for _, learned, _ in times))
        self._first_scored = min((int(scored.min()) for _, _, scored in times if len(scored)), default=None)
        for task, learned, scored in times:
            if len(scored) and learned.max() > scored.min():
                self.notes.append(
                    f'Warning: task "{task.name}" learns from labels up to {self._span.show(int(learned.max()))}, and '
                    f"is tested from {self._span.show(int(scored.min()))} on, so its scores may be too high. Mark "
                    "only the latest labels as test, or leave the split out."
                )
                break
        if any(len(scored) and TEST not in task.split for task, _, scored in times):
            self.notes.append(
                "Scores are on each task's latest labels, after a trial on the earlier ones. Prompts use all."
            )

    def time_warnings(self, until: int | None) -> list[str]:
        if (
            not (self.timed and self._span)
            or until is None
            or self._first_scored is None
            or until <= self._first_scored
        ):
            return []
        first = self._span.show(self._first_scored)
        return [
            f"Warning: the model has seen the rows up to {self._span.show(until)}, and labels are scored from {first} "
            f'on, so the scores may be too high. For scores free of that, pretrain with --until "{first}".'
        ]

    def refuse_times(self, verb: str) -> None:
        if self.timed:
            raise InputError(f"{self._table_name}: has times, but {verb} knows no time. Remove that column.")

    def check_rankings(self, store: Store) -> None:
        """Refuse those that have nothing to rank, and tell the user of the others."""
        table = self._table_name
        rankings = [task for task in self._tasks if task.is_ranking]
        pairs = [task.items for task in rankings if self.level == "edge"]
        if pairs and self.timed:
            raise InputError(f'{table}: task "{rankings[0].name}" has one class. Timed pairs need a second one.')
        if pairs and not NonEdges(store).linked(np.concatenate(pairs)).any():
            raise InputError(
                f'{table}: task "{rankings[0].name}" has one class, so it would rank the store\'s edges, but its '
                "pairs are no edges. Label some pairs with a second class; or to find new links, use --links."
            )
        for task in rankings:
            if is_among(self.population.sample(_positives(task))[0], _positives(task)).all():
                raise InputError(
                    f'{table}: task "{task.name}" gives every item the one class "{_class_of(task)}", so nothing '
                    "is left to rank. Keep only the positives."
                )
        if rankings:
            self.notes.append(_ranking_note(rankings))

    def classes_of(self, index: int) -> list[Label] | None:
        return self._tasks[index].classes

    def given(self, index: int) -> GivenLabels:
        return self._tasks[index].given

    def withhold(self, seen: np.ndarray) -> None:
        """The user chose these test rows, and the start may have read other labels of them. So they stay."""
        if any(np.isin(task.items[task.split == TEST], seen).any() for task in self._tasks):
            self.notes.append("Warning: --start has read labels of some test items, so the scores may be too high.")

    def without_test_rows(self) -> list[Task]:
        """Every task, with its validation rows as further training rows. A ranking has its one class alone."""
        tasks = []
        for rows in self._tasks:
            kept = rows.split != TEST
            labels = np.zeros(kept.sum(), np.int64) if rows.is_ranking else rows.labels[kept]
            tasks.append(make_task(rows.name, rows.classes, rows.items[kept], labels, np.ones(kept.sum(), bool)))
        return tasks

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        chosen = [self._tasks[index] for index in indices]
        if chosen[0].is_ranking:
            tasks, items, labels, scales = zip(*map(self._ranking, chosen), strict=True)
            return list(tasks), ranking.PositivesTestSet(*_side_by_side(items, labels), torch.tensor(scales))
        tested = [self._tested[index] for index in indices]
        items = [task.items[rows] for task, rows in zip(chosen, tested, strict=True)]
        labels = [task.labels[rows] for task, rows in zip(chosen, tested, strict=True)]
        kind = LaterTestSet if self.timed else TestSet
        return list(map(self._task, chosen)), kind(*_side_by_side(items, labels)) if any(map(len, labels)) else None

    def _task(self, rows: TaskRows) -> Task:
        """A timed task also learns from its validation rows, which are its latest and so its most telling."""
        kept = rows.split != TEST
        task = make_task(
            rows.name, rows.classes, rows.items[kept], rows.labels[kept], (rows.split[kept] == TRAIN) | self.timed
        )
        return replace(task, timed=self.timed)

    def _ranking(self, rows: TaskRows) -> tuple[Task, np.ndarray, np.ndarray, float]:
        """The task, its test items and their labels, and `PositivesTestSet.scale`."""
        positives = _positives(rows)
        sample, population = self.population.sample(positives)
        task = replace(ranking.ranking_task(rows.name, _class_of(rows), positives, sample), timed=self.timed)
        is_test = rows.split == TEST
        if not rows.labels.all():  # the user has named the negatives to rank against
            return task, rows.items[is_test], rows.labels[is_test], 1.0
        tested = rows.items[_tested_rows(rows, self.timed)]
        if not len(tested):
            tested = ranking.held_out(positives)
        if self.timed and len(tested):
            sample, population = self.population.sample(tested)
        items = np.concatenate([tested, sample[~is_among(sample, rows.items)]])
        return task, items, (np.arange(len(items)) < len(tested)).astype(np.int64), population / len(sample)


def _class_of(ranked: TaskRows) -> Label:
    assert ranked.classes
    return ranked.classes[0]


def _ranking_note(rankings: list[TaskRows]) -> str:
    first = rankings[0]
    others = f" and {counted(len(rankings) - 1, 'other')}" if len(rankings) > 1 else ""
    note = f'Positives alone: task "{first.name}" (class "{_class_of(first)}"){others} will rank all other items.'
    if not all((task.split == TEST).any() for task in rankings):
        note += f" Scores come from a trial without one in {ranking.HELD_OUT_ONE_IN} positives; the prompts use all."
    return note


def _positives(task: TaskRows) -> np.ndarray:
    return task.items[task.split != TEST]


def _size(task: TaskRows) -> int:
    labelled = int((task.split != TEST).sum())
    return labelled + ranking.stand_ins(labelled) if task.is_ranking else labelled


def _tested_rows(task: TaskRows, timed: bool) -> np.ndarray:
    """Those that the user has marked; or else, of a timed task, the latest."""
    is_test = task.split == TEST
    if is_test.any() or not timed:
        return is_test
    return later_rows(task.items[:, -1], None if task.classes is None else task.labels)


def _side_by_side(items: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """`TestSet.items` and `TestSet.truth`, from each task's test items and labels."""
    shared, positions = distinct(torch.from_numpy(np.concatenate(items)))
    values = torch.from_numpy(np.concatenate(labels))
    truth = torch.full((len(items), len(shared)), torch.nan if values.is_floating_point() else -1)
    truth[torch.repeat_interleave(torch.tensor(list(map(len, labels)))), positions] = values
    return shared, truth
