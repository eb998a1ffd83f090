"""Read and check a labels table: one row per task and item, one column per task, or positives alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.log import counted
from distgp.store.manifest import Label, Level
from distgp.store.reader import Store
from distgp.tables.cells import as_written
from distgp.tables.table import Table, read_table
from distgp.tasks.items import Ids, item_columns
from distgp.tasks.labels.column import LabelColumn, is_blank
from distgp.tasks.labels.multi_label import find_list
from distgp.tasks.task import NEGATIVE_WORDS, POSITIVE_WORDS

TRAIN, VALIDATION, TEST = range(3)
SPLITS = {TRAIN: ["train", "training"], VALIDATION: ["val", "valid", "validation"], TEST: ["test"]}
MAX_CLASSES = 10_000
#: Under `--multi-label` every task holds a label for every item, in 8 bytes.
MAX_MULTI_LABELS = 500_000_000
_SEVERAL = "If an item may have several labels, pass --multi-label"


class TaskRows(NamedTuple):
    name: Label
    #: None for regression. A ranking has one class, and its labels are 1 for that class and 0 for any other.
    classes: list[Label] | None
    items: np.ndarray
    labels: np.ndarray
    split: np.ndarray

    @property
    def is_ranking(self) -> bool:
        return self.classes is not None and len(self.classes) == 1


class LabelTable:
    """Rows without any label are left out, whatever else they hold."""

    def __init__(
        self,
        source: Any,
        store: Store,
        level: Level | None,
        skip_unknown: bool,
        regression: bool | None,
        multi_label: bool | None,
    ) -> None:
        table = read_table(source, "labels")
        self.level, id_columns = item_columns(table, level)
        table, headers = _with_label_columns(table, id_columns)
        self.name = table.name
        self.notes: list[str] = []
        self._multi_label = multi_label
        self._table = table = self._filled_rows(table, headers)
        self._items, known = Ids(store, self.level).resolve(table, id_columns, skip_unknown)
        if not known.all():
            self.notes.append(f"Skipped {(~known).sum():,} rows of {table.name} with unknown ids.")
        self._split = _splits(table)
        self.tasks: list[TaskRows] = []
        unlabelled = []
        is_only_group = len(headers) == 1 and table.find("task") is None
        for name, rows, column in _find_tasks(table, headers, regression):
            rows = rows[known[rows] & (column.codes[rows] >= 0)]
            if not len(rows):
                unlabelled.append(name)
            elif multi_label and not _is_one_question(column, rows):
                self.tasks += self._one_task_per_label("" if is_only_group else f"{name}/", column, rows)
            else:
                self.tasks.append(self._read_task(name, column, rows))
        if not self.tasks:
            raise InputError(f"{table.name}: has no label for any item of the store. Fill some in.")
        if unlabelled:
            self.notes.append(f'Left out {counted(len(unlabelled), "task")} without labels, such as "{unlabelled[0]}".')

    def _filled_rows(self, table: Table, headers: list[str]) -> Table:
        filled = np.zeros(len(table.data), bool)
        for header in headers:
            filled |= ~is_blank(table, header)
        if not filled.any():
            raise InputError(f'{table.name}: the column "{headers[0]}" has no label. Fill some in.')
        if filled.all():
            return table
        self.notes.append(f"Skipped {counted(int((~filled).sum()), 'row')} of {table.name} without a label.")
        return table.take(np.flatnonzero(filled))

    def _distinct(self, name: Label, rows: np.ndarray, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Among `rows`: the first of each item, and each row's position in that. An item's rows must agree."""
        items = self._items[rows]
        codes = items if items.ndim == 1 else items[:, 0] * (int(items.max()) + 1) + items[:, 1]
        _, first, group = np.unique(codes, return_index=True, return_inverse=True)
        split = self._split[rows]
        other_label = np.zeros(len(rows), bool) if labels is None else labels != labels[first][group]
        conflicts = other_label | (split != split[first][group])
        if conflicts.any():
            row = conflicts.argmax()
            raise InputError(
                f'{self._table.place(rows[row])}: task "{name}" has this item at '
                f"{self._table.place(rows[first[group[row]]])} too, with another label or split. Keep one of them."
                + f" {_SEVERAL}."
                * bool(other_label[row] and not self._multi_label)
            )
        return first, group

    def _read_task(self, name: Label, column: LabelColumn, rows: np.ndarray) -> TaskRows:
        """One task, checked, with repeated rows merged and its classes numbered."""
        regression = not column.holds_lists and column.is_regression(rows)
        if not regression:
            self._refuse_lists(column, rows)
        labels = column.values(rows) if regression else column.codes[rows]
        first, _ = self._distinct(name, rows, labels)
        rows = rows[first]
        labels = labels[first]
        items = self._items[rows]
        split = self._split[rows]
        place = self._table.place(rows.min())
        if regression:
            if (split == TRAIN).sum() < 2:
                raise InputError(f'{place}: task "{name}" has fewer than two training items. Label more.')
            return TaskRows(name, None, items, labels, split)
        classes = {code: column.labels[code] for code in np.unique(labels[split == TRAIN]).tolist()}
        types = set(map(type, classes.values()))
        if len(types) > 1 or float in types:
            classes = {code: str(label) for code, label in classes.items()}
        codes = sorted(classes, key=classes.__getitem__)
        if not 1 <= len(codes) <= MAX_CLASSES:
            raise InputError(
                f'{place}: task "{name}" trains on {len(codes):,} classes. Label items of 1 to {MAX_CLASSES:,} classes.'
            )
        index_of = {code: index for index, code in enumerate(codes)}
        numbered = np.array([index_of.get(code, -1) for code in labels.tolist()], np.int64)
        unseen = numbered < 0
        if len(codes) == 1:
            numbered += 1
            unseen &= split != TEST
        if unseen.any():
            row = unseen.argmax()
            raise InputError(
                f'{self._table.place(rows[row])}: class "{column.labels[labels[row]]}" of task "{name}" has no '
                "training item. Label one, or remove the class."
            )
        return TaskRows(name, [classes[code] for code in codes], items, numbered, split)

    def _refuse_lists(self, column: LabelColumn, rows: np.ndarray) -> None:
        """Lists would otherwise become classes of their own, one for each combination."""
        if column.holds_lists:
            raise InputError(f'{self.name}: column "{column.name}" holds lists. {_SEVERAL}.')
        if self._multi_label is not None:
            return
        codes, first = np.unique(column.codes[rows], return_index=True)
        position, is_plain = find_list([str(column.labels[code]) for code in codes])
        if position is None:
            return
        message = (
            f'{self._table.place(rows[first[position]])}: "{column.labels[codes[position]][:60]}" looks like a list of '
            f"labels. {_SEVERAL}; if it names one class, pass --no-multi-label."
        )
        if is_plain:
            raise InputError(message)
        if not any("--multi-label" in note for note in self.notes):
            self.notes.append(f"Warning: {message}")

    def _one_task_per_label(self, prefix: str, column: LabelColumn, rows: np.ndarray) -> Iterator[TaskRows]:
        """A label's class is 1 on the items that have it, and 0 on the other items of these rows."""
        first, item_of_row = self._distinct(prefix.removesuffix("/") or column.name, rows, None)
        codes, cell_of_row = np.unique(column.codes[rows], return_inverse=True)
        items_of_cell = [item_of_row[found] for found in _positions_by_code(cell_of_row)]
        members: dict[str, list[np.ndarray]] = {}
        for labels, found in zip(column.lists(codes), items_of_cell, strict=True):
            for label in labels:
                members.setdefault(label, []).append(found)
        if len(members) * len(first) > MAX_MULTI_LABELS:
            raise InputError(
                f"{self.name}: {len(members):,} labels on {len(first):,} items are more than the "
                f"{MAX_MULTI_LABELS:,} pairs that --multi-label takes. Give positives alone, as task and id."
            )
        items = self._items[rows[first]]
        split = self._split[rows[first]]
        untrained = []
        for name, label in sorted(zip(_task_names(prefix, list(members)), members, strict=True)):
            has_it = np.zeros(len(first), np.int64)
            has_it[np.concatenate(members[label])] = 1
            classes = np.unique(has_it[split == TRAIN]).tolist()
            if 1 not in classes:
                untrained.append(name)
            elif len(classes) == 1:
                kept = (has_it == 1) | (split == TEST)
                yield TaskRows(name, classes, items[kept], has_it[kept], split[kept])
            else:
                yield TaskRows(name, classes, items, has_it, split)
        if untrained:
            self.notes.append(
                f'Left out {counted(len(untrained), "label")} that no training item has, such as "{untrained[0]}".'
            )


