"""Work out which graph of a collection each node belongs to."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import LabelColumn
from distgp.ingest.columns.chunks import StagedTable
from distgp.ingest.columns.labels import encode_labels
from distgp.ingest.sources.ids import NodeIndex
from distgp.ingest.staged import GRAPHS, MEMBERSHIP
from distgp.ingest.steps import StepWorker
from distgp.tables.table import Table, concat_chunks


def id_type(tables: Sequence[StagedTable]) -> pa.DataType:
    """Of the graphs' ids in these tables."""
    return pa.int64() if all(chunk.integer_graphs for staged in tables for chunk in staged.chunks) else pa.string()


def graph_ids(worker: StepWorker, graphs: StagedTable, kind: pa.DataType) -> tuple[Table, pa.Array]:
    """The whole graph table and its ids, which must all differ."""
    table = concat_chunks(graphs.name, [chunk.load(worker) for chunk in graphs.chunks])
    ids = table.array(graphs.roles.columns["graph"]).cast(kind)
    repeated = pc.index_in(ids, ids).to_numpy() != np.arange(len(ids))
    problem = "graph {} is listed a second time. Keep one row for each graph."
    table.refuse(repeated, graphs.roles.columns["graph"], problem)
    return table, ids


def graph_labels(worker: StepWorker, graphs: StagedTable, labels: Sequence[LabelColumn]) -> dict[str, pa.ChunkedArray]:
    """The graph table's columns `label_J`."""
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
    """Write GRAPHS and MEMBERSHIP from the tables that have a graph column, and return the number of graphs.

    Graphs stand in the order of the graph table, or else of their first mention.
    """
    chunks = [(chunk, staged.roles) for staged in members for chunk in staged.chunks]
    kind = id_type([*members, graphs] if graphs else members)
    if graphs:
        listing, ids = graph_ids(worker, graphs, kind)
    else:
        seen = (chunk.load(worker).data[roles.columns["graph"]].cast(kind) for chunk, roles in chunks)
        ids = pc.unique(pa.chunked_array(map(pc.unique, seen)))

    membership = np.full(index.nodes, -1, np.int32)
    for chunk, roles in chunks:
        table = chunk.load(worker)
        column = roles.columns["graph"]
        rows = pc.index_in(table.array(column).cast(kind), ids).fill_null(-1).to_numpy()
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
