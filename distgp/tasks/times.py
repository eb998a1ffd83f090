"""The times of labels and items. A timed item is a row of its node, or its pair of nodes, and then its time."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.store.manifest import Level, Manifest
from distgp.store.schema import SECOND, TimeRange
from distgp.tables import names
from distgp.tables.cells import as_written, is_numeric
from distgp.tables.table import Table
from distgp.tables.times import read_whole_column

#: As `names.plain` spells them, in order of preference.
USUAL_NAMES = ("time", "timestamp", "date", "datetime", "asof", "cutoff")


def has_times(items: np.ndarray, level: Level) -> bool:
    return items.ndim == 2 and items.shape[1] > (2 if level == "edge" else 1) and level != "graph"


def with_times(items: np.ndarray, times: np.ndarray | int) -> np.ndarray:
    return np.column_stack([items, np.broadcast_to(times, len(items))])


def time_column(table: Table, manifest: Manifest, items: list[str]) -> str | None:
    """On a timed store: the column with a usual name, or else the one of dates."""
    if manifest.time is None:
        return None
    spelled = {names.plain(name): name for name in reversed(table.data.column_names) if name not in items}
    if named := [spelled[name] for name in USUAL_NAMES if name in spelled]:
        return named[0]
    dated = [name for name in spelled.values() if table.type_of(name) == "dates"]
    if len(dated) > 1:
        raise InputError(f'{table.name}: has dates in {names.listing(dated)}. Call the one to answer at "time".')
    return next(iter(dated), None)


@dataclass(frozen=True)
class TimeCells:
    """How answers show their times."""

    #: Distinct and ascending, and each one's cell.
    times: np.ndarray
    cells: pa.Array

    @staticmethod
    def read(table: Table, column: str, span: TimeRange, as_text: bool) -> tuple[np.ndarray, "TimeCells"]:
        """Each row's time. Cells come back as they were given; but unless `as_text`, written dates as timestamps."""
        times = read_whole_column(table, column, span)
        distinct, rows = np.unique(times, return_index=True)
        cells = table.array(column).take(rows)
        if not pa.types.is_string(cells.type):
            return times, TimeCells(distinct, cells)
        if as_text or is_numeric(as_written(cells).type):
            return times, TimeCells(distinct, as_written(cells))
        if table.type_of(column) == "numbers":
            return times, TimeCells(distinct, pa.array(table.numbers(column)[rows]))
        return times, TimeCells(distinct, pa.array(distinct, pa.timestamp("us")))

    @staticmethod
    def latest(span: TimeRange, as_text: bool) -> "TimeCells":
        times = np.array([span.last])
        if not span.dated:
            return TimeCells(times, pa.array(times / SECOND if span.last % SECOND else times // SECOND))
        return TimeCells(times, pa.array([span.show(span.last)]) if as_text else pa.array(times, pa.timestamp("us")))

    def of(self, times: np.ndarray) -> pa.Array:
        return self.cells.take(self.times.searchsorted(times))
