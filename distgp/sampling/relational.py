"""The chains of relations along which a node of some kind is described.

A *hop* is a step that can reach many rows, such as from a customer to their orders. Steps to the one row that a column
links to, such as from an order to its product, are nearly free, and count as part of the hop.
"""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from distgp.formats.manifest import NO_TIME, EdgeType, Manifest, edge_types
from distgp.sampling.graph import Graph
from distgp.store.reader import NodeTypeIndex
from distgp.tables.hashing import mix_hashes

Path: TypeAlias = tuple[EdgeType, ...]

MAX_HOPS = 2
MAX_STEPS = 3
#: For each kind, nearest first. It bounds the cost in a schema of many tables.
MAX_PATHS = 48

#: A node's links that may each give it a moment. So busy nodes count more, as in users' questions, but no hub rules.
LINKS_PER_NODE = 32
#: Nodes whose links are counted at once.
BLOCK = 1 << 16


def hops(path: Path) -> int:
    return sum(not step.to_one for step in path)


def _undoes(step: EdgeType, earlier: EdgeType) -> bool:
    return step.relation == earlier.relation and step.number != earlier.number


def _to_peers(path: Path, step: EdgeType) -> bool:
    """Whether it ends a way out through a table of pairs and back, as from a paper to its authors' other papers."""
    return len(path) == MAX_STEPS and _undoes(path[2], path[1]) and _undoes(step, path[0])


def paths_from(manifest: Manifest, kind: int) -> list[Path]:
    """The empty path, which is the node itself, comes first."""
    types = edge_types(manifest.relations)
    found: list[Path] = [()]
    for path in found:
        for step in types:
            if step.start != (path[-1].end if path else kind) or hops((*path, step)) > MAX_HOPS:
                continue
            returns = bool(path) and step.to_one and _undoes(step, path[-1])
            if not returns and (len(path) < MAX_STEPS or _to_peers(path, step)):
                found.append((*path, step))
        if len(found) > MAX_PATHS**2:
            break
    return sorted(found, key=lambda path: (hops(path), min(len(path), MAX_STEPS), -len(path)))[:MAX_PATHS]


def has_appeared(graph: Graph, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """A table's row appears at its time, and a node of an edge list with its first link."""
    if graph.manifest.tables:
        return graph.node_times[nodes] <= times
    types = edge_types(graph.manifest.relations)
    return np.sum([graph.history.up_to(nodes, times, one.number, 1).degree for one in types], axis=0) > 0


def draw_nodes(graph: Graph, kind: int, until: int, count: int, key: int = 0) -> np.ndarray:
    """Up to `count` of those that have appeared, in an order that follows from their hashes."""
    nodes = NodeTypeIndex(graph.manifest).nodes_of(kind)
    nodes = nodes[mix_hashes(graph.node_hashes[nodes], key).argsort(kind="stable")]
    found = [nodes[:0]]
    for start in range(0, len(nodes), BLOCK):
        block = nodes[start : start + BLOCK]
        found.append(block[has_appeared(graph, block, np.full(len(block), until))])
        if sum(map(len, found)) >= count:
            break
    return np.concatenate(found)[:count]


def draw_moments(
    graph: Graph, kind: int, until: int, delays: Mapping[int, float], count: int, key: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and times, in random order: each some time after one of its links, or else at its own time.

    `delays` has the mean of that delay for each edge type with a history.
    """
    nodes = draw_nodes(graph, kind, until, count, key)
    rng = np.random.default_rng(key)
    own = graph.node_times[nodes]
    moments = [np.stack([nodes, np.where(own == NO_TIME, until, own)], 1)]
    for step in edge_types(graph.manifest.relations):
        if step.start == kind and step.number in delays:
            links = graph.history.up_to(nodes, np.full(len(nodes), until), step.number, LINKS_PER_NODE)
            times = links.time + rng.exponential(delays[step.number], len(links.time)).astype(np.int64)
            moments.append(np.stack([nodes[links.owners()], times], 1)[(links.time != NO_TIME) & (times <= until)])
    later = np.concatenate([moments[0][:0], *moments[1:]])
    drawn = rng.permutation(later if len(later) > len(nodes) else np.concatenate(moments))[:count]
    return drawn[:, 0], drawn[:, 1]
