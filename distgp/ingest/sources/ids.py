"""Number the nodes, whatever their ids look like, without holding the ids in memory.

DuckDB finds the distinct ids out of core. Each gets a 64-bit key, and the sorted keys are mapped from disk by every
worker, which looks its own chunks up in them. In a collection, each node's graph is then worked out.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import LabelColumn
from distgp.ingest.chunks import Chunk, StagedTable
from distgp.ingest.labels import encode_labels
from distgp.ingest.roles import Roles
from distgp.ingest.steps import GRAPHS, MEMBERSHIP, StepWorker
from distgp.log import counted
from distgp.store.reader import Store
from distgp.tables.limits import MAX_NODES, SLICE_ROWS
from distgp.tables.table import NEAR_IDS, Table, as_array, concat_chunks, near_match

_KEYS = "staged/keys"
_NUMBERS = "staged/numbers"
_OFFLINE: dict = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
MIN_DATABASE_BYTES = 96 << 20
MAX_SALTS = 100
IDS_PER_SLICE = SLICE_ROWS // 4


@dataclass(frozen=True)
class IdScheme:
    """The way in which the input's ids name nodes."""

    integers: bool
    kinds: list[str] | None
    #: Whether every table names the graph of each of its rows.
    in_graphs: bool
    #: The id of the first row of a table that has no ids.
    first: int

    @property
    def scope(self) -> Literal["kind", "graph"] | None:
        """What an id is unique within, if that is not the whole input."""
        return "kind" if self.kinds else "graph" if self.in_graphs else None

    @property
    def type(self) -> pa.DataType:
        return pa.int64() if self.integers else pa.string()

    def mentions(self, table: Table, roles: Roles, chunk: Chunk) -> list[pa.Table]:
        """Return for each id column a table with `id`, and with `scope` if ids are unique only within one."""
        ids = [table.array(name) for name in roles.id_columns]
        ids = ids or [pa.array(np.arange(chunk.rows) + chunk.start + self.first)]
        found = [pa.table({"id": column.cast(self.type)}) for column in ids]
        if self.scope == "graph":
            scopes = [table.data[roles.columns["graph"]].cast(pa.string())] * 2
        elif self.kinds and "kind" in roles.columns:
            scopes = [table.strings(roles.columns["kind"])]
            problem = f"{{}} is not one of --kinds {','.join(self.kinds)}. Correct it."
            table.refuse(~np.asarray(pc.is_in(scopes[0], pa.array(self.kinds))), roles.columns["kind"], problem)
        elif self.kinds:
            scopes = [pa.repeat(kind, chunk.rows) for kind in ([roles.kind] if roles.kind else self.kinds)]
        else:
            return found
        return [mention.append_column("scope", scope) for mention, scope in zip(found, scopes, strict=False)]


@dataclass(frozen=True)
class StoredIds:
    """The ids of the store that is appended to. They name nodes too, even if no new table lists them."""

    store: Store

    @property
    def are_integers(self) -> bool:
        return self.store.schema("nodes").field("id").type == pa.int64()

    @property
    def are_qualified(self) -> bool:
        """Whether the store's collection calls its nodes "graph/id"."""
        if not self.store.manifest.graphs:
            return False
        first = np.zeros(1, np.int64)
        graph = self.store.take("graphs", ["graph"], first)["graph"][0]
        return str(self.store.take("nodes", ["id"], first)["id"][0]).startswith(f"{graph}/")

    def condition(self, database: duckdb.DuckDBPyConnection, scheme: IdScheme) -> str:
        """Return the SQL condition for whether an id in the table `ids` is a node."""
        open_kinds = self.store.manifest.reading.open_kinds
        if "" in open_kinds:
            return "true"
        stored = self.store.table("nodes", ["id", "kind"] if scheme.kinds else ["id"])
        database.register("stored", stored.set_column(0, "id", stored["id"].cast(scheme.type)))
        if not scheme.kinds:
            return "listed IS NOT NULL OR id IN (SELECT id FROM stored)"
        database.register("open_kinds", pa.table({"kind": pa.array(open_kinds, pa.string())}))
        is_stored = "EXISTS (SELECT 1 FROM stored WHERE stored.id = ids.id AND stored.kind = ids.scope)"
        return f"listed IS NOT NULL OR scope IN (SELECT kind FROM open_kinds) OR {is_stored}"


