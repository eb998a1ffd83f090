"""Copy the user's tables into the scratch space in chunks, so that any worker can take any of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.formats.manifest import LabelColumn, Level, Manifest, TimeFormat
from distgp.ingest.inputs import IngestedFiles, InputFile, InputTable, MemoryTable, Piece
from distgp.ingest.labels import LabelTyping, LabelValues, label_values
from distgp.ingest.roles import Roles
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.tables.hashing import hash_rows, mix_hashes
from distgp.tables.names import is_unnamed, plain
from distgp.tables.reader import TableFile
from distgp.tables.table import Table, aligned, matches
from distgp.tables.times import TimeClues, time_clues, time_format

#: Columns are judged by a sample of at most this size.
SAMPLE_ROWS, SAMPLE_CELLS, SAMPLE_CHUNKS = 20_000, 2_000_000, 16
#: If more than this share of the ids are no plain integers, that is their normal form and no mistake.
MAX_ODD_SHARE = 0.75
#: The name of a chunk's column of row identities. They leave out the ends and the time, which a store keeps exactly.
IDENTITY = "\trow"


class Chunk(Config):
    """A `Table` in the scratch space. Its last column holds the line numbers, and its ids are int64 or strings."""

    #: The chunk's name in the scratch space.
    key: str
    name: str
    origin: str
    typed: bool
    decimal: str | None
    rows: int
    #: The number of the table's rows before this chunk.
    start: int = 0
    integer_ids: bool = True
    integer_graphs: bool = True
    #: How many ids are not plain digits, and where the first of them is.
    odd_ids: int = 0
    first_odd: str | None = None
    highest_id: int = -1
    warning: str | None = None
    #: What the chunk shows of the format of its table's times, if the table has any.
    clues: TimeClues | None = None
    #: The file that the chunk comes from, if its rows have identities.
    file: InputFile | None = None

    @property
    def seen_until(self) -> int:
        """The last line of the chunk's file that the store has ingested before, or -1."""
        return self.file.seen_until if self.file else -1

    def load(self, worker: StepWorker) -> Table:
        data = worker.get(f"staged/{self.key}")
        lines = data.columns[-1].to_numpy()
        data = data.remove_column(data.num_columns - 1)
        return Table(self.name, data, lines, ((0, self.origin),), typed=self.typed, decimal=self.decimal)


