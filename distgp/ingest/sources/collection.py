"""Work out which graph of a collection each node belongs to."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.ingest.columns.chunks import StagedTable
from distgp.ingest.columns.labels import encode_labels
from distgp.ingest.outline import GRAPHS, MEMBERSHIP
from distgp.ingest.sources.ids import NodeIndex
from distgp.ingest.steps import Worker
from distgp.store.manifest import LabelColumn
from distgp.tables.cells import as_array
from distgp.tables.table import Table, concat_chunks


def graph_ids(table: Table, column: str, kind: pa.DataType) -> pa.Array:
    """The ids of a graph table, which must all differ."""
    ids = as_array(table.data[column]).cast(kind)
    repeated = pc.index_in(ids, ids).to_numpy() != np.arange(len(ids))
    table.refuse(repeated, column, "graph {} is listed a second time. Keep one row for each graph.")
    return ids


def graph_labels(worker: Worker, graphs: StagedTable, labels: Sequence[LabelColumn]) -> pa.Table:
    """The graph table's columns `label_J`."""
    tables = [chunk.load(worker) for chunk in graphs.chunks]
    columns = {
        f"label_{index}": pa.chunked_array([encode_labels(table, name, label) for table in tables])
        for index, (name, label) in enumerate(zip(graphs.roles.labels, labels, strict=True))
    }
    return pa.table(columns)


def stage_collection(
    worker: Worker,
    index: NodeIndex,
    members: Sequence[StagedTable],
    graphs: StagedTable | None,
    labels: Sequence[LabelColumn],
) -> int:
    """Write GRAPHS and MEMBERSHIP from the tables that have a graph column, and return the number of graphs.

    Graphs stand in the order of the graph table, or else of their first mention.
    """
    chunks = [(staged, chunk) for staged in members for chunk in staged.chunks]
    integers = all(chunk.integer_graphs for staged in [*members, *filter(None, [graphs])] for chunk in staged.chunks)
    kind = pa.int64() if integers else pa.string()
    if graphs:
        listing = concat_chunks(graphs.name, [chunk.load(worker) for chunk in graphs.chunks])
        ids = graph_ids(listing, graphs.roles.columns["graph"], kind)
    else:
        seen = (chunk.load(worker).data[staged.roles.columns["graph"]].cast(kind) for staged, chunk in chunks)
        ids = pc.unique(pa.chunked_array(map(pc.unique, seen)))

    membership = np.full(index.nodes, -1, np.int32)
    for staged, chunk in chunks:
        table, column = chunk.load(worker), staged.roles.columns["graph"]
        rows = pc.index_in(as_array(table.data[column]).cast(kind), ids).fill_null(-1).to_numpy()
        table.refuse(
            rows < 0, column, f"graph {{}} is not in {graphs and graphs.name}. Correct the id, or list it there."
        )
        for nodes in index.numbers(worker, table, staged, chunk):
            known = (nodes >= 0) & (nodes < index.nodes)
            new = known & (membership[nodes * known] < 0)
            membership[nodes[new]] = rows[new]
            moved = known & (membership[nodes * known] != rows)
            table.refuse(moved, column, "a node of this row is in another graph than {}. Correct the graph.")
    if (membership < 0).any():
        raise InputError(
            f"{members[0].name}: {np.sum(membership < 0):,} nodes are in no graph. "
            'Give the node table a column "graph" that lists every node.'
        )
    empty = np.bincount(membership, minlength=len(ids)) == 0
    if graphs:
        listing.refuse(empty, graphs.roles.columns["graph"], "graph {} has no nodes. Remove it, or list its nodes.")
    columns = graph_labels(worker, graphs, labels) if graphs and labels else pa.table({})
    table = pa.table([ids, *columns.columns], ["graph", *columns.column_names])
    worker.put(GRAPHS, table.filter(~empty))
    worker.put_array(MEMBERSHIP, (np.cumsum(~empty) - 1).astype(np.int32)[membership])
    return int(np.sum(~empty))
