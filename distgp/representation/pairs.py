"""The vectors of a pair of nodes: what its ends are, how alike they are, and how far their neighbours overlap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distgp.representation.statistics import Statistics, Vectors, gaussian
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import draw_linked
from distgp.tasks.items import Items

#: The prior of how far the ends' neighbours overlap, beside 1 for the other vectors.
OVERLAP_PRIOR = 0.3
#: The share of that 1 which goes to how alike the ends are, and the dimensions that are kept of its kernel.
AFFINITY_SHARE = 0.3
AFFINITY_WIDTH = 48
#: A similarity reads at most this many neighbours of a node. Item-to-item similarity reads fewer, in three hops.
FANOUT = 512
ITEM_FANOUT = 64
#: This is added to a similarity before its log is taken.
SMOOTHING = 1e-3


def sample_pairs(graph: Graph, nodes: Items) -> Items:
    """Return a pair that ends at each of these nodes. Edges and random pairs take turns."""
    linked = draw_linked(graph, nodes.tensor.to(graph.device), keys.subkey("auto")).cpu().numpy()
    is_edge = (linked >= 0) & (np.arange(len(nodes)) % 2 == 0)
    return Items("edge", np.stack([np.where(is_edge, linked, np.roll(nodes.ids, 1)), nodes.ids], 1))


def pair_vectors(statistics: Statistics, of_nodes: Sequence[Vectors]) -> list[Vectors]:
    """Return the vectors of pairs, from statistics on a sample of pairs and from the vectors of single nodes."""
    context = statistics.context
    is_ordered = statistics.fitted("ordered", lambda: torch.tensor(context.graph.manifest.directed)).item()

    def joined(vectors: Vectors, pairs: Items) -> Tensor:
        ends = _of_ends(vectors, pairs)
        return (ends.flatten(1) if is_ordered else ends.sum(1)) / 2**0.5

    linear = [one for one in of_nodes if one.suits == "linear"]
    factor = (1 - AFFINITY_SHARE) / sum(one.prior for one in linear)
    found = [replace(one, prior=factor * one.prior, rows=partial(joined, one), projection=None) for one in linear]
    for name, portable in (("affinity", True), ("affinity_structure", False)):
        if compared := [one for one in linear if one.portable == portable]:
            gaps = statistics.standardised(name, partial(_gaps, compared))
            curved = statistics.kernel_features(f"{name}_kernel", gaps, gaussian, AFFINITY_WIDTH)
            found.append(Vectors(name, AFFINITY_SHARE / 4, portable, statistics.scaled(name, gaps)))
            found.append(Vectors(f"{name}_kernel", AFFINITY_SHARE / 4, portable, curved))
    both = statistics.standardised(
        "overlap", lambda pairs: popularity_and_similarity(context.graph, pairs).to(context.device)
    )
    for name, rows in (("overlap", lambda pairs: both(pairs)[:, 1:]), ("overlap_popularity", both)):
        found.append(Vectors(name, OVERLAP_PRIOR / 2, True, statistics.scaled(name, rows)))
    return found


def _of_ends(vectors: Vectors, pairs: Items) -> Tensor:
    """Return the [pairs, 2, width] vectors of both ends."""
    nodes, index = pairs.tensor.unique(return_inverse=True)
    rows = vectors.rows(Items("node", nodes.numpy()))
    return rows[index.to(rows.device)]


def _gaps(compared: Sequence[Vectors], pairs: Items) -> Tensor:
    """Return the [pairs, len(compared)] distances between the ends."""
    return torch.cat([_of_ends(vectors, pairs).diff(dim=1).norm(dim=2) for vectors in compared], 1)


def popularity_and_similarity(graph: Graph, pairs: Items) -> Tensor:
    """Return two columns for each pair: the log of the product of its ends' degrees, and that of their similarity."""
    edges = graph.undirected
    degree = edges.degree.cpu().numpy().clip(1).astype(np.float32)
    fanout = ITEM_FANOUT if graph.manifest.kinds else FANOUT

    def rows(nodes: np.ndarray) -> scipy.sparse.csr_array:
        """Return these nodes' rows of the adjacency matrix."""
        found = edges.neighbours(torch.from_numpy(nodes).long().to(graph.device), fanout, keys.subkey("baseline"))
        parts = (np.ones(len(found.col), np.float32), found.col.cpu().numpy(), found.ptr.cpu().numpy())
        return scipy.sparse.csr_array(parts, (len(nodes), graph.nodes))

    src, dst = pairs.ends
    sources, index = np.unique(src, return_inverse=True)
    own = rows(sources)
    if graph.manifest.kinds:  # the sum of the cosines between dst and the items that src has
        items = np.unique(own.indices)
        sharing = own[:, items].multiply(degree[items] ** -0.5) @ rows(items)
        similarity = sharing[index].multiply(rows(dst)).sum(1) * degree[dst] ** -0.5
    else:  # resource allocation (Zhou, Lü and Zhang, 2009)
        similarity = own[index].multiply(rows(dst)) @ (1 / degree)
    columns = [np.log(degree[src]) + np.log(degree[dst]), np.log(similarity + SMOOTHING)]
    return torch.from_numpy(np.stack(columns, 1)).float()
