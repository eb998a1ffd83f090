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
#: The share of labelled nodes from which labels count as dense. They then need not travel far, and restart more often.
DENSE_SHARE = 0.1
RESTART_IF_SPARSE = 0.1
RESTART_IF_DENSE = 0.2
#: The most nodes × columns in one result, and in all results that are cached for later blocks of items: 512 MB.
MAX_VALUES = 1 << 27
#: In one step, a node costs about as much as this many edges.
EDGES_PER_NODE = 10


def work(manifest: Manifest, columns: int) -> int:
    """Return the number of multiplications in one propagation. A core does about 2·10⁹ a second."""
    return STEPS * columns * (manifest.edges + EDGES_PER_NODE * manifest.nodes)


def is_dense(manifest: Manifest, labels: int) -> bool:
    return labels >= DENSE_SHARE * manifest.nodes


def saved_labels(items: Tensor, labels: Tensor, outputs: int) -> Tensors:
    """Return the tensors that a prompt keeps to propagate its labels again. `outputs` is 1 for a regression."""
    return {
        "items": items.int(),
        "labels": labels if labels.is_floating_point() else labels.short(),
        "outputs": torch.tensor(outputs),
    }


def seed_rows(labels: Tensor, outputs: int) -> Tensor:
    """Return the rows to propagate: [n, classes] one-hot rows, or for a regression [n, 2] rows of a value and a 1.

    After propagation, the ratio of a regression's two columns is a weighted mean of the values.
    """
    if labels.is_floating_point():
        return torch.stack([labels, torch.ones_like(labels)], -1)
    return target_rows(labels, outputs)


class LabelPropagator:
    """Propagates labels over one graph, and caches the most recent results."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._diffusion = Diffusion(graph)
        self._results: LRUCache[str, Tensor] = LRUCache(MAX_VALUES, lambda result: min(result.numel(), MAX_VALUES))

    def propagate(self, nodes: Tensor, rows: Tensor) -> Tensor:
        """Return the [all nodes, columns] result of the steps z ← (1 − r) Â z + r y, starting from z = y.

        y has the [n, columns] `rows` at the [n] `nodes`, and is zero elsewhere.
        """
        return self._diffusion(nodes, rows, STEPS, self._restart(len(nodes)))

    def propagate_apart(self, nodes: Tensor, rows: Tensor) -> Tensor:
        """Return the [all nodes, tasks, columns] results for [tasks, n] `nodes` and their [tasks, n, columns] rows."""
        result = self._diffusion(nodes.flatten(), torch.block_diag(*rows), STEPS, self._restart(nodes.shape[1]))
        return result.unflatten(1, (len(nodes), -1))

    def _restart(self, labels: int) -> float:
        return RESTART_IF_DENSE if is_dense(self.graph.manifest, labels) else RESTART_IF_SPARSE

    def result_of(self, saved: Tensors) -> Callable[[], Tensor]:
        """Return a function that gives the cached propagation of `saved_labels`, which every block of items needs."""
        key = fingerprint(saved)

        def result() -> Tensor:
            if key not in self._results:
                self.keep(saved, self.propagate(saved["items"], seed_rows(saved["labels"], int(saved["outputs"]))))
            return self._results[key]

        return result

    def of_prompt(self, saved: Tensors) -> Tensor:
        return self.result_of(saved)()

    def between(self, nodes: Tensor, seeds: Tensor, labels: int) -> Tensor:
        """Return the [nodes, seeds] amounts that reach each node from each seed, for a task with this many `labels`."""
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
        """Cache a result under the tensors that it was computed from."""
        self._results[fingerprint(saved)] = result
