"""Pretraining by edge prediction."""

import dataclasses

import torch
from torch import Tensor
from torch.nn.functional import softplus

from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig
from distgp.sampling.batches import TreeBatch
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler, draw_linked, draw_unlinked
from distgp.sampling.trees import EdgeFilter


def draw_triplets(graph: Graph, draw: Draw) -> Tensor:
    """Return [3, n] ids: the step's nodes, and a neighbour and a non-neighbour of each node that has both."""
    anchors = draw.items(graph.nodes, graph.device)
    positives = draw_linked(graph, anchors, draw.key("a"))
    negatives = draw_unlinked(graph, anchors, draw.key("b"))
    return torch.stack([anchors, positives, negatives])[:, (positives >= 0) & (negatives >= 0)]


class EdgePred(Objective[ObjectiveConfig]):
    """Binary cross-entropy on h_u · h_v, for edges hidden from message passing and as many non-edges."""

    DEFAULTS = {"batch_size": 256, "steps": 200}

    def sample(self, sampler: Sampler, draw: Draw) -> TreeBatch:
        # Every worker draws the whole batch's edges, because all must pass messages over the same graph.
        triplets = draw_triplets(sampler.graph, dataclasses.replace(draw, world=World()))
        hidden = EdgeFilter.hiding(triplets[:2].T, sampler.graph.nodes)
        return sampler.trees(triplets[:, draw.world.part(triplets.shape[1])].flatten(), draw.key("trees"), hidden)

    def loss(self, batch: TreeBatch) -> Tensor:
        anchor, positive, negative = self.encoder(batch).float().tensor_split(3)
        return self.world.mean(softplus(torch.cat([-(anchor * positive).sum(1), (anchor * negative).sum(1)])))
