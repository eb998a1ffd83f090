"""Times and keys, as databases and people write them."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgp import InputError
from distgp.formats.manifest import NO_TIME
from distgp.tables.hashing import hash_keys, read_keys
from distgp.tables.reader import read_table
from distgp.tables.times import read_times, time_clues, time_format

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def micros(moment):
    return (moment - EPOCH) // timedelta(microseconds=1)


def table_of(folder, cells):
    pd.DataFrame({"id": range(len(cells)), "time": cells}).to_csv(folder / "rows.csv", index=False)
    return read_table(str(folder / "rows.csv"), "items")


def times_in(table):
    return read_times(table, "time", time_format([time_clues(table, "time")])).tolist()


SPELLINGS = {
    "ISO": lambda moment: moment.isoformat(),
    "Zulu": lambda moment: moment.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "no zone": lambda moment: moment.strftime("%Y-%m-%d %H:%M:%S"),
    "India": lambda moment: moment.astimezone(timezone(timedelta(hours=5.5))).isoformat(" "),
    "Postgres": lambda moment: moment.astimezone(timezone(timedelta(hours=-8))).strftime("%Y-%m-%d %H:%M:%S-08"),
    "BigQuery": lambda moment: moment.strftime("%Y-%m-%d %H:%M:%S UTC"),
    "German": lambda moment: moment.strftime("%d.%m.%Y %H:%M:%S"),
    "HTTP": lambda moment: moment.strftime("%a, %d %b %Y %H:%M:%S GMT"),
    "compact": lambda moment: moment.strftime("%Y%m%d%H%M%S"),
    "seconds": lambda moment: str(micros(moment) // 10**6),
    "seconds as floats": lambda moment: f"{micros(moment) // 10**6}.0",
    "milliseconds": lambda moment: str(micros(moment) // 10**3),
    "microseconds": lambda moment: str(micros(moment)),
}


@given(st.lists(st.integers(6 * 10**8, 2 * 10**9), min_size=1, max_size=4), st.sampled_from(list(SPELLINGS)))
def test_every_spelling_gives_the_same_time(tmp_path, seconds, spelling):
    moments = [EPOCH + timedelta(seconds=one) for one in seconds]
    cells = [*map(SPELLINGS[spelling], moments), "\\N"]
    assert times_in(table_of(tmp_path, cells)) == [*map(micros, moments), NO_TIME]


def test_one_row_settles_the_order_of_day_and_month(tmp_path):
    april, march = (micros(datetime(2024, *day, tzinfo=UTC)) for day in ((4, 3), (3, 4)))
    assert times_in(table_of(tmp_path, ["03/04/2024", "13/04/2024"]))[0] == april
    assert times_in(table_of(tmp_path, ["03/04/2024", "04/13/2024"]))[0] == march


def test_typed_columns():
    stamp = pd.Timestamp("2024-07-01 02:00", tz="Europe/Berlin")
    for cell in (stamp, stamp.tz_convert(None), stamp.date()):
        assert times_in(read_table(pd.DataFrame({"time": [cell]}), "items")) == [micros(stamp)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/04/2024", "05/06/2024"], "line 2.*whether the day or the month comes first"),
        (["2024-01-01", "13/04/24"], "line 3.*two digits"),
        (["2024-01-01", "soon"], "line 3.*soon.* cannot be read as a time"),
        (["2024-01-01", "2024-02-30"], "line 3.*cannot be read as a time"),
        (["2024-01-01", "2024-01-02 10:00 CST"], "line 3.*cannot be read as a time"),
        (["1700000000000", "1700000000"], "line 3.*finer unit"),
    ],
)
def test_what_is_unreadable_or_ambiguous_is_named(tmp_path, cells, message):
    with pytest.raises(InputError, match=f"rows.csv.*{message}"):
        times_in(table_of(tmp_path, cells))


def test_keys_as_floats_and_nulls(tmp_path):
    assert read_keys(table_of(tmp_path, ["7.0", "8", "\\N", "NULL"]), "time").to_pylist() == [7, 8, None, None]
    assert read_keys(table_of(tmp_path, ["007", "NA", "7.5"]), "time").to_pylist() == ["007", "NA", "7.5"]


def test_hashes_stay_as_saved_stores_have_them():
    """The first is SplitMix64's published first output for the seed 0."""
    assert hash_keys(pa.array([0, 7])).view(np.uint64)[0] == 0xE220A8397B1DCDAF
    assert hash_keys(pa.array(["7", "oslo"])).tolist() == [hash_keys(pa.array([7]))[0], -7870075177131407667]
