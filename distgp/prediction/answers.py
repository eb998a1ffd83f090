"""Answers in internal ids, and the table under the user's own that they become."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distgp.formats.prompts import TaskRecord
from distgp.prediction.selection import SavedTask
from distgp.tasks.items import Ids
from distgp.tuning.scores import label_array, label_type

VIEWS = pa.list_(pa.struct([("view", pa.string()), ("weight", pa.float32())]))


class Reasons(NamedTuple):
    """For a run of answers."""

    views: pa.Array
    #: How many labelled examples each answer names; and all of those, in order.
    counts: np.ndarray
    items: np.ndarray | None
    labels: list
    weights: np.ndarray


class Answers(NamedTuple):
    """One entry for each row. Its tasks are all regressions, or none is."""

    #: Indices into the tasks that were asked about, and into each one's classes.
    tasks: np.ndarray
    classes: np.ndarray
    items: np.ndarray
    #: The class's probability, or a regression's value.
    values: np.ndarray
    rank: np.ndarray | None = None
    reasons: Sequence[Reasons] = ()


class AnswerLabels:
    """The names and classes of the tasks that are asked about, as Arrow arrays.

    Labels take the one type that holds those of all `saved` tasks. If only regressions are asked about, it is float.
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


class AnswerTable:
    def __init__(self, ids: Ids, labels: AnswerLabels, ranked: bool, explained: bool = False) -> None:
        self.ids = ids
        self.labels = labels
        items = pa.table(ids.columns(ids.none)).schema
        label = pa.field("label", labels.classes.type)
        fields = [("task", labels.names.type), *items, label, ("score", pa.float32())]
        if labels.needs_value_column:
            fields.append(("value", pa.float64()))
        if ranked:
            fields.append(("rank", pa.int64()))
        if explained:
            own = [field for field in items if field.name != "time"]
            time = [("time", pa.string())] if ids.store.manifest.time else []
            fields += [
                ("views", VIEWS),
                ("examples", pa.list_(pa.struct([*own, *time, label, ("weight", pa.float32())]))),
            ]
        self.schema = pa.schema(fields)

    def of(self, answers: Answers) -> pa.Table:
        labels = self.labels
        score = value = pa.nulls(len(answers.values), pa.float32())
        if len(answers.tasks) and labels.tasks[answers.tasks[0]].record.classes is None:
            value = pa.array(answers.values)
            label = value.cast(labels.classes.type)
        else:
            score = pa.array(answers.values)
            label = labels.classes.take(labels.first_class[answers.tasks] + answers.classes)
        columns = [labels.names.take(answers.tasks), *self.ids.columns(answers.items).values(), label, score]
        if labels.needs_value_column:
            columns.append(value.cast(pa.float64()))
        if answers.rank is not None:
            columns.append(answers.rank)
        if "views" in self.schema.names:
            columns.append(pa.chunked_array([one.views for one in answers.reasons], VIEWS))
            columns.append(pa.chunked_array(map(self._examples, answers.reasons), self.schema.field("examples").type))
        return pa.table(columns, schema=self.schema)

    def _examples(self, reasons: Reasons) -> pa.Array:
        fields = self.schema.field("examples").type.value_type
        columns = {} if reasons.items is None else self.ids.with_written_times(reasons.items)
        columns |= {"label": label_array(reasons.labels, fields["label"].type), "weight": pa.array(reasons.weights)}
        arrays = [columns.get(field.name, pa.nulls(len(reasons.weights), field.type)) for field in fields]
        offsets = np.r_[0, reasons.counts.cumsum()].astype(np.int32)
        return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(arrays, fields=list(fields)))


def ranks(groups: np.ndarray) -> np.ndarray:
    """From 1 within each run of equal numbers, which ascend."""
    return np.arange(len(groups)) - groups.searchsorted(groups) + 1
