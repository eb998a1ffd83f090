"""The view of the names of a task's classes, which its labels trust as far as they agree with them."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from distgp.formats.prompts import TaskType
from distgp.io.tensors import Tensors
from distgp.tasks.items import Items
from distgp.tasks.task import Task
from distgp.tuning.auto.linear import LinearView
from distgp.tuning.auto.mixture import Member, Mixture
from distgp.tuning.auto.prompt import HERE, RANKING
from distgp.tuning.auto.view import Expert, Folds, Ranker, task_by_task
from distgp.tuning.base import ValidatedPrompt
from distgp.tuning.names import Match, NameMatcher

#: The view's prior if the names are fully trusted. Those of all other views add up to a little more than 1.
NAMES_PRIOR = 2.5
#: That prior is halved once the smallest class has this many labels beyond its first.
HALVING_LABELS = 2
#: The share of labels that need not fit even the right names.
LABEL_NOISE = 0.03
#: The prior odds that names fit their classes, if they divide the population just as unrelated words do. They grow by
#: a power of the names' distinctness, up to a limit.
ODDS = 0.15
DISTINCTNESS_POWER = 3
MAX_ODDS = 0.6
#: The prior odds of a name that stands alone. If the user has defined the task by it, it is always trusted.
ODDS_ALONE = 0.3
#: Names that are trusted less than this are left out, because wrong names do much more harm than right ones do good.
MIN_TRUST = 0.5
EXPERT = "match"


def _log_ratios(labelled: Tensor, population: Tensor) -> Tensor:
    """Return the log of how much likelier each class is for [n, classes] probabilities than in the population."""
    ratios = labelled / population.mean(0).clamp(min=torch.finfo().tiny)
    return ((1 - LABEL_NOISE) * ratios + LABEL_NOISE).log()


def trust_in_names(agreement: Tensor, odds: float = MAX_ODDS) -> float:
    """Return the probability that the names are those of their classes, rather than meaningless or mixed up.

    `agreement[c, k]` is the log Bayes factor with which the labels of class c support that they are about name k.
    """
    from scipy.optimize import linear_sum_assignment  # Few runs need it, and it is slow to import.

    table = agreement.double().cpu()
    best = table[linear_sum_assignment(table.numpy(), maximize=True)].sum()
    meaningless = table.new_zeros(())
    mixed_up = best - math.lgamma(len(table) + 1) if best > table.trace() + 1e-9 else meaningless - math.inf
    return float(torch.sigmoid(table.new_tensor(odds).log() + table.trace() - torch.logaddexp(meaningless, mixed_up)))


@dataclass
class NamesView(LinearView):
    """The view whose one expert is fitted to the names alone. It sees no label, so all labels can test it."""

    matcher: NameMatcher = field(kw_only=True)
    #: What follows from the names of the task that is being fitted, and the prior odds that they are right. Without a
    #: match, the view only predicts.
    match: Match | None = None
    odds: float = ODDS_ALONE

    def of(self, task: Task) -> "NamesView | None":
        """Return the view that fits this task, or None if its classes have no names."""
        if (match := self.matcher.match(task)) is None:
            return None
        if match.distinctness is not None:
            odds = min(ODDS * match.distinctness**DISTINCTNESS_POWER, MAX_ODDS)
        else:
            odds = math.inf if task.descriptions else ODDS_ALONE
        fewest = max(int(task.train.labels.bincount(minlength=task.outputs).min()), 1)
        return replace(self, prior=self.prior / (1 + (fewest - 1) / HALVING_LABELS), match=match, odds=odds)

    @property
    def is_evidence(self) -> bool:
        return False  # The labels have already decided whether it takes part.

    def _scores(self, items: Items) -> Tensor:
        assert self.match
        return self._inputs(items) @ self.match.weight

    @task_by_task
    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        if self.match is None:
            return []
        labelled, pool = self._scores(folds.items), self._scores(unlabelled)
        trust = trust_in_names(folds.targets().T @ _log_ratios(labelled.softmax(1), pool.softmax(1)), self.odds)
        expert = Expert(EXPERT, trust, labelled[: folds.held_out], pool.T, {"weight": self.match.weight}, trust)
        return [expert] if trust >= MIN_TRUST else []

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        if self.match is None:
            return []
        positives, others = self._scores(folds.items), self._scores(candidates)
        trust = trust_in_names(_log_ratios(positives.exp(), others.exp()).sum(0, keepdim=True), self.odds)
        scores = torch.cat([positives[: folds.held_out], others]).T.expand(folds.count + 1, -1)
        return [Ranker(EXPERT, trust, scores, {"weight": self.match.weight}, trust)] if trust >= MIN_TRUST else []

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> None:  # type: ignore[override]
        return None

    def prompt_without_labels(self, task: Task) -> ValidatedPrompt:
        """Return the prompt of a task that has only its names. It has no evidence, so it is not reliable."""
        assert self.match
        weight = self.match.weight
        one = weight.new_ones(1, 1)
        expert = Expert.stack([Expert(EXPERT, 1.0, weight[:0], weight[:0].T, {"weight": weight})])
        mixture = Mixture([Member(self, expert)], one, one, torch.zeros_like(weight[:1]))
        (tensors,) = mixture.tensors(HERE)
        if task.type is TaskType.RANKING:
            tensors[RANKING] = torch.ones(())
        return ValidatedPrompt(tensors, mixture.notes([self])[0], portable=self.portable)
