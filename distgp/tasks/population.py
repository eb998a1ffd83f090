"""The items that a task is about, from which its unlabelled items are drawn and for which it answers."""

import copy
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distgp.config import choices
from distgp.errors import InputError
from distgp.formats.manifest import NO_TIME, Label, Level, edge_types
from distgp.sampling import keys
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.relational import draw_nodes, has_appeared
from distgp.store.reader import Store
from distgp.tables.delimited import Hints
from distgp.tables.reader import read_table
from distgp.tasks.classes import type_with_text
from distgp.tasks.ids import Ids, stored_node_types, stored_pairs
from distgp.tasks.items import Items, positions_by_code
from distgp.tasks.task import Task
from distgp.tasks.times import named_time_column

#: The most items that are sampled from a population.
SAMPLE = 100_000
#: The number of unlabelled items that a task gets from a population which the user has listed.
UNLABELLED = 4096
#: The number of random items with which a timed task's labelled items are compared, to see if those are more active.
COMPARED_ITEMS = 2048
#: The idle limit for a type of link that says nothing about a task's items.
NO_LIMIT = float(-NO_TIME)
#: A labelled item that was idle for more than twice this quantile is an outlier, and does not set the limit.
USUAL_QUANTILE = 0.99
#: The labelled items count as selected for activity if random ones would include at least this many that were idle
#: longer.
MIN_MISSING = 5
#: The factor on the idle limit if the labelled items were not selected for activity.
UNSELECTED_FACTOR = 2


def idle_times(graph: Graph, items: Items) -> np.ndarray:
    """Return how long timed items have gone without a link, in microseconds.

    Args:
        graph: A timed graph.
        items: Nodes or pairs with times. A pair takes the longer idle time of its two ends.

    Returns:
        An [items, 1 + edge types] array. The first column covers all links, and the node's own creation.
    """
    times = items.times
    ends = []
    for nodes in items.ends:
        newest = [np.minimum(graph.node_times[nodes], times)]
        for step in edge_types(graph.manifest.relations):
            links = graph.history.up_to(nodes, times, step.number, 2)  # A limit of 1 would give the middle link.
            newest.append(np.where(links.degree > 0, np.r_[links.time, NO_TIME][links.ptr[:-1]], NO_TIME))
        newest[0] = np.max(newest, 0)
        ends.append(np.where(np.equal(newest, NO_TIME), NO_LIMIT, times - np.array(newest)).T)
    return np.max(ends, 0)


