"""Label propagation (Zhou et al., NeurIPS 2003), in the memory of the worker that has the task."""

from collections.abc import Callable

import torch
from cachetools import LRUCache
from torch import Tensor

from distgp.formats.manifest import Manifest
from distgp.io.tensors import Tensors, fingerprint
from distgp.ops.pagerank import Diffusion
from distgp.sampling.graph import Graph
from distgp.tasks.task import target_rows

STEPS = 20
#: Few labels have to travel far. Where this share of the nodes has one, the near ones say more.
DENSE_SHARE = 0.1
RESTART_IF_SPARSE = 0.1
RESTART_IF_DENSE = 0.2
#: The most nodes × columns of one result, and of the results that are kept for later blocks of items: 512 MB.
MAX_VALUES = 1 << 27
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
        self._diffusion = Diffusion(graph)
        self._results: LRUCache[str, Tensor] = LRUCache(MAX_VALUES, lambda result: min(result.numel(), MAX_VALUES))

    def propagate(self, nodes: Tensor, rows: Tensor) -> Tensor:
        """[all nodes, columns]: from z = y, steps of z ← (1 − r) Â z + r y, where y has these rows at these nodes."""
        return self._diffusion(nodes, rows, STEPS, self._restart(len(nodes)))

    def _restart(self, labels: int) -> float:
        return RESTART_IF_DENSE if is_dense(self.graph.manifest, labels) else RESTART_IF_SPARSE

    def result_of(self, saved: Tensors) -> Callable[[], Tensor]:
        """Gives `propagate` for `saved_labels`. Predicting asks for the same again with each block of items."""
        key = fingerprint(saved)

        def result() -> Tensor:
            if key not in self._results:
                self.keep(saved, self.propagate(saved["items"], seed_rows(saved["labels"], int(saved["outputs"]))))
            return self._results[key]

        return result

    def of_prompt(self, saved: Tensors) -> Tensor:
        return self.result_of(saved)()

    def between(self, nodes: Tensor, seeds: Tensor, labels: int) -> Tensor:
        """[nodes, seeds]: what reaches each node from each of some of a task's `labels`. It is the same both ways."""
        if len(nodes) < len(seeds):
            return self.between(seeds, nodes, labels).T
        columns = []
        for part in seeds.split(max(1, MAX_VALUES // self.graph.nodes)):
            key = {"nodes": part, "restart": torch.tensor(self._restart(labels))}
            if fingerprint(key) not in self._results:
                self.keep(key, self._diffusion(part, torch.eye(len(part)), STEPS, self._restart(labels)))
            columns.append(self._results[fingerprint(key)][nodes])
        return torch.cat(columns, 1)

    def keep(self, saved: Tensors, result: Tensor) -> None:
        self._results[fingerprint(saved)] = result
