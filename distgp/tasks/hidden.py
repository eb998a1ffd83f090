"""What a run's tasks must not see: the own edges of labelled pairs, and the rows after the time of a scored label."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from distgp.store.masked import are_edges
from distgp.store.merge import edge_key
from distgp.store.reader import Store
from distgp.tables.keys import mixed
from distgp.tasks.population import is_among

#: Labelled pairs may hide about this share of a graph's edges. The rest must remain, for there to be a graph to read.
MAX_HIDDEN_SHARE = 0.25
#: However many edges that hides, a task keeps this many of its pairs.
MIN_PAIRS = 256


@dataclass(frozen=True)
class Hidden:
    """What is removed from the store and from the model before any tuner runs."""

    #: The [n, 2] labelled pairs that are edges of the store, each with its lower id first, in ascending order.
    edges: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    #: For timed labels: the latest time of the rows that the model may have learned from.
    until: int | None = None
    #: Whether timed pairs are labelled at the very time of their own links, and so must be read just before it.
    reads_before: bool = False


def edges_among(store: Store, pairs: np.ndarray) -> np.ndarray:
    """Return those of the [n, 2] pairs that are edges of the store, in the form of `Hidden.edges`."""
    distinct = np.unique(np.sort(pairs, 1), axis=0)
    return distinct[are_edges(store, distinct)]


def affordable_pairs(store: Store, tasks: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """Return a mask of each task's labelled pairs that can be used without hiding too much of the graph.

    The choice is a hash of the pair, so it does not depend on a pair's label or on whether it is an edge, and tasks
    that label the same pairs keep the same ones.

    Args:
        store: The store whose edges are labelled.
        tasks: Each task's [n, 2] pairs, and their [n] groups, such as classes. Every group keeps at least one pair.
    """
    manifest = store.manifest
    budget = MAX_HIDDEN_SHARE * manifest.edges / (1 if manifest.directed else 2)
    share = budget / max(len(edges_among(store, np.concatenate([pairs for pairs, _ in tasks]))), 1)
    masks = []
    for pairs, groups in tasks:
        draws = mixed(edge_key(*np.sort(pairs, 1).T), 0).view(np.uint64) / 2.0**64
        is_kept = draws <= max(share, MIN_PAIRS / len(pairs))
        order = draws.argsort()
        is_kept[order[np.unique(groups[order], return_index=True)[1]]] = True
        masks.append(is_kept)
    return masks


def are_labelled_at_their_links(store: Store, items: np.ndarray) -> bool:
    """Return whether any of the [n, 3] timed pairs has a link of its own at exactly its time."""
    links = store.links("history", np.unique(edge_key(items[:, 0], items[:, 1])))
    rows = np.stack([links[name].to_numpy() for name in ("src", "dst", "time")], 1)
    return bool(is_among(items, rows).any())
