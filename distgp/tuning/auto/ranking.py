"""Fit one task of positives alone: each view scores how like them an item is, and held-out positives weigh the views.

The sum is the log of how much more often a positive looks like the item than a random item does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.ops.stacking import weigh_rankers
from distgp.ops.standardising import fit_standardiser
from distgp.tasks.evidence import Evidence, evidence_of_experts
from distgp.tasks.task import Task
from distgp.tuning.auto.prompt import (
    ELSEWHERE,
    HERE,
    MIN_SPREAD,
    NEGLIGIBLE,
    RANKING,
    Member,
    is_portable,
    prompt_tensors,
    strength_growth,
    weight_notes,
)
from distgp.tuning.auto.view import Folds, Ranker, View
from distgp.tuning.base import ValidatedPrompt

#: The prior's strength; see `strength_growth`.
STRENGTH = 3.0
#: The overall confidence is one number, which needs little help from its prior.
CONFIDENCE_STRENGTH = 1.0
#: Beside so many random items, the evidence is limited by the positives alone.
EVIDENCE_ITEMS = 512


@dataclass(frozen=True)
class _Scores:
    """Of several rankers. Each fit's are standardised on the candidates, so that rankers and fits compare."""

    rankers: list[tuple[View, Ranker]]
    #: [held out, rankers], from the fits that have not seen them; and [candidates, rankers], from those fits in turn.
    held_out: Tensor
    others: Tensor
    #: Of the fit to all positives: [candidates, rankers] as they came, and [rankers] what standardises them.
    final: Tensor
    scale: Tensor

    @staticmethod
    def of(rankers: list[tuple[View, Ranker]], folds: Folds) -> "_Scores":
        scores = torch.stack([ranker.scores for _, ranker in rankers], 2)
        held_out, candidates = scores.tensor_split([folds.held_out], 1)
        mean, scale = fit_standardiser(candidates, MIN_SPREAD)
        numbers = torch.arange(candidates.shape[1], device=scores.device)
        fit = numbers % max(folds.count, 1)
        return _Scores(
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
        counts = torch.tensor([not view.knows_outcomes for view, _ in self.rankers], device=self.scale.device)
        scores = torch.cat([self.held_out, self.others[:EVIDENCE_ITEMS]])[:, counts]
        is_positive = torch.arange(len(scores)) < len(self.held_out)
        return evidence_of_experts(torch.stack([-scores, scores], 1), is_positive.long(), self.prior[counts])

    def mixture(self, signal: float) -> tuple[list[Member], Tensor]:
        """The members, and the bias."""
        weights = self.prior
        if len(self.held_out):
            weights = weigh_rankers(self.held_out, self.others, weights, STRENGTH * strength_growth(len(self.held_out)))
            weights = weights * (weights >= NEGLIGIBLE * weights.sum())
            mixed = [scores @ weights[:, None] for scores in (self.held_out, self.others)]
            confidence = weigh_rankers(mixed[0], mixed[1], weights.new_ones(1), CONFIDENCE_STRENGTH)
            weights = weights * confidence * signal
        factors = weights * self.scale
        bias = math.log(len(self.final)) - (self.final @ factors).logsumexp(0, keepdim=True)
        parts = zip(self.rankers, weights, factors, strict=True)
        return [Member(view, ranker, weight, factor) for (view, ranker), weight, factor in parts if weight], bias


def fit_ranking(task: Task, views: Sequence[View], device: torch.device) -> ValidatedPrompt:
    assert task.candidates is not None
    labels = torch.zeros(len(task.positives), dtype=torch.long)
    folds = Folds.of(task.positives, labels.to(device), 1)
    rankers = [(view, ranker) for view in views for ranker in view.rank(folds, task.candidates)]
    scores = _Scores.of(rankers, folds)
    evidence = scores.evidence()
    mixtures = {HERE: scores.mixture(evidence.signal())}
    members, _ = mixtures[HERE]
    portable = [(view, ranker) for view, ranker in rankers if view.portable]
    if not all(member.view.portable for member in members):
        mixtures[ELSEWHERE] = _Scores.of(portable, folds).mixture(evidence.signal())
    tensors = prompt_tensors(mixtures) | {RANKING: torch.ones(())}
    holds_elsewhere = is_portable(members, evidence, lambda: _Scores.of(portable, folds).evidence())
    return ValidatedPrompt(tensors, weight_notes(members, views), evidence, portable=holds_elsewhere)
