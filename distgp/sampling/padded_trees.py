"""Keyed trees whose shapes follow from the fan-out alone, so that a GPU never has to report a size to the host.

Every node has `fanout` edges, of weight 0 where it has too few. The trees of many steps are drawn by the same
operations, and each step's are views of the result.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.base import EdgeFilter, TreeSamplerOutput, over_sampled, tree_blocks
from distgp.sampling.batches import SparsityPattern
from distgp.store.graph_store import GraphStore, Neighbours, PaddedNeighbours, to_ptr


def can_pad(store: GraphStore, fanout: Sequence[int]) -> bool:
    return all(0 < count <= store.max_padded_fanout for count in fanout)


def sample_padded_trees(
    store: GraphStore, roots: Tensor, fanout: Sequence[int], key: keys.Key, edges: EdgeFilter | None
) -> Iterator[TreeSamplerOutput]:
    """The trees of [steps, n] roots, step after step. They give the embeddings that `sample_trees` does on a CPU."""
    levels, hops, source_rows = _expand(store, roots, fanout, keys.derived(key, 0), edges)
    expanded = list(zip(levels[:-1], fanout, strict=True))
    nodes = torch.cat(levels[:-1], 1)
    scale = torch.cat([over_sampled(store.degree[level], width) for level, width in expanded], 1)
    ptr = to_ptr(torch.cat([torch.full_like(level[0], width) for level, width in expanded]))
    col = torch.cat(levels[1:], 1)
    weight = torch.cat([_weights(hop).flatten(1) for hop in hops], 1)
    attrs = [hop.attr.flatten(1, 2) for hop in hops if hop.attr is not None]
    attr = torch.cat(attrs, 1) if attrs else None
    upper_cols = [torch.cat(source_rows[: hop + 1], 1) for hop in range(len(source_rows))]
    ends = list(itertools.accumulate(level.shape[1] for level in levels))
    root_rows = torch.arange(roots.shape[1], device=roots.device)
    for step in range(len(roots)):
        if step == 0 or _is_uneven(fanout):  # otherwise the steps share these, and all that they have cached
            upper = [
                SparsityPattern(ptr[: ends[hop] + 1], cols[step], ends[hop + 1]) for hop, cols in enumerate(upper_cols)
            ]
        found = Neighbours(ptr, col[step], weight[step], None if attr is None else attr[step])
        yield TreeSamplerOutput(tree_blocks(store, nodes[step], found, scale[step], upper, edges), root_rows)


def _is_uneven(fanout: Sequence[int]) -> bool:
    """Only then do a node's neighbours depend on the hop at which it is expanded."""
    return len(set(fanout)) > 1


def _weights(hop: PaddedNeighbours) -> Tensor:
    return hop.real.float() if hop.weight is None else hop.weight * hop.real


def _expand(
    store: GraphStore, roots: Tensor, fanout: Sequence[int], key: keys.Key, edges: EdgeFilter | None
) -> tuple[list[Tensor], list[PaddedNeighbours], list[Tensor]]:
    """Each level's [steps, rows] nodes; each hop's edges; and for all hops but the last, the row that each edge reads.

    Under uneven fan-outs a node is expanded where its batch first meets it. Only that row is live: the others get no
    edges, and none reads them.
    """
    levels = [roots]
    live = [torch.ones_like(roots, dtype=torch.bool)]
    hops, source_rows = [], []
    for width in fanout:
        found = store.padded(levels[-1], width, key)
        real = found.real
        if edges:
            real = real & edges.keep(found.col, levels[-1][..., None])
        if _is_uneven(fanout):
            real = real & live[-1][..., None]
        hops.append(dataclasses.replace(found, real=real))
        start = sum(level.shape[1] for level in levels)
        levels.append(found.col.flatten(1))
        if len(hops) == len(fanout):
            break
        rows = torch.arange(start, start + levels[-1].shape[1], device=roots.device).expand(len(roots), -1)
        if _is_uneven(fanout):
            is_met = real.flatten(1)
            first = _first_rows(torch.cat(levels, 1), torch.cat([*live, is_met], 1))[:, start:]
            live.append(is_met & (first == rows))
            rows = first.where(is_met, rows)
        source_rows.append(rows)
    return levels, hops, source_rows


def _first_rows(nodes: Tensor, counts: Tensor) -> Tensor:
    """For [steps, rows] nodes, the first row that has the same node, among the rows where `counts` holds."""
    nodes = nodes.where(counts, -1)
    ordered, order = nodes.sort(dim=1, stable=True)
    return order.gather(1, torch.searchsorted(ordered, nodes))
