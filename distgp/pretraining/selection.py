"""Choose a run's checkpoint without labels.

An encoder that starts as the floor first sharpens the groups that its inputs hold, and later trades them for whatever
its loss rewards. So clusters of its starting embeddings stand in for classes, and few-shot tasks on them are scored.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.encoder import Encoder
from distgp.nn.features import Normaliser, unit
from distgp.nn.quantiser import Quantiser, fit_quantiser
from distgp.ops.products import pool
from distgp.pretraining.objectives.base import Objective
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch, TreeBatch
from distgp.sampling.sampler import Sampler
from distgp.store.graph_store import to_ptr

#: Its name in metrics.jsonl.
CLUSTER_ACCURACY = "cluster_accuracy"
#: Items of each store that are clustered. Of large graphs fewer are taken, with about so many nodes in all.
SAMPLE = 1024
SAMPLE_NODES = 1 << 15
#: Tasks have so many classes, from coarse to fine. Each size is clustered several times, and each clustering gives
#: `EPISODES` tasks with `SHOTS` items a class.
CLUSTER_COUNTS = (6, 12, 24)
CLUSTERINGS = 3
EPISODES = 16
SHOTS = 3
#: The clusters favour the start, where they were found. So a later step may lie this far below the best one.
TOLERANCE = 0.01
#: Checks lie at this step, and then ever further apart: most changes come early.
FIRST_CHECK = 2
CHECK_GROWTH = 1.3


def check_steps(steps: int) -> set[int]:
    count = math.ceil(math.log(max(1, steps / FIRST_CHECK), CHECK_GROWTH))
    return {min(steps, round(FIRST_CHECK * CHECK_GROWTH**power)) for power in range(count)} | {steps}


def _sample(sampler: Sampler) -> TreeBatch | GraphBatch:
    graph = sampler.graph
    order = torch.randperm(graph.graphs or graph.nodes, generator=keys.generator("selection"))
    items = order[:SAMPLE].to(graph.device)
    if not graph.graphs:
        return dataclasses.replace(sampler, backend="keyed").trees(items, 0, compact=True)
    nodes_before = to_ptr(graph.graph_ptr.diff()[items])[:-1]
    return sampler.graphs(items[nodes_before < SAMPLE_NODES])


def _draw_supports(labels: Tensor, generator: torch.Generator) -> Tensor:
    """[EPISODES, classes, SHOTS] rows, drawn with replacement from each class's own."""
    counts = labels.bincount()
    offsets = (torch.rand(EPISODES, len(counts), SHOTS, generator=generator) * counts[:, None]).long()
    return labels.argsort(stable=True)[to_ptr(counts)[:-1, None] + offsets]


class ClusterTasks:
    """Few-shot tasks on one store, whose classes are spherical k-means clusters of this encoder's vectors."""

    def __init__(self, encoder: Encoder, sampler: Sampler) -> None:
        self._batch = _sample(sampler)
        generator = keys.generator("selection", "tasks")
        z = self._vectors(encoder)
        #: For each clustering: the [items] classes, and the rows of `_draw_supports`.
        self._tasks: list[tuple[Tensor, Tensor]] = []
        for count in CLUSTER_COUNTS:
            clusters = Quantiser.from_state(fit_quantiser(z, CLUSTERINGS, count, generator))(z).index
            for column in clusters.T:
                labels = column.unique(return_inverse=True)[1]
                self._tasks.append((labels, _draw_supports(labels, generator)))

    @torch.no_grad()
    def _vectors(self, encoder: Encoder) -> Tensor:
        """[items, width] on the CPU, as a tuner would read them."""
        was_training = encoder.training
        z = encoder.eval()(self._batch)
        encoder.train(was_training)
        if isinstance(self._batch, GraphBatch):
            z = pool(z, self._batch.ptr)
        return Normaliser.fit(z, sums=isinstance(self._batch, GraphBatch))(z).cpu()

    def accuracy(self, encoder: Encoder) -> float:
        """Of the nearest class mean by cosine, over all tasks and items."""
        z = self._vectors(encoder)
        hits = [(z @ unit(z[supports].mean(2)).mT).argmax(2) == labels for labels, supports in self._tasks]
        return float(torch.stack(hits).float().mean())


class Selection:
    """Holds the objective's state at the latest check that is within `TOLERANCE` of the best, the start included.

    The start itself is never held: if no check is that good, the first one is. Make it before any training.
    """

    def __init__(self, objective: Objective, samplers: Sequence[Sampler]) -> None:
        self._objective = objective
        self._tasks = [ClusterTasks(objective.encoder, sampler) for sampler in samplers]
        self.steps = check_steps(objective.schedule.steps)
        #: Part of each checkpoint.
        self.state: Tensors = {"peak": torch.tensor(self._accuracy(), dtype=torch.float64)}

    def _accuracy(self) -> float:
        return sum(tasks.accuracy(self._objective.encoder) for tasks in self._tasks) / len(self._tasks)

    def check(self, step: int) -> float:
        accuracy = self._accuracy()
        self.state["peak"] = self.state["peak"].clamp(min=accuracy)
        if "step" not in self.state or accuracy >= self.state["peak"] - TOLERANCE:
            weights = {name: tensor.clone() for name, tensor in self._objective.state_dict().items()}
            self.state |= prefixed("objective", weights) | {"step": torch.tensor(step)}
        return accuracy


def selected(checkpoint: Tensors, steps: int) -> tuple[int, Tensors]:
    """The step that a finished run keeps, and the objective's tensors at that step."""
    if selection := under("selection", checkpoint):
        return int(selection["step"]), under("objective", selection)
    return steps, under("objective", checkpoint)
