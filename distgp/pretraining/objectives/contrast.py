"""What the methods that contrast whole graphs share."""

from typing import Literal, TypeVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from distgp.nn.features import unit
from distgp.nn.sparse import pool
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.schedule import Draw
from distgp.sampling.batches import GraphBatch
from distgp.sampling.sampler import Sampler

#: The encoder and schedule with which the All in One paper runs GraphCL and SimGRACE.
PAPER_ENCODER = {"encoder": "gcn", "layers": 2, "hidden": 100, "svd": 100}
PAPER_TRAINING = {"temperature": 0.1, "batch_size": 10, "lr": 0.01, "weight_decay": 1e-5, "steps": 2000}


def draw_graphs(sampler: Sampler, draw: Draw, hops: int | None = None) -> GraphBatch:
    """This worker's graphs for a step: whole ones of a collection, or else egos within the fan-out and `hops`."""
    graph = sampler.graph
    if graph.graphs:
        return sampler.graphs(draw.items(graph.graphs, graph.device))
    return sampler.egos(draw.items(graph.nodes, graph.device), draw.key("egos"), sampler.fanout[:hops])


def graph_ids(batch: GraphBatch) -> Tensor:
    """[rows] an id of each row's graph that is the same in any batch: its centre, or else its first node."""
    rows = batch.ptr[:-1] if batch.roots is None else batch.roots[:, 0]
    return batch.nodes.index_select(0, rows.index_select(0, batch.graph))


def projection(width: int) -> nn.Module:
    """The two-layer head between a pooled embedding and the loss."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def row_loss(world: World, z: Tensor, other: Tensor, temperature: float) -> Tensor:
    """This worker's share of L_row = mean_i [−M_ii + ln Σ_{j≠i} exp M_ij], with M_ij = cos(z_i, other_j) / τ.

    j runs over all workers' graphs. A global batch of one has no negative: its loss and gradient are zero.
    """
    gathered, offset = world.gather(unit(other.float()))
    logits = (unit(z.float()) @ gathered.T).float() / temperature
    if len(gathered) < 2:
        return logits.sum() * 0
    columns = torch.arange(len(gathered), device=z.device)
    positive = columns[offset : offset + len(z), None] == columns
    return (logits.masked_fill(positive, -torch.inf).logsumexp(1) - (logits * positive).sum(1)).sum() / len(gathered)


def symmetric_loss(world: World, z: Tensor, other: Tensor, temperature: float) -> Tensor:
    """This worker's share of (L_row + L_col) / 2, where L_col is L_row of Mᵀ."""
    return (row_loss(world, z, other, temperature) + row_loss(world, other, z, temperature)) / 2


class ContrastConfig(ObjectiveConfig):
    temperature: PositiveFloat = 0.1
    pooling: Literal["mean", "sum"] = "mean"


C = TypeVar("C", bound=ContrastConfig)


class GraphContrast(Objective[C]):
    DRAWS_GRAPHS = True
    DEFAULTS = {"batch_size": 128, "steps": 100}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_TRAINING}

    def build(self) -> None:
        self.projection = projection(self.encoder.width)

    def project(self, h: Tensor, batch: GraphBatch) -> Tensor:
        return self.projection(pool(h, batch.ptr, self.config.pooling))
