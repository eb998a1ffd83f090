"""Open the user's tables as far as their first rows, find the columns that flags name, and recognise repeated files."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config, did_you_mean, digest
from distgp.errors import InputError
from distgp.io.location import Location
from distgp.settings import DeclaredType, InputSettings
from distgp.tables import names
from distgp.tables.delimited import MATRIX_MARKET, SPACE, Dialect, Hints
from distgp.tables.files import open_text
from distgp.tables.limits import MAX_FEATURES, MAX_JSON_BYTES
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
from distgp.tables.table import Table, is_number

#: The inputs that describe nodes. The first that is given, other than labels, lists all the nodes.
NODE_INPUTS = ("nodes", "features", "texts", "labels")
EDGE_INPUTS = ("edges", "hold_out")
INPUTS = (*EDGE_INPUTS, *NODE_INPUTS, "graphs")
ENTRIES_PER_CHUNK = 20_000
#: These inputs may come as one bare column.
_BARE = {"labels": "label", "texts": "text"}
#: The name of the column that holds a JSON map's lists of active indices.
ACTIVE = "active features"
#: The tables in which each flag looks for its columns. A bare number means the first of them that was given.
FLAGS = {
    "src": EDGE_INPUTS,
    "dst": EDGE_INPUTS,
    "weight": EDGE_INPUTS,
    "time": EDGE_INPUTS,
    "id": NODE_INPUTS,
    "smiles": ("graphs",),
    "graph": (*NODE_INPUTS, *EDGE_INPUTS, "graphs"),
    "text": ("texts", "nodes", *EDGE_INPUTS),
    "label": ("labels", "nodes", "features", *EDGE_INPUTS, "graphs"),
    "feature_columns": ("features", "nodes", *EDGE_INPUTS),
    "types": ("features", "nodes", *EDGE_INPUTS),
    "ignore": (*NODE_INPUTS, *EDGE_INPUTS, "graphs"),
}


# Its module, name and fields are hashed into a job's identity, so changing them stops unfinished stores from resuming.
@dataclass(frozen=True)
class MemoryTable:
    """A table that the user gave as an object."""

    data: pa.Table
    what: str

    def chunks(self) -> Iterator[Table]:
        return memory_chunks(self.data, self.what)


class LineFile(TableFile):
    """A file with one value per line, in the nodes' order. A blank line is a node without a value."""

    @cached_property
    def dialect(self) -> Dialect:
        with open_text(self.file, self.hints.encoding) as text:
            first = text.line().strip()
        column = _BARE[self.what]
        is_header = bool(names.find(column, [first])) if self.hints.header is None else self.hints.header
        return Dialect(None, (column,), int(is_header), (first,) if is_header else None)


@dataclass(frozen=True)
class JsonMap:
    """A JSON object from node ids to lists, which hold either the indices of active features or whole vectors."""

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
        if not dense and len(wrong := np.flatnonzero(~((numbers >= 0) & (numbers < MAX_FEATURES)))):
            entry = pc.list_parent_indices(values)[wrong[0]].as_py() + 1
            raise InputError(f"{name} entry {entry}: has an index outside 0 to {MAX_FEATURES - 1:,}, the limit.")
        data = pa.table({"id": ids, "x" if dense else ACTIVE: values})
        for start in range(0, len(data), ENTRIES_PER_CHUNK):
            rows = data.slice(start, ENTRIES_PER_CHUNK)
            yield Table(name, rows, np.arange(len(rows)) + start + 1, ((0, f"{name} entry"),), typed=False)


#: The share of a table that one worker reads.
Piece = TableFile | MemoryTable | JsonMap


@dataclass(frozen=True)
class InputTable:
    """One of the user's tables, of which only the first chunk has been read."""

    #: The flag that gave the table, such as "edges", or its quoted name in a schema.
    what: str
    name: str
    pieces: Sequence[Piece]
    head: Table
    dialect: Dialect | None = None

    @property
    def banner(self) -> str:
        return self.dialect.banner if self.dialect else ""

    @property
    def first_id(self) -> int:
        """The id of the first node where rows have no ids. Matrix Market counts from 1."""
        return 1 if MATRIX_MARKET.match(self.banner) else 0

    @property
    def may_have_header(self) -> bool:
        """Whether a first row that was read as data could be a header: pandas' column numbers, or a unique word."""
        if self.what not in NODE_INPUTS or not self.dialect or self.dialect.header:
            return False
        columns = self.head.data.columns
        first = [column[0].as_py() for column in columns]
        if first == list(map(str, range(len(first)))):
            return True
        return len(first) == 1 and not is_number(first[0] or "0") and pc.index(columns[0], first[0], 1).as_py() < 0


