"""A small network from a candidate's features to its log odds of being a link that the index was not shown."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn import optim
from distgp.ops import csr
from distgp.sampling import keys
from distgp.tuning.links.index import FEATURES, LinkIndex
from distgp.tuning.links.recency import RECENT_POPULARITY

#: The network and its training. The weight decay is strong, because a small graph has few links to learn from.
HIDDEN = 32
STEPS = 600
LEARNING_RATE = 0.02
WEIGHT_DECAY = 0.3
#: Of one step.
LINKS_PER_BATCH = 256
OTHERS_PER_BATCH = 1792
#: With fewer hidden links than this the network is not trained, and these weights and this bias stand.
MIN_LINKS = 100
PRIOR = {name: 1.5 for name in FEATURES if name.endswith("_relative")} | {"target_links": 0.1, RECENT_POPULARITY: 1.0}
PRIOR_BIAS = -5.0
#: Besides its candidates, a source shows so many random targets, so that any pair gets a fair score.
RANDOM_TARGETS = 16
#: A feature with less spread than this is constant.
MIN_SPREAD = 1e-4


@dataclass(frozen=True)
class Candidates:
    features: Tensor
    is_link: Tensor
    #: The log of how many pairs that are no links each one of its sort stands for.
    offset: Tensor


def examples(
    index: LinkIndex, hidden: csr_array, sources: np.ndarray, rng: np.random.Generator
) -> Iterator[Candidates]:
    """The sources' candidates, and beyond those, all their `hidden` links and some random targets."""
    targets = index.popular
    for block in index.blocks(sources):
        rows = np.arange(len(block.sources)).repeat(RANDOM_TARGETS)
        random = csr.from_pairs(np.stack([rows, rng.choice(targets, len(rows))], 1), block.taken.shape)
        candidates = block.candidates(0)
        pattern = csr.largest(candidates + random + hidden[block.sources], hidden.shape[1], block.taken)
        is_drawn = csr.values_at(candidates, pattern) == 0
        offset = math.log(max(len(targets) / RANDOM_TARGETS, 1)) * torch.from_numpy(is_drawn)
        is_link = csr.values_at(hidden[block.sources], pattern) > 0
        yield Candidates(block.features(pattern), torch.from_numpy(is_link), offset)


def link_logits(weights: Tensors, features: Tensor) -> Tensor:
    x = (features - weights["mean"]) * weights["scale"]
    hidden = torch.nn.functional.silu(torch.addmm(weights["hidden_bias"], x, weights["hidden"]))
    return hidden @ weights["output"] + x @ weights["linear"] + weights["bias"]


def fit_ranker(parts: list[Candidates], seed: int, names: Sequence[str] = FEATURES) -> Tensors:
    generator = keys.generator(seed, "link ranker")
    weights = {
        "hidden": torch.randn(len(names), HIDDEN, generator=generator) / len(names) ** 0.5,
        "hidden_bias": torch.zeros(HIDDEN),
        "output": torch.zeros(HIDDEN),
        "linear": torch.tensor([PRIOR.get(name, 0.0) for name in names]),
        "bias": torch.tensor(PRIOR_BIAS),
    }
    is_link = torch.cat([torch.zeros(0, dtype=torch.bool), *(part.is_link for part in parts)])
    links = is_link.nonzero()[:, 0]
    others = (~is_link).nonzero()[:, 0]
    if min(len(links), len(others)) < MIN_LINKS:
        return weights | {"mean": torch.zeros(len(names)), "scale": torch.ones(len(names))}
    features = torch.cat([part.features for part in parts]).contiguous()
    spread, mean = torch.std_mean(features, 0)
    standardiser = {"mean": mean, "scale": torch.where(spread > MIN_SPREAD, 1 / spread, 0)}
    weights["linear"] *= spread
    # Batches hold more links than the data, which this offset makes up for.
    oversampling = math.log(LINKS_PER_BATCH / len(links) * len(others) / OTHERS_PER_BATCH)
    offset = torch.cat([part.offset for part in parts]) + oversampling
    decayed = [tensor.requires_grad_() for name, tensor in weights.items() if name != "bias"]
    groups = [{"params": decayed}, {"params": [weights["bias"].requires_grad_()], "weight_decay": 0.0}]
    optimiser = optim.adamw(groups, LEARNING_RATE, WEIGHT_DECAY)
    for step in range(STEPS):
        for group in optimiser.param_groups:
            group["lr"] = LEARNING_RATE * (1 - step / STEPS)
        sizes = ((links, LINKS_PER_BATCH), (others, OTHERS_PER_BATCH))
        batch = torch.cat([rows[torch.randint(len(rows), (size,), generator=generator)] for rows, size in sizes])
        logits = link_logits(weights | standardiser, features[batch]) + offset[batch]
        optim.minimise(optimiser, torch.nn.functional.binary_cross_entropy_with_logits(logits, is_link[batch].float()))
    return {name: tensor.detach() for name, tensor in weights.items()} | standardiser
