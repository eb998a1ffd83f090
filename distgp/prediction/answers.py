"""Compute and explain the answers for given items, and turn answers into tables under the user's own ids."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.executor import Executor, pause
from distgp.formats.prompts import LINKS
from distgp.ops.grouping import slices_of
from distgp.prediction.selection import GROUP_VALUES, ActiveItems, AnswerLabels, PromptReader, SavedTask
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.tasks.metrics import most_likely
from distgp.tasks.task import Examples
from distgp.tuning.auto.tuner import Auto
from distgp.tuning.base import BLOCK, TunerSpec
from distgp.tuning.calibration import corrected
from distgp.tuning.prompt_set import PromptSet
from distgp.tuning.scores import label_array

VIEWS = pa.list_(pa.struct([("view", pa.string()), ("weight", pa.float32())]))
COLUMNS = pa.list_(pa.struct([("table", pa.string()), ("column", pa.string()), ("weight", pa.float32())]))
#: The most probabilities in one request, which bounds a worker's memory.
REQUEST_VALUES = 1 << 22
#: The most entries that `ItemAnswerer.bound` keeps for later questions. Their tasks vary with the number of items.
KEPT_GROUPS = 64
#: The most labelled examples that an explanation names, and the most columns.
EXAMPLES = 5
#: The most labels of one task that are weighed for an explanation. They are evenly spaced among all its labels.
MAX_LABELS = 8192
#: The most answers × labels that are weighed at once.
VALUES_AT_ONCE = 1 << 22


class Reasons(NamedTuple):
    """The explanations of some consecutive answers."""

    views: pa.Array
    columns: pa.Array
    #: The number of labelled examples that each answer names. The next three fields list all those examples in order.
    counts: np.ndarray
    items: Items | None
    labels: list
    weights: np.ndarray


class Answers(NamedTuple):
    """Some rows of a result, with one entry per row in each array. Either all their tasks are regressions, or none."""

    #: The indices into the tasks that were asked about, and into each task's classes.
    tasks: np.ndarray
    classes: np.ndarray
    items: Items
    #: The class's probability, or a regression's value.
    values: np.ndarray
    rank: np.ndarray | None = None
    reasons: Sequence[Reasons] = ()


class AnswerTable:
    """The schema of a question's result, and the conversion of `Answers` into Arrow tables of that schema."""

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
            fields += [("columns", COLUMNS)] if ids.store.manifest.is_relational else []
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
        if "columns" in self.schema.names:
            columns.append(pa.chunked_array([one.columns for one in answers.reasons], COLUMNS))
        return pa.table(columns, schema=self.schema)

    def _examples(self, reasons: Reasons) -> pa.Array:
        fields = self.schema.field("examples").type.value_type
        columns = {} if reasons.items is None else self.ids.with_written_times(reasons.items)
        columns |= {"label": label_array(reasons.labels, fields["label"].type), "weight": pa.array(reasons.weights)}
        arrays = [columns.get(field.name, pa.nulls(len(reasons.weights), field.type)) for field in fields]
        offsets = np.r_[0, reasons.counts.cumsum()].astype(np.int32)
        return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(arrays, fields=list(fields)))


def ranks(groups: np.ndarray) -> np.ndarray:
    """Return each entry's rank, from 1, within its group. The [n] group numbers must be sorted."""
    return np.arange(len(groups)) - groups.searchsorted(groups) + 1


class PredictRequest(NamedTuple):
    """One Ray task's work: some tasks, by their indices, on one block of items."""

    tasks: list[int]
    items: Items
    #: The first task of those that are held in memory together with these.
    group: int


