"""A job's `sweep` section: the variants that it stands for, and the one table of their results."""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

from distgp.errors import InputError
from distgp.reporting.comparison import Row

MAX_VARIANTS = 10_000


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
