"""The true shares of tasks' positive classes, as the user gives them."""

from typing import Any, NamedTuple

import numpy as np

from distgp.config import choices
from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.log import counted
from distgp.tables.delimited import Hints
from distgp.tables.reader import read_table
from distgp.tables.table import Table
from distgp.tasks.labels.column import is_blank
from distgp.tasks.source import TaskSource
from distgp.tasks.task import find_label, positive_class

_NEEDS = "A prevalence needs positives alone, or two classes of which one is 1, true or yes"


class Prevalence(NamedTuple):
    #: The positive class, as an index into the classes that a tuner sees.
    positive: int
    share: float


def read_prevalences(given: Any, source: TaskSource, encoding: str | None = None) -> dict[Label, Prevalence]:
    """By task, from one share or from a table. It adds to the source's notes."""
    if given is None:
        return {}
    if isinstance(given, float):
        positives = (default_positive(source.classes_of(index)) for index in range(len(source.names)))
        found = {name: Prevalence(p, given) for name, p in zip(source.names, positives, strict=True) if p is not None}
        if not found:
            raise InputError(
                f"tune: --prevalence fits no task: {_described(source, 0)}. {_NEEDS}. To name another positive class, "
                "give a table with the columns task, label and prevalence."
            )
    else:
        found = _from_table(read_table(given, "prevalences", Hints(encoding=encoding)), source)
    if others := [name for name in source.names if name not in found]:
        source.notes.append(f'--prevalence leaves {counted(len(others), "task")} unchanged, such as "{others[0]}".')
    return found


def default_positive(classes: list[Label] | None) -> int | None:
    return 1 if classes and len(classes) == 1 else positive_class(classes)


def _described(source: TaskSource, index: int) -> str:
    classes = source.classes_of(index)
    kind = "is a regression" if classes is None else f"has the classes {choices(classes)}"
    return f'task "{source.names[index]}" {kind}'


def _from_table(table: Table, source: TaskSource) -> dict[Label, Prevalence]:
    task_column = table.find("task")
    share_column = table.find("prevalence")
    if task_column is None or share_column is None:
        raise InputError(
            f"{table.name}: has the columns {', '.join(table.data.column_names)[:200]}, but needs a header with task "
            "and prevalence."
        )
    table = table.take(np.flatnonzero(~is_blank(table, share_column)))
    shares = table.numbers(share_column)
    table.refuse(~((shares > 0) & (shares < 1)), share_column, "{} is not a share between 0 and 1, such as 0.05 or 5%.")
    label_column = table.find("label")
    labels = table.written(label_column).to_pylist() if label_column else [None] * len(shares)
    index_of = {str(name): index for index, name in enumerate(source.names)}
    found: dict[Label, Prevalence] = {}
    for row, name in enumerate(table.strings(task_column).to_pylist()):
        place = table.place(row)
        if name not in index_of:
            raise InputError(f'{place}: there is no task "{name or ""}". Choose from: {choices(source.names, name)}.')
        index = index_of[name]
        classes = source.classes_of(index) or []
        positive = default_positive(classes)
        if labels[row] is not None and len(classes) == 2:
            positive = find_label(labels[row], classes)
        if positive is None:
            raise InputError(f'{place}: {_described(source, index)}. {_NEEDS}, or is named in a column "label".')
        prevalence = Prevalence(positive, float(shares[row]))
        if found.setdefault(source.names[index], prevalence) != prevalence:
            raise InputError(f'{place}: task "{name}" has another prevalence in an earlier row. Keep one of them.')
    return found
