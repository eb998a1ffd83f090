"""A job's `sweep` section: the variants that it stands for, and the one table of their results."""

import copy
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

from distgp.errors import InputError

MAX_VARIANTS = 10_000
Row = dict[str, Any]


def overridden(job: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`job` with changes such as {"tune.shots": 5}. A change to "shard" reaches each of its stores."""
    result = copy.deepcopy(dict(job))
    for key, value in changes.items():
        section, dot, name = key.partition(".")
        if not dot:
            result.pop(key, None) if value is None else result.update({key: copy.deepcopy(value)})
            continue
        found = result[section] = result.get(section) or {}
        for settings in found if isinstance(found, list) else [found]:
            if not isinstance(settings, dict):
                raise InputError(f'"{key}" cannot be set, because "{section}" is not a section.')
            settings.pop(name, None) if value is None else settings.update({name: value})
    return result


def variants(job: Mapping[str, Any]) -> list[tuple[Row, dict[str, Any]]]:
    """For each point of the sweep: its place on every axis, and its whole job. Without a sweep there is one."""
    axes = job.get("sweep") or {}
    if not isinstance(axes, dict):
        raise InputError('"sweep" must map each setting to its values, such as "tune.shots: [1, 5]".')
    choices = []
    for name, axis in axes.items():
        if isinstance(axis, list) and axis:
            choices.append([(_cell(value), {name: value}) for value in axis])
        elif isinstance(axis, dict) and axis and all(isinstance(changes or {}, dict) for changes in axis.values()):
            choices.append([(label, changes or {}) for label, changes in axis.items()])
        else:
            raise InputError(f'sweep: "{name}" needs a list of values, or names that each have their own settings.')
    if math.prod(map(len, choices)) > MAX_VARIANTS:
        raise InputError(f"sweep: has more than {MAX_VARIANTS:,} variants.")
    found = []
    for point in itertools.product(*choices):
        variant = {key: value for key, value in job.items() if key != "sweep"}
        for _, changes in point:
            variant = overridden(variant, changes)
        found.append(({name: label for name, (label, _) in zip(axes, point, strict=True)}, variant))
    return found


def _cell(value: Any) -> Any:
    return value if isinstance(value, int | str) else str(value)  # floats in a row are results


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
