"""Personalised PageRank: from z = x, steps of z ← (1 − restart) · Â z + restart · x, with GCN's Â."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distgp.executor import pause
from distgp.ops.derived import LazyRows, OnWholeGraphs, Workspace
from distgp.ops.products import aggregate, gcn_weights
from distgp.sampling import backends
from distgp.sampling.batches import Block, SparsityPattern
from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import GraphStore, Neighbours

#: Up to this many edges and values, all steps run in memory. Beyond it, torch-sparse's product, which is slower than
#: `aggregate`, would cost more than writing out each step does.
IN_MEMORY_EDGES = 1 << 20
IN_MEMORY_VALUES = 1 << 24
#: Up to this many edges, `Diffusion` computes their weights once and keeps them: 12 bytes each.
KEPT_EDGES = 1 << 25
#: `Diffusion` takes columns in groups of at most this many values, which bounds the two arrays of a step.
VALUES_AT_ONCE = 1 << 26
#: The rows of at most so many nodes are computed by themselves, if their [all nodes, these] weights fit 512 MB.
FEW_NODES = 64
MAX_WEIGHTS = 1 << 27

#: For each graph, the weights that were asked for last, by their steps and restart. Several arrays share them.
_latest_weights: WeakKeyDictionary[Graph, dict[tuple[int, float], tuple[list[int], Tensor]]] = WeakKeyDictionary()


def few_nodes(graph: Graph) -> int:
    return min(FEW_NODES, MAX_WEIGHTS // graph.nodes)


class _AdjacencyRows(NamedTuple):
    """The rows of Â for a range of nodes."""

    nodes: slice
    #: Each edge weighs its own weight times its source's `scale`.
    edges: Neighbours
    #: [nodes, 1] D^-½; and the same where Â has a loop that the graph lacks, with zero elsewhere.
    scale: Tensor
    added_loop: Tensor

    @staticmethod
    def of(topology: GraphStore, start: int, stop: int) -> "_AdjacencyRows":
        found = topology.span(start, stop)
        weight = topology.gcn_scale.index_select(0, found.col)
        if found.weight is not None:
            weight *= found.weight
        scale = topology.gcn_scale[start:stop, None]
        added_loop = scale * (topology.loop[start:stop, None] < 0)
        return _AdjacencyRows(slice(start, stop), Neighbours(found.ptr, found.col, weight), scale, added_loop)

    def times(self, table: Tensor, col: Tensor, own: Tensor) -> Tensor:
        """These rows of Â z, where `table[col]` are z's rows at the edges' sources, and `own` those at the nodes."""
        total = aggregate(table, self.edges.weight, SparsityPattern(self.edges.ptr, col, len(table)))
        return total.addcmul_(self.added_loop, own).mul_(self.scale)

    def times_half(self, table: Tensor, col: Tensor, own: Tensor) -> Tensor:
        """`times` by torch's kernel for float16. Its sums come out in that, so each edge takes its whole weight."""
        edges = self.edges
        assert edges.weight is not None
        weight = self.scale[:, 0].index_select(0, edges.rows()).mul_(edges.weight).to(table.dtype)
        total = embedding_bag(col, table, edges.ptr, mode="sum", per_sample_weights=weight, include_last_offset=True)
        return total.float().addcmul_(self.added_loop * self.scale, own)


