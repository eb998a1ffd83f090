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
        #: The number of members that the present work has asked for.
        self._wanted = 0
        self._failures = 0
        self._stable_since = time.monotonic()

    @property
    def size(self) -> int:
        return len(self._actors)

    def run(self, work: Callable[[], R], workers: int, on_gpus: bool) -> R:
        """Return `work()`, which may `call` the members. Each has a CPU, and a whole GPU if `on_gpus`.

        If a member is lost and the work does not `recover` by itself, all start again and `work` is repeated, so it
        must resume from what it has saved. The work's own errors are not repeated.
        """
        self._wanted, self._failures = workers, 0
        size = min(workers, hosts.wait_for_room(on_gpus))
        lost = None
        while True:
            try:
                if lost:
                    self.recover(lost)
                elif (self.size, self._on_gpus) != (size, on_gpus):
                    self._start(size, on_gpus)
                return work()
            except BaseException as error:
                self.close()  # The other members may be waiting for the one that has failed.
                if not isinstance(error, MemberLost):
                    raise
                lost = error

    def recover(self, lost: "MemberLost") -> None:
        """Start all members again after one was lost. If its host stays away, fewer members go on."""
        self.close()
        self._failures = 1 if time.monotonic() - self._stable_since > STABLE_SECONDS else self._failures + 1
        if self._failures > RETRIES:
            raise WorkerLost(
                f"The job lost a worker {self._failures} times in a row ({lost}). "
                "Repeat the command to resume from the last checkpoint."
            )
        logger.info(f"The job lost a worker ({lost}).")
        size = _size_after_loss(self._wanted, self._on_gpus)
        logger.info(f"Resuming from the last checkpoint, on {size} of {self._wanted} workers.")
        self._start(size, self._on_gpus)

    def call(self, function: Callable[[Member], R]) -> list[R]:
        """Call `function` on all members at the same time, and return their results in the order of their ranks."""
        return _results([actor.call.remote("run", function) for actor in self._actors])

    def _start(self, size: int, on_gpus: bool) -> None:
        self.close()
        self._on_gpus, self._stable_since = on_gpus, time.monotonic()
        # CPUs are spread, so that a graph is divided among the memories of all hosts.
        reserved = self.enter_context(hosts.reserved(size, on_gpus, "PACK" if on_gpus else "SPREAD"))
        if not hosts.wait_until_granted(reserved, size, on_gpus):
            raise MemberLost("its host has gone")
        places = [PlacementGroupSchedulingStrategy(reserved, bundle) for bundle in range(size)]
        options = [{"num_cpus": 1, "num_gpus": int(on_gpus), "scheduling_strategy": place} for place in places]
        self._actors = actors = self.enter_context(start_actors(self._watchdog, "Worker", [Member] * size, options))
        self.callback(setattr, self, "_actors", [])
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


class MemberLost(Exception):
    """A member of a group has died, or can no longer reach the others."""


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
            raise MemberLost(str(cause).strip().splitlines()[-1][:300]) from None
    return [results[reference] for reference in references]


def _size_after_loss(workers: int, on_gpus: bool) -> int:
    """Return the size of the next group, after lost hosts have had a moment to come back."""
    hosts.ask_all(lambda: None)
    deadline = time.monotonic() + GRACE_SECONDS
    while hosts.slots(on_gpus) < workers and time.monotonic() < deadline:
        time.sleep(1)
    return min(hosts.wait_for_room(on_gpus), workers)
