"""Read times from cells: dates with or without a zone, Unix times, and plain numbers such as day 17.

Real times are then told from placeholders and typos, such as 9999-12-31, Unix time 0, or 2204 for 2024.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import DAY, FIRST_SECOND, LAST_SECOND, NO_TIME, SECOND, UNKNOWN_TIME, TimeFormat, TimeRange
from distgp.tables.names import abridged
from distgp.tables.table import (
    DATE,
    MISSING_WORDS,
    Table,
    blanked,
    is_numeric,
    matches,
    mostly_numbers,
    to_numbers,
    try_cast,
)

#: Numbers from here on are Unix times. In seconds this is 1973, and each finer unit starts 1,000 times higher.
MIN_UNIX = 1e8
UNITS_PER_SECOND = (1, 10**3, 10**6, 10**9)
#: The Unix seconds of the years 1985 to 2096. Among times in a finer unit, such a number is in the wrong unit.
USUAL_SECONDS = (5e8, 4e9)
#: The words that stand for a blank time.
_BLANKS = pa.array(["", *MISSING_WORDS, "nat", "infinity", "-infinity"])
#: The numbers that stand for a blank among compact dates, besides rows of nines. The last is 00010101.
_COMPACT_BLANKS = (0, -1, 10101)
_COMPACT = r"^\d{4}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?$"
#: A day and a month in either order, and a year.
_YEAR_LAST = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.](?P<year>\d{4})"
_SHORT_YEAR = r"(?i)^\d\d?([-/.]\d\d?[-/.]|\.?[- ][a-z]+\.?[- ])\d\d($|[ T,])"
_ISO = r"^\d{4}-\d\d(-\d\d|$)|^\d{8}(T\d\d|$)"
#: A zone such as CST, which may be in America or in China. pandas 2 would drop it.
_NAMED_ZONE = r"(?i):\d\d(\.\d+)?( ?[ap]m)? *[a-z]{3,5}$"
#: How times are respelled before pandas reads them.
_RESPELLINGS = {
    r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +": "",
    r" +": " ",  # SQL Server pads days and hours.
    r" (\d\d?)\.(\d\d)\.(\d\d)": r" \1:\2:\3",  # Oracle writes 10.30.00.
    r"([+-]\d\d:\d\d|Z)\[[\w/+-]+\]$": r"\1",  # Java names the zone after its offset.
    r"^(\d{8})((\d\d){1,3})$": r"\1T\2",
    r" ?(?:UTC|GMT)([+-]|$)": r"\1",  # dateutil would reverse the sign of GMT+2.
}
_WAY_OUT = "Write it as 2024-01-31, or 2024-01-31 17:30:00+01:00."
YEAR = 365 * DAY
#: The days that programs and people write for "unknown" or "not yet". Days outside their range count too.
_PLACEHOLDER_DAYS = ["1753-01-01", "1800-01-01", "1899-12-30", "1900-01-01", "1904-01-01", "1970-01-01", "2038-01-19"]
_PLACEHOLDER_DAYS += ["2099-01-01", "2099-12-31", "2999-01-01"]
PLACEHOLDERS = np.array(_PLACEHOLDER_DAYS, "datetime64[us]").astype(np.int64)
#: A sample keeps this many of the earliest times, of the latest times, and of those between.
SAMPLED = 256
#: Given this many distinct times, a time is suspect after a pause of under a year, if that exceeds their span.
MANY_TIMES = 50
#: Outlying times are too many to be typos if they exceed both this number and this share of all.
MAX_TYPOS, MAX_TYPO_SHARE = 3, 0.1
#: An instant with `MIN_CROWD` rows is a placeholder if no other time lies within half a year of it, nor within
#: `MIN_CROWD_GAPS` of the usual gaps.
MIN_CROWD, MIN_CROWD_GAPS = 10, 20
_PASS_RANGE = "pass --time-range FIRST,LAST with the first and the last time that can be real"
#: Some of a chunk's distinct times, each with its number of rows.
TimeSample = dict[int, int]


class TimeClues(Config):
    """What some rows reveal about the format of a column of times."""

    numbers: int = 0
    dates: int = 0
    largest: float = 0.0
    all_compact: bool = True
    #: Whether some cell can only be read with its day first, or only with its month first.
    day_first: bool = False
    month_first: bool = False


def _cells(table: Table, column: str) -> pa.Array:
    """Return a column's cells. Text is trimmed, and blanks become null."""
    cells = table.array(column)
    if not pa.types.is_string(cells.type):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    return blanked(cells, pc.or_(pc.is_in(pc.utf8_lower(cells), _BLANKS), pc.starts_with(cells, "0000-00-00")))