def _holds_lines(file: TableFile) -> bool:
    """Return whether a text file of labels or texts has just one value on each line."""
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


def open_input(source: Any, what: str, hints: Hints, may_be_empty: bool) -> InputTable:
    """Open a table, from files or from memory, and read its first chunk."""
    if what in _BARE and isinstance(source, list | tuple) and all(isinstance(value, str) for value in source):
        source = np.array(source, object)  # These strings are values, not paths.
    pieces = _pieces(source, what, hints)
    head = None
    for head in (chunk for piece in pieces for chunk in piece.chunks()):
        if len(head.data):
            break
    if head is None or not (len(head.data) or may_be_empty):
        raise no_rows(name_of(source, what), what)
    return InputTable(what, name_of(source, what), pieces, head, getattr(pieces[0], "dialect", None))


def open_inputs(
    sources: Sequence[tuple[Any, str]], hints: Hints, header: bool | list | None, appends: bool
) -> list[InputTable]:
    """Open tables, each given as its source and its flag.

    `header` is the value of `--header`. A list names the tables that have one, and a boolean settles those in doubt.
    If the tables are for an append, they may have no rows.
    """
    lists_nodes = any(what in NODE_INPUTS for _, what in sources)
    tables = [open_input(source, what, hints, appends or (what == "edges" and lists_nodes)) for source, what in sources]
    doubtful = [table for table in tables if table.dialect and table.dialect.doubtful]
    if header is None and doubtful:
        raise header_in_doubt(doubtful[0], tables)
    if isinstance(header, list):
        said = {table.what: table.what in header for table in tables}
    else:
        unnamed = [table for table in tables if header or names.count_known(table.head.data.column_names) < 2]
        said = {table.what: header for table in doubtful or (unnamed or tables)[:1] if header is not None}
    return [
        open_input(source, what, replace(hints, header=said[what]), appends or lists_nodes) if what in said else table
        for (source, what), table in zip(sources, tables, strict=True)
    ]


def with_header(tables: Sequence[InputTable]) -> list[str]:
    """Return the flags of the tables that were read with a header."""
    return [table.what for table in tables if table.dialect and table.dialect.header]


def header_in_doubt(table: InputTable, tables: Sequence[InputTable], cause: str = "") -> InputError:
    """Return the error for a table whose first row may be a header or data."""
    named = ",".join([*with_header(tables), table.what])
    way_out = f" Or name the tables that have a header, as in --set header={named}." if len(tables) > 1 else ""
    return unclear_header(table.head, cause, way_out)


def flag_names(settings: InputSettings) -> tuple[str, ...]:
    """Return the column names that the flags mention, which help to tell a header from data."""
    given = [pattern for flag in FLAGS for pattern in _patterns(settings, flag)]
    return tuple(pattern for pattern in given if not pattern.rpartition(":")[2].isdecimal())


def _patterns(settings: InputSettings, flag: str) -> list[str]:
    value = getattr(settings, flag)
    return [value] if isinstance(value, str) else list(value or ())


def _matching(pattern: str, table: InputTable, by_number: bool) -> list[str]:
    """Return the columns that a name, a glob or a number means. A prefix such as "edges:" restricts it to a table."""
    columns = table.head.data.column_names
    if pattern in columns:
        return [pattern]
    prefix, colon, rest = pattern.partition(":")
    if colon and prefix in FLAGS["graph"]:
        return _matching(rest, table, True) if prefix == table.what.replace("hold_out", "edges") else []
    if pattern.isdecimal():
        return columns[int(pattern) - 1 : int(pattern)] if by_number else []
    if "*" in pattern:
        usual = {table.head.find(role) for role in ("id", "src", "dst", "graph", "smiles")}
        found = [name for name in columns if fnmatchcase(name.casefold(), pattern.casefold()) and name not in usual]
        return [name for name in found if pattern != "*" or not names.why_no_feature(name)]
    return [name for name in columns if names.plain(name) == names.plain(pattern)][:1]


def is_found(pattern: str, flag: str, tables: Sequence[InputTable]) -> bool:
    """Return whether a flag's pattern matches a column in any of the tables that the flag applies to."""
    return any(_matching(pattern, table, True) for table in tables if table.what in FLAGS[flag])


def declared_types(settings: InputSettings, table: InputTable) -> dict[str, DeclaredType]:
    """Return the type that `--types` gives each of a table's columns."""
    return {name: one for pattern, one in (settings.types or {}).items() for name in _matching(pattern, table, True)}


