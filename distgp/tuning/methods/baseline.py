"""The baseline, which is what a competent user would build in ten minutes. Every score is printed beside it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Level, Manifest
from distgp.formats.prompts import TaskType
from distgp.formats.records import ModelRecord
from distgp.io.tensors import Tensors
from distgp.log import counted
from distgp.ops.ridge import solve
from distgp.representation import molecules
from distgp.representation.graphs import Graphs
from distgp.representation.pairs import popularity_and_similarity
from distgp.representation.projection import VIEWS
from distgp.representation.statistics import STORE, Rows, Statistics, continues, sample_items, store_key
from distgp.representation.summaries import Segment
from distgp.representation.text import EMBEDDING_WIDTH, TEXT, Texts, text_state
from distgp.sampling.graph import Graph
from distgp.sampling.relational import hops
from distgp.tasks.classes import sentences
from distgp.tasks.items import Items
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task, target_rows
from distgp.tuning import propagation
from distgp.tuning.base import BLOCK, Prompt, TunerConfig
from distgp.tuning.methods.floor import Reference
from distgp.tuning.methods.linear import affine_outputs
from distgp.tuning.propagation import LabelPropagator, saved_labels

#: The multiplications that any run may spend on label propagation only for comparison: about half a second of one core.
COMPARISON_WORK = 1e9
#: The further ones that it may spend for each second that its own tuner takes to fit: about a tenth of that time.
COMPARISON_WORK_PER_SECOND = 2e8
#: The penalty of ridge regression on vectors of length 1.
PENALTY = 0.3
#: The temperature that turns predicted one-hot rows into logits. It changes no predicted class.
TEMPERATURE = 0.25
COSINE_TEMPERATURE = 0.05


def _has_text(manifest: Manifest) -> bool:
    return manifest.node_features.origin == "text"


def description(manifest: Manifest, level: Level, timed: bool = False) -> str:
    """Return the name of the baseline's model for a store and a level, as the user is told it."""
    if timed:
        return "a linear model on how recently and how often an item was linked"
    if level == "node":
        return "ridge regression on the propagated texts" if _has_text(manifest) else "label propagation"
    if level == "edge":
        return f"the better of popularity and {'item-to-item similarity' if manifest.kinds else 'common neighbours'}"
    if molecules.holds_molecules(manifest) and molecules.has_rdkit():
        return "kernel ridge regression on fingerprints and descriptors"
    return "ridge regression on the floor's counts"


def comparison(source: TaskSource, manifest: Manifest, seconds: float) -> tuple[int, str]:
    """Return how many of the first tasks can be compared with the baseline, and a note for the user on it.

    `seconds` is about how long the tuner that it is compared with takes to fit the tasks.
    """
    model = description(manifest, source.level, source.timed)
    propagates = source.level == "node" and not source.timed and not _has_text(manifest)
    if propagates and TaskType.RANKING in source.types:
        model += ", which for a ranking is personalised PageRank"
    if source.lacks_labels:
        model += ", or the cosine to the names where a class has no label"
    tasks = len(source.names)
    compared = affordable_count(source.class_counts, manifest, seconds) if propagates else tasks
    if compared == tasks:
        return compared, f"The baseline is {model}."
    extent = f"scored on the first {counted(compared, 'task')} only" if compared else "left out"
    reason = "each task costs it passes over all the edges. --method baseline scores it on every task."
    return compared, f"The baseline, {model}, is {extent}: {reason}"


def affordable_count(class_counts: Sequence[int], manifest: Manifest, seconds: float) -> int:
    """Return how many of the first node tasks can be compared, given each one's number of classes.

    `seconds` is the time that the run takes without them.
    """
    columns = np.maximum(class_counts, 2)
    spent = np.cumsum(columns * float(propagation.work(manifest, 1)))
    budget = COMPARISON_WORK + COMPARISON_WORK_PER_SECOND * seconds
    return int(np.cumprod((spent <= budget) & (columns * manifest.nodes <= propagation.MAX_VALUES)).sum())


def _seeds(task: Task) -> Tensors:
    """Return the labels that a task propagates. For a ranking, this gives personalised PageRank from its positives."""
    if task.type is TaskType.RANKING:
        return saved_labels(task.positives.tensor, torch.zeros(len(task.positives), dtype=torch.long), 1)
    return saved_labels(task.train.items, task.train.labels, task.outputs)


