"""Decide where every node goes, and cut the parts into buckets that a worker can sort in memory."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pydantic import Field

from distgp.config import Config
from distgp.formats.manifest import HISTORY_BYTES_PER_LINK, HISTORY_BYTES_PER_NODE
from distgp.ingest.staged import GRAPHS, MEMBERSHIP, StagedGraph, StoreOptions
from distgp.ingest.steps import StepWorker
from distgp.settings import MAX_PARTS
from distgp.store.degrees import DEGREE_FEATURES
from distgp.store.merge import edge_key

#: An int32 array with each input node's internal id.
POSITIONS = "layout/positions"
#: In a typed or timed graph, an int64 array with the hash of each internal id.
HASHES = "layout/hashes"
#: The rows of GRAPHS with their sizes.
SIZED_GRAPHS = "layout/graphs"
PART_BYTES = 128 << 20
#: Larger buckets only sort more slowly.
MAX_BUCKET_BYTES = 400 << 20
#: Buckets of edges are cut by a sample with about this many keys for each.
SAMPLES_PER_BUCKET = 1024


class Layout(Config):
    #: Part p has the nodes from `bounds[p]` up to `bounds[p + 1]`, and likewise the graphs.
    bounds: list[int]
    graph_bounds: list[int]
    #: The first internal id of each bucket of nodes, and the first `edge_key` of each bucket of edges.
    node_buckets: list[int]
    edge_buckets: list[int]
    #: For each of a typed graph's kinds, its nodes in each part.
    kind_rows: list[list[int]] = Field(default_factory=list)


def _row_bytes(graph: StagedGraph) -> tuple[np.ndarray, int]:
    """Of a node of each kind, and of an edge: ids, features, labels and times."""
    widths = [table.width for table in graph.tables] or [(graph.node_features or DEGREE_FEATURES).width]
    node = 16 + 4 * np.array(widths) + 8 * len(graph.label_names("node"))
    edge = 16 + 4 * (graph.edge_features.width if graph.edge_features else 0) + 8 * len(graph.label_names("edge"))
    if graph.is_relational:
        node += HISTORY_BYTES_PER_NODE
        edge += HISTORY_BYTES_PER_LINK + 4 * max((relation.width for relation in graph.relations), default=0)
    return node, edge


def bucket_rows(graph: StagedGraph, memory: int) -> tuple[np.ndarray, int]:
    """The nodes of each kind, and the edges, that fit a bucket. It is held about three times over, beside indices."""
    node_bytes, edge_bytes = _row_bytes(graph)
    room = min(memory // 2, MAX_BUCKET_BYTES)
    return np.maximum(1, room // (3 * node_bytes + 64)), max(1, room // (3 * edge_bytes + 64))


def _edge_ends(worker: StepWorker, graph: StagedGraph) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for name in graph.edge_slices:
        edges = worker.get(name)
        yield edges["src"].to_numpy().astype(np.int32), edges["dst"].to_numpy().astype(np.int32)


def _split_graph(worker: StepWorker, graph: StagedGraph, options: StoreOptions, parts: int) -> np.ndarray:
    if parts == 1:
        return np.zeros(graph.nodes, np.int32)
    from distgp.ingest.build.partition import metis_partition, stream_partition

    ends = _edge_ends(worker, graph)
    if options.partitioner == "metis":
        part = metis_partition(ends, graph.nodes, graph.edges, parts, worker.memory)
    else:
        part = stream_partition(ends, graph.nodes, parts, graph.directed)
    # Give each empty part a node of the largest, which a tiny graph can need.
    counts = np.bincount(part, minlength=parts)
    for empty in np.flatnonzero(counts == 0):
        largest = counts.argmax()
        part[np.flatnonzero(part == largest)[-1]] = empty
        counts[largest] -= 1
    return part


def _split_collection(worker: StepWorker, graph: StagedGraph, sizes: np.ndarray, parts: int) -> np.ndarray:
    """Bounds of runs of whole graphs, each with an equal share of nodes and edges together."""
    membership = worker.array(MEMBERSHIP, np.int32)
    edges = np.zeros(len(sizes))
    for _, dst in _edge_ends(worker, graph):
        edges += np.bincount(membership[dst], minlength=len(sizes))
    load = np.cumsum(sizes / sizes.sum() + edges / max(edges.sum(), 1))
    later = np.arange(1, parts)
    cuts = np.searchsorted(load, load[-1] * later / parts, side="right")
    return np.r_[0, np.maximum.accumulate(np.clip(cuts - later, 0, len(sizes) - parts)) + later, len(sizes)]


def _even_cuts(low: int, high: int, capacity: int) -> np.ndarray:
    """The starts of as few equal runs as keep each within `capacity`."""
    runs = math.ceil((high - low) / capacity)
    return low + np.arange(runs) * (high - low) // max(runs, 1)


def edge_cuts(
    worker: StepWorker, graph: StagedGraph, positions: np.ndarray, bounds: np.ndarray, capacity: int
) -> list[int]:
    """Quantiles of a sample of each part's keys, which cut through a giant hub's edges unless they form a history."""
    stride = max(1, capacity // SAMPLES_PER_BUCKET)
    samples = [np.zeros(0, np.int64)]
    if 2 * graph.edges > capacity:
        rng = np.random.default_rng(0)
        for src, dst in _edge_ends(worker, graph):
            rows = rng.integers(max(len(src), 1), size=rng.binomial(len(src), 1 / stride))
            src, dst = positions[src[rows]], positions[dst[rows]]
            samples.append(edge_key(src, dst))
            if graph.is_relational or not graph.directed:
                samples.append(edge_key(dst, src))
    keys = np.sort(np.concatenate(samples))
    runs = pairwise(np.searchsorted(keys, bounds << 32))
    cuts = np.concatenate([keys[_even_cuts(low, high, capacity // stride)[1:]] for low, high in runs])
    return np.union1d(bounds[:-1] << 32, cuts >> 32 << 32 if graph.is_relational else cuts).tolist()


def _save_hashes(worker: StepWorker, graph: StagedGraph, positions: np.ndarray) -> None:
    hashes = np.empty(graph.nodes, np.int64)
    for nodes in map(worker.get, graph.node_slices):
        if "hash" in nodes.column_names:
            hashes[positions[nodes["node"].to_numpy()]] = nodes["hash"].to_numpy()
    worker.put_array(HASHES, hashes)


def lay_out(worker: StepWorker, graph: StagedGraph, options: StoreOptions) -> Layout:
    """Nodes keep their input order within a part, or within a graph. Only the buckets depend on the memory."""
    node_bytes, edge_bytes = _row_bytes(graph)
    kind_sizes = np.array([sum(table.rows) for table in graph.tables] or [graph.nodes])
    size = kind_sizes @ node_bytes + graph.edges * edge_bytes * (1 if graph.directed else 2)
    parts = min(options.parts or math.ceil(size / PART_BYTES), graph.graphs or graph.nodes, MAX_PARTS)
    if graph.graphs:
        group = worker.array(MEMBERSHIP, np.int32)
        sizes = np.bincount(group, minlength=graph.graphs)
        worker.put(SIZED_GRAPHS, worker.get(GRAPHS).add_column(1, "size", pa.array(sizes, pa.int64())))
        graph_bounds = _split_collection(worker, graph, sizes, parts)
        bounds = np.r_[0, np.cumsum(sizes)][graph_bounds]
    else:
        group = _split_graph(worker, graph, options, parts)
        graph_bounds = np.zeros(parts + 1, np.int64)
        bounds = np.r_[0, np.cumsum(np.bincount(group, minlength=parts))]
    positions = np.empty(graph.nodes, np.int32)
    positions[np.argsort(group, kind="stable")] = np.arange(graph.nodes, dtype=np.int32)
    worker.put_array(POSITIONS, positions)
    if graph.is_relational:
        _save_hashes(worker, graph, positions)
    kind_rows = np.diff(bounds)[None]
    if graph.tables:
        kind_rows = np.stack([np.bincount(own, minlength=parts) for own in np.split(group, kind_sizes.cumsum()[:-1])])

    node_rows, edge_rows = bucket_rows(graph, worker.memory)
    runs = zip(pairwise(np.r_[0, kind_rows.T.cumsum()]), np.tile(node_rows, parts), strict=True)
    return Layout(
        bounds=bounds.tolist(),
        graph_bounds=graph_bounds.tolist(),
        node_buckets=np.concatenate([_even_cuts(low, high, rows) for (low, high), rows in runs]).tolist(),
        edge_buckets=edge_cuts(worker, graph, positions, bounds, edge_rows),
        kind_rows=kind_rows.tolist() if graph.tables else [],
    )
