"""Read any table that a user gives: text, Parquet, pandas or Arrow, whole or in chunks."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables import names
from distgp.tables.cells import as_array, as_written, to_numbers
from distgp.tables.delimited import Dialect, read_blocks
from distgp.tables.files import find_files, partition_values, starts_with
from distgp.tables.limits import SLICE_BYTES, SLICE_ROWS
from distgp.tables.sniff import Hints, column_names, sniff
from distgp.tables.spreadsheet import restored

_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x93NUMPY": "a NumPy array",
    b'{"': "JSON",
    b"[{": "JSON",
}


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

    def strings(self, column: str) -> pa.Array:
        return self.written(column).cast(pa.string())

    def with_column(self, column: str, cells: pa.Array) -> "Table":
        """The same rows, with these cells as their only column."""
        return replace(self, data=pa.table({column: cells}))

    def rows(self, start: int, stop: int) -> "Table":
        """A run of rows of one file."""
        return replace(self, data=self.data.slice(start, stop - start), lines=self.lines[start:stop])

    def take(self, rows: np.ndarray) -> "Table":
        """Some rows, in ascending order."""
        origins = tuple((int(np.searchsorted(rows, first)), text) for first, text in self.origins)
        return replace(self, data=self.data.take(rows), lines=self.lines[rows], origins=origins)


@dataclass(frozen=True)
class TableFile:
    """One file of a table, which any worker can read."""

    file: Location
    what: str
    hints: Hints
    #: Columns that the file's folders stand for.
    constants: dict[str, str | None]
    #: The dialect of the table's first file.
    first: Dialect | None = None

    @cached_property
    def is_text(self) -> bool:
        start = starts_with(self.file)
        for magic, other in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise InputError(f"{self.file}: is {other}, not a table of {self.what}. Save it as CSV or Parquet.")
        return not start.startswith(b"PAR1") and not (start and self.file.name.endswith(".parquet"))

    @cached_property
    def dialect(self) -> Dialect | None:
        """None for Parquet, and for an empty file."""
        return sniff(self.file, self.hints, self.first) if self.is_text else None

    def chunks(self) -> Iterator[Table]:
        for chunk in self._text() if self.is_text else self._parquet():
            data = chunk.data
            for name, value in self.constants.items():
                if name not in data.column_names:
                    data = data.append_column(name, as_written(pa.repeat(pa.scalar(value, pa.string()), len(data))))
            yield replace(chunk, data=data)

    def _text(self) -> Iterator[Table]:
        if dialect := self.dialect:
            name = str(self.file)
            has_header = dialect.names != column_names([""] * len(dialect.names))
            for data, lines in read_blocks(self.file, dialect, self.hints.encoding):
                yield Table(name, data, lines, ((0, f"{name} line"),), has_header, False, dialect.decimal)

    def _parquet(self) -> Iterator[Table]:
        try:
            with self.file.open() as stream:
                reader = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                row = 1
                for group in range(reader.num_row_groups):
                    about = reader.metadata.row_group(group)
                    values = sum(about.column(index).num_values for index in range(about.num_columns))
                    rows = _rows_per_chunk(about.num_rows, max(about.total_byte_size, 8 * values))
                    for batch in reader.iter_batches(rows, [group], use_threads=False):
                        yield Table.of(str(self.file), _tidy(pa.table(batch)), row)
                        row += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.file}: is not a whole Parquet file ({error}). Copy or write it again.") from None


def _rows_per_chunk(rows: int, size: int) -> int:
    return max(1, min(SLICE_ROWS, rows * SLICE_BYTES // max(size, 1)))


def _tidy(data: pa.Table) -> pa.Table:
    """Distinct names, and no string views, for which Arrow lacks many operations."""
    for index, field in enumerate(data.schema):
        if pa.types.is_string_view(field.type):
            data = data.set_column(index, field.name, data.column(index).cast(pa.large_string()))
    return data.rename_columns(column_names(data.column_names)).replace_schema_metadata()


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike | Location)


def table_files(source: Any, what: str, hints: Hints) -> list[TableFile]:
    """The files of the table at a path, folder or glob. Only the first is opened, for the others to be read like it."""
    path = Location.of(source).uri
    files = [TableFile(file, what, hints, partition_values(file, path)) for file in find_files(path, what)]
    while len(files) > 1 and files[0].is_text and files[0].dialect is None:
        del files[0]
    return [files[0], *(replace(file, first=files[0].dialect) for file in files[1:])]


def _from_frame(frame: Any, what: str) -> pa.Table:
    """The index becomes a column if it has a name, or if it may be all that says which nodes the rows are."""
    index = frame.index
    frame = frame.rename(columns=str)
    is_one_value = frame.shape[1] == 1 and not names.find("graph", frame.columns)
    if any(name is not None and name not in frame.columns for name in index.names):
        frame = frame.reset_index()
    elif not any(names.find(role, frame.columns) for role in ("id", "src", "smiles")) and what != "edges":
        if what in ("nodes", "features") and not np.array_equal(index, np.arange(len(frame))):
            frame = frame.assign(index=index)
        elif index.dtype.kind not in "iu" or (is_one_value and what in ("labels", "texts")):
            frame = frame.assign(**{"graph" if what == "graphs" else "id": index})
    # Ids that mix integers and strings are all strings.
    types = {name: set(map(type, frame[name].dropna())) for name in frame if frame[name].dtype == object}
    mixed = [name for name in types if str in types[name] and len(types[name]) > 1]
    return pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "string")), preserve_index=False)


def arrow_table(source: Any, what: str) -> pa.Table:
    """A pandas, Arrow or similar table as Arrow."""
    try:
        return _tidy(_from_frame(source, what) if hasattr(source, "iloc") else pa.table(source))
    except (pa.ArrowException, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"The {what} table must be a path, a pandas DataFrame or an Arrow table. "
            f"This {type(source).__name__} cannot be read as one ({error})."
        ) from None


def memory_chunks(data: pa.Table, what: str) -> Iterator[Table]:
    rows = _rows_per_chunk(len(data), data.nbytes)
    for start in range(0, len(data), rows):
        yield Table.of(f"the {what} table", data.slice(start, rows), start + 1)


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
    return replace(chunks[0], name=name, data=data, lines=lines, origins=origins)


def no_rows(name: str, what: str) -> InputError:
    return InputError(f"{name}: is empty, it has no rows of data. Check that this is the right {what} table.")


def read_table(source: Any, what: str) -> Table:
    """Read a small table whole. `source` is a path, URI or glob, or a pandas or Arrow table; `what` names its use."""
    if is_path(source):
        name = str(Location.of(source))
        chunks = [chunk for file in table_files(source, what, Hints()) for chunk in file.chunks()]
    else:
        name = f"the {what} table"
        chunks = list(memory_chunks(arrow_table(source, what), what))
    if not chunks:
        raise no_rows(name, what)
    return concat_chunks(name, [replace(chunk, data=restored(chunk.data)) for chunk in chunks])
