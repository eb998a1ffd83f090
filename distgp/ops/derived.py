"""Per-node arrays that are described first, and computed or stored only when they are needed."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from torch import Tensor

from distgp.ops.products import aggregate, is_loop, row_sum
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern
from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore, TensorFeatureStore
from distgp.store.graph_store import EDGES_AT_ONCE, GraphStore, Neighbours, split_by_cost

#: A lazy array is stored once edges have read this many times its number of rows, because storing is then cheaper.
PASSES_BEFORE_STORING = 2


class LazyRows(FeatureStore):
    """An array that computes only the rows that are asked for.

    `recipe` names all that the values depend on, as in `Graph.derive`.
    """

    def __init__(self, graph: Graph, recipe: object, width: int) -> None:
        super().__init__(graph.fingerprint_of(recipe), width)
        self.graph = graph
        self.recipe = recipe
        #: The name under which a model's representation holds the array, or "" if it is never saved.
        self.name = ""
        self._rows_read = 0

    def named(self, name: str) -> Self:
        """Give the array its name in a saved representation. For one model and store, a name must mean one array."""
        self.name = name
        return self

    def updated(self, nodes: Tensor, earlier: FeatureStore) -> Tensor:
        """Return the rows of a few nodes whose surroundings have changed. `earlier` still holds for the other nodes."""
        return self.take(nodes)

    @abstractmethod
    def prepare(self, workspace: "Workspace") -> Compute:
        """Return the function that computes the array span by span. It may read inputs only through `workspace`."""

    def take(self, ids: Tensor) -> Tensor:
        return self.stored().take(ids)

    def span(self, start: int, stop: int) -> Tensor:
        return self.stored().span(start, stop)

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        if self._rows_read > PASSES_BEFORE_STORING * self.graph.nodes:
            return self.stored().source(ids)
        table, index = super().source(ids)
        self._rows_read += len(table)
        return table, index

    def stored(self, half: bool = False) -> FeatureStore:
        """Return the whole array from the cache, building it if necessary. Its temporary inputs are then deleted."""
        return self.graph.derive_lazily(self.recipe, self.width, self._building, half)

    def stored_if_cached(self, half: bool = False) -> FeatureStore:
        """Return the whole array if the cache has it, and otherwise compute only the rows that are asked for."""
        return self.stored(half) if self.graph.has_derived(self.recipe) else self

    @contextmanager
    def _building(self) -> Iterator[Compute]:
        with Workspace(self.graph, self.fingerprint) as workspace:
            yield self.prepare(workspace)


#: Decides how an array that is read repeatedly is kept: `LazyRows.stored`, or for a few items `stored_if_cached`.
Keep = Callable[[LazyRows], FeatureStore]


class Workspace:
    """The temporary arrays from which one array is built. They are named after it, so no other job shares them."""

    def __init__(self, graph: Graph, owner: str) -> None:
        self._graph = graph
        self._owner = owner
        self._arrays: dict[str, FeatureStore] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Discard the arrays. After an error they stay, so that a resumed job can use those that are in the cache."""
        for name in list(self._arrays) if error is None else ():
            self.discard(name)

    def derive(self, name: str, width: int, compute: Compute, rough: bool = False) -> FeatureStore:
        self._arrays[name] = self._graph.temporary(["temporary", self._owner, name], width, compute, rough)
        return self._arrays[name]

    def stored(self, rows: FeatureStore) -> FeatureStore:
        """Return `rows` in a form that is cheap to read often and at random."""
        if not isinstance(rows, LazyRows):
            return rows
        return self._arrays.get(rows.fingerprint) or self.derive(rows.fingerprint, rows.width, rows.prepare(self))

    def spans_of(self, rows: FeatureStore) -> Compute:
        """Return a function that reads `rows` once and in order, which needs no stored copy."""
        rows = self._arrays.get(rows.fingerprint, rows)
        return rows.prepare(self) if isinstance(rows, LazyRows) else partial(_span, rows)

    def discard(self, name: str) -> None:
        if name in self._arrays:
            self._graph.discard(self._arrays.pop(name))


def _span(rows: FeatureStore, graph: Graph, start: int, stop: int) -> Tensor:
    return rows.span(start, stop)


