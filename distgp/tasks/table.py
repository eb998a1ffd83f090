"""Tasks from a user's labels table: one row per task and item, or one column per task."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
from distgp.tasks.task import Examples, Task, distinct

TRAIN, VALIDATION, TEST = range(3)
SPLITS = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VALIDATION,
    "valid": VALIDATION,
    "validation": VALIDATION,
    "test": TEST,
}
_DECIMAL = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
MAX_CLASSES = 10_000


@dataclass(frozen=True)
class _Labelled:
    classes: list[Label] | None
    items: np.ndarray
    labels: np.ndarray
    split: np.ndarray

    def examples(self, split: int) -> Examples:
        chosen = self.split == split
        return Examples(torch.from_numpy(self.items[chosen]), torch.from_numpy(self.labels[chosen]))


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
        self.names, self._tasks = [], []
        for name, rows, values, classes in _tasks(table, columns, known, regression):
            self.names.append(name)
            self._tasks.append(_checked(table, name, rows, items[rows], values, classes, split[rows]))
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

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        tasks, tests = [], [self._tasks[index].examples(TEST) for index in indices]
        for index in indices:
            task = self._tasks[index]
            validation = task.examples(VALIDATION) if (task.split == VALIDATION).any() else None
            tasks.append(Task(self.names[index], task.classes, task.examples(TRAIN), validation))
        counts = [len(test.labels) for test in tests]
        if not any(counts):
            return tasks, None
        items, places = distinct(torch.cat([test.items for test in tests]))
        truth = torch.full((len(tasks), len(items)), torch.nan if tasks[0].classes is None else -1)
        for row, test, place in zip(truth, tests, places.split(counts), strict=True):
            row[place] = test.labels
        return tasks, TestSet(items, truth)


def _splits(table: Table) -> np.ndarray:
    if (column := table.find("split")) is None:
        return np.full(len(table.data), TRAIN, np.int8)
    words = pc.utf8_lower(pc.utf8_trim_whitespace(table.written(column).cast(pa.string()).fill_null("train")))
    found = pc.index_in(words, value_set=pa.array(list(SPLITS))).fill_null(-1).to_numpy()
    table.refuse(found < 0, column, "{} is not a split. Write train, validation or test.")
    return np.array(list(SPLITS.values()), np.int8)[found]


def _tasks(
    table: Table, item: list[str], known: np.ndarray, regression: bool | None
) -> Iterator[tuple[Label, np.ndarray, np.ndarray, list[Label] | None]]:
    """Each task's name, its labelled rows, and their values, or their indices into its labels as written."""
    task, label = table.find("task"), table.find("label")
    others = [c for c in table.data.column_names if c not in (*item, task, table.find("split"), table.find("kind"))]
    if label is None and (not others or (task and len(others) > 1)):
        raise InputError(
            f'{table.name}: has the columns {", ".join(table.data.column_names)[:200]}, but none is "label".'
        )
    for column in [label] if label else others:
        cells = _Cells(table, column)
        groups: list[tuple[Label, np.ndarray]] = [(column, np.arange(len(table.data)))]
        if task:
            names = table.written(task)
            table.refuse(names.is_null().to_numpy(False), task, "{} names no task. Fill it in.")
            encoded = names.dictionary_encode()
            codes = encoded.indices.to_numpy()
            runs = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
            groups = list(zip(encoded.dictionary.to_pylist(), runs, strict=True))
        for name, rows in groups:
            labelled = rows[known[rows] & (cells.codes[rows] >= 0)]
            if not len(labelled):
                raise InputError(
                    f'{table.place(int(rows[0]))}: task "{name}" has no label. Label its items, or remove it.'
                )
            yield name, labelled, *cells.of(labelled, regression)


class _Cells:
    """A column of labels. A task is a regression if all its labels are numbers and some have a fraction."""

    def __init__(self, table: Table, column: str) -> None:
        self.table, self.column = table, column
        cells = table.data[column].combine_chunks()
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
            numeric = True
        else:
            cells = table.written(column)
            numeric = not (table.typed and pa.types.is_string(cells.type))
        encoded = cells.dictionary_encode()
        self.codes = encoded.indices.fill_null(-1).to_numpy()
        text = encoded.dictionary.cast(pa.string())
        self.is_number = pc.match_substring_regex(text, _DECIMAL).to_numpy(False) & numeric
        self.is_fraction = self.is_number & pc.match_substring_regex(text, r"[.,]\d*[1-9]|[eE]-").to_numpy(False)
        self.written = [
            int(v) if isinstance(v, float) and v.is_integer() else v for v in encoded.dictionary.to_pylist()
        ]

    def of(self, rows: np.ndarray, regression: bool | None) -> tuple[np.ndarray, list[Label] | None]:
        codes = self.codes[rows]
        if regression is None:
            regression = bool(self.is_number[codes].all() and self.is_fraction[codes].any())
        if not regression:
            return codes, self.written
        part = Table(
            self.table.name,
            self.table.data.select([self.column]).take(rows),
            self.table.lines[rows],
            self.table.origins[:1],
            decimal=self.table.decimal,
        )
        values = part.numbers(self.column)
        part.refuse(~(np.abs(values) < 1e30), self.column, "{} is not a finite number. Correct it.")
        return values.astype(np.float32), None


def _checked(
    table: Table,
    name: Label,
    rows: np.ndarray,
    items: np.ndarray,
    labels: np.ndarray,
    written: list[Label] | None,
    split: np.ndarray,
) -> _Labelled:
    """One task, with repeated rows merged and its classes numbered."""
    keys = items if items.ndim == 1 else items[:, 0] * (int(items.max()) + 1) + items[:, 1]
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    if (clash := (labels != labels[first][group]) | (split != split[first][group])).any():
        row = int(clash.argmax())
        earlier = table.place(int(rows[first[group[row]]]))
        raise InputError(
            f'{table.place(int(rows[row]))}: task "{name}" has this item at {earlier} '
            "too, with another label or split. Keep one of them."
        )
    rows, items, labels, split = rows[first], items[first], labels[first], split[first]
    place, trains = table.place(int(rows.min())), split == TRAIN
    if written is None:
        if trains.sum() < 2:
            raise InputError(f'{place}: task "{name}" has fewer than two training items. Label more.')
        return _Labelled(None, items, labels, split)
    codes = np.unique(labels[trains]).tolist()
    mixed = len({type(written[code]) for code in codes}) > 1 or any(isinstance(written[code], float) for code in codes)
    classes: dict[int, Any] = {code: str(written[code]) if mixed else written[code] for code in codes}
    codes.sort(key=classes.__getitem__)
    if not 2 <= len(codes) <= MAX_CLASSES:
        found = f'only the class "{classes[codes[0]]}"' if len(codes) == 1 else f"{len(codes):,} classes"
        raise InputError(f'{place}: task "{name}" trains on {found}. Label items of 2 to {MAX_CLASSES:,} classes.')
    number = {code: index for index, code in enumerate(codes)}
    numbered = np.array([number.get(code, -1) for code in labels.tolist()], np.int64)
    if (numbered < 0).any():
        row = int(numbered.argmin())
        raise InputError(
            f'{table.place(int(rows[row]))}: class "{written[labels[row]]}" of task "{name}" has no training item. '
            "Label one, or remove the class."
        )
    return _Labelled([classes[code] for code in codes], items, numbered, split)
