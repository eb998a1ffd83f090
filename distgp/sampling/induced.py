"""Induced graphs: the nodes within some distance of a node or a pair (Sun et al., KDD 2023).

An item's graph is sampled once, and then cached for every step and task that asks for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Level
from distgp.sampling import keys
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.sampling.trees import as_columns
from distgp.store.feature_store import TensorFeatureStore
from distgp.store.graph_store import (
    ALL,
    GraphStore,
    check_ids,
    concat_ranges,
    locate,
    select_optional,
    split_by_cost,
    to_ptr,
)

#: Each node first reads this many neighbours. If those already fill the item's graph, the others are never read.
FIRST_FANOUT = 8
#: The most items that are searched together, which is what `_prune` can sort, and their most candidate nodes in all.
MAX_ITEMS = 1 << 11
MAX_CANDIDATES = 1 << 24
#: The most edges that are read at once where every neighbour is needed.
MAX_EDGES = 1 << 22

#: Past this many nodes and edges, the cached graphs are dropped. They come out the same when sampled again.
CACHE_VALUES = 1 << 24
#: The number of items that are looked up in the cache, and sampled, together.
BLOCK = 2048
#: In a batch's budget, this many edges count as one node.
EDGES_PER_NODE = 16


class SubgraphConfig(Config):
    """How far an item's graph extends."""

    #: With "hops" each edge has the length 1, and with "weight" its weight is its length.
    distance: Literal["hops", "weight"] = "hops"
    radius: NonNegativeFloat = 2
    pair_radius: NonNegativeFloat = 2
    #: While a graph has fewer nodes than this, its radius grows by one, up to `max_radius` or `max_pair_radius`.
    min_nodes: int = Field(0, ge=0)
    max_radius: NonNegativeFloat = 5
    max_pair_radius: NonNegativeFloat = 3
    #: A graph with more nodes keeps its targets and the nodes nearest to them. Ties are broken at random.
    max_nodes: int = Field(100, ge=2, le=1 << 20)


def check_distance(graph: Graph, config: SubgraphConfig) -> None:
    """Refuse to measure distance by weight in a graph that has no weights."""
    if config.distance == "weight" and not graph.manifest.weighted:
        raise InputError(
            f"{graph.store.location}: its edges have no weights to take as lengths. Use --set distance=hops."
        )


