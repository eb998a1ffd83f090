"""Draw pairs that a store knows no edge between. The edges are streamed, so the graph need not fit in memory."""

import numpy as np
import pyarrow.compute as pc

from distgp.store.manifest import TableName
from distgp.store.reader import Store

#: Candidates for each missing non-edge, in each pass over the edges.
TRIES = (4, 32, 256)
#: A pass checks at most this many candidates.
CANDIDATES = 1 << 22


class NonEdges:
    def __init__(self, store: Store) -> None:
        self.store, self.nodes = store, store.manifest.nodes
        # A node may stand in for another of its group: the same graph of a collection, and the same kind.
        self._group = np.zeros(self.nodes, np.int64)
        if store.manifest.graphs:
            self._group = np.arange(store.manifest.graphs).repeat(store.table("graphs", ["size"])["size"].to_numpy())
        if kinds := store.manifest.kinds:
            self._group = 2 * self._group + pc.equal(store.table("nodes", ["kind"])["kind"], kinds[1]).to_numpy()
        self._members, self._sizes = self._group.argsort(kind="stable"), np.bincount(self._group)

    def codes(self, pairs: np.ndarray) -> np.ndarray:
        """One number for each of [..., 2] pairs, the same in both directions."""
        src, dst = pairs[..., 0], pairs[..., 1]
        return np.minimum(src, dst) * self.nodes + np.maximum(src, dst)

    def firsts(self, pairs: np.ndarray) -> np.ndarray:
        """The rows of [n, 2] pairs that neither repeat nor reverse an earlier one."""
        return np.sort(np.unique(self.codes(pairs), return_index=True)[1])

    def beside(
        self, edges: np.ndarray, count: int, random: np.random.Generator, avoid: np.ndarray | None = None
    ) -> np.ndarray:
        """[n, 1 + count, 2]: each edge, then `count` non-edges from its source, drawn uniformly with replacement.

        None is an edge or a held-out edge in either direction, or one of the pairs to `avoid`. An edge whose source is
        linked to all or nearly all of its target's group is left out.
        """
        runs = edges[:, None].repeat(1 + count, 1)
        runs[:, 1:, 1] = -1
        starts = self._sizes.cumsum() - self._sizes
        for tries in TRIES:
            edge, slot = (runs[..., 1] < 0).nonzero()
            if not len(edge):
                break
            group = self._group[edges[edge, 1], None]
            shape = (len(edge), max(1, min(tries, CANDIDATES // len(edge))))
            targets = self._members[starts[group] + random.integers(self._sizes[group], size=shape)]
            pairs = np.stack(np.broadcast_arrays(edges[edge, :1], targets), 2)
            free = (pairs[..., 0] != targets) & ~self._linked(pairs)
            if avoid is not None:
                free &= ~np.isin(self.codes(pairs), self.codes(avoid))
            runs[edge, slot, 1] = np.where(free.any(1), targets[np.arange(len(edge)), free.argmax(1)], -1)
        return runs[(runs[..., 1] >= 0).all(1)]

    def _linked(self, pairs: np.ndarray) -> np.ndarray:
        wanted, index = np.unique(self.codes(pairs), return_inverse=True)
        asked, linked = np.zeros(self.nodes, bool), np.zeros(len(wanted), bool)
        asked[pairs[..., 0]] = True
        tables: tuple[TableName, ...] = ("edges", "held-out")
        for batch in (batch for table in tables for batch in self.store.batches(table, ("src", "dst"))):
            src, dst = batch["src"].to_numpy(), batch["dst"].to_numpy()
            near = asked[src] | asked[dst]
            codes = self.codes(np.stack([src[near], dst[near]], 1))
            places = wanted.searchsorted(codes).clip(max=len(wanted) - 1)
            linked[places[wanted[places] == codes]] = True
        return linked[index].reshape(pairs.shape[:-1])
