"""A linear discriminant for two classes, which takes from the store what few labels cannot tell.

Its covariance is the store's. And the vectors are centred on the store, so if a share π of it is in class 1, the
classes' means are −π δ and (1 − π) δ. Labels of the commoner class then say little of δ, and its best estimate is

    δ ∝ (1 − π) · S₁ − π · S₀,      with S the sum of a class's labelled vectors.

π is unknown, so δ is averaged over several values, each by how far its estimate stands out from noise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.tuning.methods.auto.folds import Folds
from distgp.tuning.methods.auto.views.base import Influence

#: The values of π.
SHARES = (0.03, 0.15, 0.3, 0.5, 0.7, 0.85, 0.97)
#: Turns an estimate's squared length, in standard deviations of noise, into a log likelihood.
EVIDENCE = 0.5
#: Beside each π, the log prior of labels that come from one corner of the store, where no π fits.
CORNER_PRIOR = -1.0
#: Added to the covariance times the number of labels, for vectors of length 1.
PENALTY = 1.0
#: A view in which all items are equal must not divide by zero.
MIN_NOISE = 1e-12


@dataclass(frozen=True)
class Discriminant:
    #: The eigenvalues and eigenvectors of the store's covariance.
    variances: Tensor
    directions: Tensor

    @staticmethod
    def of(unlabelled: Tensor) -> "Discriminant":
        variances, directions = torch.linalg.eigh(unlabelled.T @ unlabelled / len(unlabelled))
        return Discriminant(variances.clamp(min=0), directions)

    def _moments(self, folds: Folds, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """What whitens the directions; and each fit's classes' sizes, whitened sums, their products, and factors."""
        whiten = (len(vectors) * self.variances + PENALTY).rsqrt()
        z = vectors @ self.directions * whiten
        members = folds.used[:, None] * folds.targets().T  # [fits, 2, labels]
        sizes = members.sum(2)
        sums = members @ z
        # [fits, 2, 2]. An item's product with itself says nothing of its class, so it is taken out.
        products = sums @ sums.mT - (members @ z.square().sum(1)).diag_embed()
        noise = (self.variances * whiten.square()).norm().clamp(min=MIN_NOISE)
        return whiten, sizes, sums, products, _class_factors(products / noise, sizes)

    def influence(self, folds: Folds, vectors: Tensor, asked: Tensor) -> Influence:
        whiten, *_, factors = self._moments(folds, vectors)
        likeness = (asked @ self.directions * whiten.square()) @ (vectors @ self.directions).T
        line = factors[-1, folds.labels]
        return Influence(likeness, torch.stack([-line, line], 1))

    def fit(self, folds: Folds, vectors: Tensor) -> Tensor:
        """[fits, width + 1, 2] weights, whose last row is the intercept, from the labelled items' vectors."""
        whiten, sizes, sums, products, factors = self._moments(folds, vectors)
        weight = ((factors[:, None] @ sums)[:, 0] * whiten) @ self.directions.T
        # The classes part at (½ − π) δ, and the factors are in the ratio of −π to 1 − π.
        gap = ((products @ factors[..., None])[..., 0] / sizes).diff().clamp(min=0)
        threshold = gap * factors.sum(1, keepdim=True) / (2 * factors.diff())
        line = torch.cat([weight, -threshold], 1)
        return torch.stack([-line, line], 2)


def _class_factors(products: Tensor, sizes: Tensor) -> Tensor:
    """[fits, 2]: what multiplies each class's sum. For labels from a corner, δ is the difference of their means."""
    shares = products.new_tensor(SHARES)
    for_shares = torch.stack([-shares, 1 - shares], 1).expand(len(sizes), -1, -1)
    for_corner = (products.new_tensor([-1, 1]) / sizes)[:, None]
    factors = torch.cat([for_shares, for_corner], 1)
    factors = factors / (factors.square() @ sizes[..., None]).sqrt()  # so that all have the same noise
    evidence = EVIDENCE * ((factors @ products) * factors).sum(2)
    evidence[:, -1] = EVIDENCE * (products.diagonal(0, 1, 2) / sizes).sum(1) + CORNER_PRIOR
    return (evidence.softmax(1)[:, None] @ factors)[:, 0]
