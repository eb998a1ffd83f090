"""Keep ids whole on their way through a spreadsheet, which drops zeros, rounds long numbers and sees dates.

A column `NAME` that is at risk is written a second time as `exact_NAME`, with a mark in front that makes it text.
"""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

EXACT = "exact_"
MARK = "_"
#: What a spreadsheet saves as it was: whole numbers that it shows in full, and words.
_SAFE = r"^(0|-?[1-9]\d{0,10}|\pL.*\S|\pL)$"
#: Among words, those that it takes for dates or truth values.
_CONVERTED = r"(?i)^(true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*[ ./-]*\d.*)$"


def with_exact_copies(data: pa.Table, columns: Iterable[str]) -> pa.Table:
    for name in columns:
        text = data[name].cast(pa.string())
        is_safe = pc.and_not(pc.match_substring_regex(text, _SAFE), pc.match_substring_regex(text, _CONVERTED))
        if not pc.all(is_safe, min_count=0).as_py():
            data = data.append_column(EXACT + name, pc.binary_join_element_wise(MARK, text, ""))
    return data


def restored(data: pa.Table) -> pa.Table:
    """Each column from its exact copy, which is dropped. A row that was added without a copy keeps its own cell."""
    for name in {name.removeprefix(EXACT) for name in data.column_names if name.startswith(EXACT)}:
        if name not in data.column_names:
            continue
        copy = data[EXACT + name].cast(pa.string())
        if pc.all(pc.starts_with(copy, MARK), min_count=0).as_py():
            cells = pc.coalesce(pc.utf8_slice_codeunits(copy, len(MARK)), data[name].cast(pa.string()))
            data = data.set_column(data.column_names.index(name), name, cells).drop_columns(EXACT + name)
    return data
