"""A job's `sweep` section: the variants that it stands for."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from distgp.config import with_nested
from distgp.errors import InputError
from distgp.reporting.comparison import Row

MAX_VARIANTS = 10_000


def overridden(job: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`job` with changes such as {"tune.shots": 5}. None removes, and a change to "shard" reaches each store."""
    result = dict(job)
    for path, value in changes.items():
        result = with_nested(result, path, value, remove=value is None)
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