def flagged_columns(settings: InputSettings, tables: Sequence[InputTable]) -> list[dict[str, list[str]]]:
    """Return for each table the columns that each flag names, and refuse a pattern that matches none."""
    found: list[dict[str, list[str]]] = [{} for _ in tables]
    for flag, places in FLAGS.items():
        searched = [(table, own) for table, own in zip(tables, found, strict=True) if table.what in places]
        first = next((what for what in places if any(table.what == what for table in tables)), None)
        for pattern in _patterns(settings, flag):
            if not searched:
                hint = "Name the id of a molecule or a graph with --graph." if flag == "id" else "Leave it out."
                raise InputError(f"There is no --{places[0]} table for --{flag.replace('_', '-')}. {hint}")
            matched = False
            for table, own in searched:
                by_number = table.what.replace("hold_out", "edges") == first or flag == "id"
                if columns := _matching(pattern, table, by_number):
                    own[flag] = list(dict.fromkeys([*own.get(flag, []), *columns]))
                    matched = True
            if not matched:
                where = " or ".join(table.name for table, _ in searched)
                hint = did_you_mean(
                    pattern, [name for table, _ in searched for name in table.head.data.column_names][:50]
                )
                raise InputError(f'{where}: has no column "{pattern}" for --{flag.replace("_", "-")}. {hint}')
    return found


class InputFile(Config):
    """One file of the input, or a table in memory, whose rows would count twice if it were applied again."""

    #: The table that the file belongs to.
    what: str
    #: None for a table in memory.
    path: str | None
    rows: int = 0
    #: The sum of the hashes of its rows.
    checksum: int = 0
    #: The last line up to which the store has ingested this file before.
    seen_until: int = -1
    #: The hash of the rows that were at this path when the store last read it.
    earlier: str | None = None

    @property
    def content(self) -> str:
        """The hash of the file's rows, whatever their order."""
        return digest(self.what, self.checksum % 2**64)

    @property
    def place(self) -> str:
        return digest(self.what, self.path)

    def with_rows(self, hashes: np.ndarray) -> "InputFile":
        return self.model_copy(update={"rows": self.rows + len(hashes), "checksum": self.checksum + int(hashes.sum())})


class IngestedFiles:
    """The files that a store has ingested, none of whose rows may count twice.

    The manifest's `inputs` list the hash of each such file's rows. For each path they also have an entry
    "PATH:ROWS:HASH", with a hash of the path, and the number and the hash of the rows that it held last.
    """

    def __init__(self, inputs: Sequence[str] = ()) -> None:
        self.contents = dict.fromkeys(entry for entry in inputs if ":" not in entry)
        self.by_place = {entry.partition(":")[0]: entry for entry in inputs if ":" in entry}

    def extended(self, file: InputFile, hashes: np.ndarray, lines: np.ndarray) -> InputFile:
        """Return a file that is being read, extended by rows with these hashes and line numbers.

        If the file has only grown since its path was last read, the rows that it had then are marked as seen.
        """
        seen_until = file.seen_until
        earlier = None
        if entry := self.by_place.get(file.place):
            _, rows, earlier = entry.split(":")
            rest = int(rows) - file.rows
            if 0 < rest <= len(hashes) and file.with_rows(hashes[:rest]).content == earlier:
                seen_until = int(lines[rest - 1])
        return file.with_rows(hashes).model_copy(update={"seen_until": seen_until, "earlier": earlier})

    def finished(self, file: InputFile) -> InputFile:
        """Return a file that has been read to its end. All of it is seen if its rows are those of an earlier file."""
        return file.model_copy(update={"seen_until": sys.maxsize}) if file.content in self.contents else file

    def refuse_edited(self, files: Sequence[InputFile]) -> None:
        """Refuse a changed file among others that come again, because it is unclear which of its rows are new."""
        contents = {file.content for file in files}
        repeated = {file.what for file in files if file.seen_until >= 0}
        for file in files:
            if file.what in repeated and file.seen_until < 0 and file.earlier and file.earlier not in contents:
                raise InputError(
                    f"{file.path}: the store has taken this file in, and its earlier rows have changed since, so they "
                    "could count twice. Append a file with only the further rows, or pass --overlap replace if these "
                    "files are a whole export."
                )

    def with_files(self, contents: Iterable[str], files: Iterable[InputFile]) -> list[str]:
        """Return the manifest's `inputs` after these files have been ingested too."""
        places = {file.place: f"{file.place}:{file.rows}:{file.content}" for file in files if file.path}
        return [*(self.contents | dict.fromkeys(contents)), *(self.by_place | places).values()]
