"""Tell from a run's log whether it has learned anything."""

import statistics
from collections.abc import Mapping, Sequence

from distgp.pretraining.objectives.base import CHANCE

#: The first and the last of this many parts of the log are compared.
PARTS = 5
#: A shorter log says too little.
MIN_LINES = 20
#: A loss has moved if it differs by this share of its size, and by so many standard errors.
MIN_CHANGE = 0.005
STANDARD_ERRORS = 2


def stagnation_warning(lines: Sequence[Mapping[str, float]]) -> str | None:
    if len(lines) < MIN_LINES:
        return None
    size = len(lines) // PARTS
    last = [line["loss"] for line in lines[-size:]]
    final = statistics.fmean(last)
    margin = max(MIN_CHANGE * abs(final), STANDARD_ERRORS * statistics.stdev(last) / size**0.5)
    advice = "The encoder has probably learned nothing: compare with --steps 0, or try another --method or lr."
    if CHANCE in lines[-1]:
        chance = lines[-1][CHANCE]
        return (
            f"the loss ended at {final:.3f}, where guessing gives {chance:.3f}. {advice}"
            if final > chance - margin
            else None
        )
    # The first line alone counts too, because a loss may do all its falling in a few steps.
    starts = (lines[0]["loss"], statistics.fmean(line["loss"] for line in lines[:size]))
    if all(abs(start - final) < margin for start in starts):
        return f"the loss did not move: it began at {starts[0]:.3f} and ended at {final:.3f}. {advice}"
    return None
