"""Decode a store's edges and features into the host cache, as a CSR by target and as feature arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse import csr_array

from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace
from distgp.store.cache import array_writer, cached_array, entry, has_entry, write_array
from distgp.store.reader import LinkTable, MaskedStore, Store, matrix

DEGREE_FEATURES = FeatureSpace(width=64, origin="degree")
#: Degree features have a bin for each degree up to `EXACT_DEGREES`, and then `BINS_PER_DOUBLING` per doubling.
EXACT_DEGREES = 32
BINS_PER_DOUBLING = 4
DEGREES_AT_ONCE = 1 << 16
#: Features stay sparse if they have more columns than this, and at most this share of their values is not zero.
SPARSE_WIDTH = 256
SPARSE_SHARE = 0.1
FeatureArray: TypeAlias = np.ndarray | csr_array
#: The number of edges that `decode_undirected` sorts in memory at once. It reads the store once for each such share.
EDGES_PER_PASS = 1 << 25


def degree_features(degrees: np.ndarray) -> np.ndarray:
    """Return [nodes, 64] features for a graph that has none: the degree's bin one-hot, and ln(1 + degree) / 4."""
    doublings = np.log2(np.maximum(degrees, EXACT_DEGREES) / EXACT_DEGREES)
    bins = np.minimum(degrees, EXACT_DEGREES) + np.floor(BINS_PER_DOUBLING * doublings).astype(np.int64)
    x = np.zeros((len(degrees), DEGREE_FEATURES.width), np.float32)
    x[np.arange(len(degrees)), np.minimum(bins, DEGREE_FEATURES.width - 2)] = 1
    x[:, -1] = np.log1p(degrees) / 4
    return x


@dataclass(frozen=True)
class CsrArrays:
    """The edges into the nodes `first`, `first + 1`, ... Columns are global ids, ascending in each row."""

    first: int
    ptr: np.ndarray
    col: np.ndarray
    weight: np.ndarray | None
    attr: np.ndarray | None
    #: For each node, the summed weight of its edges, and the weight of its self-loop or -1 if it has none.
    strength: np.ndarray
    loop: np.ndarray

    def rows(self, start: int, stop: int) -> "CsrArrays":
        """Return the edges into a range of a whole graph's nodes, without copying them."""
        ptr = self.ptr[start : stop + 1]
        edges = slice(ptr[0], ptr[-1])
        weight, attr = (None if values is None else values[edges] for values in (self.weight, self.attr))
        nodes = slice(start, stop)
        return CsrArrays(start, ptr - ptr[0], self.col[edges], weight, attr, self.strength[nodes], self.loop[nodes])

    def among(self, nodes: int) -> "CsrArrays":
        """Return the arrays of a graph with this many nodes, of which the others have no edges and zeros."""
        others = (self.first, nodes - self.first - len(self.loop))
        strength, loop = np.pad(self.strength, others), np.pad(self.loop, others)
        return replace(self, first=0, ptr=np.pad(self.ptr, others, "edge"), strength=strength, loop=loop)


def _has_whole(store: Store, name: str) -> bool:
    return has_entry(store.manifest.fingerprint, f"{name}-0-{len(store.manifest.parts)}")


def is_decoded(store: Store) -> bool:
    """Return whether this host's cache holds the whole store's edges and features."""
    return _has_whole(store, "csr") and _has_whole(store, "nodes-x")