def _iso_as_stamps(cells: pa.Array) -> pa.Array:
    """Convert text that is all ISO 8601 to timestamps, which Arrow does fastest. Return other cells unchanged."""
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
    """Return whether all numbers are dates such as 20240131. A few may have a mistyped year."""
    values = pd.unique(values[~np.isin(values, _COMPACT_BLANKS)])
    if not len(values) or (values % 1).any():
        return False
    digits = pa.array(values.astype(np.int64)).cast(pa.string())
    return bool(matches(digits, _COMPACT).all() and matches(digits, "^(19|20)").mean() >= 0.5)


def time_clues(table: Table, column: str) -> TimeClues:
    """Return what a column's cells reveal about the format of its times."""
    cells = _iso_as_stamps(_cells(table, column).drop_null())
    is_text = pa.types.is_string(cells.type)
    if len(cells) and (is_numeric(cells.type) or (is_text and mostly_numbers(cells[:1000], table.decimal))):
        values = to_numbers(cells, table.decimal)[0]
        values = values[np.isfinite(values)]
        usual = values[~is_placeholder_number(values)]
        largest = float(np.abs(usual).max(initial=0))
        all_compact = largest <= 1 or (1e7 < largest < 1e14 and _are_compact(usual))
        return TimeClues(numbers=len(values), largest=largest, all_compact=all_compact)
    if not is_text:
        return TimeClues(dates=len(cells))
    first, mark, second, _ = pc.extract_regex(pc.unique(cells), _YEAR_LAST).drop_null().flatten()
    has_points = pc.any(pc.equal(mark, ".")).as_py()  # Dates with points always have the day first.
    day_first, month_first = ((pc.max(part.cast(pa.int8())).as_py() or 0) > 12 for part in (first, second))
    return TimeClues(dates=len(cells), day_first=day_first or bool(has_points), month_first=month_first)


def time_format(clues: Sequence[TimeClues], earlier: TimeFormat | None = None) -> TimeFormat:
    """Decide a column's format from the clues of all its chunks. An `earlier` format settles what is open."""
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
    """Return a column's times as int64 microseconds, with `NO_TIME` for a blank.

    A cell that cannot be read is refused if `strict`, and otherwise counts as blank.
    """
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
    problems = {f"the time {{}} is ambiguous, for its year has two digits. {_WAY_OUT}": matches(text, _SHORT_YEAR)}
    if written.day_first is None:
        problem = f"the time {{}} is ambiguous, for no row shows whether the day or the month comes first. {_WAY_OUT}"
        problems[problem] = matches(text, _YEAR_LAST)
    times = _parse(text, bool(written.day_first))
    problems[unreadable] = times == NO_TIME
    rows = encoded.indices.fill_null(len(text)).to_numpy()
    return np.r_[times, NO_TIME][rows], {problem: np.r_[wrong, False][rows] for problem, wrong in problems.items()}


def _parse(text: pa.Array, day_first: bool) -> np.ndarray:
    """Parse dates in text with pandas, which is fast only for ISO 8601. A time without a zone is in UTC."""
    for pattern, replacement in _RESPELLINGS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    text = pc.replace_substring_regex(text, _YEAR_LAST, r"\4-\3-\1" if day_first else r"\4-\1-\3")
    times = np.full(len(text), NO_TIME)
    is_far = matches(text, r"^(0\d{3}|1[0-6]\d\d|2[3-9]\d\d|[3-9]\d{3})-\d\d?-\d\d?($|[ T])")
    # pandas 2 knows only the years 1677 to 2262, so these are read to the day.
    for row in np.flatnonzero(is_far).tolist():
        with suppress(ValueError):
            day = date(*map(int, re.findall(r"\d+", text[row].as_py())[:3]))
            times[row] = (day - date(1970, 1, 1)).days * DAY
    is_date = (matches(text, DATE) | matches(text, _ISO)) & ~is_far & ~matches(text, _NAMED_ZONE)
    has_names = matches(text, r"(?i)[a-su-y]")  # Letters belong to the name of a month, or to AM or PM.
    for style, suits in (("ISO8601", is_date & ~has_names), ("mixed", is_date & has_names)):
        stamps = pd.to_datetime(text.filter(suits).to_pandas(), format=style, utc=True, errors="coerce")
        times[suits] = _as_micros(pa.array(stamps))
    return times


