"""Score predictions against labels, and measure the evidence that they agree by more than chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import expit, log_ndtr, logsumexp, ndtri
from torch import Tensor

from distgp.tasks.items import Items
from distgp.tasks.task import Task

#: The most classes for which a confusion matrix is kept.
MAX_CONFUSION = 64
CALIBRATION_BINS = 10
#: The lengths of the top lists whose precision is scored.
TOP = (10, 100)
#: Given in place of a positive class, this stands for the class with fewer test items.
RARER = -1
#: A task is reliable if its p-value against chance is below this.
SIGNIFICANCE = 0.05
#: The factor on the variance under chance in cross-validation, where any two labels each help to score the other.
CROSS_VALIDATION_VARIANCE = 2.0
#: The same factor when several similar models are combined, which is conservative. Noise then passes about 1 time in
#: 25.
JOINT_VARIANCE = 1.7
#: The prior odds that a task has any signal.
SIGNAL_ODDS = 1.5
#: The prior odds for probabilities that must beat a known class share, where overconfidence costs more than caution.
CAUTIOUS_ODDS = 0.4
#: The factor to which scores shrink if the labels show no signal. It is positive, so that they still order the items.
MIN_SIGNAL = 0.02
#: The typical `Evidence.effect` of a task that has a signal.
TYPICAL_EFFECT = 0.3
#: The bounds on a p-value before it is converted to a number of standard deviations.
MIN_CHANCE = 1e-300
MAX_CHANCE = 1 - 1e-9


@dataclass(frozen=True)
class Evidence:
    """How far out-of-sample scores agree with some labels, relative to what chance would give."""

    #: The AUROC minus 0.5, averaged over the classes. For a regression, it is half of the correlation.
    effect: float = 0.0
    #: The inverse of the effect's variance under chance. It is zero if no label could be held out.
    information: float = 0.0

    def __add__(self, other: "Evidence") -> "Evidence":
        """Combine the evidence of two disjoint sets of labels."""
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
        """Return the posterior probability that the task has a signal, if true effects are half-normal."""
        spread = TYPICAL_EFFECT**2 * self.information
        shrunk = self.deviations * (spread / (1 + spread)) ** 0.5
        log_bayes_factor = math.log(2 / (1 + spread) ** 0.5) + shrunk**2 / 2 + log_ndtr(shrunk)
        return max(float(expit(log_bayes_factor + math.log(odds))), MIN_SIGNAL)


def auroc_information(sizes: list[int]) -> float:
    """Return `Evidence.information` for the mean one-against-rest AUROC of two or more classes of these sizes."""
    total = sum(sizes)
    variances = [(total + 1) / (12 * size * (total - size)) for size in sizes]
    return (len(sizes) - 1) * len(sizes) / sum(variances)


def correlation_information(count: int) -> float:
    return 4.0 * (count - 1)


def cross_validated(scores: Tensor, labels: Tensor, prior: Tensor | None = None) -> list[Evidence]:
    """Return for each task the evidence in the cross-validated scores of one or more models.

    The best of several models would beat chance too often. Their p-values are therefore combined by the harmonic mean
    (Wilson, PNAS 2019), which is valid however similar the models are.

    Args:
        scores: The [tasks, n, outputs, models] logits or values, each from a fit that has not seen its label.
        labels: The [tasks, n] classes or values.
        prior: The [models] weights in the harmonic mean. None stands for a single model.
    """
    effects, information = _effects(scores.detach().cpu(), labels.cpu())
    information /= CROSS_VALIDATION_VARIANCE if prior is None else JOINT_VARIANCE
    log_chances = log_ndtr(-effects * information[:, None] ** 0.5)
    weights = np.ones(effects.shape[1]) if prior is None else prior.cpu().numpy()
    chances = np.exp(-logsumexp(-log_chances, 1, weights / weights.sum()))
    results = zip((-ndtri(chances.clip(MIN_CHANCE, MAX_CHANCE))).tolist(), information.tolist(), strict=True)
    return [Evidence(deviations / known**0.5, known) if known else Evidence() for deviations, known in results]


def _effects(scores: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the [tasks, models] effects of the [tasks, n, outputs, models] scores, and each task's information."""
    if labels.is_floating_point():
        correlations = torch.cosine_similarity(_centred_ranks(scores[:, :, 0].mT), _centred_ranks(labels)[:, None], 2)
        return correlations.double().numpy() / 2, np.full(len(labels), correlation_information(labels.shape[1]))
    centred = (scores - scores.mean(2, keepdim=True)).permute(0, 2, 3, 1)
    sizes = (np.bincount(own) for own in labels.numpy())
    information = [auroc_information(own[own > 0].tolist()) if np.count_nonzero(own) > 1 else 0.0 for own in sizes]
    return _macro_auroc(centred.numpy(), labels.numpy()) - 0.5, np.array(information)


