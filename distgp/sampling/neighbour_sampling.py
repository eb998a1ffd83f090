"""Sample computation trees and the nodes of ego subgraphs from a graph store, hop by hop."""

import dataclasses
import itertools

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.base import EdgeFilter, EgoSamplerOutput, NodeSamplerInput, TreeSamplerOutput
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern
from distgp.store.graph_store import GraphStore, HopInput, Neighbours, check_ids
from distgp.store.segments import locate, select_optional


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
    if all(0 < fanout <= store.max_padded_fanout for fanout in seeds.fanout):
        return sample_padded_trees(store, seeds, edges)
    nodes, roots = seeds.nodes.unique(return_inverse=True)
    frontier = nodes
    hops, source_rows = [], []
    for hop, fanout in enumerate(seeds.fanout):
        key = keys.subkey(seeds.key, 0 if seeds.backend == "keyed" else hop)
        found = store.sample(HopInput(frontier, fanout, key, seeds.backend))
        if edges:
            found = found.select(edges.keep(found.col, frontier[found.rows()]))
        hops.append(found)
        if hop + 1 < len(seeds.fanout):
            frontier, rows = number_nodes(nodes, found.col)
            nodes = torch.cat([nodes, frontier])
            source_rows.append(rows)
    return TreeSamplerOutput(_blocks(store, seeds, nodes, hops, source_rows, edges), roots)


def number_nodes(known: Tensor, met: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes of `met` that are new, and the row of each of `met` once those follow `known`."""
    distinct, index = torch.cat([known, met]).unique(return_inverse=True)
    row = torch.full_like(distinct, -1)
    row[index[: len(known)]] = torch.arange(len(known), device=known.device)
    new = (row < 0).nonzero().flatten()
    row[new] = torch.arange(len(known), len(known) + len(new), device=known.device)
    return distinct[new], row[index[len(known) :]]


def sample_padded_trees(store: GraphStore, seeds: NodeSamplerInput, edges: EdgeFilter | None) -> TreeSamplerOutput:
    """Keyed trees whose shapes follow from the fan-out alone, so that a GPU never has to report a size to the host.

    Every node has `fanout` edges, of weight 0 where it has too few, and a node met twice is expanded twice.
    """
    nodes = frontier = seeds.nodes
    hops, source_rows = [], []
    for hop, fanout in enumerate(seeds.fanout):
        found, real = store.padded(frontier, fanout, keys.subkey(seeds.key, 0))
        if edges:
            real = real & edges.keep(found.col, frontier[found.rows()])
        hops.append(dataclasses.replace(found, weight=real.float() if found.weight is None else found.weight * real))
        if hop + 1 < len(seeds.fanout):
            frontier = found.col
            source_rows.append(torch.arange(len(nodes), len(nodes) + len(frontier), device=nodes.device))
            nodes = torch.cat([nodes, frontier])
    roots = torch.arange(len(seeds.nodes), device=nodes.device)
    return TreeSamplerOutput(_blocks(store, seeds, nodes, hops, source_rows, edges), roots)


def _blocks(
    store: GraphStore,
    seeds: NodeSamplerInput,
    nodes: Tensor,
    hops: list[Neighbours],
    source_rows: list[Tensor],
    edges: EdgeFilter | None,
) -> list[Block]:
    """The layer that is h hops from the output needs the first h + 1 hops, so each block is a prefix of the first."""
    found = Neighbours.concatenate(hops)
    sizes = [len(hop.ptr) - 1 for hop in hops]
    degrees = zip(store.degree[nodes].split(sizes), seeds.fanout, strict=True)
    scale = torch.cat([_over_sampled(degree, fanout) for degree, fanout in degrees])
    ends = list(itertools.accumulate(sizes))
    blocks = []
    for hop, targets in enumerate(ends):
        prefix = slice(sum(len(earlier.col) for earlier in hops[: hop + 1]))
        ptr = found.ptr[: targets + 1]
        if hop + 1 == len(hops):  # the first layer reads its sources by node id
            pattern, own = SparsityPattern(ptr, found.col, len(store.degree)), nodes
        else:
            pattern, own = SparsityPattern(ptr, torch.cat(source_rows[: hop + 1]), ends[hop + 1]), None
        kept = edges.share if edges else 1.0
        info = DegreeInfo(scale[:targets], nodes[:targets], found.col[prefix], store.strength, store.loop, kept)
        blocks.append(
            Block(pattern, select_optional(found.weight, prefix), select_optional(found.attr, prefix), own, info)
        )
    return blocks[::-1]


def _over_sampled(degree: Tensor, fanout: int) -> Tensor:
    """Each true degree over the sampled one."""
    return degree / degree.clamp(min=1, max=fanout if fanout > 0 else None)
