"""Fan work out over actors that each keep one GPU.

Ray would give a task any free card and any idle process. But CUDA binds a process to its first card for good, and an
idle process would keep its graph there.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from distgp.cluster import hosts
from distgp.cluster.ray_executor import RayExecutor, WorkerLost, run_alone, start_actors
from distgp.cluster.watchdog import Watchdog
from distgp.cluster.worker import RETRIES, Broadcast, TaskWorker
from distgp.executor import R, Rank, S, T
from distgp.io.location import Location
from distgp.log import logger


def even_share(workers: int, cards: int, smallest: float) -> tuple[int, float]:
    """The workers to start and each one's share of a card, such that no card is fuller than another or left idle.

    Ray fills one card before it begins the next, so a card's shares must add up to all of it.
    """
    per_card = min(max(1, workers // cards), int(1 / smallest))
    return min(workers, per_card * cards), 1 / per_card


class CardExecutor(RayExecutor):
    def __init__(self, workers: int, card_share: float, watchdog: Watchdog) -> None:
        super().__init__(workers, card_share, watchdog)
        self.card_share = card_share
        self._pool: list[Any] = []
        self._stack = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_stack": None}

    def close(self) -> None:
        """End the actors, which frees their cards. The next call starts new ones."""
        self._stack.close()
        self._pool = []

    def _start(self) -> None:
        if self._pool:
            return
        count = min(self.workers, hosts.wait_for_room(self.gpus))
        options = self.actor_options(restarts=0)  # one that waits for its lost host would hold up its items for ever
        self._pool = self._stack.enter_context(start_actors(self.watchdog, "Worker", [TaskWorker] * count, options))

    def mapper(self, function: Callable[[S, T], R], shared: S) -> Callable[[Iterable[T]], Iterator[R]]:
        if self.in_driver:
            return _RestartingMap(self, (function, shared), slice(None))
        if not self.may_fan_out or len(self._pool) < 2:
            return lambda items: (function(shared, item) for item in items)
        job = Broadcast.of((function, shared))
        return lambda items: self.on_actors(self._pool[1:], job, items)  # this is the first actor, in `once`

    def once(self, function: Callable[[S], R], shared: S) -> R:
        if not self.in_driver:
            return function(shared)
        (result,) = _RestartingMap(self, (run_alone, (function, shared)), slice(1))([None])
        return result

    def on_actors(self, actors: list[Any], job: Broadcast, items: Iterable[Any]) -> Iterator[Any]:
        return self._in_order(lambda lane, item: actors[lane].call.remote("run", job, item), items, len(actors))

    def run_ranks(self, work: Callable[[Rank], None], scratch: Location) -> None:
        self.close()
        super().run_ranks(work, scratch)

    def actors(self, factory: Callable[[], Any], method: str) -> AbstractContextManager[Any]:  # type: ignore[override]
        self.close()
        return super().actors(factory, method)


class _RestartingMap:
    """Maps over some of the executor's actors. If one is lost, all start again on the hosts that are left."""

    def __init__(self, executor: CardExecutor, job: tuple[Callable, Any], lanes: slice) -> None:
        self._executor = executor
        self._job = job
        self._lanes = lanes
        self._sent_to: list[Any] | None = None

    def _attempt(self, items: Iterable[Any]) -> Iterator[Any]:
        executor = self._executor
        executor._start()
        if self._sent_to is not executor._pool:  # the job may hold the executor, and with it these actors
            self._broadcast = Broadcast.of(self._job)
            self._sent_to = executor._pool
        return executor.on_actors(executor._pool[self._lanes], self._broadcast, items)

    def __call__(self, items: Iterable[Any]) -> Iterator[Any]:
        unanswered: deque[Any] = deque()

        def noted() -> Iterator[Any]:
            for item in items:
                unanswered.append(item)
                yield item

        fresh = noted()
        failures = 0
        while True:
            try:
                for result in self._attempt(itertools.chain(list(unanswered), fresh)):
                    unanswered.popleft()
                    failures = 0
                    yield result
                return
            except WorkerLost:
                failures += 1
                if failures > RETRIES:
                    raise
            logger.info("A worker was lost. Starting the workers again, for the items that are not finished.")
            self._executor.close()
            hosts.ask_all(lambda: None)
