"""Recognise a column of dates, however it writes them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.formats.manifest import DAY, NO_TIME, SECOND, TimeFormat, TimeRange
from distgp.tables import names
from distgp.tables.table import DATE, MONTH, Table, is_numeric, mostly_match, to_numbers
from distgp.tables.times import USUAL_SECONDS, is_placeholder_number, read_times, time_clues, time_format

#: Words in a column's name which say that its date is updated later or marks an end, and so does not date its row.
_LATER = "last latest final updated update modified changed seen closed ended end until expires expiry expired deleted"
_LATER += " cancelled canceled churned left death died"
_BIRTH = "birth birthday birthdate born dob"
#: Further words that name a date.
_DATED = "date datetime time timestamp ts at on when day step created since joined placed signup login epoch unix"
_PERIODS = "year yr season fy quarter month week period cohort yyyy yyyymm ym"
#: Words in a column's name which say that its numbers are no dates, however much they look like them.
_AMOUNTS = "price cost amount total sum count salary income revenue balance spend score rating points weight size"
_NO_DATES = f"{_AMOUNTS} value seconds ms zip zipcode postcode postal code number"
_PART = rf"({MONTH}|q[1-4]|h[12]|w\d\d?|fy)"
_YEAR = r"(?:19|20)\d\d"
#: A month, a quarter or a week in words, such as Aug 2022, 08/2022, 2022Q3 or 2022-W31.
_PERIOD = rf"(?i)^({_PART}[-/, ']*{_YEAR}|{_YEAR}[-/ ]?{_PART}|{MONTH}-\d\d|\d\d?[-/]{_YEAR}|{_YEAR}[-/]\d\d?)$"
YEARS = (1800, 2100)
#: Excel's numbers for the days from 1970 to 2050.
EXCEL_DAYS = (25_569, 55_000)
#: Dates stand for whole weeks if at least this many all fall on one day of the week.
MIN_WEEKS = 5


class Periods(Config):
    """The years covered by a column that may hold coarse dates, such as years or quarters."""

    #: What the column holds, in words for a message.
    unit: str
    #: The first and the last year.
    first: int
    last: int
    #: Whether the column's name or text says that it holds dates. Otherwise its numbers only look like dates.
    is_certain: bool

    def may_tell_future(self, span: TimeRange) -> bool:
        """Return whether the column may hold dates that reach into the store's times, and so leak the future.

        Numbers that only look like dates count only if they all lie within the store's years.
        """
        if not span.dated:
            return self.is_certain
        first, last = np.array([span.first, span.last], "datetime64[us]").astype("datetime64[Y]").astype(int) + 1970
        return bool(self.last >= first if self.is_certain else first <= self.first and self.last <= last)


def _has_word(name: str, words: str) -> bool:
    return not set(words.split()).isdisjoint(names.words(name))


def _is_number(arrow_type: pa.DataType) -> bool:
    return is_numeric(arrow_type) and arrow_type != pa.float16()


def date_format(sample: Table, name: str) -> TimeFormat | None:
    """Return how a column writes its dates, or None if it holds none.

    Text counts if most of its distinct cells are dates, for one word such as "never" may fill most rows. Numbers count
    if they look like compact dates or Unix times.
    """
    cells = sample.array(name)
    is_stamp = pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
    if not (is_stamp or _is_number(cells.type) or cells.type == pa.string()) or cells.null_count == len(cells):
        return None
    distinct = Table.of(sample.name, pa.table({name: pc.unique(cells).drop_null()}))
    clues = time_clues(distinct, name)
    written = time_format([clues])
    if written.style == "dates":
        is_readable = 2 * np.sum(read_times(distinct, name, written, strict=False) != NO_TIME) > clues.dates
        return written if is_readable or mostly_match(distinct.array(name), DATE) else None
    if names.why_no_feature(name) == "looks like an id":
        return None
    values = to_numbers(distinct.array(name), sample.decimal)[0] / written.per_second
    values = values[values > 0]
    if written.style == "numbers" or not len(values):
        return None
    is_usual = (values > USUAL_SECONDS[0]) & (values < USUAL_SECONDS[1])
    if _has_word(name, f"{_DATED} {_LATER}") and names.words(name)[-1] not in _AMOUNTS.split():
        are_unix_times = is_usual.mean() >= 0.5
    else:  # Serial numbers of ten digits would lie close together.
        are_spread = is_usual.mean() >= 0.95 and np.ptp(values[is_usual]) > DAY / SECOND
        are_unix_times = are_spread and not _has_word(name, _NO_DATES)
    is_date = written.style == "compact" or are_unix_times or names.why_no_feature(name) == "looks like a date"
    return written if is_date else None


def is_named_like_a_step(name: str) -> bool:
    """Return whether a column's name marks it as a time, in input whose times are steps such as day 17."""
    words = names.words(name)
    is_moment = words[-1] in ("day", "step", "time", "when", "seen", "login", "active", "week", "month", "year")
    is_named = names.plain(name) in ("day", "step", "time", "when") or (is_moment and _has_word(name, _LATER))
    return is_named or names.why_no_feature(name) == "looks like a date"


