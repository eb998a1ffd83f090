"""The view that trains a graph neural network for each node task with many labels."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from cachetools import LRUCache, cachedmethod
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector
from torch.optim.lr_scheduler import LambdaLR

from distgp.executor import pause
from distgp.io.tensors import Tensors, fingerprint
from distgp.nn.optim import adamw, minimise
from distgp.nn.residual import HIDDEN, ResidualNetwork, ReusedDropout
from distgp.representation.context import ModelOnGraph
from distgp.representation.nodes import Nodes
from distgp.representation.statistics import Vectors
from distgp.sampling import keys
from distgp.sampling.batches import Block, SparsityPattern, to_device
from distgp.sampling.sampler import sample_egos
from distgp.sampling.trees import NodeSamplerInput
from distgp.store.graph_store import Neighbours, locate
from distgp.tasks.items import Items
from distgp.tuning.auto.view import AddScores, Expert, Experts, Folds, View, task_by_task
from distgp.tuning.methods.networks import seeded
from distgp.tuning.propagation import MAX_VALUES, saved_labels, seed_rows

#: The fewest labels from which a network adds to the other views, in all and outside the largest class.
MIN_LABELS = 2000
MIN_MINORITY = 250
#: The view's weight before any label is seen.
PRIOR = 0.5
#: A network takes as many steps as its budget pays for. Fewer than `MIN_STEPS` teach it too little.
MIN_STEPS = 60
MAX_STEPS = 250
WARM_UP_STEPS = 10
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.05
#: A step trains on the whole graph if that has at most this many nodes. Otherwise it takes the subgraph that `ROOTS`
#: labelled nodes reach with this fan-out, which has about half as many.
WHOLE_NODES = 1 << 15
ROOTS = 1024
FANOUT = (8, 3)
#: A budget must also pay for this many steps on the whole graph, because every task and every `predict` scores it all.
MIN_PASSES = 5
#: The seconds that one CPU core needs to train one layer for one step. The budget is counted in these, and not by a
#: clock, so that a result does not depend on the machine.
SECONDS_PER_NODE = 1.6e-6
SECONDS_PER_EDGE = 1.6e-8


class Recipe(NamedTuple):
    """What a network reads, and how it is built. Saved prompts rely on its `inputs` and its `layers`."""

    #: The names of the vectors that it reads, each with the standard deviation that their entries are given.
    inputs: dict[str, float]
    layers: int
    input_dropout: float
    dropout: float


#: A few columns that each mean something may decide the labels by exact rules. Those need depth, and inputs that are
#: free of noise: with wide vectors beside the columns, the network learns the labels by heart instead.
FOR_TABLES = Recipe({"table": 1.0, "degree": 0.3}, 8, 0.0, 0.2)
FOR_OTHERS = Recipe({"own": 1.0, "embedding": 0.5, "structure": 0.5, "degree": 0.5}, 4, 0.3, 0.4)


def step_seconds(layers: int, nodes: int, edges: int) -> float:
    """Return the nominal time of a training step on a graph of this size. Reading the inputs counts as two layers."""
    return (layers + 2) * nodes * SECONDS_PER_NODE + layers * edges * SECONDS_PER_EDGE


@dataclass(frozen=True)
class _Subgraph:
    """The ascending nodes that a step trains on, their [nodes, width] inputs, and the edges among them."""

    nodes: Tensor
    x: Tensor
    block: Block


@dataclass
class Network(View):
    """A view with one expert, a `ResidualNetwork`. It is trained only once, without the held-out labels."""

    context: ModelOnGraph
    #: All vectors of the nodes, of which it reads those that the recipe names.
    vectors: list[Vectors]
    recipe: Recipe
    #: The nominal seconds that one task may spend.
    seconds: float
    _scores: LRUCache = field(default_factory=lambda: LRUCache(MAX_VALUES, torch.numel), init=False)

    @property
    def is_affordable(self) -> bool:
        """Whether a task's budget pays for enough steps."""
        manifest = self.context.graph.manifest
        whole = step_seconds(self.recipe.layers, manifest.nodes, manifest.edges * (1 + manifest.directed))
        share = 1 if manifest.nodes <= WHOLE_NODES else WHOLE_NODES / 2 / manifest.nodes
        return max(MIN_STEPS * share, MIN_PASSES) * whole <= self.seconds

    def needs_one_fold(self, labels: Tensor, outputs: int) -> bool:
        if len(labels) < MIN_LABELS or self.context.graph.nodes * max(HIDDEN, outputs) > MAX_VALUES:
            return False
        minority = len(labels) if labels.is_floating_point() else len(labels) - int(labels.bincount().max())
        return self.is_affordable and minority >= MIN_MINORITY

    @task_by_task
    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        if not folds.one_fold:
            return []
        nodes = folds.items.tensor
        used = slice(folds.held_out, None)
        with seeded(self.context, "network"):
            network = self._untrained(folds.outputs)
            self._train(network, nodes[used], folds.labels[used], folds.outputs)
        weights = {"weights": parameters_to_vector(network.parameters()).detach()}

        def as_unlabelled(items: Items) -> Tensor:
            """Score some nodes without their own labels as input, as the nodes that users ask about are scored."""
            others = torch.from_numpy(~folds.items.isin(items))
            given = saved_labels(nodes[others], folds.labels[others], folds.outputs)
            return self.scores(weights | given)[items.tensor]

        tensors = weights | saved_labels(nodes, folds.labels, folds.outputs)
        return [
            Expert("residual", 1.0, as_unlabelled(folds.items[: folds.held_out]), as_unlabelled(unlabelled).T, tensors)
        ]

    def _inputs(self, nodes: Tensor) -> Tensor:
        items = Items("node", nodes.cpu().numpy())
        spreads = self.recipe.inputs
        found = [(spreads[one.name], one.rows(items)) for one in self.vectors if one.name in spreads]
        return torch.cat([rows * (spread * rows.shape[1] ** 0.5) for spread, rows in found], 1)

    def _untrained(self, outputs: int) -> ResidualNetwork:
        width = self._inputs(torch.zeros(0, dtype=torch.long)).shape[1]
        return ResidualNetwork(width, max(outputs, 2), self.recipe.layers, outputs).to(self.context.device)

    def _block(self, edges: Neighbours, sources: int) -> Block:
        return to_device(Block(SparsityPattern(edges.ptr, edges.col, sources), edges.weight), self.context.device)

    def _whole_graph(self) -> _Subgraph:
        graph = self.context.graph
        nodes = torch.arange(graph.nodes, device=self.context.device)
        return _Subgraph(nodes, self._inputs(nodes), self._block(graph.undirected.span(0, graph.nodes), graph.nodes))

    def _around(self, roots: Tensor, step: int) -> _Subgraph:
        """Sample the roots' neighbourhoods, and return the subgraph that they induce together."""
        graph = self.context.graph
        seeds = NodeSamplerInput(roots.to(graph.device), FANOUT, keys.subkey(self.context.seed, step), "keyed")
        nodes = sample_egos(graph.undirected, seeds).nodes.unique()
        edges = graph.undirected.induce(nodes, nodes.new_tensor([0, len(nodes)]))
        return _Subgraph(nodes.to(self.context.device), self._inputs(nodes), self._block(edges, len(nodes)))

    @torch.enable_grad()
    def _train(self, network: ResidualNetwork, nodes: Tensor, labels: Tensor, outputs: int) -> None:
        """Train by AdamW. Each step hides some of the labels, and predicts them with the others as input."""
        is_whole = self.context.graph.nodes <= WHOLE_NODES
        batch_size = len(nodes) // 2 if is_whole else min(ROOTS, len(nodes) // 2)
        batch = partial(keys.epoch_batch, self.context.seed, population=len(nodes), batch_size=batch_size)
        part = self._whole_graph() if is_whole else self._around(nodes[batch(0)], 0)
        step_cost = step_seconds(self.recipe.layers, len(part.nodes), len(part.block.pattern.col))
        steps = max(1, min(MAX_STEPS, int(self.seconds / step_cost)))
        optimiser = adamw(network.parameters(), LEARNING_RATE, WEIGHT_DECAY)
        schedule = LambdaLR(optimiser, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / steps))
        drop_inputs = ReusedDropout(self.recipe.input_dropout, part.x)
        dropout = ReusedDropout(self.recipe.dropout, part.x.new_empty(len(part.x), HIDDEN))
        seeds = seed_rows(labels, outputs)
        for step in range(steps):
            hidden = batch(step).to(labels.device)
            if step and not is_whole:
                part = self._around(nodes[hidden.cpu()], step)
            position, is_given = locate(nodes.to(labels.device), part.nodes)
            is_given[hidden] = False
            h = network.from_inputs(drop_inputs(part.x))
            h = h.index_add(0, position[is_given], network.from_labels(seeds[is_given]))
            scores = network(h, partial(list, [(slice(None), part.block)]), dropout)[position[hidden]]
            loss = mse_loss(scores[:, 0], labels[hidden]) if outputs == 1 else cross_entropy(scores, labels[hidden])
            minimise(optimiser, loss)
            schedule.step()

    @cachedmethod(attrgetter("_scores"), lambda _, tensors: fingerprint(tensors))
    @torch.no_grad()
    def scores(self, tensors: Tensors) -> Tensor:
        """Return an expert's [all nodes, outputs] scores, from all edges and with its saved labels as input."""
        graph = self.context.graph
        outputs = int(tensors["outputs"])
        with seeded(self.context, "network"):  # The caller's random numbers stay as they are.
            network = self._untrained(outputs)
        parameters = list(network.parameters())
        for parameter, saved in zip(
            parameters, tensors["weights"].split(list(map(torch.numel, parameters))), strict=True
        ):
            parameter.copy_(saved.view_as(parameter))

        def spans() -> Iterator[tuple[slice, Block]]:
            for span in graph.spans(HIDDEN):
                pause()
                yield slice(*span), self._block(graph.undirected.span(*span), graph.nodes)

        h = torch.cat([network.from_inputs(self._inputs(torch.arange(*span))) for span in graph.spans(HIDDEN)])
        h.index_add_(0, tensors["items"].to(h.device), network.from_labels(seed_rows(tensors["labels"], outputs)))
        return network(h, spans)

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        parts = [(task, factor, self.scores(tensors)) for task, own in enumerate(experts) for factor, tensors in own]

        def add_scores(total: Tensor, items: Items) -> None:
            for task, factor, scores in parts:
                total[task, : scores.shape[1]] += factor * scores[items.tensor].T

        return add_scores


def network_view(nodes: Nodes, vectors: list[Vectors], seconds: float) -> Network:
    """Return the view for a graph's nodes and their vectors. The run's tasks with many labels share the `seconds`."""
    if nodes.has_table:
        standardised = nodes.statistics.standardised("table", nodes.rows_of(nodes.x))
        vectors = [Vectors("table", 0, True, lambda items: standardised(items) / nodes.x.width**0.5), *vectors]
    tasks = sum(size >= MIN_LABELS for size in nodes.context.task_sizes)
    recipe = FOR_TABLES if nodes.has_table else FOR_OTHERS
    return Network("network", PRIOR, False, nodes.context, vectors, recipe, tasks and seconds / tasks)
