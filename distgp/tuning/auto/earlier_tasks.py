"""What `meta --method auto` learns from a team's earlier tasks. earlier_views.py turns it into views.

- `items`, `profiles`: every labelled item's labels in all tasks, compressed to their principal components.
- `members.*`: the items of every class, uncompressed.
- For graphs, a network that predicts the profile of any graph, be it labelled or not.
- `trust`, from 0 to 1: whether the labels can be predicted from the store at all. It scales the views' prior.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from distgp.io.tensors import Tensors, prefixed
from distgp.nn import optim
from distgp.nn.features import unit
from distgp.ops.derived import neighbour_means
from distgp.representation.context import ModelOnGraph
from distgp.representation.graphs import Graphs
from distgp.representation.statistics import Statistics, sample_items, store_key
from distgp.sampling import keys
from distgp.tasks.items import Items
from distgp.tasks.task import Task
from distgp.tuning.auto.earlier_views import known_profiles, profile_rows
from distgp.tuning.auto.prompt import MIN_SPREAD

WIDTH = 128
#: Items × columns of the labels that are dense at once. The principal components come from one such sample.
DENSE_VALUES = 1 << 24
#: The network, and how it is trained unless `--steps` is given.
HIDDEN = 256
BATCH = 128
PASSES = 4
MIN_STEPS = 200
MAX_STEPS = 5000
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.05
DROPOUT = 0.3
#: One item in so many is kept from the first half of training, to measure the trust on. Fewer than the minimum could
#: not tell it from chance, so a small history gives up to half of its items.
HELD_OUT_ONE_IN = 8
MIN_HELD_OUT = 400
MAX_HELD_OUT = 2048
#: Predictions that correlate this well with the labels, beyond what chance gives, earn full trust.
TRUSTED_CORRELATION = 0.1
CHANCE_DEVIATIONS = 3
#: Even labels that the store cannot predict may tell of a new task, whose own labels can raise their weight from here.
MIN_TRUST = 0.02


@dataclass(frozen=True)
class LabelMatrix:
    """All tasks' labels as one table: a column for each class, or for a regression's values."""

    tasks: Sequence[Task]

    @cached_property
    def items(self) -> Tensor:
        return torch.cat([task.train.items for task in self.tasks]).unique()

    @cached_property
    def _sparse(self) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array, np.ndarray]:
        """[items, columns] values; [items, tasks] which are labelled; and [columns] each one's task."""
        values = []
        labelled = []
        for task in self.tasks:
            rows = torch.searchsorted(self.items, task.train.items).numpy()
            labels = task.train.labels.numpy()
            ones = np.ones(len(rows), np.float32)
            zeros = np.zeros_like(rows)
            shape = (len(self.items), task.outputs)
            if task.classes is None:
                standardised = (labels - labels.mean(dtype=float)) / (labels.std(dtype=float) or 1)
                values.append(scipy.sparse.csc_array((standardised.astype(np.float32), (rows, zeros)), shape))
            else:  # of two classes, one says it all
                values.append(scipy.sparse.csc_array((ones, (rows, labels)), shape)[:, int(task.outputs == 2) :])
            labelled.append(scipy.sparse.csc_array((ones, (rows, zeros)), (len(self.items), 1)))
        owners = np.repeat(np.arange(len(values)), [columns.shape[1] for columns in values])
        return scipy.sparse.hstack(values).tocsr(), scipy.sparse.hstack(labelled).tocsr(), owners

    @cached_property
    def _is_ranking(self) -> np.ndarray:
        """[columns]. An item that a task of positives alone does not list counts as labelled, and as not having it."""
        return np.array([task.classes is not None and task.outputs == 1 for task in self.tasks])[self._sparse[2]]

    def members(self) -> Tensors:
        """A sparse [items, classes] table of ones."""
        values, _, owners = self._sparse
        table = values[:, np.array([task.classes is not None for task in self.tasks])[owners]]
        arrays = {"ptr": table.indptr, "classes": table.indices, "sizes": np.bincount(table.indices, minlength=1)}
        return {name: torch.from_numpy(array).int() for name, array in arrays.items()}

    @property
    def columns(self) -> int:
        return len(self._sparse[2])

    @cached_property
    def _standardiser(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean, and a factor that brings rare classes halfway to the spread of common ones."""
        values, labelled, owners = self._sparse
        counts = np.where(self._is_ranking, len(self.items), labelled.sum(0)[owners])
        mean = values.sum(0) / counts
        variance = values.power(2).sum(0) / counts - mean**2
        return mean, np.maximum(variance, MIN_SPREAD) ** -0.25

    def dense(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, columns] centred labels, zero where there is none; and where there is one."""
        values, labelled, owners = self._sparse
        mean, factor = self._standardiser
        mask = np.maximum(labelled[rows.numpy()].toarray()[:, owners], self._is_ranking)
        centred = (values[rows.numpy()].toarray() - mean) * factor * mask
        return torch.from_numpy(centred).float(), torch.from_numpy(mask)


def learn_history(context: ModelOnGraph, tasks: Sequence[Task], steps: int | None) -> Tensors:
    labels = LabelMatrix(tasks)
    order = torch.randperm(len(labels.items), generator=keys.generator(context.seed, "history"))
    block = max(1, DENSE_VALUES // labels.columns)
    with keys.seeded(keys.subkey(context.seed, "history"), context.device):
        sample, _ = labels.dense(order[:block])
        _, _, components = torch.svd_lowrank(sample, min(WIDTH, *sample.shape), niter=4)
        profiles = [labels.dense(rows)[0] @ components for rows in torch.arange(len(order)).split(block)]
        history = {"store": store_key(context.graph), "items": labels.items, "profiles": torch.cat(profiles).half()}
        history |= prefixed("members", labels.members())
        if context.level == "graph":
            learned = _train_network(
                Graphs(Statistics(context, {}, sample_items(context))), labels, order, components, steps
            )
            return history | {name: tensor.cpu() for name, tensor in learned.items()}
    return history | {"trust": _trust_among_neighbours(context, history, labels.items[order[:MAX_HELD_OUT]])}


def _trust(predicted: Tensor, labels: Tensor) -> Tensor:
    """From [items, columns] predictions that have not seen these centred labels."""
    predicted = predicted - predicted.mean(0)
    agreement = (predicted * labels).sum(1)
    beyond_chance = agreement.sum() - CHANCE_DEVIATIONS * agreement.norm()
    correlation = beyond_chance / (predicted.norm() * labels.norm()).clamp(min=MIN_SPREAD)
    return (correlation / TRUSTED_CORRELATION).clamp(MIN_TRUST, 1).cpu()


def _trust_among_neighbours(context: ModelOnGraph, history: Tensors, nodes: Tensor) -> Tensor:
    graph = context.graph
    around = neighbour_means(graph, profile_rows(graph, history))
    return _trust(unit(around.take(nodes.to(graph.device)).cpu()), unit(known_profiles(history, nodes)))


def _train_network(
    graphs: Graphs, labels: LabelMatrix, order: Tensor, components: Tensor, steps: int | None
) -> Tensors:
    """One hidden layer, from a graph's inputs to all its labels, by squared error."""
    device = graphs.context.device
    if steps is None:
        steps = int(np.clip(math.ceil(PASSES * len(order) / BATCH), MIN_STEPS, MAX_STEPS))
    inputs = graphs.inputs(graphs.statistics.sample)
    mean = inputs.mean(0)
    hidden = nn.Linear(len(mean), HIDDEN)
    output = nn.Linear(HIDDEN, labels.columns)
    network = nn.Sequential(nn.Dropout(DROPOUT), hidden, nn.ReLU(), nn.Dropout(DROPOUT), output).to(device)
    optimiser = optim.adamw(network.parameters(), LEARNING_RATE, WEIGHT_DECAY)

    def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Predictions and labels, both zero where there is no label."""
        targets, mask = labels.dense(rows)
        return network(graphs.inputs(Items("graph", labels.items[rows].numpy())) - mean) * mask.to(device), targets.to(
            device
        )

    def train(rows: Tensor, numbers: range) -> None:
        network.train()
        for step in numbers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            batch = rows[keys.epoch_batch(graphs.context.seed, step, len(rows), BATCH)]
            optim.minimise(optimiser, nn.functional.mse_loss(*predict(batch)))
        network.eval()

    held_out = min(max(len(order) // HELD_OUT_ONE_IN, MIN_HELD_OUT), MAX_HELD_OUT, len(order) // 2)
    train(order[held_out:], range(steps // 2))
    with torch.no_grad():
        trust = _trust(*predict(order[:held_out])) if held_out else torch.tensor(MIN_TRUST)
    train(order, range(steps // 2, steps))
    return {
        "trust": trust,
        "hidden.weight": hidden.weight.detach(),
        "hidden.bias": (hidden.bias - hidden.weight @ mean).detach(),
        "output": output.weight.detach().T @ components.to(device),
    } | prefixed("survey", graphs.statistics.state)
