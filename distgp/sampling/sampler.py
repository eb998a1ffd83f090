"""Batches from a graph and its input features, ready for an encoder."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.base import EdgeFilter, EgoSamplerOutput, NodeSamplerInput, TreeSamplerOutput
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern, TreeBatch, to_device
from distgp.sampling.graph import Graph
from distgp.sampling.neighbour_sampling import as_columns, sample_egos, sample_trees
from distgp.sampling.padded_trees import can_pad, sample_padded_trees
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import Neighbours, SamplerBackend, to_rows

T = TypeVar("T")


@dataclass
class Sampler:
    """Takes ids on `graph.device`, and returns batches on `device`."""

    graph: Graph
    #: The encoder's input: the store's features after the model's feature map.
    x: FeatureStore
    #: Neighbours per hop, one entry per encoder layer.
    fanout: Sequence[int]
    device: torch.device
    #: Tuning is always keyed, so that an item's answer never depends on its batch.
    backend: SamplerBackend = "keyed"
    #: The time spent getting feature rows so far.
    fetch_seconds: float = 0.0
    #: If set, batches take their rows from here: those of `x`, already on `device`.
    hot_rows: FeatureStore | None = None

    @property
    def keyed(self) -> bool:
        return self.backend == "keyed"

    @property
    def is_padded(self) -> bool:
        """Whether trees have one shape, and those of many steps can be drawn at once."""
        return can_pad(self.graph.topology, self.fanout)

    @property
    def _rows(self) -> FeatureStore:
        _ = self.x.table  # a graph on a GPU loads it there
        return self.hot_rows or self.x

    def _seeds(self, nodes: Tensor, key: int, fanout: Sequence[int] | None) -> NodeSamplerInput:
        return NodeSamplerInput(nodes, self.fanout if fanout is None else fanout, key, self.backend)

    def tree(
        self, roots: Tensor, key: int, edges: EdgeFilter | None = None, fanout: Sequence[int] | None = None
    ) -> TreeSamplerOutput:
        """The structure alone, to `attach` once or several times."""
        return sample_trees(self.graph.topology, self._seeds(roots, key, fanout), edges)

    def trees_of_steps(
        self, roots: Tensor, key: keys.Key, edges: EdgeFilter | None = None
    ) -> Iterator[TreeSamplerOutput]:
        """`tree` for [steps, n] roots and a key for each step, by the operations that one step takes. Needs padding."""
        return sample_padded_trees(self.graph.topology, roots, self.fanout, key, edges)

    def rows(self, nodes: Tensor) -> Tensor:
        """[nodes, width] their input features."""
        return self._fetch(lambda: self._rows.take(nodes))

    def attach(
        self, tree: TreeSamplerOutput, compact: bool = False, remap: Callable[[Tensor], Tensor] | None = None
    ) -> TreeBatch:
        """See `TreeSamplerOutput.attach`."""
        return self._fetch(lambda: tree.attach(self._rows, compact or self._copies_batches, remap))

    def trees(self, roots: Tensor, key: int, edges: EdgeFilter | None = None, compact: bool = False) -> TreeBatch:
        """The roots' computation trees."""
        return self.attach(self.tree(roots, key, edges), compact)

    def ego_nodes(self, centres: Tensor, key: int, fanout: Sequence[int] | None = None) -> EgoSamplerOutput:
        """The nodes of `egos`, without their edges and features."""
        return sample_egos(self.graph.topology, self._seeds(centres, key, fanout))

    def egos(self, centres: Tensor, key: int, fanout: Sequence[int] | None = None) -> GraphBatch:
        """Induced subgraphs around [n] nodes or [n, 2] pairs. A pair's own edge is left out of its subgraph."""
        return self.subgraphs(*self.ego_nodes(centres, key, fanout), centres)

    def subgraphs(self, nodes: Tensor, ptr: Tensor, centres: Tensor | None = None) -> GraphBatch:
        """The subgraphs induced by groups of distinct, ascending nodes, each of which holds its centres."""
        found = self.graph.topology.induce(nodes, ptr)
        if centres is None:
            return self._graph_batch(found, nodes, ptr, None)
        group = to_rows(ptr, len(nodes))
        offsets = torch.arange(len(centres), device=nodes.device)[:, None] * self.graph.nodes
        roots = torch.searchsorted(group * self.graph.nodes + nodes, offsets + as_columns(centres))
        if roots.shape[1] == 2:
            row = found.rows()
            one, other = roots[group[row]].unbind(1)
            between = ((row == one) & (found.col == other)) | ((row == other) & (found.col == one))
            found = found.select(~between)
        return self._graph_batch(found, nodes, ptr, roots)

    def graphs(self, graphs: Tensor) -> GraphBatch:
        """Whole graphs of a collection."""
        nodes, ptr = self.graph.members(graphs)
        found = self.graph.topology.neighbours(nodes)
        shift = torch.arange(len(nodes), device=nodes.device) - nodes
        return self._graph_batch(dataclasses.replace(found, col=found.col + shift[found.rows()]), nodes, ptr, None)

    def _graph_batch(self, found: Neighbours, nodes: Tensor, ptr: Tensor, roots: Tensor | None) -> GraphBatch:
        block = Block(SparsityPattern(found.ptr, found.col, len(nodes)), found.weight, found.attr)
        return self._fetch(lambda: GraphBatch(self._rows.take(nodes), block, ptr, nodes, roots))

    @property
    def _copies_batches(self) -> bool:
        return self.device.type != self.graph.device.type

    def deliver(self, batch: T) -> T:
        """`batch` with all its tensors on `device`."""
        return to_device(batch, self.device) if self._copies_batches else batch

    def _fetch(self, with_features: Callable[[], T]) -> T:
        start = time.perf_counter()
        batch = self.deliver(with_features())
        self.fetch_seconds += time.perf_counter() - start
        return batch
