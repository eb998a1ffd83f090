"""The batches, heads and losses of the methods that contrast whole graphs."""

from typing import Any, Literal, TypeVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from distgp.nn.features import Normaliser, unit
from distgp.ops.products import pool
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import GRAPH_LOSS_SCALE, Draw, Objective, ObjectiveConfig, starting_as_floor
from distgp.sampling.batches import GraphBatch
from distgp.sampling.sampler import Sampler

#: The encoder and schedule with which the All in One paper runs GraphCL and SimGRACE.
PAPER_ENCODER = {"encoder": "gcn", "layers": 2, "hidden": 100, "svd": 100}
PAPER_TRAINING = {"temperature": 0.1, "batch_size": 10, "lr": 0.01, "weight_decay": 1e-5, "steps": 2000}

#: The head before the loss: the papers' two layers, none at all, or `NormalisedSums`.
Projection = Literal["mlp", "none", "normalise"]


def draw_graphs(sampler: Sampler, draw: Draw, hops: int | None = None) -> GraphBatch:
    """Return this worker's graphs for a step: whole graphs of a collection, or else ego subgraphs of up to `hops`."""
    graph = sampler.graph
    if graph.graphs:
        return sampler.graphs(draw.items(graph.graphs, graph.device))
    return sampler.egos(draw.items(graph.nodes, graph.device), draw.key("egos"), sampler.fanout[:hops])


def graph_ids(batch: GraphBatch) -> Tensor:
    """Return for each row an id of its graph that is the same in any batch: the centre, or else the first node."""
    rows = batch.ptr[:-1] if batch.roots is None else batch.roots[:, 0]
    return batch.nodes.index_select(0, rows.index_select(0, batch.graph))


class NormalisedSums(nn.Module):
    """A head that normalises [graphs, width] sums as a tuner would, by the statistics of the global batch."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def forward(self, sums: Tensor) -> Tensor:
        return Normaliser.fit(self.world.gather(sums)[0], sums=True)(sums)


def projection(kind: Projection, width: int, world: World) -> nn.Module:
    """Return the head between the [graphs, width] pooled embeddings and the loss."""
    if kind == "mlp":
        return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    return NormalisedSums(world) if kind == "normalise" else nn.Identity()


def contrast_from_floor(collection: bool) -> dict[str, Any]:
    """Return the settings under which a contrastive method starts as the floor.

    They use no learned head, which would learn in the encoder's place.
    """
    shared = starting_as_floor(collection, GRAPH_LOSS_SCALE)
    if collection:
        return shared | {"projection": "normalise", "batch_size": 64}
    return shared | {"batch_size": 128, "fanout": [5]}


def _row_loss(z: Tensor, gathered: Tensor, offset: int, temperature: float) -> Tensor:
    logits = (z @ gathered.T).float() / temperature
    if len(gathered) < 2:
        return logits.sum() * 0
    columns = torch.arange(len(gathered), device=z.device)
    positive = columns[offset : offset + len(z), None] == columns
    return (logits.masked_fill(positive, -torch.inf).logsumexp(1) - (logits * positive).sum(1)).sum() / len(gathered)


def row_loss(world: World, z: Tensor, other: Tensor, temperature: float) -> Tensor:
    """Return this worker's share of L_row = mean_i [−M_ii + ln Σ_{j≠i} exp M_ij], with M_ij = cos(z_i, other_j) / τ.

    j runs over all workers' graphs. A global batch of one has no negative: its loss and gradient are zero.
    """
    return _row_loss(unit(z.float()), *world.gather(unit(other.float())), temperature)


def symmetric_loss(world: World, z: Tensor, other: Tensor, temperature: float, count: int | None = None) -> Tensor:
    """Return this worker's share of (L_row + L_col) / 2, where L_col is the `row_loss` of Mᵀ.

    `count` is the number of all workers' graphs, if it is known.
    """
    own = unit(torch.stack([z, other], 1).float())
    gathered, offset = world.gather(own, count)
    rows, columns = (_row_loss(own[:, view], gathered[:, 1 - view], offset, temperature) for view in range(2))
    return (rows + columns) / 2


class ContrastConfig(ObjectiveConfig):
    temperature: PositiveFloat = 0.1
    pooling: Literal["mean", "sum"] = "mean"
    projection: Projection = "mlp"


C = TypeVar("C", bound=ContrastConfig)


class GraphContrast(Objective[C]):
    """The base of the methods that contrast the pooled embeddings of two views of a graph."""

    DRAWS_GRAPHS = True
    DEFAULTS = {"batch_size": 128, "steps": 100}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_TRAINING}

    def build(self) -> None:
        self.projection = projection(self.config.projection, self.encoder.width, self.world)

    def project(self, h: Tensor, batch: GraphBatch) -> Tensor:
        """Map [nodes, width] embeddings to the [graphs, width] vectors z that the loss compares."""
        return self.projection(pool(h, batch.ptr, self.config.pooling))
