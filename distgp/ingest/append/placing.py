"""Find the staged nodes that the store has already, and give the others the internal ids after its last."""

import hashlib
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from distgp.config import Config
from distgp.errors import InputError
from distgp.ingest.append.fit import find_repeats, like_stored
from distgp.ingest.build.layout import POSITIONS, Layout, bucket_rows, edge_cuts
from distgp.ingest.staged import GRAPHS, MEMBERSHIP, StagedGraph, check_size
from distgp.ingest.steps import StepWorker
from distgp.store.kinds import KindIndex
from distgp.store.reader import Store, matrix
from distgp.tables.cells import as_array

#: An int32 array with the internal id of each staged node.
INTERNAL_IDS = "layout/internal"
#: A row for each staged node that is new or to be compared, in the order of `POSITIONS`: its `internal` id, and
#: whether it `has_features`.
CHECKED = "layout/checked"
#: The rows of GRAPHS with their `size`, and the `internal` number of those that the store has, or -1.
PLACED_GRAPHS = "layout/graphs"


class Placement(Config):
    #: Its buckets of nodes hold those of `CHECKED`, but for the last, which holds the others.
    layout: Layout
    #: How many are new; and for each of a typed graph's kinds.
    nodes: int
    kind_rows: list[int] = Field(default_factory=list)
    #: Of graphs that have no ids: a hash of them all, by which they are known if they come again.
    digest: str = ""


def _column(worker: StepWorker, graph: StagedGraph, name: str) -> pa.Array:
    """In the staged order."""
    slices = [rows.select(["node", name]) for rows in map(worker.get, graph.node_slices) if name in rows.column_names]
    rows = pa.concat_tables(slices)
    return as_array(rows[name].take(rows["node"].to_numpy().argsort()))


def _index_in(given: pa.Array, stored: pa.ChunkedArray) -> np.ndarray:
    """For distinct ids. The hash table is that of the given ones, which are few."""
    positions = pc.index_in(stored, given).fill_null(-1).to_numpy()
    found = np.full(len(given), -1)
    found[positions[positions >= 0]] = np.flatnonzero(positions >= 0)
    return found


def _by_id(worker: StepWorker, graph: StagedGraph, store: Store) -> np.ndarray:
    stored = store.table("nodes", ["id", "kind"] if graph.kinds else ["id"])
    ids = like_stored(_column(worker, graph, "id"), stored["id"].type, graph.source)
    if not graph.kinds:
        return _index_in(ids, stored["id"])
    pairs = ((_column(worker, graph, "kind"), ids), (stored["kind"], stored["id"]))
    return _index_in(*(pc.binary_join_element_wise(kinds, own.cast(pa.string()), "\0") for kinds, own in pairs))


def _by_hash(worker: StepWorker, graph: StagedGraph, store: Store) -> np.ndarray:
    """That of a row's key, or of all its cells."""
    sizes = [sum(table.rows) for table in graph.tables]
    found = []
    for kind, hashes in enumerate(np.split(_column(worker, graph, "hash").to_numpy(), np.cumsum(sizes)[:-1])):
        if len(hashes):
            stored = pa.chunked_array([batch["hash"] for batch in store.batches_of_kind(kind, ["hash"])], pa.int64())
            found.append(np.r_[KindIndex(store.manifest).nodes_of(kind), -1][find_repeats(hashes, stored.to_numpy())])
    return np.concatenate(found)


def _digest(worker: StepWorker, graph: StagedGraph) -> str:
    checksum = hashlib.sha256()
    for name in (GRAPHS, *graph.node_slices, *graph.edge_slices):
        checksum.update((worker.scratch / name).sha256().encode())
    return checksum.hexdigest()[:32]


def _begins_alike(worker: StepWorker, graph: StagedGraph, store: Store, first: int, size: int) -> bool:
    """Whether the first staged nodes have the features of the stored ones from `first` on."""
    rows = worker.get(graph.node_slices[0])[:size]
    if "x_0" not in rows.column_names:
        return True
    stored = store.take("nodes", ["x"], first + np.arange(len(rows)))
    return np.array_equal(matrix(as_array(rows["x_0"])), matrix(as_array(stored["x"])))


