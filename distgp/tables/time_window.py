"""Tell real times from placeholders and typos, such as 9999-12-31, Unix time 0, or 2204 for 2024."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distgp.errors import InputError
from distgp.formats.schema import DAY, NO_TIME, SECOND, UNKNOWN_TIME, TimeRange
from distgp.tables.names import abridged
from distgp.tables.times import is_placeholder_number, read_time

YEAR = 365 * DAY
#: The days that programs and people write for "unknown" or "not yet". So are all before the first or after the last.
_PLACEHOLDER_DAYS = ["1753-01-01", "1800-01-01", "1899-12-30", "1900-01-01", "1904-01-01", "1970-01-01", "2038-01-19"]
_PLACEHOLDER_DAYS += ["2099-01-01", "2099-12-31", "2999-01-01"]
PLACEHOLDERS = np.array(_PLACEHOLDER_DAYS, "datetime64[us]").astype(np.int64)
#: A sample keeps this many of the earliest times, of the latest times, and of those between.
SAMPLED = 256
#: With this many distinct times, a pause of under a year that is longer than all the data is already suspect.
MANY_TIMES = 50
#: More times than this, and than this share of all, are too many to be typos.
MAX_TYPOS, MAX_TYPO_SHARE = 3, 0.1
#: So many rows on one instant make it a placeholder, if no other time lies within half a year and this many usual gaps.
MIN_CROWD, MIN_CROWD_GAPS = 10, 20
_WAY_OUT = "pass --time-range FIRST,LAST with the first and the last time that can be real"
#: From some of a chunk's distinct times to the number of rows that have each.
TimeSample = dict[int, int]


@dataclass(frozen=True)
class TimeWindow:
    """The times that count as real. All others count as blank."""

    first: int = NO_TIME + 1
    last: int = UNKNOWN_TIME
    #: Tells the user which times were left outside.
    notes: tuple[str, ...] = ()

    def apply(self, times: np.ndarray) -> np.ndarray:
        """Return the times that `read_times` gave, with `UNKNOWN_TIME` for those that are blank or outside the window."""
        return np.where((times >= self.first) & (times <= self.last), times, UNKNOWN_TIME)

    def span(self, samples: Sequence[TimeSample], dated: bool) -> TimeRange | None:
        """Return the range of the real times among some samples, or None if there are none."""
        real = [time for sample in samples for time in sample if self.first <= time <= self.last]
        return TimeRange(first=min(real), last=max(real), dated=dated) if real else None


def sample_times(times: np.ndarray) -> TimeSample:
    """Return a few hundred of the distinct times, among them the earliest and the latest."""
    times = np.sort(times[times != NO_TIME])
    distinct = times[np.diff(times, prepend=NO_TIME) > 0]  # many times faster than np.unique, which hashes
    chosen: np.ndarray = np.r_[distinct[:SAMPLED], distinct[:: len(distinct) // SAMPLED + 1], distinct[-SAMPLED:]]
    rows = np.searchsorted(times, chosen, "right") - np.searchsorted(times, chosen)
    return dict(zip(chosen.tolist(), rows.tolist(), strict=True))


def _are_placeholders(times: np.ndarray, dated: bool) -> np.ndarray:
    if not dated:
        return is_placeholder_number(times / SECOND)
    is_near = (np.abs(times[:, None] - PLACEHOLDERS) <= DAY).any(axis=1)  # a zone may have shifted it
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
        raise InputError(f"{source}: {problem}. Correct them, or {_WAY_OUT}.")
    cause = "lie outside --time-range" if given else f"look like placeholders or typos. To keep them, {_WAY_OUT}"
    return TimeWindow(window.first, window.last, (f"Warning: these times count as blank: {listed}. They {cause}.",))
