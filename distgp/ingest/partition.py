"""Assign nodes to parts, so that parts have equally many nodes and edges and few edges run between them."""

import tempfile
from collections.abc import Iterable

import numpy as np

from distgp.errors import InputError
from distgp.jit import jit

EdgeEnds = Iterable[tuple[np.ndarray, np.ndarray]]

#: The number of neighbours that the streaming partitioner samples for each node.
SAMPLE = 16
PASSES = 6
#: The factor by which a part may exceed its share.
SLACK = 1.03
#: Small offsets, so that a part without neighbours, or one that is just full, still ranks by the other factor.
BASE_VOTE = 0.01
BASE_ROOM = 1.001
#: The number of nodes whose samples are fetched together, so that their cache misses overlap.
BLOCK = 1024
METIS_BYTES_PER_EDGE = 200
METIS_MAX_RECURSIVE_PARTS = 8
#: METIS takes whole numbers as weights, so they are scaled before rounding.
METIS_WEIGHT_SCALE = 10


@jit()
def _sample_neighbours(ends: np.ndarray, others: np.ndarray, seen: np.ndarray, sample: np.ndarray) -> None:
    """Add edges to a reservoir sample of each node's neighbours, with a hash as the random number.

    `seen` [nodes] counts the edges so far, and `sample` is [nodes, SAMPLE]. Counting has its own loop, because a branch
    on each count would make the cache misses wait for one another.
    """
    ranks = np.empty(len(ends), np.int64)
    for index in range(len(ends)):
        ranks[index] = seen[ends[index]]
        seen[ends[index]] += 1
    places = np.empty(len(ends), np.int64)
    values = np.empty_like(others)
    kept = 0
    for index in range(len(ends)):
        node, rank = ends[index], ranks[index]
        mixed = (np.uint64(node) * np.uint64(0x9E3779B1) + np.uint64(rank)) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
        slot = rank if rank < SAMPLE else np.int64(((mixed >> np.uint64(32)) * np.uint64(rank + 1)) >> np.uint64(32))
        places[kept] = np.int64(node) * SAMPLE + slot
        values[kept] = others[index]
        kept += int(slot < SAMPLE)
    flat = sample.reshape(-1)
    for index in range(kept):
        flat[places[index]] = values[index]


@jit(inline="always")
def _score(votes: float, by_nodes: float, by_edges: float) -> float:
    """Score a part that the node would leave this full. Too many edges are a last resort, too many nodes forbidden."""
    if by_nodes > 1:
        return -np.inf
    if by_edges > 1:
        return -by_edges
    return (votes + BASE_VOTE) * (BASE_ROOM - (by_nodes + by_edges) / 2)


@jit()
def _assign(order: np.ndarray, seen: np.ndarray, sample: np.ndarray, load: np.ndarray, parts: int) -> np.ndarray:
    """Assign nodes by restreaming linear deterministic greedy (Nishimura and Ugander, KDD 2013).

    A node goes to the part with the largest (its neighbours there) × (1 − the part's fullness). Fullness is the mean of
    the shares of nodes and of edges that the part has taken, and a part that is full in either takes no more. Parts
    without a neighbour are scored only where one could win, so that the time hardly grows with their number.
    """
    part = np.full(len(order), -1, np.int16)  # int16 holds `MAX_PARTS`, and keeps random reads cheap.
    node_room = np.ceil(SLACK * len(order) / parts)
    edge_room = SLACK * max(load.sum(), 1) / parts
    votes = np.zeros(parts)
    every = np.arange(parts)
    theirs = np.empty(SAMPLE, np.int64)
    voted = np.empty(SAMPLE, np.int64)
    for _ in range(PASSES):
        nodes, edges = np.zeros(parts), np.zeros(parts)
        for first in range(0, len(order), BLOCK):
            block = order[first : first + BLOCK]
            counts, loads, others = np.minimum(seen[block], SAMPLE), load[block], sample[block]
            for row, node in enumerate(block):
                own = loads[row]
                found = 0
                for slot in range(SAMPLE):
                    theirs[slot] = part[others[row, slot]]
                for slot in range(counts[row]):
                    if others[row, slot] != node and theirs[slot] >= 0:
                        voted[found] = theirs[slot]
                        found += votes[theirs[slot]] == 0
                        votes[theirs[slot]] += 1
                best, best_score = 0, -np.inf
                for candidates in (voted[:found], every):
                    for one in candidates:
                        score = _score(votes[one], (nodes[one] + 1) / node_room, (edges[one] + own) / edge_room)
                        if score > best_score or (score == best_score and one < best):
                            best, best_score = one, score
                    if best_score > BASE_VOTE * BASE_ROOM:
                        break
                for one in voted[:found]:
                    votes[one] = 0
                part[node] = best
                nodes[best] += 1
                edges[best] += own
    return part.astype(np.int32)


def stream_partition(ends: EdgeEnds, nodes: int, parts: int, directed: bool) -> np.ndarray:
    """Return each node's part, from one pass over the edges. The neighbour samples are kept in a file."""
    seen = np.zeros(nodes, np.int64)
    load = np.zeros(nodes, np.int64) if directed else seen
    with tempfile.TemporaryFile() as file:
        sample = np.asarray(np.memmap(file, np.int32, "w+", shape=(nodes, SAMPLE)))
        for src, dst in ends:
            _sample_neighbours(dst, src, seen, sample)
            _sample_neighbours(src, dst, seen, sample)
            if directed:
                np.add.at(load, dst, 1)
        # Heavy nodes come first, while there is room for them; the light ones then even out the counts.
        return _assign(np.argsort(-load, kind="stable"), seen, sample, load, parts)


def metis_partition(ends: EdgeEnds, nodes: int, edges: int, parts: int, memory: int) -> np.ndarray:
    """Return each node's part by METIS (Karypis and Kumar, 1998), which holds the whole graph in memory."""
    needed = METIS_BYTES_PER_EDGE * (edges + nodes)
    if needed > memory:
        raise InputError(
            f"METIS holds the whole graph, which needs about {needed / 1e9:.2f} GB, more than --memory. "
            "Raise --memory, or use --partitioner stream."
        )
    import scipy.sparse
    import torch

    try:
        from pyg_lib.partition import metis
    except ImportError:
        raise InputError(
            "METIS comes with pyg-lib, which is not installed. `distgp doctor` prints the line that installs it; "
            "or use --partitioner stream."
        ) from None
    src, dst = np.concatenate([np.zeros((2, 0), np.int32), *ends], axis=1)
    links = src != dst
    matrix = scipy.sparse.csr_array((np.ones(links.sum(), bool), (src[links], dst[links])), shape=(nodes, nodes))
    matrix = matrix + matrix.T
    if matrix.nnz == 0:
        return (np.arange(nodes) * parts // nodes).astype(np.int32)
    degrees = np.diff(matrix.indptr)
    # METIS balances one weight, so a node counts once for itself and once for a mean node's worth of edges.
    weights = torch.from_numpy(np.rint(METIS_WEIGHT_SCALE * (1 + degrees / degrees.mean()))).long()
    csr = [torch.from_numpy(array.astype(np.int64)) for array in (matrix.indptr, matrix.indices)]
    part = metis(*csr, parts, node_weight=weights, recursive=parts <= METIS_MAX_RECURSIVE_PARTS)
    return part.numpy().astype(np.int32)
