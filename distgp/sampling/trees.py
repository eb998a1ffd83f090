"""Sample computation trees, which hold edges but no features yet. There are three ways, for three needs.

`sample_trees` serves pretraining on a CPU, and expands each node of a batch once. `sample_padded_trees` gives the same
embeddings from tensors of a fixed shape, so that a GPU never has to report a size to the host. `item_trees` serves
tuning, where an item's tree must not depend on its batch, and a pair must not see its own edge.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from distgp.sampling import keys
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern, TreeBatch
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import (
    GraphStore,
    HopInput,
    Neighbours,
    PaddedNeighbours,
    SamplerBackend,
    locate,
    select_optional,
    to_ptr,
)


@dataclass(frozen=True)
class EdgeFilter:
    """A rule that leaves edges out of a sample.

    `keep(src, dst)` maps node ids to a mask, and `share` is the part of the whole graph's edges that it keeps.
    """

    keep: Callable[[Tensor, Tensor], Tensor]
    share: float = 1.0

    @staticmethod
    def dropping(rate: float, key: keys.Key) -> "EdgeFilter":
        """Return a filter that drops each edge, in both directions, with probability `rate`."""
        return EdgeFilter(lambda src, dst: keys.uniform(key, src.minimum(dst), src.maximum(dst)) >= rate, 1 - rate)

    @staticmethod
    def hiding(pairs: Tensor, nodes: int) -> "EdgeFilter":
        """Return a filter that hides both directions of the [n, 2] pairs, in a graph with `nodes` nodes."""
        hidden = (pairs.amin(1) * nodes + pairs.amax(1)).sort().values
        return EdgeFilter(lambda src, dst: ~locate(src.minimum(dst) * nodes + src.maximum(dst), hidden)[1])


@dataclass(frozen=True)
class NodeSamplerInput:
    #: [n] seed nodes. Ego subgraphs also take [n, 2] pairs.
    nodes: Tensor
    #: Neighbours per hop, from the seeds outward.
    fanout: Sequence[int]
    key: int = 0
    backend: SamplerBackend = "keyed"


@dataclass(frozen=True)
class TreeSamplerOutput:
    """The edges of sampled trees, to which `attach` joins features.

    The first block's `own` and `col` are node ids. Those of later blocks, and `roots`, are row numbers.
    """

    blocks: Sequence[Block]
    roots: Tensor

    def attach(self, x: FeatureStore, compact: bool = False) -> TreeBatch:
        """Join features to the trees, without copying them if this process can address `x`.

        A `compact` batch gets its own copy of the rows that it uses. On a GPU those rows may repeat.
        """
        ids = self._first_ids()
        if not compact:
            return self._over(*x.source(ids), None)
        if ids.is_cpu:
            nodes, index = ids.unique(return_inverse=True)
        else:  # the host would have to wait for the number of distinct ids
            nodes, index = ids, torch.arange(len(ids), device=ids.device)
        return self._over(x.take(nodes), index, nodes)

    def with_table(self, table: Tensor, row_of: Callable[[Tensor], Tensor]) -> TreeBatch:
        """Return the batch in which node v has the features `table[row_of(v)]`."""
        return self._over(table, row_of(self._first_ids()), None)

    def _first_ids(self) -> Tensor:
        """Return the nodes whose rows the first layer reads: its targets, and then each edge's source."""
        first = self.blocks[0]
        assert first.own is not None
        return torch.cat([first.own, first.pattern.col])

    def _over(self, table: Tensor, index: Tensor, nodes: Tensor | None) -> TreeBatch:
        first = self.blocks[0]
        own, col = index.tensor_split([first.pattern.targets])
        block = dataclasses.replace(first, pattern=SparsityPattern(first.pattern.ptr, col, len(table)), own=own)
        return TreeBatch(table, [block, *self.blocks[1:]], self.roots, nodes)


