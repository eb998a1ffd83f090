"""Hash keys, cells and whole rows. Stores keep these hashes, so no release may change them.

The hash of all of a row's cells is its identity, by which an append recognises a row that the store has. It does not
depend on the order of the columns or on the file's format. So 7 and "7.0" are the same cell, and so are a timestamp and
its ISO 8601 text.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distgp.formats.manifest import NO_TIME, TimeFormat
from distgp.tables.table import (
    NULLS,
    VECTOR,
    Table,
    as_written,
    blanked,
    is_list,
    is_numeric,
    matches,
    to_numbers,
    try_cast,
)
from distgp.tables.times import read_times

INTEGER = r"^(0|-?[1-9]\d{0,17})$"
_BLANKS = pa.array(["", "\\N", "NULL", "NaN", "nan", "NaT"])
_TRUE, _FALSE = (pa.array([word, word.title(), word.upper(), word[0]]) for word in ("true", "false"))
#: Digits that a float would not preserve: those with a leading zero, and more than it can hold.
_CODE = r"^[+-]?(0\d+|\d{16,})$"
_LIKE_NUMBER = r"^[-+]?\.?\d[\d.,]*([eE][-+]?\d+)?$"
_ISO = r"^\d{4}-\d\d-\d\d($|[ T]\d\d:)"


def read_keys(table: Table, column: str) -> pa.Array:
    """Return keys as int64 or strings, with null for a blank. "7.0" is 7, as tools write integers with gaps so.

    A key of several columns is named "a,b". Its cells are joined by "|", and it is blank if any of them is.
    """
    if parts := [part for part in table.parts(column) if part != column]:
        cells = (
            pc.replace_substring_regex(read_keys(table, part).cast(pa.string()), r"[|\\]", r"\\\0") for part in parts
        )
        return pc.binary_join_element_wise(*cells, "|")
    keys = table.ids(column)
    if keys.type == pa.int64():
        return keys
    keys = blanked(keys, pc.is_in(keys, NULLS))
    if pc.any(pc.match_substring(keys, ".0")).as_py():
        keys = pc.replace_substring_regex(keys, r"^(-?\d+)\.0+$", r"\1")
    return keys if table.typed else as_written(keys)


def splitmix(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's output function to uint64 values. Distinct values stay distinct."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def mix_hashes(hashes: np.ndarray, more: np.ndarray | int) -> np.ndarray:
    """Combine int64 hashes with further integers, element by element, into new int64 hashes."""
    golden = np.uint64(0x9E3779B97F4A7C15)
    return splitmix((hashes.view(np.uint64) + np.uint64(1)) * golden + np.asarray(more).astype(np.uint64)).view(
        np.int64
    )


def hash_keys(keys: pa.Array) -> np.ndarray:
    """Return an int64 hash of each key, which is the same for an integer and its digits. Blanks get any hash."""
    if keys.type == pa.int64():
        return mix_hashes(keys.fill_null(0).to_numpy(), 0)
    encoded = keys.fill_null("").dictionary_encode()
    words = encoded.dictionary
    is_integer = matches(words, INTEGER)
    hashes = np.empty(len(words), np.int64)
    hashes[is_integer] = hash_keys(words.filter(is_integer).cast(pa.int64()))
    hashes[~is_integer] = pd.util.hash_array(words.filter(~is_integer).to_numpy(False), categorize=False).view(np.int64)
    return hashes[encoded.indices.to_numpy()]


def _hash_numbers(values: np.ndarray) -> np.ndarray:
    """Hash floats. A whole number gets the hash of the integer, and NaN gets 0."""
    is_whole = (np.abs(values) < 2**63) & (values == np.round(values))
    bits = np.where(is_whole, np.where(is_whole, values, 0).astype(np.int64), values.view(np.int64))
    return np.where(np.isnan(values), 0, mix_hashes(bits, 0))


def _hash_times(cells: pa.Array) -> np.ndarray:
    times = read_times(Table.of("", pa.table({"time": cells})), "time", TimeFormat(), strict=False)
    return np.where(times == NO_TIME, 0, mix_hashes(times, 1))


def _hash_lists(lists: pa.Array, decimal: str | None) -> np.ndarray:
    """Hash lists. Fractions are rounded to float32, in which vectors are often saved, but whole numbers are not."""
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
    hashes = np.zeros(len(words), np.int64)
    if (is_number := matches(words, _LIKE_NUMBER) & ~matches(words, _CODE)).any():
        values, bad, ambiguous = to_numbers(words.filter(is_number), decimal)
        hashes[is_number] = np.where(bad | ambiguous, 0, _hash_numbers(values))
    if (is_date := matches(words, _ISO)).any():
        hashes[is_date] = _hash_times(words.filter(is_date))
    if (is_vector := matches(words, r"^\[") & matches(words, VECTOR)).any():
        spaced = pc.replace_substring_regex(words.filter(is_vector), r"[\[\](){},;]", " ")
        lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))
        numbers = pa.array(to_numbers(lists.flatten(), ".")[0])
        hashes[is_vector] = _hash_lists(pa.ListArray.from_arrays(lists.offsets, numbers), decimal)
    for value, spellings in enumerate((_FALSE, _TRUE)):
        hashes[np.asarray(pc.is_in(words, spellings))] = _hash_numbers(np.array([value], float))[0]
    hashes[hashes == 0] = hash_keys(words.filter(hashes == 0))
    return hashes


def _hash_uniform(cells: pa.Array, decimal: str | None) -> np.ndarray | None:
    """Return the hashes of `_hash_words` faster, for text that is all ISO 8601 or all numbers. Else return None."""
    if stamps := try_cast(cells, pa.timestamp("us")) or try_cast(cells, pa.timestamp("us", "UTC")):
        return _hash_times(stamps)
    if decimal == "," or not (numbers := try_cast(cells, pa.float64())):
        return None
    values = np.asarray(numbers)
    has_codes = matches(cells.filter(values == np.round(values)), _CODE).any()
    return None if has_codes or np.isfinite(values).sum() < len(cells) - cells.null_count else _hash_numbers(values)


def hash_cells(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """Return an int64 hash of each cell, and 0 for a blank. `decimal` is the file's decimal mark."""
    arrow_type = cells.type
    if is_list(arrow_type):
        return _hash_lists(cells, decimal)
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return _hash_times(cells)
    if pa.types.is_float64(arrow_type) or pa.types.is_boolean(arrow_type) or pa.types.is_null(arrow_type):
        return _hash_numbers(np.asarray(cells.cast(pa.float64())))
    if pa.types.is_nested(arrow_type) or "binary" in str(arrow_type) or isinstance(arrow_type, pa.BaseExtensionType):
        cells = pa.array([None if cell is None else repr(cell) for cell in cells.to_pylist()], pa.string())
    elif pa.types.is_integer(arrow_type):
        cells = as_written(cells)
    elif is_numeric(arrow_type):  # float32 and decimals count as they are printed.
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
