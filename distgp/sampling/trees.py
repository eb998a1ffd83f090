"""Sample computation trees, hop by hop, and join them to their features."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern, TreeBatch
from distgp.sampling.segments import locate
from distgp.sampling.topology import CsrGraphStore, GraphStore, Neighbours, on_device
from distgp.store.feature_store import FeatureStore

#: Above this fan-out, padding would cost a GPU more than waiting does.
MAX_PADDED = 32


@dataclass(frozen=True)
class EdgeFilter:
    """Leaves edges out of a sample. `keep(src, dst)` sees node ids; `share` is how much of the whole graph it keeps."""

    keep: Callable[[Tensor, Tensor], Tensor]
    share: float = 1.0

    @staticmethod
    def dropping(rate: float, key: int) -> "EdgeFilter":
        """Drop each edge, in both directions, with probability `rate`."""
        return EdgeFilter(lambda src, dst: keys.uniform(key, src.minimum(dst), src.maximum(dst)) >= rate, 1 - rate)

    @staticmethod
    def hiding(pairs: Tensor, nodes: int) -> "EdgeFilter":
        """Hide both directions of the [n, 2] pairs, in a graph of this many nodes."""
        hidden = (pairs.amin(1) * nodes + pairs.amax(1)).sort().values
        return EdgeFilter(lambda src, dst: ~locate(src.minimum(dst) * nodes + src.maximum(dst), hidden)[1])


@dataclass(frozen=True)
class Tree:
    """Trees without features. The first block's `own` and `col` are node ids, later blocks' are row numbers."""

    blocks: Sequence[Block]
    roots: Tensor

    def attach(
        self, x: FeatureStore, compact: bool = False, remap: Callable[[Tensor], Tensor] | None = None
    ) -> TreeBatch:
        """Join features to the trees, copying none if `x` is at hand.

        A `compact` batch has its own copy of the rows used; on a GPU they may repeat. With `remap`, node v gets
        the features of node `remap(v)`.
        """
        first, nodes = self.blocks[0], None
        assert first.own is not None
        ids = torch.cat([first.own, first.pattern.col])
        if compact:
            nodes, index = (
                ids.unique(return_inverse=True) if ids.is_cpu else (ids, torch.arange(len(ids), device=ids.device))
            )
            table = x.take(remap(nodes) if remap else nodes)
        else:
            table, index = x.source(remap(ids) if remap else ids)
        pattern = SparsityPattern(first.pattern.ptr, index[len(first.own) :], len(table))
        block = dataclasses.replace(first, pattern=pattern, own=index[: len(first.own)])
        return TreeBatch(table, [block, *self.blocks[1:]], self.roots, nodes)


def sample_tree(
    topology: GraphStore,
    roots: Tensor,
    fanout: Sequence[int],
    key: int,
    *,
    keyed: bool = True,
    edges: EdgeFilter | None = None,
) -> Tree:
    """Trees with one level per entry of `fanout`, counted from the roots. A node is expanded once, where first met.

    Where that is depends on the batch. Keyed hops share one key, so that under equal fan-outs a root's tree does not.
    """
    if on_device(topology) and 0 < min(fanout) <= max(fanout) <= MAX_PADDED:
        return sample_padded_tree(topology, roots, fanout, key, edges)
    nodes, root_rows = roots.unique(return_inverse=True)
    frontier = nodes
    hops, rows, sampled, sizes = [], [], [], []
    for hop, limit in enumerate(fanout):
        found = topology.neighbours(frontier, limit, keys.subkey(key, 0 if keyed else hop), keyed)
        sampled.append(found.ptr.diff())
        if edges:
            found = found.select(edges.keep(found.col, frontier[found.rows()]))
        hops.append(found)
        sizes.append(len(nodes))
        if hop + 1 < len(fanout):
            frontier, numbered = number_nodes(nodes, found.col)
            nodes = torch.cat([nodes, frontier])
            rows.append(numbered)
    return Tree(_blocks(topology, nodes, hops, rows, torch.cat(sampled), sizes, edges), root_rows)


def number_nodes(known: Tensor, met: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes of `met` that are new, and the row of each of `met` once those follow `known`."""
    distinct, index = torch.cat([known, met]).unique(return_inverse=True)
    row = torch.full_like(distinct, -1)
    row[index[: len(known)]] = torch.arange(len(known), device=known.device)
    new = (row < 0).nonzero().flatten()
    row[new] = torch.arange(len(known), len(known) + len(new), device=known.device)
    return distinct[new], row[index[len(known) :]]


