"""Fan work out over Ray tasks or actors. With one worker the same calls run in this process, without Ray."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from distgp.cluster import runtime
from distgp.errors import DistgpError, InputError
from distgp.io.location import Location
from distgp.log import logger

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

#: How often a task or an actor is started again after its process or host died.
RETRIES = 3
#: How long work may wait for a cluster that has no host left to run it.
PATIENCE_SECONDS = 300
#: How often a long wait is looked into, or mentioned.
NOTICE_SECONDS = 60

_alone = ContextVar("alone", default=False)


@dataclass(frozen=True)
class Crew:
    """Objects, one per worker, that take calls."""

    map: Callable[[str, Iterable[Any]], Iterator[Any]]


class Executor:
    """One worker: this process."""

    on_ray = False
    #: The share of a GPU that each worker reserves.
    gpus: float = 0

    def __init__(self, workers: int = 1, device: str = "cpu") -> None:
        self.workers = workers
        self.device = device

    def mapper(self, function: Callable[[S, T], R], shared: S) -> Callable[[Iterable[T]], Iterator[R]]:
        """`map` for repeated use: `shared` is sent to each worker once, and what a worker caches on it stays there."""
        return lambda items: (function(shared, item) for item in items)

    def map(self, function: Callable[[S, T], R], shared: S, items: Iterable[T]) -> Iterator[R]:
        """`function(shared, item)` for each item, in order. A call may be repeated after a failure."""
        return self.mapper(function, shared)(items)

    def once(self, function: Callable[[S], R], shared: S) -> R:
        """`function(shared)`, somewhere that is fit to open the graph."""
        return function(shared)

    @contextmanager
    def actors(self, factory: Callable[..., Any], *arguments: Any) -> Iterator[Crew]:
        """One `factory(*arguments)` per worker. `crew.map("method", items)` gives each item to a free one."""
        worker = factory(*arguments)
        yield Crew(lambda method, items: map(getattr(worker, method), items))

    def check_readable(self, path: Location) -> None:
        """Refuse a file or folder that some worker could not see. This process is the only one."""

    def check_shared(self, folder: Location) -> None:
        """Refuse an output's scratch folder if some worker could not see it. This process is the only one."""


class RayExecutor(Executor):
    on_ray = True

    def __init__(self, workers: int, device: str, gpus: float) -> None:
        super().__init__(workers, device)
        self.gpus = gpus

    def mapper(self, function: Callable[[S, T], R], shared: S) -> Callable[[Iterable[T]], Iterator[R]]:
        import ray

        from distgp.cluster.worker import Broadcast, run_task

        job = Broadcast.of((function, shared))
        task = ray.remote(num_cpus=1, num_gpus=self.gpus, max_retries=RETRIES, max_calls=0)(run_task)
        # Where Ray has no room for more calls than workers, the next ones can wait there, and start without a gap.
        lanes = self.workers * (2 if runtime.slots(1, self.gpus) <= self.workers else 1)
        return lambda items: self._in_order(lambda _, item: task.remote(job, item), items, lanes)

    def once(self, function: Callable[[S], R], shared: S) -> R:
        if self.device == "cpu" and len(runtime.hosts()) == 1:
            return function(shared)  # here it has every core, and it fills the cache that the workers read
        return next(self.map(_run_alone, (function, shared), [None]))

    def check_readable(self, path: Location) -> None:
        from distgp.cluster import hosts

        hosts.check_readable(path)

    def check_shared(self, folder: Location) -> None:
        from distgp.cluster import hosts

        hosts.check_shared(folder)

    @contextmanager
    def actors(self, factory: Callable[..., Any], *arguments: Any) -> Iterator[Crew]:
        import ray

        from distgp.cluster.worker import Broadcast, Host

        recipe = Broadcast.of((factory, arguments), inline=True)
        # A call is repeated for as long as its actor has restarts left.
        actor = ray.remote(num_gpus=self.gpus, max_restarts=RETRIES, max_task_retries=-1)(Host)
        homes = runtime.homes(lambda host: runtime.slots(1, self.gpus, [host]))
        crew = [actor.options(**homes[number % len(homes)]).remote(recipe) for number in range(self.workers)]

        def each(method: str, items: Iterable[Any]) -> Iterator[Any]:
            return self._in_order(lambda lane, item: crew[lane].call.remote(method, item), items, len(crew))

        try:
            yield Crew(each)
        finally:
            for member in crew:
                ray.kill(member)

    def _in_order(self, submit: Callable[[int, T], Any], items: Iterable[T], lanes: int) -> Iterator[Any]:
        """Keep one call in each lane. Only a few results wait for an earlier one, which bounds memory."""
        import ray

        todo = enumerate(items)
        free = list(range(lanes))
        running: dict[Any, tuple[int, int]] = {}
        finished: dict[int, Any] = {}
        try:
            for wanted in itertools.count():
                while True:
                    while free and len(finished) < 4 * self.workers and (entry := next(todo, None)):
                        lane = free.pop()
                        running[submit(lane, entry[1])] = (entry[0], lane)
                    if wanted in finished:
                        break
                    if not running:
                        return
                    reference = self._wait(list(running))
                    position, lane = running.pop(reference)
                    finished[position] = reference
                    free.append(lane)
                yield fetch(finished.pop(wanted))
        finally:
            for reference in running:
                ray.cancel(reference)
            if running:  # nothing may still be writing when the caller cleans up
                ray.wait(list(running), num_returns=len(running), timeout=10, fetch_local=False)

    def _wait(self, references: list[Any]) -> Any:
        import ray

        while not (ready := ray.wait(references, timeout=NOTICE_SECONDS, fetch_local=False)[0]):
            wait_for_room(self.gpus)
        return ready[0]


