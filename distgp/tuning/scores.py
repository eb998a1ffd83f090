"""Scores as tables: one row per task, summaries beside the floor and the baseline, and the results of a sweep."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import pyarrow as pa
from pandas import DataFrame

from distgp.formats.manifest import Label
from distgp.formats.prompts import Spread, StartRecord, TaskRecord, TaskType
from distgp.log import counted

SCORES = "scores.parquet"
IMPORTANCE = "importance.parquet"
#: The metrics that are shares, and so are shown in per cent.
SHARES = ("accuracy", "macro_f1", "auroc", "majority", "hits", "precision", "recall", "average_precision")
TITLES = {
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "mae": "MAE",
    "mse": "MSE",
    "rmse": "RMSE",
    "r2": "R²",
    "mrr": "MRR",
    "brier": "Brier",
}
ORDER = (
    *("accuracy", "macro_f1", "auroc", "average_precision", "precision_10", "precision_100", "recall_10", "recall_100"),
    *("mrr", "hits_1", "hits_5", "hits_10", "mae", "mse", "rmse", "r2", "brier", "calibration_error"),
)
REFERENCES = ("floor", "baseline")
#: The smallest share of the weight for which a view is mentioned to the user.
NOTABLE_WEIGHT = 0.05
#: A task is judged by the first of these that it has.
MAIN_METRICS = ("mrr", "average_precision", "accuracy", "auroc", "precision_10", "mae")
#: The most families of tasks that a summary shows.
MAX_FAMILIES = 40
RESULTS = "results.parquet"
Row = dict[str, Any]


def label_type(labels: Sequence[Label]) -> pa.DataType:
    """Return the Arrow type for labels or task names: int64 if all are integers, and otherwise string."""
    return pa.int64() if all(isinstance(label, int) for label in labels) else pa.string()


def label_array(labels: Sequence[Label], kind: pa.DataType) -> pa.Array:
    return pa.array([str(label) for label in labels] if kind == pa.string() else labels, kind)


def score_table(tasks: Sequence[TaskRecord]) -> pa.Table:
    """Return the table of scores.parquet, which has one row for each task."""
    names = [task.name for task in tasks]
    columns = {
        "task": label_array(names, label_type(names)),
        "classes": pa.array([task.classes and len(task.classes) for task in tasks], pa.int64()),
        "labelled": pa.array([task.labelled for task in tasks]),
    }
    for metric in dict.fromkeys(metric for task in tasks for metric in task.scores):
        columns[metric] = pa.array([task.scores.get(metric) for task in tasks], pa.float64())
    columns["reliable"] = pa.array([task.reliable for task in tasks], pa.bool_())
    if any(task.prevalence is not None for task in tasks):
        columns["prevalence"] = pa.array([task.prevalence for task in tasks], pa.float64())
    columns["notes"] = pa.array([json.dumps(task.notes) if task.notes else None for task in tasks], pa.string())
    return pa.table(columns | {"error": pa.array([task.error for task in tasks], pa.string())})


def importance_table(tasks: Sequence[TaskRecord]) -> pa.Table:
    """Return the table of importance.parquet, which has one row for each task and column."""
    names = [task.name for task in tasks for _ in task.importance]
    weights = pa.Table.from_pylist([one.model_dump() for task in tasks for one in task.importance])
    return weights.add_column(0, "task", label_array(names, label_type(names)))


def suspicious_columns(tasks: Sequence[TaskRecord]) -> list[str]:
    """Return a warning for each column that predicts some task suspiciously well by itself."""
    found: dict[str, list[Label]] = {}
    for task in tasks:
        for one in (one for one in task.importance if one.suspicious):
            found.setdefault(f'column "{one.column}" of table "{one.table}"', []).append(task.name)
    return [
        f'Warning: {column} alone predicts {counted(len(names), "task")} suspiciously well, such as "{names[0]}". If '
        "it is filled in or changed after its row's time, the scores are too good. In that case list it under "
        '"ignore", and shard again.'
        for column, names in found.items()
    ]


def main_metric(task: TaskRecord) -> str | None:
    """Return the metric that a task is judged by.

    A task with a positive class is judged by its AUROC, because accuracy would favour the tasks with the rarest
    positives.
    """
    if task.prevalence is not None and task.type is not TaskType.RANKING and "auroc" in task.scores:
        return "auroc"
    return next((metric for metric in MAIN_METRICS if metric in task.scores), None)


def families(tasks: Sequence[TaskRecord]) -> dict[str, list[TaskRecord]]:
    """Group the scored tasks into those whose scores may be averaged, by a name for each group.

    Those are the tasks that are merely numbered, as drawn ones are, or whose names begin alike, as in "buys/toys".
    """
    found: dict[tuple[str, TaskType], list[TaskRecord]] = {}
    for task in (task for task in tasks if task.scores):
        stem, slash, _ = str(task.name).partition("/")
        found.setdefault(("tasks" if stem.isdecimal() and not slash else stem, task.type), []).append(task)
    return {f"{name} ({len(own):,})" if own[1:] else str(own[0].name): own for (name, _), own in found.items()}


def summarise(tasks: Sequence[TaskRecord]) -> dict[str, Spread]:
    """Return the mean and spread of each metric over the tasks that have it."""
    values: dict[str, list[float]] = {}
    for task in tasks:
        for metric, value in task.scores.items():
            values.setdefault(metric, []).append(value)
    return {metric: Spread.of(v) for metric, v in values.items()}


def score_rows(method: str, tasks: Sequence[TaskRecord]) -> list[list[str]]:
    """Return a header and rows with all metrics of one family of tasks, or else with the main metric of each family."""
    groups = families(tasks)
    if len(groups) < 2:
        return summary_rows(method, summarise(tasks)) if groups else []
    references = [name for name in REFERENCES if name != method]
    rows = [["", "score", method, *references, "constant"]]
    for name, own in list(groups.items())[:MAX_FAMILIES]:
        metric = main_metric(own[0]) or ""
        summary = summarise(own)
        keys = [
            metric,
            *(f"{one}_{metric}" for one in references),
            "majority" if metric == "accuracy" else f"mean_{metric}",
        ]
        cells = [shown(metric, summary.get(key)) for key in keys]
        rows.append(
            [name[:60], title(metric), *(cell if own[1:] else re.sub(r" ± [\d.]+", "", cell) for cell in cells)]
        )
    more = len(groups) - MAX_FAMILIES
    return rows + [[f"{more:,} more in {SCORES}", *[""] * (len(rows[0]) - 1)]] * (more > 0)


def chosen_views(tasks: Sequence[TaskRecord]) -> list[str]:
    """Return a note on the views' mean weights, if the tasks have `weight_*` notes."""
    notes = DataFrame([task.notes for task in tasks if task.error is None])
    weights = notes.filter(regex="^weight_").select_dtypes("number").fillna(0).mean().sort_values(ascending=False)
    parts = [
        f"{name.removeprefix('weight_')} {weight:.0%}" for name, weight in weights.items() if weight >= NOTABLE_WEIGHT
    ]
    return [f"The views' weights, on average over the tasks: {', '.join(parts)}."] if parts else []


