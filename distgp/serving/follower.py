"""Take up appends and updates in the background."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from distgp.errors import DistgpError
from distgp.log import logger
from distgp.prediction.predictor import LivePrompts

POLL_SECONDS = 0.5
#: After each failure the wait doubles, up to this.
MAX_WAIT_SECONDS = 60


class Follower:
    def __init__(self, prompts: LivePrompts) -> None:
        self.prompts = prompts
        #: Since the last success.
        self.failures = 0
        self._stopped = threading.Event()

    @contextmanager
    def following(self) -> Iterator[None]:
        threading.Thread(target=self._follow, name="distgp-follower", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()

    def _follow(self) -> None:
        while not self._stopped.wait(min(POLL_SECONDS * 2 ** min(self.failures, 16), MAX_WAIT_SECONDS)):
            try:
                if self.prompts.refresh():
                    logger.info("Now answering from the changed store or prompts.")
                self.failures = 0
            except Exception as error:
                self.failures += 1
                is_foreseen = isinstance(error, DistgpError | OSError)
                logger.warning(f"still answering as before the latest change: {error}", exc_info=not is_foreseen)
