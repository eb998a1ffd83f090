"""A linear discriminant for two classes, which estimates from unlabelled items what few labels cannot show.

It uses the store's covariance. The vectors are centred on the store, so if a share π of it is in class 1, the classes'
means are −π δ and (1 − π) δ. Labels of the commoner class then say little of δ, and its best estimate is

    δ ∝ (1 − π) · S₁ − π · S₀,      with S the sum of a class's labelled vectors.

π is unknown, so δ is averaged over several values, each by how far its estimate stands out from noise.
"""

import torch
from torch import Tensor

from distgp.tuning.auto.view import Folds, Influence, Pool

#: What is added to the scatter of the labelled vectors in every direction, before it whitens them.
PENALTY = 1.0
#: The class shares π over which the discriminant averages.
SHARES = (0.03, 0.15, 0.3, 0.5, 0.7, 0.85, 0.97)
#: The factor that turns an estimate's squared length, in standard deviations of noise, into a log likelihood.
EVIDENCE = 0.5
#: The log prior, relative to each π, that the labels come from one corner of the store, so that no π fits.
CORNER_PRIOR = -1.0
#: A lower bound that avoids dividing by zero in a view where all items are equal.
MIN_NOISE = 1e-12


def discriminant(pool: Pool, folds: Folds, vectors: Tensor) -> Tensor:
    """Return the [fits, width + 1, 2] weights for the labelled items' vectors. The last row is the intercept."""
    whiten, sizes, sums, products, factors = _moments(pool, folds, vectors)
    weight = ((factors[..., None] * sums).sum(-2) * whiten) @ pool.spectrum[1].T
    # The boundary between the classes lies at (½ − π) δ, and the factors are in the ratio of −π to 1 − π.
    gap = ((products * factors[..., None, :]).sum(-1) / sizes).diff().clamp(min=0)
    threshold = gap * factors.sum(-1, keepdim=True) / (2 * factors.diff())
    line = torch.cat([weight, -threshold], -1)
    return torch.stack([-line, line], -2).mT


def discriminant_influence(pool: Pool, folds: Folds, vectors: Tensor, asked: Tensor) -> Influence:
    whiten, *_, factors = _moments(pool, folds, vectors)
    _, directions = pool.spectrum
    line = factors[-1, folds.labels]
    return Influence((asked @ directions * whiten.square()) @ (vectors @ directions).T, torch.stack([-line, line], 1))


def _moments(pool: Pool, folds: Folds, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the whitening factors, and each fit's class sizes, whitened class sums, their products and factors."""
    variances, directions = pool.spectrum
    whiten = (folds.size * variances + PENALTY).rsqrt()
    z = vectors @ (directions * whiten)
    members = folds.members()
    sizes = members.sum(-1)
    sums = (members.flatten(-3, -2) @ z).unflatten(-2, (-1, 2))
    # The products are [fits, 2, 2]. An item's product with itself says nothing of its class, so it is removed.
    products = sums @ sums.mT - (members * z.square().sum(-1)[..., None, None, :]).sum(-1).diag_embed()
    noise = (variances * whiten.square()).norm().clamp(min=MIN_NOISE)
    return whiten, sizes, sums, products, _class_factors(products / noise, sizes)


def _class_factors(products: Tensor, sizes: Tensor) -> Tensor:
    """Return the [fits, 2] factors on the class sums. For labels from a corner, δ is the difference of the means."""
    shares = products.new_tensor(SHARES)
    for_shares = torch.stack([-shares, 1 - shares], 1).expand(*sizes.shape[:-1], -1, -1)
    for_corner = (products.new_tensor([-1, 1]) / sizes)[..., None, :]
    factors = torch.cat([for_shares, for_corner], -2)
    factors = factors / (factors.square() @ sizes[..., None]).sqrt()  # Give all estimates the same noise.
    evidence = EVIDENCE * ((factors @ products) * factors).sum(-1)
    evidence[..., -1] = EVIDENCE * (products.diagonal(0, -2, -1) / sizes).sum(-1) + CORNER_PRIOR
    return (evidence.softmax(-1)[..., None] * factors).sum(-2)
