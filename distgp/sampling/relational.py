"""Sampling in typed and timed graphs: the paths of relations from a node type, and nodes at moments of their lives.

A *hop* is a step that can reach many rows, such as from a customer to their orders. A step to the one row that a column
links to, such as from an order to its product, is nearly free, and counts as part of the hop.

Draws need no labels, and no row after the given time changes what is drawn.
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
#: The most paths of a node type. It bounds the cost in a schema of many tables, where the nearest paths are kept.
MAX_PATHS = 48

#: Up to this many of a node's links each give it a moment. Busy nodes then count more, as they do in users' questions,
#: but no hub dominates.
LINKS_PER_NODE = 32
#: The number of nodes whose links are counted at once.
BLOCK = 1 << 16


def hops(path: Path) -> int:
    return sum(not step.to_one for step in path)


def _undoes(step: EdgeType, earlier: EdgeType) -> bool:
    return step.relation == earlier.relation and step.number != earlier.number


def _to_peers(path: Path, step: EdgeType) -> bool:
    """Return whether `step` completes a path to peers, as from a paper through its authors to their other papers."""
    return len(path) == MAX_STEPS and _undoes(path[2], path[1]) and _undoes(step, path[0])


def paths_from(manifest: Manifest, node_type: int) -> list[Path]:
    """Return the paths along which a node of this type is described. The first is empty, for the node itself."""
    types = edge_types(manifest.relations)
    found: list[Path] = [()]
    for path in found:
        for step in types:
            if step.start != (path[-1].end if path else node_type) or hops((*path, step)) > MAX_HOPS:
                continue
            returns = bool(path) and step.to_one and _undoes(step, path[-1])
            if not returns and (len(path) < MAX_STEPS or _to_peers(path, step)):
                found.append((*path, step))
        if len(found) > MAX_PATHS**2:
            break
    return sorted(found, key=lambda path: (hops(path), min(len(path), MAX_STEPS), -len(path)))[:MAX_PATHS]


def has_appeared(graph: Graph, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return a mask of the nodes that exist at their `times`.

    A table's row appears at its own time, and a node of an edge list with its first link.
    """
    if graph.manifest.tables:
        return graph.node_times[nodes] <= times
    types = edge_types(graph.manifest.relations)
    return np.sum([graph.history.up_to(nodes, times, one.number, 1).degree for one in types], axis=0) > 0


def draw_nodes(graph: Graph, node_type: int, until: int, count: int, key: int = 0) -> np.ndarray:
    """Draw up to `count` nodes of one type that have appeared by `until`, in an order set by their hashes."""
    nodes = NodeTypeIndex(graph.manifest).nodes_of(node_type)
    nodes = nodes[mix_hashes(graph.node_hashes[nodes], key).argsort(kind="stable")]
    found = [nodes[:0]]
    for start in range(0, len(nodes), BLOCK):
        block = nodes[start : start + BLOCK]
        found.append(block[has_appeared(graph, block, np.full(len(block), until))])
        if sum(map(len, found)) >= count:
            break
    return np.concatenate(found)[:count]


def draw_moments(
    graph: Graph, node_type: int, until: int, delays: Mapping[int, float], count: int, key: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Draw up to `count` nodes with a time for each, in random order.

    A time lies shortly after one of the node's links, or else is the node's own time.

    `delays` has the mean of that delay for each edge type with a history.
    """
    nodes = draw_nodes(graph, node_type, until, count, key)
    rng = np.random.default_rng(key)
    own = graph.node_times[nodes]
    moments = [np.stack([nodes, np.where(own == NO_TIME, until, own)], 1)]
    for step in edge_types(graph.manifest.relations):
        if step.start == node_type and step.number in delays:
            links = graph.history.up_to(nodes, np.full(len(nodes), until), step.number, LINKS_PER_NODE)
            times = links.time + rng.exponential(delays[step.number], len(links.time)).astype(np.int64)
            moments.append(np.stack([nodes[links.owners()], times], 1)[(links.time != NO_TIME) & (times <= until)])
    later = np.concatenate([moments[0][:0], *moments[1:]])
    drawn = rng.permutation(later if len(later) > len(nodes) else np.concatenate(moments))[:count]
    return drawn[:, 0], drawn[:, 1]
