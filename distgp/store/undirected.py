"""A directed store's edges in both directions, in the host cache."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.sparse

from distgp.store.cache import array_writer, entry
from distgp.store.decode import CsrArrays
from distgp.store.reader import Store

#: The edges that are sorted in memory at once. The store is read once for each such share.
EDGES_PER_PASS = 1 << 25


def _both_ways(store: Store) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Batches of (target, source, weight): each edge as it is, and reversed unless it is a self-loop."""
    weighted = store.manifest.weighted
    for batch in store.batches("edges", ["src", "dst", "weight"] if weighted else ["src", "dst"]):
        src = batch["src"].to_numpy()
        dst = batch["dst"].to_numpy()
        weight = batch["weight"].to_numpy() if weighted else np.ones(len(src), np.float32)
        yield dst, src, weight
        yield src[src != dst], dst[src != dst], weight[src != dst]


def _rows(store: Store, start: int, stop: int) -> scipy.sparse.csr_array:
    """These rows of A + Aᵀ. Without weights, a pair that is linked both ways still counts once."""
    found = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))]
    for target, source, weight in _both_ways(store):
        inside = (target >= start) & (target < stop)
        found.append((target[inside] - start, source[inside], weight[inside]))
    row, col, weight = map(np.concatenate, zip(*found, strict=True))
    rows = scipy.sparse.csr_array((weight, (row, col)), (stop - start, store.manifest.nodes))
    if not store.manifest.weighted:
        rows.data[:] = 1
    return rows


def decode_undirected(store: Store) -> CsrArrays:
    nodes = store.manifest.nodes
    index = np.int32 if max(2 * store.manifest.edges, nodes) < 2**31 else np.int64

    def build(folder: Path) -> None:
        degree = np.zeros(nodes, np.int64)  # at first with room for every edge's reverse
        for target, _, _ in _both_ways(store):
            np.add.at(degree, target, 1)
        room = (int(degree.sum()),)
        starts = np.unique(degree.cumsum() // EDGES_PER_PASS, return_index=True)[1].tolist()
        strength = np.zeros(nodes, np.float32)
        loop = np.zeros(nodes, np.float32)
        with (
            array_writer(folder / "col.npy", room, index) as append_col,
            array_writer(folder / "weight.npy", room, np.float32) as append_weight,
        ):
            for start, stop in zip(starts, [*starts[1:], nodes], strict=True):
                rows = _rows(store, start, stop)
                append_col(rows.indices)
                append_weight(rows.data)
                degree[start:stop] = np.diff(rows.indptr)
                strength[start:stop] = rows.sum(1)
                loop[start:stop] = rows.diagonal(start)
            unused = np.zeros(room[0] - degree.sum(), np.int8)
            append_col(unused)
            append_weight(unused)
        np.save(folder / "ptr.npy", np.concatenate([[0], degree.cumsum()]).astype(index))
        np.save(folder / "strength.npy", strength)
        np.save(folder / "loop.npy", np.where(loop > 0, loop, np.float32(-1)))

    arrays = entry(store.manifest.fingerprint, "csr-undirected", build)
    ptr = arrays["ptr"]
    return CsrArrays(
        first=0,
        ptr=ptr,
        col=arrays["col"][: ptr[-1]],
        weight=arrays["weight"][: ptr[-1]] if store.manifest.weighted else None,
        attr=None,
        strength=arrays["strength"],
        loop=arrays["loop"],
    )
