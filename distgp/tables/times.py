"""Read times out of cells: dates with or without a zone, Unix times, and plain numbers such as day 17."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.schema import DAY, FIRST_SECOND, LAST_SECOND, NO_TIME, SECOND, TimeFormat, TimeRange
from distgp.tables.cells import DATE, MISSING_WORDS, blanked, is_numeric, mostly_numbers, to_numbers, try_cast
from distgp.tables.table import Table

#: Numbers from here on are Unix times. It is 1973 in seconds; each finer unit starts a thousand times higher.
MIN_UNIX = 1e8
UNITS_PER_SECOND = (1, 10**3, 10**6, 10**9)
#: The seconds of the years 1985 to 2096. Among times in a finer unit, such a number is no day in early 1970.
USUAL_SECONDS = (5e8, 4e9)
#: What databases write for no time, beside the usual words.
_BLANKS = pa.array(["", *MISSING_WORDS, "nat", "0000-00-00", "0000-00-00 00:00:00"])
#: What stands for no date among compact ones, beside a row of nines. The last is 00010101.
_COMPACT_BLANKS = (0, -1, 10101)
_COMPACT = r"^\d{4}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])[0-5]\d[0-5]\d)?$"
#: A day and a month in either order, and a year.
_YEAR_LAST = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.](?P<year>\d{4})"
_SHORT_YEAR = r"(?i)^\d\d?([-/.]\d\d?[-/.]|\.?[- ][a-z]+\.?[- ])\d\d($|[ T,])"
_ISO = r"^\d{4}-\d\d(-\d\d|$)|^\d{8}(T?\d{6}|$)"
#: A zone such as CST, which may be in America or in China. pandas 2 would drop it.
_NAMED_ZONE = r"(?i):\d\d(\.\d+)?( ?[ap]m)? *[a-z]{3,5}$"
_WEEKDAY = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +"
_WAY_OUT = "Write it as 2024-01-31, or 2024-01-31 17:30:00+01:00."


class TimeClues(Config):
    """What some rows show of how their column is written."""

    numbers: int = 0
    dates: int = 0
    largest: float = 0.0
    all_compact: bool = True
    #: Whether some cell can only be read with its day first, or only with its month first.
    day_first: bool = False
    month_first: bool = False


def _cells(table: Table, column: str) -> pa.Array:
    """Text is trimmed, and null for a blank."""
    cells = table.array(column)
    if not pa.types.is_string(cells.type):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    return blanked(cells, pc.is_in(pc.utf8_lower(cells), _BLANKS))


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def _iso_as_stamps(cells: pa.Array) -> pa.Array:
    """Arrow reads text fastest that is all ISO 8601, with zones or without. Other cells stay as they are."""
    if not pa.types.is_string(cells.type):
        return cells
    return try_cast(cells, pa.timestamp("us")) or try_cast(cells, pa.timestamp("us", "UTC")) or cells


def is_placeholder_number(values: np.ndarray) -> np.ndarray:
    """Return a mask of the numbers that stand for "never": rows of four or more nines, and the year 9999."""
    found = np.isin(values, [*(10.0 ** np.arange(4, 16) - 1), 2**31 - 1, 99991231, 99991231235959])
    for unit in UNITS_PER_SECOND:
        found |= np.abs(values / unit - LAST_SECOND) < 400 * 86_400
    return found


def _are_compact(values: np.ndarray) -> bool:
    """Whether all numbers are dates such as 20240131. A few may have a mistyped year."""
    values = pd.unique(values[~np.isin(values, _COMPACT_BLANKS)])
    if not len(values) or (values % 1).any():
        return False
    digits = pa.array(values.astype(np.int64)).cast(pa.string())
    return bool(_matches(digits, _COMPACT).all() and _matches(digits, "^(19|20)").mean() >= 0.5)


def time_clues(table: Table, column: str) -> TimeClues:
    cells = _iso_as_stamps(_cells(table, column).drop_null())
    is_text = pa.types.is_string(cells.type)
    if len(cells) and (is_numeric(cells.type) or (is_text and mostly_numbers(cells[:1000], table.decimal))):
        values = to_numbers(cells, table.decimal)[0]
        values = values[np.isfinite(values)]
        usual = values[~is_placeholder_number(values)]
        largest = float(np.abs(usual).max(initial=0))
        all_compact = largest <= 1 or ((1e7 < largest < 1e8 or 1e13 < largest < 1e14) and _are_compact(usual))
        return TimeClues(numbers=len(values), largest=largest, all_compact=all_compact)
    if not is_text:
        return TimeClues(dates=len(cells))
    first, mark, second, _ = pc.extract_regex(pc.unique(cells), _YEAR_LAST).drop_null().flatten()
    has_points = pc.any(pc.equal(mark, ".")).as_py()  # nobody writes the month first with those
    day_first, month_first = ((pc.max(part.cast(pa.int8())).as_py() or 0) > 12 for part in (first, second))
    return TimeClues(dates=len(cells), day_first=day_first or bool(has_points), month_first=month_first)


def time_format(clues: Sequence[TimeClues], earlier: TimeFormat | None = None) -> TimeFormat:
    """Where the cells leave the order of day and month open, that of an `earlier` export holds."""
    if earlier and not any(one.numbers or one.dates for one in clues):
        return earlier
    if sum(one.numbers for one in clues) <= sum(one.dates for one in clues):
        day_first = earlier.day_first if earlier else None
        if any(one.day_first or one.month_first for one in clues):
            day_first = any(one.day_first for one in clues)
        return TimeFormat(day_first=day_first)
    largest = max(one.largest for one in clues)
    if all(one.all_compact for one in clues) and (largest > 1 or (earlier and earlier.style == "compact")):
        return TimeFormat(style="compact")
    if largest < MIN_UNIX:
        return earlier if earlier and earlier.style == "unix" else TimeFormat(style="numbers")
    return TimeFormat(style="unix", per_second=max(unit for unit in UNITS_PER_SECOND if largest >= MIN_UNIX * unit))


def read_times(table: Table, column: str, written: TimeFormat, strict: bool = True) -> np.ndarray:
    """int64 microseconds, and `NO_TIME` for a blank; unless `strict`, also for what cannot be read."""
    cells = _cells(table, column)
    if written.style in ("unix", "numbers") and not pa.types.is_temporal(cells.type):
        times, problems = _from_numbers(cells, written, table.decimal)
    else:
        times, problems = _from_dates(_iso_as_stamps(cells), written)
    for problem, wrong in problems.items():
        if strict:
            table.refuse(wrong, column, problem)
        times[wrong] = NO_TIME
    return times


def _from_numbers(cells: pa.Array, written: TimeFormat, decimal: str | None) -> tuple[np.ndarray, dict]:
    values, bad, ambiguous = to_numbers(cells, decimal)
    seconds = values / written.per_second
    is_usable = (seconds >= FIRST_SECOND) & (seconds <= LAST_SECOND)
    in_other_unit = np.zeros(len(values), bool)
    for unit in UNITS_PER_SECOND[: UNITS_PER_SECOND.index(written.per_second)]:
        in_other_unit |= (values > USUAL_SECONDS[0] * unit) & (values < USUAL_SECONDS[1] * unit)
    times = np.where(is_usable, np.round(values * (SECOND / written.per_second)), NO_TIME).astype(np.int64)
    return times, {
        "{} is not a number like the other times. Correct it.": bad | ambiguous,
        "the time {} lies outside the years 1 to 9999. Correct it.": ~is_usable & ~np.isnan(values),
        "the time {} is ambiguous, for other rows count in a finer unit. Write all in one unit.": in_other_unit,
    }


def _as_micros(stamps: pa.Array) -> np.ndarray:
    zone = getattr(stamps.type, "tz", None)
    return np.array(stamps.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).fill_null(NO_TIME))


def _from_dates(cells: pa.Array, written: TimeFormat) -> tuple[np.ndarray, dict]:
    unreadable = f"{{}} cannot be read as a time. {_WAY_OUT}"
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return _as_micros(cells), {}
    if written.style == "compact":
        numbers, bad, _ = to_numbers(cells, None)
        if not bad.any():
            is_blank = np.isnan(numbers) | np.isin(numbers, _COMPACT_BLANKS) | is_placeholder_number(numbers)
            cells = pa.array(np.nan_to_num(numbers).astype(np.int64), mask=is_blank).cast(pa.string())
    if not pa.types.is_string(cells.type):
        return np.full(len(cells), NO_TIME), {unreadable: np.asarray(cells.is_valid())}
    encoded = cells.dictionary_encode()
    text = encoded.dictionary
    problems = {f"the time {{}} is ambiguous, for its year has two digits. {_WAY_OUT}": _matches(text, _SHORT_YEAR)}
    if written.day_first is None:
        problem = f"the time {{}} is ambiguous, for no row shows whether the day or the month comes first. {_WAY_OUT}"
        problems[problem] = _matches(text, _YEAR_LAST)
    times = _parse(text, bool(written.day_first))
    problems[unreadable] = times == NO_TIME
    rows = encoded.indices.fill_null(len(text)).to_numpy()
    return np.r_[times, NO_TIME][rows], {problem: np.r_[wrong, False][rows] for problem, wrong in problems.items()}


def _parse(text: pa.Array, day_first: bool) -> np.ndarray:
    """pandas reads ISO 8601 fast, and anything else cell by cell. A time without a zone is in UTC."""
    text = pc.replace_substring_regex(text, _WEEKDAY, "")
    text = pc.replace_substring_regex(text, _YEAR_LAST, r"\4-\3-\1" if day_first else r"\4-\1-\3")
    text = pc.replace_substring_regex(text, r"^(\d{8})(\d{6})$", r"\1T\2")
    text = pc.replace_substring_regex(text, r" ?(?:UTC|GMT)([+-]|$)", r"\1")  # dateutil would turn GMT+2 around
    times = np.full(len(text), NO_TIME)
    is_far = _matches(text, r"^(0\d{3}|1[0-6]\d\d|2[3-9]\d\d|[3-9]\d{3})-\d\d?-\d\d?($|[ T])")
    for row in np.flatnonzero(is_far).tolist():  # pandas 2 knows only the years 1677 to 2262, so the day must do
        with suppress(ValueError):
            day = date(*map(int, re.findall(r"\d+", text[row].as_py())[:3]))
            times[row] = (day - date(1970, 1, 1)).days * DAY
    is_date = (_matches(text, DATE) | _matches(text, _ISO)) & ~is_far & ~_matches(text, _NAMED_ZONE)
    has_names = _matches(text, r"(?i)[a-su-y]")  # of months, or AM and PM
    for style, suits in (("ISO8601", is_date & ~has_names), ("mixed", is_date & has_names)):
        stamps = pd.to_datetime(text.filter(suits).to_pandas(), format=style, utc=True, errors="coerce")
        times[suits] = _as_micros(pa.array(stamps))
    return times


def read_whole_column(table: Table, column: str, span: TimeRange) -> np.ndarray:
    """The times of labels or items, which must all be given, and count like those of their store."""
    written = time_format([time_clues(table, column)])
    times = read_times(table, column, written)
    table.refuse(times == NO_TIME, column, "the time is missing. Fill it in, or remove the row.")
    is_too_small = span.dated and written.style == "numbers" and times.max() < span.first
    is_unlike = is_too_small or (written.style == "dates" and not span.dated)
    like = f"the store's times run from {span.show(span.first)} to {span.show(span.last)}"
    table.refuse(np.full(len(times), is_unlike), column, f"{{}} is ambiguous, for {like}. Write it like those.")
    return times


def read_time(value: str, flag: str, span: TimeRange) -> int:
    """A flag's time."""
    table = Table(flag, pa.table({"time": [value]}), np.zeros(1, int), ((0, ""),), typed=False)
    try:
        return int(read_whole_column(table, "time", span)[0])
    except InputError as error:
        raise InputError(f"{flag}: {str(error).partition(': ')[2]}") from None
