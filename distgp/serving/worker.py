"""The thread that computes the server's answers, and the bounded queue before it.

Requests are answered in the order of their arrival, each together with the waiting ones of its kind. Whenever the
running one reaches a `pause`, the much smaller requests that are waiting are answered first. All of that happens in one
thread, so tuners need no locks.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from starlette.exceptions import HTTPException

from distgp.executor import pausing
from distgp.serving.questions import Asked

#: A request overtakes another that is at least this many times its size.
SIZE_RATIO = 4
#: The most waiting requests of about one size. Each size has its own limit, so large ones cannot crowd out small ones.
MAX_WAITING = 128
#: From this size on, requests take long enough that a lower limit applies.
LARGE_SIZE = 10_000
MAX_WAITING_LARGE = 16
#: Requests are answered together up to this size in all, so that none waits long for the others.
MAX_BATCH_SIZE = 8192


@dataclass(eq=False)
class _Job:
    asked: Asked
    size: int
    result: Future[bytes] = field(default_factory=Future)
    is_abandoned: bool = False

    def overtakes(self, other: "_Job") -> bool:
        return self.size * SIZE_RATIO <= other.size


class Worker:
    """The queue of waiting requests, and the one thread that answers them."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "distgp-predict")
        self.waiting: list[_Job] = []
        self._is_busy = False
        self._lock = threading.Lock()

    async def answer(self, asked: Asked, hang_up: Callable[[], Awaitable]) -> bytes:
        """Return the body of the answer, or raise a 503 if the queue is full.

        `hang_up` returns once the client has gone. The work is then dropped, whether it waits or runs.
        """
        job = _Job(asked, max(asked.size, 1))
        self._admit(job)
        result, gone = asyncio.wrap_future(job.result), asyncio.ensure_future(hang_up())
        try:
            await asyncio.wait([result, gone], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise HTTPException(499, "The client has gone.")  # nginx logs this status for the same case.
            return result.result()
        finally:  # Ray Serve cancels the request instead of reporting that its client has gone.
            job.is_abandoned = True
            self._take(job)
            result.cancel()
            gone.cancel()

    def _admit(self, job: _Job) -> None:
        with self._lock:
            alike = [other for other in self.waiting if not (job.overtakes(other) or other.overtakes(job))]
            if len(alike) >= (MAX_WAITING if job.size < LARGE_SIZE else MAX_WAITING_LARGE):
                raise HTTPException(503, "Too many requests are waiting. Try again shortly.", {"Retry-After": "1"})
            self.waiting.append(job)
            if not self._is_busy:
                self._is_busy = True
                self.thread.submit(self._work)

    def _work(self) -> None:
        """Answer requests until none waits. Only `waiting` holds them, so one that is dropped frees its memory."""
        while True:
            with self._lock:
                self._is_busy = bool(self.waiting)
                if not self._is_busy:
                    return
                job = self.waiting[0]
            self._run(job)

    def _take(self, job: _Job) -> bool:
        """Remove a job from the queue, and return whether it was still there."""
        with self._lock:
            is_waiting = job in self.waiting
            if is_waiting:
                self.waiting.remove(job)
            return is_waiting

    def _run(self, job: _Job) -> None:
        if not (self._take(job) and job.result.set_running_or_notify_cancel()):
            return
        batch = [job, *self._companions(job)]
        answers = None
        if len(batch) > 1:
            with suppress(Exception), pausing(lambda: self._give_way(batch)):  # Each then meets its own error, if any.
                answers = job.asked.together([one.asked for one in batch])
        for index, one in enumerate(batch):
            try:
                with pausing(partial(self._give_way, [one])):
                    one.result.set_result(answers[index] if answers else one.asked.alone())
            except Exception as error:
                one.result.set_exception(error)

    def _companions(self, job: _Job) -> Iterator[_Job]:
        """Take from the queue the jobs that are answered together with this one."""
        room = MAX_BATCH_SIZE - job.size
        for other in list(self.waiting) if room > 0 and job.asked.kind is not None else ():
            is_alike = other.size <= room and not job.overtakes(other) and other.asked.kind == job.asked.kind
            if is_alike and self._take(other) and other.result.set_running_or_notify_cancel():
                room -= other.size
                yield other

    def _give_way(self, batch: list[_Job]) -> None:
        """Answer the smaller requests that wait now. Later ones wait for the next pause, so `batch` always advances."""
        for other in list(self.waiting):
            if other.overtakes(batch[0]):
                self._run(other)
        if all(job.is_abandoned for job in batch):
            raise CancelledError
