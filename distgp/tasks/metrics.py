"""Score a chunk of tasks on their test labels. Only this module ever sees those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from distgp.tasks.items import Items
from distgp.tasks.task import Task, target_rows

#: Confusion matrices of more classes than this are not kept.
MAX_CONFUSION = 64
CALIBRATION_BINS = 10
#: The lengths of the top lists whose precision is scored.
TOP = (10, 100)
#: In place of a positive class: the one that has fewer test items.
RARER = -1
#: Probabilities that are sorted at once for the AUROC, which takes about six times their memory.
SORTED_VALUES = 1 << 22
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


@dataclass(frozen=True)
class TaskScores:
    scores: dict[str, float]
    confusion: list[list[int]] | None = None
    #: See `TaskRecord.calibration`.
    calibration: list[tuple[int, float, int]] | None = None
    evidence: Evidence = field(default_factory=Evidence)


@dataclass(frozen=True)
class TestSet:
    """The test items that T tasks share. A task with no test item gets no scores."""

    items: Items
    #: [T, items]: class indices with -1, or values with NaN, where a task does not score the item.
    truth: Tensor

    def select(self, tasks: list[int]) -> "TestSet":
        """The test set of some of the tasks."""
        return type(self)(self.items, self.truth[tasks])

    @property
    def is_scored(self) -> Tensor:
        """A [T, items] mask of the items that each task is scored on."""
        return ~self.truth.isnan() if self.truth.is_floating_point() else self.truth >= 0

    def hidden_from(self, tasks: Sequence[Task]) -> list[Task]:
        """The tasks as they must be fitted to be scored. Each is the same object, unless it had a test label."""
        return list(tasks)

    def score(self, outputs: Tensor, positives: Sequence[int | None] = ()) -> list[TaskScores]:
        """From [T, items, classes] probabilities or [T, items, 1] values.

        `positives` has, for each task of two classes, the one that it looks for, or `RARER`. Those get further scores.
        """
        truth = self.truth.numpy()
        if self.truth.is_floating_point():
            values = outputs[..., 0].cpu().numpy()
            tasks = zip(values, truth, strict=True)
            return [TaskScores(_regression_scores(*task), evidence=_correlation(*task)) for task in tasks]
        return _classification_scores(outputs.mT.cpu().contiguous(), truth, positives or [None] * len(truth))

    def constant_scores(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """The scores of a constant answer: the test items' largest class, or the mean training value."""
        if self.truth.is_floating_point():
            tasks = zip(training_labels, self.truth.numpy(), strict=True)
            scores = (_regression_scores(labels.mean().numpy(), truth) for labels, truth in tasks)
            return [{f"mean_{metric}": value for metric, value in task.items()} for task in scores]
        counts = (np.bincount(truth + 1)[1:] for truth in self.truth.numpy())
        return [{"majority": float(count.max() / count.sum())} if count.any() else {} for count in counts]


def _regression_scores(y_pred: np.ndarray, y_true: np.ndarray) -> dict[str, float]:
    errors = (y_pred - y_true)[~np.isnan(y_true)].astype(np.float64)
    return {"mae": float(np.abs(errors).mean()), "mse": float(np.square(errors).mean())} if len(errors) else {}


def _correlation(y_pred: np.ndarray, y_true: np.ndarray) -> Evidence:
    both = np.stack([y_pred, y_true])[:, ~np.isnan(y_true)].astype(np.float64)
    if both.shape[1] < 2 or not np.ptp(both, axis=1).all():
        return Evidence()
    return Evidence(float(np.asarray(np.corrcoef(both))[0, 1]) / 2, correlation_information(both.shape[1]))


def log_odds(probabilities: Tensor) -> Tensor:
    """Of class 1, from [..., 2]. Both are read, because a probability near 1 rounds where its complement does not."""
    logs = probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()
    return logs[..., 1] - logs[..., 0]


