"""Divide a bucket of a typed or timed graph's edge rows into its history and its plain edges."""

import numpy as np
import pyarrow as pa

from distgp.ingest.build.shuffle import HELD, MIRRORED
from distgp.ingest.staged import StagedGraph
from distgp.store.reader import list_column, matrix
from distgp.tables.cells import as_array


def link_rows(rows: pa.Table, graph: StagedGraph) -> pa.Table:
    """The same rows in the columns of the history."""
    keys = rows["key"].to_numpy()
    edge_type = rows["edge_type"].to_numpy()
    is_symmetric = np.array([relation.symmetric for relation in graph.relations], bool)[edge_type // 2]
    edge_type = edge_type + ((rows["flags"].to_numpy() & MIRRORED != 0) & ~is_symmetric)
    columns = {"src": keys & 0xFFFFFFFF, "dst": keys >> 32, "edge_type": edge_type, "time": rows["time"].to_numpy()}
    if "row" in rows.column_names:  # an undirected link's row also says in which direction it was written
        columns["row"] = rows["row"].to_numpy() + (rows["flags"].to_numpy() & MIRRORED)
    values = [rows["weight"].to_numpy()[:, None]] if graph.weighted else []
    if "x" in rows.column_names:
        values.append(matrix(as_array(rows["x"])))
    if values:
        columns["x"] = list_column(np.concatenate(values, axis=1, dtype=np.float32))
    return pa.table(columns)


def history_rows(rows: pa.Table, graph: StagedGraph, hashes: np.ndarray) -> pa.Table:
    """In the store's order. `hashes` are the nodes', by their internal ids."""
    links = link_rows(rows.filter(rows["flags"].to_numpy() & HELD == 0), graph)
    src, dst, edge_type, time = (column.to_numpy() for column in links.columns[:4])
    return links.take(np.lexsort((hashes[src], time, dst << 16 | edge_type)))


def plain_rows(rows: pa.Table, graph: StagedGraph) -> pa.Table:
    """What `merge_edges` would get without times. A pair that was linked before is no new link to hold out."""
    keys = rows["key"].to_numpy()
    flags = rows["flags"].to_numpy()
    is_loop = keys >> 32 == keys & 0xFFFFFFFF
    kept = (flags & MIRRORED == 0) | ~(is_loop | graph.directed)
    is_held = flags & HELD != 0
    if is_held.any():
        kept &= ~(is_held & np.isin(keys, keys[kept & ~is_held]))
    of_history = {"edge_type", "time", "x" if graph.tables else "row"}
    rows = rows.select([name for name in rows.column_names if name not in of_history])
    return rows if kept.all() else rows.filter(kept)