def find_periods(sample: Table, name: str) -> Periods | None:
    """Return the years that a column covers if it may hold dates such as 2022, 202208, "Aug 2022" or Excel's 44774.

    A date of birth does not count, because it never changes and never dates an event.
    """
    cells = sample.array(name)
    is_id = names.why_no_feature(name) == "looks like an id" and not names_own_year(name)
    if is_id or is_birth_date(name) or not (_is_number(cells.type) or cells.type == pa.string()):
        return None
    distinct = pc.unique(cells).drop_null()
    if cells.type == pa.string() and (pc.mean(pc.match_substring_regex(distinct, _PERIOD)).as_py() or 0) >= 0.5:
        years = pc.extract_regex(distinct, f"(?P<year>{_YEAR})").drop_null().field("year").cast(pa.int64())
        first, last = pc.min(years).as_py() or YEARS[0], pc.max(years).as_py() or YEARS[1]
        return Periods(unit="periods", first=first, last=last, is_certain=True)
    values, is_word, _ = to_numbers(distinct, sample.decimal)
    values = values[np.isfinite(values) & (values > 0) & ~is_placeholder_number(values)]
    if len(values) < max(1, is_word.sum()):
        return None
    for unit, years in _as_years(values).items():
        words = f"{_DATED} {_LATER}" if unit == "numbered days" else f"{_DATED} {_LATER} {_PERIODS}"
        is_named = _has_word(name, words)
        is_year = (years >= YEARS[0]) & (years <= YEARS[1])
        if (is_year.mean() > 0.8 if is_named else is_year.all()) and not _names_no_date(name, unit):
            first, last = int(years[is_year].min()), int(years[is_year].max())
            return Periods(unit=unit, first=first, last=last, is_certain=is_named)
    return None


def may_tell_time(sample: Table, name: str) -> bool:
    """Return whether a column that holds no dates holds steps or periods, which beside timed edges could leak."""
    periods = None if names_own_year(name) else find_periods(sample, name)
    return bool(periods and periods.is_certain) or (is_named_like_a_step(name) and sample.holds_numbers(name))


def _names_no_date(name: str, unit: str) -> bool:
    """Return whether a name is that of an amount or a code, such as "last_price", but not "price_year"."""
    ends_like_date = names.words(name)[-1] in ("date", "year" if unit == "years" else "day")
    return _has_word(name, "per") or (_has_word(name, _NO_DATES) and not ends_like_date)


def _as_years(values: np.ndarray) -> dict[str, np.ndarray]:
    """Return the year of each number under each way of reading it, and 0 where it cannot be read so."""
    is_whole = values % 1 == 0
    is_excel_day = (values > EXCEL_DAYS[0]) & (values < EXCEL_DAYS[1])
    return {
        "years": values * is_whole,
        "quarters": values // 10 * np.isin(values % 10, range(1, 5)),
        "months or weeks": values // 100 * np.isin(values % 100, range(1, 54)),
        "numbered days": (1900 + (values - 1) // 365.25) * is_excel_day,
    }


def names_own_year(name: str) -> bool:
    """Return whether a column's name, such as "year" or "season", says that it holds its own row's year."""
    return names.plain(name).removesuffix("id") in ("year", "yr", "season")


def coarse_unit(sample: Table, name: str, written: TimeFormat) -> str | None:
    """Return "months" or "weeks" if a column's dates all stand at the start of such a period, as 2022-08 does."""
    times = read_times(sample, name, written, strict=False)
    times = np.unique(times[times != NO_TIME])
    if written.style == "numbers" or not len(times) or np.any(times % DAY):
        return None
    days = times.astype("datetime64[us]")
    if np.all(days == days.astype("datetime64[M]")):
        return "months"
    return "weeks" if len(times) >= MIN_WEEKS and not np.any(np.diff(times) % (7 * DAY)) else None


def is_birth_date(name: str) -> bool:
    return _has_word(name, _BIRTH)


def may_be_row_time(sample: Table, name: str, written: TimeFormat) -> bool:
    """Return whether a column of dates may be taken for the times of its rows, without being named as such."""
    is_clear = written.style in ("dates", "compact") or _has_word(name, _DATED)
    is_filled = 2 * np.sum(read_times(sample, name, written, strict=False) != NO_TIME) > len(sample.data)
    return bool(is_clear and is_filled and not _has_word(name, _LATER) and not names.plain(name).startswith("last"))
