"""What runs inside Ray's worker processes, and the watchdog that kills those which have gone silent.

Each worker's process sends heartbeats from a thread. One that has sent none for the stall timeout is examined on its
host. If it is computing, it may be in a long native call, and is left alone. Otherwise it is stopped or deadlocked, and
is killed. Ray then reports it lost, and its work is retried.
"""

import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import psutil
import ray
from cachetools import LRUCache

from distgp.allocator import reuse_freed_memory
from distgp.cluster import hosts
from distgp.cluster.runtime import REAL_HOME, prepare_cublas
from distgp.config import Registry
from distgp.errors import DistgpError
from distgp.log import logger

#: Silence is counted in the driver's own rounds, not by a clock, so a job that is suspended as a whole loses nobody.
BEATS_PER_TIMEOUT = 10
#: A silent process that uses more than this share of a core over the probe is computing. Ray's own threads use less.
BUSY_SHARE, PROBE_SECONDS = 0.05, 2
#: A probe can land in the silent process itself. After this long it is given up, and the next round sends another.
PROBE_TIMEOUT_SECONDS = 20

T = TypeVar("T")

#: How often a task, an actor or a group of trainers is started again after its process or host died.
RETRIES = 3
#: The interval at which a long wait is checked, or mentioned to the user.
NOTICE_SECONDS = 60
#: A process keeps this many opened broadcasts: a stage's own, and one that it fans out in the meantime.
KEPT_VALUES = 2

#: The broadcasts that this process has opened, by their tokens.
_opened: LRUCache[str, Any] = LRUCache(KEPT_VALUES)


@dataclass(frozen=True)
class WorkerProcess:
    host_id: str
    address: str
    pid: int
    #: The time at which it started, which tells it from a later process with the same id.
    created: float


class _Heartbeats:
    """The actor that counts, for each worker, the rounds since its last heartbeat."""

    def __init__(self) -> None:
        self._missed: dict[WorkerProcess, int] = {}
        self._names: dict[WorkerProcess, str] = {}

    def beat(self, process: WorkerProcess, name: str) -> None:
        self._missed[process] = 0
        self._names[process] = name

    def forget(self, process: WorkerProcess) -> None:
        self._missed.pop(process, None)

    def next_round(self) -> dict[WorkerProcess, str]:
        """Count one more round, and return the workers that have been silent for the whole timeout, and their names."""
        self._missed = {process: rounds + 1 for process, rounds in self._missed.items()}
        return {process: self._names[process] for process, rounds in self._missed.items() if rounds > BEATS_PER_TIMEOUT}


@dataclass(frozen=True)
class Watchdog:
    """A handle to a stage's watchdog, which travels to the workers with their work."""

    #: The name of the `_Heartbeats` actor. Ray objects to a handle among the arguments of an actor that may restart.
    actor_name: str
    timeout: float

    def watch_this_process(self, name: str, is_making_progress: Callable[[], bool] = lambda: True) -> None:
        """Send heartbeats until the watchdog ends, except while `is_making_progress` is false."""
        own = psutil.Process()
        host_id = ray.get_runtime_context().get_node_id()
        process = WorkerProcess(host_id, ray.util.get_node_ip_address(), own.pid, own.create_time())

        def beat() -> None:
            with suppress(ray.exceptions.RayError, ValueError):  # the stage has ended, and the actor with it
                heartbeats = ray.get_actor(self.actor_name)
                while True:
                    if is_making_progress():
                        ray.get(heartbeats.beat.remote(process, name))
                    time.sleep(self.timeout / BEATS_PER_TIMEOUT)

        threading.Thread(target=beat, name="heartbeat", daemon=True).start()

    def patrol(self, heartbeats: Any, done: threading.Event) -> None:
        while not done.wait(self.timeout / BEATS_PER_TIMEOUT):
            with suppress(ray.exceptions.RayError):  # a lost host, or a probe that has timed out
                for process, name in ray.get(heartbeats.next_round.remote()).items():
                    self._examine(heartbeats, process, name)

    def _examine(self, heartbeats: Any, process: WorkerProcess, name: str) -> None:
        state = "gone"
        if any(host["NodeID"] == process.host_id for host in hosts.alive()):
            state = ray.get(hosts.submit_to(process.host_id, _kill_if_idle, process), timeout=PROBE_TIMEOUT_SECONDS)
        if state == "computing":
            heartbeats.beat.remote(process, name)
            return
        heartbeats.forget.remote(process)
        if state == "killed":
            logger.warning(
                f"{name} (process {process.pid} on {process.address}) was silent for {self.timeout:g} seconds, and has "
                "been killed. --stall-timeout sets this limit."
            )


