"""The one results table of a sweep or an experiment."""

import math
import statistics
from typing import Any

RESULTS = "results.parquet"
Row = dict[str, Any]


def in_brief(rows: list[Row]) -> list[Row]:
    """Without the lesser scores, so that a table fits a screen."""
    lesser = ("calibration_error", "floor_calibration_error", "floor_macro_f1", "floor_auroc")
    return [{name: value for name, value in row.items() if name not in lesser} for row in rows]


def over_seeds(rows: list[Row]) -> list[list[str]]:
    """A header and one line per setting. Floats are results, shown as mean ± standard deviation over the seeds."""
    columns = list(dict.fromkeys(name for row in rows for name in row if name != "seed"))
    results = [name for name in columns if any(isinstance(row.get(name), float) for row in rows)]
    settings = [name for name in columns if name not in results]
    groups: dict[tuple, list[list[Row]]] = {}
    seen: dict[tuple, int] = {}
    for row in rows:  # rows of one seed that differ only in floats stay apart
        key = tuple(str(row.get(name, "")) for name in settings)
        turn = seen[key, row.get("seed")] = seen.get((key, row.get("seed")), -1) + 1
        lines = groups.setdefault(key, [])
        lines += [[]] * (turn == len(lines))
        lines[turn].append(row)
    table = [[*settings, *results]]
    for key, lines in groups.items():
        table += [
            [*key, *(_mean([row[name] for row in line if row.get(name) is not None]) for name in results)]
            for line in lines
        ]
    return table


def _mean(values: list[float]) -> str:
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return f"{sum(values) / len(values):.4g}" if values else ""
    return f"{statistics.fmean(values):.4g} ± {statistics.pstdev(values):.2g}"
