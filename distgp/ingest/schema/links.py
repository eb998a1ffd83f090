"""The steps that follow a schema's links: index each table's keys, and look the link columns up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.schema import NO_TIME, NodeTable
from distgp.ingest.columns.chunks import IDENTITY, Chunk
from distgp.ingest.schema.slices import node_hashes
from distgp.ingest.steps import StepWorker
from distgp.tables.cells import MISSING_WORDS, NEAR_IDS, near_match
from distgp.tables.keys import hash_keys, mix_hashes, read_keys
from distgp.tables.table import Table
from distgp.tables.time_window import TimeSample, sample_times
from distgp.tables.times import read_times

#: Under `--append`: the `hash`, `time`, `exists_from` and `node` of the store's rows that are linked to.
LINKED_ROWS = "layout/linked"


@dataclass(frozen=True)
class LinkedTable:
    """One of a schema's tables, in the scratch space."""

    table: NodeTable
    #: The number of its first row among all nodes.
    first: int
    chunks: list[Chunk]
    #: From each link column to the kind that it links to.
    links: dict[str, int]

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def nodes(self, chunk: Chunk) -> slice:
        return slice(self.first + chunk.start, self.first + chunk.start + chunk.rows)


def read_keys_and_times(worker: StepWorker, chunk: Chunk, table: NodeTable) -> tuple[bool, TimeSample]:
    """Save a chunk's times, and its keys or identities. Return whether its keys are integers, and some times."""
    rows = chunk.load(worker)
    columns = {"time": np.full(chunk.rows, NO_TIME)}
    if table.time and table.time_format:
        columns["time"] = read_times(rows, table.time, table.time_format)
    is_integer = True
    if IDENTITY in rows.data.column_names:
        columns["row"] = mix_hashes(rows.data[IDENTITY].to_numpy(), columns["time"])
    if table.key:
        keys = read_keys(rows, table.key)
        rows.refuse(np.asarray(keys.is_null()), table.key, "the key is missing. Fill it in, or remove the row.")
        columns["hash"] = hash_keys(keys)
        is_integer = keys.type == pa.int64() or not chunk.rows
    worker.put(f"staged/keys-{chunk.key}", pa.table(columns))
    return is_integer, sample_times(columns["time"])


def table_row(worker: StepWorker, linked: LinkedTable, row: int) -> Table:
    """Load one row of a table, so that a message can name its place."""
    chunk = next(chunk for chunk in linked.chunks if row < chunk.start + chunk.rows)
    return chunk.load(worker).rows(row - chunk.start, row - chunk.start + 1)


def index_keys(worker: StepWorker, linked: LinkedTable) -> None:
    """Sort the keys' hashes, and refuse a key that stands twice."""
    assert linked.table.key
    hashes = np.concatenate([worker.get(f"staged/keys-{chunk.key}")["hash"].to_numpy() for chunk in linked.chunks])
    order = hashes.argsort(kind="stable")
    hashes = hashes[order]
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1])
    if len(repeats):
        earliest = repeats[order[repeats + 1].argmin()]
        first, second = (table_row(worker, linked, row) for row in order[earliest : earliest + 2])
        problem = f"the key {{}} is a duplicate of line or row {first.lines[0]} of {first.name}. Keep one row for each."
        second.refuse(np.ones(1, bool), linked.table.key, problem)
    worker.put_array(f"staged/index-{linked.first}-hashes", hashes)
    worker.put_array(f"staged/index-{linked.first}-nodes", (order + linked.first).astype(np.int32))


def _look_up(worker: StepWorker, target: LinkedTable, wanted: np.ndarray) -> np.ndarray:
    """Each hash's node, or -1. Sorted queries walk through the index once, instead of jumping about in it."""
    nodes = np.full(len(wanted), -1, np.int32)
    if target.rows:
        hashes = worker.array(f"staged/index-{target.first}-hashes", np.int64)
        order = wanted.argsort()
        at = hashes.searchsorted(wanted[order]).clip(max=len(hashes) - 1)
        found = hashes[at] == wanted[order]
        nodes[order[found]] = worker.array(f"staged/index-{target.first}-nodes", np.int32)[at[found]]
    return nodes


def _look_up_stored(worker: StepWorker, tables: Sequence[LinkedTable], kind: int, wanted: np.ndarray) -> np.ndarray:
    hashes = pa.array(node_hashes(tables[kind].table.name, wanted))
    rows = pc.index_in(hashes, worker.get(LINKED_ROWS)["hash"])
    return pc.add(rows, sum(linked.rows for linked in tables)).fill_null(-1).to_numpy().astype(np.int32)


def resolve_links(
    worker: StepWorker, chunk: Chunk, linked: LinkedTable, tables: Sequence[LinkedTable], strict: bool, appends: bool
) -> list[int]:
    """Save each link column's nodes, and a hash of their cells. Returns each one's links to missing rows."""
    rows = chunk.load(worker)
    columns = {}
    cells = np.zeros(chunk.rows, np.int64)
    missing = []
    for number, (column, kind) in enumerate(linked.links.items()):
        keys = read_keys(rows, column)
        hashes = hash_keys(keys)
        nodes = _look_up(worker, tables[kind], hashes)
        if appends:
            stored = _look_up_stored(worker, tables, kind, hashes)
            nodes = np.where(stored < 0, nodes, stored)
        nodes = np.where(keys.is_valid(), nodes, -1)
        unknown = (nodes < 0) & np.asarray(keys.is_valid())
        if unknown.any() and keys.type == pa.string():
            unknown &= ~np.asarray(pc.is_in(pc.utf8_lower(keys), pa.array(MISSING_WORDS)))
        if strict and unknown.any():
            _refuse_link(worker, rows, column, unknown, tables[kind])
        columns[f"link_{number}"] = nodes
        cells = mix_hashes(cells, np.where(nodes >= 0, hashes, 0))
        missing.append(int(unknown.sum()))
    worker.put(f"staged/links-{chunk.key}", pa.table(columns | {"hash": cells}))
    return missing


def _refuse_link(worker: StepWorker, rows: Table, column: str, unknown: np.ndarray, target: LinkedTable) -> None:
    assert target.table.key
    near = ""
    if target.rows:
        known = read_keys(target.chunks[0].load(worker), target.table.key)[:NEAR_IDS]
        near = near_match(rows.data[column][int(unknown.argmax())].as_py(), known)
    problem = f'{{}} is not a key of table "{target.table.name}".{near}'
    rows.refuse(unknown, column, f"{problem} Correct it, or pass --unknown skip to drop such links.")


def check_alike(source: str, tables: Sequence[LinkedTable]) -> bool:
    """Whether the tables' times are dates. Refuses plain numbers beside dates."""
    timed = [linked.table for linked in tables if linked.rows and linked.table.time_format]
    by_style = {table.time_format.style: table for table in timed if table.time_format}
    dates = by_style.get("dates") or by_style.get("compact")
    if dates and (numbers := by_style.get("numbers")):
        raise InputError(
            f'{source}: table "{numbers.name}" has plain numbers in column "{numbers.time}", which are ambiguous '
            f'beside the dates of table "{dates.name}". Write them as dates.'
        )
    return bool(by_style.keys() - {"numbers"})
