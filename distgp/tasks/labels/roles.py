"""Which columns of a labels table hold the items, the tasks, the labels and the split."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.tables import names
from distgp.tables.table import Table
from distgp.tasks.labels.column import is_blank

TRAIN, VALIDATION, TEST = range(3)
#: Of a row that no mask marks.
UNUSED = -1
SPLITS = {TRAIN: ["train", "training"], VALIDATION: ["val", "valid", "validation"], TEST: ["test"]}
_MASKS = {f"{word}mask": split for split, words in SPLITS.items() for word in words}


@dataclass(frozen=True)
class LabelRoles:
    items: list[str]
    task: str | None
    #: Empty where the table only lists positives.
    labels: list[str]
    #: A column of words, or else PyG's and DGL's masks.
    split: list[str]
    left_out: list[str]
    time: str | None = None

    @staticmethod
    def of(table: Table, items: list[str], time: str | None = None) -> "LabelRoles":
        """Without a column called label, each other column is a task, but for an index and dates."""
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
        roles = {
            "item": self.items,
            "task": [self.task] if self.task else [],
            "time": [self.time] if self.time else [],
            "label": self.labels,
            "split": self.split,
        }
        said = [f"{role} = {names.listing(columns)}" for role, columns in roles.items() if columns]
        if self.left_out:
            said.append(f"left out {names.listing(self.left_out)}")
        return f"{table.name}: {'; '.join(said)}."

    def with_labels(self, table: Table) -> tuple[Table, list[str]]:
        """The table and its label columns. One that only lists items gains the label 1 for each."""
        if self.labels:
            return table, self.labels
        ones = pa.array(np.ones(len(table.data), np.int64), mask=is_blank(table, self.items[0]))
        return replace(table, data=table.data.append_column("label", ones)), ["label"]

    def splits(self, table: Table) -> np.ndarray:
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
    return table.is_index(name) or is_stray or table.type_of(name) == "dates" or names.plain(name) in _MASKS


def _from_words(table: Table, column: str) -> np.ndarray:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(table.strings(column).fill_null("train")))
    matches = [pc.is_in(words, pa.array(spellings)).to_numpy(False) for spellings in SPLITS.values()]
    split = np.select(matches, list(SPLITS), UNUSED).astype(np.int8)
    table.refuse(split == UNUSED, column, "{} is not a split. Write train, validation or test.")
    return split
