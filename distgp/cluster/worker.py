"""What runs inside Ray's worker processes."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray

from distgp.allocator import reuse_freed_memory
from distgp.cluster.runtime import REAL_HOME
from distgp.cluster.watchdog import Watchdog
from distgp.config import Registry

T = TypeVar("T")

#: How often a task, an actor or a group of trainers is started again after its process or host died.
RETRIES = 3
#: A process keeps this many opened values: a stage's own, and one that it fans out in the meantime.
KEPT_VALUES = 2

#: What this process has opened, oldest first; and the watchdogs that watch it.
_opened: dict[str, Any] = {}
_watched_by: set[Watchdog] = set()


@dataclass(frozen=True)
class Broadcast(Generic[T]):
    """A value for many workers, with the user's registered methods. Each process unpickles it once."""

    token: str
    content: Any

    @staticmethod
    def of(value: T, inline: bool = False) -> "Broadcast[T]":
        """It lies in Ray's object store unless it is `inline`, as an actor that may restart needs it."""
        content = ray.cloudpickle.dumps((Registry.ADDED, value))
        return Broadcast(uuid.uuid4().hex, content if inline else ray.put(content))

    def open(self) -> T:
        if self.token not in _opened:
            prepare_process()
            while len(_opened) >= KEPT_VALUES:
                del _opened[next(iter(_opened))]
            content = self.content if isinstance(self.content, bytes) else ray.get(self.content)
            added, _opened[self.token] = ray.cloudpickle.loads(content)
            Registry.ADDED.update(added)
        return _opened[self.token]


def run_task(watchdog: Watchdog, job: Broadcast[tuple[Callable, Any]], item: Any) -> Any:
    if watchdog not in _watched_by:
        _watched_by.add(watchdog)
        watchdog.watch_this_process("A task worker")
    return TaskWorker().run(job, item)


class TaskWorker:
    def run(self, job: Broadcast[tuple[Callable, Any]], item: Any) -> Any:
        function, shared = job.open()
        return function(shared, item)


class ObjectActor:
    """The Ray actor around a plain object."""

    def __init__(self, watchdog: Watchdog, name: str, factory: Broadcast[Callable[[], Any]]) -> None:
        watchdog.watch_this_process(name)
        self._factory = factory
        self._object: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        if self._object is None:  # built here, so that its errors reach the caller as they are
            self._object = self._factory.open()()
        return getattr(self._object, method)(*arguments)


def prepare_process() -> None:
    """For one that Ray has started."""
    reuse_freed_memory()
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]  # for credentials and caches
