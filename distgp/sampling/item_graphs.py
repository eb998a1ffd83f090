"""Each item's graph, sampled once and then cached for every step and task that asks for it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.formats.manifest import Level
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern
from distgp.sampling.graph import Graph
from distgp.sampling.induced import SubgraphConfig, induced_nodes
from distgp.sampling.sampler import Sampler
from distgp.store.feature_store import TensorFeatureStore
from distgp.store.graph_store import concat_ranges, locate, select_optional, split_by_cost, to_ptr

#: Past this many nodes and edges, the cached graphs are dropped. They come out the same when sampled again.
CACHE_VALUES = 1 << 24
#: Items that are sampled together.
BLOCK = 2048
#: In a batch's budget, so many edges count as one node.
EDGES_PER_NODE = 16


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
    """These graphs of the batch, in batches of about `budget` nodes at most."""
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
    """All of the batch's graphs, so many times over."""
    if copies == 1:
        return batch
    graphs = torch.arange(batch.graphs, device=batch.ptr.device).repeat(copies)
    return next(_select(batch, graphs, budget=1 << 60))


class ItemGraphs:
    """The induced graphs of nodes or pairs, or the whole graphs of a collection. A pair's own edge is left out."""

    def __init__(self, graph: Graph, level: Level, config: SubgraphConfig, seed: int) -> None:
        if config.distance == "weight" and not graph.manifest.weighted:
            raise InputError(
                f"{graph.store.location}: its edges have no weights to take as lengths. Use --set distance=hops."
            )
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
        """The items' graphs in order, with no feature columns, in batches of about `budget` nodes at most."""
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
