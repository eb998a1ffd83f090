"""Decide what a column holds, and read its cells as that type.

Schemas, node and edge tables, labels and items all ask `type_of`. A store saves the resulting `Column`, and reads every
later export by it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import DAY, NO_TIME, Column, ColumnType
from distgp.tables import dates, names
from distgp.tables.labels import split_lists
from distgp.tables.table import (
    AMBIGUOUS,
    VECTOR,
    Table,
    blanked,
    is_list,
    is_numeric,
    matches,
    mostly_match,
    to_numbers,
)
from distgp.tables.times import read_times, time_clues, time_format

#: A column of numbers may have this share of stray cells, or this many distinct words that contain digits.
MAX_STRAY_SHARE, MAX_STRAY_WORDS = 0.01, 5
#: Whole numbers beside words are codes, not amounts, if at most this many of them are distinct.
MAX_CODES = 12
#: A column of numbers remembers this many of the words that count as blank.
MAX_BLANK_WORDS = 100
#: No date is written as a smaller number than this.
MIN_DATE_NUMBER = 1e7
#: Text holds tags if at least this share of its cells look like lists. Fewer than this share of vectors may differ in
#: length.
MIN_TAGGED_SHARE = 0.05
#: Up to this many groups of digits with spaces between them are a code, such as a phone number, and no vector.
MAX_DIGIT_GROUPS = 6
#: The number of columns whose types a table's summary tells.
SUMMED_UP_COLUMNS = 200
#: What messages call the cells of each type.
PLURALS = {"number": "numbers", "category": "categories", "date": "dates", "vector": "vectors", "text": "text"}
PLURALS |= {"tags": "tags", "blank": "no values yet in"}
#: The cells, in lower case, that are blank in a column of any type.
NO_WORDS = pa.array(["", "nan", "null", "\\n", "<na>", "#n/a"])

_DIGIT = r"\d"
_LIST = r"\||^[\[{][^:]*[\]}]$"
#: The words that databases write for a boolean, with false and true in turn.
_TRUTH_WORDS = pa.array(["f", "t", "no", "yes", "n", "y"])


def without_blank_words(cells: pa.Array) -> pa.Array:
    """Return text with null in place of the `NO_WORDS`."""
    return blanked(cells, pc.is_in(pc.utf8_lower(cells), NO_WORDS))


def given_rows(table: Table, name: str) -> Table:
    """Return one column of a table, in the rows in which it is not blank."""
    cells = table.array(name)
    is_blank = (without_blank_words(cells) if cells.type == pa.string() else cells).is_null(nan_is_null=True)
    column = replace(table, data=pa.table({name: cells}))
    return column.take(np.flatnonzero(~np.asarray(is_blank))) if is_blank.true_count else column


def type_of(sample: Table, name: str, has_steps: bool = False) -> ColumnType | None:
    """Return what a column holds, judging by a sample of its rows, or None for a type that distgp cannot use.

    The file's own type comes first, except that numbers may still be dates. `has_steps` says that the input's times are
    plain numbers, so that small numbers may be too.
    """
    given = given_rows(sample, name)
    cells = given.array(name)
    if not len(cells):
        return "blank"
    if is_list(cells.type):
        return "vector" if _are_vectors(cells, name) else "tags" if _are_tags(cells) else None
    if pa.types.is_temporal(cells.type):
        return "date" if dates.date_format(given, name) else None
    if not (is_numeric(cells.type) or cells.type in (pa.bool_(), pa.string())):
        return None
    # DGL writes a vector as "2,1", which under another name would be 2.1.
    if names.is_vector_name(name) and sample.decimal != "," and mostly_match(cells, r"^[-\d.e]+(,[-\d.e]+)+$"):
        return "vector"
    numbers, is_word, _ = to_numbers(cells, sample.decimal)
    if (is_word.any() or (numbers >= MIN_DATE_NUMBER).any()) and dates.date_format(given, name):
        return "date"
    if _are_amounts(cells, numbers, is_word):
        if has_steps and dates.is_named_like_a_step(name):
            return "date"
        return "category" if _are_codes(sample, name, cells) else "number"
    if mostly_match(_unwrapped(cells), VECTOR) and _are_vectors(cells, name):
        return "vector"
    return "tags" if _are_tags(cells) else "category"


def _are_amounts(cells: pa.Array, numbers: np.ndarray, is_word: np.ndarray) -> bool:
    """Return whether cells are amounts, perhaps with words such as "pending" for blanks, rather than codes.

    Codes such as 1, 2 and "retired" have a few numbers that recur, and codes such as 101 and "101A" have many words.
    """
    numbers = numbers[np.isfinite(numbers)]
    if is_word.sum() <= MAX_STRAY_SHARE * len(numbers):
        return True
    distinct = len(np.unique(numbers))
    words = pc.unique(cells.filter(is_word))
    if mostly_match(words, _DIGIT) and len(words) > MAX_STRAY_WORDS:
        return False
    may_be_codes = not np.any(numbers % 1) and distinct < len(numbers)
    return distinct > max(2 * len(words), MAX_CODES) if may_be_codes else distinct > len(words)


def _are_codes(sample: Table, name: str, cells: pa.Array) -> bool:
    """Return whether numbers are marked as codes: by pandas, by being typed as strings, or by a leading zero."""
    if cells.type != pa.string():
        return pa.types.is_dictionary(sample.data[name].type)
    return bool((sample.typed or matches(cells, r"^0\d\d").any()) and matches(cells, r"^\d+$").all())


def _are_vectors(cells: pa.Array, name: str) -> bool:
    """Return whether cells are lists of numbers that are equally long, or that are meant to be by their name."""
    if is_list(cells.type) and not (is_numeric(cells.type.value_type) or cells.type.value_type == pa.bool_()):
        return False
    lengths = pc.list_value_length(_number_lists(cells)).to_numpy()
    width = np.bincount(lengths).argmax()
    if width > 1 and (names.find("x", [name]) or names.is_unnamed(name)):
        return True
    marks = r"[.,;\[({]" if width > 1 else r"[\[({]"
    is_marked = is_list(cells.type) or width > MAX_DIGIT_GROUPS or matches(cells, marks).any()
    return bool(width and is_marked and np.mean(lengths == width) > 1 - MIN_TAGGED_SHARE)


def _are_tags(cells: pa.Array) -> bool:
    """Return whether cells are lists of words or codes, such as "a|b" or "{a,b}", whose entries recur."""
    if is_list(cells.type):
        return cells.type.value_type in (pa.string(), pa.large_string()) or pa.types.is_integer(cells.type.value_type)
    if matches(cells, _LIST).mean() < MIN_TAGGED_SHARE:
        return False
    entries = tag_lists(pc.unique(cells)).flatten()
    return 0 < pc.count_distinct(entries).as_py() < len(entries)


def described(sample: Table, name: str, column_type: ColumnType) -> Column:
    """Return a column of a known type, with the width, the format or the blank words that a sample shows."""
    if not is_list(own_type := sample.array(name).type) and own_type != pa.string() and type_of(sample, name) is None:
        raise InputError(f'{sample.name}: column "{name}" holds {own_type}, which cannot be read. Have it ignored.')
    if column_type == "vector":
        lengths = pc.list_value_length(_number_lists(sample.array(name))).drop_null().to_numpy()
        return Column(name=name, type="vector", width=max(1, np.bincount(lengths, minlength=1).argmax()))
    if column_type == "date":
        return Column(name=name, type="date", format=time_format([time_clues(sample, name)]))
    if column_type != "number" or not (is_word := to_numbers(sample.array(name), sample.decimal)[1]).any():
        return Column(name=name, type=column_type)
    words = _strays(sample.array(name), is_word).drop_null()
    has_numbers = 2 * matches(words, _DIGIT).sum() < len(given_rows(sample, name).data)
    words = pc.unique(words if has_numbers else words.filter(~matches(words, _DIGIT)))
    return Column(name=name, type="number", blank_words=sorted(words.to_pylist())[:MAX_BLANK_WORDS])


def summary(table: Table, has_header: bool, declared: Mapping[str, str] | None = None) -> str:
    """Return a line for the user, such as `Read edges.csv, with a header. Numbers: "src". Dates: "day".`"""
    head = table.head()
    words = PLURALS | {"category": "text", "blank": "blanks"}
    columns: dict[str, list[str]] = {}
    for name in table.data.column_names[:SUMMED_UP_COLUMNS]:
        holds = (declared or {}).get(name) or type_of(head, name) or ""
        columns.setdefault(words.get(holds, "others"), []).append(name)
    how = "" if table.typed else f", {'with' if has_header else 'without'} a header"
    types = [f"{holds.capitalize()}: {names.listing(found)}." for holds, found in columns.items()]
    return " ".join([f"Read {table.name}{how}{', with decimal commas' * (table.decimal == ',')}.", *types])


def _unwrapped(cells: pa.Array) -> pa.Array:
    """Strip what Python prints around numbers, as in np.float64(0.5), tensor([0.5]) or array([0.5], dtype=f)."""
    if not pc.any(pc.match_substring(cells, ")")).as_py():
        return cells
    return pc.replace_substring_regex(cells, r"np\.\w+\(|^(tensor|array)\(|, dtype=[\w.]+|\)", "")


def _number_lists(cells: pa.Array) -> pa.Array:
    """Return cells as lists. Text is split at commas, semicolons and spaces."""
    if is_list(cells.type):
        return cells
    bare = pc.replace_substring(pc.replace_substring(_unwrapped(cells.cast(pa.string())), ",", " "), ";", " ")
    return pc.ascii_split_whitespace(pc.utf8_trim(bare, "[](){} \t\r\n"))


def tag_lists(cells: pa.Array, known: Collection[str] | None = None) -> pa.Array:
    """Return each cell as a list of tags. A comma separates tags unless it lies within one of the `known` ones."""
    if is_list(cells.type):
        return cells.cast(pa.list_(pa.string()))
    encoded = without_blank_words(cells.cast(pa.string())).fill_null("").dictionary_encode()
    return pa.array(split_lists(encoded.dictionary.to_pylist(), known), pa.list_(pa.string())).take(encoded.indices)


def _strays(cells: pa.Array, where: np.ndarray) -> pa.Array:
    """Return as text the cells that could not be read, and null for the others."""
    if not pa.types.is_string(cells.type):  # A typed value is no word, so a digit stands in for it.
        return blanked(pa.repeat("0", len(cells)), ~(where & np.asarray(cells.is_valid())))
    return blanked(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), ~where)


def indicators(lists: pa.Array, column: Column) -> np.ndarray:
    """Return the [rows, width] zeros and ones that say which of a column's words each list has.

    If the column is wider than its words, its last value marks all other words.
    """
    places = pc.index_in(lists.flatten(), pa.array(column.words, pa.string())).fill_null(len(column.words)).to_numpy()
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    block = np.zeros((len(lists), column.width), np.float32)
    block[rows[places < column.width], places[places < column.width]] = 1
    return block


@dataclass
class CellReader:
    """Reads cells as the types of their columns, and collects warnings about stray ones."""

    #: Whether a word among numbers is refused unless its column knows it, or has a `declared` type.
    is_strict: bool
    declared: Collection[str]
    #: How the user declares the column "{}" to hold numbers, for a message.
    declaration: str
    warnings: dict[str, str] = field(default_factory=dict)

    def values(self, table: Table, column: Column) -> np.ndarray:
        """Return the [rows, width] values of a column of numbers, dates, vectors or tags, with NaN for blanks."""
        if column.type == "vector":
            return _vectors(table, column)
        if column.type == "tags":
            return indicators(tag_lists(table.array(column.name), column.words), column)
        return (_days(table, column) if column.type == "date" else self._numbers(table, column))[:, None]

    def way_out(self, name: str) -> str:
        """Return the end of a message that refuses a cell among a column's numbers."""
        declaration = f", or {self.declaration.replace('{}', name)} to have such cells count as blank"
        return f"Correct it{declaration * (name not in self.declared)}."

    def blanked(self, table: Table, name: str, values: np.ndarray, is_stray: np.ndarray) -> np.ndarray:
        """Return a column's numbers with NaN for its stray cells, and warn of the first."""
        if not is_stray.any():
            return values
        row = int(is_stray.argmax())
        cell = str(table.data[name][row].as_py())[:40]
        warning = f'Warning: {table.place(row)}, column "{name}": "{cell}" is no number, so such cells count as blank.'
        self.warnings.setdefault(name, warning)
        return np.where(is_stray, np.nan, values)

    def _numbers(self, table: Table, column: Column) -> np.ndarray:
        """Read a column of numbers. A word among them is blank, unless it may be a value in a new spelling."""
        name = column.name
        cells = table.array(name)
        values, is_stray, ambiguous = to_numbers(cells, table.decimal)
        table.refuse(ambiguous, name, AMBIGUOUS)
        if not is_stray.any():
            return values
        words = _strays(cells, is_stray)
        is_unknown = is_stray & ~np.asarray(pc.is_in(words, pa.array(column.blank_words, pa.string())))
        truth = pc.index_in(words, _TRUTH_WORDS).fill_null(-1).to_numpy()
        if np.all(truth[is_unknown] >= 0) and np.isin(values[~np.isnan(values)], (0, 1)).all():
            return self.blanked(table, name, np.where(is_unknown, truth % 2, values), is_stray & ~is_unknown)
        is_declared = name in self.declared
        is_doubtful = is_unknown & matches(words, _DIGIT) if is_declared else is_unknown
        if (self.is_strict and not is_declared) or is_doubtful.sum() > np.isfinite(values).sum():
            table.refuse(is_doubtful, name, f"{{}} is not a number, but the column holds numbers. {self.way_out(name)}")
        return self.blanked(table, name, values, is_stray)


