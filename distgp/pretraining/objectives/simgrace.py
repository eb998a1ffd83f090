"""SimGRACE: contrast without augmenting the data."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from distgp.nn.sparse import pool
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.objectives.contrast import draw_graphs, projection, row_loss
from distgp.pretraining.objectives.graphcl import PAPER_ENCODER, PAPER_TRAINING
from distgp.pretraining.schedule import Draw
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch
from distgp.sampling.sampler import Sampler


class SimGraceConfig(ObjectiveConfig):
    temperature: PositiveFloat = 0.1
    pooling: Literal["mean", "sum"] = "mean"
    #: The noise on each of the encoder's tensors, as a share of that tensor's standard deviation.
    noise: NonNegativeFloat = 0.1


class SimGrace(Objective[SimGraceConfig]):
    """A graph must pick its own embedding under a noisy copy of the encoder (Xia et al., WWW 2022)."""

    Config = SimGraceConfig
    DRAWS_GRAPHS = True
    DEFAULTS = {"batch_size": 128, "steps": 100}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_TRAINING}

    def build(self) -> None:
        self.projection = projection(self.encoder.width)

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[GraphBatch, int]:
        return draw_graphs(sampler, draw), draw.key("noise")

    def noisy_state(self, key: int) -> dict[str, Tensor]:
        """The copy's tensors. It has buffers of its own, so that it leaves the batch statistics alone."""
        generator = keys.generator(key)
        state = {name: buffer.clone() for name, buffer in self.encoder.named_buffers()}
        for name, weight in self.encoder.named_parameters():
            noise = torch.randn(weight.shape, generator=generator).to(weight.device)
            state[name] = weight + self.config.noise * weight.std(correction=0) * noise
        return state

    def loss(self, batch: tuple[GraphBatch, int]) -> Tensor:
        graphs, key = batch
        z = self.projection(pool(self.encoder(graphs), graphs.ptr, self.config.pooling))
        with torch.no_grad():
            noisy = torch.func.functional_call(self.encoder, self.noisy_state(key), (graphs,))
            other = self.projection(pool(noisy, graphs.ptr, self.config.pooling))
        return row_loss(self.world, z, other, self.config.temperature)