def idle_limits(labelled: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the longest time for which a task's items may be idle, for each column of `idle_times`.

    A type of link gets a limit only where the labelled items were evidently chosen for having such links recently.

    Args:
        labelled: The idle times of the task's labelled items.
        others: The idle times of random items that existed at the same times.
    """
    usual = np.quantile(labelled, USUAL_QUANTILE, 0, method="higher")
    longest = np.where(labelled <= 2 * usual, labelled, 0).max(0)
    share_beyond = (others > longest).sum(0) / max(len(others), 1)
    is_selection = (share_beyond - 2 * (labelled > longest).mean(0)) * len(labelled) >= MIN_MISSING
    limits = longest * (1 + 3 / len(labelled))  # The maximum of a small sample underestimates the true limit.
    unselected = np.r_[UNSELECTED_FACTOR * limits[0], np.full(len(limits) - 1, NO_LIMIT)]
    return np.where(is_selection, limits, unselected).clip(max=NO_LIMIT)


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


class Population:
    """The items that a task is about.

    They are the items that the user has listed, if any. Otherwise they are all items of the task's level and node type.
    For a timed task, those must also be as recently active as its labelled items were.
    """

    #: The items that the user has listed, and their hash.
    listed: Items | None = None
    name: str | None = None
    #: For a timed task without listed items, how long its items may be idle, as `idle_limits` gives it.
    limits: np.ndarray | None = None

    def __init__(self, store: Store, level: Level) -> None:
        self.store = store
        self.level = level
        self.graph = LocalGraph(store)
        #: The node type that a task without any label is about.
        self.type_without_labels = type_with_text(store.manifest)
        self._samples: dict[int | None, tuple[Items, int]] = {}
        self._ordered_nodes: dict[int | None, np.ndarray] = {}

    def listing(self, items: Items) -> "Population":
        """Return the population of these distinct items."""
        population = copy.copy(self)
        population.listed = items[items.codes().argsort()]
        population.name = hashlib.sha256(population.listed.packed().tobytes()).hexdigest()[:32]
        population._samples = {}
        return population

    def as_active_as(self, labelled: Items) -> "Population":
        """Return the population of the items that are as recently active as these timed ones were."""
        others, _ = self._draw_at(self.node_type_of(labelled), labelled.times, COMPARED_ITEMS)
        population = copy.copy(self)
        population.limits = idle_limits(idle_times(self.graph, labelled), idle_times(self.graph, others))
        return population

    @cached_property
    def node_types(self) -> np.ndarray | None:
        """The node type of each item, or None if the items have no types."""
        manifest = self.store.manifest
        return stored_node_types(self.store) if self.level == "node" and (manifest.kinds or manifest.tables) else None

    def node_types_of(self, items: Items) -> np.ndarray:
        assert self.node_types is not None
        return self.node_types[items.ids]

    def node_type_of(self, labelled: Items) -> int | None:
        """Return the node type that all these items have, or None if they have none or several."""
        if self.node_types is not None and not len(labelled):
            return self.type_without_labels
        if self.node_types is None or len(node_types := np.unique(self.node_types_of(labelled))) != 1:
            return None
        return int(node_types[0])

    def table_of(self, labelled: Items) -> str | None:
        """Return the name of the linked table that all these items are rows of, if there is one."""
        node_type = self.node_type_of(labelled) if self.store.manifest.tables else None
        return None if node_type is None else self.store.manifest.tables[node_type].name

    def sample(self, labelled: Items) -> tuple[Items, int]:
        """Return a random sample for a task with these `labelled` items, and the size of its whole population."""
        node_type = self.node_type_of(labelled)
        if labelled.is_timed and (self.listed is None or not self.listed.is_timed):
            return self._draw_at(node_type, labelled.times, SAMPLE)
        if node_type not in self._samples:
            self._samples[node_type] = self._draw(node_type)
        return self._samples[node_type]

    def may_hold(self, items: Items) -> np.ndarray:
        """Return a mask of the items that the user's list does not leave out, whatever their times."""
        if self.listed is None:
            return np.ones(len(items), bool)
        return items.without_time().isin(self.listed.without_time())

    def listed_of(self, node_type: int) -> Items:
        """Return the listed items of one node type."""
        assert self.listed is not None
        return self.listed[self.node_types_of(self.listed) == node_type]

    def unlabelled(self, task: Task) -> Items | None:
        """Return the items for `Task.unlabelled`, or None if the task is timed or all items will do."""
        needs_type = not len(task.labelled) and self.type_without_labels is not None
        if (self.listed is None and not needs_type) or task.train.about.is_timed:
            return None
        return self.sample(task.train.about)[0][:UNLABELLED]

    def _nodes(self, node_type: int | None) -> np.ndarray:
        """Return the nodes of one type, or all nodes, in an order that is the same in every export."""
        if node_type not in self._ordered_nodes:
            manifest = self.store.manifest
            nodes = draw_nodes(self.graph, (node_type or 0) if manifest.tables else 0, manifest.latest, manifest.nodes)
            self._ordered_nodes[node_type] = (
                nodes if self.node_types is None or node_type is None else nodes[self.node_types[nodes] == node_type]
            )
        return self._ordered_nodes[node_type]

    def _draw_at(self, node_type: int | None, times: np.ndarray, size: int) -> tuple[Items, int]:
        """Draw nodes at these times that already existed and were within the idle limits, and estimate their number."""
        nodes = self._nodes(node_type) if self.listed is None else self.listed.ends[0]
        nodes = nodes[has_appeared(self.graph, nodes, np.full(len(nodes), times.max()))]
        distinct = np.unique(times)
        count = len(nodes) * len(distinct)
        drawn = np.random.default_rng(keys.subkey("population")).choice(count, min(size, count), replace=False)
        items = Items("node", nodes[drawn % max(len(nodes), 1)], distinct[drawn // max(len(nodes), 1)])
        is_there = has_appeared(self.graph, items.ids, items.times)
        if self.limits is not None:
            is_there &= (idle_times(self.graph, items) <= self.limits).all(1)
        return items[is_there], max(1, int(count * is_there.sum() / max(len(items), 1)))

    def _draw(self, node_type: int | None) -> tuple[Items, int]:
        items = self.listed
        if items is None and self.level == "edge":
            pairs, count = sample_edges(self.store, SAMPLE)
            return Items("edge", pairs), count
        if items is None:
            ids = np.arange(self.store.manifest.graphs if self.level == "graph" else self.store.manifest.nodes)
            items = Items(self.level, ids if node_type is None else ids[self.node_types == node_type])
        rng = np.random.default_rng(keys.subkey("population"))
        return items[rng.choice(len(items), min(SAMPLE, len(items)), replace=False)], len(items)


def read_population(
    source: Any, ids: Ids, names: Sequence[Label], timed: bool, hints: Hints, skip_unknown: bool
) -> dict[str | None, Items]:
    """Read a population table, and return its distinct items by task name. If it names no tasks, the key is None.

    Args:
        source: The user's table of items, with an optional column of tasks.
        ids: The ids of the store's items at the tasks' level.
        names: The names of the tasks that the table may mention.
        timed: Whether the tasks' labels have times. Only then may the items have times too, under a name that says so.
        hints: How to read a text table.
        skip_unknown: Whether rows with ids that the store lacks are left out rather than refused.
    """
    table = read_table(source, "population", hints)
    items, is_known = ids.read_rows(table, skip_unknown, find_time=named_time_column if timed else lambda *_: None)
    if (column := table.find("task")) is None:
        return {None: items[is_known].distinct()}
    cells = table.strings(column)
    table.refuse(cells.is_null().to_numpy(False), column, "{} names no task. Fill it in.")
    encoded = cells.dictionary_encode()
    known = set(map(str, names))
    found: dict[str | None, Items] = {}
    for name, rows in zip(encoded.dictionary.to_pylist(), positions_by_code(encoded.indices.to_numpy()), strict=True):
        if name not in known:
            raise InputError(f'{table.place(rows[0])}: there is no task "{name}". Choose from: {choices(names, name)}.')
        found[name] = items[rows[is_known[rows]]].distinct()
    return found
