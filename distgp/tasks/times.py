"""Find and read the column of times in a table of labels or items."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import DAY, SECOND, Manifest, TimeRange
from distgp.tables import names
from distgp.tables.columns import type_of
from distgp.tables.table import Table, as_written, is_numeric
from distgp.tables.times import read_times, read_whole_column, time_clues, time_format

#: The usual names of a time column, as `names.plain` spells them, in order of preference.
USUAL_NAMES = ("time", "timestamp", "date", "datetime", "asof", "cutoff")
#: An item's time may exceed the store's latest by the store's own span, or by this many days or steps. A later time is
#: a placeholder or a typo, and a label with such a time would see its own future.
MIN_HORIZON_DAYS = 5 * 365
MIN_STEPS = 100
#: Other names of a question's time, such as cutoff_time or prediction_date.
QUESTION_NAME = re.compile(r"cutoff|snapshot|^asof|^(label|predict|observ|ref|seed|anchor|index)\w*(time|date|ts|at)$")
#: A column of numbers may hold times if its name has one of these words.
TIME_WORDS = {"time", "timestamp", "date", "datetime", "ts", "at", "day", "week", "month", "year", "step", "when"}
#: The names of dates that say when a label was recorded, and of dates that describe an item.
RECORD_NAME = re.compile(r"label+ed|annotat|review|creat|updat|modif|export")
ATTRIBUTE_NAME = re.compile(r"last|first|birth|born|dob|join|signup|signedup|regist|since|expir|creat|updat|modif")


def _names_a_question(name: str) -> bool:
    """Return whether a column's name says that it holds the times of questions, as "time" and "snapshot_date" do."""
    return names.plain(name) in USUAL_NAMES or bool(QUESTION_NAME.search(names.plain(name)))


def _holds_times(table: Table, name: str, span: TimeRange | None) -> bool:
    """Return whether a column holds dates, or numbers that stand for times by its name or by the store's times."""
    if not table.holds_numbers(name):
        return type_of(table.head(), name) == "date"
    if table.is_index(name) or table.data[name].null_count == len(table.data):
        return False
    is_named = _names_a_question(name) or bool(TIME_WORDS & set(names.words(name)))
    written = time_format([time_clues(table, name)])
    if written.style != "numbers":
        return is_named or written.style == "compact" or _lies_within(read_times(table, name, written, False), span)
    # Small numbers may be durations. They count as steps where the store has such times, or the name is unambiguous.
    is_step = is_named and (_names_a_question(name) or bool(span and not span.dated))
    return is_step and table.find("label") is not None


def _lies_within(times: np.ndarray, span: TimeRange | None) -> bool:
    return bool(span and np.mean((times >= span.first) & (times <= span.last)) > 0.5)


def _may_be_periods(table: Table, name: str, span: TimeRange) -> bool:
    """Return whether a column could hold the store's steps, or periods in its years such as 202207 or "Q3 2022"."""
    if not span.dated:
        steps = table.numbers(name) if table.holds_numbers(name) else np.full(1, np.nan)
        return _lies_within(steps * SECOND, span) and np.nanmax(steps) > 1 and not table.is_index(name)
    if pa.types.is_nested(table.array(name).type):
        return False
    years = "|".join(map(str, range(int(span.show(span.first)[:4]), int(span.show(span.last)[:4]) + 1)))
    period = rf"^(\pL+\d{{0,2}}\PN?|\d\d?[-/ ])?({years})([-/ ]?\pL{{0,9}}\d{{0,2}})$"
    return np.mean(pc.match_substring_regex(table.strings(name), period).fill_null(False).to_numpy(False)) > 0.9


def time_like_columns(table: Table, manifest: Manifest, items: list[str]) -> list[str]:
    """Return the columns other than `items` that may give the times of questions, with the usual names first."""
    spelled = {names.plain(name): name for name in reversed(table.data.column_names) if name not in items}
    usual = [spelled[name] for name in USUAL_NAMES if name in spelled and manifest.time]
    others = [name for name in table.data.column_names if name not in (*items, *usual, table.find("label"))]
    return usual + [name for name in others if _holds_times(table, name, manifest.time)]