def unreliable(tasks: Sequence[TaskRecord]) -> list[str]:
    """Return notes on the tasks that nothing has checked, and on those whose labels do not show that they work."""
    doubtful = [task for task in tasks if task.error is None and not task.reliable]
    notes = []
    if names := [task.name for task in doubtful if not (task.labelled or task.scores)]:
        notes.append(
            f'Nothing has checked {len(names):,} of {counted(len(tasks), "task")}, such as "{names[0]}". Without '
            "labels they are not called reliable. `distgp suggest` picks items to label, for `tune --update`."
        )
    if names := [task.name for task in doubtful if task.labelled or task.scores]:
        notes.append(
            f'Not reliable: {len(names):,} of {counted(len(tasks), "task")}, such as "{names[0]}". Their labels do not '
            f"show that they beat chance; see {SCORES}."
        )
    return notes


def title(metric: str) -> str:
    return TITLES.get(metric) or re.sub(r"_(?=\d+$)", "@", metric.replace("hits_", "Hits@")).replace("_", " ")


def shown(metric: str, spread: Spread | None) -> str:
    if spread is None:
        return ""
    if metric.startswith(SHARES):
        return f"{100 * spread.mean:.1f} ± {100 * spread.std:.1f}%"
    return f"{spread.mean:.3f} ± {spread.std:.3f}"


