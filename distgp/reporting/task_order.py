"""The order in which the report shows tasks: the reliable ones first, and among those the strongest."""

import math
from collections.abc import Sequence

from distgp.formats.prompts import TaskRecord, TaskType

#: A task is judged by the first of these that it has.
MAIN_METRICS = ("mrr", "average_precision", "accuracy", "auroc", "precision_10", "mae")


def main_metric(task: TaskRecord) -> str | None:
    """Accuracy would put the rarest classes first, so a task that looks for one class goes by its AUROC."""
    if task.prevalence is not None and task.type is not TaskType.RANKING and "auroc" in task.scores:
        return "auroc"
    return next((metric for metric in MAIN_METRICS if metric in task.scores), None)


def is_unreliable(task: TaskRecord) -> bool:
    """Prompts of format version 1 do not say."""
    return task.reliable is False


def _strength(task: TaskRecord) -> float:
    """Higher is better. Targets have different scales, so an error counts relative to that of the training mean."""
    metric = main_metric(task)
    if metric is None:
        return task.deviations or 0.0
    if metric != "mae":
        return task.scores[metric]
    if constant := task.scores.get("mean_mae", 1.0):
        return -task.scores["mae"] / constant
    return -math.inf if task.scores["mae"] else 0.0


def by_metric(tasks: Sequence[TaskRecord]) -> dict[str | None, list[TaskRecord]]:
    """The tasks that have a prompt, strongest first, by main metric; the unscored ones under None."""
    ranked = sorted((task for task in tasks if task.error is None), key=_strength, reverse=True)
    groups = {metric: [task for task in ranked if main_metric(task) == metric] for metric in (*MAIN_METRICS, None)}
    return {metric: group for metric, group in groups.items() if group}


def in_order(tasks: Sequence[TaskRecord]) -> list[TaskRecord]:
    return sorted((task for group in by_metric(tasks).values() for task in group), key=is_unreliable)
