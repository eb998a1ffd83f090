"""Computation trees for labelled nodes and pairs, in which an item's tree does not depend on the rest of its batch."""

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.base import TreeSamplerOutput
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern
from distgp.sampling.graph import Graph
from distgp.sampling.neighbour_sampling import number_nodes


class _Copies:
    """Copy 0 is the graph. Copy i + 1 is the graph without pair i's edge, and holds node v as (i + 1) · nodes + v."""

    def __init__(self, graph: Graph, items: Tensor) -> None:
        self.topology, self.size = graph.topology, graph.nodes
        pairs = items if items.dim() == 2 else items.new_zeros(0, 2)
        others = pairs.flip(1)
        #: [pairs, 2] whether an edge comes into each end from the other, and its weight.
        present = self.topology.has_edges(others.flatten(), pairs.flatten()).view(pairs.shape)
        weight = present.float()
        if graph.manifest.weighted:
            found = self.topology.neighbours(pairs[present])
            assert found.weight is not None
            weight[present] = found.weight[found.col == others[present][found.rows()]]
        copy = torch.arange(1, len(pairs) + 1, device=items.device) * present.any(1)
        self.roots = (pairs + copy[:, None] * self.size).flatten() if items.dim() == 2 else items
        self.pairs, self.present, self.weight = (
            torch.cat([rows.new_full((1, 2), blank), rows]) for rows, blank in ((pairs, -1), (present, 0), (weight, 0))
        )

    def lost(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The neighbour that each node lacks in its copy (-1 for none), and that edge's weight."""
        copy, node = nodes // self.size, nodes % self.size
        end = (self.pairs[copy, 1] == node).long()
        lacks = (self.pairs[copy, end] == node) & self.present[copy, end]
        return torch.where(lacks, self.pairs[copy, 1 - end], -1), self.weight[copy, end] * lacks

    def layer(self, targets: Tensor, fanout: int, key: int, first: bool) -> tuple[Block, Tensor]:
        """The block into `targets`, and the nodes that it reads, of which the targets come first."""
        real, lost = targets % self.size, self.lost(targets)[0]
        found = self.topology.neighbours(real, fanout, key)
        found = found.select(found.col != lost[found.rows()])
        new, rows = number_nodes(targets, found.col + (targets - real)[found.rows()])
        nodes = torch.cat([targets, new])
        stored, (missing, weight) = nodes % self.size, self.lost(nodes)
        around = DegreeInfo(
            (self.topology.degree[real] - (lost >= 0).int()) / found.ptr.diff().clamp(min=1),
            torch.arange(len(targets), device=targets.device),
            rows,
            self.topology.strength[stored] - weight,
            torch.where(missing == stored, -1, self.topology.loop[stored]),
        )
        pattern = (
            SparsityPattern(found.ptr, found.col, self.size) if first else SparsityPattern(found.ptr, rows, len(nodes))
        )
        return Block(pattern, found.weight, found.attr, real if first else None, around), nodes


def item_trees(graph: Graph, items: Tensor, fanout: list[int], key: int) -> TreeSamplerOutput:
    """Trees rooted at [n] nodes, or at the ends of [n, 2] pairs, pair after pair.

    Each layer samples a node's neighbours by the key and the node alone. A pair that is an edge gets trees of its own,
    from a graph without that edge in either direction: not even the degrees show it. Other items share their rows.
    """
    copies = _Copies(graph, items)
    nodes, roots = copies.roots.unique(return_inverse=True)
    blocks = []
    for hop, limit in enumerate(fanout):
        block, nodes = copies.layer(nodes, limit, keys.subkey(key, hop), first=hop + 1 == len(fanout))
        blocks.append(block)
    return TreeSamplerOutput(blocks[::-1], roots)
