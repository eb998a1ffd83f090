"""Weigh experts by their out-of-sample scores (Wolpert, 1992; Breiman, 1996), starting from a prior.

The weights w > 0 minimise

    loss(Σ_e w_e · scores_e) + strength · Σ_e (w_e − prior_e · log w_e)

which is convex, and gives w = prior without labels. The penalty is that of a Gamma prior, so it is additive: two
copies of an expert that share its prior get the same total weight as the original. Many similar experts therefore
cannot outvote a different one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

#: Newton's method stops once a step would gain less than this, in nats.
TOLERANCE = 1e-2
MAX_STEPS = 50
MAX_HALVINGS = 10
#: One step shrinks a weight at most to this share, which keeps it positive.
MAX_SHRINK = 0.1
#: The least noise that a regression assumes, as a share of its variance. Without it an exact fit would divide by zero.
MIN_NOISE = 1e-3


def weigh_classifiers(scores: Tensor, labels: Tensor, prior: Tensor, strength: float) -> Tensor:
    """Return the [experts] weights for [n, classes, experts] logits and [n] labels, under the cross-entropy loss."""

    def loss(weights: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(scores @ weights, labels, reduction="sum")

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = (scores @ weights).softmax(1)[..., None]
        centred = scores - (probabilities * scores).sum(1, keepdim=True)
        gradient = -centred[torch.arange(len(labels), device=labels.device), labels].sum(0)
        weighted = centred.mul_(probabilities.sqrt()).flatten(0, 1)
        return gradient, weighted.T @ weighted

    return _minimise(loss, derivatives, prior, strength)


def weigh_regressors(predictions: Tensor, values: Tensor, prior: Tensor, strength: float) -> Tensor:
    """Return the [experts] weights for [n, experts] predictions of [n] standardised values, under squared error.

    The best expert's error is taken as the variance of the noise.
    """
    noise = (predictions - values[:, None]).square().mean(0).min().clamp(min=MIN_NOISE)

    def loss(weights: Tensor) -> Tensor:
        return (predictions @ weights - values).square().sum() / (2 * noise)

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        return predictions.T @ (predictions @ weights - values) / noise, predictions.T @ predictions / noise

    return _minimise(loss, derivatives, prior, strength)


def weigh_rankers(positives: Tensor, others: Tensor, prior: Tensor, strength: float) -> Tensor:
    """Return the [experts] weights for the [n, experts] scores of positives and [m, experts] scores of random items.

    The loss is the cross-entropy of a softmax that picks each positive from among itself and the random items.
    """

    def loss(weights: Tensor) -> Tensor:
        return torch.nn.functional.softplus((others @ weights).logsumexp(0) - positives @ weights).sum()

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        scores = others @ weights
        missed = torch.sigmoid(scores.logsumexp(0) - positives @ weights)
        chances = scores.softmax(0)
        mean = chances @ others
        gaps = mean - positives
        among_others = (others - mean) * (missed.sum() * chances).sqrt()[:, None]
        weighted = torch.cat([among_others, gaps * (missed * (1 - missed)).sqrt()[:, None]])
        return missed @ gaps, weighted.T @ weighted

    return _minimise(loss, derivatives, prior, strength)


def _minimise(
    loss: Callable[[Tensor], Tensor],
    derivatives: Callable[[Tensor], tuple[Tensor, Tensor]],
    prior: Tensor,
    strength: float,
) -> Tensor:
    """Minimise the penalised loss by Newton's method. `derivatives` returns the loss's gradient and Hessian."""

    def objective(weights: Tensor) -> Tensor:
        return loss(weights) + strength * (weights - prior * weights.log()).sum()

    weights = prior
    value = objective(weights)
    for _ in range(MAX_STEPS):
        gradient, hessian = derivatives(weights)
        gradient = gradient + strength * (1 - prior / weights)
        # The second term is the curvature in log w. It keeps a weight that is pushed down from overshooting zero.
        curvature = torch.maximum(strength * prior / weights.square(), gradient / weights)
        step = torch.linalg.solve(hessian.double() + curvature.double().diag(), gradient.double()).float()
        if gradient @ step < TOLERANCE:
            break
        for halvings in range(MAX_HALVINGS):
            proposal = torch.maximum(weights - step / 2**halvings, MAX_SHRINK * weights)
            if (proposed := objective(proposal)) < value:
                break
        else:
            break
        weights = proposal
        value = proposed
    return weights
