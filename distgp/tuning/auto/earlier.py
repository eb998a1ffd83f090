"""What `meta --method auto` learns from a team's earlier tasks, and the views that the default tuner makes of it.

The learned tensors are called the history:

- `items`, `profiles`: each labelled item's labels in all tasks, compressed to their principal components.
- `members.*`: the items of every class, uncompressed.
- For graphs, a network that predicts the profile of any graph, labelled or not.
- `trust`, from 0 to 1: how well the labels can be predicted from the store. It scales the views' prior.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from distgp.io.tensors import Tensors, fingerprint, prefixed, under
from distgp.nn import optim
from distgp.nn.features import unit
from distgp.ops.derived import neighbour_means
from distgp.ops.standardising import MIN_SPREAD
from distgp.representation.context import ModelOnGraph
from distgp.representation.graphs import Graphs
from distgp.representation.nodes import FAR, Nodes
from distgp.representation.statistics import Statistics, Vectors, continues, sample_items, store_key
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import locate
from distgp.tasks.items import Items
from distgp.tasks.task import Task
from distgp.tuning.auto.linear import LinearView
from distgp.tuning.auto.view import AddScores, Experts, Folds, Ranker, View

WIDTH = 128
#: The most items × columns of labels that are dense at once. The principal components come from one such sample.
DENSE_VALUES = 1 << 24
#: The network's size and training. `--steps` overrides the number of steps.
HIDDEN = 256
BATCH = 128
PASSES = 4
MIN_STEPS = 200
MAX_STEPS = 5000
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.05
DROPOUT = 0.3
#: One in this many items is held out of the first half of training, to measure the trust. Fewer than the minimum could
#: not show a difference from chance, so a small history holds out up to half of its items.
HELD_OUT_ONE_IN = 8
MIN_HELD_OUT = 400
MAX_HELD_OUT = 2048
#: The correlation between predictions and labels, beyond what chance gives, that earns full trust.
TRUSTED_CORRELATION = 0.1
CHANCE_DEVIATIONS = 3
#: The lowest trust. Even unpredictable labels may help a new task, whose own labels can then raise their weight.
MIN_TRUST = 0.02
#: The summed prior of these views under full trust. The priors of all other views add up to about 1.
PRIOR = 1.5
#: The prior, in a ranking, of the earlier classes that overlap with its positives.
LIKE_CLASSES_PRIOR = 1.5
#: Below this trust, only an item's own earlier labels become a view. The other views could match only by chance.
LOW_TRUST = 0.2
#: An earlier class votes for its members with its cosine to the positives, raised to each of these powers.
POWERS = (1, 2, 3)
#: An item's votes count logarithmically once they exceed this share of the strongest class's vote.
SMOOTHING = 0.1


@dataclass(frozen=True)
class LabelMatrix:
    """The labels of all tasks as one table, with a column for each class or regression target."""

    tasks: Sequence[Task]

    @cached_property
    def items(self) -> Tensor:
        return torch.cat([task.train.items for task in self.tasks]).unique()

    @cached_property
    def _sparse(self) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array, np.ndarray]:
        """The [items, columns] values, the [items, tasks] mask of labels, and the task of each column."""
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
            else:  # A binary task needs only one column.
                values.append(scipy.sparse.csc_array((ones, (rows, labels)), shape)[:, int(task.outputs == 2) :])
            labelled.append(scipy.sparse.csc_array((ones, (rows, zeros)), (len(self.items), 1)))
        owners = np.repeat(np.arange(len(values)), [columns.shape[1] for columns in values])
        return scipy.sparse.hstack(values).tocsr(), scipy.sparse.hstack(labelled).tocsr(), owners

    @cached_property
    def _is_ranking(self) -> np.ndarray:
        """A mask of the rankings' columns. An item that a ranking does not list counts as a labelled negative."""
        return np.array([task.classes is not None and task.outputs == 1 for task in self.tasks])[self._sparse[2]]

    def members(self) -> Tensors:
        """Return a sparse [items, classes] table of which items each class has."""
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
        """Return the [rows, columns] centred labels, with zero for a missing one, and a mask of those that exist."""
        values, labelled, owners = self._sparse
        mean, factor = self._standardiser
        mask = np.maximum(labelled[rows.numpy()].toarray()[:, owners], self._is_ranking)
        centred = (values[rows.numpy()].toarray() - mean) * factor * mask
        return torch.from_numpy(centred).float(), torch.from_numpy(mask)


def learn_history(context: ModelOnGraph, tasks: Sequence[Task], steps: int | None) -> Tensors:
    """Return the history of the earlier tasks. `steps` is the length of the network's training, for graph tasks."""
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
    """Return the trust, given [items, columns] centred labels and predictions that have not seen them."""
    predicted = predicted - predicted.mean(0)
    agreement = (predicted * labels).sum(1)
    beyond_chance = agreement.sum() - CHANCE_DEVIATIONS * agreement.norm()
    correlation = beyond_chance / (predicted.norm() * labels.norm()).clamp(min=MIN_SPREAD)
    return (correlation / TRUSTED_CORRELATION).clamp(MIN_TRUST, 1).cpu()


def _trust_among_neighbours(context: ModelOnGraph, history: Tensors, nodes: Tensor) -> Tensor:
    """Return the trust, judged by how well the profiles of their neighbours predict those of these nodes."""
    graph = context.graph
    around = neighbour_means(graph, profile_rows(graph, history))
    return _trust(unit(around.take(nodes.to(graph.device)).cpu()), unit(known_profiles(history, nodes)))


