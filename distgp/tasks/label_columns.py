"""The columns of a labels table: which role each has, and whether its cells are classes, values or lists of labels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.settings import LabelType
from distgp.tables import names
from distgp.tables.columns import type_of
from distgp.tables.labels import are_amounts, holds_strings, read_classes, spelling, split_lists
from distgp.tables.table import NULLS, Table, blanked, is_list
from distgp.tasks.task import NEGATIVE_WORDS, POSITIVE_WORDS, GivenLabels, check_precision

TRAIN, VALIDATION, TEST = range(3)
#: The split of a row that no mask column marks.
UNUSED = -1
SPLITS = {TRAIN: ["train", "training"], VALIDATION: ["val", "valid", "validation"], TEST: ["test"]}
_MASKS = {f"{word}mask": split for split, words in SPLITS.items() for word in words}
#: A regression target counts as finite below this magnitude.
MAX_VALUE = 1e30
#: The character that joins the labels in a cell of a list column, so that equal lists become equal strings.
_JOINER = "\0"


@dataclass(frozen=True)
class LabelRoles:
    """The columns of a labels table that hold the items, the tasks, the labels, the split and the times."""

    items: list[str]
    task: str | None
    #: The label columns. There are none if the table only lists positives.
    labels: list[str]
    #: Either one column of words such as "train", or mask columns as PyG and DGL write them.
    split: list[str]
    left_out: list[str]
    time: str | None = None

    @staticmethod
    def of(table: Table, items: list[str], time: str | None = None) -> "LabelRoles":
        """Find the roles of a table's columns. If none is called label, all but indices and dates are tasks."""
        headers = table.data.column_names
        task = table.find("task")
        split = (
            [column] if (column := table.find("split")) else [name for name in headers if names.plain(name) in _MASKS]
        )
        reserved = {*items, task, time, *split, table.find("kind")}
        others = [name for name in headers if name not in reserved]
        if (label := names.find("label", others)) is not None:
            labels = [label]
        else:
            labels = [name for name in others if not _is_bookkeeping(table, name)]
        if task and len(labels) > 1:
            raise InputError(f'{table.name}: has the columns {", ".join(headers)[:200]}, but none is "label".')
        kept = set(labels)
        return LabelRoles(items, task, labels, split, [name for name in others if name not in kept], time)

    def described(self, table: Table) -> str:
        """Return a line that tells the user which column was given which role."""
        roles = {
            "item": self.items,
            "task": [self.task] if self.task else [],
            "time": [self.time] if self.time else [],
            "label": self.labels,
            "split": self.split,
        }
        said = [f"{role} = {names.listing(columns)}" for role, columns in roles.items() if columns]
        if self.left_out:
            said.append(f"left out {names.listing(self.left_out, whole=True)}")
        return f"{table.name}: {'; '.join(said)}."

    def with_labels(self, table: Table) -> tuple[Table, list[str]]:
        """Return the table and its label columns. A table that only lists items gets the label 1 for each."""
        if self.labels:
            return table, self.labels
        ones = pa.array(np.ones(len(table.data), np.int64), mask=is_blank(table, self.items[0]))
        return replace(table, data=table.data.append_column("label", ones)), ["label"]

    def splits(self, table: Table) -> np.ndarray:
        """Return each row's split: `TRAIN`, `VALIDATION`, `TEST` or `UNUSED`."""
        masks = {name: _MASKS[names.plain(name)] for name in self.split if names.plain(name) in _MASKS}
        if self.split and not masks:
            return _from_words(table, self.split[0])
        split = np.full(len(table.data), UNUSED, np.int8)
        for name, marked in masks.items():
            is_marked = np.nan_to_num(table.numbers(name)) != 0
            table.refuse(is_marked & (split != UNUSED), name, "another mask marks this row too. Keep one of them.")
            split[is_marked] = marked
        if TRAIN not in masks.values():
            split[split == UNUSED] = TRAIN
        return split


def _is_bookkeeping(table: Table, name: str) -> bool:
    cells = table.array(name)
    is_stray = names.is_unnamed(name) and cells.null_count == len(cells)
    # Large amounts can look like Unix times, so numbers need a date's name too.
    may_be_date = not table.holds_numbers(name) or names.words(name)[-1] in ("on", "at", "date", "timestamp")
    is_date = pa.types.is_temporal(cells.type) or (may_be_date and type_of(table.head(), name) == "date")
    return table.is_index(name) or is_stray or is_date or names.plain(name) in _MASKS


def _from_words(table: Table, column: str) -> np.ndarray:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(table.strings(column).fill_null("train")))
    matches = [pc.is_in(words, pa.array(spellings)).to_numpy(False) for spellings in SPLITS.values()]
    split = np.select(matches, list(SPLITS), UNUSED).astype(np.int8)
    table.refuse(split == UNUSED, column, "{} is not a split. Write train, validation or test.")
    return split