def read_whole_column(table: Table, column: str, span: TimeRange) -> np.ndarray:
    """Return the times of labels or items. All must be given, and be dates only if the store's `span` is."""
    written = time_format([time_clues(table, column)])
    times = read_times(table, column, written)
    table.refuse(times == NO_TIME, column, "the time is missing. Fill it in, or remove the row.")
    is_too_small = span.dated and written.style == "numbers" and times.max() < span.first
    is_unlike = is_too_small or (written.style == "dates" and not span.dated)
    like = f"the store's times run from {span.show(span.first)} to {span.show(span.last)}"
    table.refuse(np.full(len(times), is_unlike), column, f"{{}} is ambiguous, for {like}. Write it like those.")
    return times


def read_time(value: str, flag: str, span: TimeRange) -> int:
    """Return the time that a flag gives, which must be written like the times in `span`."""
    table = Table(flag, pa.table({"time": [value]}), np.zeros(1, int), ((0, ""),), typed=False)
    try:
        return int(read_whole_column(table, "time", span)[0])
    except InputError as error:
        raise InputError(f"{flag}: {str(error).partition(': ')[2]}") from None


@dataclass(frozen=True)
class TimeWindow:
    """The times that count as real. All others count as blank."""

    first: int = NO_TIME + 1
    last: int = UNKNOWN_TIME
    #: Warnings that name the times outside the window.
    notes: tuple[str, ...] = ()

    def apply(self, times: np.ndarray) -> np.ndarray:
        """Return the times with `UNKNOWN_TIME` in place of those that are blank or outside the window."""
        return np.where((times >= self.first) & (times <= self.last), times, UNKNOWN_TIME)

    def span(self, samples: Sequence[TimeSample], dated: bool) -> TimeRange | None:
        """Return the range of the real times among some samples, or None if there are none."""
        real = [time for sample in samples for time in sample if self.first <= time <= self.last]
        return TimeRange(first=min(real), last=max(real), dated=dated) if real else None


