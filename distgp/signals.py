"""Handlers that make SIGTERM end a command as Ctrl-C does, with its workers stopped and its temporary files removed."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from distgp.log import logger

#: The exit status that a shell reports for a process that SIGTERM has ended.
TERMINATED = 128 + signal.SIGTERM


@contextmanager
def ending_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into a `KeyboardInterrupt` inside the block, and exit once the block has cleaned up."""
    received = False

    def interrupt(*_: object) -> None:
        nonlocal received
        received = True
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if received:  # Libraries turn the interrupt into errors of their own, and their threads abort a normal exit.
            logger.error("Stopped by SIGTERM. Repeat the command to go on.")
            sys.stdout.flush()
            os._exit(TERMINATED)
        signal.signal(signal.SIGTERM, before)


@contextmanager
def awaiting_stop(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Call a server's `handler` on SIGTERM or Ctrl-C inside the block. It works only in the main thread."""
    stops = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in stops}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
