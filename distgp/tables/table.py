"""Rows of a user's table, and the ids and numbers in their cells."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.tables import names
from distgp.tables.limits import MAX_FEATURES

#: The words that stand for "no value" among numbers. Among ids and class names they are ordinary words.
MISSING_WORDS = ["na", "n/a", "#n/a", "nan", "null", "none", "nil", "?", "-", "--", ".", "\\n", "<na>", "–", "—"]
#: The cells that databases write for a blank key or label. Other words, such as NA, may be real ones.
NULLS = pa.array(["", "\\N", "NULL"])
_GAPS = "[ '’\u00a0\u202f]"
_STYLE = (
    r"^[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:{0}|{2})[0-9]{{3}})+)(?:{1}[0-9]*)?|{1}[0-9]+)(?:[eE][+-]?[0-9]+)?$"
)
#: The pattern of a number for each decimal mark. "1,234" and "1.234" match both.
NUMBER = {".": _STYLE.format(",", r"\.", _GAPS), ",": _STYLE.format(r"\.", ",", _GAPS)}
#: In place of a decimal mark, this says that even a point may separate thousands.
UNCLEAR = "?"
AMBIGUOUS = "the comma or point in {} could be a decimal mark or a thousands separator. Write it without the latter."
_UNIT = r"^([+-]?)[$€£¥]\s*|[\s\pZ]*[$€£¥%]$"
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"[12]\d{3}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.][12]\d{3}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|\d\d?\.?[- ]{MONTH}[- ]\d{{2,4}}|{MONTH} \d\d?,? \d{{4}}"
)
_VALUE = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?[0-9]+)?|nan|NaN)"
VECTOR = rf"^[\s\[({{]*{_VALUE}([\s,;]+{_VALUE})*[\s,\])}}]*$"
#: The pattern of a date, with or without a time of day.
DATE = rf"(?i)^({_DAY})([ T,]+\d\d?:\d\d.*)?$"
#: The number of known ids that are searched for one that an unknown id may be a misspelling of.
NEAR_IDS = 1 << 21
_POINT = re.compile(NUMBER["."])
_COMMA = re.compile(NUMBER[","])
#: The number of rows by which a column is judged where no sample of the whole table is at hand.
HEAD_ROWS = 1000


def is_number(cell: str) -> bool:
    return bool(_POINT.match(cell) or _COMMA.match(cell))


def decimal_mark(cells: Iterable[str], delimiter: str, earlier: str | None = None) -> str | None:
    """Return the decimal mark of a file with these cells, or None if nothing shows it.

    The cells decide first, and then the mark of an `earlier` file. Semicolons go with decimal commas, so beside them a
    point before three digits is `UNCLEAR`.
    """
    marked = {cell for cell in cells if "." in cell or "," in cell}
    point = set(filter(_POINT.match, marked))
    comma = set(filter(_COMMA.match, marked))
    if point > comma or comma > point:
        return "." if point > comma else ","
    if earlier == "." or (earlier == "," and delimiter != ","):
        return earlier
    if comma and comma == point and delimiter == ";":
        return "," if any("," in cell for cell in comma) else UNCLEAR
    return None


def as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, with dictionary encoding undone."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_large_string(column.type):
        column = column.cast(pa.string())
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def blanked(cells: pa.Array, where: pa.Array | np.ndarray) -> pa.Array:
    """Return the cells with null where the mask holds. With a plain None, Arrow 23 garbles sliced strings."""
    return pc.if_else(where, pa.nulls(len(cells), cells.type), cells)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the text cells in which a regular expression is found. A blank never matches."""
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def is_list(arrow_type: pa.DataType) -> bool:
    return pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)


def is_numeric(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type)


