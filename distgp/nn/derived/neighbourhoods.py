"""Arrays in which each node's row follows from its neighbours' rows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from distgp.nn.derived.rows import LazyRows, Workspace
from distgp.nn.layers.convolutions import is_loop
from distgp.nn.sparse import aggregate, row_sum
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern
from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import EDGES_AT_ONCE, GraphStore, Neighbours
from distgp.store.ragged import split_by_cost

#: Nodes that have more than this share of a large graph's edges are served by storing the whole array.
MAX_EDGE_SHARE = 0.25


def _block(topology: GraphStore, nodes: Tensor, found: Neighbours, x: FeatureStore) -> tuple[Block, Tensor]:
    table, index = x.source(torch.cat([nodes, found.col]))
    own, col = index.tensor_split([len(nodes)])
    info = DegreeInfo(None, nodes, found.col, topology.strength, topology.loop)
    return Block(SparsityPattern(found.ptr, col, len(table)), found.weight, found.attr, own, info), table


def span_block(graph: Graph, x: FeatureStore, start: int, stop: int, undirected: bool = False) -> tuple[Block, Tensor]:
    """All edges into a range of nodes, and the table of `x` that they read."""
    topology = graph.undirected if undirected else graph.topology
    return _block(topology, torch.arange(start, stop, device=graph.device), topology.span(start, stop), x)


class NeighbourhoodRows(LazyRows):
    """`function(table, block)` gives the rows of a block's targets, from all their edges and the table of `x`."""

    def __init__(
        self,
        graph: Graph,
        recipe: object,
        width: int,
        function: Callable[[Tensor, Block], Tensor],
        x: FeatureStore,
        undirected: bool = False,
    ) -> None:
        super().__init__(graph, [recipe, x.fingerprint], width)
        self.x = x
        self._function = function
        self._undirected = undirected

    def prepare(self, workspace: Workspace) -> Compute:
        x = workspace.stored(self.x)
        function = self._function
        undirected = self._undirected

        def compute(graph: Graph, start: int, stop: int) -> Tensor:
            block, table = span_block(graph, x, start, stop, undirected)
            return function(table, block)

        return compute

    @torch.no_grad()
    def take(self, ids: Tensor) -> Tensor:
        graph = self.graph
        topology = graph.undirected if self._undirected else graph.topology
        nodes, index = ids.to(graph.device).unique(return_inverse=True)
        degrees = topology.degree[nodes].long()
        if degrees.sum() > max(EDGES_AT_ONCE, MAX_EDGE_SHARE * graph.manifest.edges):
            return self.stored().take(ids)
        pieces = [torch.zeros(0, self.width, device=graph.device)]
        for part in split_by_cost(graph.costs(degrees, self.width), graph.SPAN_EDGES):
            block, table = _block(topology, nodes[part], topology.neighbours(nodes[part]), self.x)
            pieces.append(self._function(table, block).to(graph.device))
        return torch.cat(pieces)[index].to(ids.device)


def _mean_of_others(table: Tensor, block: Block) -> Tensor:
    weight = (~is_loop(block)).float()
    if block.weight is not None:
        weight *= block.weight
    total = row_sum(weight, block.pattern)
    return aggregate(table, weight, block.pattern) / torch.where(total > 0, total, 1)[:, None]


def neighbour_means(graph: Graph, x: FeatureStore) -> LazyRows:
    """The mean of `x` over each node's neighbours in either direction, without the node itself; zero if it has none."""
    return NeighbourhoodRows(graph, "neighbour means", x.width, _mean_of_others, x, undirected=True)


@dataclass
class OnWholeGraphs:
    """A `Compute` that applies `function(x, block)` to all of the graphs that a span touches, at once."""

    function: Callable[[Tensor, Block], Tensor]
    x: Compute
    latest: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def __call__(self, graph: Graph, start: int, stop: int) -> Tensor:
        first = int(graph.graph_ptr[torch.searchsorted(graph.graph_ptr, start, right=True) - 1])
        last = int(graph.graph_ptr[torch.searchsorted(graph.graph_ptr, stop)])
        if (first, last) not in self.latest:
            found = graph.topology.span(first, last)
            block = Block(SparsityPattern(found.ptr, found.col - first, last - first), found.weight, found.attr)
            self.latest = {(first, last): self.function(self.x(graph, first, last).to(graph.device), block)}
        return self.latest[first, last][start - first : stop - first]