def _positions_by_code(codes: np.ndarray) -> list[np.ndarray]:
    return np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])


def _task_names(prefix: str, labels: list[str]) -> list[Any]:
    """Integers stay integers."""
    if prefix:
        return [prefix + label for label in labels]
    return as_written(pa.array(labels, pa.string())).to_pylist()


def _is_one_question(column: LabelColumn, rows: np.ndarray) -> bool:
    """Whether the rows say yes or no, under a name of their own, and so need no further dividing."""
    is_named = column.table.find("task") is not None or column.name != column.table.find("label")
    answers = {str(column.labels[code]).casefold() for code in np.unique(column.codes[rows])}
    return is_named and not column.holds_lists and answers <= {*POSITIVE_WORDS, *NEGATIVE_WORDS}


def _with_label_columns(table: Table, id_columns: list[str]) -> tuple[Table, list[str]]:
    """The table and the columns that hold its labels. One that only lists items gains the label 1 for each."""
    if label := table.find("label"):
        return table, [label]
    task = table.find("task")
    headers = table.data.column_names
    reserved = {*id_columns, task, table.find("split"), table.find("kind")}
    others = [name for name in headers if name not in reserved]
    if task and len(others) > 1:
        raise InputError(f'{table.name}: has the columns {", ".join(headers)[:200]}, but none is "label".')
    if others:
        return table, others
    ones = pa.array(np.ones(len(table.data), np.int64), mask=is_blank(table, id_columns[0]))
    return replace(table, data=table.data.append_column("label", ones)), ["label"]


def _splits(table: Table) -> np.ndarray:
    if (column := table.find("split")) is None:
        return np.full(len(table.data), TRAIN, np.int8)
    words = pc.utf8_lower(pc.utf8_trim_whitespace(table.written(column).cast(pa.string()).fill_null("train")))
    matches = [pc.is_in(words, pa.array(names)).to_numpy(False) for names in SPLITS.values()]
    split = np.select(matches, list(SPLITS), -1).astype(np.int8)
    table.refuse(split < 0, column, "{} is not a split. Write train, validation or test.")
    return split


def _find_tasks(
    table: Table, headers: list[str], regression: bool | None
) -> Iterator[tuple[Label, np.ndarray, LabelColumn]]:
    """Each task's name, its rows, and the column that holds its labels."""
    task = table.find("task")
    for header in headers:
        column = LabelColumn(table, header, regression)
        if task is None:
            yield header, np.arange(len(table.data)), column
            continue
        names = table.written(task)
        table.refuse(names.is_null().to_numpy(False), task, "{} names no task. Fill it in.")
        encoded = names.dictionary_encode()
        rows_by_task = _positions_by_code(encoded.indices.to_numpy())
        for name, rows in zip(encoded.dictionary.to_pylist(), rows_by_task, strict=True):
            yield name, rows, column
