"""GraphMAE: rebuild masked features."""

import dataclasses
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor, nn

from distgp.nn.encoder import ENCODERS
from distgp.nn.features import unit
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.schedule import Draw
from distgp.sampling import keys
from distgp.sampling.batches import Block, SparsityPattern, TreeBatch
from distgp.sampling.sampler import Sampler
from distgp.sampling.trees import sample_tree


class GraphMaeConfig(ObjectiveConfig):
    #: The share of nodes whose features are hidden.
    mask: float = Field(0.75, gt=0, lt=1)
    #: γ in (1 − cos)^γ.
    power: float = Field(2.0, ge=1)


@dataclass(frozen=True)
class Masked:
    #: Rooted at the masked nodes' unmasked neighbours: all other embeddings are zeroed, so none is computed.
    trees: TreeBatch
    #: Which rows of `trees.x` the token replaces.
    hidden: Tensor
    #: The decoder's edges, from a table of one zero row and then the trees' roots.
    block: Block
    features: Tensor


class GraphMae(Objective[GraphMaeConfig]):
    """mean (1 − cos(x̂, x))^γ over masked nodes; one layer of the encoder's kind decodes x̂ (Hou et al., KDD 2022)."""

    Config = GraphMaeConfig
    DEFAULTS = {"activation": "prelu", "activate_last": True, "steps": 200}

    def build(self) -> None:
        encoder = self.encoder
        self.token = nn.Parameter(torch.zeros(encoder.width_in))
        layer = ENCODERS[encoder.config.encoder]
        self.decoder = layer(encoder.width, encoder.width_in, encoder.edge_width, encoder.config)

    def sample(self, sampler: Sampler, draw: Draw) -> Masked:
        def masked(nodes: Tensor) -> Tensor:
            return keys.uniform(draw.key("mask"), nodes) < self.config.mask

        graph = sampler.graph
        nodes = draw.items(graph.nodes, graph.device)
        hop = sample_tree(graph.topology, nodes[masked(nodes)], sampler.fanout[:1], draw.key(), keyed=sampler.keyed)
        block = hop.blocks[0]
        assert block.own is not None
        shown = ~masked(block.pattern.col)
        trees = sampler.trees(block.pattern.col[shown], draw.key("trees"), compact=True)
        assert trees.nodes is not None
        pattern = SparsityPattern(block.pattern.ptr, shown.cumsum(0) * shown, len(trees.roots) + 1)
        decoding = dataclasses.replace(block, pattern=pattern, own=torch.zeros_like(block.own))
        return Masked(trees, masked(trees.nodes), decoding, sampler.x.take(block.own))

    def loss(self, batch: Masked) -> Tensor:
        h = self.encoder(batch.trees.with_features(torch.where(batch.hidden[:, None], self.token, batch.trees.x)))
        rebuilt = self.decoder(nn.functional.pad(h, (0, 0, 1, 0)), batch.block).float()
        # A node without unmasked neighbours starts out as exactly zero, where the cosine's gradient has no bound.
        direction = rebuilt * (rebuilt.square().sum(1, keepdim=True) + 1e-4).rsqrt()
        return self.world.mean((1 - (direction * unit(batch.features)).sum(1)).clamp(min=0) ** self.config.power)
