"""Tasks from a user's labels table: one row per task and item, or one column per task."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from distgp.errors import InputError
from distgp.store.manifest import Label, Level
from distgp.store.reader import Store
from distgp.tables.table import Table, read_table
from distgp.tasks.items import Ids, item_columns
from distgp.tasks.metrics import TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task, distinct, make_task

TRAIN, VALIDATION, TEST = range(3)
SPLITS = {TRAIN: ["train", "training"], VALIDATION: ["val", "valid", "validation"], TEST: ["test"]}
_DECIMAL = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
MAX_CLASSES = 10_000
#: A value to regress counts as finite below this.
MAX_VALUE = 1e30


class _TaskRows(NamedTuple):
    classes: list[Label] | None
    items: np.ndarray
    labels: np.ndarray
    split: np.ndarray


class TableTasks(TaskSource):
    """A `split` column may mark rows as validation or test; without one, every row trains."""

    def __init__(
        self,
        source: Any,
        store: Store,
        level: Level | None = None,
        skip_unknown: bool = False,
        regression: bool | None = None,
    ) -> None:
        table = read_table(source, "labels")
        self.level, columns = item_columns(table, level)
        items, known = Ids(store, self.level).resolve(table, columns, skip_unknown)
        self.notes = [] if known.all() else [f"Skipped {(~known).sum():,} rows of {table.name} with unknown ids."]
        split = _splits(table)
        self.names = []
        self._tasks = []
        for name, rows, column in _find_tasks(table, columns, known, regression):
            self.names.append(name)
            self._tasks.append(_read_task(name, column, rows, items[rows], split[rows]))
        self.sizes = [int((task.split != TEST).sum()) for task in self._tasks]
        self.class_counts = [len(task.classes or ()) for task in self._tasks]
        self.scored = bool((split == TEST).any())
        checksum = hashlib.sha256(repr([self.level, self.names, [task.classes for task in self._tasks]]).encode())
        for task in self._tasks:
            checksum.update(task.items.tobytes() + task.labels.tobytes() + task.split.tobytes() + b";")
        self.fingerprint = checksum.hexdigest()[:32]

    def withhold(self, seen: np.ndarray) -> None:
        """The user chose these test rows, and the start may have read other labels of them. So they stay."""
        if any(np.isin(task.items[task.split == TEST], seen).any() for task in self._tasks):
            self.notes.append("Warning: --start has read labels of some test items, so the scores may be too high.")

    def without_test_rows(self) -> list[Task]:
        """Every task, with its validation rows as further training rows."""
        tasks = []
        for name, rows in zip(self.names, self._tasks, strict=True):
            kept = rows.split != TEST
            tasks.append(make_task(name, rows.classes, rows.items[kept], rows.labels[kept], np.ones(kept.sum(), bool)))
        return tasks

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        tasks = []
        test_items = []
        test_labels = []
        for index in indices:
            rows = self._tasks[index]
            test = rows.split == TEST
            is_train = rows.split[~test] == TRAIN
            tasks.append(make_task(self.names[index], rows.classes, rows.items[~test], rows.labels[~test], is_train))
            test_items.append(torch.from_numpy(rows.items[test]))
            test_labels.append(torch.from_numpy(rows.labels[test]))
        counts = list(map(len, test_labels))
        if not any(counts):
            return tasks, None
        items, positions = distinct(torch.cat(test_items))
        truth = torch.full((len(tasks), len(items)), torch.nan if tasks[0].classes is None else -1)
        truth[torch.repeat_interleave(torch.tensor(counts)), positions] = torch.cat(test_labels)
        return tasks, TestSet(items, truth)


def _splits(table: Table) -> np.ndarray:
    if (column := table.find("split")) is None:
        return np.full(len(table.data), TRAIN, np.int8)
    words = pc.utf8_lower(pc.utf8_trim_whitespace(table.written(column).cast(pa.string()).fill_null("train")))
    matches = [pc.is_in(words, pa.array(names)).to_numpy(False) for names in SPLITS.values()]
    split = np.select(matches, list(SPLITS), -1).astype(np.int8)
    table.refuse(split < 0, column, "{} is not a split. Write train, validation or test.")
    return split


class _LabelColumn:
    """By default, a task is a regression if all its labels are numbers and some have a fraction."""

    def __init__(self, table: Table, name: str, regression: bool | None) -> None:
        self.table = table
        self.name = name
        self.regression = regression
        cells = table.data[name].combine_chunks()
        is_float = pa.types.is_floating(cells.type)
        cells = pc.if_else(pc.is_nan(cells), None, cells) if is_float else table.written(name)
        declared_text = table.typed and pa.types.is_string(cells.type)
        encoded = cells.dictionary_encode()
        #: Each row's index into the distinct `labels`, or -1 for a blank.
        self.codes = encoded.indices.fill_null(-1).to_numpy()
        self.labels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in encoded.dictionary.to_pylist()]
        text = encoded.dictionary.cast(pa.string())
        self.is_number = pc.match_substring_regex(text, _DECIMAL).to_numpy(False) & (not declared_text)
        self.is_fraction = pc.match_substring_regex(text, r"[.,]\d*[1-9]|[eE]-").to_numpy(False)

    def is_regression(self, rows: np.ndarray) -> bool:
        if self.regression is not None:
            return self.regression
        return bool(self.is_number[self.codes[rows]].all() and self.is_fraction[self.codes[rows]].any())

    def values(self, rows: np.ndarray) -> np.ndarray:
        part = replace(self.table, data=self.table.data.select([self.name])).take(rows)
        values = part.numbers(self.name)
        part.refuse(~(np.abs(values) < MAX_VALUE), self.name, "{} is not a finite number. Correct it.")
        return values.astype(np.float32)


def _find_tasks(
    table: Table, id_columns: list[str], known: np.ndarray, regression: bool | None
) -> Iterator[tuple[Label, np.ndarray, _LabelColumn]]:
    """Each task's name, its labelled rows among the `known` ones, and the column that holds its labels."""
    task = table.find("task")
    label = table.find("label")
    headers = table.data.column_names
    reserved = {*id_columns, task, table.find("split"), table.find("kind")}
    others = [name for name in headers if name not in reserved]
    if label is None and (not others or (task and len(others) > 1)):
        raise InputError(f'{table.name}: has the columns {", ".join(headers)[:200]}, but none is "label".')
    for header in [label] if label else others:
        column = _LabelColumn(table, header, regression)
        groups: list[tuple[Label, np.ndarray]] = [(header, np.arange(len(table.data)))]
        if task:
            names = table.written(task)
            table.refuse(names.is_null().to_numpy(False), task, "{} names no task. Fill it in.")
            encoded = names.dictionary_encode()
            codes = encoded.indices.to_numpy()
            rows_by_task = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
            groups = list(zip(encoded.dictionary.to_pylist(), rows_by_task, strict=True))
        for name, rows in groups:
            labelled = rows[known[rows] & (column.codes[rows] >= 0)]
            if not len(labelled):
                raise InputError(f'{table.place(rows[0])}: task "{name}" has no label. Label its items, or remove it.')
            yield name, labelled, column


