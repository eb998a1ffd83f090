"""What it means when appended input matches what the store has: further events, or a newer export."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.tables.keys import mixed


def find_matches(given: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return for each given hash the position of a stored one that equals it, or -1. No stored one stands for two."""

    def numbered(hashes: np.ndarray) -> pa.Array:
        return pa.array(mixed(hashes, pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy()))

    candidates = np.flatnonzero(pc.is_in(pa.array(stored), pa.array(given)))
    return np.r_[candidates, -1][pc.index_in(numbered(given), numbered(stored[candidates])).fill_null(-1).to_numpy()]


@dataclass(frozen=True)
class Overlap:
    """The rule for one append."""

    #: The input's name, for messages.
    source: str
    #: The value of `--overlap`, or else the one that the store remembers.
    choice: Literal["add", "replace"] | None
    #: Whether the store has taken in every file of the input before.
    is_repeat: bool

    @property
    def replaces(self) -> bool:
        """Whether the input's values win. Those of a repeated export do not, for a newer one may have come since."""
        return self.choice == "replace" and not self.is_repeat

    def find_repeats(self, given: np.ndarray, stored: np.ndarray, is_seen: np.ndarray | bool, what: str) -> np.ndarray:
        """Return for each given row the position of the stored row that it repeats, or -1 if it is to be added.

        Args:
            given: The identities of the input's rows, which have no key.
            stored: The identities of the store's rows.
            is_seen: A mask of the rows from files that the store has taken in before. Those are always repeats.
            what: What the rows are, for a message.
        """
        matches = find_matches(given, stored)
        if self.choice == "replace" or self.is_repeat:
            return matches
        is_seen = np.broadcast_to(is_seen, len(given))
        repeats = np.full(len(given), -1)
        repeats[is_seen] = find_matches(given[is_seen], stored)
        if self.choice is None and np.sum(matches >= 0) > np.sum(repeats >= 0):
            raise self.undecided(f"some {what} equal those of the store")
        return repeats

    def refuse_corrections(self, repeats: np.ndarray, given: np.ndarray, stored: np.ndarray, what: str) -> None:
        """Refuse a newer export that mostly repeats the store, but has other rows in the place of some stored ones.

        Without a key, a corrected row matches nothing, and so would count twice. `repeats` is what `find_repeats` gave,
        and `given` and `stored` say where each row stands: at which time, and for an edge between which nodes.
        """
        if not self.replaces:
            return
        new = given[repeats < 0]
        lacking = np.isin(np.delete(stored, repeats[repeats >= 0]), new).sum()
        if lacking and len(given) - len(new) >= max(len(new), lacking):
            raise InputError(
                f"{self.source}: some {what} seem to be corrections of stored ones, which an append cannot change. "
                "Shard the whole export with --like, or append only the further rows with --overlap add."
            )

    def undecided(self, problem: str) -> InputError:
        return InputError(
            f"{self.source}: {problem}. Pass --overlap add if these are further events, so that rows are added and "
            "weights add up. Pass --overlap replace if this is a newer export, whose values win. The store will "
            "remember your choice."
        )