@dataclass(frozen=True)
class StagedTable:
    """A table that has been copied into the scratch space in chunks."""

    what: str
    name: str
    roles: Roles
    chunks: list[Chunk]
    #: For each of `roles.labels`, the values in each file of the table.
    label_values: list[list[LabelValues]]

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    @property
    def files(self) -> list[InputFile]:
        """The files by which a store recognises this table's rows if they come again."""
        return list({chunk.file.path: chunk.file for chunk in self.chunks if chunk.file and chunk.rows}.values())

    @property
    def notes(self) -> list[str]:
        """The notes on how the table was read, with a warning about ids such as "7.0" or "Total" among integers."""
        notes = self.roles.notes + [chunk.warning for chunk in self.chunks if chunk.warning][:1]
        if 0 < sum(chunk.odd_ids for chunk in self.chunks) <= MAX_ODD_SHARE * self.rows * len(self.roles.id_columns):
            first = next(chunk.first_odd for chunk in self.chunks if chunk.first_odd)
            notes.append(f"Warning: {first} is no plain integer like other ids, and is kept as typed.")
        return notes

    def time_format(self, earlier: TimeFormat | None) -> TimeFormat | None:
        """Return how the table writes its times, if it has any. `earlier` settles what its cells leave open."""
        clues = [chunk.clues for chunk in self.chunks if chunk.clues]
        return time_format(clues, earlier) if clues else None

    def sample(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Yield chunks with random rows of each. They span the whole table, because it may be sorted."""
        chunks = self.chunks[:: math.ceil(len(self.chunks) / SAMPLE_CHUNKS)]
        rows = max(1, min(SAMPLE_ROWS, SAMPLE_CELLS // (1 + len(self.roles.features))) // len(chunks))
        for chunk in chunks:
            yield chunk, np.sort(np.random.default_rng(0).permutation(chunk.rows)[:rows])


def _identities(table: Table, roles: Roles) -> tuple[np.ndarray, np.ndarray]:
    """Return the column `IDENTITY`, and a hash of each whole row. A column with a role counts under that role."""
    role_of = {column: role for role, column in roles.columns.items()}
    named = {column: role_of.get(column) or f":{plain(column)}" for column in roles.identity}
    exact = {column: role for column, role in named.items() if role in ("src", "dst", "time")}
    identities = hash_rows(table, {column: name for column, name in named.items() if column not in exact})
    return identities, mix_hashes(identities + hash_rows(table, exact), 0)


def _copy_chunk(worker: StepWorker, key: str, table: Table, roles: Roles, identities: np.ndarray | None) -> Chunk:
    graph = [roles.columns["graph"]] if "graph" in roles.columns else []
    columns = {name: table.data[name] for name in (*roles.columns.values(), *roles.labels, *roles.features)}
    for name in (*roles.id_columns, *graph):
        columns[name] = table.ids(name)
        table.refuse(np.asarray(columns[name].is_null()), name, "the id is missing. Fill it in, or remove the row.")
    if identities is not None:
        columns[IDENTITY] = identities
    worker.put(f"staged/{key}", pa.table([*columns.values(), table.lines], [*columns, ""]))
    odd_ids = 0
    first_odd = None
    for name in roles.id_columns:
        if not table.typed and columns[name].type == pa.string():
            odd = np.flatnonzero(~matches(columns[name], "^-?[0-9]+$"))
            odd_ids += len(odd)
            if len(odd) and not first_odd:
                first_odd = f'{table.place(odd[0])}, column "{name}": the id {columns[name][odd[0]].as_py()[:40]!r}'
    integers = [columns[name] for name in roles.id_columns if columns[name].type == pa.int64()]
    return Chunk(
        key=key,
        name=table.name,
        origin=table.origins[0][1],
        typed=table.typed,
        decimal=table.decimal,
        rows=len(table.data),
        integer_ids=len(integers) == len(roles.id_columns) or not len(table.data),
        integer_graphs=all(columns[name].type == pa.int64() for name in graph),
        odd_ids=odd_ids,
        first_odd=first_odd,
        highest_id=max((pc.max(ids).as_py() or 0 for ids in integers), default=-1),
        warning=table.warning,
        clues=time_clues(table, roles.columns["time"]) if "time" in roles.columns else None,
    )


def _copy_piece(
    worker: StepWorker,
    item: tuple[str, Piece],
    roles: Roles,
    columns: list[str],
    first: str,
    what: str,
    ingested: IngestedFiles,
) -> tuple[list[Chunk], list[LabelValues]]:
    key, piece = item
    chunks: list[Chunk] = []
    seen: list[LabelValues] = []
    file = InputFile(what=what, path=piece.file.plain if isinstance(piece, TableFile) else None)
    for table in piece.chunks():
        if len(table.data) or table.data.column_names == columns:
            table = aligned(table, columns, first)
            identities = None
            if roles.identity:
                identities, hashes = _identities(table, roles)
                file = ingested.extended(file, hashes, table.lines)
            chunks.append(_copy_chunk(worker, f"{key}-{len(chunks)}", table, roles, identities))
            values = [label_values(table, name) for name in roles.labels]
            seen = [old.union(new) for old, new in zip(seen, values, strict=True)] if seen else values
    if roles.identity:
        file = ingested.finished(file)
        chunks = [chunk.model_copy(update={"file": file}) for chunk in chunks]
    return chunks, seen


def stage_table(
    steps: StepRunner, key: str, table: InputTable, roles: Roles, stored: Manifest | None = None
) -> StagedTable:
    """Copy a table into the scratch space. `stored` is the manifest of the store that is appended to."""
    items = [(f"{key}-{index}", piece) for index, piece in enumerate(table.pieces)]
    ingested = IngestedFiles(stored.inputs if stored else ())
    shared = roles, table.head.data.column_names, table.head.name, table.what, ingested
    if isinstance(table.pieces[0], MemoryTable):
        copied = [steps.here(_copy_piece, items[0], *shared)]
    else:
        copied = steps.map(f"Reading {table.name}", _copy_piece, items, *shared)
    chunks: list[Chunk] = []
    found = [chunk for some, _ in copied for chunk in some]
    for chunk in [chunk for chunk in found if chunk.rows] or found[:1]:
        start = chunks[-1].start + chunks[-1].rows if chunks else 0
        chunks.append(chunk.model_copy(update={"start": start}))
    values = [[seen[index] for _, seen in copied if seen] for index in range(len(roles.labels))]
    return StagedTable(table.what, table.name, roles, chunks, values)


def row_numbers(steps: StepRunner, name: str, rows: int) -> StagedTable:
    """Return a node table without columns, which stands for the rows of a feature matrix."""
    piece = MemoryTable(pa.table({"row": pa.nulls(rows)}), "features")
    return stage_table(steps, "rows", InputTable("features", name, [piece], Table.of(name, piece.data[:0])), Roles())


def infer_labels(
    tables: Sequence[StagedTable], typing: LabelTyping, level: Level, owner: str = ""
) -> list[LabelColumn]:
    """Decide what the first table's label columns hold. The other tables have more rows of the same columns."""
    names = tables[0].roles.labels
    if len(names) == 1 and (is_unnamed(names[0]) or names[0].lower() == "label"):
        names = ["label"]
    labels = []
    for index, name in enumerate(names):
        seen = [values for table in tables for values in table.label_values[index]]
        labels.append(typing.column(tables[0].name, level, name, seen, owner))
    return labels
