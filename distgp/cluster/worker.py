"""What runs inside Ray's worker processes."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray

from distgp.cluster.runtime import REAL_HOME
from distgp.config import Registry

T = TypeVar("T")

#: The values that this process has unpacked, oldest first. Older ones are dropped, with all that they hold.
_unpacked: dict[str, Any] = {}
_KEPT = 2


@dataclass(frozen=True)
class Broadcast(Generic[T]):
    """A value in Ray's object store. Each worker process fetches and unpickles it once, however many tasks use it."""

    token: str
    reference: Any

    @staticmethod
    def of(value: T, inline: bool = False) -> "Broadcast[T]":
        """An `inline` parcel carries its value itself, as the arguments of an actor that may restart must."""
        content = ray.cloudpickle.dumps((Registry.ADDED, value))
        return Broadcast(uuid.uuid4().hex, content if inline else ray.put(content))

    def open(self) -> T:
        if self.token not in _unpacked:
            if REAL_HOME in os.environ:
                os.environ["HOME"] = os.environ[REAL_HOME]  # for credentials and caches
            while len(_unpacked) >= _KEPT:
                del _unpacked[next(iter(_unpacked))]
            content = self.reference if isinstance(self.reference, bytes) else ray.get(self.reference)
            added, _unpacked[self.token] = ray.cloudpickle.loads(content)
            Registry.ADDED.update(added)
        return _unpacked[self.token]


def run_task(job: Broadcast[tuple[Callable, Any]], item: Any) -> Any:
    function, shared = job.open()
    return function(shared, item)


class Host:
    """The Ray actor around a plain object."""

    def __init__(self, recipe: Broadcast[tuple[Callable, tuple]]) -> None:
        self._recipe = recipe
        self._object: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        if self._object is None:  # built here, so that its errors reach the caller as they are
            factory, given = self._recipe.open()
            self._object = factory(*given)
        return getattr(self._object, method)(*arguments)
