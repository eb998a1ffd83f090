"""Deep Graph Infomax."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.schedule import Draw
from distgp.sampling.batches import TreeBatch
from distgp.sampling.sampler import Sampler


class Dgi(Objective[ObjectiveConfig]):
    """Tell real nodes from those with shuffled feature rows, by h_iᵀ W σ(mean h) (Veličković et al., ICLR 2019)."""

    DEFAULTS = {"activation": "prelu", "activate_last": True, "steps": 200}

    def build(self) -> None:
        self.bilinear = nn.Linear(self.encoder.width, self.encoder.width, bias=False)

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[TreeBatch, TreeBatch]:
        size = sampler.graph.nodes
        tree = sampler.tree(draw.items(size, sampler.graph.device), draw.key("trees"))
        # v → (a·v + b) mod n shuffles the rows without copying any, and alike on every worker.
        a = next(a for a in itertools.count(draw.key("a") % min(size, 2**30) + 2) if math.gcd(a, size) == 1)
        b = draw.key("b") % size
        return sampler.attach(tree), sampler.attach(tree, remap=lambda nodes: (nodes * a + b) % size)

    def loss(self, batch: tuple[TreeBatch, TreeBatch]) -> Tensor:
        real = self.encoder(batch[0])
        wait = self.world.total_later(pad(real.sum(0).to(self.bilinear.weight.dtype), (0, 1), value=len(real)))
        shuffled = self.encoder(batch[1])  # while the sum and the count of all workers' rows are on their way
        total = wait()
        count = total[-1].detach()
        summary = self.bilinear(torch.sigmoid(total[:-1] / count))
        return (softplus(-(real @ summary)) + softplus(shuffled @ summary)).sum() / count