def _train_network(
    graphs: Graphs, labels: LabelMatrix, order: Tensor, components: Tensor, steps: int | None
) -> Tensors:
    """Train a network with one hidden layer to predict all labels of a graph, and return its tensors and trust."""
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
        """Return the predictions and the labels of some rows. Both are zero where there is no label."""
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


def known_profiles(history: Tensors, items: Tensor) -> Tensor:
    """Return the [items, width] compressed earlier labels. They are zero for an item without any."""
    position, is_known = locate(items.to(history["items"].device), history["items"])
    return history["profiles"][position].float() * is_known[:, None]


def profile_rows(graph: Graph, history: Tensors) -> FeatureStore:
    """Return `known_profiles` for every node, as an array in the cache."""
    known = {name: history[name].cpu() for name in ("items", "profiles")}
    recipe = ["profiles", fingerprint(known)]
    return graph.derive(recipe, known["profiles"].shape[1], lambda _, *span: known_profiles(known, torch.arange(*span)))


def earlier_node_views(nodes: Nodes, history: Tensors) -> list[View]:
    """Return views of a node's own earlier labels, of its neighbours', and of those of its wider surroundings."""
    graph = nodes.graph
    if not continues(graph, history["store"]):
        return []
    own = profile_rows(graph, history)
    prior = PRIOR * float(history["trust"])
    found = [Vectors("earlier", 0.4 * prior, False, nodes.statistics.centred("earlier", nodes.rows_of(own)))]
    if history["trust"] >= LOW_TRUST:
        found.append(nodes.vectors("earlier_neighbours", 0.3 * prior, neighbour_means(graph, own)))
        found.append(nodes.vectors("earlier_far", 0.3 * prior, nodes.propagated(own, FAR)))
    views = [LinearView(one.name, one.prior, False, one.rows, clustered=False) for one in found]
    return [*views, _like_classes(history)]


def _like_classes(history: Tensors) -> View:
    """Return the view of overlapping classes. It needs little trust, since even unpredictable labels may overlap."""
    prior = LIKE_CLASSES_PRIOR * max(float(history["trust"]), LOW_TRUST)
    return LikeClasses("earlier_classes", prior, False, history["items"].cpu(), under("members", history))


def earlier_graph_views(graphs: Graphs, history: Tensors) -> list[View]:
    """Return a view of the network's predictions and, on the earlier tasks' own store, views of their labels."""
    statistics = graphs.statistics
    prior = PRIOR * float(history["trust"])
    views: list[View] = []
    if continues(graphs.graph, history["store"]):
        known = statistics.scaled("earlier", lambda items: known_profiles(history, items.tensor))
        views = [LinearView("earlier", 0.5 * prior, False, known, clustered=False), _like_classes(history)]
    if history["trust"] < LOW_TRUST:
        return views
    inputs = Graphs(replace(statistics, state=under("survey", history))).inputs  # Scaled as in the network's training.

    def predicted(items: Items) -> Tensor:
        return (inputs(items) @ history["hidden.weight"].T + history["hidden.bias"]).relu() @ history["output"]

    name = "earlier_predicted"
    vectors = graphs.vectors(name, 0.5 * prior, statistics.scaled(name, predicted), fingerprint(history))
    return [LinearView(name, vectors.prior, True, vectors.rows, vectors.clustered, vectors.discriminates), *views]


@dataclass
class LikeClasses(View):
    """A view for rankings, which favours the members of the earlier classes that overlap with the positives."""

    #: The items with earlier labels in ascending order, and their `LabelMatrix.members`.
    items: Tensor
    members: Tensors

    @cached_property
    def _table(self) -> csr_array:
        """The [items + 1, classes] memberships. The empty last row stands for every item without earlier labels."""
        ptr, classes, sizes = (self.members[name].cpu().numpy() for name in ("ptr", "classes", "sizes"))
        return csr_array((np.ones(len(classes), np.float32), classes, np.append(ptr, ptr[-1])), (len(ptr), len(sizes)))

    def _rows(self, items: Items) -> csr_array:
        position, is_known = locate(items.tensor, self.items)
        return self._table[position.where(is_known, len(self.items)).numpy()]

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        overlap = torch.from_numpy(folds.used.float().cpu().numpy() @ self._rows(folds.items))
        if not overlap.any():
            return []
        cosines = overlap / self.members["sizes"].cpu().clamp(min=1).sqrt()
        relative = cosines / cosines.amax(1, keepdim=True).clamp(min=torch.finfo().tiny)
        rows = self._rows(folds.with_held_out(candidates))
        rankers = []
        for power in POWERS:
            votes = relative**power
            scores = _scores(rows, votes).to(folds.labels.device)
            rankers.append(Ranker(f"power_{power}", 1 / len(POWERS), scores, {"votes": votes[-1]}))
        return rankers

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        parts = [(task, factor, tensors["votes"]) for task, own in enumerate(experts) for factor, tensors in own]
        tasks, factors, votes = zip(*parts, strict=True)
        all_votes = torch.stack(votes).cpu()

        def add_scores(total: Tensor, items: Items) -> None:
            scores = torch.stack(factors)[:, None] * _scores(self._rows(items), all_votes).to(total.device)
            total[:, 0].index_add_(0, torch.tensor(tasks, device=total.device), scores)

        return add_scores


def _scores(rows: csr_array, votes: Tensor) -> Tensor:
    """Return [rankers, items] scores, given the items' [items, classes] memberships and [rankers, classes] votes."""
    return torch.from_numpy(rows @ votes.numpy().T).T.div(SMOOTHING).log1p()
