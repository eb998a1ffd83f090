"""The items that a task is about: all at its level or, where nodes have kinds, those of the kinds that it labels."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.sampling.moments import draw_nodes, has_appeared
from distgp.store.kinds import KindIndex
from distgp.store.manifest import Level
from distgp.store.reader import Store
from distgp.tasks.items import stored_pairs
from distgp.tasks.task import item_codes
from distgp.tasks.times import has_times, with_times

#: The largest sample.
SAMPLE = 100_000


def node_kinds(store: Store) -> np.ndarray:
    """Each node's index into the store's `kinds` or `tables`."""
    if store.manifest.tables:
        sizes = KindIndex(store.manifest).sizes
        return np.tile(np.arange(sizes.shape[1], dtype=np.int16), len(sizes)).repeat(sizes.ravel())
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
        manifest = self.store.manifest
        return node_kinds(self.store) if self.level == "node" and (manifest.kinds or manifest.tables) else None

    def kinds_of(self, items: np.ndarray) -> np.ndarray:
        assert self.kinds is not None
        return self.kinds[items[:, 0] if items.ndim == 2 else items]

    def kind_of(self, labelled: np.ndarray) -> int | None:
        """The kind of these items, if they have one and the same."""
        if self.kinds is None or len(kinds := np.unique(self.kinds_of(labelled))) != 1:
            return None
        return int(kinds[0])

    def table_of(self, labelled: np.ndarray) -> str | None:
        """In a typed graph, the name of that kind."""
        kind = self.kind_of(labelled) if self.store.manifest.tables else None
        return None if kind is None else self.store.manifest.tables[kind].name

    def sample(self, labelled: np.ndarray) -> tuple[np.ndarray, int]:
        """Items in random order, for a task that labels these; and the number that they are drawn from."""
        kind = self.kind_of(labelled)
        if has_times(labelled, self.level):
            return self._draw_at(kind, labelled[:, -1])
        if kind not in self._samples:
            self._samples[kind] = self._draw(kind)
        return self._samples[kind]

    def _draw_at(self, kind: int | None, times: np.ndarray) -> tuple[np.ndarray, int]:
        """Nodes at these times, each of which had appeared by its time."""
        graph = LocalGraph(self.store)
        nodes = draw_nodes(graph, (kind or 0) if graph.manifest.tables else 0, int(times.max()), graph.nodes)
        if kind is not None:
            nodes = nodes[self.kinds_of(nodes) == kind]
        distinct = np.unique(times)
        rng = np.random.default_rng(keys.subkey("population"))
        drawn = rng.choice(len(nodes) * len(distinct), min(SAMPLE, len(nodes) * len(distinct)), replace=False)
        items = with_times(nodes[drawn % max(len(nodes), 1)], distinct[drawn // max(len(nodes), 1)])
        is_there = has_appeared(graph, items[:, 0], items[:, 1])
        return items[is_there], max(1, int(len(nodes) * len(distinct) * is_there.sum() / max(len(items), 1)))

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
        items, others = np.split(item_codes(np.concatenate([items, others])), [len(items)])
    return pc.index_in(pa.array(items), value_set=pa.array(others)).fill_null(-1).to_numpy()


def is_among(items: np.ndarray, others: np.ndarray) -> np.ndarray:
    return positions_in(items, others) >= 0
