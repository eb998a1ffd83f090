"""Draw nodes, and moments in their lives, without labels. No row after the given time changes what is drawn."""

from collections.abc import Mapping

import numpy as np

from distgp.formats.manifest import NO_TIME, edge_types
from distgp.sampling.graph import Graph
from distgp.store.reader import NodeTypeIndex
from distgp.tables.hashing import mix_hashes

#: A node's links that may each give it a moment. So busy nodes count more, as in users' questions, but no hub rules.
LINKS_PER_NODE = 32
#: Nodes whose links are counted at once.
BLOCK = 1 << 16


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
