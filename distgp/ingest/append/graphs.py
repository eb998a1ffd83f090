"""The identities of graphs that have no ids: a hash of each one's features and edges, in the order of its nodes."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from distgp.ingest.staged import MEMBERSHIP, StagedGraph
from distgp.ingest.steps import StepWorker
from distgp.store.merge import edge_key
from distgp.store.reader import Store, matrix
from distgp.tables.cells import as_array
from distgp.tables.identity import hash_matrix
from distgp.tables.keys import mix_hashes


def ranks_within(membership: np.ndarray) -> np.ndarray:
    """Return each node's position among the nodes of its graph."""
    sizes = np.bincount(membership)
    return membership.argsort(kind="stable").argsort() - (sizes.cumsum() - sizes)[membership]


def _identities(
    membership: np.ndarray, features: Iterable[pa.Array], edges: Iterable[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """`features` come in the order of the nodes, and `edges` list each edge as the store does."""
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
    ends = pa.concat_tables(worker.get(name).select(["src", "dst"]) for name in graph.edge_slices)
    src, dst = (column.to_numpy() for column in ends.columns)
    keys = np.unique(edge_key(src, dst) if graph.directed else np.r_[edge_key(src, dst), edge_key(dst, src)])
    features = (worker.get(name)["x_0"] for name in graph.node_slices if graph.node_features)
    return _identities(worker.array(MEMBERSHIP, np.int32), features, [(keys & 0xFFFFFFFF, keys >> 32)])


def stored_identities(store: Store, sizes: np.ndarray) -> np.ndarray:
    """`sizes` are the numbers of nodes of the store's graphs."""
    has_features = store.manifest.node_features.origin != "degree"
    features = (batch["x"] for batch in store.batches("nodes", ["x"])) if has_features else ()
    edges = ((batch["src"].to_numpy(), batch["dst"].to_numpy()) for batch in store.batches("edges", ["src", "dst"]))
    return _identities(np.arange(len(sizes)).repeat(sizes), features, edges)
