"""Open each of the user's tables far enough to see its first rows."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables import names
from distgp.tables.cells import is_number
from distgp.tables.delimited import SPACE, Dialect
from distgp.tables.dialect import Hints
from distgp.tables.formats import MATRIX_MARKET
from distgp.tables.limits import MAX_JSON_BYTES
from distgp.tables.reader import (
    TableFile,
    arrow_table,
    memory_chunks,
    name_of,
    no_rows,
    paths_of,
    table_files,
    unclear_header,
)
from distgp.tables.table import Table
from distgp.tables.text import open_text

#: The inputs that describe nodes. The first that is given, other than labels, lists all the nodes.
NODE_INPUTS = ("nodes", "features", "texts", "labels")
EDGE_INPUTS = ("edges", "hold_out")
INPUTS = (*EDGE_INPUTS, *NODE_INPUTS, "graphs")
ENTRIES_PER_CHUNK = 20_000
#: These inputs may come as one bare column.
_BARE = {"labels": "label", "texts": "text"}
#: The column of a JSON map's index lists.
ACTIVE = "active features"


# Its module, name and fields are hashed into a job's identity. If they change, unfinished stores do not resume.
@dataclass(frozen=True)
class MemoryTable:
    data: pa.Table
    what: str

    def chunks(self) -> Iterator[Table]:
        return memory_chunks(self.data, self.what)


class LineFile(TableFile):
    """One value per line, in the nodes' order. A blank line is a node without a value."""

    @cached_property
    def dialect(self) -> Dialect:
        with open_text(self.file, self.hints.encoding) as text:
            first = text.line().strip()
        column = _BARE[self.what]
        is_header = bool(names.find(column, [first])) if self.hints.header is None else self.hints.header
        return Dialect(None, (column,), int(is_header), (first,) if is_header else None)


@dataclass(frozen=True)
class JsonMap:
    """An object from node ids to lists: the indices of the active features, or else whole vectors."""

    file: Location
    encoding: str | None

    def chunks(self) -> Iterator[Table]:
        name = str(self.file)
        with open_text(self.file, self.encoding) as text:
            if any(size > MAX_JSON_BYTES for size in accumulate(map(len, text.pieces))):
                raise InputError(f"{name}: is larger than the limit of 1 GB for JSON. Use .npz or Parquet.")
        with open_text(self.file, self.encoding) as text:
            content = "".join(text.pieces)
        try:
            entries = json.loads(content, object_pairs_hook=tuple)
            if not isinstance(entries, tuple):
                raise ValueError("it is not an object")
            ids = pa.array([name for name, _ in entries], pa.string())
            values = pa.array([row for _, row in entries])
            numbers = np.asarray(values.flatten().cast(pa.float64()))
        except (ValueError, RecursionError, OverflowError, AttributeError, pa.ArrowException) as error:
            raise InputError(f'{name}: must map ids to lists of numbers, as in {{"7": [3, 41]}} ({error}).') from None
        dense = pa.types.is_floating(values.type.value_type)
        if not dense and len(np.unique(values.value_lengths().fill_null(0))) == 1:
            # Lists of active indices hold no index twice.
            dense = (np.diff(np.sort(numbers.reshape(len(ids), -1))) == 0).any(axis=1).mean() > 0.5
        data = pa.table({"id": ids, "x" if dense else ACTIVE: values})
        for start in range(0, len(data), ENTRIES_PER_CHUNK):
            rows = data.slice(start, ENTRIES_PER_CHUNK)
            yield Table(name, rows, np.arange(len(rows)) + start + 1, ((0, f"{name} entry"),), typed=False)


