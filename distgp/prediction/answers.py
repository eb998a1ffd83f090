"""Answers in internal ids, and the table under the user's own that they become."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distgp.prediction.selection import SavedTask
from distgp.store.records import TaskRecord
from distgp.tasks.items import Ids
from distgp.tuning.scores import label_array, label_type


class Answers(NamedTuple):
    """One entry for each row. Its tasks are all regressions, or none is."""

    #: Indices into the tasks that were asked about, and into each one's classes.
    tasks: np.ndarray
    classes: np.ndarray
    items: np.ndarray
    #: The class's probability, or a regression's value.
    values: np.ndarray
    rank: np.ndarray | None = None


class AnswerTable:
    def __init__(self, ids: Ids, tasks: Sequence[SavedTask], saved: Sequence[TaskRecord], ranked: bool) -> None:
        """`label` is an integer, a float or a string, whichever holds the answers of all `saved` tasks."""
        self.ids = ids
        self.tasks = tasks
        label = label_type([label for task in saved for label in task.classes or ()])
        if label == pa.int64() and any(task.classes is None for task in saved):
            label = pa.float64()
        name = label_type([task.name for task in saved])
        no_items = ids.columns(ids.none)
        fields = [("task", name), *pa.table(no_items).schema, ("label", label), ("score", pa.float32())]
        self.schema = pa.schema([*fields, ("rank", pa.int64())] if ranked else fields)
        self._names = label_array([task.record.name for task in tasks], name)
        self._classes = label_array([label for task in tasks for label in task.record.classes or ()], label)
        self._first_class = np.cumsum([0, *(len(task.record.classes or ()) for task in tasks)])

    def of(self, answers: Answers) -> pa.Table:
        if len(answers.tasks) and self.tasks[answers.tasks[0]].record.classes is None:
            label = pa.array(answers.values).cast(self._classes.type)
            score = pa.nulls(len(label), pa.float32())
        else:
            label = self._classes.take(self._first_class[answers.tasks] + answers.classes)
            score = pa.array(answers.values)
        columns = [self._names.take(answers.tasks), *self.ids.columns(answers.items).values(), label, score]
        return pa.table(columns if answers.rank is None else [*columns, answers.rank], schema=self.schema)


def ranks(groups: np.ndarray) -> np.ndarray:
    """From 1 within each run of equal numbers, which ascend."""
    return np.arange(len(groups)) - groups.searchsorted(groups) + 1