def sample_trees(store: GraphStore, seeds: NodeSamplerInput, edges: EdgeFilter | None = None) -> TreeSamplerOutput:
    """Sample trees with one level for each entry of the fan-out.

    A node is expanded once, at the hop where the batch first meets it. The keyed sampler uses one key for all hops, so
    that under equal fan-outs a root's tree does not depend on its batch.
    """
    if can_pad(store, seeds.fanout):
        return next(sample_padded_trees(store, seeds.nodes[None], seeds.fanout, seeds.key, edges))
    nodes, roots = seeds.nodes.unique(return_inverse=True)
    frontier = nodes
    hops, scales, source_rows, upper = [], [], [], []
    for hop, fanout in enumerate(seeds.fanout):
        key = keys.subkey(seeds.key, 0 if seeds.backend == "keyed" else hop)
        found = store.sample(HopInput(frontier, fanout, key, seeds.backend))
        if edges:
            found = found.select(edges.keep(found.col, frontier[found.rows()]))
        hops.append(found)
        scales.append(over_sampled(store.degree.index_select(0, frontier), fanout))
        if hop + 1 < len(seeds.fanout):
            frontier, rows = number_nodes(nodes, found.col)
            nodes = torch.cat([nodes, frontier])
            source_rows.append(rows)
            upper.append(SparsityPattern(Neighbours.concatenate(hops).ptr, torch.cat(source_rows), len(nodes)))
    blocks = tree_blocks(store, nodes, Neighbours.concatenate(hops), torch.cat(scales), upper, edges)
    return TreeSamplerOutput(blocks, roots)


def over_sampled(degree: Tensor, fanout: int) -> Tensor:
    """Return each true degree divided by the sampled one."""
    return degree / degree.clamp(min=1, max=fanout if fanout > 0 else None)


def tree_blocks(
    store: GraphStore,
    nodes: Tensor,
    found: Neighbours,
    scale: Tensor,
    upper: Sequence[SparsityPattern],
    edges: EdgeFilter | None,
) -> list[Block]:
    """Return the blocks of sampled trees, from the first layer's to the last's.

    The layer that is h hops from the output needs the first h + 1 hops, so each block is a prefix of the first.

    Args:
        store: The graph that was sampled.
        nodes: The nodes that were expanded, hop after hop.
        found: Their sampled edges, whose sources are node ids.
        scale: Their `over_sampled` factors.
        upper: The patterns of all layers but the first, from the output down.
        edges: The filter that was applied, if any.
    """
    first = SparsityPattern(found.ptr, found.col, len(store.degree))
    kept = edges.share if edges else 1.0
    blocks = []
    for pattern in (first, *reversed(upper)):
        targets = slice(pattern.targets)
        prefix = slice(len(pattern.col))
        info = DegreeInfo(scale[targets], nodes[targets], found.col[prefix], store.strength, store.loop, kept)
        own = nodes if pattern is first else None
        blocks.append(
            Block(pattern, select_optional(found.weight, prefix), select_optional(found.attr, prefix), own, info)
        )
    return blocks


def as_columns(items: Tensor) -> Tensor:
    """Return [n] nodes as [n, 1], and [n, 2] pairs unchanged."""
    return items if items.dim() == 2 else items[:, None]