def _keys(mentions: pa.Table, salt: int) -> np.ndarray:
    """Return a 64-bit key for each id. A plain integer is its own key, and other ids are hashed with `salt`."""
    scoped = "scope" in mentions.column_names
    if mentions["id"].type == pa.int64() and not scoped:
        return mentions["id"].to_numpy()
    with duckdb.connect(config=_OFFLINE) as database:
        database.register("mentions", mentions)
        scope = "strlen(scope), ':', scope, " if scoped else ""
        hashed = database.sql(f"SELECT hash(concat({salt}, ':', {scope} id)) AS key FROM mentions")
        return pa.table(hashed)["key"].to_numpy().view(np.int64)


class NodeIndex(Config):
    """The numbering of the nodes, by which any worker can look ids up."""

    naming: IdScheme
    salt: int
    nodes: int
    #: The number of ids that the node table lacks, and that are therefore no nodes.
    unknown: int
    #: Whether ids repeat across graphs, and are stored as "graph/id".
    qualified: bool
    #: The node slices with `id`, and with `kind` under `--kinds`.
    slices: list[str]
    #: The value of `Reading.open_kinds`.
    open_kinds: list[str]
    #: The name of the table that lists the nodes, for messages.
    node_list: str = ""
    #: Whether a row with an unknown id is refused, rather than skipped.
    strict: bool = False

    def lookup(self, worker: StepWorker, table: Table, roles: Roles, chunk: Chunk) -> np.ndarray:
        """Return the [id columns, rows] node of each id in a chunk, or -1 for an unknown id."""
        if not roles.id_columns:
            return np.arange(chunk.rows, dtype=np.int32)[None] + chunk.start
        keys = worker.array(_KEYS, np.int64)
        numbers = worker.array(_NUMBERS, np.int32)
        nodes = np.empty((len(roles.id_columns), chunk.rows), np.int32)
        for column, mentions in enumerate(self.naming.mentions(table, roles, chunk)):
            wanted = _keys(mentions, self.salt)
            if int(keys[-1]) - int(keys[0]) == len(keys) - 1:
                nodes[column] = numbers[wanted - keys[0]]
            else:
                # Sorted queries walk through the keys once, instead of jumping about in them.
                order = np.argsort(wanted)
                nodes[column, order] = numbers[np.searchsorted(keys, wanted[order])]
        return nodes

    def load(self, worker: StepWorker, chunk: Chunk, roles: Roles) -> tuple[Table, np.ndarray]:
        """Load a chunk with its [id columns, rows] nodes. Rows with an unknown id are refused or skipped."""
        table = chunk.load(worker)
        nodes = self.lookup(worker, table, roles, chunk)
        unknown = nodes.min(axis=0) < 0
        if self.strict and unknown.any():
            column = roles.id_columns[nodes[:, unknown.argmax()].argmin()]
            wanted = table.data[column][unknown.argmax()].as_py()
            ids = pa.concat_tables(map(worker.get, self.slices[: NEAR_IDS // IDS_PER_SLICE]))["id"]
            problem = f"node {{}} is not in {self.node_list} ({counted(self.unknown, 'such id')})."
            way_out = " Correct the ids, or pass --unknown skip or --unknown add."
            table.refuse(unknown, column, problem + near_match(wanted, as_array(ids)) + way_out)
        known = ~unknown & (nodes.max(axis=0) < self.nodes)
        if known.all():
            return table, nodes
        return table.take(np.flatnonzero(known)), nodes.compress(known, axis=1)


def _all_mentions(
    worker: StepWorker, scheme: IdScheme, node_list: StagedTable | None, tables: Sequence[StagedTable]
) -> Iterator[pa.RecordBatch]:
    for staged in tables:
        for chunk in staged.chunks:
            mentions = pa.concat_tables(scheme.mentions(chunk.load(worker), staged.roles, chunk))
            if staged is node_list:
                rows = pa.array(np.arange(chunk.rows) + chunk.start)
            else:
                mentions = mentions.group_by(mentions.column_names, use_threads=False).aggregate([])
                rows = pa.nulls(len(mentions), pa.int64())
            yield from mentions.append_column("listed", rows).to_batches(1 << 16)


def build_index(
    worker: StepWorker,
    scheme: IdScheme,
    node_list: StagedTable | None,
    tables: Sequence[StagedTable],
    add_unknown: bool,
    stored: StoredIds | None = None,
) -> NodeIndex:
    """Number the ids of `node_list`, which is one of `tables`, in its order, and further ids in sorted order.

    An id that `node_list` lacks is a node only under `add_unknown`, or if no id of its node type is listed. Salts are
    tried until no two ids have the same key.
    """
    names = "scope, id" if scheme.scope else "id"
    scope = [("scope", pa.string())] if scheme.scope else []
    schema = pa.schema([("id", scheme.type), *scope, ("listed", pa.int64())])
    is_node = "true" if add_unknown or node_list is None else "listed IS NOT NULL"
    if scheme.kinds:
        is_node += " OR scope NOT IN (SELECT DISTINCT scope FROM ids WHERE listed IS NOT NULL)"
    config = _OFFLINE | {"memory_limit": f"{max(worker.memory // 2, MIN_DATABASE_BYTES)}B"}
    with tempfile.TemporaryDirectory() as spill, duckdb.connect(config=config | {"temp_directory": spill}) as database:
        database.execute("SET enable_progress_bar = false")
        database.execute("SET preserve_insertion_order = false")
        batches = _all_mentions(worker, scheme, node_list, tables)
        database.register("mentions", pa.RecordBatchReader.from_batches(schema, batches))
        database.execute(f"CREATE TABLE ids AS SELECT {names}, min(listed) AS listed FROM mentions GROUP BY ALL")
        distinct = "count(DISTINCT id)" if scheme.scope == "graph" else "count(*)"
        total, plain = database.execute(f"SELECT count(*), {distinct} FROM ids").fetchall()[0]
        qualified = plain < total or bool(stored and scheme.scope == "graph" and stored.are_qualified)
        open_kinds = [] if node_list else [""]
        if scheme.kinds and node_list:
            listed = database.execute("SELECT DISTINCT scope FROM ids WHERE listed IS NOT NULL").fetchall()
            open_kinds = [kind for kind in scheme.kinds if (kind,) not in listed]
        if stored and not add_unknown and not stored.store.manifest.graphs:
            is_node = stored.condition(database, scheme)
        query = f"SELECT {names}, {is_node} AS is_node FROM ids ORDER BY is_node DESC, listed NULLS LAST, {names}"
        for salt in range(MAX_SALTS):
            keys = np.empty(total, np.int64)
            slices = []
            start = nodes = 0
            for batch in pa.RecordBatchReader.from_stream(database.sql(query)):
                for offset in range(0, len(batch), IDS_PER_SLICE):
                    rows = pa.table(batch.slice(offset, IDS_PER_SLICE))
                    keys[start : start + len(rows)] = _keys(rows, salt)
                    start += len(rows)
                    rows = rows.filter(rows["is_node"])
                    slices.append(worker.put(f"staged/ids-{start}", _id_slice(rows, nodes, scheme, qualified)))
                    nodes += len(rows)
            order = np.argsort(keys)
            keys = keys[order]
            if not (keys[1:] == keys[:-1]).any():
                break
    order[order >= min(nodes, MAX_NODES)] = -1
    worker.put_array(_KEYS, keys)
    worker.put_array(_NUMBERS, order.astype(np.int32))
    return NodeIndex(
        naming=scheme,
        salt=salt,
        nodes=nodes,
        unknown=total - nodes,
        qualified=qualified,
        slices=slices,
        open_kinds=open_kinds,
    )


def _id_slice(rows: pa.Table, start: int, scheme: IdScheme, qualified: bool) -> pa.Table:
    columns = {"node": np.arange(len(rows)) + start, "id": as_array(rows["id"])}
    if qualified:
        columns["id"] = pc.binary_join_element_wise(as_array(rows["scope"]), rows["id"].cast(pa.string()), "/")
    if scheme.kinds:
        columns["kind"] = as_array(rows["scope"])
    return pa.table(columns)


def id_type(tables: Sequence[StagedTable]) -> pa.DataType:
    """Return the Arrow type of the graphs' ids in these tables."""
    return pa.int64() if all(chunk.integer_graphs for staged in tables for chunk in staged.chunks) else pa.string()


def graph_ids(worker: StepWorker, graphs: StagedTable, arrow_type: pa.DataType) -> tuple[Table, pa.Array]:
    """Return the whole graph table and its ids, and refuse a repeated id."""
    table = concat_chunks(graphs.name, [chunk.load(worker) for chunk in graphs.chunks])
    ids = table.array(graphs.roles.columns["graph"]).cast(arrow_type)
    repeated = pc.index_in(ids, ids).to_numpy() != np.arange(len(ids))
    problem = "graph {} is listed a second time. Keep one row for each graph."
    table.refuse(repeated, graphs.roles.columns["graph"], problem)
    return table, ids


def graph_labels(worker: StepWorker, graphs: StagedTable, labels: Sequence[LabelColumn]) -> dict[str, pa.ChunkedArray]:
    """Return the graph table's encoded labels as the columns `label_J`."""
    tables = [chunk.load(worker) for chunk in graphs.chunks]
    return {
        f"label_{index}": pa.chunked_array([encode_labels(table, name, label) for table in tables])
        for index, (name, label) in enumerate(zip(graphs.roles.labels, labels, strict=True))
    }


def stage_collection(
    worker: StepWorker,
    index: NodeIndex,
    members: Sequence[StagedTable],
    graphs: StagedTable | None,
    labels: Sequence[LabelColumn],
) -> int:
    """Write `GRAPHS` and `MEMBERSHIP` from the `members`, the tables with a graph column. Return the number of graphs.

    Graphs are in the order of the graph table, or else of their first mention.
    """
    chunks = [(chunk, staged.roles) for staged in members for chunk in staged.chunks]
    arrow_type = id_type([*members, graphs] if graphs else members)
    if graphs:
        listing, ids = graph_ids(worker, graphs, arrow_type)
    else:
        seen = (chunk.load(worker).data[roles.columns["graph"]].cast(arrow_type) for chunk, roles in chunks)
        ids = pc.unique(pa.chunked_array(map(pc.unique, seen)))

    membership = np.full(index.nodes, -1, np.int32)
    for chunk, roles in chunks:
        table = chunk.load(worker)
        column = roles.columns["graph"]
        rows = pc.index_in(table.array(column).cast(arrow_type), ids).fill_null(-1).to_numpy()
        if graphs:
            table.refuse(rows < 0, column, f"graph {{}} is not in {graphs.name}. Correct the id, or list it there.")
        for nodes in index.lookup(worker, table, roles, chunk):
            known = (nodes >= 0) & (nodes < index.nodes)
            new = known & (membership.take(nodes, mode="clip") < 0)
            membership[nodes[new]] = rows[new]
            moved = known & (membership.take(nodes, mode="clip") != rows)
            table.refuse(moved, column, "a node of this row is in another graph than {}. Correct the graph.")
    if (membership < 0).any():
        raise InputError(
            f"{members[0].name}: {np.sum(membership < 0):,} nodes are in no graph. "
            'Give the node table a column "graph" that lists every node.'
        )
    empty = np.bincount(membership, minlength=len(ids)) == 0
    columns = {"graph": ids}
    if graphs:
        listing.refuse(empty, graphs.roles.columns["graph"], "graph {} has no nodes. Remove it, or list its nodes.")
        columns |= graph_labels(worker, graphs, labels)
    worker.put(GRAPHS, pa.table(columns).filter(~empty))
    worker.put_array(MEMBERSHIP, (np.cumsum(~empty) - 1).astype(np.int32)[membership])
    return int(np.sum(~empty))
