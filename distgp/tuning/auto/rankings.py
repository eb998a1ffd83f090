"""Fit a task with only positives.

A ranking's score is the log of how much more often a positive looks like the item than a random item does.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from distgp.ops.stacking import weigh_rankers
from distgp.ops.standardising import fit_standardiser
from distgp.tasks.metrics import Evidence
from distgp.tasks.task import Task
from distgp.tuning.auto.mixture import (
    CONFIDENCE_STRENGTH,
    Member,
    Mixture,
    evidence_of,
    priors,
    prompts_of,
    pruned,
    signals,
)
from distgp.tuning.auto.prompt import MIN_SPREAD, RANKING
from distgp.tuning.auto.view import Expert, Folds, View, strength_growth
from distgp.tuning.base import ValidatedPrompt

#: The strength of the prior on a ranking's weights, which `strength_growth` scales.
STRENGTH = 3.0
#: The number of random items in a ranking's evidence. With this many, only the number of positives limits it.
EVIDENCE_ITEMS = 512


def fit_ranking(task: Task, views: Sequence[View], device: torch.device) -> ValidatedPrompt:
    """Fit a task with only positives, and return its prompt. Held-out positives decide the views' weights."""
    assert task.candidates is not None
    folds = Folds.of(task.positives, torch.zeros(len(task.positives), dtype=torch.long, device=device), 1)
    rankers = [(view, ranker) for view in views for ranker in view.rank(folds, task.candidates)]
    scores = torch.stack([ranker.scores for _, ranker in rankers], 2)
    of_positives, candidates = scores.tensor_split([folds.held_out], 1)
    # Each fit's scores are standardised on the candidates, to make them comparable. The candidates take turns in them.
    mean, scale = fit_standardiser(candidates, MIN_SPREAD)
    numbers = torch.arange(candidates.shape[1], device=device)
    fit = numbers % max(folds.count, 1)
    held_out = (folds.out_of_sample(of_positives) - mean[folds.fold]) * scale[folds.fold]
    others = (candidates[fit, numbers] - mean[fit]) * scale[fit]
    members = [
        Member(view, Expert.stack([Expert(one.name, one.share, own[:, None], final[None], one.tensors, one.signal)]))
        for (view, one), own, final in zip(rankers, held_out.T, candidates[-1].T, strict=True)
    ]

    def evidence_among(chosen: list[int]) -> list[Evidence]:
        both = torch.cat([held_out, others[:EVIDENCE_ITEMS]])[None, :, chosen]
        is_positive = torch.arange(both.shape[1])[None] < len(held_out)
        return evidence_of([members[n] for n in chosen], torch.stack([-both, both], 2), is_positive.long())

    def mixture_among(chosen: list[int]) -> Mixture:
        own = [members[n] for n in chosen]
        weights = priors(own, device)
        if len(held_out):
            weights = signal * _weigh(held_out[:, chosen], others[:, chosen], weights)
        final = candidates[-1][:, chosen] @ (weights * scale[-1, chosen])
        bias = math.log(len(final)) - final.logsumexp(0)
        return Mixture(own, weights[None], scale[-1:, chosen], bias.view(1, 1))

    everyone = list(range(len(members)))
    evidence = evidence_among(everyone)
    (signal,) = signals(members, evidence)
    (prompt,) = prompts_of(
        mixture_among(everyone), evidence, lambda chosen: (mixture_among(chosen), evidence_among(chosen)), views
    )
    return replace(prompt, tensors=prompt.tensors | {RANKING: torch.ones(())})


def _weigh(held_out: Tensor, others: Tensor, prior: Tensor) -> Tensor:
    """Return the rankers' weights, given their standardised scores of held-out positives and of random items."""
    weights = pruned(weigh_rankers(held_out, others, prior, STRENGTH * strength_growth(len(held_out))))
    mixed = [scores @ weights[:, None] for scores in (held_out, others)]
    return weights * weigh_rankers(mixed[0], mixed[1], weights.new_ones(1), CONFIDENCE_STRENGTH)
