"""The interface that decides where a stage's work runs, and its simplest case: the calling process.

The executors that fan out over Ray are in `distgp.cluster.executors`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from distgp.errors import InputError
from distgp.io.location import Location

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

_on_pause: ContextVar[Callable[[], None] | None] = ContextVar("on_pause", default=None)


def pause() -> None:
    """Mark a point in a long computation at which a server may answer other requests, or give this one up.

    Other requests use the same tuner, so call it only where nothing that they share is half changed.
    """
    if action := _on_pause.get():
        action()


@contextmanager
def pausing(action: Callable[[], None] | None) -> Iterator[None]:
    """Call `action` at each `pause` that this thread reaches inside the block. With None, a pause does nothing."""
    token = _on_pause.set(action)
    try:
        yield
    finally:
        _on_pause.reset(token)


@dataclass
class Rank:
    """A worker's place in a data-parallel group."""

    index: int = 0
    size: int = 1
    #: The watchdog calls this to ask whether the worker is alive. The work may replace it with a better test.
    is_making_progress: Callable[[], bool] = lambda: True


class Executor:
    """Runs all work in the calling process. Subclasses spread it over workers."""

    #: How much of a GPU each worker has to itself.
    gpu_share = 1.0

    def __init__(self, workers: int = 1, device: str = "cpu") -> None:
        self.workers = workers
        self.device = device

    def mapper(self, function: Callable[[S, T], R], shared: S) -> Callable[[Iterable[T]], Iterator[R]]:
        """Return a function like `map` for repeated use.

        `shared` is sent to each worker once, and whatever a worker caches on it stays there between calls.
        """

        def call(items: Iterable[T]) -> Iterator[R]:
            for item in items:
                pause()
                yield function(shared, item)

        return call

    def map(self, function: Callable[[S, T], R], shared: S, items: Iterable[T]) -> Iterator[R]:
        """Yield `function(shared, item)` for each item, in order. A call may be repeated after a failure."""
        return self.mapper(function, shared)(items)

    def once(self, function: Callable[[S], R], shared: S) -> R:
        """Return `function(shared)`, computed in a process that is fit to open the graph."""
        return function(shared)

    @contextmanager
    def actors(self, factory: Callable[[], Any], method: str) -> Iterator[Callable[[Iterable[Any]], Iterator[Any]]]:
        """Make one object for each worker, and yield a `map` that gives each item to the `method` of a free one."""
        call = getattr(factory(), method)
        yield lambda items: map(call, items)

    def passes(self, work: Callable[[Any], R], graph: Any) -> R:
        """Return `work(graph)`, whose passes over the edges all workers may share.

        The work gets the `Graph` in a form that is made for that. It must resume from what it has saved.
        """
        return work(graph.for_passes(self.device))

    def run_ranks(self, work: Callable[[Rank], None]) -> None:
        """Call `work` on every worker, as one data-parallel group. It must resume from its own checkpoints."""
        work(Rank())

    def check_readable(self, path: Location) -> None:
        """Refuse a file or folder that some worker could not see."""

    def can_read(self, path: Location) -> bool:
        """Return whether every worker sees a file or folder."""
        try:
            self.check_readable(path)
        except InputError:
            return False
        return True

    def check_shared(self, folder: Location) -> None:
        """Refuse an output's scratch folder if some worker could not see what is written there."""
