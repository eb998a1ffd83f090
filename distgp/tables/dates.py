"""Recognise a column of dates, however it spells them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.store.schema import ALWAYS, DAY, SECOND, TimeFormat
from distgp.tables import names
from distgp.tables.cells import DATE, is_numeric, mostly_match, to_numbers
from distgp.tables.table import Table
from distgp.tables.times import USUAL_SECONDS, read_times, time_clues, time_format

#: Words in a column's name which say that its date moves, or marks an end. It is not when its row came to be.
_LATER = "last latest final updated update modified changed seen closed ended end until expires expiry expired deleted"
_LATER += " cancelled canceled churned left death died"
_BIRTH = "birth birthday birthdate born dob"
#: Further words that name a date.
_DATED = "date datetime time timestamp ts at on when day step created since joined placed signup login epoch unix"
YEARS = (1800, 2100)


def _has_word(name: str, words: str) -> bool:
    return not set(words.split()).isdisjoint(names.words(name))


def date_format(sample: Table, name: str) -> TimeFormat | None:
    """Return how a column writes its dates, or None if it holds none.

    Text counts if most of its distinct cells are dates, for one word such as "never" may fill most rows. Numbers count
    if they look like compact dates or Unix times, and so do the years in a column with a name such as "last_season".
    """
    cells = sample.array(name)
    is_stamp = pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
    is_number = is_numeric(cells.type) and cells.type != pa.float16()
    if not (is_stamp or is_number or cells.type == pa.string()) or cells.null_count == len(cells):
        return None
    distinct = Table.of(sample.name, pa.table({name: pc.unique(cells).drop_null()}))
    clues = time_clues(distinct, name)
    written = time_format([clues])
    if written.style == "dates":
        is_readable = 2 * np.sum(read_times(distinct, name, written, strict=False) != ALWAYS) > clues.dates
        return written if is_readable or mostly_match(distinct.array(name), DATE) else None
    if names.bookkeeping(name) == "looks like an id":
        return None
    values = to_numbers(distinct.array(name), sample.decimal)[0] / written.per_second
    values = values[values > 0]
    if written.style == "numbers" or not len(values):
        are_years = len(values) and np.mean((values >= YEARS[0]) & (values <= YEARS[1]) & (values % 1 == 0)) > 0.8
        return written if are_years and _has_word(name, _LATER) else None
    is_usual = (values > USUAL_SECONDS[0]) & (values < USUAL_SECONDS[1])
    if _has_word(name, f"{_DATED} {_LATER}"):
        are_unix_times = is_usual.mean() >= 0.5
    else:  # serial numbers of ten digits lie close together
        are_unix_times = is_usual.mean() >= 0.95 and np.ptp(values[is_usual]) > DAY / SECOND
    is_date = written.style == "compact" or are_unix_times or names.bookkeeping(name) == "looks like a date"
    return written if is_date else None


def is_named_like_a_step(name: str) -> bool:
    """Whether a column of small numbers is a date, in input whose times are steps such as day 17."""
    words = names.words(name)
    is_moment = words[-1] in ("day", "step", "time", "when", "seen", "login", "active", "week", "month", "year")
    is_named = names.plain(name) in ("day", "step", "time", "when") or (is_moment and _has_word(name, _LATER))
    return is_named or names.bookkeeping(name) == "looks like a date"


def holds_years(sample: Table, name: str) -> bool:
    """Return whether a column has the years in which its rows lie, under a name such as "year" or "season"."""
    if names.plain(name).removesuffix("id") not in ("year", "yr", "season") or sample.type_of(name) != "numbers":
        return False
    values = to_numbers(sample.array(name), sample.decimal)[0]
    return bool(YEARS[0] <= np.nanmedian(values) <= YEARS[1])


def is_birth_date(name: str) -> bool:
    return _has_word(name, _BIRTH)


def may_be_row_time(sample: Table, name: str, written: TimeFormat) -> bool:
    """Whether a column of dates can be taken for the time at which its rows came to be, without being told so."""
    is_clear = written.style in ("dates", "compact") or _has_word(name, _DATED)
    is_filled = 2 * np.sum(read_times(sample, name, written, strict=False) != ALWAYS) > len(sample.data)
    return bool(is_clear and is_filled and not _has_word(name, _LATER) and not names.plain(name).startswith("last"))
