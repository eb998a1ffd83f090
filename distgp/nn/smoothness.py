"""What linked nodes have in common, measured on a sample of edges and without labels."""

import torch
from torch import Tensor

from distgp.nn.features import unit
from distgp.ops.derived import neighbour_means
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore

#: Likeness is measured on this many principal components of the features, which hold more signal than the rest.
COMPONENTS = 8
#: The most edges that are drawn for each sampled node.
SAMPLED_EDGES = 8
#: Only the part of a correlation beyond this many standard errors counts.
CHANCE_ERRORS = 2
#: Trust in the neighbourhood is complete at this correlation between a node and its neighbours' mean.
CLEAR_CORRELATION = 0.1
#: Trust falls from full to none between these two ratios of the likeness at two steps to the likeness at one. Where
#: links join like nodes, likeness fades with distance. Where they join hubs to leaves, or opposites, it comes back at
#: the second step.
ASSORTATIVE_RATIO = 1.1
DISASSORTATIVE_RATIO = 1.4


def sample_edges(graph: Graph, nodes: Tensor, fanout: int = SAMPLED_EDGES) -> tuple[Tensor, Tensor]:
    """Sample edges of these nodes, without self-loops. Return each edge's position in `nodes`, and its other end."""
    found = graph.undirected.neighbours(nodes, fanout, keys.subkey("auto", fanout))
    found = found.select(found.col != nodes[found.rows()])
    return found.rows(), found.col


def linked_rows(graph: Graph, x: FeatureStore, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [edges, width] rows of `x` at these nodes and at the other ends, for a sample of their edges."""
    own, linked = sample_edges(graph, nodes)
    return x.take(nodes)[own], x.take(linked)


def _correlation(one: Tensor, other: Tensor) -> Tensor:
    """Return the correlation of two [n, width] tables, pooled over the columns, or 0 if they have no rows."""
    return (unit((one - one.mean(0)).flatten()) * unit((other - other.mean(0)).flatten())).sum()


def trust_in_neighbours(graph: Graph, x: FeatureStore, nodes: Tensor) -> Tensor:
    """Return a score from 0, if averaging over neighbours will blur the features, to 1, if it will sharpen them."""
    rows = x.take(nodes)
    mean = rows.mean(0)
    components = torch.linalg.eigh(unit(rows - mean).T @ unit(rows - mean)).eigenvectors[:, -COMPONENTS:]

    def projected(rows: Tensor) -> Tensor:
        return unit(rows - mean) @ components

    own = projected(rows)
    correlation = _correlation(own, projected(neighbour_means(graph, x).take(nodes)))
    clarity = (correlation - CHANCE_ERRORS * (2 / own.numel()) ** 0.5) / CLEAR_CORRELATION

    start, first = sample_edges(graph, nodes)
    step, second = sample_edges(graph, first, 2)
    onward = second != nodes[start[step]]
    at_one = _correlation(own[start], projected(x.take(first)))
    at_two = _correlation(own[start[step[onward]]], projected(x.take(second[onward])))
    assortativity = (DISASSORTATIVE_RATIO - at_two / at_one.clamp(min=1e-6)) / (
        DISASSORTATIVE_RATIO - ASSORTATIVE_RATIO
    )
    return clarity.clamp(0, 1) * assortativity.clamp(0, 1)


def trust_in_peers(own: Tensor, peers: Tensor) -> Tensor:
    """Return a score like that of `trust_in_neighbours`, from the [n, width] features of pairs of nodes alone."""
    if len(own) < 2:
        return torch.zeros(())
    mean = own.mean(0)
    components = torch.linalg.eigh(unit(own - mean).T @ unit(own - mean)).eigenvectors[:, -COMPONENTS:]
    one, other = (unit(rows - mean) @ components for rows in (own, peers))
    return ((_correlation(one, other) - CHANCE_ERRORS * (2 / one.numel()) ** 0.5) / CLEAR_CORRELATION).clamp(0, 1)


def shared_directions(one: Tensor, other: Tensor) -> Tensor:
    """Return a [width, width] map that stretches what the [n, width] ends of edges share, and shrinks the rest.

    It is regularised canonical correlation analysis, with each direction scaled by the root of its correlation.
    """
    if len(one) < 2:
        return torch.eye(one.shape[1], device=one.device)
    one, other = (one - one.mean(0)).double(), (other - other.mean(0)).double()
    values, vectors = torch.linalg.eigh((one.T @ one + other.T @ other) / (2 * len(one)))
    whiten = vectors * (values + values.mean()).clamp(min=1e-8).rsqrt()
    across = one.T @ other / len(one)
    correlations, directions = torch.linalg.eigh(whiten.T @ (across + across.T) @ whiten / 2)
    return (whiten @ directions * correlations.clamp(min=1e-4).sqrt()).float()
