"""Recognise a store's nodes or graphs in another export of the same data, where they have other internal ids."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from distgp.formats.manifest import Level
from distgp.io.tensors import Tensors
from distgp.store.decode import decode_csr
from distgp.store.reader import Store, are_edges
from distgp.tables.hashing import hash_keys, mix_hashes
from distgp.tasks.ids import stored_node_types
from distgp.tasks.items import Items, positions_in
from distgp.tasks.population import sample_edges

#: The number of edges that are saved, to test whether equal ids in another store mean the same nodes.
SAMPLED_EDGES = 2048
#: In an export of the same graph, at least this share of the nodes is known, and this share of their edges recurs.
MIN_SHARE = 0.2
#: An export of another period may repeat no edges. The ends of the earlier edges must then share more neighbours than
#: random pairs do, by this many standard errors.
MIN_Z_SCORE = 5
#: In an export of the same collection, at least this share of the graphs with known ids has kept its size.
MIN_SAME_SIZE = 0.9


def _hashes(store: Store, level: Level) -> np.ndarray:
    """Return a hash of the user's id of each node or graph. A row without a key is hashed by its cells."""
    manifest = store.manifest
    if level == "graph":
        return hash_keys(store.table("graphs", ["graph"])["graph"].combine_chunks())
    if manifest.tables:
        return mix_hashes(store.table("nodes", ["hash"])["hash"].to_numpy(), stored_node_types(store))
    hashes = hash_keys(store.table("nodes", ["id"])["id"].combine_chunks())
    return (
        mix_hashes(hashes, hash_keys(pa.array(manifest.kinds))[stored_node_types(store)]) if manifest.kinds else hashes
    )


def _sizes(store: Store) -> np.ndarray:
    return store.table("graphs", ["size"])["size"].to_numpy()


def identities(store: Store, level: Level) -> Tensors:
    """Return what `Renumbering.between` needs of a store: its items' `hashes`, and some `edges` or graphs' `sizes`."""
    evidence = {"sizes": _sizes(store)} if level == "graph" else {"edges": sample_edges(store, SAMPLED_EDGES)[0]}
    return {name: torch.tensor(values) for name, values in ({"hashes": _hashes(store, level)} | evidence).items()}


def _are_closer(store: Store, pairs: np.ndarray, others: np.ndarray) -> bool:
    """Return whether the [n, 2] `pairs` share clearly more neighbours than the [n, 2] `others` do."""
    csr = decode_csr(store)
    adjacency = csr_array((np.broadcast_to(True, len(csr.col)), csr.col, csr.ptr), (store.manifest.nodes,) * 2)
    own, by_chance = (np.log1p((adjacency[ends[:, 0]] * adjacency[ends[:, 1]]).sum(1)) for ends in (pairs, others))
    gain = own - by_chance
    return bool(gain.mean() > max(MIN_SHARE * own.mean(), MIN_Z_SCORE * gain.std() / len(gain) ** 0.5))


@dataclass(frozen=True)
class Renumbering:
    """The correspondence between the internal ids of an earlier store and those of a new export."""

    level: Level
    #: For each node or graph of the new store, its id in the earlier store or -1; and the earlier store's size.
    earlier_ids: np.ndarray
    earlier_count: int

    @staticmethod
    def between(earlier: Tensors, store: Store, level: Level) -> "Renumbering | None":
        """Match a store's items with the `identities` of an earlier one. Return None if it holds other data.

        Equal ids alone prove nothing, since unrelated graphs often number their nodes from 0.
        """
        if level == "graph" and not store.manifest.graphs:
            return None
        hashes = earlier["hashes"].numpy()
        found = Renumbering(level, positions_in(_hashes(store, level), hashes).astype(np.int64), len(hashes))
        is_known = found.earlier_ids >= 0
        if is_known.mean() < MIN_SHARE:
            return None
        if level == "graph":
            same_size = earlier["sizes"].numpy()[found.earlier_ids[is_known]] == _sizes(store)[is_known]
            return found if same_size.mean() >= MIN_SAME_SIZE else None
        edges = found.new_ids[earlier["edges"].numpy()]
        edges = edges[edges.min(1) >= 0]
        if not len(edges):
            return None
        shuffled = np.stack([edges[:, 0], np.roll(edges[:, 1], 1)], 1)
        recurring, by_chance = are_edges(store, np.concatenate([edges, shuffled])).reshape(2, -1).mean(1)
        is_same = recurring - by_chance >= MIN_SHARE * (1 - by_chance) or _are_closer(store, edges, shuffled)
        return found if is_same else None

    @cached_property
    def new_ids(self) -> np.ndarray:
        """For each node or graph of the earlier store, its id in the new one, or -1."""
        new_ids = np.full(self.earlier_count + 1, -1)
        new_ids[self.earlier_ids] = np.arange(len(self.earlier_ids))
        return new_ids[:-1]

    def of_items(self, items: Items) -> tuple[Items, np.ndarray]:
        """Return the earlier items that the new store has, under their new ids, and a mask of which those are."""
        renumbered = Items(items.level, self.new_ids[items.ids], items.time)
        is_kept = renumbered.ends.min(0) >= 0
        return renumbered[is_kept], is_kept
