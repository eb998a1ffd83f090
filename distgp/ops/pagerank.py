"""Personalised PageRank: from z = x, steps of z ← (1 − restart) · Â z + restart · x, where Â is GCN's adjacency.

`PropagatedRows` propagates an array that has a row for every node. It uses `propagate_block` for a small graph, and
otherwise makes one pass over the edges for each step. `Diffusion` propagates values that start at a few nodes.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from distgp.executor import pause
from distgp.ops.derived import LazyRows, OnWholeGraphs, Workspace, neighbour_sums
from distgp.ops.products import aggregate, gcn_weights
from distgp.ops.rounding import survives_rounding
from distgp.sampling import backends, keys
from distgp.sampling.batches import Block, SparsityPattern
from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore, TensorFeatureStore
from distgp.store.graph_store import GraphStore, Neighbours, locate, split_by_cost

#: Up to this many edges and values, all steps are one call. On larger graphs torch-sparse's product, which is slower
#: than `aggregate`, costs more than working span by span.
IN_MEMORY_EDGES = 1 << 20
IN_MEMORY_VALUES = 1 << 24
#: Up to this many edges, `Diffusion` keeps them between its steps, at 8 bytes an edge.
KEPT_EDGES = 1 << 25
#: `Diffusion` takes columns in groups of at most this many values, which bounds the two arrays of a step.
VALUES_AT_ONCE = 1 << 26
#: A rough propagation ends once a further step would change the rows by less than this share of their length. That is
#: estimated on this many nodes.
TOLERANCE = 0.05
PROBE_NODES = 512


def _spread(
    topology: GraphStore, nodes: slice | Tensor, edges: Neighbours, scaled: FeatureStore, own: Tensor
) -> Tensor:
    """Return some nodes' rows of Â z, given the `edges` into them.

    `scaled` is D^-½ z, and `own` are its [nodes, width] rows at these nodes, for the loop that Â adds where none is.
    """
    added_loop = (topology.loop[nodes, None] < 0).float()
    return neighbour_sums(edges, scaled).addcmul_(added_loop, own).mul_(topology.gcn_scale[nodes, None])


class Diffusion:
    """Propagates a few columns that start at a few nodes, in this process's memory. Edges count in both directions."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def _spans(self) -> Iterator[tuple[slice, Neighbours]]:
        return ((slice(*span), self.graph.undirected.span(*span)) for span in self.graph.spans(1))

    @cached_property
    def _kept_spans(self) -> list[tuple[slice, Neighbours]] | None:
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
        topology = graph.undirected
        nodes = nodes.to(graph.device).long()
        results = []
        for seeds in rows.to(graph.device).split(max(1, VALUES_AT_ONCE // graph.nodes), 1):
            z = seeds.new_zeros(graph.nodes, seeds.shape[1]).index_add_(0, nodes, seeds)
            following = torch.empty_like(z)
            for _ in range(steps):
                scaled = TensorFeatureStore("", z.mul_(topology.gcn_scale[:, None]))
                for span, edges in self._kept_spans or self._spans():
                    pause()
                    torch.mul(_spread(topology, span, edges, scaled, z[span]), 1 - restart, out=following[span])
                z, following = following.index_add_(0, nodes, seeds, alpha=restart), z
            results.append(z)
        return results[0] if len(results) == 1 else torch.cat(results, 1)


def _topology(graph: Graph, both_ways: bool) -> GraphStore:
    return graph.undirected if both_ways else graph.topology


def _scaled(compute: Compute, both_ways: bool, graph: Graph, start: int, stop: int) -> Tensor:
    """Return a span of D^-½ z, where `compute` gives z."""
    return compute(graph, start, stop).to(graph.device) * _topology(graph, both_ways).gcn_scale[start:stop, None]


class _Step(NamedTuple):
    """One step of `PropagatedRows` on a large graph. `scaled` is D^-½ z for the z of the step before."""

    scaled: FeatureStore
    x: FeatureStore
    restart: float
    both_ways: bool

    def rows(self, graph: Graph, start: int, stop: int) -> Tensor:
        topology = _topology(graph, self.both_ways)
        edges = topology.span(start, stop)
        spread = _spread(topology, slice(start, stop), edges, self.scaled, self.scaled.span(start, stop))
        return spread.lerp_(self.x.span(start, stop), self.restart)

    def at(self, graph: Graph, nodes: Tensor) -> Tensor:
        topology = _topology(graph, self.both_ways)
        spread = [
            _spread(topology, nodes[part], topology.neighbours(nodes[part]), self.scaled, self.scaled.take(nodes[part]))
            for part in split_by_cost(topology.degree[nodes], graph.SPAN_EDGES)
        ]
        return torch.cat(spread).lerp_(self.x.take(nodes), self.restart)


class PropagatedRows(LazyRows):
    """The array `x` after `steps` steps, at least one. Values travel against the edges' direction only if `undirected`.

    On a large graph, a `rough` propagation ends as soon as its steps change little, and may keep them in 16 bits.
    """

    def __init__(
        self, graph: Graph, x: FeatureStore, steps: int, restart: float, undirected: bool = False, rough: bool = False
    ) -> None:
        self._both_ways = undirected and graph.manifest.directed
        self._is_small = graph.manifest.edges <= IN_MEMORY_EDGES and graph.nodes * x.width <= IN_MEMORY_VALUES
        self._rough = rough and not self._is_small
        super().__init__(graph, ["pagerank", x.fingerprint, steps, restart, self._both_ways, self._rough], x.width)
        self._x = x
        self._steps = steps
        self._restart = restart

    def prepare(self, workspace: Workspace) -> Compute:
        if self._is_small and not self._both_ways:
            function = partial(propagate_block, steps=self._steps, restart=self._restart)
            return OnWholeGraphs(function, workspace.spans_of(self._x))
        graph = self.graph
        x = workspace.stored(self._x)
        probe = torch.randint(graph.nodes, (PROBE_NODES,), generator=keys.generator("probe")).to(graph.device)
        probed = [x.take(probe)]
        compute = workspace.spans_of(x)
        is_rounded = self._rough and survives_rounding(graph, x, torch.bfloat16)
        for number in count(1):
            scaled = partial(_scaled, compute, self._both_ways)
            z = workspace.derive(f"{self.fingerprint} {number}", self.width, scaled, is_rounded)
            workspace.discard(f"{self.fingerprint} {number - 1}")
            step = _Step(z, x, self._restart, self._both_ways)
            compute = step.rows
            if self._rough:
                probed.append(step.at(graph, probe))
            if number == self._steps or _has_converged(probed):
                break
        return compute

    def updated(self, nodes: Tensor, earlier: FeatureStore) -> Tensor:
        """Take the steps at these nodes alone, while all their other neighbours keep their earlier rows."""
        topology = _topology(self.graph, self._both_ways)
        scale = topology.gcn_scale
        fixed = []
        among = []
        for part in split_by_cost(topology.degree[nodes], self.graph.SPAN_EDGES):
            edges = topology.neighbours(nodes[part])
            position, is_among = locate(edges.col, nodes)
            among.append(Neighbours(edges.ptr, position, edges.weight).select(is_among))
            weight = scale[edges.col] * ~is_among * (1 if edges.weight is None else edges.weight)
            fixed.append(neighbour_sums(Neighbours(edges.ptr, edges.col, weight), earlier))
        from_others = torch.cat(fixed) * scale[nodes, None]
        edges = Neighbours.concatenate(among)
        z = x = self._x.take(nodes)
        for _ in range(self._steps):
            scaled = z * scale[nodes, None]
            z = (from_others + _spread(topology, nodes, edges, TensorFeatureStore("", scaled), scaled)).lerp_(
                x, self._restart
            )
        return z


def _has_converged(probed: list[Tensor]) -> bool:
    """Return whether the next step would change little, given the [nodes, width] rows of some nodes after each step.

    The changes shrink by about the same factor at every step. The rows count without their mean, which says nothing.
    """
    if len(probed) < 3:
        return False
    earlier, before, last = probed[-3:]
    expected = (last - before).norm().square() / (before - earlier).norm()
    return not expected > TOLERANCE * (last - last.mean(0)).norm()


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