def _centred_ranks(values: Tensor) -> Tensor:
    """Return the ranks along the last axis, centred on zero. Tied values share their mean rank."""
    values = values.contiguous()
    ordered = values.sort().values
    doubled = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return (doubled - values.shape[-1]) / 2


def evidence_of_experts(scores: Tensor, labels: Tensor, prior: Tensor) -> list[Evidence]:
    """Return each task's evidence in [tasks, n, outputs, experts] scores, both of each expert and of their mixture.

    The mixture counts as much as all experts together. It uses the `prior`, because fitted weights have seen the
    labels.
    """
    with_mixture = torch.cat([scores, scores @ prior[:, None]], 3)
    return cross_validated(with_mixture, labels, torch.cat([prior, prior.new_ones(1)]))


@dataclass(frozen=True)
class TaskScores:
    """The results of one task on its test items."""

    scores: dict[str, float]
    confusion: list[list[int]] | None = None
    #: The counts for a calibration plot, as `TaskRecord.calibration` describes them.
    calibration: list[tuple[int, float, int]] | None = None
    evidence: Evidence = field(default_factory=Evidence)


@dataclass(frozen=True)
class TestSet:
    """The test items that T tasks share, and their labels, which no tuner sees. A task without any gets no scores."""

    items: Items
    #: The [T, items] class indices or values. They are -1 or NaN where a task is not scored on an item.
    truth: Tensor

    def select(self, tasks: list[int]) -> "TestSet":
        """Return the test set of the tasks with these indices."""
        return type(self)(self.items, self.truth[tasks])

    @property
    def is_scored(self) -> Tensor:
        """A [T, items] mask of the items that each task is scored on."""
        return ~self.truth.isnan() if self.truth.is_floating_point() else self.truth >= 0

    def hidden_from(self, tasks: Sequence[Task]) -> list[Task]:
        """Return the tasks without any test labels. A task that had none is returned as the same object."""
        return list(tasks)

    def score(self, outputs: Tensor, positives: Sequence[int | None] = ()) -> list[TaskScores]:
        """Return each task's scores.

        Args:
            outputs: The [T, items, classes] probabilities, or [T, items, 1] values.
            positives: For each binary task, its positive class or `RARER`. Those tasks also get Brier and precision
                scores.
        """
        truth = self.truth.numpy()
        if self.truth.is_floating_point():
            values = outputs[..., 0].cpu().numpy()
            tasks = zip(values, truth, strict=True)
            return [TaskScores(_regression_scores(*task), evidence=_correlation(*task)) for task in tasks]
        return _classification_scores(outputs.mT.cpu().contiguous(), truth, positives or [None] * len(truth))

    def constant_scores(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """Return the scores of a constant answer: the largest class of the test items, or the mean training value."""
        if self.truth.is_floating_point():
            tasks = zip(training_labels, self.truth.numpy(), strict=True)
            scores = (_regression_scores(labels.mean().numpy(), truth) for labels, truth in tasks)
            return [{f"mean_{metric}": value for metric, value in task.items()} for task in scores]
        counts = (np.bincount(truth + 1)[1:] for truth in self.truth.numpy())
        return [{"majority": float(count.max() / count.sum())} if count.any() else {} for count in counts]


def _regression_scores(y_pred: np.ndarray, y_true: np.ndarray) -> dict[str, float]:
    """Return the MAE, MSE and RMSE, and R² unless the test values are all equal."""
    is_scored = ~np.isnan(y_true)
    if not is_scored.any():
        return {}
    errors = (y_pred - y_true)[is_scored].astype(np.float64)
    mse = float(np.square(errors).mean())
    variance = float(y_true[is_scored].var(dtype=np.float64)) if np.ptp(y_true[is_scored]) else 0
    scores = {"mae": float(np.abs(errors).mean()), "mse": mse, "rmse": mse**0.5}
    return scores | ({"r2": 1 - mse / variance} if variance else {})


def _correlation(y_pred: np.ndarray, y_true: np.ndarray) -> Evidence:
    both = np.stack([y_pred, y_true])[:, ~np.isnan(y_true)].astype(np.float64)
    if both.shape[1] < 2 or not np.ptp(both, axis=1).all():
        return Evidence()
    return Evidence(float(np.asarray(np.corrcoef(both))[0, 1]) / 2, correlation_information(both.shape[1]))


def log_odds(probabilities: Tensor) -> Tensor:
    """Return the log odds of class 1 from [..., 2] probabilities. Both are read, because values near 1 are rounded."""
    logs = probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()
    return logs[..., 1] - logs[..., 0]


def most_likely(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest of [T, classes, items] probabilities for each item, and its class. The first wins a tie."""
    top = probabilities.amax(1)
    chosen = torch.zeros_like(top)
    count = probabilities.shape[1]
    for index in range(count):  # This is several times faster than torch's argmax over a short axis.
        chosen = torch.maximum(chosen, (probabilities[:, index] - top).sign_().add_(1).mul_(count - index))
    return top, (count - chosen).long()


def _classification_scores(
    probabilities: Tensor, truth: np.ndarray, positives: Sequence[int | None]
) -> list[TaskScores]:
    """Return each task's accuracy, macro-F1, macro AUROC and calibration error, from [T, classes, items]."""
    count = probabilities.shape[1]
    top, chosen = most_likely(probabilities)
    areas = _macro_auroc(probabilities[:, :, None].numpy(), truth)[:, 0].tolist()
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
            scores["auroc"] = areas[task]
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
    """Return `TaskRecord.calibration` for [n] stated probabilities and whether each came true."""
    bins = np.minimum(stated * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    items = np.bincount(bins, minlength=CALIBRATION_BINS)
    sums = np.bincount(bins, stated, CALIBRATION_BINS)
    true = np.bincount(bins[is_true], minlength=CALIBRATION_BINS)
    return list(zip(items.tolist(), sums.tolist(), true.tolist(), strict=True))


def _positive_scores(stated: np.ndarray, is_positive: np.ndarray) -> dict[str, float]:
    """Return the Brier score and the precision of each top list. Items that tie for a list's last places share them."""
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


def _sorted(values: np.ndarray) -> Tensor:
    """Sort along the last axis. NumPy does that several times faster than torch, which in turn can search many rows."""
    values = np.ascontiguousarray(values)
    values.sort()
    return torch.from_numpy(values)


def _macro_auroc(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the [tasks, models] mean one-against-rest AUROC over the classes that occur, by Mann and Whitney's U.

    Args:
        scores: The [tasks, classes, models, items] scores. Tied items share their mean rank.
        labels: The [tasks, items] classes, which are -1 where an item is not scored.
    """
    count = scores.shape[1]
    order = labels.astype(np.min_scalar_type(-count)).argsort(1, kind="stable")  # Narrow integers sort fastest.
    sizes = np.stack([np.bincount(own + 1, minlength=count + 1) for own in labels])
    starts, sizes = sizes.cumsum(1), sizes[:, 1:]
    pairs = sizes * (sizes.sum(1, keepdims=True) - sizes)
    total = np.zeros((len(labels), scores.shape[2]))
    for label in np.flatnonzero(pairs.any(0)).tolist():
        size = sizes[:, label, None]
        places = np.arange(size.max())
        members = np.take_along_axis(order, (starts[:, label, None] + places).clip(max=order.shape[1] - 1), 1)
        of_members = np.take_along_axis(scores[:, label], members[:, None], 2)
        # Padding ranks below every item, and so adds nothing. Items that are not scored rank above all others.
        own = _sorted(np.where((places < size)[:, None], of_members, -np.inf))
        ordered = _sorted(np.where(labels[:, None] >= 0, scores[:, label], np.inf))
        doubled_ranks = (torch.searchsorted(ordered, own) + torch.searchsorted(ordered, own, right=True)).sum(2)
        total += (doubled_ranks.numpy() - size**2) / (2 * pairs[:, label, None].clip(1))
    return total / np.count_nonzero(pairs, 1).clip(1)[:, None]
