"""GraphMAE: rebuild masked features."""

import dataclasses
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor, nn

from distgp.nn.encoder import ENCODERS
from distgp.nn.features import unit
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig
from distgp.sampling import keys
from distgp.sampling.batches import Block, SparsityPattern, TreeBatch
from distgp.sampling.sampler import Sampler

#: A node without unmasked neighbours is first decoded as exactly zero, where the cosine's gradient has no bound.
NORM_EPS = 1e-4


class GraphMaeConfig(ObjectiveConfig):
    #: The share of nodes whose features are hidden.
    mask: float = Field(0.75, gt=0, lt=1)
    #: γ in (1 − cos)^γ.
    power: float = Field(2.0, ge=1)


@dataclass(frozen=True)
class GraphMaeBatch:
    #: The trees of the masked nodes' unmasked neighbours. All other embeddings are zeroed, so they are not computed.
    trees: TreeBatch
    #: Which rows of `trees.x` the token replaces.
    mask: Tensor
    #: The decoder's edges, from a table of one zero row and then the trees' roots.
    block: Block
    features: Tensor


class GraphMae(Objective[GraphMaeConfig]):
    """Minimise the mean of (1 − cos(x̂, x))^γ over masked nodes (Hou et al., KDD 2022).

    One further layer, of the same type as the encoder's, decodes x̂.
    """

    Config = GraphMaeConfig
    DEFAULTS = {"activation": "prelu", "activate_last": True, "steps": 200}

    def build(self) -> None:
        encoder = self.encoder
        self.token = nn.Parameter(torch.zeros(encoder.width_in))
        layer = ENCODERS[encoder.config.encoder]
        self.decoder = layer(encoder.width, encoder.width_in, encoder.edge_width, encoder.config)

    def sample(self, sampler: Sampler, draw: Draw) -> GraphMaeBatch:
        def masked(nodes: Tensor) -> Tensor:
            return keys.uniform(draw.key("mask"), nodes) < self.config.mask

        graph = sampler.graph
        nodes = draw.items(graph.nodes, graph.device)
        hop = sampler.tree(nodes[masked(nodes)], draw.key(), fanout=sampler.fanout[:1])
        block = hop.blocks[0]
        assert block.own is not None
        visible = ~masked(block.pattern.col)
        trees = sampler.trees(block.pattern.col[visible], draw.key("trees"), compact=True)
        assert trees.nodes is not None
        pattern = SparsityPattern(block.pattern.ptr, visible.cumsum(0).where(visible, 0), len(trees.roots) + 1)
        decoder_block = dataclasses.replace(block, pattern=pattern, own=torch.zeros_like(block.own))
        return GraphMaeBatch(trees, masked(trees.nodes), decoder_block, sampler.x.take(block.own))

    def loss(self, batch: GraphMaeBatch) -> Tensor:
        h = self.encoder(batch.trees.with_features(torch.where(batch.mask[:, None], self.token, batch.trees.x)))
        decoded = self.decoder(nn.functional.pad(h, (0, 0, 1, 0)), batch.block).float()
        direction = decoded * (decoded.square().sum(1, keepdim=True) + NORM_EPS).rsqrt()
        return self.world.mean((1 - (direction * unit(batch.features)).sum(1)).clamp(min=0) ** self.config.power)
