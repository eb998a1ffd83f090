"""What it means when appended input matches what the store has: further events, or a newer export."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.tables.keys import mix_hashes

#: Without a choice, so many rows may equal stored ones in all that the store keeps, and still pass as further events.
MAX_CHANCE_MATCHES = 10


def find_matches(given: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return for each given hash the position of a stored one that equals it, or -1. No stored one stands for two."""

    def numbered(hashes: np.ndarray) -> pa.Array:
        return pa.array(mix_hashes(hashes, pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy()))

    candidates = np.flatnonzero(pc.is_in(pa.array(stored), pa.array(given)))
    return np.r_[candidates, -1][pc.index_in(numbered(given), numbered(stored[candidates])).fill_null(-1).to_numpy()]


@dataclass(frozen=True)
class Overlap:
    """The rule for one append."""

    #: The input's name, for messages.
    source: str
    #: The value of `--overlap`, or else the one that the store remembers.
    choice: Literal["add", "replace"] | None
    #: Whether the input only repeats files that the store has taken in before.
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

    def refuse_corrections(
        self, repeats: np.ndarray, given: np.ndarray, stored: np.ndarray, what: str, is_past: np.ndarray | bool = False
    ) -> None:
        """Refuse a newer export that has other rows in the place of some stored ones.

        Without a key, a corrected row matches nothing, and so would count twice. Further events may stand in the same
        place too, but only at the store's latest time, and then they repeat fewer stored rows than they leave out.

        Args:
            repeats: What `find_repeats` gave.
            given: Where each of the input's rows stands: at which time, and for an edge between which nodes.
            stored: Where each of the store's rows stands.
            what: What the rows are, for a message.
            is_past: A mask of the stored rows that state a time of their own before the latest one.
        """
        if not self.replaces:
            return
        is_lacking = np.isin(stored, given[repeats < 0])
        is_lacking[repeats[repeats >= 0]] = False
        if 0 < is_lacking.sum() <= np.sum(repeats >= 0) or np.any(is_lacking & is_past):
            raise InputError(
                f"{self.source}: some {what} seem to be corrections of stored ones, which an append cannot change. "
                "Shard the whole export with --like, or append only the further rows with --overlap add."
            )

    def refuse_restamped(self, repeats: np.ndarray, given: np.ndarray, stored: np.ndarray, what: str) -> None:
        """Refuse input that repeats no stored row, but has rows that differ from some only in cells that are not kept.

        That is how a second export looks if a column holds the time of the export. `repeats` is what `find_repeats`
        gave, and `given` and `stored` are hashes of what the store keeps of each row.
        """
        if self.choice == "add" or np.any(repeats >= 0):
            return
        if np.sum(find_matches(given, stored) >= 0) > (0 if self.replaces else MAX_CHANCE_MATCHES):
            raise InputError(
                f"{self.source}: some {what} nearly equal those of the store, but none in every cell, so they could "
                "count twice. Pass --overlap add if these are further events. If this is a newer export in which a "
                "column changes each time, such as the time of the export, shard the whole export with --like. Remove "
                "that column from the files first, so that later exports can be appended."
            )

    def undecided(self, problem: str) -> InputError:
        return InputError(
            f"{self.source}: {problem}. Pass --overlap add if these are further events, so that rows are added and "
            "weights add up. Pass --overlap replace if this is a newer export, whose values win. The store will "
            "remember your choice."
        )
