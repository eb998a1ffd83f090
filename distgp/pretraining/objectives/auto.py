"""The default pretraining: contrast between the two ends of short random walks."""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from distgp.nn.features import unit
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.schedule import Draw
from distgp.sampling import keys
from distgp.sampling.base import EdgeFilter
from distgp.sampling.batches import TreeBatch, to_device
from distgp.sampling.negatives import draw_linked
from distgp.sampling.sampler import Sampler


class AutoConfig(ObjectiveConfig):
    temperature: PositiveFloat = 0.5
    #: Steps from a root to its partner; with 0, the partner is a second view of the root.
    walk: int = Field(3, ge=0, le=64)
    #: The shares of edges and of feature columns that each view loses.
    drop_edges: float = Field(0.5, ge=0, lt=1)
    mask_features: float = Field(0.6, ge=0, lt=1)


class Auto(Objective[AutoConfig]):
    """Each root must pick the end of its own walk from those of the whole batch, and each end its root.

    With M_ij = cos(f(root i), f(end j)) / τ, the loss is the mean of CE(M, diagonal) and CE(Mᵀ, diagonal). There is no
    projection head, so it shapes the very cosines that tuning reads. Collections are treated as one large graph.
    """

    Config = AutoConfig
    DEFAULTS = {"activation": "elu", "batch_size": 256, "lr": 2e-3, "steps": 300}

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[TreeBatch, TreeBatch]:
        roots = ends = draw.items(sampler.graph.nodes, sampler.graph.device)
        for step in range(self.config.walk):
            linked = draw_linked(sampler.graph, ends, draw.key(f"walk {step}"))
            ends = torch.where(linked >= 0, linked, ends)
        return self._view(sampler, roots, draw.key("roots")), self._view(sampler, ends, draw.key("ends"))

    def _view(self, sampler: Sampler, nodes: Tensor, key: int) -> TreeBatch:
        edges = EdgeFilter.dropping(self.config.drop_edges, keys.subkey(key, "edges"))
        batch = sampler.trees(nodes, key, edges, compact=True)
        order = torch.randperm(sampler.x.width, generator=keys.generator(key, "columns"))
        mask = (order >= int(self.config.mask_features * len(order))).float()
        return batch.with_features(batch.x * to_device(mask / mask.mean(), batch.x.device))

    def loss(self, batch: tuple[TreeBatch, TreeBatch]) -> Tensor:
        roots, ends = (unit(self.encoder(view)) for view in batch)
        return (self._info_nce(roots, ends) + self._info_nce(ends, roots)) / 2

    def _info_nce(self, anchors: Tensor, positives: Tensor) -> Tensor:
        gathered, offset = self.world.gather(positives)
        labels = torch.arange(offset, offset + len(anchors), device=anchors.device)
        return self.world.mean(cross_entropy(anchors @ gathered.T / self.config.temperature, labels, reduction="none"))
