"""Find a few ids among very many, again and again."""

import numpy as np
import pyarrow as pa

from distgp.tables.hashing import hash_keys, mix_hashes


def _hashes(ids: pa.Array, kinds: pa.Array | None) -> np.ndarray:
    return hash_keys(ids) if kinds is None else mix_hashes(hash_keys(ids), hash_keys(kinds))


class IdIndex:
    """Their sorted 64-bit hashes. Arrow would build a table of all ids for each search."""

    def __init__(self, ids: pa.Array, kinds: pa.Array | None = None) -> None:
        hashes = _hashes(ids, kinds)
        self._rows = hashes.argsort()
        self._hashes = hashes[self._rows]

    def find_all(self, wanted: pa.Array, kinds: pa.Array | None = None) -> np.ndarray | None:
        """Their rows; or None, unless every one is there as it is written."""
        if wanted.null_count or not len(self._rows) or (kinds is not None and kinds.null_count):
            return None
        hashes = _hashes(wanted, kinds)
        at = self._hashes.searchsorted(hashes).clip(max=len(self._rows) - 1)
        return self._rows[at] if np.array_equal(self._hashes[at], hashes) else None
