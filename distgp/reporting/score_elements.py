"""Scores as the report's cells and pictures."""

from collections.abc import Sequence

import numpy as np

from distgp.formats.prompts import TaskRecord
from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.page import Cell, Element, Picture, formatted
from distgp.tuning.scores import SHARES


def score_text(metric: str, value: float | None) -> str:
    if value is None:
        return "–"
    if metric.startswith(SHARES):
        return f"{value:.1%}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 1000 else formatted(value)


def difference(metric: str, score: float, floor: float | None, unit: str = "") -> Cell:
    if floor is None:
        return Cell("–")
    gap = score - floor
    text = score_text(metric, abs(gap))
    if metric.startswith(SHARES):
        text = f"{100 * abs(gap):.1f}{unit}"
        gap = round(gap, 3)
    if not gap:
        return Cell(text)
    sign = "+" if gap > 0 else "−"
    return Cell(sign + text, "good" if (gap < 0) == (metric == "mae") else "bad")


def confusion_picture(heading: str, tasks: Sequence[TaskRecord], caption: str) -> Picture:
    """The tasks have the same classes. A matrix may stop short of them, or go on to classes that only tests have."""
    matrices = [task.confusion or [] for task in tasks]
    size = max(map(len, matrices))
    total = np.zeros((size, size), np.int64)
    for counts in matrices:
        total[: len(counts), : len(counts)] += counts
    classes = tasks[0].classes or []
    names = [*classes, *["(unseen)"] * (size - len(classes))]
    return Picture(heading, charts.confusion(total, names), f"{caption} In per cent of each true class.")


def calibration_picture(tasks: Sequence[TaskRecord]) -> list[Element]:
    counts = [task.calibration for task in tasks if task.calibration]
    if not counts:
        return []
    bins = np.sum(counts, 0)
    items, stated, true = bins[bins[:, 0] > 0].T
    caption = (
        f"The test items of {counted(len(counts), 'task')}, by tenths of their score; larger dots hold more. Below the "
        "line, scores promise too much. With two classes the score is that of the positive or rarer one."
    )
    return [Picture("Calibration", charts.calibration(stated / items, true / items, items), caption)]
