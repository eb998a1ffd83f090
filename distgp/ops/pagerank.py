"""Personalised PageRank: from z = x, steps of z ← (1 − restart) · Â z + restart · x, where Â is GCN's adjacency.

`PropagatedRows` propagates an array that has a row for every node. It uses `propagate_block` for a graph that fits in
memory, and otherwise streams each step through the cache. `Diffusion` propagates values that start at a few nodes.
"""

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

#: Up to this many edges and values, all steps run in memory. On larger graphs torch-sparse's product, which is slower
#: than `aggregate`, costs more than writing each step to the cache.
IN_MEMORY_EDGES = 1 << 20
IN_MEMORY_VALUES = 1 << 24
#: Up to this many edges, `Diffusion` computes the edges' weights once and keeps them, at 12 bytes an edge.
KEPT_EDGES = 1 << 25
#: `Diffusion` takes columns in groups of at most this many values, which bounds the two arrays of a step.
VALUES_AT_ONCE = 1 << 26
#: Up to this many nodes get their rows without the whole array, if their [all nodes, these nodes] weights fit 512 MB.
FEW_NODES = 64
MAX_WEIGHTS = 1 << 27

#: For each graph and each (steps, restart): the latest nodes that `_rows_of` was asked about, and their weights.
#: Several arrays of one request share them.
_latest_weights: WeakKeyDictionary[Graph, dict[tuple[int, float], tuple[list[int], Tensor]]] = WeakKeyDictionary()


def few_nodes(graph: Graph) -> int:
    """Return up to how many nodes `PropagatedRows` computes rows without building the whole array."""
    return min(FEW_NODES, MAX_WEIGHTS // graph.nodes)


class _AdjacencyRows(NamedTuple):
    """The rows of Â for a range of nodes."""

    nodes: slice
    #: The edges into the nodes. Each weight is the stored one times the source's D^-½.
    edges: Neighbours
    #: `scale` is the nodes' D^-½, as [nodes, 1]. `added_loop` is the same, but zero for nodes that have a stored loop.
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
        """Return these rows of Â z. `table[col]` are z's rows at the edges' sources, and `own` those at the nodes."""
        total = aggregate(table, self.edges.weight, SparsityPattern(self.edges.ptr, col, len(table)))
        return total.addcmul_(self.added_loop, own).mul_(self.scale)

    def times_half(self, table: Tensor, col: Tensor, own: Tensor) -> Tensor:
        """Compute `times` for a float16 table by torch's own kernel, which is faster.

        That kernel returns float16 sums. So that they cannot overflow, each edge gets its whole weight before the sum.
        """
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
        """Return the [all nodes, columns] PageRank of an x that is zero except at `nodes`.

        Args:
            nodes: [n] the nodes at which values start.
            rows: [n, columns] their values.
            steps: The number of steps.
            restart: The share of x that each step adds back.
        """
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
    """One step of `PropagatedRows` on a large graph, from the array `z` of the step before."""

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
    """The array `x` after `steps` steps, at least one. Values travel against the edges' direction only if `undirected`.

    A step on a large graph is bound by memory traffic, so `half` keeps such steps in float16. Pass it only for rows of
    length up to 1: no step lengthens a column, so no value can then overflow.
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
        """Return the [nodes, width] rows of a few nodes, as weighted sums of `x`.

        Â is symmetric, so the weights with which all nodes reach a node are the PageRank that starts at that node.
        """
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
    """Return the PageRank of the [nodes, width] `x` on a whole graph that is in memory."""
    weight, diagonal = gcn_weights(block)
    multiply = _sparse_matrix(block.pattern, weight)
    z = x
    for _ in range(steps):
        z = multiply(z).addcmul_(diagonal[:, None], z).lerp_(x, restart)
    return z


def _sparse_matrix(pattern: SparsityPattern, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies by this square matrix. On a CPU it uses torch-sparse, if that is installed."""
    torch_sparse = backends.optional_import("torch_sparse") if weight.is_cpu else None
    if torch_sparse is None:
        return lambda z: aggregate(z, weight, pattern)
    sizes = (pattern.targets, pattern.sources)
    matrix = torch_sparse.SparseTensor(
        rowptr=pattern.ptr, col=pattern.col, value=weight, sparse_sizes=sizes, is_sorted=True
    )
    return matrix.matmul
