"""How the command ends on SIGTERM: as on Ctrl-C, with its workers stopped and its drafts removed."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from distgp.log import logger

#: What a shell reports for a process that SIGTERM has ended.
TERMINATED = 128 + signal.SIGTERM


@contextmanager
def ending_on_sigterm() -> Iterator[None]:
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
