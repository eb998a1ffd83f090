"""Mix the experts of a batch of classifications: weigh them, refine them on unlabelled items, and calibrate them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from distgp.ops.stacking import weigh_classifiers
from distgp.ops.standardising import inverse_spread
from distgp.tasks.metrics import Evidence
from distgp.tuning.auto.linear import PROTOTYPES, pulled
from distgp.tuning.auto.mixture import CONFIDENCE_STRENGTH, Member, Mixture, evidence_of, priors, pruned, signals
from distgp.tuning.auto.prompt import MIN_SPREAD
from distgp.tuning.auto.view import Folds

#: The prior standard deviation of an item's logits over the classes.
CONFIDENCE = 1.2
#: The strength of the prior on the experts' weights, which `Folds.prior_strength` scales.
STRENGTH = 2.0
#: Held-out labels may overrule an expert that needs no labels only if they are of this share of the classes. Otherwise
#: a view could win by favouring the few classes that have several labels.
MIN_HELD_OUT_CLASSES = 0.75
#: The rounds in which unlabelled items move the prototypes, and the factor on the logits that pseudo-label them.
ROUNDS = 2
SHARPNESS = 3.0
#: The share that a prototype of one label takes from unlabelled items. With `PULL_LABELS` more labels, it takes half.
PULL = 0.8
PULL_LABELS = 30
#: The smallest mean share for which refining is worth its cost.
MIN_PULL = 0.1
#: Labels count as deliberately balanced if no class has this many times the labels of another.
BALANCED = 1.5
#: The estimate of class shares: its rounds of EM; the labels per class at which it is half trusted; and its smoothing,
#: as a fraction of an even share, which bounds the correction.
SHARE_ROUNDS = 5
SHARE_LABELS = 0.7
SHARE_SMOOTHING = 0.1
#: The size of the largest class at which the labels' class shares are half trusted. Fewer must not overrule the views.
LARGEST_CLASS_LABELS = 10
#: In the estimate of a task's accuracy, its confidence on unlabelled items counts as much as this many labels.
CONFIDENCE_LABELS = 25


@dataclass(frozen=True)
class Panel:
    """The experts of a batch of classifications."""

    folds: Folds
    members: Sequence[Member]
    #: The [tasks, members] factors that bring the experts' logits to a spread of 1 on the unlabelled items.
    scale: Tensor

    @staticmethod
    def of(folds: Folds, members: Sequence[Member]) -> "Panel":
        return Panel(folds, members, torch.stack([_logit_scale(one.expert.unlabelled) for one in members], 1))

    def select(self, chosen: list[int]) -> "Panel":
        """Return the panel of the members with these indices."""
        return Panel(self.folds, [self.members[n] for n in chosen], self.scale[:, chosen])

    @cached_property
    def held_out(self) -> Tensor:
        """The scaled [tasks, held out, classes, members] out-of-sample scores."""
        return torch.stack([one.expert.out_of_sample for one in self.members], 3) * self.scale[:, None, None]

    @property
    def labels(self) -> Tensor:
        """The [tasks, held out] classes of the held-out items."""
        return self.folds.labels[:, : self.folds.held_out]

    @cached_property
    def evidence(self) -> list[Evidence]:
        return evidence_of(self.members, self.held_out, self.labels)

    def mixed(self, weights: Tensor) -> Tensor:
        """Return the [tasks, held out, classes] out-of-sample scores under [tasks, members] weights."""
        return (self.held_out * weights[:, None, None]).sum(3)

    def weighed(self) -> Mixture:
        """Weigh the experts out of sample. The log of the labels' class shares is one more expert, and is the bias."""
        folds = self.folds
        log_shares = _log_shares(folds)
        prior = CONFIDENCE * priors(self.members, self.scale.device).expand_as(self.scale)
        needs_no_labels = any(member.expert.signal for member in self.members)
        if not folds.held_out or (needs_no_labels and (folds.sizes > 1).float().mean() < MIN_HELD_OUT_CLASSES):
            return Mixture(self.members, pruned(prior), self.scale, log_shares)
        offset = log_shares[:, None].expand(-1, folds.held_out, -1)
        one = torch.ones_like(prior[:, :1])
        scores = torch.cat([self.held_out, offset[..., None]], 3)
        weights = weigh_classifiers(scores, self.labels, torch.cat([prior, one], 1), STRENGTH * folds.prior_strength)
        weights, offset_weight = pruned(weights[:, :-1]), weights[:, -1:]
        # The prior has held the weights' sum back too, so the confidence is fitted again by itself.
        scores = torch.stack([self.mixed(weights), offset_weight[..., None] * offset], 3)
        factors = weigh_classifiers(scores, self.labels, one.expand(-1, 2), CONFIDENCE_STRENGTH)
        return Mixture(self.members, factors[:, :1] * weights, self.scale, factors[:, 1:] * offset_weight * log_shares)

    def shrunk(self, mixture: Mixture) -> Mixture:
        """Shrink a mixture towards the labels' class shares, by the probability that the labels are noise."""
        if not self.folds.held_out:
            return mixture
        signal = self.scale.new_tensor(signals(self.members, self.evidence))[:, None]
        return replace(
            mixture, weights=signal * mixture.weights, bias=_log_shares(self.folds).lerp(mixture.bias, signal)
        )

    def expected_accuracy(self, mixture: Mixture, probabilities: Tensor) -> Tensor:
        """Estimate each task's accuracy, given its [tasks, classes, unlabelled] probabilities."""
        hits = (self.mixed(mixture.weights) + mixture.bias[:, None]).argmax(2) == self.labels
        confidence = probabilities.amax(1).mean(1)
        return (hits.sum(1) + CONFIDENCE_LABELS * confidence) / (hits.shape[1] + CONFIDENCE_LABELS)


