"""Read ids and numbers out of cells."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.tables.limits import MAX_FEATURES

#: What stands for "no value" among numbers. Among ids and class names these are ordinary words.
MISSING_WORDS = ["na", "n/a", "#n/a", "nan", "null", "none", "nil", "?", "-", "--", ".", "\\n", "<na>", "–", "—"]
_GAPS = "[ '’\u00a0\u202f]"
_STYLE = (
    r"^[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:{0}|{2})[0-9]{{3}})+)(?:{1}[0-9]*)?|{1}[0-9]+)(?:[eE][+-]?[0-9]+)?$"
)
#: Numbers written with each decimal mark. "1,234" and "1.234" match both.
NUMBER = {".": _STYLE.format(",", r"\.", _GAPS), ",": _STYLE.format(r"\.", ",", _GAPS)}
_UNIT = r"^([+-]?)[$€£¥]\s*|[\s\pZ]*[$€£¥%]$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"[12]\d{3}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.][12]\d{3}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|\d\d?\.?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
)
_VALUE = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?[0-9]+)?|nan|NaN)"
VECTOR = rf"^[\s\[({{]*{_VALUE}([\s,;]+{_VALUE})*[\s,\])}}]*$"
#: A day, and perhaps a time of it.
DATE = rf"(?i)^({_DAY})([ T,]+\d\d?:\d\d.*)?$"
#: So many ids are searched for one that an unknown id may mean.
NEAR_IDS = 1 << 21
#: This share of a column's numbers may be slips of any kind, and this many distinct words may look like codes.
MAX_STRAY_SHARE, MAX_STRAY_WORDS = 0.01, 5
#: Up to this many distinct whole numbers beside words are codes.
MAX_CODES = 12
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


def blanked(cells: pa.Array, where: pa.Array | np.ndarray) -> pa.Array:
    """Null where that holds. Given a plain None, Arrow 23 garbles the strings of a sliced array."""
    return pc.if_else(where, pa.nulls(len(cells), cells.type), cells)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def try_cast(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """None if some value does not fit. Arrow words an error for every such value, so a few are tried first."""
    try:
        values[:32].cast(kind)
        return values.cast(kind)
    except pa.ArrowInvalid:
        return None


def spark_vectors(column: pa.ChunkedArray) -> pa.Array:
    """Spark's dense and sparse vectors as lists."""
    _, sizes, indices, values = as_array(column).flatten()
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    is_sparse = np.asarray(indices.is_valid())
    offsets = np.r_[0, np.cumsum(np.where(is_sparse, sizes.fill_null(0), counts).clip(0, MAX_FEATURES + 1))]
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    places[np.repeat(is_sparse, counts)] = indices.flatten()
    dense = np.zeros(offsets[-1], np.float32)
    dense[places + np.repeat(offsets[:-1], counts)] = values.flatten()
    return pa.LargeListArray.from_arrays(offsets, dense, mask=values.is_null())


def as_written(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """int64 if every value is an integer that prints back identically, else string. Blanks stay null.

    Whole floats count as integers, and NaN as blank: that is what pandas makes of an integer column with gaps.
    """
    values = as_array(column)
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float64())
        values = blanked(values, pc.is_nan(values))
    if pa.types.is_boolean(values.type):
        return pc.if_else(values, "True", "False")
    if not is_numeric(values.type):
        values = values.cast(pa.string())
    if (integers := try_cast(values, pa.int64())) is None:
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
    plain = None if decimal == "," else try_cast(values, pa.float64())
    if plain is not None:
        return np.asarray(plain), nothing, nothing

    def matching(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))

    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(values)), "−", "-")
    text = blanked(text, pc.is_in(text, pa.array(["", *MISSING_WORDS])))
    text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text))
    scale = np.where(matching("%$"), 100, 1)
    text = pc.replace_substring_regex(text, _UNIT, r"\1")
    fits = {mark: matching(pattern) for mark, pattern in NUMBER.items()}
    if (fits["."] != fits[","]).any():
        decimal = max(fits, key=lambda mark: fits[mark].sum())
    ambiguous = fits["."] & matching(",") if decimal is None else nothing
    good = fits[decimal or "."] | matching("^[+-]?inf(inity)?$")
    bad = ~good & np.asarray(text.is_valid())
    thousands = r"\." if decimal == "," else ","
    text = pc.replace_substring_regex(blanked(text, ~good), f"{_GAPS}|{thousands}", "")
    text = pc.replace_substring(text, ",", ".")
    numbers = try_cast(text, pa.float64()) or text.fill_null("nan").to_pylist()  # Arrow refuses what overflows.
    return np.asarray(numbers, np.float64) / scale, bad, ambiguous


