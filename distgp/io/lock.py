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
from distgp.io.location import Location, S3Object, guarding_writes
from distgp.log import logger

#: Object storage has no locks, so a job holds a lease there and renews it. A dead job's lease ends after this long.
LEASE_SECONDS = 30.0
#: Renewals are frequent enough that a few may fail, and polls frequent enough to see each renewal.
RENEWALS_PER_LEASE, POLLS_PER_LEASE = 6, 30
#: Without conditional writes, the later of two claims wins. So a job waits this long before it checks its claim.
SETTLE_SECONDS = 2.0


def _busy(output: Location) -> InputError:
    return InputError(f"{output}: another job is writing here. Wait for it, or choose another --out.")


@contextmanager
def exclusive(output: Location) -> Iterator[None]:
    """Hold the sole right to write `output`, by a hidden lock file beside it."""
    file = output.beside(".lock")
    with _lock(output, file) if output.is_local else _lease(output, file):
        yield


def remove_stale_lock(output: Location) -> None:
    """Remove the lock file of a job that was killed after it had finished its output."""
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


class _PlainObject:
    """A stand-in for `S3Object` in other object storage, where Arrow offers no conditional writes."""

    def __init__(self, file: Location) -> None:
        self._file = file

    def read(self) -> tuple[bytes, str | None]:
        try:
            content = self._file.read()
        except FileNotFoundError:
            return b"", None
        return content, content.hex()

    def replace(self, version: str | None, content: bytes) -> None:
        if self.read()[1] == version:
            self._file.write(content)
            time.sleep(SETTLE_SECONDS)

    def delete(self, version: str | None) -> None:
        self._file.delete()


class _Lease:
    """The right to write an output in object storage, held through a file that the job keeps renewing.

    A job that stalls for longer than its lease may lose it. It then stops, and changes nothing more.
    """

    def __init__(self, output: Location, file: Location) -> None:
        self.output = output
        self.file: S3Object | _PlainObject = file.s3_object or _PlainObject(file)
        self.holder = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
        self.lost = False
        self.error = DistgpError(f"{output}: this job stalled for so long that another took over its output.")
        self._renewed_at = 0.0
        self._renewing = threading.Lock()

    def acquire(self) -> None:
        """Wait until no job holds the lease, and take it. A live job renews it, so no two clocks need to agree."""
        _, version = self.file.read()
        if version is not None:
            waiting = f"Waiting up to {LEASE_SECONDS:.0f} seconds to see if it is alive."
            logger.info(f"{self.output} is claimed by another job. {waiting}")
        deadline = time.monotonic() + LEASE_SECONDS
        while version is not None and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / POLLS_PER_LEASE)
            _, latest = self.file.read()
            if latest not in (version, None):
                raise _busy(self.output)
            version = latest
        if not self._claim(version):
            raise _busy(self.output)
        self.file.replace(None, self.holder)  # This must do nothing, because the file exists.
        if self.file.read()[0] == self.holder:
            self.release()
            raise InputError(
                f"{self.output}: the server ignores conditional writes, so two jobs could write here at once. "
                "Upgrade the server, or choose an --out on a shared file system."
            )

    def _claim(self, version: str | None) -> bool:
        """Try to write this job's claim, and return whether the job holds the lease afterwards.

        Only reading the file can tell, because a request that is repeated after a lost reply fails against its own
        first write.
        """
        now = time.time()  # The monotonic clock would stand still while a machine sleeps.
        claim = self.holder + f" {now}".encode()
        self.file.replace(version, claim)
        content, _ = self.file.read()
        if content == claim:
            self._renewed_at = now
        return content.startswith(self.holder)

    def renew(self) -> None:
        with self._renewing:
            content, version = self.file.read()
            self.lost = self.lost or not (content.startswith(self.holder) and self._claim(version))

    def check(self) -> None:
        """Raise if the lease is lost. Within half a lease of the last renewal, no other job can have taken it."""
        if time.time() - self._renewed_at > LEASE_SECONDS / 2:
            self.renew()
        if self.lost:
            raise self.error

    def keep(self, done: threading.Event, owner: threading.Thread) -> None:
        """Renew the lease until `done` is set, and interrupt the `owner` if the lease is lost."""
        while not self.lost and not done.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(OSError):
                self.renew()
            if self.lost and not done.is_set() and owner is threading.main_thread():
                _thread.interrupt_main()  # This also stops the job's workers on other hosts.

    def release(self) -> None:
        with suppress(OSError):  # The lease then runs out by itself.
            content, version = self.file.read()
            if content.startswith(self.holder):
                self.file.delete(version)


@contextmanager
def _lease(output: Location, file: Location) -> Iterator[None]:
    lease = _Lease(output, file)
    try:
        lease.acquire()
    except OSError as error:
        raise InputError(f"{output}: cannot be written ({error}). Check the bucket and the credentials.") from None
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
        lease.release()
