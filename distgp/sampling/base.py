"""What goes into the samplers of trees and ego subgraphs, and what comes out. None of it holds features."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern, TreeBatch
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import GraphStore, Neighbours, SamplerBackend, locate, select_optional


@dataclass(frozen=True)
class EdgeFilter:
    """Leaves edges out of a sample. `keep(src, dst)` sees node ids; `share` is how much of the whole graph it keeps."""

    keep: Callable[[Tensor, Tensor], Tensor]
    share: float = 1.0

    @staticmethod
    def dropping(rate: float, key: keys.Key) -> "EdgeFilter":
        """Drop each edge, in both directions, with probability `rate`."""
        return EdgeFilter(lambda src, dst: keys.uniform(key, src.minimum(dst), src.maximum(dst)) >= rate, 1 - rate)

    @staticmethod
    def hiding(pairs: Tensor, nodes: int) -> "EdgeFilter":
        """Hide both directions of the [n, 2] pairs, in a graph of this many nodes."""
        hidden = (pairs.amin(1) * nodes + pairs.amax(1)).sort().values
        return EdgeFilter(lambda src, dst: ~locate(src.minimum(dst) * nodes + src.maximum(dst), hidden)[1])


@dataclass(frozen=True)
class NodeSamplerInput:
    #: [n] seed nodes; for ego subgraphs also [n, 2] pairs.
    nodes: Tensor
    #: Neighbours per hop, from the seeds outward.
    fanout: Sequence[int]
    key: int = 0
    backend: SamplerBackend = "keyed"


class EgoSamplerOutput(NamedTuple):
    """Ego g has the nodes `nodes[ptr[g]:ptr[g + 1]]`, distinct and ascending, with its seeds among them."""

    nodes: Tensor
    ptr: Tensor


@dataclass(frozen=True)
class TreeSamplerOutput:
    """The first block's `own` and `col` are node ids. Those of later blocks, and `roots`, are row numbers."""

    blocks: Sequence[Block]
    roots: Tensor

    def attach(
        self, x: FeatureStore, compact: bool = False, remap: Callable[[Tensor], Tensor] | None = None
    ) -> TreeBatch:
        """Join features to the trees, copying none if `x` is at hand.

        A `compact` batch has its own copy of the rows used; on a GPU they may repeat. With `remap`, node v gets
        the features of node `remap(v)`.
        """
        ids = self._first_ids()
        nodes = None
        if not compact:
            table, index = x.source(remap(ids) if remap else ids)
        else:
            if ids.is_cpu:
                nodes, index = ids.unique(return_inverse=True)
            else:  # where the number of distinct ids would have to be waited for
                nodes, index = ids, torch.arange(len(ids), device=ids.device)
            table = x.take(remap(nodes) if remap else nodes)
        return self._over(table, index, nodes)

    def with_table(self, table: Tensor, row_of: Callable[[Tensor], Tensor]) -> TreeBatch:
        """The trees in which node v has the features `table[row_of(v)]`."""
        return self._over(table, row_of(self._first_ids()), None)

    def _first_ids(self) -> Tensor:
        """The nodes whose rows the first layer reads: its targets, and then each edge's source."""
        first = self.blocks[0]
        assert first.own is not None
        return torch.cat([first.own, first.pattern.col])

    def _over(self, table: Tensor, index: Tensor, nodes: Tensor | None) -> TreeBatch:
        first = self.blocks[0]
        own, col = index.tensor_split([first.pattern.targets])
        block = dataclasses.replace(first, pattern=SparsityPattern(first.pattern.ptr, col, len(table)), own=own)
        return TreeBatch(table, [block, *self.blocks[1:]], self.roots, nodes)


def over_sampled(degree: Tensor, fanout: int) -> Tensor:
    """Each true degree over the sampled one."""
    return degree / degree.clamp(min=1, max=fanout if fanout > 0 else None)


def tree_blocks(
    store: GraphStore,
    nodes: Tensor,
    found: Neighbours,
    scale: Tensor,
    upper: Sequence[SparsityPattern],
    edges: EdgeFilter | None,
) -> list[Block]:
    """From the expanded `nodes`, their edges and `over_sampled`, all in the order of the hops.

    The layer that is h hops from the output needs the first h + 1 hops, so each block is a prefix of the first. That
    one reads its sources by node id; `upper` has the others' patterns, from the output down.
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
