"""Find the staged nodes that the store has already, and give the others the internal ids after its last."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import NO_TIME, UNKNOWN_TIME
from distgp.ingest.append.fit import Overlap, find_matches, like_stored, other_values
from distgp.ingest.layout import POSITIONS, Layout, bucket_rows, edge_cuts
from distgp.ingest.steps import GRAPHS, MEMBERSHIP, StagedGraph, StepWorker, check_size
from distgp.store.reader import NodeTypeIndex, Store, edge_key, matrix
from distgp.tables.hashing import hash_matrix, mix_hashes
from distgp.tables.table import as_array

#: An int32 array with the internal id of each staged node.
INTERNAL_IDS = "layout/internal"
#: A table of the staged nodes that are new or must be compared, in the order of `POSITIONS`. It has their `internal`
#: ids, and says whether each `has_features`.
CHECKED = "layout/checked"
#: The rows of `GRAPHS` with their `size`, and their `internal` number in the store or -1 if they are new.
PLACED_GRAPHS = "layout/graphs"


class Placement(Config):
    """Where an append's nodes go."""

    #: The buckets of nodes hold the rows of `CHECKED`, except for the last, which holds all other nodes.
    layout: Layout
    #: The number of new nodes, in all and for each node type of a typed graph.
    nodes: int
    type_rows: list[int] = Field(default_factory=list)


def _column(worker: StepWorker, graph: StagedGraph, name: str) -> pa.Array:
    """Return one column of all node slices, in the staged order."""
    slices = [rows.select(["node", name]) for rows in map(worker.get, graph.node_slices) if name in rows.column_names]
    rows = pa.concat_tables(slices)
    return as_array(rows[name].take(rows["node"].to_numpy().argsort()))


def has_labels(rows: pa.Table) -> bool:
    return any(name.startswith("label_") for name in rows.column_names)


def _index_in(given: pa.Array, stored: pa.ChunkedArray) -> np.ndarray:
    """Return the position of each distinct given id among the stored ones, or -1. Only the given ids are hashed."""
    positions = pc.index_in(stored, given).fill_null(-1).to_numpy()
    found = np.full(len(given), -1)
    found[positions[positions >= 0]] = np.flatnonzero(positions >= 0)
    return found


def _by_id(worker: StepWorker, graph: StagedGraph, store: Store) -> np.ndarray:
    """Return the internal id of each staged node that the store has, or -1."""
    stored = store.table("nodes", ["id", "kind"] if graph.kinds else ["id"])
    ids = like_stored(_column(worker, graph, "id"), stored["id"].type, graph.source)
    if not graph.kinds:
        return _index_in(ids, stored["id"])
    pairs = ((_column(worker, graph, "kind"), ids), (stored["kind"], stored["id"]))
    return _index_in(*(pc.binary_join_element_wise(kinds, own.cast(pa.string()), "\0") for kinds, own in pairs))


def _stored_column(store: Store, node_type: int, name: str) -> np.ndarray:
    return pa.chunked_array([batch[name] for batch in store.batches_of_type(node_type, [name])], pa.int64()).to_numpy()


def _in_tables(worker: StepWorker, graph: StagedGraph, store: Store, overlap: Overlap) -> np.ndarray:
    """Find a typed graph's rows by the hashes of their keys, or by their identities if their table has no key.

    Where the store or the input lacks identities, `hash` stands in, which covers a keyless row's stored values.
    """
    has_identities = graph.has_identities and "row" in store.schema("nodes").names
    staged = {name: _column(worker, graph, name).to_numpy(False) for name in ("hash", "row", "seen", "time")}
    found = []
    stop = 0
    for node_type, table in enumerate(graph.tables):
        rows = slice(stop, stop := stop + sum(table.rows))
        if not sum(table.rows):
            continue
        name = "row" if has_identities and not table.key else "hash"
        stored = _stored_column(store, node_type, name)
        if table.key:
            matches = find_matches(staged[name][rows], stored)
        else:
            what = f'rows of table "{table.name}", which has no key,'
            matches = overlap.find_repeats(staged[name][rows], stored, staged["seen"][rows], what)
            if overlap.choice != "add" and matches.min() < 0:
                overlap.refuse_restamped(matches, staged["hash"][rows], _stored_column(store, node_type, "hash"), what)
                times = _stored_column(store, node_type, "time")
                is_past = bool(table.time) & (times < times.max(initial=NO_TIME, where=times != UNKNOWN_TIME))
                overlap.refuse_corrections(matches, staged["time"][rows], times, what, is_past)
        found.append(np.r_[NodeTypeIndex(store.manifest).nodes_of(node_type), -1][matches])
    return np.concatenate(found)


