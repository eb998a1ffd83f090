"""Checkpoints of a run's tensors. The two newest are kept, so that a damaged one costs only a few steps."""

import re
import time
from collections.abc import Mapping

from torch import Tensor

from distgp.errors import InputError
from distgp.formats.records import CheckpointRecord
from distgp.io.document import NewerFormat
from distgp.io.location import Location
from distgp.io.output import CHECKPOINTS
from distgp.io.tensors import Tensors, load_tensors, save_tensors
from distgp.log import logger

STATE = "state.safetensors"
#: A run saves this many evenly spaced checkpoints, and more if `INTERVAL_SECONDS` pass between two.
PER_RUN = 10
INTERVAL_SECONDS = 240


class Checkpoints:
    """The checkpoints of one run of `steps` steps."""

    def __init__(self, run: Location, steps: int) -> None:
        self.folder = run / CHECKPOINTS
        self._steps = steps
        self._saved_at = time.monotonic()

    def planned(self, step: int) -> bool:
        """Return whether one of the evenly spaced checkpoints falls on this step."""
        return step == self._steps or step % max(1, self._steps // PER_RUN) == 0

    def overdue(self) -> bool:
        return time.monotonic() - self._saved_at > INTERVAL_SECONDS

    def _found(self) -> list[int]:
        matches = (re.match(r"step-(\d+)/", name) for name in self.folder.files())
        return sorted({int(match[1]) for match in matches if match}, reverse=True)

    def save(self, step: int, state: Mapping[str, Tensor]) -> None:
        folder = self.folder / f"step-{step}"
        CheckpointRecord(step=step, files=save_tensors(folder, STATE, state)).write(folder)
        for old in [other for other in self._found() if other < step][1:]:
            (self.folder / f"step-{old}").delete()
        self._saved_at = time.monotonic()

    def newest(self, quiet: bool = False) -> tuple[int, Tensors]:
        """Return the step and the tensors of the newest undamaged checkpoint, or 0 and no tensors."""
        for step in self._found():
            folder = self.folder / f"step-{step}"
            try:
                if CheckpointRecord.found_in(folder):  # Otherwise it was still being written.
                    return step, load_tensors(folder, CheckpointRecord.read(folder), STATE)
            except NewerFormat:
                raise
            except InputError as error:
                if not quiet:
                    logger.info(f"Passing over a bad checkpoint: {str(error).split('. Restore')[0].rstrip('.')}.")
        return 0, {}
