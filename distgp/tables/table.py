"""Rows of a user's table, and what their cells mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.tables import names
from distgp.tables.cells import (
    DATE,
    VECTOR,
    as_array,
    as_written,
    is_list,
    mostly_match,
    mostly_numbers,
    to_numbers,
    unwrapped,
)

ColumnType = Literal["numbers", "dates", "lists", "text", "blanks"]
#: Types are told from so many rows, for so many columns.
DESCRIBED_ROWS, DESCRIBED_COLUMNS = 1000, 200


@dataclass(frozen=True)
class Table:
    """Rows that know where they came from. Cells of text files are strings as typed, and blanks are null."""

    name: str
    data: pa.Table
    #: Each row's line in its file, or its row number in a typed source.
    lines: np.ndarray
    #: (first row, "file line" or "file row") for each file.
    origins: tuple[tuple[int, str], ...]
    has_header: bool = True
    #: Whether the source has column types, as Parquet does and CSV does not.
    typed: bool = True
    decimal: str | None = None
    warning: str | None = None

    @staticmethod
    def of(name: str, data: pa.Table, first_row: int = 1) -> "Table":
        """A typed table."""
        return Table(name, data, np.arange(first_row, first_row + len(data)), ((0, f"{name} row"),))

    def find(self, role: str) -> str | None:
        """The column that plays `role` ("id", "src", "dst", "graph", "label" ...), by its usual names in any case."""
        return names.find(role, self.data.column_names)

    def place(self, row: int) -> str:
        """Such as "labels.csv line 12"."""
        return f"{next(text for first, text in reversed(self.origins) if first <= row)} {self.lines[row]}"

    def refuse(self, wrong: np.ndarray, column: str, problem: str) -> None:
        """Raise for the first row where `wrong` holds. "{}" in `problem` stands for its cell."""
        if wrong.any():
            row = int(wrong.argmax())
            cell = self.data[column][row].as_py()
            shown = "a blank" if cell is None else f'"{str(cell)[:60]}"'
            raise InputError(f'{self.place(row)}, column "{column}": {problem.replace("{}", shown, 1)}')

    def array(self, column: str) -> pa.Array:
        return as_array(self.data[column])

    def numbers(self, column: str) -> np.ndarray:
        """float64, with NaN for blanks. Decimal commas are honoured."""
        values, bad, ambiguous = to_numbers(self.array(column), self.decimal)
        self.refuse(bad, column, "{} is not a number written like the others. Correct it.")
        problem = "the comma in {} could be a decimal mark or a thousands separator."
        self.refuse(ambiguous, column, f"{problem} Write it with a point, or with none.")
        return values

    def written(self, column: str) -> pa.Array:
        """A column of ids or labels as int64 or string. Strings of a typed source stay strings."""
        values = self.array(column)
        try:
            return values if self.typed and pa.types.is_string(values.type) else as_written(values)
        except pa.ArrowException:
            raise InputError(
                f'{self.name}: column "{column}" holds {values.type}, but ids and labels are integers or strings.'
            ) from None

    def ids(self, column: str) -> pa.Array:
        """As `written`, but not from floats that are too coarse to tell whole numbers apart."""
        values = self.array(column)
        if pa.types.is_floating(values.type):
            exact = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
            problem = "the id {} is a float, which has lost digits. Save the ids as integers or text, without gaps."
            self.refuse(
                np.asarray(pc.greater(pc.abs(values.cast(pa.float64())), exact).fill_null(False)), column, problem
            )
        return self.written(column)

    def is_index(self, column: str) -> bool:
        """Whether this is the nameless column in which pandas or R numbers the rows."""
        return self.has_header and names.plain(column) in names.ROW_NUMBERS

    def strings(self, column: str) -> pa.Array:
        return self.written(column).cast(pa.string())

    def type_of(self, column: str, rows: int = DESCRIBED_ROWS) -> ColumnType:
        """What the first `rows` mostly hold."""
        given = as_array(self.data[column][:rows]).drop_null()
        if is_list(given.type):
            return "lists"
        if pa.types.is_temporal(given.type) or mostly_match(given, DATE):
            return "dates"
        # DGL writes a vector as "2,1", which under another name would be 2.1.
        has_commas = names.is_vector_name(column) and self.decimal != "," and mostly_match(given, ",")
        if mostly_numbers(given, self.decimal) and not has_commas:
            return "numbers" if len(given) else "blanks"
        return "lists" if given.type == pa.string() and mostly_match(unwrapped(given), VECTOR) else "text"

    def described(self, has_header: bool) -> str:
        """Such as `Read edges.csv, with a header. Numbers: "src", "dst". Dates: "day".`"""
        columns: dict[str, list[str]] = {}
        for name in self.data.column_names[:DESCRIBED_COLUMNS]:
            columns.setdefault(self.type_of(name), []).append(name)
        how = "" if self.typed else f", {'with' if has_header else 'without'} a header"
        types = [f"{kind.capitalize()}: {names.listing(found)}." for kind, found in columns.items()]
        return " ".join([f"Read {self.name}{how}{', with decimal commas' * (self.decimal == ',')}.", *types])

    def rows(self, start: int, stop: int) -> "Table":
        """A run of rows of one file."""
        return replace(self, data=self.data.slice(start, stop - start), lines=self.lines[start:stop])

    def take(self, rows: np.ndarray) -> "Table":
        """Some rows, in ascending order."""
        origins = tuple((int(np.searchsorted(rows, first)), text) for first, text in self.origins)
        return replace(self, data=self.data.take(rows), lines=self.lines[rows], origins=origins)


def aligned(chunk: Table, columns: Sequence[str], first: str) -> Table:
    """`chunk` with the columns of the table's first file, in that file's order and spelling."""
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
    """One table from chunks. Where their types differ, a column becomes text."""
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
