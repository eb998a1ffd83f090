"""Fit one task of the default tuner: weigh its experts out of sample, refine them, and calibrate the result.

`fit_task` handles classes and values. `fit_ranking` handles tasks with only positives. A ranking's score is the log of
how much more often a positive looks like the item than a random item does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from distgp.ops.stacking import weigh_classifiers, weigh_rankers, weigh_regressors
from distgp.ops.standardising import fit_standardiser, inverse_spread
from distgp.representation.items import POOL
from distgp.tasks.items import Items
from distgp.tasks.metrics import Evidence, evidence_of_experts
from distgp.tasks.task import Task
from distgp.tuning.auto.names import NamesView
from distgp.tuning.auto.prompt import (
    ELSEWHERE,
    HERE,
    MIN_SPREAD,
    NEGLIGIBLE,
    RANKING,
    Member,
    is_portable,
    prompt_tensors,
    weight_notes,
)
from distgp.tuning.auto.view import MAX_SCORES, Expert, Folds, Ranker, View, strength_growth
from distgp.tuning.base import ValidatedPrompt

#: The fewest unlabelled items on which experts are standardised and refined. Only tasks of many classes get so few.
MIN_POOL = 64
#: The prior standard deviation of an item's logits over the classes.
CONFIDENCE = 1.2
#: The strength of the prior on the experts' weights, which `Folds.prior_strength` scales.
STRENGTH = 2.0
REGRESSION_STRENGTH = 2.0
#: Held-out labels may overrule trusted names only if they are of this share of the classes. Otherwise a view could win
#: by favouring the few classes that have several labels.
MIN_HELD_OUT_CLASSES = 0.75
#: The strength of the prior on the overall confidence. That is a single number, so a weak prior is enough.
CONFIDENCE_STRENGTH = 1.0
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
#: The strength of the prior on a ranking's weights, which `strength_growth` scales.
RANKING_STRENGTH = 3.0
#: The number of random items in a ranking's evidence. With this many, only the number of positives limits it.
EVIDENCE_ITEMS = 512


@dataclass(frozen=True)
class _Member:
    """An expert in a mixture, with its view."""

    view: View
    expert: Expert
    #: The factor on the expert's scores that makes the weights of different experts comparable.
    scale: Tensor


@dataclass(frozen=True)
class _Mixture:
    """A weighted sum of experts, plus a bias."""

    members: list[_Member]
    #: The [members] weights and the [outputs] bias.
    weights: Tensor
    bias: Tensor

    @property
    def factors(self) -> Tensor:
        return self.weights * torch.stack([member.scale for member in self.members])

    def out_of_sample(self) -> Tensor:
        """Return the [held out, outputs] scores of the held-out items, without the bias."""
        return torch.stack([member.expert.out_of_sample for member in self.members], 2) @ self.factors

    def unlabelled(self) -> Tensor:
        """Return the [unlabelled, outputs] scores of the unlabelled items, without the bias."""
        return torch.tensordot(self.factors, torch.stack([member.expert.unlabelled.T for member in self.members]), 1).T

    def probabilities(self) -> Tensor:
        """Return the [unlabelled, classes] probabilities of the unlabelled items."""
        return _softmax(self.unlabelled() + self.bias)

    def pruned(self) -> "_Mixture":
        kept = self.weights >= NEGLIGIBLE * self.weights.sum()
        return _Mixture(list(compress(self.members, kept.tolist())), self.weights[kept], self.bias)

    def saved(self) -> list[Member]:
        parts = zip(self.members, self.weights, self.factors, strict=True)
        return [Member(member.view, member.expert, weight, factor) for member, weight, factor in parts]


def fit_task(task: Task, views: Sequence[View], sample: Items, refine: bool, device: torch.device) -> ValidatedPrompt:
    """Fit a classification or a regression, and return its prompt.

    Args:
        task: The task.
        views: The views whose experts are mixed.
        sample: Unlabelled items, on which the experts' scores are standardised.
        refine: Whether those items also move the prototypes and set the class shares.
        device: Where to compute.
    """
    labels = task.train.labels.to(device)
    unlabelled = sample[: max(MIN_POOL, min(POOL, MAX_SCORES // task.outputs))]
    if task.classes is None:
        return _fit_regression(task, labels, views, unlabelled)
    folds = Folds.of(task.train.about, labels, task.outputs)
    members = [
        _Member(view, expert, _logit_scale(expert.unlabelled))
        for view in views
        for expert in view.fit(folds, unlabelled)
    ]
    mixture = _weigh_classes(members, folds)
    mixtures = {HERE: mixture}
    if not all(member.view.portable for member in mixture.members):
        mixtures[ELSEWHERE] = _weigh_classes([member for member in members if member.view.portable], folds)
    if refine:
        mixtures[HERE] = _with_class_shares(_refined(mixture, folds), folds)
    evidence = _evidence(members, folds)
    if folds.held_out:
        signal = _signal(evidence, [(member.view, member.expert) for member in members])
        mixtures = {name: _shrunk_to_shares(one, folds, signal) for name, one in mixtures.items()}
    notes = {
        "unlabelled_items": len(unlabelled) * refine,
        "expected_accuracy": _expected_accuracy(mixtures[HERE], folds),
    }
    prompt = _prompt(mixtures, members, folds, views, notes, evidence)
    return replace(prompt, shares=mixtures[HERE].probabilities().mean(0).tolist()) if refine else prompt


def _fit_regression(task: Task, values: Tensor, views: Sequence[View], unlabelled: Items) -> ValidatedPrompt:
    """Fit a regression. The experts learn standardised values, and their `scale` restores the original units."""
    spread, mean = torch.std_mean(values.double(), correction=0)
    folds = Folds.of(task.train.about, ((values - mean) / spread.clamp(min=torch.finfo(values.dtype).tiny)).float(), 1)
    members = [_Member(view, expert, spread.float()) for view in views for expert in view.fit(folds, unlabelled)]

    def weigh(members: list[_Member]) -> _Mixture:
        weights = _prior(members)
        if folds.held_out:
            predictions = torch.cat([member.expert.out_of_sample for member in members], 1)
            strength = REGRESSION_STRENGTH * folds.prior_strength
            weights = weigh_regressors(predictions, folds.labels[: folds.held_out], weights, strength)
        return _Mixture(members, weights, mean.float()[None]).pruned()

    mixtures = {HERE: weigh(members)}
    if not all(member.view.portable for member in mixtures[HERE].members):
        mixtures[ELSEWHERE] = weigh([member for member in members if member.view.portable])
    return _prompt(mixtures, members, folds, views, {"unlabelled_items": 0}, _evidence(members, folds))


def _prior(members: Sequence[_Member]) -> Tensor:
    prior = members[0].scale.new_tensor([member.view.prior * member.expert.share for member in members])
    return prior / prior.sum()


def _evidence(members: Sequence[_Member], folds: Folds) -> Evidence:
    members = [member for member in members if member.view.is_evidence]
    if not (folds.held_out and members):
        return Evidence()
    scores = torch.stack([member.expert.out_of_sample * member.scale for member in members], 2)
    return evidence_of_experts(scores, folds.labels[: folds.held_out], _prior(members))


def _signal(evidence: Evidence, experts: Sequence[tuple[View, Expert | Ranker]]) -> float:
    """Return the probability that a task has a signal. The share of its names' expert is such a probability too."""
    return max([evidence.signal(), *(expert.share for view, expert in experts if isinstance(view, NamesView))])


