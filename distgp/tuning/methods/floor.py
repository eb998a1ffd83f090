"""The floor, which is what a user gets without any training. Every score is printed beside it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distgp.formats.manifest import Manifest
from distgp.formats.prompts import TaskType
from distgp.formats.records import ModelRecord
from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.features import unit
from distgp.nn.inputs import STEPS
from distgp.nn.model import Model
from distgp.ops.ridge import ridge
from distgp.representation.floor import fit_floor, floor_rows
from distgp.representation.graphs import graph_summaries
from distgp.representation.history import column_scaler, node_type_of, scaled, summarised
from distgp.representation.summaries import Segment
from distgp.sampling.batches import to_device
from distgp.store.feature_store import FeatureStore
from distgp.tasks.items import Items
from distgp.tasks.task import PaddedTasks, Task, target_rows
from distgp.tuning.base import BLOCK, C, Prompt, Tuner, TunerConfig
from distgp.tuning.methods.linear import affine_outputs, affine_prompts, fit_ridge

#: Summaries are standardised on at most this many graphs.
SAMPLE_GRAPHS = 100_000
#: The temperature that turns cosines into probabilities. It changes no predicted class.
TEMPERATURE = 0.1
#: The penalty of ridge regression on the standardised columns of histories.
HISTORY_PENALTY = 1.0


class FloorConfig(TunerConfig):
    #: The number of propagation steps. With 0, each node uses only its own features.
    propagation: int = STEPS


class Reference(Tuner[C]):
    """The base of the floor and the baseline. For items' histories, both are affine maps of some of their columns."""

    REGRESSION = True
    NEEDS_MODEL = False
    KNOWS_TIME = True

    @classmethod
    def reads_structure(cls, model: Model, manifest: Manifest) -> bool:
        return False

    @property
    def on_history(self) -> bool:
        return self.reads_history(self.context.model.record, self.context.timed)

    @abstractmethod
    def _reads(self, segment: Segment) -> bool:
        """Return whether it reads these columns of a history."""

    @abstractmethod
    def _classify_histories(self, x: Tensor, task: Task) -> tuple[Tensor, Tensor]:
        """Return [classes, width] weights and [classes] biases for the [n, width] columns of the training items."""

    @abstractmethod
    def _fit_whole_graph(self, tasks: Sequence[Task]) -> list[Prompt]:
        """Fit tasks whose items have no times."""

    def _history_columns(self, items: Items) -> Tensor:
        node_type = node_type_of(self.context.graph, items)
        segments = list(filter(self._reads, self.context.summariser.segments(node_type)))
        if not segments:
            return torch.zeros(len(items), 1)
        return torch.cat(
            [summarised(self.context, node_type, one).summaries.columns(segments) for one in items.blocks(BLOCK)]
        )

    def _fit_history(self, task: Task) -> Prompt:
        columns = self._history_columns(task.train.about)
        scaler = column_scaler(columns)
        x = scaled(scaler, columns)
        if task.type is TaskType.REGRESSION:
            y = task.train.labels[:, None]
            weight = ridge(x - x.mean(0), y - y.mean(), HISTORY_PENALTY).T
            bias = y.mean() - weight @ x.mean(0)
        else:
            weight, bias = self._classify_histories(x, task)
        return Prompt(to_device({"weight": weight, "bias": bias} | prefixed("scalers", scaler), self.device))

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return list(map(self._fit_history, tasks)) if self.on_history else self._fit_whole_graph(tasks)

    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Items], Tensor]:
        def predict(items: Items) -> Tensor:
            columns = self._history_columns(items).to(self.device)
            outputs = [affine_outputs([one], scaled(under("scalers", one), columns))[0].T for one in prompts]
            return pad_sequence(outputs, batch_first=True).mT

        return predict if self.on_history else super().bind_prompts(prompts)


class Floor(Reference[FloorConfig]):
    """The nearest class mean by cosine, or ridge regression, on vectors that need no training.

    Nodes: unit-length rows, SVD to 100, ten steps of z ← 0.9 Âz + 0.1 x, then normalise, centre, normalise.
    Edges: the mean of both ends. Graphs: `graph_summaries`, standardised.
    Histories: a node's own columns, and those of its direct neighbours.
    """

    Config = FloorConfig
    COST = 2e-5

    @classmethod
    def reads_history(cls, model: ModelRecord, timed: bool) -> bool:
        return model.layout is not None and (timed or model.spaces[0].origin == "table")

    def _reads(self, segment: Segment) -> bool:
        return len(segment.path) <= 1 and (segment.part != "counts" or not self.context.graph.manifest.tables)

    def _classify_histories(self, x: Tensor, task: Task) -> tuple[Tensor, Tensor]:
        means = target_rows(task.train.labels, task.outputs).T @ unit(x)
        length = x.norm(dim=1).mean().clamp(min=1)
        return unit(means) / (TEMPERATURE * length), torch.zeros(task.outputs)

    def survey(self) -> Tensors:
        if self.on_history:
            return {}
        graph = self.context.graph
        if self.context.level == "graph":
            summaries = graph_summaries(graph, torch.arange(0, graph.graphs, graph.graphs // SAMPLE_GRAPHS + 1))
            std = summaries.std(0, correction=0)
            return {"centre": summaries.mean(0), "spread": torch.where(std > 1e-6, std, 1)}
        return fit_floor(self.context, self.config.propagation)

    @cached_property
    def _node_vectors(self) -> FeatureStore:
        return floor_rows(self.context, self.state, self.config.propagation)

    def prepare(self) -> list[str]:
        if not self.on_history:
            self._vectors(Items.none(self.context.level).tensor)
        return []

    def _vectors(self, items: Tensor) -> Tensor:
        if self.context.level == "graph":
            summaries = graph_summaries(self.context.graph, items).to(self.device)
            return (summaries - self.state["centre"]) / self.state["spread"]
        return self.context.vectors(self._node_vectors, items)

    def _fit_whole_graph(self, tasks: Sequence[Task]) -> list[Prompt]:
        batch = PaddedTasks.of(tasks, self.device)
        vectors = batch.gather(self._vectors(batch.items))
        if batch.regression:
            return affine_prompts(tasks, *fit_ridge(vectors, batch, penalty=1.0))
        sums = vectors.new_zeros(*batch.classes.shape, vectors.shape[2])
        sums.scatter_add_(1, batch.labels[..., None].expand_as(vectors), vectors)
        weight = unit(sums) / TEMPERATURE
        return affine_prompts(tasks, weight, torch.zeros_like(weight[..., 0]))

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        vectors = self._vectors(items)
        regression = len(prompts[0]["bias"]) == 1
        return affine_outputs(prompts, vectors if regression else unit(vectors))
