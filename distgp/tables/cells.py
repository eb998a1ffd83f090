"""Read ids and numbers out of cells."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: What stands for "no value" among numbers. Among ids and class names these are ordinary words.
MISSING_WORDS = ["na", "n/a", "#n/a", "nan", "null", "none", "nil", "?", "-", "--", ".", "\\n", "<na>", "–", "—"]
_GAPS = "[ '’\u00a0\u202f]"
_STYLE = (
    r"^[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:{0}|{2})[0-9]{{3}})+)(?:{1}[0-9]*)?|{1}[0-9]+)(?:[eE][+-]?[0-9]+)?$"
)
#: Numbers written with each decimal mark. "1,234" and "1.234" match both.
NUMBER = {".": _STYLE.format(",", r"\.", _GAPS), ",": _STYLE.format(r"\.", ",", _GAPS)}
_POINT = re.compile(NUMBER["."])
_COMMA = re.compile(NUMBER[","])


def is_number(cell: str) -> bool:
    return bool(_POINT.match(cell) or _COMMA.match(cell))


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The decimal mark of a file with these cells, if they or its delimiter give it away."""
    marked = {cell for cell in cells if "." in cell or "," in cell}
    point = set(filter(_POINT.match, marked))
    comma = set(filter(_COMMA.match, marked))
    if point > comma:
        return "."
    if comma > point or (comma == point and delimiter == ";" and any("," in cell for cell in comma)):
        return ","
    return None


def as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with categories spelled out."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_large_string(column.type):
        column = column.cast(pa.string())
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """None if some value does not fit. Arrow words an error for every such value, so a few are tried first."""
    try:
        values[:32].cast(kind)
        return values.cast(kind)
    except pa.ArrowInvalid:
        return None


def as_written(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """int64 if every value is an integer that prints back identically, else string. Blanks stay null.

    Whole floats count as integers, and NaN as blank: that is what pandas makes of an integer column with gaps.
    """
    values = as_array(column)
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float64())
        values = pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_boolean(values.type):
        return pc.if_else(values, "True", "False")
    if not is_numeric(values.type):
        values = values.cast(pa.string())
    if (integers := _cast(values, pa.int64())) is None:
        return values.cast(pa.string())
    prints_back = is_numeric(values.type) or integers.cast(pa.string()).equals(values)
    return integers if prints_back else values


def to_numbers(values: pa.Array, decimal: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """float64 values with NaN for blanks, and masks of the cells that are no numbers and that are ambiguous.

    The column's own clear cells decide its decimal mark, or else `decimal` does.
    """
    nothing = np.zeros(len(values), bool)
    if is_numeric(values.type) or values.type in (pa.bool_(), pa.null()):
        return np.asarray(values.cast(pa.float64(), safe=False)), nothing, nothing
    if values.type != pa.string():
        return np.full(len(values), np.nan), np.asarray(values.is_valid()), nothing
    plain = None if decimal == "," else _cast(values, pa.float64())
    if plain is not None:
        return np.asarray(plain), nothing, nothing

    def matching(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))

    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(values)), "−", "-")
    text = pc.if_else(pc.is_in(text, pa.array(["", *MISSING_WORDS])), None, text)
    text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text))
    fits = {mark: matching(pattern) for mark, pattern in NUMBER.items()}
    if (fits["."] != fits[","]).any():
        decimal = max(fits, key=lambda mark: fits[mark].sum())
    ambiguous = fits["."] & matching(",") if decimal is None else nothing
    good = fits[decimal or "."] | matching("^[+-]?inf(inity)?$")
    bad = ~good & np.asarray(text.is_valid())
    thousands = r"\." if decimal == "," else ","
    text = pc.replace_substring_regex(pc.if_else(good, text, None), f"{_GAPS}|{thousands}", "")
    return np.asarray(pc.replace_substring(text, ",", ".").cast(pa.float64())), bad, ambiguous


def mostly_numbers(values: pa.Array, decimal: str | None) -> bool:
    """Whether a column is one of numbers, though it may have gaps and a few slips."""
    numbers, bad, _ = to_numbers(values, decimal)
    return bool(bad.sum() <= np.sum(~np.isnan(numbers)))


def lookalikes(words: Iterable[object], what: str) -> list[str]:
    """A warning, if two of the distinct `words` differ only in case, spacing, Unicode form or a final point."""
    seen: dict[str, str] = {}
    for word in words:
        if isinstance(word, str):
            folded = " ".join(unicodedata.normalize("NFKC", word).casefold().split())
            other = seen.setdefault(re.sub(r"(?<=\d)\.0+$|\.$", "", folded), word)
            if other != word:
                return [f"Warning: {what} {other[:40]!a} and {word[:40]!a} look alike, but are kept apart as typed."]
    return []