def cached_features(store: Store, parts: range | None = None) -> FeatureArray:
    """Return the [nodes, width] features: dense in the store's own precision, or sparse in float32."""
    parts, first, count = store.span(parts)
    manifest = store.manifest
    if count < manifest.nodes and _has_whole(store, "nodes-x"):
        return cached_features(store)[first : first + count]
    shape = (count, manifest.node_features.width)

    def blocks() -> Iterator[np.ndarray]:
        if manifest.node_features.origin == "degree" and (manifest.segments or isinstance(store, MaskedStore)):
            degrees = np.diff(decode_csr(store, parts).ptr)  # Appending or hiding edges outdates the stored degrees.
            return map(degree_features, np.array_split(degrees, len(degrees) // DEGREES_AT_ONCE + 1))
        return _blocks(store, "nodes", parts)

    def build(folder: Path) -> None:
        if shape[1] > SPARSE_WIDTH and (ptr := _sparse_offsets(blocks(), shape)) is not None:
            _write_sparse(folder, ptr, blocks())
        else:
            write_array(folder / "array.npy", shape, manifest.dtype, blocks())

    arrays = entry(manifest.fingerprint, f"nodes-x-{parts.start}-{parts.stop}", build)
    return arrays["array"] if "array" in arrays else csr_array((arrays["values"], arrays["col"], arrays["ptr"]), shape)


def decode_features(store: Store) -> np.ndarray:
    """Return all features as a dense array, for callers that cannot take a sparse one."""
    features = cached_features(store)
    return features if isinstance(features, np.ndarray) else features.toarray()


def dense_rows(features: FeatureArray, rows: np.ndarray) -> np.ndarray:
    """Return a dense [len(rows), width] copy of some rows of the features."""
    return features.take(rows, axis=0) if isinstance(features, np.ndarray) else features[rows].toarray()


def _blocks(store: Store, table: Literal["nodes", "edges"], parts: range) -> Iterator[np.ndarray]:
    return (matrix(batch["x"]) for batch in store.batches(table, ["x"], parts))


def _sparse_offsets(blocks: Iterable[np.ndarray], shape: tuple[int, int]) -> np.ndarray | None:
    """Return the row offsets of the features as a CSR matrix, or None as soon as they turn out to be dense."""
    counts = [np.zeros(1, np.int64)]
    allowance = SPARSE_SHARE**2 * shape[0] * shape[1]  # A few dense rows at the start must not decide.
    for block in blocks:
        counts.append(np.count_nonzero(block, axis=1))
        allowance += SPARSE_SHARE * block.size - counts[-1].sum()
        if allowance < 0:
            return None
    ptr = np.concatenate(counts).cumsum()
    return ptr.astype(np.int32) if ptr[-1] < 2**31 else ptr


def _write_sparse(folder: Path, ptr: np.ndarray, blocks: Iterable[np.ndarray]) -> None:
    np.save(folder / "ptr.npy", ptr)
    with (
        array_writer(folder / "col.npy", (ptr[-1],), ptr.dtype) as append_col,
        array_writer(folder / "values.npy", (ptr[-1],), np.float32) as append_values,
    ):
        for block in blocks:
            places = np.flatnonzero(block != 0)
            append_col(places % block.shape[1])
            append_values(block.ravel()[places])


def checked_links(
    store: Store, table: LinkTable, columns: Sequence[str], parts: range, count: int, folder: Path, index: type
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yield batches of edges or history, each with the CSR row of its links, and finally save the CSR's `ptr.npy`.

    The ids go on to native code, which trusts them. So they are checked to be in range and in order.
    The batches have src, dst and `columns`, and must hold `count` links in all. `index` is the type of the offsets.
    """
    _, first, nodes = store.span(parts)
    degree = np.zeros(nodes, np.int64)
    last = 0
    for batch in filter(len, store.batches(table, ["src", "dst", *columns], parts)):
        src = batch["src"].to_numpy()
        row = batch["dst"].to_numpy() - first
        in_range = src.min() >= 0 and src.max() < store.manifest.nodes and row[0] >= last and row[-1] < nodes
        if not in_range or (np.diff(row) < 0).any():
            what = "edges are" if table == "edges" else "history is"
            raise InputError(f"{store.location}: damaged, its {what} out of range or out of order.")
        last = row[-1]
        degree[row[0] : last + 1] += np.bincount(row - row[0])
        yield batch, row
    if degree.sum() != count:
        what = "edges" if table == "edges" else "links"
        raise InputError(f"{store.location}: damaged, it has {degree.sum():,} {what} where {count:,} are listed.")
    np.save(folder / "ptr.npy", np.r_[0, degree.cumsum()].astype(index))


def decode_csr(store: Store, parts: range | None = None) -> CsrArrays:
    """Return the edges into a run of parts, by default all, from the host cache. They are decoded on first use."""
    parts, first, count = store.span(parts)
    manifest = store.manifest
    if count < manifest.nodes and _has_whole(store, "csr"):
        return decode_csr(store).rows(first, first + count)
    edges = sum(manifest.parts[part].edges for part in parts)
    # pyg-lib is about twice as fast on int32, and wants one type for all index arrays.
    index = np.int32 if max(edges, manifest.nodes) < 2**31 else np.int64

    def build(folder: Path) -> None:
        strength = np.zeros(count)
        loop = np.full(count, -1, np.float32)
        columns = ["weight"] if manifest.weighted else []
        with (
            array_writer(folder / "col.npy", (edges,), index) as append_col,
            array_writer(folder / "weight.npy", (edges if manifest.weighted else 0,), np.float32) as append_weight,
        ):
            for batch, row in checked_links(store, "edges", columns, parts, edges, folder, index):
                src = batch["src"].to_numpy()
                weight = batch["weight"].to_numpy() if manifest.weighted else np.ones(len(src), np.float32)
                strength[row[0] : row[-1] + 1] += np.bincount(row - row[0], weight)
                loops = src == row + first
                loop[row[loops]] = weight[loops]
                append_col(src)
                if manifest.weighted:
                    append_weight(weight)
        np.save(folder / "strength.npy", strength.astype(np.float32))
        np.save(folder / "loop.npy", loop)

    arrays = entry(manifest.fingerprint, f"csr-{parts.start}-{parts.stop}", build)
    attr = None
    if manifest.edge_features:
        name, shape = f"edges-x-{parts.start}-{parts.stop}", (edges, manifest.edge_features.width)
        attr = cached_array(manifest.fingerprint, name, shape, manifest.dtype, lambda: _blocks(store, "edges", parts))
    return _from_entry(arrays, first, manifest.weighted, attr)


def _from_entry(arrays: dict[str, np.ndarray], first: int, weighted: bool, attr: np.ndarray | None) -> CsrArrays:
    edges = slice(arrays["ptr"][-1])  # The files of an undirected view have unused room at their end.
    weight = arrays["weight"][edges] if weighted else None
    return CsrArrays(first, arrays["ptr"], arrays["col"][edges], weight, attr, arrays["strength"], arrays["loop"])


def _both_ways(store: Store, start: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of (target − start, source, weight) of the edges into a range of nodes.

    Each edge counts as it is and, unless it is a self-loop, reversed.
    """
    weighted = store.manifest.weighted
    for batch in store.batches("edges", ["src", "dst", "weight"] if weighted else ["src", "dst"]):
        src = batch["src"].to_numpy()
        dst = batch["dst"].to_numpy()
        weight = batch["weight"].to_numpy() if weighted else np.ones(len(src), np.float32)
        for target, source, counts in ((dst, src, True), (src, dst, src != dst)):
            inside = (target >= start) & (target < stop) & counts
            yield target[inside] - start, source[inside], weight[inside]


def _symmetric_rows(store: Store, start: int, stop: int) -> scipy.sparse.csr_array:
    """Return the rows from `start` to `stop` of A + Aᵀ. An unweighted pair that is linked both ways counts once."""
    none = (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))
    row, col, weight = map(np.concatenate, zip(none, *_both_ways(store, start, stop), strict=True))
    rows = scipy.sparse.csr_array((weight, (row, col)), (stop - start, store.manifest.nodes))
    if not store.manifest.weighted:
        rows.data[:] = 1
    return rows


def decode_undirected(store: Store, parts: range | None = None) -> CsrArrays:
    """Return a directed store's edges in both directions, from the host cache: all, or those into a run of parts."""
    parts, first, count = store.span(parts)
    index = np.int32 if max(2 * store.manifest.edges, store.manifest.nodes) < 2**31 else np.int64

    def build(folder: Path) -> None:
        degree = np.zeros(count, np.int64)  # At first this is an upper bound, which counts every edge's reverse.
        for row, _, _ in _both_ways(store, first, first + count):
            np.add.at(degree, row, 1)
        room = (int(degree.sum()),)
        starts = np.unique(degree.cumsum() // EDGES_PER_PASS, return_index=True)[1].tolist()
        strength = np.zeros(count, np.float32)
        loop = np.zeros(count, np.float32)
        with (
            array_writer(folder / "col.npy", room, index) as append_col,
            array_writer(folder / "weight.npy", room, np.float32) as append_weight,
        ):
            for start, stop in zip(starts, [*starts[1:], count], strict=True):
                rows = _symmetric_rows(store, first + start, first + stop)
                append_col(rows.indices)
                append_weight(rows.data)
                degree[start:stop] = np.diff(rows.indptr)
                strength[start:stop] = rows.sum(1)
                loop[start:stop] = rows.diagonal(first + start)
            unused = np.zeros(room[0] - degree.sum(), np.int8)
            append_col(unused)
            append_weight(unused)
        np.save(folder / "ptr.npy", np.concatenate([[0], degree.cumsum()]).astype(index))
        np.save(folder / "strength.npy", strength)
        np.save(folder / "loop.npy", np.where(loop > 0, loop, np.float32(-1)))

    arrays = entry(store.manifest.fingerprint, f"csr-undirected-{parts.start}-{parts.stop}", build)
    return _from_entry(arrays, first, store.manifest.weighted, None)