def refuse_periods(table: Table, span: TimeRange, left_out: Sequence[str], labels: Sequence[str]) -> None:
    """Refuse labels without times if a column seems to give their periods, in a form that is not read as a time.

    The columns that were `left_out` are checked, and so are the `labels` columns if there are several.
    """
    head = table.head()
    tasks = [name for name in labels if len(labels) > 1 and (span.dated or TIME_WORDS & set(names.words(name)))]
    if found := [name for name in (*left_out, *tasks) if _may_be_periods(head, name, span)]:
        example = span.show(span.last)
        raise InputError(
            f'{table.name}: "{found[0]}" may say when each label holds. If so, call it "time", and write the time to '
            f"answer at as the store does, such as {example}. If not, remove that column."
        )


def named_time_column(table: Table, manifest: Manifest, items: list[str]) -> str | None:
    """Return the time column whose name says that it holds the times of questions, if the table has one."""
    return next(filter(_names_a_question, time_like_columns(table, manifest, items)), None)


def time_column(table: Table, manifest: Manifest, items: list[str], has_labels: bool = False) -> str | None:
    """Return the column that gives the time at which each item is labelled or asked about, if the table has one.

    In a labels table, a column that might be that time is never ignored, since the labels would then see their future.

    Args:
        table: A table of labels or of items.
        manifest: The store's manifest.
        items: The table's columns of ids.
        has_labels: Whether it is a table of labels.
    """
    found = time_like_columns(table, manifest, items)
    named = list(filter(_names_a_question, found))
    if manifest.time is None:
        if suspects := named or [name for name in found if has_labels and not RECORD_NAME.search(names.plain(name))]:
            raise InputError(
                f'{table.name}: "{suspects[0]}" holds times, but the store has none, so answers would rest on rows '
                'from after them. Shard it with --time COLUMN, or with "time:" in its schema. If they are not the '
                "times of the questions, remove that column."
            )
        return None
    if len(named) == 1 or (named and names.plain(named[0]) in USUAL_NAMES):
        return named[0]
    # If one column is a linked table's own time column, the other dates probably describe the rows too.
    describes_rows = any(names.plain(name) == names.plain(one.time or "") for name in found for one in manifest.tables)
    if not found or (describes_rows and not named and not has_labels):
        return None
    if len(found) == 1 and not describes_rows and not ATTRIBUTE_NAME.search(names.plain(found[0])):
        return found[0]
    raise InputError(
        f"{table.name}: has times in {names.listing(found)}, which may describe the items rather than say when to "
        'answer for them. Call the column to answer at "time"; or if there is none, remove these.'
    )


@dataclass(frozen=True)
class TimeCells:
    """The cells in which answers show their times."""

    #: The distinct times in ascending order, and the cell for each.
    times: np.ndarray
    cells: pa.Array

    @staticmethod
    def read(table: Table, column: str, span: TimeRange, as_text: bool) -> tuple[np.ndarray, "TimeCells"]:
        """Return each row's time, and cells like those given. Unless `as_text`, written dates become timestamps."""
        times = read_whole_column(table, column, span)
        horizon = span.last + max(span.last - span.first, MIN_HORIZON_DAYS * DAY if span.dated else MIN_STEPS * SECOND)
        problem = f"{{}} is so long after the store's latest time, {span.show(span.last)}, that it cannot be meant."
        table.refuse(times > horizon, column, f"{problem} Correct it, or remove the row.")
        distinct, rows = np.unique(times, return_index=True)
        cells = table.array(column).take(rows)
        if not pa.types.is_string(cells.type):
            return times, TimeCells(distinct, cells)
        if as_text or is_numeric(as_written(cells).type):
            return times, TimeCells(distinct, as_written(cells))
        if table.holds_numbers(column):
            return times, TimeCells(distinct, pa.array(table.numbers(column)[rows]))
        return times, TimeCells(distinct, pa.array(distinct, pa.timestamp("us")))

    @staticmethod
    def written(times: np.ndarray, span: TimeRange, as_text: bool) -> "TimeCells":
        """Return cells for distinct, ascending times, in the form of the store's own."""
        if not span.dated:
            return TimeCells(times, pa.array(times / SECOND if (times % SECOND).any() else times // SECOND))
        if as_text:
            return TimeCells(times, pa.array(map(span.show, times.tolist()), pa.string()))
        return TimeCells(times, pa.array(times, pa.timestamp("us")))

    def of(self, times: np.ndarray) -> pa.Array:
        return self.cells.take(self.times.searchsorted(times))
