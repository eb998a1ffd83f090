"""The lines of a run's log."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distgp.pretraining.objectives.base import Objective
from distgp.sampling.sampler import Sampler
from distgp.store.metrics import ACTIVITIES


class Meter:
    """Averages losses between log lines, and divides the time among `ACTIVITIES`."""

    def __init__(self, objective: Objective, samplers: Sequence[Sampler], earlier: dict[str, float]) -> None:
        """`earlier` is the last line of the run that this one resumes."""
        self._objective = objective
        self._names = [phase.name for phase in objective.phases()]
        self._samplers = samplers
        self.losses: list[Tensor] = []
        self._earlier = earlier
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._began = self._logged = time.perf_counter()

    def _fetch_seconds(self) -> float:
        return sum(sampler.fetch_seconds for sampler in self._samplers)

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Books the wait for each batch. Work that was done ahead has cost nothing."""
        asked, fetched = time.perf_counter(), self._fetch_seconds()
        for batch in batches:
            waited = time.perf_counter() - asked
            fetching = min(self._fetch_seconds() - fetched, waited)
            self._seconds["fetch"] += fetching
            self._seconds["sample"] += waited - fetching
            yield batch
            asked, fetched = time.perf_counter(), self._fetch_seconds()

    def line(self) -> dict[str, float]:
        means = torch.stack(self.losses).mean(0).tolist()  # a GPU has only now caught up
        line = dict(zip(self._names, means, strict=True))
        line |= {name: float(value.detach()) for name, value in self._objective.logs.items()}
        now = time.perf_counter()
        line["steps_per_second"] = len(self.losses) / (now - self._logged)
        self.losses = []
        self._logged = now
        self._seconds["synchronise"] = self._objective.world.seconds
        self._seconds["compute"] += now - self._began - sum(self._seconds.values())
        for activity, seconds in self._seconds.items():
            line[f"seconds_{activity}"] = round(self._earlier.get(f"seconds_{activity}", 0.0) + seconds, 4)
        return line
