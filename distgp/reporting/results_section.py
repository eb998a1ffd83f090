"""The report's headline on tuned prompts: their scores beside the yardsticks."""

from collections.abc import Sequence

import numpy as np

from distgp.formats.prompts import PromptsRecord, TaskRecord
from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.page import Cell, Element, HtmlTable, Note, Picture, Section, Tiles, clipped, notes, quoted
from distgp.reporting.score_elements import calibration_picture, confusion_picture, difference, score_text
from distgp.reporting.task_order import by_metric
from distgp.tuning.scores import SHARES, summary_rows, title


def _against_references(method: str, metric: str, tasks: Sequence[TaskRecord]) -> tuple[Tiles, Picture | None]:
    own = np.array([task.scores[metric] for task in tasks])
    tiles: dict[str, str | Cell] = {f"mean {title(metric)}": score_text(metric, own.mean())}
    floor = np.array([task.scores.get(f"floor_{metric}", np.nan) for task in tasks])
    picture = None
    if method == "floor" or np.isnan(floor).any():
        tiles["scored tasks"] = f"{len(tasks):,}"
    else:
        better = own < floor if metric == "mae" else own > floor
        tiles["the floor: no training"] = score_text(metric, floor.mean())
        tiles["difference"] = difference(metric, own.mean(), floor.mean(), " points")
        tiles["tasks that beat the floor"] = f"{better.sum():,} of {len(tasks):,}"
        names = (f"{title(metric)} of the floor", f"{title(metric)} of {method}")
        side = "below" if metric == "mae" else "above"
        image = charts.parity_plot(floor, own, better, names, metric.startswith(SHARES))
        picture = Picture("Against the floor", image, f"One dot per task. Those {side} the line beat the floor.")
    compared = [task.scores for task in tasks if f"baseline_{metric}" in task.scores]
    if compared and method != "baseline":
        paired, baseline = (float(np.mean([one[name] for one in compared])) for name in (metric, f"baseline_{metric}"))
        tiles["the baseline"] = score_text(metric, baseline)
        tiles["difference to the baseline"] = difference(metric, paired, baseline, " points")
    return Tiles(tiles), picture


def _summed_confusion(tasks: Sequence[TaskRecord]) -> list[Element]:
    by_classes: dict[tuple, list[TaskRecord]] = {}
    for task in tasks:
        if task.confusion:
            by_classes.setdefault(tuple(task.classes or ()), []).append(task)
    if not by_classes:
        return []
    most = max(by_classes.values(), key=len)
    if len(most) == 1:
        return [confusion_picture("Confusion", most, f"Of task {quoted(most[0].name)}.")]
    return [confusion_picture("Confusion", most, f"Summed over the {len(most):,} tasks with these classes.")]


def results_section(record: PromptsRecord, tasks: Sequence[TaskRecord], embeddings: Sequence[Element]) -> Section:
    groups = by_metric(tasks)
    compared = [_against_references(record.method, metric, group) for metric, group in groups.items() if metric]
    elements: list[Element] = [tiles for tiles, _ in compared]
    total = counted(record.tasks, "task")
    if record.failed:
        elements.append(Note(f"{record.failed:,} of {total} failed; see Tasks.", warning=True))
    if None in groups:
        way_out = 'To get one, and a plot of calibration, give the labels a "split" column and mark some rows "test".'
        elements.append(Note(f"{len(groups[None]):,} of {total} had no test labels, and so no score. {way_out}"))
    elements += [*(picture for _, picture in compared if picture), *calibration_picture(tasks)]
    elements += [*_summed_confusion(tasks), *embeddings]
    if record.summary:
        header, *rows = summary_rows(record.method, record.summary)
        elements.append(HtmlTable("", header, rows, caption="Mean ± standard deviation over the tasks."))
    facts = [record.method, counted(record.tasks, f"{record.level} task")]
    if any(task.reliable is not None for task in tasks):
        facts.append(f"{sum(bool(task.reliable) for task in tasks):,} reliable")
    subtitle = " · ".join(filter(None, [*facts, clipped(record.store.source)]))
    return Section("Results", subtitle, [*elements, *notes(record.notes)])
