"""All experts of a batch of classifications side by side, and the traits by which the meta-learner judges them.

No trait depends on the order or the names of the classes, or on the units of an expert's scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from distgp.nn.features import unit
from distgp.ops.standardising import inverse_spread
from distgp.tasks.metrics import Evidence
from distgp.tuning.auto.mixture import Member, evidence_of, priors
from distgp.tuning.auto.prompt import MIN_SPREAD
from distgp.tuning.auto.view import Folds, Pool, family_of

#: An expert's behaviour on unlabelled items is measured on this many of them.
PROBES = 256
#: The factor on standardised scores at which their softmax is nearly a vote.
VOTE = 2.0
#: A lower bound on variances and shares whose logarithm is taken.
TINY = 1e-4


def centred(scores: Tensor) -> Tensor:
    """Return [..., classes, items] logits without their mean over the classes, which says nothing."""
    return scores - scores.mean(-2, keepdim=True)


def logit_spread(scores: Tensor) -> Tensor:
    """Return the typical standard deviation of an item's logits, for `centred` [..., classes, items] ones."""
    return scores.flatten(-2).norm(dim=-1) / (scores.shape[-1] * (scores.shape[-2] - 1)) ** 0.5


def directions(scores: Tensor) -> Tensor:
    """Return [..., classes, items] logits as unit vectors, whose products say how far two classifiers agree."""
    probed = scores[..., :PROBES]
    return unit((probed - probed.mean(-1, keepdim=True)).flatten(-2))


def decisiveness(scores: Tensor) -> Tensor:
    """Return [..., 6] traits of standardised [..., classes, items] logits: how clearly and how evenly they vote."""
    probed = scores[..., :PROBES]
    classes = probed.shape[-2]
    votes = (VOTE * probed).softmax(-2)
    shares = votes.mean(-1)
    top = probed.amax(-2)
    traits = [
        top.mean(-1) / math.log(classes) ** 0.5,
        top.std(-1, correction=0),
        votes.amax(-2).mean(-1),
        (shares * (classes * shares + TINY).log()).sum(-1),
        (classes * shares.amin(-1)).sqrt(),
        probed.mean(-1).square().mean(-1).sqrt(),
    ]
    return torch.stack(traits, -1)


