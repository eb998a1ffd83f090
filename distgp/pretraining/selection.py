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

#: The name of the selection's score in metrics.jsonl.
CLUSTER_ACCURACY = "cluster_accuracy"
#: The number of each store's items that are clustered. Large graphs give fewer, with about `SAMPLE_NODES` nodes in all.
SAMPLE = 1024
SAMPLE_NODES = 1 << 15
#: The tasks' numbers of classes, from coarse to fine. Each is clustered `CLUSTERINGS` times, and each clustering gives
#: `EPISODES` tasks with `SHOTS` items a class.
CLUSTER_COUNTS = (6, 12, 24)
CLUSTERINGS = 3
EPISODES = 16
SHOTS = 3
#: The clusters favour step 0, where they were found. So a later step may score this far below the best one.
TOLERANCE = 0.01
#: The first check is at this step. Later ones lie ever further apart, because most changes come early.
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
    """Draw [EPISODES, classes, SHOTS] rows, with replacement, from the rows of each class."""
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
        """Return the items' [items, width] vectors on the CPU, normalised as a tuner would read them."""
        was_training = encoder.training
        z = encoder.eval()(self._batch)
        encoder.train(was_training)
        if isinstance(self._batch, GraphBatch):
            z = pool(z, self._batch.ptr)
        return Normaliser.fit(z, sums=isinstance(self._batch, GraphBatch))(z).cpu()

    def accuracy(self, encoder: Encoder) -> float:
        """Return the accuracy of the nearest class mean by cosine, over all tasks and items."""
        z = self._vectors(encoder)
        hits = [(z @ unit(z[supports].mean(2)).mT).argmax(2) == labels for labels, supports in self._tasks]
        return float(torch.stack(hits).float().mean())


class Selection:
    """Holds the objective's state at the latest check that scores within `TOLERANCE` of the best.

    Step 0 counts towards the best score, but is never held: if no check is good enough, the first one is held. A
    selection must be made before any training.
    """

    def __init__(self, objective: Objective, samplers: Sequence[Sampler]) -> None:
        self._objective = objective
        self._tasks = [ClusterTasks(objective.encoder, sampler) for sampler in samplers]
        self.steps = check_steps(objective.schedule.steps)
        #: The best score so far and the held step with its weights. Each checkpoint includes this.
        self.state: Tensors = {"peak": torch.tensor(self._accuracy(), dtype=torch.float64)}

    def _accuracy(self) -> float:
        return sum(tasks.accuracy(self._objective.encoder) for tasks in self._tasks) / len(self._tasks)

    def check(self, step: int) -> float:
        """Score the encoder after `step`, hold its state if it is good enough, and return the score."""
        accuracy = self._accuracy()
        self.state["peak"] = self.state["peak"].clamp(min=accuracy)
        if "step" not in self.state or accuracy >= self.state["peak"] - TOLERANCE:
            weights = {name: tensor.clone() for name, tensor in self._objective.state_dict().items()}
            self.state |= prefixed("objective", weights) | {"step": torch.tensor(step)}
        return accuracy


def selected(checkpoint: Tensors, steps: int) -> tuple[int, Tensors]:
    """Return the step that a finished run keeps, and the objective's tensors at that step."""
    if selection := under("selection", checkpoint):
        return int(selection["step"]), under("objective", selection)
    return steps, under("objective", checkpoint)