def mostly_numbers(values: pa.Array, decimal: str | None) -> bool:
    """Whether a column is one of numbers, though it may have gaps and a few slips."""
    numbers, bad, _ = to_numbers(values, decimal)
    return bool(bad.sum() <= np.sum(~np.isnan(numbers)))


def holds_amounts(values: pa.Array, decimal: str | None) -> bool:
    """Whether a column holds numbers with perhaps some words for a blank, such as "pending", and not codes.

    Codes such as 1, 2 and "retired" have few distinct numbers, and codes such as 101 and "101A" have many words.
    """
    if is_list(values.type):
        return False
    numbers, is_word, _ = to_numbers(values, decimal)
    if is_word.sum() <= MAX_STRAY_SHARE * np.isfinite(numbers).sum():
        return True
    distinct = len(np.unique(numbers[np.isfinite(numbers)]))
    words = pc.unique(values.filter(is_word))
    if mostly_match(words, r"\d") and len(words) > MAX_STRAY_WORDS:
        return False
    return distinct > 2 * len(words) and (distinct > MAX_CODES or bool(np.any(numbers % 1 > 0)))


def mostly_match(values: pa.Array, pattern: str) -> bool:
    return pa.types.is_string(values.type) and (pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0) > 0.5


def unwrapped(cells: pa.Array) -> pa.Array:
    """Without what Python prints around numbers: np.float64(0.5), tensor([0.5]) or array([0.5], dtype=float32)."""
    has_brackets = pc.any(pc.match_substring(cells, ")")).as_py()
    return (
        pc.replace_substring_regex(cells, r"np\.\w+\(|^(tensor|array)\(|, dtype=[\w.]+|\)", "")
        if has_brackets
        else cells
    )


def _folded(words: pa.Array) -> pa.Array:
    """Without case, spacing, Unicode form, a final point, or the zeros that do not change a number."""
    text = pc.utf8_lower(pc.utf8_normalize(words.cast(pa.string()), "NFKC"))
    return pc.replace_substring_regex(text, r"^0*(\d+)(?:\.0*(?:e\+00)?)?$|\s|\.$", r"\1")


def near_match(word: object, known: pa.Array) -> str:
    """For a message: what among `known` differs from `word` only in its spelling."""
    at = pc.index(_folded(known[:NEAR_IDS]), _folded(pa.array([str(word)]))[0]).as_py()
    is_near = at >= 0 and str(known[at].as_py()) != str(word)
    return f' There is "{known[at].as_py()}", and ids are compared exactly as typed.' if is_near else ""


def lookalikes(words: Sequence[object], what: str) -> list[str]:
    """A warning, if two of the distinct `words` differ only in their spelling."""
    texts = [word for word in words if isinstance(word, str)]
    seen: dict[str, str] = {}
    for word, folded in zip(texts, _folded(pa.array(texts, pa.string())).to_pylist(), strict=True):
        if (other := seen.setdefault(folded, word)) != word:
            return [f"Warning: {what} {other[:40]!a} and {word[:40]!a} look alike, but are kept apart as typed."]
    return []