class MappedRows(LazyRows):
    """The result of a row-wise `function`, which takes one tensor for each input. `recipe` names the function."""

    def __init__(
        self, graph: Graph, recipe: object, width: int, function: Callable[..., Tensor], *inputs: FeatureStore
    ) -> None:
        super().__init__(graph, [recipe, *(rows.fingerprint for rows in inputs)], width)
        self._function = function
        self._inputs = inputs

    def prepare(self, workspace: Workspace) -> Compute:
        function = self._function
        # Last first: a later input may store an earlier one on its way, as a layer does the one below.
        inputs = [workspace.spans_of(rows) for rows in reversed(self._inputs)][::-1]
        return lambda *span: function(*(compute(*span) for compute in inputs))

    @torch.no_grad()
    def take(self, ids: Tensor) -> Tensor:
        return self._function(*(rows.take(ids) for rows in self._inputs)).to(ids.device, torch.float32)

    @torch.no_grad()
    def span(self, start: int, stop: int) -> Tensor:
        return self._function(*(rows.span(start, stop) for rows in self._inputs)).to(self.graph.device, torch.float32)


class NodeRows(LazyRows):
    """An array in which `function(graph, nodes)` gives the rows of any nodes. `recipe` names all that it reads."""

    def __init__(self, graph: Graph, recipe: object, width: int, function: Callable[[Graph, Tensor], Tensor]) -> None:
        super().__init__(graph, recipe, width)
        self._function = function

    def prepare(self, workspace: Workspace) -> Compute:
        function = self._function
        return lambda graph, *span: function(graph, torch.arange(*span, device=graph.device))

    @torch.no_grad()
    def take(self, ids: Tensor) -> Tensor:
        return self._function(self.graph, ids.to(self.graph.device)).to(ids.device, torch.float32)

    def span(self, start: int, stop: int) -> Tensor:
        return self.take(torch.arange(start, stop, device=self.graph.device))


class StoredFeatures(FeatureStore):
    """A graph's features, which are decoded only if a row is read. Describing an array made from them reads none."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.manifest.fingerprint, graph.manifest.node_features.width)
        self._graph = graph

    def take(self, ids: Tensor) -> Tensor:
        return self._graph.features.take(ids)

    def span(self, start: int, stop: int) -> Tensor:
        return self._graph.features.span(start, stop)


def in_bfloat16(graph: Graph, rows: FeatureStore) -> FeatureStore:
    """Return a cached bfloat16 copy of `rows`, or `rows` itself if this process cannot address them.

    NumPy has no bfloat16, so the cache holds the bits as float16.
    """
    if rows.table is None:
        return rows
    bits = MappedRows(graph, "bfloat16", rows.width, lambda x: x.bfloat16().view(torch.float16), rows).stored(half=True)
    assert bits.table is not None
    return TensorFeatureStore(bits.fingerprint, bits.table.view(torch.bfloat16))


#: If the requested nodes have more than this share of a large graph's edges, the whole array is stored instead.
MAX_EDGE_SHARE = 0.25


def _block(topology: GraphStore, nodes: Tensor, found: Neighbours, x: FeatureStore) -> tuple[Block, Tensor]:
    table, index = x.source(torch.cat([nodes, found.col]))
    own, col = index.tensor_split([len(nodes)])
    info = DegreeInfo(None, nodes, found.col, topology.strength, topology.loop)
    return Block(SparsityPattern(found.ptr, col, len(table)), found.weight, found.attr, own, info), table


def span_block(graph: Graph, x: FeatureStore, start: int, stop: int, undirected: bool = False) -> tuple[Block, Tensor]:
    """Return the block of all edges into a range of nodes, and the table of `x` that its sources index."""
    topology = graph.undirected if undirected else graph.topology
    return _block(topology, torch.arange(start, stop, device=graph.device), topology.span(start, stop), x)


class NeighbourhoodRows(LazyRows):
    """An array whose rows are a function of each node's neighbours.

    `function(table, block)` returns the rows of a block's targets, given all their edges and a table of `x`.
    """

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


def neighbour_sums(edges: Neighbours, x: FeatureStore) -> Tensor:
    """Return the [targets, width] sums of `x` over the sources of these edges, by the edges' own weights.

    A caller that normalises by degree scales the rows of `x` first, which is much cheaper than a factor for each edge.
    """
    table, index = x.source(edges.col)
    return aggregate(table, edges.weight, SparsityPattern(edges.ptr, index, len(table)))


def neighbour_means(graph: Graph, x: FeatureStore) -> LazyRows:
    """Return the mean of `x` over each node's neighbours in either direction.

    The node itself is left out, and a node without neighbours gets zeros.
    """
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