class Diffusion:
    """Propagates a few columns that start at a few nodes, in this process's memory. Edges count in both directions."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def _spans(self) -> Iterator[_AdjacencyRows]:
        return (_AdjacencyRows.of(self.graph.undirected, *span) for span in self.graph.spans(1))

    @cached_property
    def _kept_spans(self) -> list[_AdjacencyRows] | None:
        return list(self._spans()) if self.graph.manifest.edges <= KEPT_EDGES else None

    def __call__(self, nodes: Tensor, rows: Tensor, steps: int, restart: float) -> Tensor:
        """[all nodes, columns], for the x that has these rows at these nodes and zero elsewhere."""
        graph = self.graph
        nodes = nodes.to(graph.device).long()
        results = []
        for seeds in rows.to(graph.device).split(max(1, VALUES_AT_ONCE // graph.nodes), 1):
            z = seeds.new_zeros(graph.nodes, seeds.shape[1]).index_add_(0, nodes, seeds)
            following = torch.empty_like(z)
            for _ in range(steps):
                for span in self._kept_spans or self._spans():
                    pause()
                    torch.mul(span.times(z, span.edges.col, z[span.nodes]), 1 - restart, out=following[span.nodes])
                z, following = following.index_add_(0, nodes, seeds, alpha=restart), z
            results.append(z)
        return results[0] if len(results) == 1 else torch.cat(results, 1)


class _Step(NamedTuple):
    z: FeatureStore
    x: FeatureStore
    restart: float
    both_ways: bool
    half: bool

    def rows(self, graph: Graph, start: int, stop: int) -> Tensor:
        adjacency = _AdjacencyRows.of(graph.undirected if self.both_ways else graph.topology, start, stop)
        times = adjacency.times_half if self.half else adjacency.times
        spread = times(*self.z.source(adjacency.edges.col), self.z.span(start, stop))
        return spread.lerp_(self.x.span(start, stop), self.restart)


class PropagatedRows(LazyRows):
    """`x` after at least one step. Unless `undirected`, values travel only along the edges' direction.

    A step on a large graph waits for memory, so `half` keeps such steps in float16. Pass it only for rows of length
    up to 1: no step lengthens a column, so no value can then overflow.
    """

    def __init__(
        self, graph: Graph, x: FeatureStore, steps: int, restart: float, undirected: bool = False, half: bool = False
    ) -> None:
        self._both_ways = undirected and graph.manifest.directed
        self._is_small = graph.manifest.edges <= IN_MEMORY_EDGES and graph.nodes * x.width <= IN_MEMORY_VALUES
        self._half = half and not self._is_small
        super().__init__(graph, ["pagerank", x.fingerprint, steps, restart, self._both_ways, self._half], x.width)
        self._x = x
        self._steps = steps
        self._restart = restart
        #: The rows that `take` has computed, by node.
        self._known: dict[int, Tensor] = {}

    def prepare(self, workspace: Workspace) -> Compute:
        if self._is_small and not self._both_ways:
            function = partial(propagate_block, steps=self._steps, restart=self._restart)
            return OnWholeGraphs(function, workspace.spans_of(self._x))
        if self._half:
            x = workspace.derive(f"{self.fingerprint} start", self.width, workspace.spans_of(self._x), half=True)
        else:
            x = workspace.stored(self._x)
        step = _Step(x, x, self._restart, self._both_ways, self._half)
        for number in range(1, self._steps):
            step = step._replace(z=workspace.derive(f"{self.fingerprint} {number}", self.width, step.rows, self._half))
            workspace.discard(f"{self.fingerprint} {number - 1}")
        return step.rows

    @torch.no_grad()
    def take(self, ids: Tensor) -> Tensor:
        graph = self.graph
        wanted = ids.tolist()
        missing = sorted(set(wanted) - self._known.keys())
        is_symmetric = self._both_ways or not graph.manifest.directed
        if len(self._known) + len(missing) > few_nodes(graph) or not is_symmetric:
            return self.stored().take(ids)
        if missing:
            self._known |= zip(missing, self._rows_of(missing), strict=True)
        if not wanted:
            return torch.zeros(0, self.width, device=ids.device)
        return torch.stack([self._known[node] for node in wanted]).to(ids.device)

    def _rows_of(self, nodes: list[int]) -> Tensor:
        """Â is symmetric, so what reaches a node from each other one is what that would get from this node."""
        graph = self.graph
        latest = _latest_weights.setdefault(graph, {})
        walk = (self._steps, self._restart)
        if walk not in latest or latest[walk][0] != nodes:
            latest[walk] = (nodes, Diffusion(graph)(torch.tensor(nodes), torch.eye(len(nodes)), *walk))
        _, weights = latest[walk]
        total = torch.zeros(len(nodes), self.width, device=graph.device)
        for start, stop in graph.spans(self.width):
            if weights[start:stop].any():
                total.addmm_(weights[start:stop].T, self._x.span(start, stop))
        return total


def propagate_block(x: Tensor, block: Block, steps: int, restart: float) -> Tensor:
    """For a graph that is in memory."""
    weight, diagonal = gcn_weights(block)
    multiply = _sparse_matrix(block.pattern, weight)
    z = x
    for _ in range(steps):
        z = multiply(z).addcmul_(diagonal[:, None], z).lerp_(x, restart)
    return z


def _sparse_matrix(pattern: SparsityPattern, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """The product with this square matrix: torch-sparse's where it is installed, and on a CPU."""
    torch_sparse = backends.optional_import("torch_sparse") if weight.is_cpu else None
    if torch_sparse is None:
        return lambda z: aggregate(z, weight, pattern)
    sizes = (pattern.targets, pattern.sources)
    matrix = torch_sparse.SparseTensor(
        rowptr=pattern.ptr, col=pattern.col, value=weight, sparse_sizes=sizes, is_sorted=True
    )
    return matrix.matmul