def try_cast(values: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    """Cast values, or return None if one does not fit. A few are tried first, because failures are slow."""
    try:
        values[:32].cast(arrow_type)
        return values.cast(arrow_type)
    except pa.ArrowInvalid:
        return None


def spark_vectors(column: pa.ChunkedArray) -> pa.Array:
    """Return Spark's dense and sparse vectors as lists."""
    _, sizes, indices, values = as_array(column).flatten()
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    is_sparse = np.asarray(indices.is_valid())
    offsets = np.r_[0, np.cumsum(np.where(is_sparse, sizes.fill_null(0), counts).clip(0, MAX_FEATURES + 1))]
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    places[np.repeat(is_sparse, counts)] = indices.flatten()
    dense = np.zeros(offsets[-1], np.float32)
    dense[places + np.repeat(offsets[:-1], counts)] = values.flatten()
    return pa.LargeListArray.from_arrays(offsets, dense, mask=values.is_null())


def uuid_strings(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return cells of 16 bytes in the usual spelling of a UUID."""
    return pa.array([cell and str(UUID(bytes=cell)) for cell in column.cast(pa.binary(16)).to_pylist()], pa.string())


def as_written(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as int64 if every value is an integer that prints back identically, and else as strings.

    Blanks stay null. Whole floats count as integers and NaN as blank, because pandas turns an integer column with gaps
    into floats.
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
    """Read cells as numbers. The column's clear cells decide its decimal mark, or else `decimal` does.

    Returns:
        The float64 values with NaN for blanks, a mask of the cells that are no numbers, and a mask of those whose comma
        or point is ambiguous.
    """
    nothing = np.zeros(len(values), bool)
    if is_numeric(values.type) or values.type in (pa.bool_(), pa.null()):
        return np.asarray(values.cast(pa.float64(), safe=False)), nothing, nothing
    if values.type != pa.string():
        return np.full(len(values), np.nan), np.asarray(values.is_valid()), nothing
    plain = None if decimal in (",", UNCLEAR) else try_cast(values, pa.float64())
    if plain is not None:
        return np.asarray(plain), nothing, nothing

    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(values)), "−", "-")
    text = blanked(text, pc.is_in(text, pa.array(["", *MISSING_WORDS])))
    text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text))
    scale = np.where(matches(text, "%$"), 100, 1)
    text = pc.replace_substring_regex(text, _UNIT, r"\1")
    fits = {mark: matches(text, pattern) for mark, pattern in NUMBER.items()}
    if (fits["."] != fits[","]).any():
        decimal = max(fits, key=lambda mark: fits[mark].sum())
    ambiguous = nothing if decimal in NUMBER else fits["."] & matches(text, "[,.]" if decimal else ",")
    good = fits["," if decimal == "," else "."] | matches(text, "^[+-]?inf(inity)?$")
    bad = ~good & np.asarray(text.is_valid())
    thousands = r"\." if decimal == "," else ","
    text = pc.replace_substring_regex(blanked(text, ~good), f"{_GAPS}|{thousands}", "")
    text = pc.replace_substring(text, ",", ".")
    numbers = try_cast(text, pa.float64()) or text.fill_null("nan").to_pylist()  # Arrow refuses what overflows.
    return np.asarray(numbers, np.float64) / scale, bad, ambiguous


def mostly_numbers(values: pa.Array, decimal: str | None) -> bool:
    """Return whether a column has at least as many numbers as other cells, blanks aside."""
    numbers, bad, _ = to_numbers(values, decimal)
    return bool(bad.sum() <= np.sum(~np.isnan(numbers)))


def mostly_match(values: pa.Array, pattern: str) -> bool:
    """Return whether a column is text, and more than half of its cells match a regular expression."""
    return pa.types.is_string(values.type) and (pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0) > 0.5


def _folded(words: pa.Array) -> pa.Array:
    """Strip words of case, spacing, Unicode form, a final point, and zeros that do not change a number."""
    text = pc.utf8_lower(pc.utf8_normalize(words.cast(pa.string()), "NFKC"))
    return pc.replace_substring_regex(text, r"^0*(\d+)(?:\.0*(?:e\+00)?)?$|\s|\.$", r"\1")


def near_match(word: object, known: pa.Array) -> str:
    """Return a sentence that names an id among `known` which differs from `word` only in spelling, or ""."""
    at = pc.index(_folded(known[:NEAR_IDS]), _folded(pa.array([str(word)]))[0]).as_py()
    is_near = at >= 0 and str(known[at].as_py()) != str(word)
    return f' There is "{known[at].as_py()}", and ids are compared exactly as typed.' if is_near else ""


def lookalikes(words: Sequence[object], what: str) -> list[str]:
    """Return a warning if two of the distinct `words` differ only in their spelling."""
    texts = [word for word in words if isinstance(word, str)]
    seen: dict[str, str] = {}
    for word, folded in zip(texts, _folded(pa.array(texts, pa.string())).to_pylist(), strict=True):
        if (other := seen.setdefault(folded, word)) != word:
            return [f"Warning: {what} {other[:40]!a} and {word[:40]!a} look alike, but are kept apart as typed."]
    return []


@dataclass(frozen=True)
class Table:
    """Rows of a user's table that know their file and line. Cells of text files are strings, and blanks are null."""

    name: str
    data: pa.Table
    #: Each row's line in its file, or its row number in a typed source.
    lines: np.ndarray
    #: For each file, its first row in this table, and the words "FILE line" or "FILE row".
    origins: tuple[tuple[int, str], ...]
    has_header: bool = True
    #: Whether the source has column types, as Parquet does and CSV does not.
    typed: bool = True
    decimal: str | None = None
    warning: str | None = None

    @staticmethod
    def of(name: str, data: pa.Table, first_row: int = 1) -> "Table":
        """Wrap an Arrow table whose rows are numbered from `first_row`."""
        return Table(name, data, np.arange(first_row, first_row + len(data)), ((0, f"{name} row"),))

    def find(self, role: str) -> str | None:
        """Return the column that has one of the usual names for a role such as "id", "src" or "label"."""
        return names.find(role, self.data.column_names)

    def parts(self, name: str) -> list[str]:
        """Return the columns that a name stands for. That is one column, or several if the name is "a,b"."""
        return [name] if name in self.data.column_names else name.split(",")

    def place(self, row: int) -> str:
        """Return where a row came from, such as "labels.csv line 12"."""
        return f"{next(text for first, text in reversed(self.origins) if first <= row)} {self.lines[row]}"

    def refuse(self, wrong: np.ndarray, column: str, problem: str) -> None:
        """Raise an `InputError` for the first row where `wrong` holds. "{}" in `problem` stands for its cell."""
        if wrong.any():
            row = int(wrong.argmax())
            cells = [self.data[part][row].as_py() for part in self.parts(column)]
            shown = "a blank" if None in cells else f'"{"|".join(map(str, cells))[:60]}"'
            raise InputError(f'{self.place(row)}, column "{column}": {problem.replace("{}", shown, 1)}')

    def array(self, column: str) -> pa.Array:
        return as_array(self.data[column])

    def numbers(self, column: str) -> np.ndarray:
        """Return a column as float64 with NaN for blanks, and refuse cells that are no clear numbers."""
        values, bad, ambiguous = to_numbers(self.array(column), self.decimal)
        self.refuse(bad, column, "{} is not a number written like the others. Correct it.")
        self.refuse(ambiguous, column, AMBIGUOUS)
        return values

    def written(self, column: str) -> pa.Array:
        """Return a column of ids or labels as int64 or strings. Strings of a typed source stay strings."""
        values = self.array(column)
        try:
            return values if self.typed and pa.types.is_string(values.type) else as_written(values)
        except pa.ArrowException:
            raise InputError(
                f'{self.name}: column "{column}" holds {values.type}, but ids and labels are integers or strings.'
            ) from None

    def ids(self, column: str) -> pa.Array:
        """Return a column of ids as int64 or strings, and refuse floats too large to tell whole numbers apart."""
        values = self.array(column)
        if values.type == pa.binary() and pc.all(pc.equal(pc.binary_length(values), 16)).as_py():
            return uuid_strings(values)
        if pa.types.is_floating(values.type):
            exact = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
            problem = "the id {} is a float, which has lost digits. Save the ids as integers or text, without gaps."
            self.refuse(
                np.asarray(pc.greater(pc.abs(values.cast(pa.float64())), exact).fill_null(False)), column, problem
            )
        return self.written(column)

    def is_index(self, column: str) -> bool:
        """Return whether a column is the nameless one in which pandas or R numbers the rows."""
        return self.has_header and names.plain(column) in names.ROW_NUMBERS

    def strings(self, column: str) -> pa.Array:
        return self.written(column).cast(pa.string())

    def holds_numbers(self, column: str) -> bool:
        """Return whether a column's first cells are mostly written as numbers, whatever those mean."""
        return mostly_numbers(as_array(self.data[column][:HEAD_ROWS]), self.decimal)

    def head(self) -> "Table":
        """Return the first `HEAD_ROWS` rows."""
        return replace(self, data=self.data[:HEAD_ROWS], lines=self.lines[:HEAD_ROWS])

    def rows(self, run: slice) -> "Table":
        """Return a run of rows. They must all come from one file."""
        return replace(self, data=self.data[run], lines=self.lines[run])

    def take(self, rows: np.ndarray) -> "Table":
        """Return the rows at some ascending positions."""
        origins = tuple((int(np.searchsorted(rows, first)), text) for first, text in self.origins)
        return replace(self, data=self.data.take(rows), lines=self.lines[rows], origins=origins)


def aligned(chunk: Table, columns: Sequence[str], first: str) -> Table:
    """Return `chunk` with the `columns` of the table's `first` file, in that order and spelling."""
    own = chunk.data.column_names
    if own == list(columns):
        return chunk
    spelled = {name.casefold(): name for name in own}
    if sorted(spelled) != sorted(name.casefold() for name in columns):
        raise InputError(
            f"{chunk.name}: has the columns {', '.join(own)[:200]}, but {first} has {', '.join(columns)[:200]}. "
            "The files of one table need the same columns; narrow the path or the glob."
        )
    return replace(chunk, data=pa.table([chunk.data[spelled[name.casefold()]] for name in columns], list(columns)))


def concat_chunks(name: str, chunks: Sequence[Table]) -> Table:
    """Join chunks into one table. A column whose type differs between them becomes text."""
    parts = [aligned(chunk, chunks[0].data.column_names, chunks[0].name).data for chunk in chunks]
    try:
        data = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException:
        differing = {field.name for part in parts for field in part.schema if field not in parts[0].schema}
        schema = pa.schema([(f.name, pa.string() if f.name in differing else f.type) for f in parts[0].schema])
        data = pa.concat_tables(part.cast(schema) for part in parts)
    starts = np.cumsum([0, *map(len, parts)])
    origins = tuple((int(start), chunk.origins[0][1]) for start, chunk in zip(starts, chunks, strict=False))
    lines = np.concatenate([chunk.lines for chunk in chunks])
    warning = next((chunk.warning for chunk in chunks if chunk.warning), None)
    return replace(chunks[0], name=name, data=data, lines=lines, origins=origins, warning=warning)
