"""Batches from a graph and its input features, ready for an encoder."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from distgp.sampling.batches import Block, GraphBatch, SparsityPattern, TreeBatch, moved
from distgp.sampling.egos import ego_nodes
from distgp.sampling.graph import Graph
from distgp.sampling.segments import to_rows
from distgp.sampling.topology import Neighbours
from distgp.sampling.trees import EdgeFilter, Tree, sample_tree
from distgp.store.feature_store import FeatureStore

Batch = TypeVar("Batch", TreeBatch, GraphBatch)


@dataclass
class Sampler:
    """Takes ids on `graph.device`, and returns batches on `device`."""

    graph: Graph
    #: The encoder's input: the store's features after the model's feature map.
    x: FeatureStore
    #: Neighbours per hop, one entry per encoder layer.
    fanout: Sequence[int]
    device: torch.device
    #: See `GraphStore.neighbours`. Tuning is keyed, so that an item's subgraph never depends on its batch.
    keyed: bool = True
    #: The time spent getting feature rows so far.
    fetch_seconds: float = 0.0

    def tree(self, roots: Tensor, key: int, edges: EdgeFilter | None = None) -> Tree:
        """The structure alone, to `attach` once or several times."""
        return sample_tree(self.graph.topology, roots, self.fanout, key, keyed=self.keyed, edges=edges)

    def attach(self, tree: Tree, compact: bool = False, remap: Callable[[Tensor], Tensor] | None = None) -> TreeBatch:
        """See `Tree.attach`."""
        with self._fetching():
            return self._deliver(tree.attach(self.x, compact or self._far, remap))

    def trees(self, roots: Tensor, key: int, edges: EdgeFilter | None = None, compact: bool = False) -> TreeBatch:
        return self.attach(self.tree(roots, key, edges), compact)

    def egos(self, centres: Tensor, key: int, fanout: Sequence[int] | None = None) -> GraphBatch:
        """Induced subgraphs around [n] nodes or [n, 2] pairs. A pair's own edge is left out of its subgraph."""
        hops = self.fanout if fanout is None else fanout
        return self.subgraphs(*ego_nodes(self.graph.topology, centres, hops, key, self.keyed), centres)

    def subgraphs(self, nodes: Tensor, ptr: Tensor, centres: Tensor | None = None) -> GraphBatch:
        """The subgraphs induced by groups of distinct, ascending nodes, each of which holds its centres."""
        found, roots = self.graph.topology.induce(nodes, ptr), None
        if centres is not None:
            offsets = torch.arange(len(centres), device=nodes.device)[:, None] * self.graph.nodes
            group = to_rows(ptr, len(nodes))
            wanted = offsets + (centres if centres.dim() == 2 else centres[:, None])
            roots = torch.searchsorted(group * self.graph.nodes + nodes, wanted)
            if roots.shape[1] == 2:
                row = found.rows()
                one, other = roots[group[row]].unbind(1)
                found = found.select(~(((row == one) & (found.col == other)) | ((row == other) & (found.col == one))))
        return self._graph_batch(found, nodes, ptr, roots)

    def graphs(self, graphs: Tensor) -> GraphBatch:
        """Whole graphs of a collection."""
        nodes, ptr = self.graph.members(graphs)
        found = self.graph.topology.neighbours(nodes)
        shift = torch.arange(len(nodes), device=nodes.device) - nodes
        found = Neighbours(found.ptr, found.col + shift[found.rows()], found.weight, found.attr)
        return self._graph_batch(found, nodes, ptr, None)

    def _graph_batch(self, found: Neighbours, nodes: Tensor, ptr: Tensor, roots: Tensor | None) -> GraphBatch:
        block = Block(SparsityPattern(found.ptr, found.col, len(nodes)), found.weight, found.attr)
        with self._fetching():
            return self._deliver(GraphBatch(self.x.take(nodes), block, ptr, nodes, roots))

    @property
    def _far(self) -> bool:
        return self.device.type != self.graph.device.type

    def _deliver(self, batch: Batch) -> Batch:
        return moved(batch, self.device) if self._far else batch

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.fetch_seconds += time.perf_counter() - start
