"""The items that a task is about, from which its unlabelled items are drawn and for which it answers."""

import copy
import hashlib
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distgp.formats.manifest import Level
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.sampling.relational import draw_nodes, has_appeared
from distgp.store.reader import NodeTypeIndex, Store
from distgp.tasks.activity import idle_limits, idle_times
from distgp.tasks.items import stored_pairs
from distgp.tasks.task import Task, item_codes
from distgp.tasks.times import has_times, with_times, without_times

#: The largest sample.
SAMPLE = 100_000
#: A task gets this many unlabelled items of a population that the user has listed.
UNLABELLED = 1024
#: A timed task's labelled items are compared with this many others, to see whether they are the active ones.
COMPARED_ITEMS = 2048


def sample_edges(store: Store, size: int) -> tuple[np.ndarray, int]:
    """Return at most `size` of the store's edges as [n, 2] ids in random order, and the number of all its edges."""
    rng = np.random.default_rng(keys.subkey("population"))
    share = 2 * size / max(store.manifest.edges, 1)
    count = 0
    kept = [np.zeros((0, 2), np.int64)]
    for pairs, _ in stored_pairs(store, "edges"):
        count += len(pairs)
        kept.append(pairs[rng.random(len(pairs)) < share])
    return rng.permutation(np.concatenate(kept))[:size], count


def node_kinds(store: Store) -> np.ndarray:
    """Each node's index into the store's `kinds` or `tables`."""
    if store.manifest.tables:
        sizes = NodeTypeIndex(store.manifest).sizes
        return np.tile(np.arange(sizes.shape[1], dtype=np.int16), len(sizes)).repeat(sizes.ravel())
    assert store.manifest.kinds
    return pc.equal(store.table("nodes", ["kind"])["kind"], store.manifest.kinds[1]).to_numpy().astype(np.int8)


class Population:
    """The items that a task is about.

    They are the ones that the user has listed, if any. Otherwise they are all items at the task's level that are of
    the kind that it labels and, for a timed task, that are as recently active as its labelled items were.
    """

    #: The items that the user has listed, and a hash of those.
    listed: np.ndarray | None = None
    name: str | None = None
    #: For a timed task without listed items: how long its items may be idle. See `idle_limits`.
    limits: np.ndarray | None = None

    def __init__(self, store: Store, level: Level) -> None:
        self.store = store
        self.level = level
        self.graph = LocalGraph(store)
        self._samples: dict[int | None, tuple[np.ndarray, int]] = {}
        self._ordered_nodes: dict[int | None, np.ndarray] = {}

    def listing(self, items: np.ndarray) -> "Population":
        """Return the population of these distinct items."""
        population = copy.copy(self)
        population.listed = items[item_codes(items).argsort()]
        population.name = hashlib.sha256(population.listed.tobytes()).hexdigest()[:32]
        population._samples = {}
        return population

    def as_active_as(self, labelled: np.ndarray) -> "Population":
        """Return the population of the items that are as recently active as these timed ones were."""
        others, _ = self._draw_at(self.kind_of(labelled), labelled[:, -1], COMPARED_ITEMS)
        population = copy.copy(self)
        population.limits = idle_limits(idle_times(self.graph, labelled), idle_times(self.graph, others))
        return population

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
        """Return items in random order for a task that labels these, and the number that they are drawn from."""
        kind = self.kind_of(labelled)
        if has_times(labelled, self.level) and (self.listed is None or not has_times(self.listed, self.level)):
            return self._draw_at(kind, labelled[:, -1], SAMPLE)
        if kind not in self._samples:
            self._samples[kind] = self._draw(kind)
        return self._samples[kind]

    def may_hold(self, items: np.ndarray) -> np.ndarray:
        """Return a mask of the items that the user's list does not leave out, whatever their times."""
        if self.listed is None:
            return np.ones(len(items), bool)
        return is_among(without_times(items, self.level), without_times(self.listed, self.level))

    def listed_of(self, kind: int) -> np.ndarray:
        """Return the listed items that are of one kind."""
        assert self.listed is not None
        return self.listed[self.kinds_of(self.listed) == kind]

    def unlabelled(self, task: Task) -> Tensor | None:
        """Return a task's `unlabelled` items. Timed tasks read none."""
        if self.listed is None or has_times(task.train.items.numpy(), self.level):
            return None
        return torch.from_numpy(self.sample(task.train.items.numpy())[0][:UNLABELLED])

    def _nodes(self, kind: int | None) -> np.ndarray:
        """Return the nodes of one kind, or all, in an order that is the same in every export."""
        if kind not in self._ordered_nodes:
            manifest = self.store.manifest
            nodes = draw_nodes(self.graph, (kind or 0) if manifest.tables else 0, manifest.latest, manifest.nodes)
            self._ordered_nodes[kind] = nodes if kind is None else nodes[self.kinds_of(nodes) == kind]
        return self._ordered_nodes[kind]

    def _draw_at(self, kind: int | None, times: np.ndarray, size: int) -> tuple[np.ndarray, int]:
        """Draw nodes at these times, each of which had appeared by its time and was within any limits."""
        nodes = self._nodes(kind) if self.listed is None else self.listed
        nodes = nodes[has_appeared(self.graph, nodes, np.full(len(nodes), times.max()))]
        distinct = np.unique(times)
        count = len(nodes) * len(distinct)
        drawn = np.random.default_rng(keys.subkey("population")).choice(count, min(size, count), replace=False)
        items = with_times(nodes[drawn % max(len(nodes), 1)], distinct[drawn // max(len(nodes), 1)])
        is_there = has_appeared(self.graph, items[:, 0], items[:, 1])
        if self.limits is not None:
            is_there &= (idle_times(self.graph, items) <= self.limits).all(1)
        return items[is_there], max(1, int(count * is_there.sum() / max(len(items), 1)))

    def _draw(self, kind: int | None) -> tuple[np.ndarray, int]:
        items = self.listed
        if items is None and self.level == "edge":
            return sample_edges(self.store, SAMPLE)
        if items is None:
            items = np.arange(self.store.manifest.graphs if self.level == "graph" else self.store.manifest.nodes)
            items = items if kind is None else items[self.kinds == kind]
        rng = np.random.default_rng(keys.subkey("population"))
        return rng.choice(items, min(SAMPLE, len(items)), replace=False), len(items)


def positions_in(items: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Where each node, graph or pair stands among the others, or -1."""
    if items.ndim == 2:
        items, others = np.split(item_codes(np.concatenate([items, others])), [len(items)])
    return pc.index_in(pa.array(items), value_set=pa.array(others)).fill_null(-1).to_numpy()


def is_among(items: np.ndarray, others: np.ndarray) -> np.ndarray:
    return positions_in(items, others) >= 0
