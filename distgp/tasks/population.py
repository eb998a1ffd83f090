"""The items that a task is about: all at its level or, where nodes have kinds, those of the kinds that it labels."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.sampling import keys
from distgp.store.manifest import Level
from distgp.store.reader import Store
from distgp.tasks.items import stored_pairs

#: The largest sample.
SAMPLE = 100_000


def node_kinds(store: Store) -> np.ndarray:
    """Each node's index into the store's `kinds`."""
    assert store.manifest.kinds
    return pc.equal(store.table("nodes", ["kind"])["kind"], store.manifest.kinds[1]).to_numpy().astype(np.int8)


class Population:
    def __init__(self, store: Store, level: Level) -> None:
        self.store = store
        self.level = level
        self._samples: dict[int | None, tuple[np.ndarray, int]] = {}

    @cached_property
    def kinds(self) -> np.ndarray | None:
        """Each item's kind, if items have one."""
        return node_kinds(self.store) if self.level == "node" and self.store.manifest.kinds else None

    def kind_of(self, labelled: np.ndarray) -> int | None:
        """The kind of these items, if they have one and the same."""
        if self.kinds is None or len(kinds := np.unique(self.kinds[labelled])) != 1:
            return None
        return int(kinds[0])

    def sample(self, labelled: np.ndarray) -> tuple[np.ndarray, int]:
        """Items in random order, for a task that labels these; and the number that they are drawn from."""
        kind = self.kind_of(labelled)
        if kind not in self._samples:
            self._samples[kind] = self._draw(kind)
        return self._samples[kind]

    def _draw(self, kind: int | None) -> tuple[np.ndarray, int]:
        rng = np.random.default_rng(keys.subkey("population"))
        manifest = self.store.manifest
        if self.level == "edge":
            share = 2 * SAMPLE / max(manifest.edges, 1)
            count = 0
            kept = [np.zeros((0, 2), np.int64)]
            for pairs, _ in stored_pairs(self.store, "edges"):
                count += len(pairs)
                kept.append(pairs[rng.random(len(pairs)) < share])
            return rng.permutation(np.concatenate(kept))[:SAMPLE], count
        items = np.arange(manifest.graphs if self.level == "graph" else manifest.nodes)
        if kind is not None:
            items = items[self.kinds == kind]
        return rng.choice(items, min(SAMPLE, len(items)), replace=False), len(items)


def positions_in(items: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Where each node, graph or pair stands among the others, or -1."""
    if items.ndim == 2:
        size = max(items.max(initial=0), others.max(initial=0)) + 1
        items = items[:, 0] * size + items[:, 1]
        others = others[:, 0] * size + others[:, 1]
    return pc.index_in(pa.array(items), value_set=pa.array(others)).fill_null(-1).to_numpy()


def is_among(items: np.ndarray, others: np.ndarray) -> np.ndarray:
    return positions_in(items, others) >= 0
