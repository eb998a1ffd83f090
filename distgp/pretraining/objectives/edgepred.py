"""Edge prediction."""

import dataclasses

import torch
from torch import Tensor
from torch.nn.functional import softplus

from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.schedule import Draw
from distgp.sampling.batches import TreeBatch
from distgp.sampling.negatives import draw_linked, draw_unlinked
from distgp.sampling.sampler import Sampler
from distgp.sampling.trees import EdgeFilter


class EdgePred(Objective[ObjectiveConfig]):
    """Binary cross-entropy on h_u · h_v, for edges hidden from message passing and as many non-edges."""

    DEFAULTS = {"batch_size": 256, "steps": 200}

    def sample(self, sampler: Sampler, draw: Draw) -> TreeBatch:
        graph = sampler.graph
        # Every worker draws the whole batch's edges, because all must pass messages over the same graph.
        anchors = dataclasses.replace(draw, world=World()).items(graph.nodes, graph.device)
        linked, unlinked = draw_linked(graph, anchors, draw.key("a")), draw_unlinked(graph, anchors, draw.key("b"))
        triplets = torch.stack([anchors, linked, unlinked], 1)[(linked >= 0) & (unlinked >= 0)]
        hidden = EdgeFilter.hiding(triplets[:, :2], graph.nodes)
        return sampler.trees(triplets[draw.world.part(len(triplets))].T.flatten(), draw.key("trees"), hidden)

    def loss(self, batch: TreeBatch) -> Tensor:
        anchor, linked, unlinked = self.encoder(batch).float().tensor_split(3)
        return self.world.mean(softplus(torch.cat([-(anchor * linked).sum(1), (anchor * unlinked).sum(1)])))
