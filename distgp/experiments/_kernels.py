"""Two ways to describe a graph's structure, each as shares of patterns around a sample of its nodes."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.store.graph_store import GraphStore

Histogram = dict[tuple[int, int], float]
#: Graphlets grow along at most this many edges of each node, so that a hub does not make billions.
FANOUT = 8


def _shares(group: int, patterns: Tensor) -> Histogram:
    return {(group, pattern): count / len(patterns) for pattern, count in Counter(patterns.tolist()).items()}


def tree_colours(topology: GraphStore, nodes: Tensor, depth: int) -> Tensor:
    """A hash of each node's unlabelled computation tree: its Weisfeiler–Lehman colour after `depth` rounds."""
    if depth == 1:
        return keys.bits(0, topology.degree[nodes])
    found = topology.neighbours(nodes)
    distinct, index = found.col.unique(return_inverse=True)
    children = tree_colours(topology, distinct, depth - 1)[index]
    return keys.bits(depth, torch.zeros_like(nodes).index_add_(0, found.rows(), children))


def tree_histogram(topology: GraphStore, roots: Tensor, depth: int) -> Histogram:
    """The Weisfeiler–Lehman subtree kernel's features: the share of each tree, for each depth from 1."""
    each = (_shares(level, tree_colours(topology, roots, level)) for level in range(1, depth + 1))
    return {pattern: share for shares in each for pattern, share in shares.items()}


def graphlet_histogram(topology: GraphStore, roots: Tensor) -> Histogram:
    """The graphlet kernel's features: the share of each connected shape, among those of 3 and of 4 nodes.

    A shape is named by its sorted degrees as digits, such as 1122 for a path. Exact up to degree `FANOUT`.
    """
    sets, histogram = roots[:, None], dict[tuple[int, int], float]()
    for size in (2, 3, 4):
        found = topology.neighbours(sets.flatten(), FANOUT)
        sets = torch.cat([sets[found.rows() // (size - 1)], found.col[:, None]], 1)
        sets = sets[(sets[:, :-1] != sets[:, -1:]).all(1)]
        # A set counts once for each root in it, however many ways it grew.
        names, order = (keys.bits(0, sets).sum(1) + keys.bits(1, sets[:, 0])).sort()
        sets = sets[order[names.diff(prepend=names[:1] - 1) != 0]]
        if size > 2:
            histogram |= _shares(size, _shapes(topology, sets))
    return histogram


def _shapes(topology: GraphStore, sets: Tensor) -> Tensor:
    degrees = torch.zeros_like(sets)
    for pair in torch.combinations(torch.arange(sets.shape[1])):
        one, other = sets[:, pair].unbind(1)
        degrees[:, pair] += (topology.has_edges(one, other) | topology.has_edges(other, one))[:, None]
    return (degrees.sort(descending=True).values * 10 ** torch.arange(sets.shape[1])).sum(1)


def similarity(one: Mapping, other: Mapping) -> float:
    """The normalised kernel: the cosine of two histograms."""

    def dot(left: Mapping, right: Mapping) -> float:
        return sum(share * right.get(pattern, 0.0) for pattern, share in left.items())

    return dot(one, other) / ((dot(one, one) * dot(other, other)) ** 0.5 or 1.0)