def induced_nodes(store: GraphStore, centres: Tensor, config: SubgraphConfig, seed: int) -> tuple[Tensor, Tensor]:
    """Return the nodes around each of [n] nodes or [n, 2] pairs, and the [n + 1] offsets between the items.

    An item's nodes are in ascending order, and depend only on the seed and the item.
    """
    check_ids(centres, 0, len(store.degree))
    ends = as_columns(centres)
    block = min(MAX_ITEMS, max(1, MAX_CANDIDATES // config.max_nodes**2))
    parts = [_BellmanFord(store, part, config, keys.subkey(seed, "induced")).run() for part in ends.split(block)]
    return torch.cat([nodes for nodes, _ in parts]), to_ptr(torch.cat([counts for _, counts in parts]))


@dataclass
class _BellmanFord:
    """A search for shortest paths from all items at once.

    A member of an item's graph is one number, item · size + node, so that one sort serves all items.
    """

    graph_store: GraphStore
    ends: Tensor
    config: SubgraphConfig
    key: int

    def __post_init__(self) -> None:
        config = self.config
        device = self.ends.device
        self.size = len(self.graph_store.degree)
        pairs = self.ends.shape[1] == 2
        self.radius = config.pair_radius if pairs else config.radius
        max_radius = config.max_pair_radius if pairs else config.max_radius
        limit = max(self.radius, max_radius) if config.min_nodes > 1 else self.radius
        #: Each item's radius. It only shrinks, as nodes are found.
        self.limit = torch.full((len(self.ends),), limit, dtype=torch.float32, device=device)
        self.members = (torch.arange(len(self.ends), device=device)[:, None] * self.size + self.ends).unique()
        self.distance = torch.zeros(len(self.members), device=device)

    def run(self) -> tuple[Tensor, Tensor]:
        """Return the nodes of all items, and how many each item has."""
        min_length = 1 if self.config.distance == "hops" else 0
        improved = torch.ones_like(self.members, dtype=torch.bool)
        while True:
            keep = self._prune()
            self.members = self.members[keep]
            self.distance = self.distance[keep]
            inside = self.distance + min_length <= self.limit[self.members // self.size]
            frontier = (improved[keep] & inside).nonzero()[:, 0]
            if not len(frontier):
                return self.members % self.size, self._counts(self.members)
            reached, distance = self._expand(frontier)
            known = len(self.members)
            self.members, index = torch.cat([self.members, reached]).unique(return_inverse=True)
            before = distance.new_full(self.members.shape, torch.inf).index_copy(0, index[:known], self.distance)
            self.distance = before.scatter_reduce(0, index[known:], distance, "amin")
            improved = self.distance < before

    def _counts(self, members: Tensor) -> Tensor:
        return torch.bincount(members // self.size, minlength=len(self.ends))

    def _expand(self, frontier: Tensor) -> tuple[Tensor, Tensor]:
        degree = self.graph_store.degree[self.members[frontier] % self.size]
        if self.config.distance == "weight":
            steps = [self._step(frontier[run], ALL) for run in split_by_cost(degree, MAX_EDGES)]
        else:
            steps = [self._step(frontier, FIRST_FANOUT)]
            unfilled = self._counts(torch.cat([self.members, steps[0][0]]).unique()) < self.config.max_nodes
            again = unfilled[self.members[frontier] // self.size] & (degree > FIRST_FANOUT)
            steps.append(self._step(frontier[again], self.config.max_nodes))
        return torch.cat([reached for reached, _ in steps]), torch.cat([distance for _, distance in steps])

    def _step(self, frontier: Tensor, fanout: int) -> tuple[Tensor, Tensor]:
        """Return the members one edge beyond the frontier that lie within their item's limit, and their distances."""
        members = self.members[frontier]
        edges = self.graph_store.neighbours(members % self.size, fanout, self.key)
        row = edges.rows()
        # No length is quite 0, so that the targets stay the nearest.
        length = 1 if self.config.distance == "hops" or edges.weight is None else edges.weight.clamp(min=1e-30)
        item = (members // self.size)[row]
        distance = self.distance[frontier][row] + length
        inside = distance <= self.limit[item]
        return (item * self.size + edges.col)[inside], distance[inside]

    def _prune(self) -> Tensor:
        """Shrink the limits to what has been found, and return a mask of the members that stay."""
        config = self.config
        item = self.members // self.size
        counts = self._counts(self.members)
        if config.min_nodes <= 1 and not (counts >= config.max_nodes).any():
            return torch.ones_like(item, dtype=torch.bool)
        noise = keys.bits(self.key, self.members % self.size, *self.ends.sort(1).values[item].unbind(1)) >> 43
        # 11 bits of item, 31 of distance (floats order as their bits do) and 20 of noise.
        order = (item << 51 | self.distance.view(torch.int32).long() << 20 | noise).argsort(stable=True)
        first = to_ptr(counts)[:-1]

        def nth_distance(n: int) -> Tensor:
            return torch.where(counts >= n, self.distance[order[first + counts.clamp(max=n) - 1]], torch.inf)

        grown = self.radius + (nth_distance(max(1, config.min_nodes)) - self.radius).clamp(min=0).ceil()
        self.limit = self.limit.minimum(grown).minimum(nth_distance(config.max_nodes))
        rank = torch.empty_like(order).index_copy(0, order, torch.arange(len(order), device=order.device)) - first[item]
        return (rank < config.max_nodes) & (self.distance <= self.limit[item])


def _concatenate(a: GraphBatch, b: GraphBatch) -> GraphBatch:
    def cat(head: Tensor | None, tail: Tensor | None) -> Tensor | None:
        return None if head is None or tail is None else torch.cat([head, tail])

    nodes = torch.cat([a.nodes, b.nodes])
    ptr = torch.cat([a.block.pattern.ptr[:-1], b.block.pattern.ptr + len(a.block.pattern.col)])
    col = torch.cat([a.block.pattern.col, b.block.pattern.col + len(a.nodes)])
    pattern = SparsityPattern(ptr, col, len(nodes))
    block = Block(pattern, cat(a.block.weight, b.block.weight), cat(a.block.attr, b.block.attr))
    roots = None if b.roots is None else cat(a.roots, b.roots + len(a.nodes))
    return GraphBatch(torch.cat([a.x, b.x]), block, torch.cat([a.ptr[:-1], b.ptr + len(a.nodes)]), nodes, roots)


def _select(batch: GraphBatch, graphs: Tensor, budget: int) -> Iterator[GraphBatch]:
    """Yield these graphs of the batch, in batches of at most about `budget` nodes."""
    pattern = batch.block.pattern
    first_row = batch.ptr[graphs]
    sizes = batch.ptr[graphs + 1] - first_row
    first_edge = pattern.ptr[first_row]
    edge_counts = pattern.ptr[first_row + sizes] - first_edge
    for run in split_by_cost(sizes + edge_counts // EDGES_PER_NODE, budget):
        rows = concat_ranges(first_row[run], sizes[run])
        edges = concat_ranges(first_edge[run], edge_counts[run])
        ptr = to_ptr(sizes[run])
        shift = ptr[:-1] - first_row[run]
        col = pattern.col[edges] + shift.repeat_interleave(edge_counts[run])
        weight = select_optional(batch.block.weight, edges)
        attr = select_optional(batch.block.attr, edges)
        block = Block(SparsityPattern(to_ptr(pattern.ptr[rows + 1] - pattern.ptr[rows]), col, len(rows)), weight, attr)
        roots = None if batch.roots is None else batch.roots[graphs[run]] + shift[:, None]
        yield GraphBatch(batch.x[rows], block, ptr, batch.nodes[rows], roots)


def repeated(batch: GraphBatch, copies: int) -> GraphBatch:
    """Return a batch that holds all of this batch's graphs `copies` times over."""
    if copies == 1:
        return batch
    graphs = torch.arange(batch.graphs, device=batch.ptr.device).repeat(copies)
    return next(_select(batch, graphs, budget=1 << 60))


class ItemGraphs:
    """The induced graphs of nodes or pairs, or the whole graphs of a collection. A pair's own edge is left out."""

    def __init__(self, graph: Graph, level: Level, config: SubgraphConfig, seed: int) -> None:
        check_distance(graph, config)
        self.graph = graph
        self.level = level
        self.config = config
        self.seed = seed
        self._sampler = Sampler(graph, TensorFeatureStore("", torch.empty(graph.nodes, 0)), (), graph.device)
        self._clear()

    def _clear(self) -> None:
        self._cache: GraphBatch | None = None
        #: The cached items as one number each, ascending, and the position of each in the cache.
        self._items = self._slots = torch.zeros(0, dtype=torch.long, device=self.graph.device)

    def batches(self, items: Tensor, budget: int) -> Iterator[GraphBatch]:
        """Yield the items' graphs in order, without feature columns, in batches of at most about `budget` nodes."""
        items = items.to(self.graph.device)
        for start in range(0, len(items), BLOCK):
            block = items[start : start + BLOCK]
            ids = block[:, 0] * self.graph.nodes + block[:, 1] if self.level == "edge" else block
            if self._cache is not None and len(self._cache.nodes) + len(self._cache.block.pattern.col) > CACHE_VALUES:
                self._clear()
            new = ids[~locate(ids, self._items)[1]].unique()
            if len(new):
                self._add(new)
            assert self._cache is not None
            yield from _select(self._cache, self._slots[locate(ids, self._items)[0]], budget)

    def _add(self, new: Tensor) -> None:
        if self.level == "graph":
            batch = self._sampler.graphs(new)
        else:
            size = self.graph.nodes
            centres = torch.stack([new // size, new % size], 1) if self.level == "edge" else new
            nodes, ptr = induced_nodes(self.graph.topology, centres, self.config, self.seed)
            batch = self._sampler.subgraphs(nodes, ptr, centres)
        self._cache = batch if self._cache is None else _concatenate(self._cache, batch)
        slots = torch.cat([self._slots, len(self._slots) + torch.arange(len(new), device=new.device)])
        self._items, order = torch.cat([self._items, new]).sort()
        self._slots = slots[order]