def _logit_scale(logits: Tensor) -> Tensor:
    """Return the inverse of the typical standard deviation of an item's logits, or 0 if they are constant.

    The logits are [tasks, classes, items].
    """
    _, classes, items = logits.shape
    spread = (logits - logits.mean(1, keepdim=True)).flatten(1).norm(dim=1) / (items * (classes - 1)) ** 0.5
    return inverse_spread(spread, MIN_SPREAD)


def _log_shares(folds: Folds) -> Tensor:
    trust = 1 / (1 + (LARGEST_CLASS_LABELS / folds.sizes.amax(1, keepdim=True)) ** 2)
    return trust * (folds.sizes.log() - folds.sizes.log().mean(1, keepdim=True))


def refined(mixture: Mixture, folds: Folds) -> Mixture:
    """Refine a mixture by self-training. It pseudo-labels the unlabelled items, and the prototypes move to them."""
    pull = PULL * PULL_LABELS / (PULL_LABELS + folds.sizes - 1)
    pull *= pull.mean(1, keepdim=True) >= MIN_PULL
    if not pull.any():
        return mixture
    moved = mixture
    for _ in range(ROUNDS):
        soft_labels = (SHARPNESS * (moved.unlabelled + mixture.bias[..., None])).softmax(1)
        members = [
            one._replace(expert=pulled(one.expert, soft_labels, pull)) if one.expert.name == PROTOTYPES else one
            for one in mixture.members
        ]
        moved = replace(mixture, members=members)
    # Prototypes that have moved to the items score them higher, which is no reason for more confidence.
    growth = _logit_scale(mixture.unlabelled) / _logit_scale(moved.unlabelled)
    return replace(moved, weights=moved.weights / growth.nan_to_num(1, 1).clamp(min=1)[:, None])


def with_class_shares(mixture: Mixture, folds: Folds) -> Mixture:
    """Estimate the class shares on the unlabelled items by EM, where the labels are balanced and so cannot show them.

    Unbalanced labels are taken to be a random sample, whose shares the bias already reflects.
    """
    sizes = folds.sizes
    per_class = folds.size / folds.outputs
    trust = per_class / (per_class + SHARE_LABELS)
    smoothing = SHARE_SMOOTHING / folds.outputs
    shift = torch.zeros_like(sizes)
    for _ in range(SHARE_ROUNDS):
        shares = (mixture.unlabelled + (mixture.bias + shift)[..., None]).softmax(1).mean(2)
        shift = trust * ((shares + smoothing) / (sizes / folds.size + smoothing)).log()
    is_balanced = sizes.amax(1, keepdim=True) < BALANCED * sizes.amin(1, keepdim=True)
    return replace(mixture, bias=mixture.bias + is_balanced * shift)
