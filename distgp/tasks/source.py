"""The interface of a run's list of tasks, and what must be hidden from those tasks.

Two things would leak labels: the edges of the labelled pairs themselves, and rows that are later than a scored label.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from distgp.formats.manifest import Label, Level
from distgp.formats.prompts import Asked, TaskType
from distgp.store.reader import Store, are_edges, edge_key, keys_of, matrix
from distgp.tables.hashing import mix_hashes
from distgp.tasks.items import Items, positions_in
from distgp.tasks.metrics import TestSet
from distgp.tasks.population import Population
from distgp.tasks.task import GivenLabels, Task

#: The fewest examples that a task counts for in a chunk's budget.
MIN_TASK_SIZE = 16
#: The approximate share of a graph's edges that may be hidden. The rest must remain for the tuner to learn from.
MAX_HIDDEN_SHARE = 0.25
#: The number of labelled pairs that a task keeps, however many edges that hides.
MIN_PAIRS = 256
#: The highest rate at which edge weights and features are wrongly judged to reveal a label.
FALSE_ALARM_RATE = 0.05


@dataclass(frozen=True)
class Hidden:
    """What is removed from the store and from the model before any tuner runs."""

    #: The [n, 2] labelled pairs that are edges of the store, each with its lower id first, in ascending order.
    edges: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    #: For timed labels, the latest time of the rows that the model may have learned from.
    until: int | None = None
    #: Whether timed pairs are labelled at the exact time of their own links, and so must be read just before that time.
    reads_before: bool = False


class TaskSource(ABC):
    """A numbered list of tasks at one level. It is sent to each worker once, and builds chunks there."""

    level: Level
    names: list[Label]
    #: For each task, the number of labelled items that it is tuned on, and the number of its classes.
    sizes: list[int]
    class_counts: list[int]
    #: Whether any task has test labels.
    scored: bool = True
    #: A hash that changes whenever the tasks do.
    fingerprint: str
    #: Messages for the user, which are also saved with the prompts.
    notes: list[str]
    #: The population of all items at the level; and, by task name, the smaller populations of some tasks.
    population: Population
    populations: Mapping[Label, Population] = {}
    #: The population that the user has listed for all tasks, including any that an update adds later.
    shared_population: Population | None = None
    #: For link tasks, whether they learn from the store's "edges" or from its "held-out" edges.
    links: Literal["edges", "held-out"] | None = None
    #: Whether the items have times.
    timed = False
    #: Whether some task has a class that only its name defines.
    lacks_labels = False
    hidden = Hidden()

    def population_of(self, name: Label) -> Population:
        """Return the items that the task of this name is about."""
        return self.populations.get(name, self.population)

    @abstractmethod
    def classes_of(self, index: int) -> list[Label] | None:
        """Return the classes that a task has or draws its own from, or None for a regression."""

    @property
    def types(self) -> list[TaskType]:
        return [TaskType.of(self.classes_of(index)) for index in range(len(self.names))]

    @abstractmethod
    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        """Return the tasks with these indices, which are all of one type, and their test set if they have one."""

    def labelled(self, task: Task) -> int:
        """Return the number of labels that one of the tasks trains on."""
        return len(task.positives if task.type is TaskType.RANKING else task.train.labels)

    def given(self, index: int) -> GivenLabels | None:
        """Return a task's labels as the user gave them, if they came from a table."""
        return None

    def asked(self, name: Label) -> Asked | None:
        """Return which items a task is about, if it comes from a question."""
        return None

    def exported(self) -> Iterator[pa.Table]:
        """Yield the labels that are saved for the user to check, because distgp has built them itself."""
        return iter(())

    def withhold(self, seen: np.ndarray) -> None:
        """Stop scoring the labels of these nodes or graphs and of their edges, because a start has read them."""
        return

    def unused(self, index: int) -> Items | None:
        """Return the labelled items that a task leaves out of training, so that their edges can stay in the graph."""
        return None

    def table_of(self, index: int) -> str | None:
        """Return the name of the linked table that a task is about, or None if the store has no tables."""
        return None

    @property
    def tables(self) -> list[str]:
        """The names of all linked tables that the tasks are about."""
        return sorted(set(filter(None, map(self.table_of, range(len(self.names))))))

    def chunks(self, budget: int) -> list[list[int]]:
        """Group the tasks' indices into chunks of one task type and table, each of at most `budget` padded examples."""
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
    """Return whether a pair's own edge could reveal its label, by its presence, weight, features or time.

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

    Pairs are chosen by their hashes. The choice therefore depends neither on a pair's label nor on whether it is an
    edge, and tasks that label the same pairs keep the same ones.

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