#: A share of a table that one worker reads.
Piece = TableFile | MemoryTable | JsonMap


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

    @property
    def banner(self) -> str:
        return self.dialect.banner if self.dialect else ""

    @property
    def first_id(self) -> int:
        """Matrix Market counts from 1."""
        return 1 if MATRIX_MARKET.match(self.banner) else 0

    @property
    def may_have_header(self) -> bool:
        """Whether the first row, read as data, could name the columns: as pandas' numbers, or as a word of its own."""
        if self.what not in NODE_INPUTS or not self.dialect or self.dialect.header:
            return False
        columns = self.head.data.columns
        first = [column[0].as_py() for column in columns]
        if first == list(map(str, range(len(first)))):
            return True
        return len(first) == 1 and not is_number(first[0] or "0") and pc.index(columns[0], first[0], 1).as_py() < 0


def _holds_lines(file: TableFile) -> bool:
    """Whether a text file of labels or texts has just one value on each line."""
    is_prose = file.what == "texts"
    if is_prose and re.search(r"\.[ct]sv(\.\w+)?$", file.file.name.lower()):
        return False
    if (dialect := file.dialect) is None:
        return True
    known = names.count_known(dialect.header or ())
    if len(dialect.names) == 1:
        return is_prose or dialect.repeated is None or known > 0
    return is_prose and dialect.separator != "\t" and (dialect.separator == SPACE or known < 2)


def _pieces(source: Any, what: str, hints: Hints) -> Sequence[Piece]:
    if not (paths := paths_of(source)):
        if what in _BARE and not hasattr(source, "columns") and not isinstance(source, dict):
            source = source.rename(_BARE[what]).to_frame() if hasattr(source, "to_frame") else {_BARE[what]: source}
        return [MemoryTable(arrow_table(source, what), what)]
    if len(paths) == 1 and what == "features" and re.search(r"\.json(\.\w+)?$", paths[0].name.lower()):
        return [JsonMap(paths[0], hints.encoding)]
    first, *others = table_files(paths, what, hints)
    if not others and what in _BARE and first.is_text and _holds_lines(first):
        return [LineFile(first.file, what, hints, {})]
    return [first, *others]


def _open(source: Any, what: str, hints: Hints, may_be_empty: bool) -> InputTable:
    if what in _BARE and isinstance(source, list | tuple) and all(isinstance(value, str) for value in source):
        source = np.array(source, object)  # values, not paths
    pieces = _pieces(source, what, hints)
    head = None
    for head in (chunk for piece in pieces for chunk in piece.chunks()):
        if len(head.data):
            break
    if head is None or not (len(head.data) or may_be_empty):
        raise no_rows(name_of(source, what), what)
    return InputTable(what, name_of(source, what), pieces, head, getattr(pieces[0], "dialect", None))


def open_inputs(sources: Sequence[tuple[Any, str]], hints: Hints, header: bool | list | None) -> list[InputTable]:
    """Open (source, what) pairs. `header` names the tables that have one, or else settles those that are in doubt."""
    lists_nodes = any(what in NODE_INPUTS for _, what in sources)
    tables = [_open(source, what, hints, what == "edges" and lists_nodes) for source, what in sources]
    doubtful = [table for table in tables if table.dialect and table.dialect.doubtful]
    if header is None and doubtful:
        raise doubt(doubtful[0], tables)
    if isinstance(header, list):
        said = {table.what: table.what in header for table in tables}
    else:
        unnamed = [table for table in tables if header or names.count_known(table.head.data.column_names) < 2]
        said = {table.what: header for table in doubtful or (unnamed or tables)[:1] if header is not None}
    return [
        _open(source, what, replace(hints, header=said[what]), lists_nodes) if what in said else table
        for (source, what), table in zip(sources, tables, strict=True)
    ]


def with_header(tables: Sequence[InputTable]) -> list[str]:
    return [table.what for table in tables if table.dialect and table.dialect.header]


def doubt(table: InputTable, tables: Sequence[InputTable], cause: str = "") -> InputError:
    named = ",".join([*with_header(tables), table.what])
    way_out = f" Or name the tables that have a header, as in --set header={named}." if len(tables) > 1 else ""
    return unclear_header(table.head, cause, way_out)
