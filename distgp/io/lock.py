"""Keep a second job from writing to the same output."""

import _thread
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from distgp.errors import DistgpError, InputError
from distgp.io.location import Location, guarding_writes
from distgp.log import logger

#: Object storage has no locks, so a job holds a lease there and renews it. A dead job's lease ends after this long.
LEASE_SECONDS = 30.0
#: So that a few failed renewals do not end a lease, and a waiting job sees each one.
RENEWALS_PER_LEASE, POLLS_PER_LEASE = 6, 30
#: Of two jobs that claim together, the later write wins. Each waits this long before it looks.
SETTLE_SECONDS = 0.2


def _busy(output: Location) -> InputError:
    return InputError(f"{output}: another job is writing here. Wait for it, or choose another --out.")


@contextmanager
def exclusive(output: Location) -> Iterator[None]:
    """Hold the right to write `output`. The lock is a hidden file beside it."""
    file = output.beside(".lock")
    with _lock(output, file) if output.is_local else _lease(output, file):
        yield


def remove_stale_lock(output: Location) -> None:
    """For a job that was killed when only this was left to do."""
    if output.is_local and os.path.exists(output.beside(".lock").path):
        with suppress(InputError), exclusive(output):
            pass


@contextmanager
def _lock(output: Location, file: Location) -> Iterator[None]:
    lock = FileLock(file.path, blocking=False)
    try:
        output.parent.make_folder()
        lock.acquire()
    except Timeout:
        raise _busy(output) from None
    except OSError as error:
        problem = f"cannot be written ({error.strerror}). Check the folder {output.parent}, or choose another --out"
        raise InputError(f"{output}: {problem}.") from None
    try:
        yield
    finally:
        file.delete()
        lock.release()


def _holder(file: Location) -> bytes | None:
    try:
        return file.read()
    except FileNotFoundError:
        return None


def _wait_until_free(output: Location, file: Location) -> None:
    """Return once no job holds the lease. A live job shows by renewing it, so no two clocks need to agree."""
    seen = _holder(file)
    if seen is None:
        return
    logger.info(f"{output} is claimed by another job. Waiting up to {LEASE_SECONDS:.0f} seconds to see if it is alive.")
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline and (now := _holder(file)) is not None:
        if now != seen:
            raise _busy(output)
        time.sleep(LEASE_SECONDS / POLLS_PER_LEASE)


class _Lease:
    """A job that stalls for longer than its lease may lose it. It then stops, and changes nothing more."""

    def __init__(self, output: Location, file: Location) -> None:
        self.file = file
        self.holder = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
        self.lost = False
        self.error = DistgpError(f"{output}: this job stalled for so long that another took over its output.")
        self._renewed_at = 0.0

    def claim(self) -> None:
        now = time.time()  # the monotonic clock stands still while a machine sleeps
        self.file.write(self.holder + f" {now}".encode())
        self._renewed_at = now

    def is_held(self) -> bool:
        self.lost = self.lost or not (_holder(self.file) or b"").startswith(self.holder)
        return not self.lost

    def check(self) -> None:
        """Comes before each write. Within half a lease of the last renewal, no other job can have taken over."""
        if self.lost or (time.time() - self._renewed_at > LEASE_SECONDS / 2 and not self.is_held()):
            raise self.error

    def keep(self, done: threading.Event, owner: threading.Thread) -> None:
        while not done.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(OSError):
                if not self.is_held():
                    if owner is threading.main_thread():
                        _thread.interrupt_main()  # which also stops its workers on other hosts
                    return
                self.claim()


@contextmanager
def _lease(output: Location, file: Location) -> Iterator[None]:
    lease = _Lease(output, file)
    try:
        _wait_until_free(output, file)
        lease.claim()
    except OSError as error:
        raise InputError(f"{output}: cannot be written ({error}). Check the bucket and the credentials.") from None
    time.sleep(SETTLE_SECONDS)
    if not lease.is_held():
        raise _busy(output)
    done = threading.Event()
    thread = threading.Thread(target=lease.keep, args=(done, threading.current_thread()), daemon=True)
    try:
        with ExitStack() as stack:
            stack.enter_context(guarding_writes(output, lease.check))
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
            yield
    except KeyboardInterrupt:
        if lease.lost:
            raise lease.error from None
        raise
    finally:
        if lease.is_held():
            file.delete()
