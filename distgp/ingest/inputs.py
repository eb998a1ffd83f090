"""Open each of the user's tables far enough to see its first rows."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables import names
from distgp.tables.delimited import SPACE, Dialect, Lines, open_text
from distgp.tables.limits import MAX_JSON_BYTES
from distgp.tables.sniff import Hints, sniff
from distgp.tables.table import Table, TableFile, arrow_table, is_path, memory_chunks, no_rows, table_files

#: The inputs that describe nodes. The first that is given, other than labels, lists all the nodes.
NODE_INPUTS = ("nodes", "features", "texts", "labels")
EDGE_INPUTS = ("edges", "hold_out")
INPUTS = (*EDGE_INPUTS, *NODE_INPUTS, "graphs")
LINES_PER_CHUNK = 20_000
#: The column of a JSON map's index lists.
ACTIVE = "active features"


# Its module, name and fields are hashed into a job's identity. If they change, unfinished stores do not resume.
@dataclass(frozen=True)
class MemoryTable:
    data: pa.Table
    what: str

    def chunks(self) -> Iterator[Table]:
        return memory_chunks(self.data, self.what)


@dataclass(frozen=True)
class LineFile:
    """One value per line, in the nodes' order. A blank line is a node without a value."""

    file: Location
    column: str
    encoding: str | None

    def chunks(self) -> Iterator[Table]:
        name = str(self.file)
        with open_text(self.file, self.encoding) as stream:
            lines = Lines(stream, name)
            stripped = (line.strip() for line in iter(lines.line, ""))
            while values := list(islice(stripped, LINES_PER_CHUNK)):
                if lines.number == len(values) and names.find(self.column, values[:1]):
                    del values[0]
                data = pa.table({self.column: pa.array([value or None for value in values], pa.string())})
                numbers = np.arange(lines.number - len(values), lines.number) + 1
                yield Table(name, data, numbers, ((0, f"{name} line"),), typed=False)


@dataclass(frozen=True)
class JsonMap:
    """An object from node ids to lists: the indices of the active features, or else whole vectors."""

    file: Location

    def chunks(self) -> Iterator[Table]:
        name = str(self.file)
        try:
            with open_text(self.file) as stream:
                text = stream.read(MAX_JSON_BYTES + 1)
            if len(text) > MAX_JSON_BYTES:
                raise InputError(f"{name}: is larger than the limit of 1 GB for JSON. Use .npz or Parquet.")
            entries = json.loads(text, object_pairs_hook=tuple)
            if not isinstance(entries, tuple):
                raise ValueError("it is not an object")
            ids = pa.array([name for name, _ in entries], pa.string())
            values = pa.array([row for _, row in entries])
            numbers = np.asarray(values.flatten().cast(pa.float64()))
        except InputError:
            raise
        except (ValueError, RecursionError, OverflowError, AttributeError, pa.ArrowException) as error:
            raise InputError(f'{name}: must map ids to lists of numbers, as in {{"7": [3, 41]}} ({error}).') from None
        dense = pa.types.is_floating(values.type.value_type)
        if not dense and len(np.unique(values.value_lengths().fill_null(0))) == 1:
            # Lists of active indices hold no index twice.
            dense = (np.diff(np.sort(numbers.reshape(len(ids), -1))) == 0).any(axis=1).mean() > 0.5
        data = pa.table({"id": ids, "x" if dense else ACTIVE: values})
        for start in range(0, len(data), LINES_PER_CHUNK):
            rows = data.slice(start, LINES_PER_CHUNK)
            yield Table(name, rows, np.arange(len(rows)) + start + 1, ((0, f"{name} entry"),), typed=False)


#: A share of a table that one worker reads.
Piece = TableFile | MemoryTable | LineFile | JsonMap


@dataclass(frozen=True)
class InputTable:
    """One of the user's tables."""

    #: The flag that gave it.
    what: str
    name: str
    pieces: Sequence[Piece]
    #: Its first chunk.
    head: Table
    dialect: Dialect | None = None


def _holds_lines(file: Location, what: str, hints: Hints) -> bool:
    """Whether a text file of labels or texts has just one value on each line."""
    if what == "texts" and re.search(r"\.[ct]sv(\.\w+)?$", file.name.lower()):
        return False
    try:
        dialect = sniff(file, hints)
    except InputError:
        return what == "texts"  # Prose need not close its quotes.
    if dialect is None or len(dialect.names) == 1:
        return what == "texts" or dialect is None or dialect.header is None or names.count_known(dialect.header) > 0
    named = dialect.delimiter != SPACE and names.count_known(dialect.header or ()) > 1
    return what == "texts" and dialect.delimiter != "\t" and not named


def _pieces(source: Any, what: str, hints: Hints) -> Sequence[Piece]:
    column = {"labels": "label", "texts": "text"}.get(what)  # These may come as one bare column.
    if not is_path(source):
        if column and not hasattr(source, "columns") and not isinstance(source, dict):
            source = source.rename(column).to_frame() if hasattr(source, "to_frame") else {column: source}
        return [MemoryTable(arrow_table(source, what), what)]
    files = table_files(source, what, hints)
    file = files[0].file
    if len(files) == 1 and what == "features" and re.search(r"\.json(\.\w+)?$", file.name.lower()):
        return [JsonMap(file)]
    if len(files) == 1 and column and files[0].is_text and _holds_lines(file, what, hints):
        return [LineFile(file, column, hints.encoding)]
    return files


def _open(source: Any, what: str, hints: Hints) -> InputTable:
    name = str(Location.of(source)) if is_path(source) else f"the {what} table"
    pieces = _pieces(source, what, hints)
    head = next((chunk for piece in pieces for chunk in piece.chunks() if len(chunk.data)), None)
    if head is None:
        raise no_rows(name, what)
    return InputTable(what, name, pieces, head, getattr(pieces[0], "dialect", None))


def open_inputs(sources: Sequence[tuple[Any, str]], hints: Hints) -> list[InputTable]:
    """Open (source, what) pairs. `hints.header` settles the tables that are in doubt or, if none is, the first."""
    tables = [_open(*source, replace(hints, header=None)) for source in sources]
    doubtful = [index for index, table in enumerate(tables) if table.dialect and table.dialect.doubtful]
    if hints.header is not None:
        for index in doubtful or [0]:
            tables[index] = _open(*sources[index], hints)
    elif doubtful:
        raise InputError(
            f"{tables[doubtful[0]].head.place(0)}: it is unclear whether this row holds column names or data. "
            "Pass --header or --no-header."
        )
    return tables