def _run_alone(job: tuple[Callable[[S], R], S], _: None) -> R:
    token = _alone.set(True)
    try:
        return job[0](job[1])
    finally:
        _alone.reset(token)


def may_fan_out() -> bool:
    """Whether this process may use the pool's workers. If it is one of several, each could wait for the others."""
    import ray

    return _alone.get() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE


def wait_for_room(gpus: float) -> int:
    """How many workers the live hosts can run, once that is at least one."""
    if not runtime.slots(1, gpus):
        logger.info(f"No host that can run this job is left. Waiting up to {PATIENCE_SECONDS} seconds for one.")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (room := runtime.slots(1, gpus)):
        if time.monotonic() > deadline:
            raise DistgpError("No host that can run this job came back. Repeat the command to resume it.")
        time.sleep(1)
    return room


def fetch(references: Any, waiting_for: str = "a result") -> Any:
    """`ray.get`, with a worker's error raised as it was raised there."""
    import ray

    try:
        for turn in itertools.count(1):
            try:
                return ray.get(references, timeout=NOTICE_SECONDS)
            except ray.exceptions.GetTimeoutError:
                logger.info(f"Still waiting for {waiting_for}, after {turn * NOTICE_SECONDS} seconds.")
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, DistgpError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise DistgpError(
            f"A worker was lost too many times ({str(error).splitlines()[0]}). "
            "Finished work is kept: repeat the command to resume."
        ) from None


def local_gpus(device: str) -> int:
    """The GPUs of this machine that `--device` allows."""
    if device == "cpu":
        return 0
    import torch

    count = torch.cuda.device_count()
    if not count and device == "cuda":
        raise InputError("--device cuda: torch finds no GPU here. `distgp doctor` says why; or pass --device cpu.")
    if not count and shutil.which("nvidia-smi"):
        logger.warning("this machine has an NVIDIA driver, but torch finds no GPU. Using the CPU; run `distgp doctor`.")
    return count


@contextmanager
def open_executor(
    workers: int | Literal["auto"], address: str | None, *, large: bool, device: str = "cpu", gpus: float = 1
) -> Iterator[Executor]:
    """The pool that the user's flags ask for.

    `large` says whether the job would repay Ray's start-up, and `gpus` is the share of a GPU that a worker takes.
    """
    if address is None:
        found = local_gpus(device)
        if workers == "auto":
            workers = (min(int(found / gpus), runtime.cores()) if found else runtime.cores()) if large else 1
        if workers == 1:
            yield Executor(1, "cuda" if found else "cpu")
            return
    with runtime.connect(address):
        on_gpu = device == "cuda" or (device == "auto" and runtime.slots(1, gpus) > 0)
        share = gpus if on_gpu else 0
        count = workers if isinstance(workers, int) else max(runtime.slots(1, share), 1) if large else 1
        runtime.check_fit(count, share)
        if (room := wait_for_room(share)) < count:
            logger.info(f"Hosts have been lost. Going on with {room} of {count} workers.")
            count = room
        yield RayExecutor(count, "cuda" if on_gpu else "cpu", share)