@dataclass
class ItemAnswerer:
    """Computes an answer for every item: its most likely class, or the probabilities of chosen classes."""

    spec: TunerSpec
    reader: PromptReader
    tasks: Sequence[SavedTask]
    #: The tuner's bound function for the tasks of each request. It is kept for later blocks, and if the reader keeps
    #: all prompts then for later questions too.
    bound: dict[tuple[int, ...], Callable[[Items], Tensor]] = field(default_factory=dict)
    #: Which items each task is about, for timed tasks whose items the user has not named.
    active: ActiveItems | None = None
    _group: int = -1

    def answers(self, blocks: Callable[[], Iterator[Items]], executor: Executor) -> Iterator[Answers]:
        for items, tasks, classes, values in executor.map(ItemAnswerer._answer, self, self._requests(blocks)):
            classes = np.broadcast_to(classes, values.shape).ravel()
            every_item = Items.concat([items] * len(tasks))
            rows = self.active.mask(tasks[:, None], items).ravel() if self.active else slice(None)
            yield Answers(tasks.repeat(len(items))[rows], classes[rows], every_item[rows], values.ravel()[rows])

    def _requests(self, blocks: Callable[[], Iterator[Items]]) -> Iterator[PredictRequest]:
        for group in self._groups():
            outputs = max(self.tasks[index].outputs for index in group)
            size = 0
            for block in blocks():
                size = size or max(1, REQUEST_VALUES // (len(block) * outputs))
                for tasks in slices_of(group, size):
                    yield PredictRequest(tasks, block, group[0])

    def _groups(self) -> Iterator[list[int]]:
        """Yield runs of tasks of one type that fit in memory together. Each run reads the items' rows once."""
        for _, alike in groupby(range(len(self.tasks)), lambda index: self.tasks[index].record.type):
            group: list[int] = []
            held = 0
            for index in alike:
                values = 0 if self.reader.keeps_all else self._values_held(self.tasks[index])
                if group and held + values > GROUP_VALUES:
                    yield group
                    group, held = [], 0
                group.append(index)
                held += values
            yield group

    def _values_held(self, task: SavedTask) -> int:
        prompt = self.reader.prompt(task)
        return sum(map(torch.numel, prompt.values())) + self.spec.tuner.values_kept(prompt)

    def _outputs(self, request: PredictRequest) -> Tensor:
        if request.group != self._group and not self.reader.keeps_all:
            self.bound.clear()
        self._group = request.group
        key = tuple(request.tasks)
        if (predict := self.bound.get(key)) is None:
            predict = self.spec.bind_prompts([self.reader.prompt(self.tasks[index]) for index in request.tasks])
            if not self.reader.keeps_all or len(self.bound) < KEPT_GROUPS:
                self.bound[key] = predict
        return predict(request.items).float()

    def _answer(self, request: PredictRequest) -> tuple[Items, np.ndarray, np.ndarray, np.ndarray]:
        """Answer one request, with r rows for each item.

        Returns:
            The items, the rows' [r] tasks, their [r, 1] or [r, items] classes, and their [r, items] values.
        """
        tasks = [self.tasks[index] for index in request.tasks]
        outputs = corrected(self._outputs(request), [task.record.correction for task in tasks])
        indices = np.array(request.tasks)
        if tasks[0].classes is None:
            scores, classes = most_likely(outputs.mT)
            return request.items, indices, classes.int().numpy(), scores.numpy()
        rows = np.arange(len(tasks)).repeat([len(task.columns) for task in tasks])
        columns = np.concatenate([task.columns for task in tasks])
        chosen = np.concatenate([task.classes or () for task in tasks])
        return request.items, indices[rows], chosen[:, None], outputs.mT[rows, columns].numpy()


def check_explainable(saved: PromptSet) -> None:
    """Refuse `--explain` for prompts that have no views, or that have not saved their labels."""
    record = saved.record
    if record.method != "auto":
        method = "--links" if record.method == LINKS else record.method
        raise InputError(f"--explain needs the views of the default method, and {saved.name} were tuned by {method}.")
    if not record.keeps_labels:
        raise InputError(f"--explain needs the labels, which {saved.name} of format version 1 lack. Tune again.")


@dataclass
class Explainer:
    """Computes the columns of `--explain`: each answer's views, and the labelled examples that weighed most."""

    spec: TunerSpec
    reader: PromptReader
    tasks: Sequence[SavedTask]
    #: Whether examples can be named. They cannot on a store of other data, which lacks the labelled items.
    names_examples: bool

    @torch.no_grad()
    def explained(self, answers: Answers) -> Answers:
        """Return the answers with their `reasons`. The answers of each task must be consecutive."""
        reasons = []
        starts = np.flatnonzero(np.diff(answers.tasks, prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(answers.tasks)], strict=False):
            task = self.tasks[answers.tasks[start]]
            examples = self._examples(task)
            size = min(BLOCK, VALUES_AT_ONCE // (len(examples.labels) if examples else 1))
            for rows in (slice(first, min(first + size, stop)) for first in range(start, stop, size)):
                pause()
                reasons.append(self._reasons(task, examples, answers.items[rows], answers.classes[rows]))
        return answers._replace(reasons=reasons)

    def _examples(self, task: SavedTask) -> Examples | None:
        if not self.names_examples:
            return None
        examples = self.reader.examples(task)
        if not len(examples.labels):  # A new export may have none of the labelled items.
            return None
        return examples.evenly_spaced(MAX_LABELS)

    def _reasons(self, task: SavedTask, examples: Examples | None, items: Items, classes: np.ndarray) -> Reasons:
        tuner = self.spec.tuner
        assert isinstance(tuner, Auto)
        prompt = {name: tensor.to(self.spec.device) for name, tensor in self.reader.prompt(task).items()}
        found = tuner.explain(prompt, examples, items, torch.tensor(classes))
        slope = task.record.correction[0] if task.record.correction else 1.0
        views, columns = (
            slope * torch.stack([torch.zeros(len(items)), *parts.values()], 1)[:, 1:]
            for parts in (found.views, found.columns)
        )
        weights = slope * found.examples
        leaning = torch.where(views.sum(1, keepdim=True) < 0, -1, 1)
        strengths, chosen = (weights * leaning).topk(min(EXAMPLES, weights.shape[1]))
        is_named = strengths > 0
        named = examples.subset(chosen[is_named]) if examples else None
        return Reasons(
            views=_largest(views, [(name,) for name in found.views], VIEWS),
            columns=_largest(columns, list(found.columns), COLUMNS, EXAMPLES),
            counts=is_named.sum(1).numpy(),
            items=named.about if named else None,
            labels=_labels(task, named.labels) if named else [],
            weights=(strengths * leaning)[is_named].numpy(),
        )


def _largest(
    weights: Tensor, names: Sequence[tuple[str, ...]], lists: pa.DataType, count: int | None = None
) -> pa.Array:
    """Return for each row of [answers, names] weights a list of its `count` largest ones, each after its names."""
    order = weights.abs().argsort(dim=1, descending=True, stable=True)[:, :count]
    chosen = np.array(names, str).reshape(len(names), lists.value_type.num_fields - 1)[order.numpy().ravel()]
    fields = [*(pa.array(words, pa.string()) for words in chosen.T), pa.array(weights.gather(1, order).ravel().numpy())]
    entries = pa.StructArray.from_arrays(fields, fields=list(lists.value_type))
    return pa.ListArray.from_arrays(np.arange(len(order) + 1, dtype=np.int32) * order.shape[1], entries)


def _labels(task: SavedTask, labels: Tensor) -> list:
    classes = task.record.classes
    return labels.tolist() if classes is None else [classes[index] for index in labels.tolist()]
