"""The default pretraining: a node's own features must find the neighbourhood of a node that it is linked to."""

import math
from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from distgp.nn.features import unit
from distgp.pretraining.objectives.base import CHANCE, Objective, ObjectiveConfig
from distgp.pretraining.schedule import Draw
from distgp.sampling import keys
from distgp.sampling.base import EdgeFilter
from distgp.sampling.batches import TreeBatch, to_device
from distgp.sampling.graph import Graph
from distgp.sampling.negatives import draw_linked
from distgp.sampling.sampler import Sampler


class AutoConfig(ObjectiveConfig):
    temperature: PositiveFloat = 0.7
    #: Steps from a root to its partner; with 0, the partner is a second view of the root.
    walk: int = Field(1, ge=0, le=64)
    #: The shares of edges and of feature columns that each view loses.
    drop_edges: float = Field(0.5, ge=0, lt=1)
    mask_features: float = Field(0.3, ge=0, lt=1)
    #: Whether a root is encoded without its neighbours. Otherwise the two views overlap, and can be matched by that.
    root_alone: bool = True


class Auto(Objective[AutoConfig]):
    """Each root must pick the end of its own walk from those of the whole batch, and each end its root.

    With M_ij = cos(f(root i), f(end j)) / τ, the loss is the mean of CE(M, diagonal) and CE(Mᵀ, diagonal). There is no
    projection head, so it shapes the very cosines that tuning reads. Collections are treated as one large graph.
    """

    Config = AutoConfig
    DEFAULTS = {"activation": "elu", "batch_size": 256, "lr": 2e-3, "steps": 300}
    PRESETS = {"walks": {"root_alone": False, "walk": 3, "mask_features": 0.6, "temperature": 0.5, "steps": 300}}

    @classmethod
    def defaults_for(cls, graphs: list[Graph]) -> dict[str, Any]:
        """Training adds nothing to the other views of whole graphs, or of nodes without features."""
        is_useful = any(not graph.graphs and graph.manifest.node_features.origin != "degree" for graph in graphs)
        return {} if is_useful else {"steps": 0}

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[Tensor | TreeBatch, TreeBatch]:
        roots = ends = draw.items(sampler.graph.nodes, sampler.graph.device)
        for step in range(self.config.walk):
            linked = draw_linked(sampler.graph, ends, draw.key(f"walk {step}"))
            ends = torch.where(linked >= 0, linked, ends)
        if self.config.root_alone:
            x = to_device(sampler.x.take(roots), sampler.device)
            return self._masked(x, draw.key("roots")), self._view(sampler, ends, draw.key("ends"))
        return self._view(sampler, roots, draw.key("roots")), self._view(sampler, ends, draw.key("ends"))

    def _view(self, sampler: Sampler, nodes: Tensor, key: int) -> TreeBatch:
        edges = EdgeFilter.dropping(self.config.drop_edges, keys.subkey(key, "edges"))
        batch = sampler.trees(nodes, key, edges, compact=True)
        return batch.with_features(self._masked(batch.x, key))

    def _masked(self, x: Tensor, key: int) -> Tensor:
        order = torch.randperm(x.shape[1], generator=keys.generator(key, "columns"))
        mask = (order >= int(self.config.mask_features * len(order))).float()
        return x * to_device(mask / mask.mean(), x.device)

    def loss(self, batch: tuple[Tensor | TreeBatch, TreeBatch]) -> Tensor:
        root_view, end_view = batch
        roots = unit(self.encoder.alone(root_view) if isinstance(root_view, Tensor) else self.encoder(root_view))
        ends = unit(self.encoder(end_view))
        return (self._info_nce(roots, ends) + self._info_nce(ends, roots)) / 2

    def _info_nce(self, anchors: Tensor, positives: Tensor) -> Tensor:
        gathered, offset = self.world.gather(positives)
        self.logs[CHANCE] = torch.tensor(math.log(len(gathered)))
        labels = torch.arange(offset, offset + len(anchors), device=anchors.device)
        return self.world.mean(cross_entropy(anchors @ gathered.T / self.config.temperature, labels, reduction="none"))