def _softmax(logits: Tensor) -> Tensor:
    """Return the softmax of [items, classes] logits. It transposes them, since torch is slow on a short last axis."""
    return logits.T.softmax(0).T


def _logit_scale(logits: Tensor) -> Tensor:
    """Return the inverse of the typical standard deviation of an item's logits, or 0 if they are constant."""
    spread = (logits - logits.mean(1, keepdim=True)).norm() / (len(logits) * (logits.shape[1] - 1)) ** 0.5
    return inverse_spread(spread, MIN_SPREAD)


def _log_shares(folds: Folds) -> Tensor:
    trust = 1 / (1 + (LARGEST_CLASS_LABELS / folds.sizes.max()) ** 2)
    return trust * (folds.sizes.log() - folds.sizes.log().mean())


def _weigh_classes(members: list[_Member], folds: Folds) -> _Mixture:
    """Weigh a classification's experts. The log of the labels' class shares is one more expert, and gives the bias."""
    log_shares = _log_shares(folds)
    mixture = _Mixture(members, CONFIDENCE * _prior(members), log_shares)
    has_names = any(isinstance(member.view, NamesView) for member in members)
    if not folds.held_out or (has_names and (folds.sizes > 1).float().mean() < MIN_HELD_OUT_CLASSES):
        return mixture.pruned()
    labels = folds.labels[: folds.held_out]
    offset = log_shares.expand(len(labels), -1)
    one = log_shares.new_ones(1)
    scores = torch.stack([*(member.expert.out_of_sample * member.scale for member in members), offset], 2)
    strength = STRENGTH * folds.prior_strength
    weights = weigh_classifiers(scores, labels, torch.cat([mixture.weights, one]), strength)
    mixture = _Mixture(members, weights[:-1], weights[-1] * log_shares).pruned()
    # The prior has held the weights' sum back too, so the confidence is fitted again by itself.
    scores = torch.stack([mixture.out_of_sample(), weights[-1] * offset], 2)
    confidence, offset_factor = weigh_classifiers(scores, labels, one.repeat(2), CONFIDENCE_STRENGTH)
    return _Mixture(mixture.members, confidence * mixture.weights, offset_factor * mixture.bias)


