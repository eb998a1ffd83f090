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
from distgp.store.location import Location

#: Object storage has no locks, so a job holds a lease there and renews it. A dead job's lease ends after this long.
LEASE_SECONDS = 30.0


def _busy(output: Location, hint: str = "") -> InputError:
    return InputError(f"{output}: another job is writing here. Wait for it, or choose another --out.{hint}")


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


@contextmanager
def _lease(output: Location, file: Location) -> Iterator[None]:
    info = file.info()
    if info.is_file and time.time() - info.mtime.timestamp() < LEASE_SECONDS:
        raise _busy(output, f" A job that has died lets go after {LEASE_SECONDS:.0f} seconds.")
    mine = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
    file.write(mine)
    time.sleep(0.2)  # of two jobs that start together, the later write wins
    if file.read() != mine:
        raise _busy(output)
    done = threading.Event()

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 4):
            with suppress(OSError):
                file.write(mine)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        file.delete()
