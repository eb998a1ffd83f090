"""Read a table of the items that tasks are about."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distgp.config import choices
from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.tables.delimited import Hints
from distgp.tables.reader import read_table
from distgp.tasks.items import Ids, distinct_items
from distgp.tasks.labels.table import positions_by_code
from distgp.tasks.times import named_time_column


def read_population(
    source: Any, ids: Ids, names: Sequence[Label], timed: bool, hints: Hints, skip_unknown: bool
) -> dict[str | None, np.ndarray]:
    """Return each task's distinct items by its name as text; or, for a table without tasks, all items under None.

    Args:
        source: The user's table of items, with an optional column of tasks.
        ids: The ids of the store's items at the tasks' level.
        names: The names of the tasks that the table may mention.
        timed: Whether the tasks' labels have times. Only then may the items have times too, under a name that says so.
        hints: How to read a text table.
        skip_unknown: Whether rows with ids that the store lacks are left out rather than refused.
    """
    table = read_table(source, "population", hints)
    items, is_known = ids.read_rows(table, skip_unknown, find_time=named_time_column if timed else lambda *_: None)
    if (column := table.find("task")) is None:
        return {None: distinct_items(items[is_known])}
    cells = table.strings(column)
    table.refuse(cells.is_null().to_numpy(False), column, "{} names no task. Fill it in.")
    encoded = cells.dictionary_encode()
    known = set(map(str, names))
    found: dict[str | None, np.ndarray] = {}
    for name, rows in zip(encoded.dictionary.to_pylist(), positions_by_code(encoded.indices.to_numpy()), strict=True):
        if name not in known:
            raise InputError(f'{table.place(rows[0])}: there is no task "{name}". Choose from: {choices(names, name)}.')
        found[name] = distinct_items(items[rows[is_known[rows]]])
    return found