def _refined(mixture: _Mixture, folds: Folds) -> _Mixture:
    """Refine a mixture by self-training. It pseudo-labels the unlabelled items, and the prototypes move to them."""
    pull = PULL * PULL_LABELS / (PULL_LABELS + folds.sizes - 1)
    if pull.mean() < MIN_PULL:
        return mixture
    before = scores = mixture.unlabelled()
    refined = mixture
    for _ in range(ROUNDS):
        soft_labels = _softmax(SHARPNESS * (scores + mixture.bias))
        members = [
            replace(member, expert=member.expert.refit(soft_labels, pull)) if member.expert.refit else member
            for member in mixture.members
        ]
        refined = replace(mixture, members=members)
        scores = refined.unlabelled()
    # Prototypes that have moved to the items score them higher, which is no reason for more confidence.
    growth = _logit_scale(before) / _logit_scale(scores)
    return replace(refined, weights=refined.weights / growth.nan_to_num(1, 1).clamp(min=1))


def _with_class_shares(mixture: _Mixture, folds: Folds) -> _Mixture:
    """Estimate the class shares on the unlabelled items by EM, if the labels are balanced and so cannot show them.

    Unbalanced labels are taken to be a random sample, whose shares the bias already reflects.
    """
    sizes = folds.sizes
    if sizes.max() >= BALANCED * sizes.min():
        return mixture
    scores = mixture.unlabelled() + mixture.bias
    trust = sizes.mean() / (sizes.mean() + SHARE_LABELS)
    smoothing = SHARE_SMOOTHING / len(sizes)
    shift = torch.zeros_like(sizes)
    for _ in range(SHARE_ROUNDS):
        shares = _softmax(scores + shift).mean(0)
        shift = trust * ((shares + smoothing) / (sizes / sizes.sum() + smoothing)).log()
    return replace(mixture, bias=mixture.bias + shift)


def _shrunk_to_shares(mixture: _Mixture, folds: Folds, signal: float) -> _Mixture:
    """Shrink a mixture towards the labels' class shares, by the probability that the labels are noise."""
    return _Mixture(mixture.members, signal * mixture.weights, _log_shares(folds).lerp(mixture.bias, signal))


def _expected_accuracy(mixture: _Mixture, folds: Folds) -> float:
    hits = (mixture.out_of_sample() + mixture.bias).argmax(1) == folds.labels[: folds.held_out]
    confidence = mixture.probabilities().amax(1).mean()
    return round(float((hits.sum() + CONFIDENCE_LABELS * confidence) / (len(hits) + CONFIDENCE_LABELS)), 2)


def _prompt(
    mixtures: dict[str, _Mixture],
    members: Sequence[_Member],
    folds: Folds,
    views: Sequence[View],
    notes: dict[str, Any],
    evidence: Evidence,
) -> ValidatedPrompt:
    tensors = prompt_tensors({name: (mixture.saved(), mixture.bias) for name, mixture in mixtures.items()})
    saved = mixtures[HERE].saved()
    portable = is_portable(saved, evidence, lambda: _evidence([one for one in members if one.view.portable], folds))
    return ValidatedPrompt(tensors, weight_notes(saved, views) | notes, evidence, portable=portable)