@dataclass(frozen=True)
class Panel:
    """The experts of a batch. Their scores are `centred`, and scaled to a spread of 1 on the unlabelled items."""

    folds: Folds
    members: Sequence[Member]
    #: The [tasks, members] factors that have scaled the scores. An expert with constant scores has 0.
    scale: Tensor
    #: The [tasks, held out, classes, members] out-of-sample scores.
    held_out: Tensor
    #: The [tasks, members, classes, unlabelled] scores of the final fits.
    unlabelled: Tensor
    #: The [tasks, members, traits] measures of each expert by itself.
    own_traits: Tensor

    @staticmethod
    def of(folds: Folds, members: Sequence[Member]) -> "Panel":
        unlabelled = centred(torch.stack([member.expert.unlabelled_scores() for member in members], 1))
        spread = logit_spread(unlabelled)
        scale = inverse_spread(spread, MIN_SPREAD)
        unlabelled *= scale[..., None, None]
        held_out = centred(torch.stack([member.expert.out_of_sample for member in members], 3) * scale[:, None, None])
        ranks = torch.stack([_log_rank(member.expert.unlabelled) for member in members]).expand_as(spread)
        traits = [
            torch.stack([(spread + TINY).log() / 2, ranks / 2, _independence(unlabelled)], 2),
            decisiveness(unlabelled),
            successes(held_out, folds),
        ]
        return Panel(folds, members, scale, held_out, unlabelled, torch.cat(traits, 2))

    def select(self, chosen: list[int]) -> "Panel":
        """Return the panel of the members with these indices."""
        tensors = (self.scale[:, chosen], self.held_out[..., chosen], self.unlabelled[:, chosen])
        return Panel(self.folds, [self.members[n] for n in chosen], *tensors, self.own_traits[:, chosen])

    @property
    def labels(self) -> Tensor:
        """The [tasks, held out] classes of the held-out items."""
        return self.folds.labels[:, : self.folds.held_out]

    @cached_property
    def prior(self) -> Tensor:
        """The [tasks, members] shares that the views ask for, before any label is seen."""
        return priors(self.members, self.scale.device).expand_as(self.scale)

    @cached_property
    def evidence(self) -> list[Evidence]:
        return evidence_of(self.members, self.held_out, self.labels)

    def mixed(self, weights: Tensor) -> Tensor:
        """Return the [tasks, held out, classes] out-of-sample scores under [tasks, members] weights."""
        return (self.held_out * weights[:, None, None]).sum(3)

    def agreement(self) -> Tensor:
        """Return [tasks, members, 5] traits: each expert's prior, and how it agrees with the others.

        Experts of one family agree anyway, so some of the traits count only the strangers from other families.
        """
        families = [family_of(member.view) for member in self.members]
        codes = torch.tensor(list(map(families.index, families)), device=self.scale.device)
        is_stranger = codes != codes[:, None]
        vectors = directions(self.unlabelled)
        cosines = vectors @ vectors.mT
        with_all = (cosines * self.prior[:, None]).sum(2)
        of_strangers = is_stranger * self.prior[:, None]
        traits = [
            (self.prior + TINY).log() / 3 + 1,
            with_all / ((with_all * self.prior).sum(1, keepdim=True).clamp(min=TINY)).sqrt(),
            (cosines * of_strangers).sum(2) / of_strangers.sum(2).clamp(min=TINY),
            (cosines * is_stranger).amax(2),
            cosines.mean(2),
        ]
        return torch.stack(traits, 2)

    def task_traits(self, refine: bool) -> Tensor:
        """Return [tasks, 10] traits of the labels as a whole."""
        folds = self.folds
        logs = folds.sizes.log()
        deviations = logs.new_tensor([own.deviations for own in self.evidence])
        shared = [math.log(folds.outputs) / 2, folds.outputs == 2, folds.held_out / folds.size, refine]
        shared.append(folds.items.level == "edge")
        own = [logs.mean(1) / 2, logs.amin(1) / 2, logs.std(1), folds.sizes.amax(1) == folds.sizes.amin(1)]
        return torch.column_stack([logs.new_tensor(shared).expand(len(logs), -1), *own, deviations.asinh() / 2])


def standing(unlabelled: Tensor, mixed: Tensor, weights: Tensor) -> Tensor:
    """Return [tasks, members, 3] traits: each expert's weight, its spread, and how it agrees with the mixture."""
    probed = unlabelled[..., :PROBES].flatten(2)
    lengths = probed.norm(dim=2) + TINY
    cosines = (probed @ directions(mixed)[..., None])[..., 0] / lengths
    shares = weights / weights.sum(1, keepdim=True)
    return torch.stack([(shares + TINY).log() / 3 + 1, lengths / probed.shape[2] ** 0.5, cosines], 2)


def successes(held_out: Tensor, folds: Folds) -> Tensor:
    """Return [tasks, members, 4] traits of [tasks, held out, classes, members] scores, which are 0 without any."""
    labels = folds.labels[:, : folds.held_out, None, None]
    count = max(folds.held_out, 1)
    own = held_out.take_along_dim(labels, 2)[:, :, 0]
    votes = (VOTE * held_out).softmax(2).take_along_dim(labels, 2)[:, :, 0] - 1 / folds.outputs
    noise = (held_out.square().sum((1, 2)) / (count * folds.outputs) + TINY).sqrt()
    mean = own.sum(1) / count
    return torch.stack([mean.asinh(), votes.sum(1) / count, (mean * count**0.5 / noise).asinh() / 2, noise.asinh()], 2)


def _independence(unlabelled: Tensor) -> Tensor:
    """Return the log of the share of the classes' dimensions that [..., classes, items] scores really use."""
    probed = unlabelled[..., :PROBES]
    products = probed @ probed.mT / probed.shape[-1]
    rank = (products.diagonal(0, -2, -1).sum(-1).square() + TINY) / (products.square().sum((-2, -1)) + TINY)
    return (rank / (probed.shape[-2] - 1)).log()


def _log_rank(unlabelled: Tensor | Pool) -> Tensor:
    """Return the log of the number of directions in which a linear expert's vectors really vary, and else 0."""
    if not isinstance(unlabelled, Pool):
        return unlabelled.new_zeros(())
    variances, _ = unlabelled.spectrum
    return ((variances.sum().square() + TINY) / (variances.square().sum() + TINY)).log()
