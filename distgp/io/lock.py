"""Keep a second job from writing to the same output."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.log import logger

#: Object storage has no locks, so a job holds a lease there and renews it. A dead job's lease ends after this long.
LEASE_SECONDS = 30.0


def _busy(output: Location) -> InputError:
    return InputError(f"{output}: another job is writing here. Wait for it, or choose another --out.")


@contextmanager
def exclusive(output: Location) -> Iterator[None]:
    """Hold the right to write `output`. The lock is a hidden file beside it."""
    file = output.parent / f".{output.name}.lock"
    with _lock(output, file) if output.is_local else _lease(output, file):
        yield


@contextmanager
def _lock(output: Location, file: Location) -> Iterator[None]:
    lock = FileLock(file.path, blocking=False)
    try:
        output.parent.make_folder()
        lock.acquire()
    except Timeout:
        raise _busy(output) from None
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(f"{output}: cannot be written ({error.strerror}). Choose another --out.") from None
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


def _outwait(output: Location, file: Location) -> None:
    """Return once no job holds the lease. A live job shows by renewing it, so no two clocks need to agree."""
    if (seen := _holder(file)) is None:
        return
    logger.info(
        f"{output} is claimed by another job. Waiting up to {LEASE_SECONDS:.0f} seconds to see whether that is alive."
    )
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline and (now := _holder(file)) is not None:
        if now != seen:
            raise _busy(output)
        time.sleep(LEASE_SECONDS / 30)


@contextmanager
def _lease(output: Location, file: Location) -> Iterator[None]:
    def claim() -> bytes:
        mine = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
        file.write(mine)
        return mine

    try:
        _outwait(output, file)
        mine = claim()
    except OSError as error:
        raise InputError(f"{output}: cannot be written ({error}). Check the bucket and the credentials.") from None
    time.sleep(0.2)  # of two jobs that start together, the later write wins
    if _holder(file) != mine:
        raise _busy(output)
    done = threading.Event()

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 6):
            with suppress(OSError):
                claim()

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        file.delete()
