"""Fit classifications and regressions with the default tuner. All tasks of the same shape are one tensor program."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from distgp.ops.grouping import in_groups, slices_of
from distgp.ops.stacking import weigh_regressors
from distgp.representation.items import POOL
from distgp.tasks.items import Items
from distgp.tasks.metrics import Evidence
from distgp.tasks.task import Task
from distgp.tuning.auto.classes import Panel, refined, with_class_shares
from distgp.tuning.auto.mixture import Member, Mixture, evidence_of, priors, prompts_of, pruned
from distgp.tuning.auto.view import MAX_SCORES, Folds, View
from distgp.tuning.base import ValidatedPrompt

#: The fewest unlabelled items on which experts are standardised and refined. Only tasks of many classes get so few.
MIN_POOL = 64
#: The most tasks × outputs in one batch. The experts' scores of the unlabelled items then take about 15 MB.
BATCH_OUTPUTS = 128
#: The strength of the prior on the weights of a regression's experts, which `Folds.prior_strength` scales.
REGRESSION_STRENGTH = 2.0


def members_of(folds: Folds, views: Sequence[View], unlabelled: Items) -> list[Member]:
    """Fit the experts of all views to a batch."""
    return [Member(view, expert) for view in views for expert in view.fit(folds, unlabelled)]


def fit_tasks(
    tasks: Sequence[Task], views: Sequence[View], sample: Items, refine: bool, device: torch.device
) -> list[ValidatedPrompt]:
    """Fit tasks that are all classifications or all regressions, and return their prompts.

    Args:
        tasks: The tasks.
        views: The views whose experts are mixed.
        sample: Unlabelled items, on which the experts' scores are standardised.
        refine: Whether those items also move the prototypes and set the class shares.
        device: Where to compute.
    """

    def fit_alike(alike: list[Folds]) -> list[ValidatedPrompt]:
        unlabelled = sample[: max(MIN_POOL, min(POOL, MAX_SCORES // alike[0].outputs))]
        prompts = []
        for batch in map(Folds.stack, slices_of(alike, BATCH_OUTPUTS // alike[0].outputs)):
            if batch.regression:
                prompts += _fit_values(batch, views, unlabelled)
            else:
                prompts += _fit_classes(batch, views, unlabelled, refine)
        return prompts

    def folds_of(task: Task) -> Folds:
        one_fold = any(view.needs_one_fold(task.train.labels, task.outputs) for view in views)
        return Folds.of(task.train.about, task.train.labels.to(device), task.outputs, one_fold)

    return in_groups(list(map(folds_of, tasks)), lambda own: own.shape, fit_alike)


def _fit_classes(folds: Folds, views: Sequence[View], unlabelled: Items, refine: bool) -> list[ValidatedPrompt]:
    panel = Panel.of(folds, members_of(folds, views, unlabelled))
    mixture = panel.weighed()
    if refine:
        mixture = with_class_shares(refined(mixture, folds), folds)
    mixture = panel.shrunk(mixture)
    probabilities = (mixture.unlabelled + mixture.bias[..., None]).softmax(1)
    accuracies = panel.expected_accuracy(mixture, probabilities).tolist()
    notes = [{"unlabelled_items": len(unlabelled) * refine, "expected_accuracy": round(own, 2)} for own in accuracies]

    def among(chosen: list[int]) -> tuple[Mixture, list[Evidence]]:
        fewer = panel.select(chosen)
        return panel.shrunk(fewer.weighed()), fewer.evidence

    prompts = prompts_of(mixture, panel.evidence, among, views, notes)
    if not refine:
        return prompts
    return [replace(one, shares=own) for one, own in zip(prompts, probabilities.mean(2).tolist(), strict=True)]


def _fit_values(folds: Folds, views: Sequence[View], unlabelled: Items) -> list[ValidatedPrompt]:
    """Fit regressions. The experts learn standardised values, and their scale restores the original units."""
    spread, mean = torch.std_mean(folds.labels.double(), 1, correction=0, keepdim=True)
    folds = replace(folds, labels=((folds.labels - mean) / spread.clamp(min=torch.finfo().tiny)).float())
    members = members_of(folds, views, unlabelled)
    values = folds.labels[:, : folds.held_out]

    def among(chosen: list[int]) -> tuple[Mixture, list[Evidence]]:
        own = [members[index] for index in chosen]
        predictions = torch.cat([member.expert.out_of_sample for member in own], 2)
        weights = priors(own, values.device).expand(len(values), -1)
        if folds.held_out:
            weights = weigh_regressors(predictions, values, weights, REGRESSION_STRENGTH * folds.prior_strength)
        mixture = Mixture(own, pruned(weights), spread.float().expand_as(weights), mean.float())
        return mixture, evidence_of(own, predictions[:, :, None], values)

    return prompts_of(*among(list(range(len(members)))), among, views, [{"unlabelled_items": 0}] * len(values))
