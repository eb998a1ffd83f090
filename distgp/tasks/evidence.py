"""Whether scores that have not seen some labels agree with them by more than chance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from distgp.tasks.task import target_rows

#: A task is reliable if chance would do as well less often than this.
SIGNIFICANCE = 0.05
#: In cross-validation two labels each help to score the other, so chance strays with twice the variance.
CROSS_VALIDATION_VARIANCE = 2.0
#: The harmonic mean over alike models errs on the safe side. With this variance, noise passes about one time in 25.
JOINT_VARIANCE = 1.7
#: Before its labels are seen: the odds that a task has any signal.
SIGNAL_ODDS = 1.5
#: The same for probabilities that are to beat a known share. Confidence in noise then costs more than doubt.
CAUTIOUS_ODDS = 0.4
#: Where labels show no signal, scores shrink to this share. They still order the items.
MIN_SIGNAL = 0.02
#: Of a task that has a signal.
TYPICAL_EFFECT = 0.3
#: The chances that are turned back into a number of deviations stay inside these bounds.
MIN_CHANCE = 1e-300
MAX_CHANCE = 1 - 1e-9


@dataclass(frozen=True)
class Evidence:
    #: The AUROC less a half, on average over the classes; or half of the correlation with the values.
    effect: float = 0.0
    #: One over the variance that chance gives the effect. It is zero if no label could be spared.
    information: float = 0.0

    def __add__(self, other: "Evidence") -> "Evidence":
        """Of two separate sets of labels."""
        information = self.information + other.information
        if not information:
            return self
        return Evidence((self.effect * self.information + other.effect * other.information) / information, information)

    @property
    def deviations(self) -> float:
        return self.effect * self.information**0.5

    @property
    def reliable(self) -> bool:
        return math.erfc(self.deviations / 2**0.5) / 2 < SIGNIFICANCE

    def signal(self, odds: float = SIGNAL_ODDS) -> float:
        """The probability that there is any, if the effects of tasks that have some are half-normal."""
        spread = TYPICAL_EFFECT**2 * self.information
        shrunk = torch.tensor(self.deviations * (spread / (1 + spread)) ** 0.5, dtype=torch.float64)
        log_bayes_factor = math.log(2 / (1 + spread) ** 0.5) + shrunk**2 / 2 + log_ndtr(shrunk)
        return max(float(torch.sigmoid(log_bayes_factor + math.log(odds))), MIN_SIGNAL)


def auroc_information(sizes: list[int]) -> float:
    """`Evidence.information` of the mean one-against-rest AUROC, for at least two classes of these sizes."""
    total = sum(sizes)
    variances = [(total + 1) / (12 * size * (total - size)) for size in sizes]
    return (len(sizes) - 1) * len(sizes) / sum(variances)


def correlation_information(count: int) -> float:
    return 4.0 * (count - 1)


def cross_validated(scores: Tensor, labels: Tensor, prior: Tensor | None = None) -> Evidence:
    """From [n, outputs, models] logits or values, each from a fit that has not seen its label.

    The best of several models would beat chance too often. So their p-values are joined by the harmonic mean under
    their `prior` (Wilson, PNAS 2019), which holds however alike the models are.
    """
    effects, information = _effects(scores.cpu(), labels.cpu())
    information /= CROSS_VALIDATION_VARIANCE if prior is None else JOINT_VARIANCE
    if not information:
        return Evidence()
    log_chances = log_ndtr(-effects.double() * information**0.5)
    weights = torch.ones(len(effects)) if prior is None else prior.cpu()
    chance = (-((weights / weights.sum()).log() - log_chances).logsumexp(0)).exp()
    deviations = -ndtri(chance.clamp(MIN_CHANCE, MAX_CHANCE))
    return Evidence(float(deviations) / information**0.5, information)


def _effects(scores: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """[models] effects, and their information."""
    if labels.is_floating_point():
        correlations = torch.cosine_similarity(_centred_ranks(scores[:, 0].T), _centred_ranks(labels)[None])
        return correlations / 2, correlation_information(len(labels))
    members = target_rows(labels, scores.shape[1]).T
    sizes = members.sum(1)
    present = sizes > 0
    if present.sum() < 2:
        return scores.new_zeros(scores.shape[2]), 0.0
    ranks = _centred_ranks((scores - scores.mean(1, keepdim=True)).permute(2, 1, 0))
    effects = (ranks * members).sum(2)[:, present] / (sizes * (len(labels) - sizes))[present]
    return effects.mean(1), auroc_information(sizes[present].long().tolist())


def _centred_ranks(values: Tensor) -> Tensor:
    """Along the last axis. Ties share their mean rank."""
    values = values.contiguous()
    ordered = values.sort().values
    doubled = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return (doubled - values.shape[-1]) / 2


def evidence_of_experts(scores: Tensor, labels: Tensor, prior: Tensor) -> Evidence:
    """Of each one's [n, outputs, experts] scores, and with as much weight of their mixture under the prior.

    No label has chosen any of those, as it has the weights below.
    """
    with_mixture = torch.cat([scores, scores @ prior[:, None]], 2)
    return cross_validated(with_mixture, labels, torch.cat([prior, prior.new_ones(1)]))
