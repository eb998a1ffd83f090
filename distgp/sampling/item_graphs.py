"""Each item's graph, sampled once and then kept for every step and task that asks for it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern
from distgp.sampling.graph import Graph
from distgp.sampling.induced import SubgraphConfig, induced_nodes
from distgp.sampling.sampler import Sampler
from distgp.store.feature_store import TensorFeatureStore
from distgp.store.manifest import Level
from distgp.store.segments import concat_ranges, locate, split_by_cost, to_ptr

#: Past this many nodes and edges, the kept graphs are dropped. They come out the same when sampled again.
KEPT_VALUES = 1 << 24
#: Items that are sampled together.
BLOCK = 2048


@dataclass(frozen=True)
class _Shelf:
    """Graphs without features. Sources and roots count from each graph's first row, so shelves join end to end."""

    sizes: Tensor
    roots: Tensor | None
    nodes: Tensor
    degree: Tensor
    col: Tensor
    weight: Tensor | None
    attr: Tensor | None

    @staticmethod
    def of(batch: GraphBatch) -> "_Shelf":
        block, first = batch.block, batch.ptr[:-1]
        roots = None if batch.roots is None else batch.roots - first[:, None]
        col = block.pattern.col - first[batch.graph][block.pattern.row]
        return _Shelf(batch.ptr.diff(), roots, batch.nodes, block.pattern.ptr.diff(), col, block.weight, block.attr)

    def joined(self, other: "_Shelf") -> "_Shelf":
        mine, theirs = vars(self), vars(other)
        return _Shelf(**mine | {name: torch.cat([t, theirs[name]]) for name, t in mine.items() if t is not None})

    def pieces(self, slots: Tensor, budget: int) -> Iterator[GraphBatch]:
        first_row = to_ptr(self.sizes)
        first_edge = to_ptr(self.degree)[first_row]
        sizes, lengths = self.sizes[slots], first_edge.diff()[slots]
        for run in split_by_cost(sizes + lengths // 16, budget):
            rows, edges = (
                concat_ranges(first_row[slots[run]], sizes[run]),
                concat_ranges(first_edge[slots[run]], lengths[run]),
            )
            ptr = to_ptr(sizes[run])
            col = self.col[edges] + ptr[:-1].repeat_interleave(lengths[run])
            weight, attr = (None if values is None else values[edges] for values in (self.weight, self.attr))
            block = Block(SparsityPattern(to_ptr(self.degree[rows]), col, len(rows)), weight, attr)
            roots = None if self.roots is None else self.roots[slots[run]] + ptr[:-1, None]
            yield GraphBatch(torch.empty(len(rows), 0, device=rows.device), block, ptr, self.nodes[rows], roots)


def repeated(batch: GraphBatch, copies: int) -> GraphBatch:
    """All of the batch's graphs, so many times over."""
    if copies == 1:
        return batch
    slots = torch.arange(batch.graphs, device=batch.ptr.device).repeat(copies)
    return next(_Shelf.of(batch).pieces(slots, 1 << 60))


class ItemGraphs:
    """The induced graphs of nodes or pairs, or the whole graphs of a collection. A pair's own edge is left out."""

    def __init__(self, graph: Graph, level: Level, reach: SubgraphConfig, seed: int) -> None:
        if reach.distance == "weight" and not graph.manifest.weighted:
            raise InputError(
                f"{graph.store.location}: its edges have no weights to take as lengths. Use --set distance=hops."
            )
        self.graph, self.level, self.reach, self.seed = graph, level, reach, seed
        self._sampler = Sampler(graph, TensorFeatureStore("", torch.empty(graph.nodes, 0)), (), graph.device)
        self._shelf: _Shelf | None = None
        #: The kept items as one number each, ascending, and the place of each on the shelf.
        self._items = self._slots = torch.zeros(0, dtype=torch.long, device=graph.device)

    def pieces(self, items: Tensor, budget: int) -> Iterator[GraphBatch]:
        """The items' graphs in order, with no feature columns, in batches of about `budget` nodes at most."""
        for block in items.to(self.graph.device).split(BLOCK) if len(items) else ():
            wanted = block[:, 0] * self.graph.nodes + block[:, 1] if self.level == "edge" else block
            if self._shelf is not None and len(self._shelf.nodes) + len(self._shelf.col) > KEPT_VALUES:
                self._shelf, self._items, self._slots = None, self._items[:0], self._slots[:0]
            if len(new := wanted[~locate(wanted, self._items)[1]].unique()):
                self._keep(new)
            assert self._shelf is not None
            yield from self._shelf.pieces(self._slots[locate(wanted, self._items)[0]], budget)

    def _keep(self, new: Tensor) -> None:
        if self.level == "graph":
            batch = self._sampler.graphs(new)
        else:
            size = self.graph.nodes
            centres = torch.stack([new // size, new % size], 1) if self.level == "edge" else new
            batch = self._sampler.subgraphs(
                *induced_nodes(self.graph.topology, centres, self.reach, self.seed), centres
            )
        self._shelf = _Shelf.of(batch) if self._shelf is None else self._shelf.joined(_Shelf.of(batch))
        slots = torch.cat([self._slots, len(self._slots) + torch.arange(len(new), device=new.device)])
        self._items, order = torch.cat([self._items, new]).sort()
        self._slots = slots[order]