def sample_padded_tree(
    csr: CsrGraphStore, roots: Tensor, fanout: Sequence[int], key: int, edges: EdgeFilter | None
) -> Tree:
    """Trees whose shapes follow from the fan-out alone, so that a GPU never has to report a size to the host.

    Every node has `fanout` edges, of weight 0 where it has too few, and a node met twice is expanded twice.
    """
    nodes = frontier = roots
    hops, rows, sampled, sizes = [], [], [], []
    for hop, limit in enumerate(fanout):
        found, real = csr.padded(frontier, limit, keys.subkey(key, 0))
        if edges:
            real = real & edges.keep(found.col, frontier[found.rows()])
        hops.append(dataclasses.replace(found, weight=real.float() if found.weight is None else found.weight * real))
        sampled.append(csr.degree[frontier].clamp(max=limit))
        sizes.append(len(nodes))
        if hop + 1 < len(fanout):
            frontier = found.col
            rows.append(torch.arange(len(nodes), len(nodes) + len(frontier), device=roots.device))
            nodes = torch.cat([nodes, frontier])
    blocks = _blocks(csr, nodes, hops, rows, torch.cat(sampled), sizes, edges)
    return Tree(blocks, torch.arange(len(roots), device=roots.device))


def _blocks(
    topology: GraphStore,
    nodes: Tensor,
    hops: list[Neighbours],
    rows: list[Tensor],
    sampled: Tensor,
    sizes: list[int],
    edges: EdgeFilter | None,
) -> list[Block]:
    """The layer that is h hops from the output needs the first h + 1 hops, so each block is a prefix of the first."""
    found = Neighbours.concatenate(hops)
    scale = topology.degree[nodes] / sampled.clamp(min=1)
    blocks = []
    for hop in reversed(range(len(hops))):
        targets, count = sizes[hop], sum(len(earlier.col) for earlier in hops[: hop + 1])
        ptr, sources = found.ptr[: targets + 1], found.col[:count]
        leaves = hop + 1 == len(hops)
        pattern = (
            SparsityPattern(ptr, sources, len(topology.degree))
            if leaves
            else SparsityPattern(ptr, torch.cat(rows[: hop + 1]), sizes[hop + 1])
        )
        weight, attr = (None if values is None else values[:count] for values in (found.weight, found.attr))
        around = DegreeInfo(
            scale[:targets], nodes[:targets], sources, topology.strength, topology.loop, edges.share if edges else 1.0
        )
        blocks.append(Block(pattern, weight, attr, nodes if leaves else None, around))
    return blocks


def span_block(topology: GraphStore, x: FeatureStore, start: int, stop: int) -> tuple[Block, Tensor]:
    """All edges into a range of nodes, over a table of `x`. Exact inference works through the graph in these."""
    nodes = torch.arange(start, stop, device=topology.degree.device)
    found = topology.neighbours(nodes)
    table, col, own = x.table, found.col, nodes
    if table is None:
        table, index = x.source(torch.cat([nodes, found.col]))
        own, col = index[: len(nodes)], index[len(nodes) :]
    around = DegreeInfo(None, nodes, found.col, topology.strength, topology.loop)
    return Block(SparsityPattern(found.ptr, col, len(table)), found.weight, found.attr, own, around), table
