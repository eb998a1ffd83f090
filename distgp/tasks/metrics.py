"""Score a chunk of tasks on their test labels. Only this module ever sees those."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

#: Confusion matrices of more classes than this are not kept.
MAX_CONFUSION = 64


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

    def of(self, tasks: list[int]) -> "TestSet":
        """The exam of some of the tasks."""
        return type(self)(self.items, self.truth[tasks])

    def score(self, outputs: Tensor) -> list[TaskScores]:
        """From [T, items, classes] probabilities or [T, items, 1] values."""
        truth = self.truth.numpy()
        if self.truth.is_floating_point():
            return [TaskScores(errors(*task)) for task in zip(outputs[..., 0].cpu().numpy(), truth, strict=True)]
        return classification(outputs.mT.cpu().contiguous(), truth)

    def baseline(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """The scores of a constant answer: the test items' largest class, or the mean training value."""
        if self.truth.is_floating_point():
            tasks = zip(training_labels, self.truth.numpy(), strict=True)
            return [
                {f"mean_{k}": v for k, v in errors(labels.mean().numpy(), truth).items()} for labels, truth in tasks
            ]
        counts = (np.bincount(truth + 1)[1:] for truth in self.truth.numpy())
        return [{"majority": float(count.max() / count.sum())} if count.any() else {} for count in counts]


def errors(values: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    wrong = (values - truth)[~np.isnan(truth)].astype(np.float64)
    return {"mae": float(np.abs(wrong).mean()), "mse": float(np.square(wrong).mean())} if len(wrong) else {}


def most_likely(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """The top probability and its class, the first on a tie, from [T, classes, items]."""
    top = probabilities.amax(1)
    chosen = torch.zeros_like(top)
    count = probabilities.shape[1]
    for index in range(count):  # several times faster than torch's argmax over a short axis
        chosen = torch.maximum(chosen, (probabilities[:, index] - top).sign_().add_(1).mul_(count - index))
    return top, (count - chosen).long()


def classification(probabilities: Tensor, truth: np.ndarray) -> list[TaskScores]:
    """Accuracy, macro-F1, macro one-against-rest AUROC and calibration error, from [T, classes, items]."""
    count = probabilities.shape[1]
    confidence, chosen = (tensor.numpy() for tensor in most_likely(probabilities))
    marks = []
    for task, (labels, scored) in enumerate(zip(truth, truth >= 0, strict=True)):
        if not scored.any():
            marks.append(TaskScores({}))
            continue
        true, said, sure = labels[scored], chosen[task, scored], confidence[task, scored]
        confusion = np.bincount(true * count + said, minlength=count * count).reshape(count, count)
        actual, claimed, hits = confusion.sum(1), confusion.sum(0), confusion.diagonal()
        seen = actual + claimed > 0
        # Expected calibration error: over ten bins of confidence, how far it lies from the accuracy.
        gaps = np.bincount(np.minimum(sure * 10, 9).astype(np.int64), sure - (true == said))
        scores = {
            "accuracy": float(hits.sum() / len(true)),
            "macro_f1": float((2 * hits[seen] / (actual + claimed)[seen]).mean()),
            "calibration_error": float(np.abs(gaps).sum() / len(true)),
        }
        if np.count_nonzero(actual) > 1:
            scores["auroc"] = _auroc(probabilities[task].numpy().compress(scored, 1), true, actual)
        size = int(seen.nonzero()[0][-1]) + 1
        marks.append(TaskScores(scores, confusion[:size, :size].tolist() if size <= MAX_CONFUSION else None))
    return marks


def _auroc(probabilities: np.ndarray, true: np.ndarray, actual: np.ndarray) -> float:
    """The Mann-Whitney statistic for each class that occurs, averaged.

    Probabilities order as their bits do, so a flag in the lowest bit rides through a plain integer sort. Sorting once
    with the positives flagged and once with the negatives gives tied items their mean rank.
    """
    present = actual.nonzero()[0]
    bits = probabilities[present].astype(np.float32, copy=False).view(np.uint32) << 1
    flagged = bits | (true == present[:, None])
    ranks = np.arange(len(true), dtype=np.float64)
    high = (np.sort(flagged) & 1) @ ranks
    low = ranks.sum() - (np.sort(flagged ^ 1) & 1) @ ranks
    positives = actual[present]
    return float((((high + low) / 2 - positives * (positives - 1) / 2) / (positives * (len(true) - positives))).mean())
