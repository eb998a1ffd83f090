"""Draw a neighbour or a non-neighbour for each node. Both end on any graph, and give -1 where there is none."""

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.graph_store import to_ptr


def draw_linked(graph: Graph, nodes: Tensor, key: keys.Key) -> Tensor:
    """A uniform neighbour other than the node itself. Only a graph that can be padded takes the keys of many steps."""
    pair_key = keys.derived(key, "two")  # at most one of two neighbours is the node itself
    if graph.topology.max_padded_fanout:
        pair = graph.topology.padded(nodes, 2, pair_key)
        first, second = (pair.real & (pair.col != nodes[..., None])).unbind(-1)
        take_first = first & (~second | (keys.bits(key, nodes) % 2 == 0))
        return torch.where(take_first, pair.col[..., 0], torch.where(second, pair.col[..., 1], -1))
    found = graph.topology.neighbours(nodes, 2, int(pair_key))
    found = found.select(found.col != nodes[found.rows()])
    counts = found.ptr.diff()
    chosen = found.ptr[:-1] + keys.bits(key, nodes) % counts.clamp(min=1)
    return torch.where(counts > 0, torch.nn.functional.pad(found.col, (0, 1))[chosen], -1)


def draw_unlinked(graph: Graph, nodes: Tensor, key: int, draws: Tensor | None = None) -> Tensor:
    """A uniform node of the same graph that is neither the node nor its neighbour.

    Equal nodes get equal answers, unless `draws` numbers them differently.
    """
    member = torch.searchsorted(graph.graph_ptr, nodes, right=True) - 1
    first = graph.graph_ptr[member]
    size = graph.graph_ptr[member + 1] - first
    draws = nodes if draws is None else draws
    drawn = first + keys.bits(key, draws) % size
    redo = ((drawn == nodes) | graph.topology.has_edges(drawn, nodes)).nonzero().flatten()
    if len(redo):
        noise = keys.bits(keys.subkey(key, "again"), draws[redo])
        drawn[redo] = _draw_exactly(graph, nodes[redo], first[redo], size[redo], noise)
    return drawn


def _draw_exactly(graph: Graph, nodes: Tensor, first: Tensor, size: Tensor, noise: Tensor) -> Tensor:
    """Pick the r-th allowed node: it lies r places in, plus one for each forbidden node that comes before it."""
    found = graph.topology.neighbours(nodes)
    everyone = torch.arange(len(nodes), device=nodes.device)
    forbidden = torch.cat([found.rows() * graph.nodes + found.col, everyone * graph.nodes + nodes]).unique()
    row = forbidden // graph.nodes
    node = forbidden % graph.nodes
    counts = row.bincount(minlength=len(nodes))
    allowed = size - counts
    rank = noise % allowed.clamp(min=1)
    allowed_before = node - first[row] - (torch.arange(len(row), device=row.device) - to_ptr(counts)[row])
    skipped = row[allowed_before <= rank[row]].bincount(minlength=len(nodes))
    return torch.where(allowed > 0, first + rank + skipped, -1)
