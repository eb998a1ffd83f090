"""Score a chunk of tasks on their test labels. Only this module ever sees those."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

#: Confusion matrices of more classes than this are not kept.
MAX_CONFUSION = 64
CALIBRATION_BINS = 10
#: Probabilities that are sorted at once for the AUROC, which takes about six times their memory.
SORTED_VALUES = 1 << 22


@dataclass(frozen=True)
class TaskScores:
    scores: dict[str, float]
    confusion: list[list[int]] | None = None


@dataclass(frozen=True)
class TestSet:
    """The test items that T tasks share. A task with no test item gets no scores."""

    items: Tensor
    #: [T, items]: class indices with -1, or values with NaN, where a task does not score the item.
    truth: Tensor

    def select(self, tasks: list[int]) -> "TestSet":
        """The test set of some of the tasks."""
        return type(self)(self.items, self.truth[tasks])

    def score(self, outputs: Tensor) -> list[TaskScores]:
        """From [T, items, classes] probabilities or [T, items, 1] values."""
        truth = self.truth.numpy()
        if self.truth.is_floating_point():
            values = outputs[..., 0].cpu().numpy()
            return [TaskScores(_regression_scores(*task)) for task in zip(values, truth, strict=True)]
        return _classification_scores(outputs.mT.cpu().contiguous(), truth)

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


def most_likely(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """The top probability and its class, the first on a tie, from [T, classes, items]."""
    top = probabilities.amax(1)
    chosen = torch.zeros_like(top)
    count = probabilities.shape[1]
    for index in range(count):  # several times faster than torch's argmax over a short axis
        chosen = torch.maximum(chosen, (probabilities[:, index] - top).sign_().add_(1).mul_(count - index))
    return top, (count - chosen).long()


def _classification_scores(probabilities: Tensor, truth: np.ndarray) -> list[TaskScores]:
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
        # Expected calibration error: in each bin of confidence, how far it lies from the accuracy.
        bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
        gaps = np.bincount(bins, confidence - (y_true == y_pred))
        scores = {
            "accuracy": float(hits.sum() / len(y_true)),
            "macro_f1": float((2 * hits[present] / occurrences[present]).mean()),
            "calibration_error": float(np.abs(gaps).sum() / len(y_true)),
        }
        if np.count_nonzero(support) > 1:
            scores["auroc"] = _macro_auroc(probabilities[task].numpy(), scored, y_true, support)
        results.append(TaskScores(scores, _confusion(y_true, y_pred, present[-1] + 1)))
    return results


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
