"""The identity of a row: a hash of all its cells, by which an append knows a row that the store has already.

It does not depend on the order of the columns or on the file's format. So 7 and "7.0" are one cell, and so are a
timestamp and its ISO 8601 text. Stores keep these hashes, so no release may change them.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.formats.schema import NO_TIME, TimeFormat
from distgp.tables.cells import VECTOR, as_written, blanked, is_list, is_numeric, to_numbers, try_cast
from distgp.tables.keys import hash_keys, mix_hashes
from distgp.tables.table import Table
from distgp.tables.times import read_times

_BLANKS = pa.array(["", "\\N", "NULL", "NaN", "nan", "NaT"])
_TRUE, _FALSE = (pa.array([word, word.title(), word.upper(), word[0]]) for word in ("true", "false"))
#: Digits that a float would not give back: those with a leading zero, and more than it can hold.
_CODE = r"^[+-]?(0\d+|\d{16,})$"
_NUMBER = r"^[-+]?\.?\d[\d.,]*([eE][-+]?\d+)?$"
_ISO = r"^\d{4}-\d\d-\d\d($|[ T]\d\d:)"


def _hash_numbers(values: np.ndarray) -> np.ndarray:
    """A whole number has the hash of the integer, and a blank has 0."""
    is_whole = (np.abs(values) < 2**63) & (values == np.round(values))
    bits = np.where(is_whole, np.where(is_whole, values, 0).astype(np.int64), values.view(np.int64))
    return np.where(np.isnan(values), 0, mix_hashes(bits, 0))


def _hash_times(cells: pa.Array) -> np.ndarray:
    times = read_times(Table.of("", pa.table({"time": cells})), "time", TimeFormat(), strict=False)
    return np.where(times == NO_TIME, 0, mix_hashes(times, 1))


def _hash_lists(lists: pa.Array, decimal: str | None) -> np.ndarray:
    """Fractions count in float32, as which vectors are often saved. Whole numbers count exactly."""
    values = lists.flatten()
    if pa.types.is_floating(values.type):
        numbers = np.asarray(values.cast(pa.float64()))
        hashes = _hash_numbers(np.where(numbers == np.round(numbers), numbers, numbers.astype(np.float32)))
    else:
        hashes = hash_cells(values, decimal)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    starts = lengths.cumsum() - lengths
    sums = np.r_[0, mix_hashes(hashes, np.arange(len(hashes)) - starts.repeat(lengths)).cumsum()]
    return sums[starts + lengths] - sums[starts]


def _hash_words(words: pa.Array, decimal: str | None) -> np.ndarray:
    """Hash distinct cells of text. One that spells a number, a date or a vector gets the hash of its value."""

    def matching(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(words, pattern))

    hashes = np.zeros(len(words), np.int64)
    if (is_number := matching(_NUMBER) & ~matching(_CODE)).any():
        values, bad, ambiguous = to_numbers(words.filter(is_number), decimal)
        hashes[is_number] = np.where(bad | ambiguous, 0, _hash_numbers(values))
    if (is_date := matching(_ISO)).any():
        hashes[is_date] = _hash_times(words.filter(is_date))
    if (is_vector := matching(r"^\[") & matching(VECTOR)).any():
        spaced = pc.replace_substring_regex(words.filter(is_vector), r"[\[\](){},;]", " ")
        lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))
        numbers = pa.array(to_numbers(lists.flatten(), ".")[0])
        hashes[is_vector] = _hash_lists(pa.ListArray.from_arrays(lists.offsets, numbers), decimal)
    for value, spellings in enumerate((_FALSE, _TRUE)):
        hashes[np.asarray(pc.is_in(words, spellings))] = _hash_numbers(np.array([value], float))[0]
    hashes[hashes == 0] = hash_keys(words.filter(hashes == 0))
    return hashes


def _hash_uniform(cells: pa.Array, decimal: str | None) -> np.ndarray | None:
    """A faster way to the hashes of `_hash_words`, for text that is all ISO 8601 or all plain numbers."""
    if stamps := try_cast(cells, pa.timestamp("us")) or try_cast(cells, pa.timestamp("us", "UTC")):
        return _hash_times(stamps)
    if decimal == "," or not (numbers := try_cast(cells, pa.float64())):
        return None
    values = np.asarray(numbers)
    has_codes = pc.any(pc.match_substring_regex(cells.filter(values == np.round(values)), _CODE)).as_py()
    return None if has_codes or np.isfinite(values).sum() < len(cells) - cells.null_count else _hash_numbers(values)


def hash_cells(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """Return an int64 hash of each cell, and 0 for a blank. `decimal` is the file's decimal mark."""
    kind = cells.type
    if is_list(kind):
        return _hash_lists(cells, decimal)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _hash_times(cells)
    if pa.types.is_float64(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return _hash_numbers(np.asarray(cells.cast(pa.float64())))
    if pa.types.is_nested(kind) or "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType):
        cells = pa.array([None if cell is None else repr(cell) for cell in cells.to_pylist()], pa.string())
    elif pa.types.is_integer(kind):
        cells = as_written(cells)
    elif is_numeric(kind):  # float32 and decimals count as they are printed
        cells, decimal = cells.cast(pa.string()), "."
    else:
        cells = as_written(cells.cast(pa.string()))
    if cells.type == pa.int64():
        return np.where(cells.is_null(), 0, hash_keys(cells))
    if (hashes := _hash_uniform(cells, decimal)) is not None:
        return hashes
    encoded = blanked(cells, pc.is_in(cells, _BLANKS)).dictionary_encode()
    rows = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    return np.r_[_hash_words(encoded.dictionary, decimal), 0][rows]


def hash_rows(table: Table, columns: dict[str, str]) -> np.ndarray:
    """Return an int64 hash of each row's cells in some columns. `columns` gives each the name under which it counts."""
    hashes = np.zeros(len(table.data), np.int64)
    for column, name in columns.items():
        cells = hash_cells(table.array(column), table.decimal)
        hashes += np.where(cells == 0, 0, mix_hashes(cells, hash_keys(pa.array([name]))))
    return hashes


def hash_matrix(x: np.ndarray) -> np.ndarray:
    """Return an int64 hash of each row of stored features."""
    factors = mix_hashes(np.arange(x.shape[1]), 0) | 1
    return np.nan_to_num(x.astype(np.float32) + 0.0).view(np.int32) @ factors
