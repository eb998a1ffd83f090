"""Deep Graph Infomax."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig, items_of, keys_of
from distgp.sampling.batches import TreeBatch
from distgp.sampling.sampler import Sampler
from distgp.sampling.trees import TreeSamplerOutput

#: In each step the corrupted nodes share the features of this many nodes. The first layer then reads and multiplies
#: only those rows, and the corrupted view costs a fraction of the real one.
SHUFFLED_ROWS = 512


class Dgi(Objective[ObjectiveConfig]):
    """Tell real nodes from those with shuffled feature rows, by h_iᵀ W σ(mean h) (Veličković et al., ICLR 2019)."""

    FIXED_SHAPES = True
    DEFAULTS = {"activation": "prelu", "activate_last": True, "steps": 200}

    def build(self) -> None:
        self.bilinear = nn.Linear(self.encoder.width, self.encoder.width, bias=False)

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[TreeBatch, TreeBatch]:
        roots = draw.items(sampler.graph.nodes, sampler.graph.device)
        return _both_views(sampler, sampler.tree(roots, draw.key("trees")), draw)

    def sample_steps(self, sampler: Sampler, draws: Sequence[Draw]) -> Iterator[tuple[TreeBatch, TreeBatch]]:
        roots = items_of(draws, sampler.graph.nodes, sampler.graph.device)
        for tree, draw in zip(sampler.trees_of_steps(roots, keys_of(draws, "trees")), draws, strict=True):
            yield _both_views(sampler, tree, draw)

    def loss(self, batch: tuple[TreeBatch, TreeBatch]) -> Tensor:
        real = self.encoder(batch[0])
        wait = self.world.total_later(pad(real.sum(0).to(self.bilinear.weight.dtype), (0, 1), value=len(real)))
        shuffled = self.encoder(batch[1])  # while the sum and the count of all workers' rows are on their way
        total = wait()
        count = total[-1].detach()
        summary = self.bilinear(torch.sigmoid(total[:-1] / count))
        return (softplus(-(real @ summary)) + softplus(shuffled @ summary)).sum() / count


def _both_views(sampler: Sampler, tree: TreeSamplerOutput, draw: Draw) -> tuple[TreeBatch, TreeBatch]:
    """Return the trees with their real features, and with shuffled ones.

    The map v → (a·v + b) mod n shuffles the nodes alike on every worker. In a large graph, the shuffled nodes then
    share `SHUFFLED_ROWS` evenly spaced rows.
    """
    size = sampler.graph.nodes
    a = next(a for a in itertools.count(draw.key("a") % min(size, 2**30) + 2) if math.gcd(a, size) == 1)
    b = draw.key("b") % size
    count = min(size, SHUFFLED_ROWS)
    first = draw.key("rows") % math.ceil(size / count)
    shared = (first + torch.arange(count, device=sampler.graph.device) * size // count) % size
    shuffled = tree.with_table(sampler.rows(shared), lambda nodes: (nodes * a + b) % size % count)
    return sampler.attach(tree), shuffled