def _of_collection(worker: StepWorker, graph: StagedGraph, store: Store, overlap: Overlap) -> np.ndarray:
    """Find graphs by their ids. Those without ids are found by their content, or numbered on from the store's last."""
    membership = worker.array(MEMBERSHIP, np.int32)
    graphs = worker.get(GRAPHS)
    sizes = np.bincount(membership, minlength=graph.graphs)
    stored = store.table("graphs", ["graph", "size"])
    stored_sizes = stored["size"].to_numpy()
    firsts = stored_sizes.cumsum() - stored_sizes
    ids = like_stored(as_array(graphs["graph"]), stored["graph"].type, graph.source)
    if graph.numbered_graphs:
        if stored["graph"].type != pa.int64():
            raise InputError(f'{graph.source}: its graphs have no ids, but the store\'s do. Add a column "graph".')
        identities = staged_identities(worker, graph), stored_identities(store, stored_sizes)
        known = overlap.find_repeats(*identities, False, "graphs, which have no ids,")
        # The numbers of rows that gave no graph are left out, as in the first export.
        numbers = ids.to_numpy() - np.cumsum(known >= 0) + pc.max(stored["graph"]).as_py() + 1
        ids = pa.array(np.where(known < 0, numbers, stored["graph"].to_numpy()[known]))
    else:
        known = _index_in(ids, stored["graph"])
        if (has_grown := (known >= 0) & (sizes != stored_sizes[known])).any():
            raise other_values(graph, f'graph "{ids[int(has_grown.argmax())]}"', "nodes")
    columns = {"graph": ids, "size": sizes, "internal": known}
    worker.put(PLACED_GRAPHS, pa.table(dict(zip(graphs.column_names, graphs.columns, strict=True)) | columns))

    owner = known[membership]
    if graph.numbered_nodes:
        return np.where(owner < 0, -1, firsts[owner] + ranks_within(membership))
    nodes = _by_id(worker, graph, store)
    has_moved = firsts.searchsorted(nodes, "right") - 1 != owner
    if has_moved.any():
        raise other_values(graph, f'node "{_column(worker, graph, "id")[int(has_moved.argmax())]}" or its graph', "ids")
    return nodes


def place_nodes(worker: StepWorker, graph: StagedGraph, store: Store, overlap: Overlap) -> Placement:
    """Save the internal id of every staged node, and plan the buckets in which rows are compared and written."""
    manifest = store.manifest
    order = np.arange(graph.nodes)
    if graph.graphs:
        internal = _of_collection(worker, graph, store, overlap)
        order = worker.array(MEMBERSHIP, np.int32).argsort(kind="stable")
    else:
        internal = _in_tables(worker, graph, store, overlap) if graph.tables else _by_id(worker, graph, store)
    is_new = internal < 0
    count = int(is_new.sum())
    check_size(graph.source, manifest.nodes + count, 0)
    internal[order[is_new[order]]] = manifest.nodes + np.arange(count)

    has_features = np.arange(graph.nodes) < (graph.nodes if graph.listed is None else graph.listed)
    is_checked = is_new | has_features
    for rows in map(worker.get, graph.node_slices if graph.label_names("node") else ()):
        if has_labels(rows):
            is_checked[rows["node"].to_numpy()] = True
    checked = order[is_checked[order]]
    worker.put(CHECKED, pa.table({"internal": internal[checked], "has_features": has_features[checked]}))
    positions = np.full(graph.nodes, len(checked), np.int32)
    positions[checked] = np.arange(len(checked))
    worker.put_array(POSITIONS, positions)
    if graph.linked_rows:
        internal = np.r_[internal, worker.get(graph.linked_rows)["node"].to_numpy()]
    worker.put_array(INTERNAL_IDS, internal.astype(np.int32))

    node_rows, edge_rows = bucket_rows(graph, worker.memory)
    bounds = np.array([0, manifest.nodes + count])
    layout = Layout(
        bounds=bounds.tolist(),
        graph_bounds=[],
        # Half of each bucket is left for the stored rows.
        node_buckets=[*range(0, len(checked), math.ceil(node_rows.min() / 2)), len(checked)],
        edge_buckets=edge_cuts(worker, graph, internal, bounds, edge_rows),
    )
    ends = np.cumsum([sum(table.rows) for table in graph.tables], dtype=np.int64)
    type_rows = [int(own.sum()) for own in np.split(is_new, ends)[:-1]]
    return Placement(layout=layout, nodes=count, type_rows=type_rows)


def ranks_within(membership: np.ndarray) -> np.ndarray:
    """Return each node's position among the nodes of its graph."""
    sizes = np.bincount(membership)
    return membership.argsort(kind="stable").argsort() - (sizes.cumsum() - sizes)[membership]


def _graph_identities(
    membership: np.ndarray, features: Iterable[pa.Array], edges: Iterable[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Return a hash of each graph's features and edges, by which graphs without ids are recognised.

    `features` must come in the order of the nodes, and `edges` must list each edge as the store does.
    """
    ranks = ranks_within(membership)
    hashes = np.bincount(membership)
    start = 0
    for x in features:
        nodes = slice(start, start + len(x))
        np.add.at(hashes, membership[nodes], mix_hashes(hash_matrix(matrix(as_array(x))), ranks[nodes]))
        start += len(x)
    for src, dst in edges:
        np.add.at(hashes, membership[dst], mix_hashes(edge_key(ranks[src], ranks[dst]), 0))
    return hashes


def staged_identities(worker: StepWorker, graph: StagedGraph) -> np.ndarray:
    """Return the hash of each staged graph."""
    ends = pa.concat_tables(worker.get(name).select(["src", "dst"]) for name in graph.edge_slices)
    src, dst = (column.to_numpy() for column in ends.columns)
    keys = np.unique(edge_key(src, dst) if graph.directed else np.r_[edge_key(src, dst), edge_key(dst, src)])
    features = (worker.get(name)["x_0"] for name in graph.node_slices if graph.node_features)
    return _graph_identities(worker.array(MEMBERSHIP, np.int32), features, [(keys & 0xFFFFFFFF, keys >> 32)])


def stored_identities(store: Store, sizes: np.ndarray) -> np.ndarray:
    """Return the hash of each stored graph, given their numbers of nodes."""
    has_features = store.manifest.node_features.origin != "degree"
    features = (batch["x"] for batch in store.batches("nodes", ["x"])) if has_features else ()
    edges = ((batch["src"].to_numpy(), batch["dst"].to_numpy()) for batch in store.batches("edges", ["src", "dst"]))
    return _graph_identities(np.arange(len(sizes)).repeat(sizes), features, edges)
