"""Where a run's tasks come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from distgp.formats.manifest import Label, Level
from distgp.formats.prompts import TaskType
from distgp.store.reader import Store, are_edges, edge_key, keys_of, matrix
from distgp.tables.hashing import mix_hashes
from distgp.tasks.items import Items, positions_in
from distgp.tasks.metrics import TestSet
from distgp.tasks.population import Population
from distgp.tasks.task import GivenLabels, Task

#: A task with fewer examples counts as this many in a chunk's budget.
MIN_TASK_SIZE = 16
#: Labelled pairs may hide about this share of a graph's edges. The rest must remain, for there to be a graph to read.
MAX_HIDDEN_SHARE = 0.25
#: However many edges that hides, a task keeps this many of its pairs.
MIN_PAIRS = 256
#: At most this often are weights and features that say nothing about any label taken to do so.
FALSE_ALARM_RATE = 0.05


@dataclass(frozen=True)
class Hidden:
    """What is removed from the store and from the model before any tuner runs."""

    #: The [n, 2] labelled pairs that are edges of the store, each with its lower id first, in ascending order.
    edges: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    #: For timed labels: the latest time of the rows that the model may have learned from.
    until: int | None = None
    #: Whether timed pairs are labelled at the very time of their own links, and so must be read just before it.
    reads_before: bool = False


class TaskSource(ABC):
    """A numbered list of tasks at one level. It is sent to each worker once, and builds chunks there."""

    level: Level
    names: list[Label]
    #: For each task: how many labelled items it tunes on, and how many classes it has.
    sizes: list[int]
    class_counts: list[int]
    #: Whether any task has test labels.
    scored: bool = True
    #: Changes whenever the tasks do.
    fingerprint: str
    #: Worth telling the user.
    notes: list[str]
    #: All items at the level; and by its name, the population of each task that is about fewer.
    population: Population
    populations: Mapping[Label, Population] = {}
    #: The population that the user has listed for all tasks, later ones included.
    shared_population: Population | None = None
    #: For tasks that ask if two nodes are linked: whether they learn from the store's "edges" or its "held-out" ones.
    links: Literal["edges", "held-out"] | None = None
    #: Whether the items have times.
    timed = False
    hidden = Hidden()

    def population_of(self, name: Label) -> Population:
        """Return the items that the task of this name is about."""
        return self.populations.get(name, self.population)

    @abstractmethod
    def classes_of(self, index: int) -> list[Label] | None:
        """The classes that a task has, or draws its own from."""

    @property
    def types(self) -> list[TaskType]:
        return [TaskType.of(self.classes_of(index)) for index in range(len(self.names))]

    @abstractmethod
    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        """These tasks, all of one kind, and their test labels if they have any."""

    def labelled(self, task: Task) -> int:
        """Return the number of labels that one of the tasks trains on."""
        return len(task.positives if task.type is TaskType.RANKING else task.train.labels)

    def given(self, index: int) -> GivenLabels | None:
        """A task's rows, if they came from a table."""
        return None

    def withhold(self, seen: np.ndarray) -> None:
        """Do not score the store's labels of these nodes or graphs, nor of their edges: a start has read them."""
        return

    def unused(self, index: int) -> Items | None:
        """Return the items that a task has training labels for, but leaves out so that their edges stay visible."""
        return None

    def table_of(self, index: int) -> str | None:
        """In a typed graph, where tasks may differ in that: the kind that a task is about."""
        return None

    @property
    def tables(self) -> list[str]:
        """In a typed graph, the names of all tables that the tasks are about."""
        return sorted(set(filter(None, map(self.table_of, range(len(self.names))))))

    def chunks(self, budget: int) -> list[list[int]]:
        """Group like tasks, so that a chunk pads to at most `budget` examples and holds one kind of task."""
        chunks: list[list[int]] = []
        alike: dict[tuple[TaskType, str], list[int]] = {}
        for task, task_type in enumerate(self.types):
            alike.setdefault((task_type, self.table_of(task) or ""), []).append(task)
        for _, tasks in sorted(alike.items()):
            chunk: list[int] = []
            for task in sorted(tasks, key=self.sizes.__getitem__):
                if not chunk or (len(chunk) + 1) * max(self.sizes[task], MIN_TASK_SIZE) > budget:
                    chunk = []
                    chunks.append(chunk)
                chunk.append(task)
        return chunks