def _of_collection(worker: StepWorker, graph: StagedGraph, store: Store) -> np.ndarray:
    """Graphs without ids are numbered on from the store's last, unless they begin with the store's own."""
    membership = worker.array(MEMBERSHIP, np.int32)
    graphs = worker.get(GRAPHS)
    sizes = np.bincount(membership, minlength=graph.graphs)
    stored = store.table("graphs", ["graph", "size"])
    stored_sizes = stored["size"].to_numpy()
    firsts = stored_sizes.cumsum() - stored_sizes
    ids = like_stored(as_array(graphs["graph"]), stored["graph"].type, graph.source)
    known = _index_in(ids, stored["graph"])
    has_grown = (known >= 0) & (sizes != stored_sizes[known])
    if graph.numbered_graphs:
        if stored["graph"].type != pa.int64():
            raise InputError(f'{graph.source}: its graphs have no ids, but the store\'s do. Add a column "graph".')
        if known[0] < 0 or has_grown.any() or not _begins_alike(worker, graph, store, firsts[known[0]], sizes[0]):
            ids = pc.add(ids, pc.max(stored["graph"]).as_py() + 1)
            known[:] = -1
    elif has_grown.any():
        raise other_values(graph, f'graph "{ids[int(has_grown.argmax())]}"', "nodes")
    columns = {"graph": ids, "size": sizes, "internal": known}
    worker.put(PLACED_GRAPHS, pa.table(dict(zip(graphs.column_names, graphs.columns, strict=True)) | columns))

    owner = known[membership]
    if graph.numbered_nodes:
        rank = membership.argsort(kind="stable").argsort() - (sizes.cumsum() - sizes)[membership]
        return np.where(owner < 0, -1, firsts[owner] + rank)
    nodes = _by_id(worker, graph, store)
    has_moved = firsts.searchsorted(nodes, "right") - 1 != owner
    if has_moved.any():
        raise other_values(graph, f'node "{_column(worker, graph, "id")[int(has_moved.argmax())]}" or its graph', "ids")
    return nodes


def other_values(graph: StagedGraph, item: str, what: str) -> InputError:
    return InputError(
        f"{graph.source}: {item} is in the store already, with other {what}. An append changes no row: leave this one "
        "out, or shard the whole export with --like."
    )


def place_nodes(worker: StepWorker, graph: StagedGraph, store: Store) -> Placement:
    manifest = store.manifest
    order = np.arange(graph.nodes)
    if graph.graphs:
        internal = _of_collection(worker, graph, store)
        order = worker.array(MEMBERSHIP, np.int32).argsort(kind="stable")
    else:
        internal = (_by_hash if graph.tables else _by_id)(worker, graph, store)
    is_new = internal < 0
    count = int(is_new.sum())
    check_size(graph.source, manifest.nodes + count, 0)
    internal[order[is_new[order]]] = manifest.nodes + np.arange(count)

    has_features = np.arange(graph.nodes) < (graph.nodes if graph.described is None else graph.described)
    is_checked = is_new | has_features
    for rows in map(worker.get, graph.node_slices if graph.label_names("node") else ()):
        if any(name.startswith("label_") for name in rows.column_names):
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
        node_buckets=[*range(0, len(checked), math.ceil(node_rows.min() / 2)), len(checked)],  # each beside its stored
        edge_buckets=edge_cuts(worker, graph, internal, bounds, edge_rows),
    )
    ends = np.cumsum([sum(table.rows) for table in graph.tables], dtype=np.int64)
    kind_rows = [int(own.sum()) for own in np.split(is_new, ends)[:-1]]
    digest = _digest(worker, graph) if graph.numbered_graphs else ""
    return Placement(layout=layout, nodes=count, kind_rows=kind_rows, digest=digest)
