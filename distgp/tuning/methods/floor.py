"""The floor: what a user gets with no training at all. Every score is printed beside it."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from distgp.io.tensors import Tensors
from distgp.nn.features import FeatureMap, deviation, fit_wide_columns, signed_log, top_directions, unit
from distgp.nn.inference import pool_graphs
from distgp.nn.inputs import MAX_DEGREE, RESTART, STEPS
from distgp.ops.derived import MappedRows
from distgp.ops.pagerank import PropagatedRows
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig
from distgp.tuning.methods.linear import affine_outputs, affine_prompts, fit_ridge

SVD_WIDTH = 100
#: Summaries are standardised on at most this many graphs.
SAMPLE_GRAPHS = 100_000
#: Turns cosines into probabilities; it changes no predicted class.
TEMPERATURE = 0.1


class FloorConfig(TunerConfig):
    #: Steps of propagation; 0 uses each node's own features alone.
    propagation: int = STEPS


def graph_summaries(graph: Graph, graphs: Tensor) -> Tensor:
    """Per graph, the signed log1p of: its summed features and one-hot degrees, and its node and edge counts."""

    def degree_counts(graph: Graph, start: int, stop: int) -> Tensor:
        degree = graph.topology.degree[start:stop].long()
        degrees = one_hot(degree.clamp(max=MAX_DEGREE), MAX_DEGREE + 1)
        return torch.column_stack([degrees, torch.ones_like(degree), degree]).float()

    arrays = (graph.features, graph.derive("degree counts", MAX_DEGREE + 3, degree_counts))
    return signed_log(torch.cat([pool_graphs(graph, rows, graphs.to(graph.device)) for rows in arrays], 1))


class Floor(Tuner[FloorConfig]):
    """The nearest class mean by cosine, or ridge regression, on vectors that need no training.

    Nodes: unit-length rows, SVD to 100, ten steps of z ← 0.9 Âz + 0.1 x, then normalise, centre, normalise.
    Edges: the mean of both ends. Graphs: `graph_summaries`, standardised.
    """

    Config = FloorConfig
    REGRESSION = True
    NEEDS_MODEL = False
    COST = 2e-5

    def survey(self) -> Tensors:
        graph = self.context.graph
        if self.context.level == "graph":
            summaries = graph_summaries(graph, torch.arange(0, graph.graphs, graph.graphs // SAMPLE_GRAPHS + 1))
            std = summaries.std(0, correction=0)
            return {"centre": summaries.mean(0), "spread": torch.where(std > 1e-6, std, 1)}
        mapping = {"unit": torch.ones(())}
        if graph.features.width > SVD_WIDTH:
            mapping |= fit_wide_columns([graph])
            mapping["basis"] = top_directions([graph], FeatureMap(mapping), SVD_WIDTH)[0]
        z = self._smoothed(mapping)
        sums = torch.stack([unit(z.span(*span)).sum(0) for span in graph.spans(z.width)])
        return mapping | {"centre": sums.sum(0) / graph.nodes}

    def _smoothed(self, state: Tensors) -> FeatureStore:
        graph = self.context.graph
        x = FeatureMap({name: tensor.cpu() for name, tensor in state.items() if name != "centre"}).lazy_rows(graph)
        steps = self.config.propagation
        return self.context.keep(PropagatedRows(graph, x, steps, RESTART) if steps else x)

    @cached_property
    def _node_vectors(self) -> FeatureStore:
        z = self._smoothed(self.state)
        centre = self.state["centre"]
        recipe = ["floor", centre.tolist()]
        return MappedRows(self.context.graph, recipe, z.width, lambda rows: unit(deviation(unit(rows), centre)), z)

    def prepare(self) -> list[str]:
        self._vectors(torch.zeros((1, 2) if self.context.level == "edge" else 1, dtype=torch.long))
        return []

    def _vectors(self, items: Tensor) -> Tensor:
        if self.context.level == "graph":
            summaries = graph_summaries(self.context.graph, items).to(self.device)
            return (summaries - self.state["centre"]) / self.state["spread"]
        return self.context.vectors(self._node_vectors, items)

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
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
