"""GraphPrompt's link-prediction pretraining."""

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from distgp.nn.sparse import aggregate
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.objectives.edgepred import draw_triplets
from distgp.pretraining.schedule import Draw
from distgp.sampling.batches import SparsityPattern, TreeBatch
from distgp.sampling.sampler import Sampler

PAPER_ENCODER = {"encoder": "gin", "layers": 3, "hidden": 32, "norm": "batch", "concat": True, "activate_last": True}
PAPER_INPUTS = {"fanout": [-1, -1, -1], "svd": "off", "edge_features": False}
PAPER_TRAINING = {"temperature": 1.0, "lr": 1e-3, "weight_decay": 1e-5, "epochs": 200, "batch_size": 1024}


class GraphPromptConfig(ObjectiveConfig):
    temperature: PositiveFloat = 1.0
    #: δ: a context holds the nodes within this many hops.
    hops: int = Field(1, ge=0, le=8)
    #: Neighbours sampled per hop of a context; by default the first entry of `--fanout`.
    context: PositiveInt | None = None


class GraphPrompt(Objective[GraphPromptConfig]):
    """Linked nodes get more similar context subgraphs than unlinked ones (Liu et al., WWW 2023)."""

    Config = GraphPromptConfig
    DEFAULTS = {"batch_size": 128, "steps": 100}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_INPUTS | PAPER_TRAINING}

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[TreeBatch, SparsityPattern]:
        """The trees of all contexts' members, and what sums them into contexts: anchors', positives', negatives'."""
        centres = draw_triplets(sampler.graph, draw).flatten()
        fanout = [self.config.context or sampler.fanout[0]] * self.config.hops
        members, ptr = sampler.ego_nodes(centres, draw.key("context"), fanout)
        contexts = SparsityPattern(ptr, torch.arange(len(members), device=members.device), len(members))
        return sampler.trees(members, draw.key("trees")), contexts

    def loss(self, batch: tuple[TreeBatch, SparsityPattern]) -> Tensor:
        trees, contexts = batch
        anchor, positive, negative = aggregate(self.encoder(trees), None, contexts).tensor_split(3)
        margin = cosine_similarity(anchor, negative) - cosine_similarity(anchor, positive)
        return self.world.mean(softplus(margin / self.config.temperature))
