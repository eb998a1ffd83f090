"""Read any table that a user gives: text, Parquet, pandas or Arrow, whole or in chunks.

Spreadsheets drop zeros, round long numbers and turn words into dates. So distgp writes a column of ids `NAME` that is
at risk a second time as `exact_NAME`, with a mark in front that makes it text, and restores it on reading.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables import names
from distgp.tables.delimited import Dialect, Hints, find_dialect, networkx_columns, read_blocks, refuse_other_formats
from distgp.tables.files import find_files, open_text, partition_values, refuse_logged, starts_with
from distgp.tables.limits import MAX_COLUMNS, MAX_WHOLE_BYTES, SLICE_BYTES, SLICE_ROWS
from distgp.tables.table import Table, as_written, concat_chunks, spark_vectors, uuid_strings

#: The most rows in a chunk with Spark's sparse vectors, which grow when they are made dense.
SPARSE_ROWS = 2048
PROBED_ROWS = 64
EXACT = "exact_"
MARK = "_"
#: The cells that a spreadsheet saves unchanged: whole numbers that it shows in full, and words.
_SAFE = r"^(0|-?[1-9]\d{0,10}|\pL.*\S|\pL)$"
#: The words that a spreadsheet takes for dates or truth values.
_CONVERTED = r"(?i)^(true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*[ ./-]*\d.*)$"


@dataclass(frozen=True)
class TableFile:
    """One file of a table, which any worker can read."""

    file: Location
    what: str
    hints: Hints
    #: The columns that the names of the file's folders stand for, with their values.
    constants: dict[str, str | None]
    #: The dialect of the table's first file.
    first: Dialect | None = None
    #: Whether the table has no other file.
    is_only: bool = False

    @cached_property
    def is_text(self) -> bool:
        start = starts_with(self.file)
        if start.startswith(b"PAR1"):
            return False
        refuse_other_formats(str(self.file), start, self.what)
        return not (start and self.file.name.endswith(".parquet"))

    @cached_property
    def dialect(self) -> Dialect | None:
        """The layout of a text file, or None for Parquet and for an empty file."""
        return find_dialect(self.file, self.hints, self.first) if self.is_text else None

    def chunks(self) -> Iterator[Table]:
        """Yield the file's rows in chunks. A file with columns but no rows gives one empty chunk."""
        for chunk in self._text() if self.is_text else self._parquet():
            data = chunk.data
            for name, value in self.constants.items():
                if name not in data.column_names:
                    data = data.append_column(name, as_written(pa.repeat(pa.scalar(value, pa.string()), len(data))))
            yield replace(chunk, data=data)

    def _text(self) -> Iterator[Table]:
        if (dialect := self.dialect) is None:
            return
        name = str(self.file)
        has_header = dialect.names != names.column_names([""] * len(dialect.names))
        nothing = pa.schema(dict.fromkeys(dialect.names, pa.string())).empty_table()
        chunk = Table(name, nothing, np.arange(0), ((0, f"{name} line"),), has_header, False, dialect.decimal)
        with open_text(self.file, self.hints.encoding) as text:
            for data, lines in read_blocks(text, dialect):
                chunk = replace(chunk, data=data, lines=lines, warning=text.warning)
                if dialect.separator is None and len(dialect.names) > 1:
                    chunk = chunk.take(np.flatnonzero(data.column(0).is_valid()))
                    chunk = replace(chunk, data=networkx_columns(chunk, dialect.names))
                yield chunk
        if chunk.data is nothing:
            yield chunk

    def _parquet(self) -> Iterator[Table]:
        try:
            with self.file.open() as stream:
                reader = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us")
                if reader.metadata.num_columns > MAX_COLUMNS:
                    raise ValueError(f"it has more columns than the limit of {MAX_COLUMNS:,}; lists hold more")
                index = reader.read([]).to_pandas().index  # pandas keeps a range index only in the metadata.
                column = _index_column(index, reader.schema_arrow.names, self.what)
                start = 0
                for batch in _batches(reader):
                    data = pa.table(batch)
                    if column and (self.is_only or index.name):
                        data = data.append_column(column, pa.array(index[start : start + len(data)]))
                    yield Table.of(str(self.file), _tidy(data), start + 1)
                    start += len(data)
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{self.file}: is not a whole Parquet file to read ({error}). Write it again.") from None