def is_blank(table: Table, name: str) -> np.ndarray:
    cells = table.array(name)
    blank = cells.is_null(nan_is_null=True)
    if pa.types.is_string(cells.type):
        blank = pc.or_kleene(blank, pc.is_in(pc.utf8_trim_whitespace(cells), NULLS))
    return blank.to_numpy(False)


class LabelColumn:
    """One label column. If several tasks share it, each task's cells are read as if they were a column of their own."""

    def __init__(self, table: Table, name: str, regression: bool | None) -> None:
        self.table = replace(table, data=table.data.select([name]))
        self.name = name
        self._type: LabelType = "auto" if regression is None else "number" if regression else "class"
        cells = table.array(name)
        #: Whether the column's Arrow type is a list.
        self.holds_lists = is_list(cells.type)
        self._strings = holds_strings(table, name)
        self._decimal = "." if table.typed else table.decimal
        cells = self._joined(cells) if self.holds_lists else table.written(name).cast(pa.string())
        encoded = blanked(cells, is_blank(table, name)).dictionary_encode()
        #: Each row's index into the distinct `cells`, or -1 for a blank.
        self.codes = encoded.indices.fill_null(-1).to_numpy()
        self.cells: list[str] = encoded.dictionary.to_pylist()
        #: Whether whole numbers stay text. They do in a text file in which some task has words or fractions as classes.
        self._as_text = not table.typed and any(isinstance(found, str) for found in self._classes(self.cells, "class"))

    def _classes(self, cells: list[str], label_type: LabelType) -> Any:
        return read_classes(cells, self._strings, self._decimal, label_type)

    def _joined(self, cells: pa.Array) -> pa.Array:
        try:
            return pc.binary_join(cells.cast(pa.list_(pa.string())), _JOINER)
        except pa.ArrowException:
            raise InputError(
                f'{self.table.name}: column "{self.name}" holds {cells.type}, but labels are integers or strings.'
            ) from None

    def read(
        self, rows: np.ndarray, earlier: GivenLabels | None = None
    ) -> tuple[np.ndarray, np.ndarray, list[Label] | None]:
        """Read the labels of one task.

        Args:
            rows: The task's rows of the table.
            earlier: The task's saved labels, in an update. They decide whether a few new cells are values or classes.

        Returns:
            The rows that have a label; their values or class indices; and the sorted classes, or None for values.
        """
        codes, cell_of_row = np.unique(self.codes[rows], return_inverse=True)
        cells = [self.cells[code] for code in codes]
        found = self._classes(cells, "class" if self.holds_lists else self._type)
        if self._type == "auto" and not earlier and found and not self.holds_lists:
            named = self.table.place(rows[0]), f'column "{self.name}"', "--regression or --no-regression"
            found = None if are_amounts(found, np.bincount(cell_of_row), *named) else found
        if earlier and not self.holds_lists and (earlier.classes is None or isinstance(earlier.classes[0], str)):
            found = None if earlier.classes is None else cells
        if found is None:
            part = self.table.take(rows)
            values = part.numbers(self.name)
            part.refuse(np.abs(values) >= MAX_VALUE, self.name, "{} is not a finite number. Correct it.")
            rows, values = rows[~np.isnan(values)], values[~np.isnan(values)]
            if len(rows) and not earlier:  # The few values of an update may be close by chance.
                check_precision(values, f'{self.table.place(rows[0])}, column "{self.name}"')
            return rows, values.astype(np.float32), None
        found = [str(label) if self._as_text and label is not None else label for label in found]
        if self._type == "auto":
            found = self._spelled_alike(found, rows, cell_of_row)
        classes = sorted(set(found) - {None})
        index_of = {label: index for index, label in enumerate(classes)}
        labels = np.array([index_of.get(label, -1) for label in found])[cell_of_row]
        return rows[labels >= 0], labels[labels >= 0], classes

    def _spelled_alike(self, found: list, rows: np.ndarray, cell_of_row: np.ndarray) -> list:
        """Return the classes with one spelling of yes and of no. Refuse others that differ only in case or spacing."""
        spellings: dict[str, str] = {}
        for cell, label in enumerate(found):
            if not isinstance(label, str):
                continue
            word = spelling(label)
            first = spellings.setdefault(word, label)
            if first != label and word not in (*POSITIVE_WORDS, *NEGATIVE_WORDS):
                raise InputError(
                    f'{self.table.place(rows[np.argmax(cell_of_row == cell)])}: the classes "{first[:40]}" and '
                    f'"{label[:40]}" differ only in case or spacing. Spell them alike; or if they are two classes, '
                    "pass --no-regression, which takes classes exactly as they are typed."
                )
            found[cell] = first
        return found

    def lists(self, codes: np.ndarray) -> list[list[str]]:
        """Return the list of labels in each of the distinct `cells` with these indices."""
        cells = [self.cells[code] for code in codes]
        if self.holds_lists:
            return [list(filter(None, cell.split(_JOINER))) for cell in cells]
        return split_lists(cells)