def _kill_if_idle(worker: WorkerProcess) -> str:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(worker.pid)
        if process.create_time() == worker.created and process.status() != psutil.STATUS_ZOMBIE:
            if process.cpu_percent(PROBE_SECONDS) > 100 * BUSY_SHARE:
                return "computing"
            process.kill()
            return "killed"
    return "gone"


@contextmanager
def open_watchdog(timeout: float) -> Iterator[Watchdog]:
    here = hosts.pinned_to(ray.get_runtime_context().get_node_id())
    watchdog = Watchdog(f"distgp-heartbeats-{uuid.uuid4().hex}", timeout)
    heartbeats = ray.remote(name=watchdog.actor_name, num_cpus=0, scheduling_strategy=here)(_Heartbeats).remote()
    done = threading.Event()
    thread = threading.Thread(target=watchdog.patrol, args=(heartbeats, done), name="watchdog", daemon=True)
    thread.start()
    try:
        yield watchdog
    finally:
        done.set()
        ray.kill(heartbeats)
        thread.join(PROBE_TIMEOUT_SECONDS)


#: The watchdogs to which this process sends heartbeats.
_watched_by: set[Watchdog] = set()


@dataclass(frozen=True)
class Broadcast(Generic[T]):
    """A value for many workers, with the user's registered methods. Each process unpickles it once."""

    token: str
    content: Any

    @staticmethod
    def of(value: T, inline: bool = False) -> "Broadcast[T]":
        """Pickle `value` into Ray's object store. An actor that may restart needs it `inline` instead."""
        content = ray.cloudpickle.dumps((Registry.ADDED, value))
        return Broadcast(uuid.uuid4().hex, content if inline else ray.put(content))

    def open(self) -> T:
        if self.token not in _opened:
            prepare_process()
            if len(_opened) == KEPT_VALUES:
                _opened.popitem()  # before unpickling, so that the process never holds one value more
            content = self.content if isinstance(self.content, bytes) else ray.get(self.content)
            added, _opened[self.token] = ray.cloudpickle.loads(content)
            Registry.ADDED.update(added)
        return _opened[self.token]

    def close(self) -> None:
        """Let this process forget the value."""
        _opened.pop(self.token, None)


def run_task(watchdog: Watchdog, job: Broadcast[tuple[Callable, Any]], item: Any) -> Any:
    if watchdog not in _watched_by:
        _watched_by.add(watchdog)
        watchdog.watch_this_process("A task worker")
    function, shared = job.open()
    return function(shared, item)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Give torch this many threads inside the block. Ray starts a worker with one."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class TaskWorker:
    """Runs pieces of work on a GPU. For the work on the host beside it, it has this many cores."""

    def __init__(self, cores: int) -> None:
        self._cores = cores

    def run(self, job: Broadcast[tuple[Callable, Any]], item: Any) -> Any:
        function, shared = job.open()
        with threads(self._cores):
            return function(shared, item)


class ObjectActor:
    """The Ray actor around a plain object."""

    def __init__(self, watchdog: Watchdog, name: str, factory: Broadcast[Callable[[], Any]]) -> None:
        self._factory = factory
        self._object: Any = None
        watchdog.watch_this_process(name, lambda: getattr(self._object, "is_making_progress", lambda: True)())

    def call(self, method: str, *arguments: Any) -> Any:
        if self._object is None:  # built here, so that its errors reach the caller as they are
            self._object = self._factory.open()()
        return getattr(self._object, method)(*arguments)


def prepare_process() -> None:
    """Set up the allocator, cuBLAS and the home folder of a process that Ray has started."""
    reuse_freed_memory()
    prepare_cublas()
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]  # for credentials and caches


class WorkerLost(DistgpError):
    pass


@contextmanager
def start_actors(
    watchdog: Watchdog, name: str, factories: Sequence[Callable[[], Any]], options: Sequence[dict]
) -> Iterator[list[Any]]:
    """Start an `ObjectActor` for each factory, and end them all with the block.

    The actors take the `options` in turn. A failed call is repeated for as long as its actor may restart.
    """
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
    """Return the results of `references` as `ray.get` does, but raise a worker's error as it was raised there."""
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
        ) from error
