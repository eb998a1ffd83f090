"""Sample computation trees and the nodes of ego subgraphs from a graph store, hop by hop."""

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.base import (
    EdgeFilter,
    EgoSamplerOutput,
    NodeSamplerInput,
    TreeSamplerOutput,
    over_sampled,
    tree_blocks,
)
from distgp.sampling.batches import SparsityPattern
from distgp.sampling.padded_trees import can_pad, sample_padded_trees
from distgp.store.graph_store import GraphStore, HopInput, Neighbours, check_ids, locate


def sample_egos(store: GraphStore, seeds: NodeSamplerInput) -> EgoSamplerOutput:
    """The nodes that sampling reaches from each seed node or pair."""
    size = len(store.degree)
    check_ids(seeds.nodes, 0, size)
    offsets = torch.arange(len(seeds.nodes) + 1, device=seeds.nodes.device) * size
    # A member is one number, ego · size + node, so that one sort serves all egos.
    members = frontier = (offsets[:-1, None] + as_columns(seeds.nodes)).unique()
    for hop, fanout in enumerate(seeds.fanout):
        nodes = frontier % size
        found = store.sample(HopInput(nodes, fanout, keys.subkey(seeds.key, hop), seeds.backend))
        reached = (frontier - nodes)[found.rows()] + found.col
        if hop + 1 < len(seeds.fanout):
            _, known = locate(reached, members)
            frontier = reached[~known].unique()
        members = torch.cat([members, reached]).unique()
    return EgoSamplerOutput(members % size, torch.searchsorted(members, offsets))


def as_columns(items: Tensor) -> Tensor:
    """[n] nodes as [n, 1]. [n, 2] pairs stay as they are."""
    return items if items.dim() == 2 else items[:, None]


def sample_trees(store: GraphStore, seeds: NodeSamplerInput, edges: EdgeFilter | None = None) -> TreeSamplerOutput:
    """Trees with one level per entry of the fan-out. A node is expanded once, where the batch first meets it.

    Keyed hops share one key, so that under equal fan-outs a root's tree does not depend on its batch.
    """
    if can_pad(store, seeds.fanout):
        return next(sample_padded_trees(store, seeds.nodes[None], seeds.fanout, seeds.key, edges))
    nodes, roots = seeds.nodes.unique(return_inverse=True)
    frontier = nodes
    hops, scales, source_rows, upper = [], [], [], []
    for hop, fanout in enumerate(seeds.fanout):
        key = keys.subkey(seeds.key, 0 if seeds.backend == "keyed" else hop)
        found = store.sample(HopInput(frontier, fanout, key, seeds.backend))
        if edges:
            found = found.select(edges.keep(found.col, frontier[found.rows()]))
        hops.append(found)
        scales.append(over_sampled(store.degree.index_select(0, frontier), fanout))
        if hop + 1 < len(seeds.fanout):
            frontier, rows = number_nodes(nodes, found.col)
            nodes = torch.cat([nodes, frontier])
            source_rows.append(rows)
            upper.append(SparsityPattern(Neighbours.concatenate(hops).ptr, torch.cat(source_rows), len(nodes)))
    blocks = tree_blocks(store, nodes, Neighbours.concatenate(hops), torch.cat(scales), upper, edges)
    return TreeSamplerOutput(blocks, roots)


def number_nodes(known: Tensor, met: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes of `met` that are new, and the row of each of `met` once those follow `known`."""
    distinct, index = torch.cat([known, met]).unique(return_inverse=True)
    row = torch.full_like(distinct, -1)
    row[index[: len(known)]] = torch.arange(len(known), device=known.device)
    new = (row < 0).nonzero().flatten()
    row[new] = torch.arange(len(known), len(known) + len(new), device=known.device)
    return distinct[new], row[index[len(known) :]]
