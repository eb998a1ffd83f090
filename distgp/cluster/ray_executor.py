"""Fan work out over Ray tasks or actors. On GPUs, card_executor.py takes the place of the tasks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import ray

from distgp.cluster import hosts
from distgp.cluster.watchdog import Watchdog
from distgp.cluster.worker import RETRIES, Broadcast, ObjectActor, run_task
from distgp.errors import DistgpError
from distgp.executor import Executor, R, Rank, S, T
from distgp.io.location import Location
from distgp.log import logger

#: How often a long wait is looked into, or mentioned.
NOTICE_SECONDS = 60
#: Finished results per worker that may wait for an earlier one. This bounds memory.
RESULTS_AHEAD = 4
#: How long cancelled tasks get to stop writing, before the caller cleans up.
CANCEL_SECONDS = 10

#: Whether this is the single task of `once`, beside which all other workers are free.
_alone = ContextVar("alone", default=False)


class WorkerLost(DistgpError):
    pass


class RayExecutor(Executor):
    def __init__(self, workers: int, gpus: float, watchdog: Watchdog) -> None:
        """Each worker reserves one CPU, and the share `gpus` of a card."""
        super().__init__(workers, "cuda" if gpus else "cpu")
        self.gpus = gpus
        self.watchdog = watchdog
        self._driver = ray.get_runtime_context().get_worker_id()

    @property
    def in_driver(self) -> bool:
        return ray.get_runtime_context().get_worker_id() == self._driver

    @property
    def may_fan_out(self) -> bool:
        """Workers that all did would wait for each other."""
        return self.in_driver or (_alone.get() and self.workers > 1)

    def mapper(self, function: Callable[[S, T], R], shared: S) -> Callable[[Iterable[T]], Iterator[R]]:
        if not self.may_fan_out:
            return super().mapper(function, shared)
        job = Broadcast.of((function, shared))
        task = ray.remote(num_cpus=1, max_retries=RETRIES)(run_task)
        # Where Ray has no room for more calls than workers, the next ones can wait there, and start without a gap.
        lanes = 2 * self.workers if hosts.slots(self.gpus) <= self.workers else self.workers
        return lambda items: self._in_order(lambda _, item: task.remote(self.watchdog, job, item), items, lanes)

    def once(self, function: Callable[[S], R], shared: S) -> R:
        if len(hosts.alive()) == 1:
            return function(shared)  # here it has every core, and it fills the cache that the workers read
        return next(self.map(run_alone, (function, shared), [None]))

    def run_ranks(self, work: Callable[[Rank], None], scratch: Location) -> None:
        from distgp.cluster.train import TrainerGroup  # Ray Train is slow to import

        TrainerGroup(self.workers, self.gpus, self.watchdog, scratch).run(work)

    def check_readable(self, path: Location) -> None:
        hosts.check_readable(path)

    def check_shared(self, folder: Location) -> None:
        hosts.check_shared(folder)

    def actor_options(self, restarts: int) -> list[dict]:
        places = hosts.actor_options(lambda host: hosts.slots(self.gpus, [host]))
        return [place | {"num_gpus": self.gpus, "max_restarts": restarts} for place in places]

    @contextmanager
    def actors(self, factory: Callable[[], Any], method: str) -> Iterator[Callable[[Iterable[Any]], Iterator[Any]]]:
        options = self.actor_options(RETRIES)
        with start_actors(self.watchdog, "Worker", [factory] * self.workers, options) as actors:

            def submit(lane: int, item: Any) -> Any:
                return actors[lane].call.remote(method, item)

            yield lambda items: self._in_order(submit, items, len(actors))

    def _in_order(self, submit: Callable[[int, T], Any], items: Iterable[T], lanes: int) -> Iterator[Any]:
        """Keep one call running in each lane, and yield the results in the order of the items."""
        waiting = enumerate(items)
        free_lanes = list(range(lanes))
        running: dict[Any, tuple[int, int]] = {}
        finished: dict[int, Any] = {}
        wanted = 0
        try:
            while True:
                if len(finished) < RESULTS_AHEAD * self.workers:
                    for position, item in itertools.islice(waiting, len(free_lanes)):
                        lane = free_lanes.pop()
                        running[submit(lane, item)] = (position, lane)
                if wanted in finished:
                    yield fetch(finished.pop(wanted))
                    wanted += 1
                elif running:
                    reference = self._wait(list(running))
                    position, lane = running.pop(reference)
                    finished[position] = reference
                    free_lanes.append(lane)
                else:
                    return
        finally:
            for reference in running:
                ray.cancel(reference)
            if running:
                ray.wait(list(running), num_returns=len(running), timeout=CANCEL_SECONDS, fetch_local=False)

    def _wait(self, references: list[Any]) -> Any:
        while not (ready := ray.wait(references, timeout=NOTICE_SECONDS, fetch_local=False)[0]):
            hosts.wait_for_room(self.gpus)
        return ready[0]


def run_alone(job: tuple[Callable[[S], R], S], _: None) -> R:
    function, shared = job
    token = _alone.set(True)
    try:
        return function(shared)
    finally:
        _alone.reset(token)


@contextmanager
def start_actors(
    watchdog: Watchdog, name: str, factories: Sequence[Callable[[], Any]], options: Sequence[dict]
) -> Iterator[list[Any]]:
    """An `ObjectActor` for each factory, with the `options` in turn. A call is repeated while restarts are left."""
    actor_class = ray.remote(max_task_retries=-1)(ObjectActor)
    actors = []
    try:
        for number, (factory, own) in enumerate(zip(factories, itertools.cycle(options))):
            arguments = (watchdog, f"{name} {number}", Broadcast.of(factory, inline=True))
            actors.append(actor_class.options(**own).remote(*arguments))
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


def fetch(references: Any, waiting_for: str = "a result") -> Any:
    """`ray.get`, with a worker's error raised as it was raised there."""
    try:
        for waited in itertools.count(NOTICE_SECONDS, NOTICE_SECONDS):
            try:
                return ray.get(references, timeout=NOTICE_SECONDS)
            except ray.exceptions.GetTimeoutError:
                logger.info(f"Still waiting for {waiting_for}, after {waited} seconds.")
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, DistgpError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise WorkerLost(
            f"A worker was lost too many times ({str(error).splitlines()[0]}). "
            "Finished work is kept: repeat the command to resume."
        ) from None