class Baseline(Reference[TunerConfig]):
    """The model that `description` names for each level, and for items with times."""

    READS_NAMES = True

    @classmethod
    def reads_history(cls, model: ModelRecord, timed: bool) -> bool:
        return model.layout is not None and timed

    def _reads(self, segment: Segment) -> bool:
        return segment.part == "counts" and hops(segment.path) == 1

    def _classify_histories(self, x: Tensor, task: Task) -> tuple[Tensor, Tensor]:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(max_iter=1000).fit(x.double().numpy(), task.train.labels.numpy())
        # For two classes, scikit-learn has weights only for the second.
        line = torch.from_numpy(np.column_stack([model.coef_, model.intercept_])).float()
        line = pad(line, (0, 0, task.outputs - len(line), 0))
        return line[:, :-1], line[:, -1]

    @classmethod
    def precompute(cls, graph: Graph, level: Level, executor: Executor) -> None:
        molecules.precompute(graph, level, executor)

    def survey(self) -> Tensors:
        context = self.context
        if context.level != "node" or self.on_history:
            return {}
        if _has_text(context.graph.manifest) and (state := text_state(context)):
            return state | {name: one for name, one in context.saved_statistics(VIEWS).items() if name.startswith(TEXT)}
        return {STORE: store_key(context.graph)}

    def prepare(self) -> list[str]:
        if self.context.level != "edge" and not self._propagates and not self.on_history:
            self._vectors(Items.none(self.context.level))
        elif STORE in self.state and not continues(self.context.graph, self.state[STORE]):
            raise InputError("Label propagation answers only for the store that it was tuned on. Leave out --store.")
        return []

    @property
    def _propagates(self) -> bool:
        return self.context.level == "node" and EMBEDDING_WIDTH not in self.state

    @cached_property
    def texts(self) -> Texts:
        """The vectors of the nodes' texts, by the frozen text model."""
        if EMBEDDING_WIDTH not in self.state:
            raise InputError(
                "On linked tables, and in prompts from before texts were read, only the default method answers from "
                "names. Tune afresh, without --method."
            )
        return Texts(Statistics(self.context, self.state, sample_items(self.context)), trained=False)

    @cached_property
    def _propagator(self) -> LabelPropagator:
        return LabelPropagator(self.context.graph)

    @cached_property
    def _vectors(self) -> Rows:
        if self.context.level == "graph":
            return Graphs(Statistics(self.context, self.state, sample_items(self.context))).for_baseline()
        if self.context.level == "node":
            texts = self.texts
            return lambda nodes: torch.cat([texts.frozen(nodes), texts.stored.take(nodes.tensor).to(self.device)], 1)
        return lambda pairs: popularity_and_similarity(self.context.graph, pairs).to(self.device)

    def _fit_whole_graph(self, tasks: Sequence[Task]) -> list[Prompt]:
        if self._propagates and not any(task.classes_without_labels for task in tasks):
            return [Prompt(_seeds(task)) for task in tasks]
        return [Prompt(self._cosine(task) if task.classes_without_labels else self._ridge(task)) for task in tasks]

    def _cosine(self, task: Task) -> Tensors:
        """Return the weights that compare each node's own text with the sentence of each class."""
        embedded = self.texts.embedded(sentences(task)) / COSINE_TEMPERATURE
        width = self._vectors(Items.none("node")).shape[1]
        weight = pad(embedded, (width - embedded.shape[1], 0, task.outputs - len(embedded), 0))
        return {"weight": weight, "bias": torch.zeros_like(weight[:, 0])}

    def _ridge(self, task: Task) -> Tensors:
        """Fit ridge regression on all columns of graphs, or on whichever column of pairs explains the labels better."""
        labels = task.train.labels.to(self.device)
        gram = products = torch.zeros((), dtype=torch.float64, device=self.device)
        for items, block in zip(task.train.about.blocks(BLOCK), labels.split(BLOCK), strict=True):
            x = pad(self._vectors(items), (0, 1), value=1.0).double()
            gram = gram + x.T @ x
            products = products + x.T @ target_rows(block, task.outputs).double()
        count = len(labels)
        x_mean = gram[-1, :-1] / count
        y_mean = products[-1] / count
        gram = gram[:-1, :-1] - count * x_mean[:, None] * x_mean
        products = products[:-1] - count * x_mean[:, None] * y_mean
        if self.context.level == "edge":
            weight = products / (gram.diagonal()[:, None] + PENALTY)
            weight[(weight * products).sum(1).argmin()] = 0
        else:
            weight = solve(gram, products, PENALTY).double()
        scale = 1 if task.classes is None else 1 / TEMPERATURE
        return {"weight": (scale * weight.T).float(), "bias": (scale * (y_mean - x_mean @ weight)).float()}

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        if not self._propagates:
            return affine_outputs(prompts, self._vectors(Items(self.context.level, items.numpy())))
        outputs = [self._propagated(prompt, items).T for prompt in prompts]
        return pad_sequence(outputs, batch_first=True).mT

    def values_kept(self, prompt: Tensors) -> int:
        return self.context.graph.nodes * max(int(prompt["outputs"]), 2) if "outputs" in prompt else 0

    def _propagated(self, prompt: Tensors, nodes: Tensor) -> Tensor:
        """Return the [nodes, outputs] predictions of label propagation.

        If labels are sparse, each class gets the same total mass. A node that no label reaches gets the labels' shares.
        """
        labels = prompt["labels"]
        everywhere = self._propagator.of_prompt(prompt)
        reached = everywhere[nodes].to(self.device)
        if labels.is_floating_point():
            return torch.where(reached[:, 1:] > 0, reached[:, :1] / reached[:, 1:], labels.mean())
        if everywhere.shape[1] == 1:  # A ranking's odds are what reaches a node, over the mean for all nodes.
            odds = reached / everywhere.mean().to(self.device)
            return torch.cat([1 / (1 + odds), odds / (1 + odds)], 1)
        if not propagation.is_dense(self.context.graph.manifest, len(labels)):
            reached = reached / everywhere.sum(0).to(self.device)
        total = reached.sum(1, keepdim=True)
        return torch.where(total > 0, reached / total, labels.long().bincount() / len(labels))