def _batches(reader: pq.ParquetFile) -> Iterator[pa.RecordBatch | pa.Table]:
    """Yield a Parquet file's rows in batches of bounded size, which is judged by decoding a few rows."""
    first = next(reader.iter_batches(PROBED_ROWS, use_threads=False), None)
    if first is None:
        yield reader.schema_arrow.empty_table()
        return
    has_vectors = any(pa.types.is_struct(field.type) for field in first.schema)
    for group in range(reader.num_row_groups):
        about = reader.metadata.row_group(group)
        rows = _rows_per_chunk(about.num_rows, max(about.total_byte_size, about.num_rows * first.nbytes // len(first)))
        yield from reader.iter_batches(min(rows, SPARSE_ROWS) if has_vectors else rows, [group], use_threads=False)


def _rows_per_chunk(rows: int, size: int) -> int:
    return max(1, min(SLICE_ROWS, rows * SLICE_BYTES // max(size, 1)))


def _tidy(data: pa.Table) -> pa.Table:
    """Give columns distinct names, and convert UUIDs, Spark's vectors and string views, which Arrow handles poorly."""
    for index, field in enumerate(data.schema):
        if pa.types.is_string_view(field.type):
            data = data.set_column(index, field.name, data.column(index).cast(pa.large_string()))
        elif getattr(field.type, "storage_type", field.type) == pa.binary(16):
            data = data.set_column(index, field.name, uuid_strings(data.column(index)))
        elif pa.types.is_struct(field.type) and field.type.names == ["type", "size", "indices", "values"]:
            data = data.set_column(index, field.name, spark_vectors(data.column(index)))
    return data.rename_columns(names.column_names(data.column_names)).replace_schema_metadata()


def _index_column(index: Any, columns: Sequence[str], what: str) -> str | None:
    """Return the column that a pandas index becomes, if it has a name or may be the only source of ids."""
    if index.name is not None and str(index.name) not in columns:
        return str(index.name)
    if what == "edges" or any(names.find(role, columns) for role in ("id", "src", "smiles")):
        return None
    if what in ("nodes", "features") and not np.array_equal(index, np.arange(len(index))):
        return "index"
    is_one_value = len(columns) == 1 and not names.find("graph", columns)
    if index.dtype.kind not in "iu" or (is_one_value and what in ("labels", "texts")):
        return "graph" if what == "graphs" else "id"
    return None


def _from_frame(frame: Any, what: str) -> pa.Table:
    frame = frame.rename(columns=str)
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    elif column := _index_column(frame.index, list(frame.columns), what):
        frame = frame.assign(**{column: frame.index})
    # UUIDs are strings, and so are ids that mix integers and strings.
    types = {name: set(map(type, frame[name].dropna())) for name in frame if frame[name].dtype == object}
    mixed = [name for name in types if UUID in types[name] or (str in types[name] and len(types[name]) > 1)]
    return pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "string")), preserve_index=False)


def arrow_table(source: Any, what: str) -> pa.Table:
    """Convert a pandas, Arrow or similar table to Arrow."""
    try:
        return _tidy(_from_frame(source, what) if hasattr(source, "iloc") else pa.table(source))
    except (pa.ArrowException, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"The {what} table must be a path, a pandas DataFrame or an Arrow table. "
            f"This {type(source).__name__} cannot be read as one ({error})."
        ) from None


def memory_chunks(data: pa.Table, what: str) -> Iterator[Table]:
    rows = _rows_per_chunk(len(data), data.nbytes)
    for start in range(0, max(len(data), 1), rows):
        yield Table.of(f"the {what} table", data.slice(start, rows), start + 1)


def paths_of(source: Any) -> list[Location]:
    """Return the locations of a path or a list of paths. A table in memory has none."""
    given = source if isinstance(source, list | tuple) else [source]
    is_paths = all(isinstance(path, str | os.PathLike | Location) for path in given)
    return list(map(Location.of, given)) if is_paths else []


def name_of(source: Any, what: str) -> str:
    """Return what messages call a table."""
    return " and ".join(map(str, paths_of(source))) or f"the {what} table"


def table_files(paths: Sequence[Location], what: str, hints: Hints) -> list[TableFile]:
    """Return the files at these paths, folders or globs. Only the first is opened, and the others follow it."""
    found = {
        file: partition_values(file, path.uri, hints.names) for path in paths for file in find_files(path.uri, what)
    }
    if found.keys() != set(paths):  # A user who names single files has chosen among them.
        refuse_logged(next(iter(found)))
    files = [TableFile(file, what, hints, constants, None, len(found) == 1) for file, constants in found.items()]
    while len(files) > 1 and files[0].is_text and files[0].dialect is None:
        del files[0]
    return [files[0], *(replace(file, first=files[0].dialect) for file in files[1:])]


def no_rows(name: str, what: str) -> InputError:
    return InputError(f"{name}: is empty, it has no rows of data. Check that this is the right {what} table.")


def unclear_header(table: Table, cause: str = "", way_out: str = "") -> InputError:
    problem = f"it is unclear whether this row holds column names or data{cause}"
    return InputError(f"{table.place(0)}: {problem}. Pass --header or --no-header.{way_out}")


def read_table(source: Any, what: str, hints: Hints | None = None) -> Table:
    """Read a small table whole. `source` is a path, URI or glob, or a pandas or Arrow table; `what` names its use."""
    name = name_of(source, what)
    if not (paths := paths_of(source)):
        files = []
        stream = memory_chunks(arrow_table(source, what), what)
    else:
        files = table_files(paths, what, hints or Hints())
        stream = (chunk for file in files for chunk in file.chunks())
    chunks = []
    size = 0
    for chunk in stream:
        size += chunk.data.nbytes + chunk.lines.nbytes
        if files and size > MAX_WHOLE_BYTES:
            raise InputError(f"{name}: holds more than the limit of {MAX_WHOLE_BYTES / 1e9:g} GB of {what}. Split it.")
        if len(chunk.data):
            chunks.append(replace(chunk, data=restored(chunk.data)))
    if not chunks:
        raise no_rows(name, what)
    if files and files[0].dialect and files[0].dialect.doubtful:
        raise unclear_header(chunks[0])
    return concat_chunks(name, chunks)


def with_exact_copies(data: pa.Table, columns: Iterable[str]) -> pa.Table:
    """Return the table with an exact copy of each of these columns that a spreadsheet could change."""
    for name in columns:
        text = data[name].cast(pa.string())
        is_safe = pc.and_not(pc.match_substring_regex(text, _SAFE), pc.match_substring_regex(text, _CONVERTED))
        if not pc.all(is_safe, min_count=0).as_py():
            data = data.append_column(EXACT + name, pc.binary_join_element_wise(MARK, text, ""))
    return data


def restored(data: pa.Table) -> pa.Table:
    """Restore each column from its exact copy, and drop the copy. A row without a copy keeps its own cell."""
    for name in {name.removeprefix(EXACT) for name in data.column_names if name.startswith(EXACT)}:
        if name not in data.column_names:
            continue
        copy = data[EXACT + name].cast(pa.string())
        if pc.all(pc.starts_with(copy, MARK), min_count=0).as_py():
            cells = pc.coalesce(pc.utf8_slice_codeunits(copy, len(MARK)), data[name].cast(pa.string()))
            data = data.set_column(data.column_names.index(name), name, cells).drop_columns(EXACT + name)
    return data
