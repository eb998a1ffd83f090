"""Draw pairs that a store knows no edge between. The edges are streamed, so the graph need not fit in memory."""

from itertools import chain

import numpy as np
import pyarrow.compute as pc

from distgp.store.reader import Store

#: Candidates for each missing non-edge, in each pass over the edges.
TRIES = (4, 32, 256)
#: A pass checks at most this many candidates.
MAX_CANDIDATES = 1 << 22


class NonEdges:
    def __init__(self, store: Store) -> None:
        self.store = store
        # A node may stand in for another of its group: the same graph of a collection, and the same kind.
        self._group = np.zeros(store.manifest.nodes, np.int64)
        if store.manifest.graphs:
            self._group = np.arange(store.manifest.graphs).repeat(store.table("graphs", ["size"])["size"].to_numpy())
        if kinds := store.manifest.kinds:
            self._group = 2 * self._group + pc.equal(store.table("nodes", ["kind"])["kind"], kinds[1]).to_numpy()
        self._members = self._group.argsort(kind="stable")
        self._sizes = np.bincount(self._group)

    def _codes(self, pairs: np.ndarray) -> np.ndarray:
        """One number for each of [..., 2] pairs, the same in both directions."""
        src, dst = pairs[..., 0], pairs[..., 1]
        return np.minimum(src, dst) * self.store.manifest.nodes + np.maximum(src, dst)

    def unique_rows(self, pairs: np.ndarray) -> np.ndarray:
        """The rows of [n, 2] pairs that neither repeat nor reverse an earlier one."""
        return np.sort(np.unique(self._codes(pairs), return_index=True)[1])

    def sample(
        self, edges: np.ndarray, count: int, rng: np.random.Generator, avoid: np.ndarray | None = None
    ) -> np.ndarray:
        """[n, 1 + count, 2]: each edge, then `count` non-edges from its source, drawn uniformly with replacement.

        None is an edge or a held-out edge in either direction, or one of the pairs to `avoid`. An edge whose source is
        linked to all or nearly all of its target's group is left out.
        """
        result = edges[:, None].repeat(1 + count, 1)
        result[:, 1:, 1] = -1
        starts = self._sizes.cumsum() - self._sizes
        for tries in TRIES:
            edge, slot = (result[..., 1] < 0).nonzero()
            if not len(edge):
                break
            group = self._group[edges[edge, 1], None]
            shape = (len(edge), max(1, min(tries, MAX_CANDIDATES // len(edge))))
            targets = self._members[starts[group] + rng.integers(self._sizes[group], size=shape)]
            pairs = np.stack(np.broadcast_arrays(edges[edge, :1], targets), 2)
            free = (pairs[..., 0] != targets) & ~self._linked(pairs)
            if avoid is not None:
                free &= ~np.isin(self._codes(pairs), self._codes(avoid))
            result[edge, slot, 1] = np.where(free.any(1), targets[np.arange(len(edge)), free.argmax(1)], -1)
        return result[(result[..., 1] >= 0).all(1)]

    def _linked(self, pairs: np.ndarray) -> np.ndarray:
        wanted, index = np.unique(self._codes(pairs), return_inverse=True)
        linked = np.zeros(len(wanted), bool)
        is_source = np.zeros(self.store.manifest.nodes, bool)
        is_source[pairs[..., 0]] = True
        columns = ("src", "dst")
        for batch in chain(self.store.batches("edges", columns), self.store.batches("held-out", columns)):
            src, dst = batch["src"].to_numpy(), batch["dst"].to_numpy()
            relevant = is_source[src] | is_source[dst]
            codes = self._codes(np.stack([src[relevant], dst[relevant]], 1))
            positions = wanted.searchsorted(codes).clip(max=len(wanted) - 1)
            linked[positions[wanted[positions] == codes]] = True
        return linked[index].reshape(pairs.shape[:-1])
