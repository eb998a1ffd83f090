"""A view of a store in which the edges between some pairs of nodes do not exist."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distgp.config import digest
from distgp.formats.manifest import TableName
from distgp.formats.records import StoreReference
from distgp.io.location import Location
from distgp.store.decode import DEGREES_AT_ONCE, decode_csr
from distgp.store.degrees import degree_features
from distgp.store.merge import edge_key, keys_of
from distgp.store.reader import LinkTable, Store, list_column


@dataclass(kw_only=True)
class MaskedStore(Store):
    """A store without some of its edges, in both directions and at all times.

    Every back end builds its graph from `batches`, so nothing that is sampled or derived can see those edges. The view
    has fingerprints of its own, which keep its cached arrays and structure vectors apart from the whole store's.
    """

    whole: Store
    #: The ascending `edge_key`s of the hidden edges.
    keys: np.ndarray

    def reference(self, seen_from: Location | None = None) -> StoreReference:
        return self.whole.reference(seen_from)

    def batches(
        self, table: TableName, columns: Sequence[str], parts: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        if table in ("edges", "history"):
            batches = self.whole.batches(table, list(dict.fromkeys([*columns, "src", "dst"])), parts)
            return (batch.filter(~self._are_hidden(keys_of(batch))).select(columns) for batch in batches)
        if table == "nodes" and list(columns) == ["x"] and self.manifest.node_features.origin == "degree":
            degrees = np.diff(decode_csr(self, None if parts is None else range(parts[0], parts[-1] + 1)).ptr)
            blocks = np.array_split(degrees, len(degrees) // DEGREES_AT_ONCE + 1)
            return (pa.record_batch({"x": list_column(degree_features(block))}) for block in blocks)
        return self.whole.batches(table, columns, parts)

    def _are_hidden(self, keys: np.ndarray) -> np.ndarray:
        return self.keys[self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)] == keys


def _keys_both_ways(pairs: np.ndarray) -> np.ndarray:
    return np.unique(np.r_[edge_key(*pairs.T), edge_key(*pairs.T[::-1])])


def are_edges(store: Store, pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the [n, 2] pairs of nodes that an edge of the store joins, in either direction."""
    stored = keys_of(store.links("edges", _keys_both_ways(pairs)))
    return np.isin(edge_key(*pairs.T), stored) | np.isin(edge_key(*pairs.T[::-1]), stored)


def without_edges(store: Store, pairs: np.ndarray) -> Store:
    """Return the store without the edges between these [n, 2] pairs of nodes."""
    if not len(pairs):
        return store
    keys = _keys_both_ways(pairs)
    name = hashlib.sha256(keys.tobytes()).hexdigest()

    def hidden_rows(table: LinkTable) -> list[int]:
        owners = store.bounds.searchsorted(store.links(table, keys)["dst"].to_numpy(), "right") - 1
        return np.bincount(owners, minlength=len(store.manifest.parts)).tolist()

    manifest = store.manifest.model_copy(deep=True)
    manifest.parts[:] = [
        part.model_copy(update={"edges": part.edges - hidden})
        for part, hidden in zip(manifest.parts, hidden_rows("edges"), strict=True)
    ]
    if manifest.is_relational:
        manifest.history[:] = np.subtract(manifest.history, hidden_rows("history")).tolist()
    manifest.revisions[:] = [
        revision.model_copy(update={"fingerprint": digest(revision.fingerprint, name)})
        for revision in manifest.revisions
    ]
    manifest = manifest.model_copy(update={"fingerprint": digest(manifest.fingerprint, name)})
    return MaskedStore(store.location, manifest, whole=store, keys=keys)


def unmasked(store: Store) -> Store:
    """Return the store with all of its edges."""
    return store.whole if isinstance(store, MaskedStore) else store
