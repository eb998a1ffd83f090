"""Label propagation (Zhou et al., NeurIPS 2003), in the memory of the worker that has the task."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from distgp.io.tensors import Tensors, fingerprint
from distgp.nn.layers.convolutions import gcn_weights
from distgp.nn.sparse import aggregate
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern
from distgp.sampling.graph import Graph
from distgp.store.manifest import Manifest
from distgp.tasks.task import target_rows

STEPS = 20
#: Few labels have to travel far. Where this share of the nodes has one, the near ones say more.
DENSE_SHARE = 0.1
RESTART_IF_SPARSE = 0.1
RESTART_IF_DENSE = 0.2
#: The most nodes × columns of one result, and of the results that are kept for later blocks of items: 512 MB.
MAX_VALUES = 1 << 27
#: Columns are propagated in groups of at most this many values, which bounds the two arrays of a step.
VALUES_AT_ONCE = 1 << 24
#: Up to this many edges, their weights are computed once and kept: 12 bytes each.
KEPT_EDGES = 1 << 25
#: In one step, a node costs about as much as this many edges.
EDGES_PER_NODE = 10


def work(manifest: Manifest, columns: int) -> int:
    """The multiplications of one propagation. A core does about 2·10⁹ a second."""
    return STEPS * columns * (manifest.edges + EDGES_PER_NODE * manifest.nodes)


def is_dense(manifest: Manifest, labels: int) -> bool:
    return labels >= DENSE_SHARE * manifest.nodes


def saved_labels(items: Tensor, labels: Tensor, outputs: int) -> Tensors:
    """What a prompt keeps in order to propagate its labels again. `outputs` is 1 for a regression."""
    return {
        "items": items.int(),
        "labels": labels if labels.is_floating_point() else labels.short(),
        "outputs": torch.tensor(outputs),
    }


def seed_rows(labels: Tensor, outputs: int) -> Tensor:
    """[n, classes] one-hot rows; or [n, 2] each value and a one, whose ratio, once spread, is a weighted mean."""
    if labels.is_floating_point():
        return torch.stack([labels, torch.ones_like(labels)], 1)
    return target_rows(labels, outputs)


class LabelPropagator:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._results: OrderedDict[str, Tensor] = OrderedDict()

    def _spans(self) -> Iterator[tuple[slice, SparsityPattern, Tensor, Tensor]]:
        """Ranges of nodes, each with its rows of GCN's Â: the edges, their weights and the diagonal."""
        graph = self.graph
        edges = graph.undirected
        for start, stop in graph.spans(1):
            nodes = torch.arange(start, stop, device=graph.device)
            found = edges.neighbours(nodes)
            info = DegreeInfo(None, nodes, found.col, edges.strength, edges.loop)
            block = Block(SparsityPattern(found.ptr, found.col, graph.nodes), found.weight, None, nodes, info)
            yield slice(start, stop), block.pattern, *gcn_weights(block)

    @cached_property
    def _kept_spans(self) -> list[tuple[slice, SparsityPattern, Tensor, Tensor]] | None:
        return list(self._spans()) if self.graph.manifest.edges <= KEPT_EDGES else None

    def propagate(self, nodes: Tensor, rows: Tensor) -> Tensor:
        """[all nodes, columns]: from z = y, steps of z ← (1 − r) Â z + r y, where y has these rows at these nodes."""
        graph = self.graph
        nodes = nodes.to(graph.device).long()
        restart = RESTART_IF_DENSE if is_dense(graph.manifest, len(nodes)) else RESTART_IF_SPARSE
        results = []
        for seeds in rows.to(graph.device).split(max(1, VALUES_AT_ONCE // graph.nodes), 1):
            z = seeds.new_zeros(graph.nodes, seeds.shape[1]).index_add_(0, nodes, seeds)
            spread = torch.empty_like(z)
            for _ in range(STEPS):
                for span, pattern, weight, diagonal in self._kept_spans or self._spans():
                    torch.addcmul(aggregate(z, weight, pattern), diagonal[:, None], z[span], out=spread[span])
                torch.mul(spread, 1 - restart, out=z).index_add_(0, nodes, seeds, alpha=restart)
            results.append(z)
        return results[0] if len(results) == 1 else torch.cat(results, 1)

    def of_prompt(self, saved: Tensors) -> Tensor:
        """`propagate` for `saved_labels`. Predicting asks for the same again with each block of items."""
        key = fingerprint(saved)
        if key not in self._results:
            self.keep(saved, self.propagate(saved["items"], seed_rows(saved["labels"], int(saved["outputs"]))))
        return self._results[key]

    def keep(self, saved: Tensors, result: Tensor) -> None:
        self._results[fingerprint(saved)] = result
        while len(self._results) > 1 and sum(map(torch.numel, self._results.values())) > MAX_VALUES:
            self._results.popitem(last=False)
