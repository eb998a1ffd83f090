"""Fan work out over Ray tasks or actors. With one worker the same calls run in this process, and Ray is not imported."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from distgp.cluster import runtime
from distgp.console import say
from distgp.errors import DistgpError, InputError

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

#: How often a task or an actor is started again after its process or host died.
RETRIES = 3
#: How long work may wait for a cluster that has no host left to run it.
PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Crew:
    """Objects, one per worker, that take calls."""

    map: Callable[[str, Iterable[Any]], Iterator[Any]]


class Pool:
    """One worker: this process."""

    on_ray = False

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


class RayPool(Pool):
    on_ray = True

    def __init__(self, workers: int, device: str, gpus: float) -> None:
        super().__init__(workers, device)
        self.gpus = gpus

    def mapper(self, function: Callable[[S, T], R], shared: S) -> Callable[[Iterable[T]], Iterator[R]]:
        import ray

        from distgp.cluster.worker import Parcel, run_task

        job = Parcel.of((function, shared))
        task = ray.remote(num_cpus=1, num_gpus=self.gpus, max_retries=RETRIES, max_calls=0)(run_task)
        return lambda items: self._in_order(lambda _, item: task.remote(job, item), items)

    def once(self, function: Callable[[S], R], shared: S) -> R:
        if self.device == "cpu" and len(runtime.hosts()) == 1:
            return function(shared)  # here it has every core, and it fills the cache that the workers read
        return next(self.map(lambda shared, _: function(shared), shared, [None]))

    @contextmanager
    def actors(self, factory: Callable[..., Any], *arguments: Any) -> Iterator[Crew]:
        import ray

        from distgp.cluster.worker import Host, Parcel

        recipe = Parcel.of((factory, arguments), inline=True)
        # No CPU is reserved, so that the actor of a lost host can start again on any other.
        options = {"num_cpus": 0, "num_gpus": self.gpus, "max_restarts": RETRIES, "max_task_retries": RETRIES}
        actor = ray.remote(Host).options(scheduling_strategy="SPREAD", **options)
        crew = [actor.remote(recipe) for _ in range(self.workers)]
        try:
            yield Crew(lambda method, items: self._in_order(lambda n, item: crew[n].call.remote(method, item), items))
        finally:
            for member in crew:
                ray.kill(member)

    def _in_order(self, submit: Callable[[int, T], Any], items: Iterable[T]) -> Iterator[Any]:
        """Keep each worker busy with one call. Only a few results wait for an earlier one, which bounds memory."""
        import ray

        todo = enumerate(items)
        free = list(range(self.workers))
        running: dict[Any, tuple[int, int]] = {}
        finished: dict[int, Any] = {}
        try:
            for wanted in itertools.count():
                while True:
                    while free and len(finished) < 4 * self.workers and (entry := next(todo, None)):
                        worker = free.pop()
                        running[submit(worker, entry[1])] = (entry[0], worker)
                    if wanted in finished:
                        break
                    if not running:
                        return
                    reference = self._wait(list(running))
                    position, worker = running.pop(reference)
                    finished[position] = reference
                    free.append(worker)
                yield fetch(finished.pop(wanted))
        finally:
            for reference in running:
                ray.cancel(reference)
            if running:  # nothing may still be writing when the caller cleans up
                ray.wait(list(running), num_returns=len(running), timeout=10, fetch_local=False)

    def _wait(self, references: list[Any]) -> Any:
        import ray

        last_room = time.monotonic()
        while not (ready := ray.wait(references, timeout=30, fetch_local=False)[0]):
            if runtime.slots(1, self.gpus):
                last_room = time.monotonic()
            elif time.monotonic() - last_room > PATIENCE_SECONDS:
                raise DistgpError("No host that can run this job is left. Repeat the command to resume it.")
            else:
                say("Waiting for a host: none that is alive can run this job.")
        return ready[0]


def fetch(reference: Any) -> Any:
    """`ray.get`, with a worker's error raised as it was raised there."""
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, DistgpError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise DistgpError(
            f"A worker was lost more than {RETRIES} times ({str(error).splitlines()[0]}). "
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
        say("Warning: this machine has an NVIDIA driver, but torch finds no GPU. Using the CPU; run `distgp doctor`.")
    return count


@contextmanager
def open_pool(
    workers: int | Literal["auto"], address: str | None, *, large: bool, device: str = "cpu", gpus: float = 1
) -> Iterator[Pool]:
    """The pool that the user's flags ask for.

    `large` says whether the job would repay Ray's start-up, and `gpus` is the share of a GPU that a worker takes.
    """
    if address is None:
        found = local_gpus(device)
        if workers == "auto":
            workers = (min(int(found / gpus), runtime.cores()) if found else runtime.cores()) if large else 1
        if workers == 1:
            yield Pool(1, "cuda" if found else "cpu")
            return
    with runtime.connect(address):
        on_gpu = device == "cuda" or (device == "auto" and runtime.slots(1, gpus) > 0)
        share = gpus if on_gpu else 0
        count = workers if isinstance(workers, int) else max(runtime.slots(1, share), 1) if large else 1
        runtime.check_fit(count, share)
        yield RayPool(count, "cuda" if on_gpu else "cpu", share)