def _vectors(table: Table, column: Column) -> np.ndarray:
    """Return the [rows, width] values of a column of vectors, and refuse those of another length."""
    lists = _number_lists(table.array(column.name))
    values = lists.flatten()
    is_given = np.asarray(lists.is_valid())
    problem = f"{{}} does not have {column.width} values like the other rows."
    table.refuse(is_given & (pc.list_value_length(lists).fill_null(0).to_numpy() != column.width), column.name, problem)
    if pa.types.is_float32(values.type):
        numbers = np.asarray(values)
    else:
        numbers, bad, _ = to_numbers(values, ".")
        wrong = np.zeros(len(lists), bool)
        wrong[is_given] = bad.reshape(-1, column.width).any(axis=1)
        table.refuse(wrong, column.name, "{} is not a list of numbers. Correct it.")
    if is_given.all():
        return numbers.reshape(-1, column.width)
    block = np.full((len(lists), column.width), np.nan)
    block[is_given] = numbers.reshape(-1, column.width)
    return block


def _days(table: Table, column: Column) -> np.ndarray:
    """Return a column's dates as float32 days since 1970, rounded up so that none seems to pass early.

    A word such as "never" is blank, but an unreadable cell with digits is refused.
    """
    assert column.format
    times = read_times(table, column.name, column.format, strict=False)
    has_digits = matches(_strays(table.array(column.name), times == NO_TIME), _DIGIT)
    read_times(table.take(np.flatnonzero(has_digits)), column.name, column.format)
    exact = np.where(times == NO_TIME, np.nan, times / DAY)
    days = exact.astype(np.float32)
    return np.where(days < exact, np.nextafter(days, np.float32(np.inf)), days)