def edges_among(store: Store, pairs: np.ndarray) -> np.ndarray:
    """Return those of the [n, 2] pairs that are edges of the store, in the form of `Hidden.edges`."""
    distinct = np.unique(np.sort(pairs, 1), axis=0)
    return distinct[are_edges(store, distinct)]


def hiding_budget(store: Store) -> float:
    """Return how many edges may be hidden."""
    return MAX_HIDDEN_SHARE * store.manifest.edges / (1 if store.manifest.directed else 2)


def own_edges_tell(store: Store, pairs: np.ndarray, tasks: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Return whether a pair's own edge could tell its label: by being there, or by its weight, features or time.

    If it cannot, the edges must stay. Labelled edges would otherwise differ from those that are asked about later.

    Args:
        store: The store whose pairs are labelled.
        pairs: All [n, 2] pairs that are labelled or listed as a population.
        tasks: Each task's [n, 2] training pairs, and their [n] classes or values.
    """
    manifest = store.manifest
    keys = np.unique(edge_key(*pairs.T))
    edges = store.links("edges", keys)
    if len(edges) < len(keys) or manifest.time:
        return True
    columns = [edges["weight"].to_numpy()] if manifest.weighted else []
    if manifest.edge_features:
        columns.append(matrix(edges["x"].combine_chunks()))
    if not columns:
        return False
    values = np.column_stack(columns)
    for labelled, labels in tasks:
        targets = labels if labels.dtype.kind == "f" else labels[:, None] == np.unique(labels)
        own = values[positions_in(edge_key(*labelled.T), keys_of(edges))]
        z_scores = _standard_ranks(own).T @ _standard_ranks(targets) / len(labels) ** 0.5
        if np.square(z_scores).max() > 2 * np.log(z_scores.size * len(tasks) / FALSE_ALARM_RATE):
            return True
    return False


def _standard_ranks(values: np.ndarray) -> np.ndarray:
    """Return each column's ranks, with a mean of 0 and a variance of 1."""
    ranks = pd.DataFrame(values).rank()
    return ((ranks - ranks.mean()) / ranks.std(ddof=0)).fillna(0).to_numpy()


def affordable_pairs(store: Store, tasks: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """Return a mask of each task's labelled pairs that can be used without hiding too much of the graph.

    The choice is a hash of the pair, so it does not depend on a pair's label or on whether it is an edge, and tasks
    that label the same pairs keep the same ones.

    Args:
        store: The store whose edges are labelled.
        tasks: Each task's [n, 2] pairs, and their [n] groups, such as classes. Every group keeps at least one pair.
    """
    share = hiding_budget(store) / max(len(edges_among(store, np.concatenate([pairs for pairs, _ in tasks]))), 1)
    masks = []
    for pairs, groups in tasks:
        draws = mix_hashes(edge_key(*np.sort(pairs, 1).T), 0).view(np.uint64) / 2.0**64
        is_kept = draws <= max(share, MIN_PAIRS / len(pairs))
        order = draws.argsort()
        is_kept[order[np.unique(groups[order], return_index=True)[1]]] = True
        masks.append(is_kept)
    return masks


def are_labelled_at_their_links(store: Store, pairs: Items) -> bool:
    """Return whether any of the timed pairs has a link of its own at exactly its time."""
    links = store.links("history", np.unique(edge_key(*pairs.ends)))
    ends = np.stack([links["src"].to_numpy(), links["dst"].to_numpy()], 1)
    return bool(pairs.isin(Items("edge", ends, links["time"].to_numpy())).any())
