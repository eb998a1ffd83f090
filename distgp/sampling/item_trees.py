"""Computation trees for labelled nodes and pairs, in which an item's tree does not depend on the rest of its batch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distgp.sampling import keys
from distgp.sampling.base import TreeSamplerOutput
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern
from distgp.sampling.graph import Graph
from distgp.sampling.neighbour_sampling import number_nodes


class _LeaveOneEdgeOut:
    """Copy 0 is the graph. Copy i + 1 is the graph without pair i's edge, and holds node v as (i + 1) · size + v."""

    def __init__(self, graph: Graph, items: Tensor) -> None:
        self.graph_store = graph.topology
        self.size = graph.nodes
        pairs = items if items.dim() == 2 else items.new_zeros(0, 2)
        sources = pairs.flip(1)
        linked = self.graph_store.has_edges(sources.flatten(), pairs.flatten()).view(pairs.shape)
        weight = linked.float()
        if graph.manifest.weighted:
            edges = self.graph_store.neighbours(pairs[linked])
            assert edges.weight is not None
            weight[linked] = edges.weight[edges.col == sources[linked][edges.rows()]]
        copy = torch.arange(1, len(pairs) + 1, device=items.device).where(linked.any(1), 0)
        self.roots = (pairs + copy[:, None] * self.size).flatten() if items.dim() == 2 else items
        #: [copies, 2] the pair; and for the edge into each end from the other, its source (-1 for none) and weight.
        self.pairs = pad(pairs, (0, 0, 1, 0), value=-1)
        self.sources = pad(sources.where(linked, -1), (0, 0, 1, 0), value=-1)
        self.weight = pad(weight, (0, 0, 1, 0))

    def removed_edge(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The neighbour that each node lacks in its copy (-1 for none), and that edge's weight."""
        copy, node = nodes // self.size, nodes % self.size
        end = (self.pairs[copy, 1] == node).long()
        in_pair = self.pairs[copy, end] == node
        return self.sources[copy, end].where(in_pair, -1), self.weight[copy, end].where(in_pair, 0)

    def layer(self, targets: Tensor, fanout: int, key: int, first: bool) -> tuple[Block, Tensor]:
        """The block into `targets`, and the nodes that it reads, of which the targets come first."""
        target_ids = targets % self.size
        removed, _ = self.removed_edge(targets)
        edges = self.graph_store.neighbours(target_ids, fanout, key)
        edges = edges.select(edges.col != removed[edges.rows()])
        new, rows = number_nodes(targets, edges.col + (targets - target_ids)[edges.rows()])
        nodes = torch.cat([targets, new])
        ids = nodes % self.size
        source, weight = self.removed_edge(nodes)
        degrees = DegreeInfo(
            (self.graph_store.degree[target_ids] - (removed >= 0).int()) / edges.ptr.diff().clamp(min=1),
            torch.arange(len(targets), device=targets.device),
            rows,
            self.graph_store.strength[ids] - weight,
            torch.where(source == ids, -1, self.graph_store.loop[ids]),
        )
        if first:  # it reads the stored features, by node id
            pattern = SparsityPattern(edges.ptr, edges.col, self.size)
            return Block(pattern, edges.weight, edges.attr, target_ids, degrees), nodes
        return Block(SparsityPattern(edges.ptr, rows, len(nodes)), edges.weight, edges.attr, None, degrees), nodes


def item_trees(graph: Graph, items: Tensor, fanout: list[int], key: int) -> TreeSamplerOutput:
    """Trees rooted at [n] nodes, or at the ends of [n, 2] pairs, pair after pair.

    Each layer samples a node's neighbours by the key and the node alone. A pair that is an edge gets trees of its own,
    from a graph without that edge in either direction: not even the degrees show it. Other items share their rows.
    """
    copies = _LeaveOneEdgeOut(graph, items)
    nodes, roots = copies.roots.unique(return_inverse=True)
    blocks = []
    for hop, limit in enumerate(fanout):
        block, nodes = copies.layer(nodes, limit, keys.subkey(key, hop), first=hop + 1 == len(fanout))
        blocks.append(block)
    return TreeSamplerOutput(blocks[::-1], roots)
