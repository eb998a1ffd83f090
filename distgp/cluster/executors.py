"""The executors that fan work out over Ray: as tasks on CPUs, and on actors that each keep one GPU."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import ray

from distgp.cluster import hosts
from distgp.cluster.worker import (
    NOTICE_SECONDS,
    RETRIES,
    Broadcast,
    TaskWorker,
    Watchdog,
    WorkerLost,
    fetch,
    run_task,
    start_actors,
    threads,
)
from distgp.executor import Executor, R, Rank, S, T
from distgp.io.location import Location
from distgp.log import logger

if TYPE_CHECKING:
    from distgp.cluster.group import Group

#: For each worker, this many finished results may wait for an earlier one. It bounds memory.
RESULTS_AHEAD = 4
#: How long cancelled tasks get to stop writing, before the caller cleans up.
CANCEL_SECONDS = 10

#: Whether this process runs the single task of `once`, so that all other workers are free.
_alone = ContextVar("alone", default=False)


class RayExecutor(Executor):
    def __init__(self, workers: int, gpus: float, watchdog: Watchdog) -> None:
        """Each worker reserves one CPU, and the share `gpus` of a GPU."""
        super().__init__(workers, "cuda" if gpus else "cpu")
        self.gpus = gpus
        self.watchdog = watchdog
        self._driver = ray.get_runtime_context().get_worker_id()
        self._group: Group | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_group": None}

    def close(self) -> None:
        """End the actors that it keeps, which frees their CPUs and GPUs. The next call starts new ones."""
        self._end_group()

    def _end_group(self) -> None:
        if self._group is not None:
            self._group.close()

    @property
    def in_driver(self) -> bool:
        return ray.get_runtime_context().get_worker_id() == self._driver

    @property
    def may_fan_out(self) -> bool:
        """Whether this process may submit work. If all workers did so, they would wait for each other."""
        return self.in_driver or (_alone.get() and self.workers > 1)

    def mapper(self, function: Callable[[S, T], R], shared: S) -> Callable[[Iterable[T]], Iterator[R]]:
        if not self.may_fan_out:
            return super().mapper(function, shared)
        job = Broadcast.of((function, shared))
        task = ray.remote(num_cpus=1, max_retries=RETRIES)(run_task)
        # Where Ray has no room for more calls than workers, the next ones can wait there, and start without a gap.
        lanes = 2 * self.workers if hosts.slots(self.gpus) <= self.workers else self.workers

        def call(items: Iterable[T]) -> Iterator[R]:
            self._end_group()
            return self._in_order(lambda _, item: task.remote(self.watchdog, job, item), items, lanes)

        return call

    def once(self, function: Callable[[S], R], shared: S) -> R:
        if len(hosts.alive()) == 1:
            return function(shared)  # here it has every core, and it fills the cache that the workers read
        return next(self.map(run_alone, (function, shared), [None]))

    def _in_group(self, work: Callable[["Group"], R], workers: int, on_gpus: bool) -> R:
        from distgp.cluster.group import Group  # It imports torch, which `shard` does without.

        self._group = group = Group(self.watchdog) if self._group is None else self._group
        return group.run(lambda: work(group), workers, on_gpus)

    def run_ranks(self, work: Callable[[Rank], None]) -> None:
        job = Broadcast.of(work)
        self._in_group(lambda group: group.call(lambda member: member.train(job)), self.workers, bool(self.gpus))

    def passes(self, work: Callable[[Any], R], graph: Any) -> R:
        from distgp.cluster import divided_graph

        owners, on_gpus = divided_graph.owners_of(graph, self.workers, bool(self.gpus))
        if owners < 2 or not self.in_driver:
            device = self.device
            return self.once(lambda graph: work(graph.for_passes(device)), graph)
        return self._in_group(partial(divided_graph.run_divided, work, graph.store, self.workers), owners, on_gpus)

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
    """Run the task of `once` in a worker, which has its whole host and may fan out over the other workers."""
    function, shared = job
    token = _alone.set(True)
    try:
        with threads(hosts.own_cores()):
            return function(shared)
    finally:
        _alone.reset(token)


def even_share(workers: int, gpu_count: int, smallest: float) -> tuple[int, float]:
    """Return how many workers to start and each one's share of a GPU, such that all GPUs have equally many.

    Ray fills one GPU before it begins the next, so a GPU's shares must add up to all of it.
    """
    per_gpu = min(max(1, workers // gpu_count), int(1 / smallest))
    return min(workers, per_gpu * gpu_count), 1 / per_gpu


class GpuExecutor(RayExecutor):
    """Runs work on a pool of actors, each of which keeps one GPU.

    Ray would give a task any free GPU and any idle process. But CUDA binds a process to its first GPU for good, and an
    idle process would keep its graph there.
    """

    def __init__(self, workers: int, gpu_share: float, watchdog: Watchdog) -> None:
        super().__init__(workers, gpu_share, watchdog)
        self.gpu_share = gpu_share
        self._pool: list[Any] = []
        self._stack = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stack": None}

    def close(self) -> None:
        super().close()
        self._end_pool()

    def _end_pool(self) -> None:
        self._stack.close()
        self._pool = []

    def _start(self) -> None:
        if self._pool:
            return
        self._end_group()
        count = min(self.workers, hosts.wait_for_room(self.gpus))
        options = self.actor_options(restarts=0)  # one that waits for its lost host would hold up its items for ever
        factories = [partial(TaskWorker, hosts.cores_for_each(self.gpus))] * count
        self._pool = self._stack.enter_context(start_actors(self.watchdog, "Worker", factories, options))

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

    def _in_group(self, work: Callable[["Group"], R], workers: int, on_gpus: bool) -> R:
        self._end_pool()
        return super()._in_group(work, workers, on_gpus)

    def actors(self, factory: Callable[[], Any], method: str) -> AbstractContextManager[Any]:  # type: ignore[override]
        self.close()
        return super().actors(factory, method)


class _RestartingMap:
    """A `map` over some of the executor's actors. If one is lost, all start again on the hosts that are left."""

    def __init__(self, executor: GpuExecutor, job: tuple[Callable, Any], lanes: slice) -> None:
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
