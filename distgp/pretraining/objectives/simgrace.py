"""SimGRACE: contrast without augmenting the data."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from distgp.pretraining.objectives.base import Draw
from distgp.pretraining.objectives.contrast import ContrastConfig, GraphContrast, draw_graphs, row_loss
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch
from distgp.sampling.sampler import Sampler


class SimGraceConfig(ContrastConfig):
    #: The noise on each of the encoder's tensors, as a share of that tensor's standard deviation.
    noise: NonNegativeFloat = 0.1


class SimGrace(GraphContrast[SimGraceConfig]):
    """A graph must pick its own embedding under a noisy copy of the encoder (Xia et al., WWW 2022)."""

    Config = SimGraceConfig

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[GraphBatch, int]:
        return draw_graphs(sampler, draw), draw.key("noise")

    def noisy_state(self, key: int) -> dict[str, Tensor]:
        """Return the tensors of the noisy copy. Its buffers are clones, to leave the batch statistics alone."""
        generator = keys.generator(key)
        state = {name: buffer.clone() for name, buffer in self.encoder.named_buffers()}
        for name, weight in self.encoder.named_parameters():
            noise = torch.randn(weight.shape, generator=generator).to(weight.device)
            state[name] = weight + self.config.noise * weight.std(correction=0) * noise
        return state

    def loss(self, batch: tuple[GraphBatch, int]) -> Tensor:
        graphs, key = batch
        z = self.project(self.encoder(graphs), graphs)
        with torch.no_grad():
            h = torch.func.functional_call(self.encoder, self.noisy_state(key), (graphs,))
            perturbed = self.project(h, graphs)
        return row_loss(self.world, z, perturbed, self.config.temperature)
