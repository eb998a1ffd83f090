"""Number the nodes, whatever their ids look like, without holding the ids in memory.

DuckDB finds the distinct ids out of core. Each gets a 64-bit key, and the sorted keys are mapped from disk by every
worker, which looks its own chunks up in them.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.ingest.columns.chunks import Chunk, StagedTable
from distgp.ingest.steps import Worker
from distgp.log import counted
from distgp.tables.cells import as_array
from distgp.tables.limits import MAX_NODES, SLICE_ROWS
from distgp.tables.table import Table

_KEYS, _NUMBERS = "staged/keys", "staged/numbers"
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}


@dataclass(frozen=True)
class IdScheme:
    """How ids name nodes."""

    integers: bool
    #: What an id is unique within, besides the whole input.
    scope: Literal["kind", "graph"] | None = None
    kinds: tuple[str, str] | None = None

    @property
    def type(self) -> pa.DataType:
        return pa.int64() if self.integers else pa.string()

    def mentions(self, table: Table, staged: StagedTable, chunk: Chunk) -> list[pa.Table]:
        """A table of `id`, and `scope` if there is one, for each id column. Without ids, rows count from 0."""
        roles, rows = staged.roles, len(table.data)
        ids = [as_array(table.data[name]) for name in roles.id_columns] or [pa.array(np.arange(rows) + chunk.start)]
        found = [pa.table({"id": column.cast(self.type)}) for column in ids]
        if self.scope == "graph":
            scopes = [table.data[roles.columns["graph"]].cast(pa.string())] * 2
        elif self.kinds and "kind" in roles.columns:
            scopes = [table.written(roles.columns["kind"]).cast(pa.string())]
            other = ~pc.is_in(scopes[0], pa.array(self.kinds)).to_numpy(zero_copy_only=False)
            table.refuse(
                other, roles.columns["kind"], f"{{}} is not one of --kinds {','.join(self.kinds)}. Correct it."
            )
        elif self.kinds:
            scopes = [pa.repeat(kind, rows) for kind in ([roles.kind] if roles.kind else self.kinds)]
        else:
            return found
        return [mention.append_column("scope", scope) for mention, scope in zip(found, scopes, strict=False)]


@contextmanager
def _database(memory: int) -> Iterator[duckdb.DuckDBPyConnection]:
    with tempfile.TemporaryDirectory() as spill:
        limits = {"memory_limit": f"{max(memory // 2, 96 << 20)}B", "temp_directory": spill}
        with duckdb.connect(config={**_OFFLINE, **limits}) as database:  # type: ignore[dict-item]
            database.execute("SET enable_progress_bar = false")
            yield database


def _keys(mentions: pa.Table, salt: int) -> np.ndarray:
    """A plain integer is its own key. Anything else is hashed; `build_index` tries salts until no keys collide."""
    scoped = "scope" in mentions.column_names
    if mentions["id"].type == pa.int64() and not scoped:
        return mentions["id"].to_numpy()
    with duckdb.connect(config=dict(_OFFLINE)) as database:  # type: ignore[arg-type]
        database.register("mentions", mentions)
        scope = "strlen(scope), ':', scope, " if scoped else ""
        hashed = database.sql(f"SELECT hash(concat({salt}, ':', {scope} id)) AS key FROM mentions")
        return pa.table(hashed)["key"].to_numpy().view(np.int64)


class NodeIndex(Config):
    naming: IdScheme
    salt: int
    nodes: int
    #: Ids that the node table lacks, and that are no nodes.
    unknown: int
    #: Whether ids repeat across graphs, and are stored as "graph/id".
    qualified: bool
    #: Node slices with `id`, and `kind` if there are kinds.
    slices: list[str]

    def numbers(self, worker: Worker, table: Table, staged: StagedTable, chunk: Chunk) -> list[np.ndarray]:
        """The node of each row, for each id column; -1 for an unknown id."""
        if not staged.roles.id_columns:
            return [np.arange(len(table.data), dtype=np.int32) + chunk.start]
        keys, numbers = worker.array(_KEYS, np.int64), worker.array(_NUMBERS, np.int32)
        found = []
        for mentions in self.naming.mentions(table, staged, chunk):
            wanted = _keys(mentions, self.salt)
            if int(keys[-1]) - int(keys[0]) == len(keys) - 1:
                found.append(numbers[wanted - keys[0]])
                continue
            # Sorted queries walk through the keys once, instead of jumping about in them.
            order, result = np.argsort(wanted), np.empty(len(wanted), np.int32)
            result[order] = numbers[np.searchsorted(keys, wanted[order])]
            found.append(result)
        return found


def _all_mentions(
    worker: Worker, naming: IdScheme, node_list: StagedTable | None, others: Sequence[StagedTable]
) -> Iterator[pa.RecordBatch]:
    for staged in [*filter(None, [node_list]), *others]:
        for chunk in staged.chunks if staged is node_list or staged.roles.id_columns else []:
            mentions = pa.concat_tables(naming.mentions(chunk.load(worker), staged, chunk))
            if staged is node_list:
                rows = pa.array(np.arange(chunk.rows) + chunk.start)
            else:
                mentions = mentions.group_by(mentions.column_names, use_threads=False).aggregate([])
                rows = pa.nulls(len(mentions), pa.int64())
            yield from mentions.append_column("listed", rows).to_batches(1 << 16)


def build_index(
    worker: Worker, naming: IdScheme, node_list: StagedTable | None, others: Sequence[StagedTable], add_unknown: bool
) -> NodeIndex:
    """The node list's ids are numbered in its order, and further ids after them in sorted order.

    An id that the node list lacks is a node only if `add_unknown`, or if the node list lists none of its kind.
    """
    names = "scope, id" if naming.scope else "id"
    schema = pa.schema(
        [("id", naming.type), *([("scope", pa.string())] if naming.scope else []), ("listed", pa.int64())]
    )
    is_node = "true" if add_unknown or node_list is None else "listed IS NOT NULL"
    if naming.kinds:
        is_node += " OR scope NOT IN (SELECT DISTINCT scope FROM ids WHERE listed IS NOT NULL)"
    with _database(worker.memory) as database:
        database.execute("SET preserve_insertion_order = false")
        batches = _all_mentions(worker, naming, node_list, others)
        database.register("mentions", pa.RecordBatchReader.from_batches(schema, batches))
        database.execute(f"CREATE TABLE ids AS SELECT {names}, min(listed) AS listed FROM mentions GROUP BY ALL")
        distinct = "count(DISTINCT id)" if naming.scope == "graph" else "count(*)"
        total, plain = database.execute(f"SELECT count(*), {distinct} FROM ids").fetchall()[0]
        query = f"SELECT {names}, {is_node} AS is_node FROM ids ORDER BY is_node DESC, listed NULLS LAST, {names}"
        for salt in range(100):
            keys, slices, start, nodes = np.empty(total, np.int64), [], 0, 0
            for batch in pa.RecordBatchReader.from_stream(database.sql(query)):
                for offset in range(0, len(batch), SLICE_ROWS // 4):
                    rows = pa.table(batch.slice(offset, SLICE_ROWS // 4))
                    keys[start : start + len(rows)] = _keys(rows, salt)
                    start += len(rows)
                    rows = rows.filter(rows["is_node"])
                    slices.append(worker.put(f"staged/ids-{start}", _id_slice(rows, nodes, naming, plain < total)))
                    nodes += len(rows)
            order = np.argsort(keys)
            keys = keys[order]
            if not (keys[1:] == keys[:-1]).any():
                break
    order[order >= min(nodes, MAX_NODES)] = -1
    worker.put_array(_KEYS, keys)
    worker.put_array(_NUMBERS, order.astype(np.int32))
    return NodeIndex(
        naming=naming, salt=salt, nodes=nodes, unknown=total - nodes, qualified=plain < total, slices=slices
    )


def _id_slice(rows: pa.Table, start: int, naming: IdScheme, qualified: bool) -> pa.Table:
    columns = {"node": np.arange(len(rows)) + start, "id": as_array(rows["id"])}
    if qualified:
        columns["id"] = pc.binary_join_element_wise(as_array(rows["scope"]), rows["id"].cast(pa.string()), "/")
    if naming.kinds:
        columns["kind"] = as_array(rows["scope"])
    return pa.table(columns)


def refuse_unknown(
    table: Table, staged: StagedTable, numbers: Sequence[np.ndarray], index: NodeIndex, node_list: str
) -> None:
    """Raise for the first row with an id that is no node."""
    unknown = np.logical_or.reduce([found < 0 for found in numbers])
    if unknown.any():
        column = next(
            name for name, found in zip(staged.roles.id_columns, numbers, strict=True) if found[unknown.argmax()] < 0
        )
        table.refuse(
            unknown,
            column,
            f"node {{}} is not in {node_list} ({counted(index.unknown, 'such id')}). "
            "Ids are compared exactly as typed. Correct them, or pass --unknown skip or --unknown add.",
        )