def summary_rows(method: str, summary: Mapping[str, Spread]) -> list[list[str]]:
    """Return a header and rows with the mean ± standard deviation of the method and of its references."""
    metrics = [metric for metric in ORDER if metric in summary]
    constant = {"accuracy": summary.get("majority"), "brier": summary.get("constant_brier")}
    rows = [["", *map(title, metrics)], [method, *(shown(metric, summary[metric]) for metric in metrics)]]
    for reference in REFERENCES:
        if method != reference and any(f"{reference}_{metric}" in summary for metric in metrics):
            rows.append([reference, *(shown(metric, summary.get(f"{reference}_{metric}")) for metric in metrics)])
    if "majority" in summary:
        rows.append(["majority class", *(shown(metric, constant.get(metric)) for metric in metrics)])
    if "mean_mae" in summary:
        rows.append(["training mean", *(shown(metric, summary.get(f"mean_{metric}")) for metric in metrics)])
    return rows


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return rows as plain text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def start_rows(record: StartRecord) -> list[list[str]]:
    """Return rows that compare a meta-learned start with a random one, the floor, the baseline and a constant."""
    count = record.schedule["scored_tasks"]
    rows = [[f"{count:,} held-out tasks", "accuracy", "query loss"]]
    references = {name: f"_{name}" for name in REFERENCES if f"accuracy_{name}" in record.summary}
    for name, suffix in ({"meta-learned start": "", "random start": "_random_start"} | references).items():
        rows.append([name, *(shown(metric, record.summary.get(metric + suffix)) for metric in ("accuracy", "loss"))])
    rows.append(["majority class", "50.0%", ""])
    gain = record.summary["accuracy_gain"]
    error = gain.std / max(1, count - 1) ** 0.5
    return [*rows, ["gain over random", f"{100 * gain.mean:+.1f} points", f"(standard error {100 * error:.1f})"]]


def main_columns(rows: list[Row]) -> list[Row]:
    """Return the rows of a sweep or an experiment without their minor scores, so that the table fits a screen."""
    lesser = ["calibration_error", "brier", "constant_brier", "precision_100", "recall_10"]
    of_references = [*lesser, "macro_f1", "auroc"]
    lesser += [f"{name}_{metric}" for name in REFERENCES for metric in of_references]
    lesser += [f"{name}_{metric}" for name in (*REFERENCES, "mean") for metric in ("rmse", "r2")]
    return [{name: value for name, value in row.items() if name not in lesser} for row in rows]


def aggregate_seeds(rows: list[Row]) -> list[list[str]]:
    """Return a header and one line per setting, with each float column as mean ± standard deviation over seeds."""
    columns = list(dict.fromkeys(name for row in rows for name in row if name != "seed"))
    results = [name for name in columns if any(isinstance(row.get(name), float) for row in rows)]
    settings = [name for name in columns if name not in results]
    groups: dict[tuple, dict[Any, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[tuple(str(row.get(name, "")) for name in settings)][row.get("seed")].append(row)
    table = [[*settings, *results]]
    for setting, by_seed in groups.items():
        # Rows of one seed that differ only in floats stay apart: the n-th rows of all seeds make a line.
        for line in zip_longest(*by_seed.values(), fillvalue=Row()):
            table.append([*setting, *(_mean(line, name) for name in results)])
    return table


def _mean(rows: tuple[Row, ...], column: str) -> str:
    values = [row[column] for row in rows if row.get(column) is not None]
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return f"{sum(values) / len(values):.4g}" if values else ""
    return f"{statistics.fmean(values):.4g} ± {statistics.pstdev(values):.2g}"
