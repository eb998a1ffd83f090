"""Weigh experts by their out-of-sample scores (Wolpert, 1992; Breiman, 1996), starting from a prior.

The weights w > 0 minimise

    loss(Σ_e w_e · scores_e) + strength · Σ_e (w_e − prior_e · log w_e)

which is convex, and gives w = prior without labels. The penalty is that of a Gamma prior, so it is additive: two
copies of an expert that share its prior get the same total weight as the original. Many similar experts therefore
cannot outvote a different one.

Every tensor may have a leading axis of tasks. Each task then takes the same steps as it would alone.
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


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[..., None])[..., 0]


def weigh_classifiers(scores: Tensor, labels: Tensor, prior: Tensor, strength: float) -> Tensor:
    """Return the [experts] weights for [n, classes, experts] logits and [n] labels, under the cross-entropy loss."""
    of_labels = scores.take_along_dim(labels[..., None, None], -2).sum((-3, -2))
    scores = scores.transpose(-3, -2).contiguous()  # A softmax is slow along a short last axis.

    def logits(weights: Tensor) -> Tensor:
        return _times(scores.flatten(-3, -2), weights).view(scores.shape[:-1])

    def loss(weights: Tensor) -> Tensor:
        return logits(weights).logsumexp(-2).sum(-1) - (of_labels * weights).sum(-1)

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits(weights).softmax(-2)[..., None]
        expected = (probabilities * scores).sum(-3, keepdim=True)
        weighted = (scores - expected).mul_(probabilities.sqrt()).flatten(-3, -2)
        return expected.sum((-3, -2)) - of_labels, weighted.mT @ weighted

    return _minimise(loss, derivatives, prior, strength)


def weigh_regressors(predictions: Tensor, values: Tensor, prior: Tensor, strength: float) -> Tensor:
    """Return the [experts] weights for [n, experts] predictions of [n] standardised values, under squared error.

    The best expert's error is taken as the variance of the noise.
    """
    noise = (predictions - values[..., None]).square().mean(-2).amin(-1, keepdim=True).clamp(min=MIN_NOISE)
    hessian = predictions.mT @ predictions / noise[..., None]

    def loss(weights: Tensor) -> Tensor:
        return ((_times(predictions, weights) - values).square() / (2 * noise)).sum(-1)

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        return _times(predictions.mT, _times(predictions, weights) - values) / noise, hessian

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
        return loss(weights) + (strength * (weights - prior * weights.log())).sum(-1)

    weights = prior
    value = objective(weights)
    is_moving = torch.ones_like(value, dtype=torch.bool)
    for _ in range(MAX_STEPS):
        gradient, hessian = derivatives(weights)
        gradient = gradient + strength * (1 - prior / weights)
        # The second term is the curvature in log w. It keeps a weight that is pushed down from overshooting zero.
        curvature = torch.maximum(strength * prior / weights.square(), gradient / weights)
        step = torch.linalg.solve(hessian.double() + curvature.double().diag_embed(), gradient.double()).float()
        is_trying = is_moving = is_moving & ((gradient * step).sum(-1) >= TOLERANCE)
        if not is_moving.any():
            break
        for halvings in range(MAX_HALVINGS):
            proposal = torch.maximum(weights - step / 2**halvings, MAX_SHRINK * weights)
            is_better = is_trying & ((proposed := objective(proposal)) < value)
            weights = proposal.where(is_better[..., None], weights)
            value = proposed.where(is_better, value)
            if not (is_trying := is_trying & ~is_better).any():
                break
        is_moving = is_moving & ~is_trying
    return weights
