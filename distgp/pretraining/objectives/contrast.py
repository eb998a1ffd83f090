"""What the methods that contrast whole graphs share: the batch, the projection and the loss."""

import torch
from torch import Tensor, nn

from distgp.nn.features import unit
from distgp.pretraining.collectives import World
from distgp.pretraining.schedule import Draw
from distgp.sampling.batches import GraphBatch
from distgp.sampling.sampler import Sampler


def draw_graphs(sampler: Sampler, draw: Draw, hops: int | None = None) -> GraphBatch:
    """This worker's graphs for a step: whole ones of a collection, or else egos within the fan-out and `hops`."""
    graph = sampler.graph
    if graph.graphs:
        return sampler.graphs(draw.items(graph.graphs, graph.device))
    return sampler.egos(draw.items(graph.nodes, graph.device), draw.key("egos"), sampler.fanout[:hops])


def owners(batch: GraphBatch) -> Tensor:
    """[rows] a number for each row's graph that is the same in any batch, to hash with `batch.nodes`."""
    named = batch.ptr[:-1].index_select(0, batch.graph) if batch.roots is None else batch.roots[batch.graph, 0]
    return batch.nodes.index_select(0, named)


def projection(width: int) -> nn.Module:
    """The two-layer head between a pooled embedding and the loss."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def row_loss(world: World, z: Tensor, other: Tensor, temperature: float) -> Tensor:
    """This worker's share of L_row = mean_i [−M_ii + ln Σ_{j≠i} exp M_ij], with M_ij = cos(z_i, other_j) / τ.

    j runs over all workers' graphs. A global batch of one has no negative: its loss and gradient are zero.
    """
    everyone, first = world.gather(unit(other.float()))
    scores = (unit(z.float()) @ everyone.T).float() / temperature
    if len(everyone) < 2:
        return scores.sum() * 0
    rows, columns = (torch.arange(count, device=z.device) for count in scores.shape)
    own = rows[:, None] + first == columns
    return (scores.masked_fill(own, -torch.inf).logsumexp(1) - (scores * own).sum(1)).sum() / len(everyone)


def symmetric_loss(world: World, z: Tensor, other: Tensor, temperature: float) -> Tensor:
    """This worker's share of (L_row + L_col) / 2, where L_col is L_row of Mᵀ."""
    return (row_loss(world, z, other, temperature) + row_loss(world, other, z, temperature)) / 2