def sample_times(times: np.ndarray) -> TimeSample:
    """Return a few hundred of the distinct times, among them the earliest and the latest."""
    times = np.sort(times[times != NO_TIME])
    distinct = times[np.diff(times, prepend=NO_TIME) > 0]  # This is many times faster than np.unique, which hashes.
    chosen: np.ndarray = np.r_[distinct[:SAMPLED], distinct[:: len(distinct) // SAMPLED + 1], distinct[-SAMPLED:]]
    rows = np.searchsorted(times, chosen, "right") - np.searchsorted(times, chosen)
    return dict(zip(chosen.tolist(), rows.tolist(), strict=True))


def _are_placeholders(times: np.ndarray, dated: bool) -> np.ndarray:
    if not dated:
        return is_placeholder_number(times / SECOND)
    is_near = (np.abs(times[:, None] - PLACEHOLDERS) <= DAY).any(axis=1)  # A time zone may have shifted it.
    return is_near | (times < PLACEHOLDERS[0]) | (times > PLACEHOLDERS[-1])


def _are_lone_crowds(times: np.ndarray, rows: np.ndarray, stored: TimeRange | None) -> np.ndarray:
    """Return a mask of the sorted dates that have many rows and stand alone, as 2000-01-01 does for "unknown".

    More than a few such dates are a series, such as one of yearly rows. In an append, only those before the store's
    times count, because its next rows may well come on one day after a long pause.
    """
    gaps = np.diff(times)
    usual_gap = DAY if stored else np.median(gaps) if len(gaps) else np.inf
    nearest = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    is_crowd = (rows >= MIN_CROWD) & (nearest > max(YEAR / 2, MIN_CROWD_GAPS * usual_gap))
    if is_crowd.sum() > MAX_TYPOS:
        return np.zeros(len(times), bool)
    return is_crowd & (times < stored.first) if stored else is_crowd


def _longest_gap(span: int, count: int, dated: bool, is_placeholder: bool, is_late: bool) -> float:
    """Return how far a real time may lie beyond `count` others that cover `span`.

    Old rows are common and do little harm, so early times get far more room than late ones.
    """
    if is_placeholder:
        return 2 * YEAR if dated else span
    if not dated:
        return 20 * span if count >= 8 else np.inf
    return max(span, YEAR * (50 if not is_late else 0.8 if count >= MANY_TIMES else 5))


def _grown(times: np.ndarray, placeholders: np.ndarray, first: int, last: int, dated: bool, count: int) -> TimeWindow:
    """Widen the range from `first` to `last` over the sorted `times`, on each side until a gap is too long."""
    window = {}
    for time, is_placeholder in zip(
        times[times < first][::-1].tolist(), placeholders[times < first][::-1], strict=True
    ):
        if first - time > _longest_gap(last - first, count, dated, is_placeholder, is_late=False):
            window["first"] = (first + time) // 2
            break
        first = time
    for time, is_placeholder in zip(times[times > last].tolist(), placeholders[times > last], strict=True):
        if time - last > _longest_gap(last - first, count, dated, is_placeholder, is_late=True):
            window["last"] = (last + time) // 2
            break
        last = time
    return TimeWindow(first=window.get("first", NO_TIME + 1), last=window.get("last", UNKNOWN_TIME))


def find_window(
    source: str, samples: Sequence[TimeSample], dated: bool, given: Sequence[str] | None, stored: TimeRange | None
) -> TimeWindow:
    """Decide which times are real, and refuse the input if too many are in doubt.

    Args:
        source: The input's name, for messages.
        samples: What `sample_times` gave for each chunk of the input.
        dated: Whether the times are dates, and not steps of the user's own.
        given: The value of `--time-range`, which overrules the evidence.
        stored: Under `--append`, the range of the store's times.
    """
    rows = Counter[int]()
    for sample in samples:
        rows.update(sample)
    times = np.array(sorted(rows), np.int64)
    placeholders = _are_placeholders(times, dated)
    usual = times[~placeholders]
    if not len(times) or not (len(usual) or stored or given):
        return TimeWindow()
    span = stored or TimeRange(first=int(times[0]), last=int(times[-1]), dated=dated)
    suspects = placeholders | (dated & _are_lone_crowds(times, np.array([rows[time] for time in times]), stored))
    if given:
        first, last = sorted(read_time(time, "--time-range", span) for time in given)
        window = TimeWindow(first, last)
    elif stored:
        window = _grown(times, suspects, stored.first, stored.last, dated, min(len(usual), MANY_TIMES - 1))
    else:
        quarter = min(max(len(usual) // 4, 1), (len(usual) - 1) // 2)
        window = _grown(times, suspects, int(usual[quarter]), int(usual[-1 - quarter]), dated, len(usual))

    is_outside = window.apply(times) == UNKNOWN_TIME
    if not is_outside.any():
        return window
    listed = abridged([span.show(time) for time in times[is_outside].tolist()], MAX_TYPOS)
    typos = int(np.sum(is_outside & ~placeholders))
    if not given and (typos > max(MAX_TYPOS, MAX_TYPO_SHARE * len(usual)) or 0 < typos == len(usual)):
        others = "the store's times" if stored else "the other times"
        problem = f"the times {listed} lie far from {others}, and it is unclear whether they are real"
        raise InputError(f"{source}: {problem}. Correct them, or {_PASS_RANGE}.")
    cause = "lie outside --time-range" if given else f"look like placeholders or typos. To keep them, {_PASS_RANGE}"
    return TimeWindow(window.first, window.last, (f"Warning: these times count as blank: {listed}. They {cause}.",))
