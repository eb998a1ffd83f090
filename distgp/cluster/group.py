"""A group of actors that work in step with each other: to train, or to make passes over the edges."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distgp.cluster import hosts
from distgp.cluster.member import Member
from distgp.cluster.worker import RETRIES, Watchdog, WorkerLost, fetch, start_actors
from distgp.errors import PeerLost
from distgp.executor import R
from distgp.log import logger

#: How long a lost host is waited for before the group goes on without it.
GRACE_SECONDS = 10
#: Once a group has worked for this long, its earlier failures no longer count against its retries.
STABLE_SECONDS = 600


class Group(ExitStack):
    """Actors that form a torch process group. They stay until it is closed, so that a stage starts them only once."""

    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__()
        self._watchdog = watchdog
        self._actors: list[Any] = []
        self._on_gpus = False

    @property
    def size(self) -> int:
        return len(self._actors)

    def run(self, work: Callable[[], R], workers: int, on_gpus: bool) -> R:
        """Return `work()`, which may `call` the members. Each has a CPU, and a whole GPU if `on_gpus`.

        If a member is lost, all start again and `work` is repeated, so it must resume from what it has saved. If a host
        stays away, fewer members go on. The work's own errors are not repeated.
        """
        size = min(workers, hosts.wait_for_room(on_gpus))
        failures = 0
        while True:
            began = time.monotonic()
            try:
                if (self.size, self._on_gpus) != (size, on_gpus):
                    self.close()
                    self._start(size, on_gpus)
                return work()
            except BaseException as error:
                self.close()  # The other members may be waiting for the one that has failed.
                if not isinstance(error, _MemberLost):
                    raise
                cause = str(error)
            failures = 1 if time.monotonic() - began > STABLE_SECONDS else failures + 1
            if failures > RETRIES:
                raise WorkerLost(
                    f"The job lost a worker {failures} times in a row ({cause}). "
                    "Repeat the command to resume from the last checkpoint."
                )
            logger.info(f"The job lost a worker ({cause}).")
            size = _size_after_loss(workers, on_gpus)
            logger.info(f"Resuming from the last checkpoint, on {size} of {workers} workers.")

    def call(self, function: Callable[[Member], R]) -> list[R]:
        """Call `function` on all members at the same time, and return their results in the order of their ranks."""
        return _results([actor.call.remote("run", function) for actor in self._actors])

    def _start(self, size: int, on_gpus: bool) -> None:
        # CPUs are spread, so that a graph is divided among the memories of all hosts.
        reserved = self.enter_context(hosts.reserved(size, on_gpus, "PACK" if on_gpus else "SPREAD"))
        if not hosts.wait_until_granted(reserved, size, on_gpus):
            raise _MemberLost("its host has gone")
        places = [PlacementGroupSchedulingStrategy(reserved, bundle) for bundle in range(size)]
        options = [{"num_cpus": 1, "num_gpus": int(on_gpus), "scheduling_strategy": place} for place in places]
        self._actors = actors = self.enter_context(start_actors(self._watchdog, "Worker", [Member] * size, options))
        self.callback(setattr, self, "_actors", [])
        self._on_gpus = on_gpus
        seats = self.call(Member.seat)
        # In this order a host's members own neighbouring parts, and mostly those that its shard actors have decoded.
        order = sorted(range(size), key=lambda index: seats[index].host)
        self._actors = actors = [actors[index] for index in order]
        seats = [seats[index] for index in order]
        if {seat.host for seat in seats} == {ray.get_runtime_context().get_node_id()}:
            meeting = os.path.join(self.enter_context(tempfile.TemporaryDirectory(prefix="distgp-group-")), "store")
        else:
            (meeting,) = _results([actors[0].call.remote("listen", size)])
        _results([actor.call.remote("join", index, seats, meeting) for index, actor in enumerate(actors)])


class _MemberLost(Exception):
    pass


def _results(references: list[Any]) -> list[Any]:
    """Return the members' results. The first failure is raised at once, because the others may never finish."""
    waiting = references
    results = {}
    while waiting:
        (done,), waiting = ray.wait(waiting)
        try:
            results[done] = fetch(done)
        except (PeerLost, WorkerLost) as error:
            cause = error.__cause__ or getattr(error, "cause", error)
            raise _MemberLost(str(cause).strip().splitlines()[-1][:300]) from None
    return [results[reference] for reference in references]


def _size_after_loss(workers: int, on_gpus: bool) -> int:
    """Return the size of the next group, after lost hosts have had a moment to come back."""
    hosts.ask_all(lambda: None)
    deadline = time.monotonic() + GRACE_SECONDS
    while hosts.slots(on_gpus) < workers and time.monotonic() < deadline:
        time.sleep(1)
    return min(hosts.wait_for_room(on_gpus), workers)
