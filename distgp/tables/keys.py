"""Keys and categories as databases and spreadsheets write them, and their hashes, which no release may change."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distgp.tables.cells import as_written, blanked
from distgp.tables.table import Table

#: What databases write for no value. Other words, such as NA, may be keys.
_NULLS = pa.array(["", "\\N", "NULL"])
_INTEGER = r"^(0|-?[1-9]\d{0,17})$"


def read_keys(table: Table, column: str) -> pa.Array:
    """int64 or string, and null for a blank. "7.0" is 7, as which a column of numbers with gaps is often saved."""
    keys = table.ids(column)
    if keys.type == pa.int64():
        return keys
    keys = blanked(keys, pc.is_in(keys, _NULLS))
    if pc.any(pc.match_substring(keys, ".0")).as_py():
        keys = pc.replace_substring_regex(keys, r"^(-?\d+)\.0+$", r"\1")
    return keys if table.typed else as_written(keys)


def splitmix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on uint64. It gives no two values the same."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def mix_hashes(hashes: np.ndarray, more: np.ndarray | int) -> np.ndarray:
    """int64 hashes of both."""
    golden = np.uint64(0x9E3779B97F4A7C15)
    return splitmix((hashes.view(np.uint64) + np.uint64(1)) * golden + np.asarray(more).astype(np.uint64)).view(
        np.int64
    )


def hash_keys(keys: pa.Array) -> np.ndarray:
    """int64, the same for an integer and for its digits. Those of blanks mean nothing."""
    if keys.type == pa.int64():
        return mix_hashes(keys.fill_null(0).to_numpy(), 0)
    encoded = keys.fill_null("").dictionary_encode()
    words = encoded.dictionary
    is_integer = np.asarray(pc.match_substring_regex(words, _INTEGER))
    hashes = np.empty(len(words), np.int64)
    hashes[is_integer] = hash_keys(words.filter(is_integer).cast(pa.int64()))
    hashes[~is_integer] = pd.util.hash_array(words.filter(~is_integer).to_numpy(False), categorize=False).view(np.int64)
    return hashes[encoded.indices.to_numpy()]