def _read_task(name: Label, column: _LabelColumn, rows: np.ndarray, items: np.ndarray, split: np.ndarray) -> _TaskRows:
    """One task, checked, with repeated rows merged and its classes numbered."""
    table = column.table
    regression = column.is_regression(rows)
    labels = column.values(rows) if regression else column.codes[rows]
    item_codes = items if items.ndim == 1 else items[:, 0] * (int(items.max()) + 1) + items[:, 1]
    _, first, group = np.unique(item_codes, return_index=True, return_inverse=True)
    conflicts = (labels != labels[first][group]) | (split != split[first][group])
    if conflicts.any():
        row = conflicts.argmax()
        raise InputError(
            f'{table.place(rows[row])}: task "{name}" has this item at {table.place(rows[first[group[row]]])} '
            "too, with another label or split. Keep one of them."
        )
    rows, items, labels, split = rows[first], items[first], labels[first], split[first]
    place = table.place(rows.min())
    if regression:
        if (split == TRAIN).sum() < 2:
            raise InputError(f'{place}: task "{name}" has fewer than two training items. Label more.')
        return _TaskRows(None, items, labels, split)
    classes = {code: column.labels[code] for code in np.unique(labels[split == TRAIN]).tolist()}
    types = set(map(type, classes.values()))
    if len(types) > 1 or float in types:
        classes = {code: str(label) for code, label in classes.items()}
    codes = sorted(classes, key=classes.__getitem__)
    if not 2 <= len(codes) <= MAX_CLASSES:
        found = f'only the class "{classes[codes[0]]}"' if len(codes) == 1 else f"{len(codes):,} classes"
        raise InputError(f'{place}: task "{name}" trains on {found}. Label items of 2 to {MAX_CLASSES:,} classes.')
    index_of = {code: index for index, code in enumerate(codes)}
    numbered = np.array([index_of.get(code, -1) for code in labels.tolist()], np.int64)
    if (numbered < 0).any():
        row = numbered.argmin()
        raise InputError(
            f'{table.place(rows[row])}: class "{column.labels[labels[row]]}" of task "{name}" has no training item. '
            "Label one, or remove the class."
        )
    return _TaskRows([classes[code] for code in codes], items, numbered, split)