def most_likely(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """The top probability and its class, the first on a tie, from [T, classes, items]."""
    top = probabilities.amax(1)
    chosen = torch.zeros_like(top)
    count = probabilities.shape[1]
    for index in range(count):  # several times faster than torch's argmax over a short axis
        chosen = torch.maximum(chosen, (probabilities[:, index] - top).sign_().add_(1).mul_(count - index))
    return top, (count - chosen).long()


def _classification_scores(
    probabilities: Tensor, truth: np.ndarray, positives: Sequence[int | None]
) -> list[TaskScores]:
    """Accuracy, macro-F1, macro one-against-rest AUROC and calibration error, from [T, classes, items]."""
    count = probabilities.shape[1]
    top, chosen = most_likely(probabilities)
    results = []
    for task, scored in enumerate(truth >= 0):
        if not scored.any():
            results.append(TaskScores({}))
            continue
        y_true = truth[task, scored]
        y_pred = chosen.numpy()[task, scored]
        confidence = top.numpy()[task, scored]
        support = np.bincount(y_true, minlength=count)
        hits = np.bincount(y_true[y_true == y_pred], minlength=count)
        occurrences = support + np.bincount(y_pred, minlength=count)
        present = np.flatnonzero(occurrences)
        calibration = calibration_bins(confidence, y_true == y_pred)
        scores = {
            "accuracy": float(hits.sum() / len(y_true)),
            "macro_f1": float((2 * hits[present] / occurrences[present]).mean()),
            "calibration_error": sum(abs(stated - true) for _, stated, true in calibration) / len(y_true),
        }
        evidence = Evidence()
        if np.count_nonzero(support) > 1:
            scores["auroc"] = _macro_auroc(probabilities[task].numpy(), scored, y_true, support)
            evidence = Evidence(scores["auroc"] - 0.5, auroc_information(support[support > 0].tolist()))
        if (positive := positives[task]) is not None:
            if positive == RARER:
                positive = int(support[1] <= support[0])
            stated = probabilities[task, positive].numpy()[scored]
            scores |= _positive_scores(stated, y_true == positive)
            calibration = calibration_bins(stated, y_true == positive)
        results.append(TaskScores(scores, _confusion(y_true, y_pred, present[-1] + 1), calibration, evidence))
    return results


def calibration_bins(stated: np.ndarray, is_true: np.ndarray) -> list[tuple[int, float, int]]:
    bins = np.minimum(stated * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    items = np.bincount(bins, minlength=CALIBRATION_BINS)
    sums = np.bincount(bins, stated, CALIBRATION_BINS)
    true = np.bincount(bins[is_true], minlength=CALIBRATION_BINS)
    return list(zip(items.tolist(), sums.tolist(), true.tolist(), strict=True))


def _positive_scores(stated: np.ndarray, is_positive: np.ndarray) -> dict[str, float]:
    """The Brier score, and the precision of each top list. Items that tie for its last places share them."""
    scores = {"brier": float(np.square(stated - is_positive).mean(dtype=np.float64))}
    for count in (count for count in TOP if count < len(stated)):
        last = np.partition(stated, -count)[-count]
        above = is_positive[stated > last]
        hits = above.sum() + (count - len(above)) * is_positive[stated == last].mean()
        scores[f"precision_{count}"] = float(hits / count)
    return scores


def _confusion(y_true: np.ndarray, y_pred: np.ndarray, size: int) -> list[list[int]] | None:
    if size > MAX_CONFUSION:
        return None
    return np.bincount(y_true * size + y_pred, minlength=size * size).reshape(size, size).tolist()


def _macro_auroc(probabilities: np.ndarray, scored: np.ndarray, y_true: np.ndarray, support: np.ndarray) -> float:
    """The mean over the classes that occur, from [classes, items] probabilities."""
    present = support.nonzero()[0]
    groups = np.array_split(present, 1 + len(present) * len(scored) // SORTED_VALUES)
    areas = [_aurocs(probabilities[group].compress(scored, 1), y_true == group[:, None]) for group in groups]
    return float(np.concatenate(areas).mean())


def _aurocs(probabilities: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """The Mann-Whitney statistic of each row.

    Probabilities order as their bits do, so a flag in the lowest bit rides through a plain integer sort. Sorting once
    with the positives flagged and once with the negatives gives tied items their mean rank.
    """
    flagged = probabilities.astype(np.float32, copy=False).view(np.uint32) << 1 | is_positive
    ranks = np.arange(is_positive.shape[1], dtype=np.float64)
    high = (np.sort(flagged) & 1) @ ranks
    low = ranks.sum() - (np.sort(flagged ^ 1) & 1) @ ranks
    positives = is_positive.sum(1)
    u_statistic = (high + low) / 2 - positives * (positives - 1) / 2
    return u_statistic / (positives * (len(ranks) - positives))
