"""Read a run's metrics.jsonl: one JSON object per logged step."""

import json
from contextlib import suppress

from distgp.io.location import Location

METRICS = "metrics.jsonl"
#: Where a step's time goes. Each line has the seconds so far as `seconds_sample` and so on.
ACTIVITIES = ("sample", "fetch", "compute", "synchronise")


def read_metrics(run: Location) -> list[dict[str, float]]:
    """The lines up to the first damaged one; none if there is no such file yet."""
    lines = []
    with suppress(OSError, ValueError):
        for line in (run / METRICS).read().splitlines():
            lines.append(json.loads(line))
    return lines