@dataclass(frozen=True)
class _RankerScores:
    """The scores of several rankers. Each fit's scores are standardised on the candidates, to make them comparable."""

    rankers: list[tuple[View, Ranker]]
    #: The [held out, rankers] out-of-sample scores of positives, and [candidates, rankers] scores from the same fits.
    held_out: Tensor
    others: Tensor
    #: For the fit to all positives: the raw [candidates, rankers] scores, and the [rankers] factors that standardise
    #: them.
    final: Tensor
    scale: Tensor

    @staticmethod
    def of(rankers: list[tuple[View, Ranker]], folds: Folds) -> "_RankerScores":
        scores = torch.stack([ranker.scores for _, ranker in rankers], 2)
        held_out, candidates = scores.tensor_split([folds.held_out], 1)
        mean, scale = fit_standardiser(candidates, MIN_SPREAD)
        numbers = torch.arange(candidates.shape[1], device=scores.device)
        fit = numbers % max(folds.count, 1)
        return _RankerScores(
            rankers,
            (folds.out_of_sample(held_out) - mean[folds.fold]) * scale[folds.fold],
            (candidates[fit, numbers] - mean[fit]) * scale[fit],
            candidates[-1],
            scale[-1],
        )

    @property
    def prior(self) -> Tensor:
        prior = self.scale.new_tensor([view.prior * ranker.share for view, ranker in self.rankers])
        return prior / prior.sum()

    def evidence(self) -> Evidence:
        counts = torch.tensor([view.is_evidence for view, _ in self.rankers], device=self.scale.device)
        scores = torch.cat([self.held_out, self.others[:EVIDENCE_ITEMS]])[:, counts]
        is_positive = torch.arange(len(scores)) < len(self.held_out)
        return evidence_of_experts(torch.stack([-scores, scores], 1), is_positive.long(), self.prior[counts])

    def mixture(self, signal: float) -> tuple[list[Member], Tensor]:
        """Weigh the rankers, and return the members of their mixture and its bias."""
        weights = self.prior
        if len(self.held_out):
            weights = weigh_rankers(
                self.held_out, self.others, weights, RANKING_STRENGTH * strength_growth(len(self.held_out))
            )
            weights = weights * (weights >= NEGLIGIBLE * weights.sum())
            mixed = [scores @ weights[:, None] for scores in (self.held_out, self.others)]
            confidence = weigh_rankers(mixed[0], mixed[1], weights.new_ones(1), CONFIDENCE_STRENGTH)
            weights = weights * confidence * signal
        factors = weights * self.scale
        bias = math.log(len(self.final)) - (self.final @ factors).logsumexp(0, keepdim=True)
        parts = zip(self.rankers, weights, factors, strict=True)
        return [Member(view, ranker, weight, factor) for (view, ranker), weight, factor in parts if weight], bias


def fit_ranking(task: Task, views: Sequence[View], device: torch.device) -> ValidatedPrompt:
    """Fit a task with only positives, and return its prompt. Held-out positives decide the views' weights."""
    assert task.candidates is not None
    labels = torch.zeros(len(task.positives), dtype=torch.long)
    folds = Folds.of(task.positives, labels.to(device), 1)
    rankers = [(view, ranker) for view in views for ranker in view.rank(folds, task.candidates)]
    scores = _RankerScores.of(rankers, folds)
    evidence = scores.evidence()
    signal = _signal(evidence, rankers)
    mixtures = {HERE: scores.mixture(signal)}
    members, _ = mixtures[HERE]
    portable = [(view, ranker) for view, ranker in rankers if view.portable]
    if not all(member.view.portable for member in members):
        mixtures[ELSEWHERE] = _RankerScores.of(portable, folds).mixture(signal)
    tensors = prompt_tensors(mixtures) | {RANKING: torch.ones(())}
    holds_elsewhere = is_portable(members, evidence, lambda: _RankerScores.of(portable, folds).evidence())
    return ValidatedPrompt(tensors, weight_notes(members, views), evidence, portable=holds_elsewhere)