def number_nodes(known: Tensor, met: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nodes of `met` that are not in `known`, and the row of each of `met` once those follow `known`."""
    distinct, index = torch.cat([known, met]).unique(return_inverse=True)
    row = torch.full_like(distinct, -1)
    row[index[: len(known)]] = torch.arange(len(known), device=known.device)
    new = (row < 0).nonzero().flatten()
    row[new] = torch.arange(len(known), len(known) + len(new), device=known.device)
    return distinct[new], row[index[len(known) :]]


def can_pad(store: GraphStore, fanout: Sequence[int]) -> bool:
    return all(0 < count <= store.max_padded_fanout for count in fanout)


def sample_padded_trees(
    store: GraphStore, roots: Tensor, fanout: Sequence[int], key: keys.Key, edges: EdgeFilter | None
) -> Iterator[TreeSamplerOutput]:
    """Yield the trees of [steps, n] roots, step after step, with one key for each step.

    Every node gets exactly `fanout` edges, of weight 0 where it has too few. All steps are drawn by the same
    operations, and each step's trees are views of the result.
    """
    levels, hops, source_rows = _expand(store, roots, fanout, keys.derived(key, 0), edges)
    expanded = list(zip(levels[:-1], fanout, strict=True))
    nodes = torch.cat(levels[:-1], 1)
    scale = torch.cat([over_sampled(store.degree[level], width) for level, width in expanded], 1)
    ptr = to_ptr(torch.cat([torch.full_like(level[0], width) for level, width in expanded]))
    col = torch.cat(levels[1:], 1)
    weight = torch.cat([_weights(hop).flatten(1) for hop in hops], 1)
    attrs = [hop.attr.flatten(1, 2) for hop in hops if hop.attr is not None]
    attr = torch.cat(attrs, 1) if attrs else None
    upper_cols = [torch.cat(source_rows[: hop + 1], 1) for hop in range(len(source_rows))]
    ends = list(itertools.accumulate(level.shape[1] for level in levels))
    root_rows = torch.arange(roots.shape[1], device=roots.device)
    for step in range(len(roots)):
        if step == 0 or _is_uneven(fanout):  # otherwise the steps share these, and all that they have cached
            upper = [
                SparsityPattern(ptr[: ends[hop] + 1], cols[step], ends[hop + 1]) for hop, cols in enumerate(upper_cols)
            ]
        found = Neighbours(ptr, col[step], weight[step], None if attr is None else attr[step])
        yield TreeSamplerOutput(tree_blocks(store, nodes[step], found, scale[step], upper, edges), root_rows)


def _is_uneven(fanout: Sequence[int]) -> bool:
    """Return whether the fan-outs differ. Only then do a node's neighbours depend on the hop that expands it."""
    return len(set(fanout)) > 1


def _weights(hop: PaddedNeighbours) -> Tensor:
    return hop.real.float() if hop.weight is None else hop.weight * hop.real


def _expand(
    store: GraphStore, roots: Tensor, fanout: Sequence[int], key: keys.Key, edges: EdgeFilter | None
) -> tuple[list[Tensor], list[PaddedNeighbours], list[Tensor]]:
    """Sample all hops of padded trees.

    Under uneven fan-outs a node is expanded where its batch first meets it. Only that row is live: its other rows get
    no edges, and no edge reads them.

    Returns:
        Each level's [steps, rows] nodes; each hop's edges; and, for all hops but the last, the row that each edge
        reads.
    """
    levels = [roots]
    live = [torch.ones_like(roots, dtype=torch.bool)]
    hops, source_rows = [], []
    for width in fanout:
        found = store.padded(levels[-1], width, key)
        real = found.real
        if edges:
            real = real & edges.keep(found.col, levels[-1][..., None])
        if _is_uneven(fanout):
            real = real & live[-1][..., None]
        hops.append(dataclasses.replace(found, real=real))
        start = sum(level.shape[1] for level in levels)
        levels.append(found.col.flatten(1))
        if len(hops) == len(fanout):
            break
        rows = torch.arange(start, start + levels[-1].shape[1], device=roots.device).expand(len(roots), -1)
        if _is_uneven(fanout):
            is_met = real.flatten(1)
            first = _first_rows(torch.cat(levels, 1), torch.cat([*live, is_met], 1))[:, start:]
            live.append(is_met & (first == rows))
            rows = first.where(is_met, rows)
        source_rows.append(rows)
    return levels, hops, source_rows


def _first_rows(nodes: Tensor, counts: Tensor) -> Tensor:
    """Return for each of the [steps, rows] nodes the first row with that node, among those where `counts` holds."""
    nodes = nodes.where(counts, -1)
    ordered, order = nodes.sort(dim=1, stable=True)
    return order.gather(1, torch.searchsorted(ordered, nodes))


class _LeaveOneEdgeOut:
    """Virtual copies of a graph, each of which lacks the edge of one pair.

    Copy 0 is the graph itself. Copy i + 1 lacks pair i's edge, and numbers node v as (i + 1) · size + v.
    """

    def __init__(self, graph: Graph, items: Tensor) -> None:
        self.graph_store = graph.topology
        self.size = graph.nodes
        pairs = items if items.dim() == 2 else items.new_zeros(0, 2)
        sources = pairs.flip(1)
        linked = self.graph_store.has_edges(sources.flatten(), pairs.flatten()).view(pairs.shape)
        weight = linked.float()
        if graph.manifest.weighted:
            edges = self.graph_store.neighbours(pairs[linked])
            assert edges.weight is not None
            weight[linked] = edges.weight[edges.col == sources[linked][edges.rows()]]
        copy = torch.arange(1, len(pairs) + 1, device=items.device).where(linked.any(1), 0)
        self.roots = (pairs + copy[:, None] * self.size).flatten() if items.dim() == 2 else items
        #: Each is [copies, 2]: the pair's ends; the source of the edge into each end (-1 for none); and its weight.
        self.pairs = pad(pairs, (0, 0, 1, 0), value=-1)
        self.sources = pad(sources.where(linked, -1), (0, 0, 1, 0), value=-1)
        self.weight = pad(weight, (0, 0, 1, 0))

    def removed_edge(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the neighbour that each node lacks in its copy (-1 for none), and that edge's weight."""
        copy, node = nodes // self.size, nodes % self.size
        end = (self.pairs[copy, 1] == node).long()
        in_pair = self.pairs[copy, end] == node
        return self.sources[copy, end].where(in_pair, -1), self.weight[copy, end].where(in_pair, 0)

    def layer(self, targets: Tensor, fanout: int, key: int, first: bool) -> tuple[Block, Tensor]:
        """Return the block of edges into `targets`, and the nodes that it reads, which begin with the targets."""
        target_ids = targets % self.size
        removed, _ = self.removed_edge(targets)
        edges = self.graph_store.neighbours(target_ids, fanout, key)
        edges = edges.select(edges.col != removed[edges.rows()])
        new, rows = number_nodes(targets, edges.col + (targets - target_ids)[edges.rows()])
        nodes = torch.cat([targets, new])
        ids = nodes % self.size
        source, weight = self.removed_edge(nodes)
        degrees = DegreeInfo(
            (self.graph_store.degree[target_ids] - (removed >= 0).int()) / edges.ptr.diff().clamp(min=1),
            torch.arange(len(targets), device=targets.device),
            rows,
            self.graph_store.strength[ids] - weight,
            torch.where(source == ids, -1, self.graph_store.loop[ids]),
        )
        if first:  # it reads the stored features, by node id
            pattern = SparsityPattern(edges.ptr, edges.col, self.size)
            return Block(pattern, edges.weight, edges.attr, target_ids, degrees), nodes
        return Block(SparsityPattern(edges.ptr, rows, len(nodes)), edges.weight, edges.attr, None, degrees), nodes


def item_trees(graph: Graph, items: Tensor, fanout: list[int], key: int) -> TreeSamplerOutput:
    """Sample the trees of [n] nodes, or of both ends of [n, 2] pairs, pair after pair.

    Each layer samples a node's neighbours by the key and the node alone. A pair that is an edge gets trees of its own,
    from a graph without that edge in either direction: not even the degrees show it. Other items share their rows.
    """
    copies = _LeaveOneEdgeOut(graph, items)
    nodes, roots = copies.roots.unique(return_inverse=True)
    blocks = []
    for hop, limit in enumerate(fanout):
        block, nodes = copies.layer(nodes, limit, keys.subkey(key, hop), first=hop + 1 == len(fanout))
        blocks.append(block)
    return TreeSamplerOutput(blocks[::-1], roots)
