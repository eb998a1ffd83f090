"""Tasks from a user's labels table."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distgp.errors import InputError
from distgp.log import counted, log_notes
from distgp.store.manifest import Label, Level
from distgp.store.reader import Store
from distgp.tables.dialect import Hints
from distgp.tasks import ranking
from distgp.tasks.labels.roles import TEST, TRAIN
from distgp.tasks.labels.table import LabelTable, TaskRows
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
    ) -> None:
        table = LabelTable(source, store, level, skip_unknown, regression, multi_label, hints)
        log_notes(table.summary)
        self.level = table.level
        self.notes = table.notes
        self._tasks = table.tasks
        self.population = Population(store, self.level)
        self.names = [task.name for task in self._tasks]
        self.sizes = [_size(task) for task in self._tasks]
        self.class_counts = [len(task.classes or ()) for task in self._tasks]
        self.scored = any(task.is_ranking or (task.split == TEST).any() for task in self._tasks)
        checksum = hashlib.sha256(repr([self.level, self.names, [task.classes for task in self._tasks]]).encode())
        for task in self._tasks:
            checksum.update(task.items.tobytes() + task.labels.tobytes() + task.split.tobytes() + b";")
        self.fingerprint = checksum.hexdigest()[:32]
        self._table_name = table.name

    def check_rankings(self, store: Store) -> None:
        """Refuse those that have nothing to rank, and tell the user of the others."""
        table = self._table_name
        rankings = [task for task in self._tasks if task.is_ranking]
        pairs = [task.items for task in rankings if self.level == "edge"]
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
        tasks, items, labels = zip(*map(_divided, chosen), strict=True)
        return list(tasks), TestSet(*_side_by_side(items, labels)) if any(map(len, labels)) else None

    def _ranking(self, rows: TaskRows) -> tuple[Task, np.ndarray, np.ndarray, float]:
        """The task, its test items and their labels, and `PositivesTestSet.scale`."""
        positives = _positives(rows)
        sample, population = self.population.sample(positives)
        task = ranking.ranking_task(rows.name, _class_of(rows), positives, sample)
        is_test = rows.split == TEST
        if not rows.labels.all():  # the user has named the negatives to rank against
            return task, rows.items[is_test], rows.labels[is_test], 1.0
        tested = rows.items[is_test] if is_test.any() else ranking.held_out(positives)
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


def _divided(rows: TaskRows) -> tuple[Task, np.ndarray, np.ndarray]:
    """The task, and its test items and their labels."""
    test = rows.split == TEST
    task = make_task(rows.name, rows.classes, rows.items[~test], rows.labels[~test], rows.split[~test] == TRAIN)
    return task, rows.items[test], rows.labels[test]


def _side_by_side(items: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """`TestSet.items` and `TestSet.truth`, from each task's test items and labels."""
    shared, positions = distinct(torch.from_numpy(np.concatenate(items)))
    values = torch.from_numpy(np.concatenate(labels))
    truth = torch.full((len(items), len(shared)), torch.nan if values.is_floating_point() else -1)
    truth[torch.repeat_interleave(torch.tensor(list(map(len, labels)))), positions] = values
    return shared, truth
