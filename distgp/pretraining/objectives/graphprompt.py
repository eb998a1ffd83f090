"""GraphPrompt's link-prediction pretraining."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from distgp.ops.products import aggregate
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig, starting_as_floor
from distgp.pretraining.objectives.edgepred import draw_triplets
from distgp.sampling.batches import SparsityPattern, TreeBatch
from distgp.sampling.sampler import Sampler

PAPER_ENCODER = {"encoder": "gin", "layers": 3, "hidden": 32, "norm": "batch", "concat": True, "activate_last": True}
PAPER_INPUTS = {"fanout": [-1, -1, -1], "svd": "off", "edge_features": False}
PAPER_TRAINING = {"temperature": 1.0, "lr": 1e-3, "weight_decay": 1e-5, "epochs": 200, "batch_size": 1024}


class GraphPromptConfig(ObjectiveConfig):
    #: τ. At the paper's 1 the loss never levels off, and goes on merging whole communities.
    temperature: PositiveFloat = 0.3
    #: δ: a context holds the nodes within this many hops.
    hops: int = Field(1, ge=0, le=8)
    #: Neighbours sampled per hop of a context. None takes the first entry of `--fanout`.
    context: PositiveInt | None = 4


def link_loss(anchor: Tensor, linked: Tensor, unlinked: Tensor, temperature: float) -> Tensor:
    """Return the [n] losses −ln softmax(cos(s_v, s_a) / τ, cos(s_v, s_b) / τ)_a, from [n, width] s_v, s_a and s_b."""
    margin = cosine_similarity(anchor, unlinked) - cosine_similarity(anchor, linked)
    return softplus(margin / temperature)


class GraphPrompt(Objective[GraphPromptConfig]):
    """Linked nodes get more similar context subgraphs than unlinked ones (Liu et al., WWW 2023).

    s_x = Σ h_v over the nodes within δ hops of x. L_pre is the mean of `link_loss` over triplets (v, a, b).
    """

    Config = GraphPromptConfig
    EXACT_FIRST_LAYER = True
    DEFAULTS = {"batch_size": 128, "steps": 100}
    PLAIN = {"temperature": 1.0, "context": None}
    IMPLIED = {"fanout": {"context": None}}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_INPUTS | PAPER_TRAINING}

    @classmethod
    def floor_defaults(cls, collection: bool) -> dict[str, Any]:
        return starting_as_floor(collection) | {"batch_size": 256}

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[TreeBatch, SparsityPattern]:
        """Return the trees of the contexts' members, and the [3n, members] pattern that sums them to s_v, s_a, s_b."""
        centres = draw_triplets(sampler.graph, draw).flatten()
        fanout = [self.config.context or sampler.fanout[0]] * self.config.hops
        members, ptr = sampler.ego_nodes(centres, draw.key("context"), fanout)
        contexts = SparsityPattern(ptr, torch.arange(len(members), device=members.device), len(members))
        return sampler.trees(members, draw.key("trees")), contexts

    def loss(self, batch: tuple[TreeBatch, SparsityPattern]) -> Tensor:
        trees, contexts = batch
        h = self.encoder(trees)
        anchor, linked, unlinked = aggregate(h, None, contexts).tensor_split(3)
        return self.world.mean(link_loss(anchor, linked, unlinked, self.config.temperature))
