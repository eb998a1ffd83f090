"""The one results table of a sweep or an experiment."""

import math
import statistics
from collections import defaultdict
from itertools import zip_longest
from typing import Any

from distgp.tuning.scores import REFERENCES

RESULTS = "results.parquet"
Row = dict[str, Any]


def main_columns(rows: list[Row]) -> list[Row]:
    """Without the lesser scores, so that a table fits a screen."""
    lesser = ["calibration_error", "brier", "constant_brier", "precision_100", "recall_10"]
    of_yardsticks = [*lesser, "macro_f1", "auroc"]
    lesser += [f"{name}_{metric}" for name in REFERENCES for metric in of_yardsticks]
    return [{name: value for name, value in row.items() if name not in lesser} for row in rows]


def aggregate_seeds(rows: list[Row]) -> list[list[str]]:
    """A header and one line per setting. Floats are results, shown as mean ± standard deviation over the seeds."""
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
