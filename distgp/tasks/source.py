"""Where a run's tasks come from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from distgp.store.manifest import Label, Level
from distgp.store.records import StoreReference
from distgp.tasks.labels.given import GivenLabels
from distgp.tasks.metrics import TestSet
from distgp.tasks.population import Population
from distgp.tasks.task import Task

#: A task with fewer examples counts as this many in a chunk's budget.
MIN_TASK_SIZE = 16


class TaskSource(ABC):
    """A numbered list of tasks at one level. It is sent to each worker once, and builds chunks there."""

    level: Level
    names: list[Label]
    #: For each task: how many labelled items it tunes on, and its classes (0 for regression, 1 for a ranking).
    sizes: list[int]
    class_counts: list[int]
    #: Whether any task has test labels.
    scored: bool = True
    #: Changes whenever the tasks do.
    fingerprint: str
    #: Worth telling the user.
    notes: list[str]
    population: Population
    #: Whether the tasks ask if a pair of nodes is linked.
    of_links = False
    #: Whether the items have times; and then, the time of the latest label that no score is about.
    timed = False
    learned_until: int | None = None

    @abstractmethod
    def classes_of(self, index: int) -> list[Label] | None:
        """The classes that a task has, or draws its own from."""

    @abstractmethod
    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        """These tasks, all of one kind, and their test labels if they have any."""

    def given(self, index: int) -> GivenLabels | None:
        """A task's rows, if they came from a table."""
        return None

    def withhold(self, seen: np.ndarray) -> None:
        """Do not score the store's labels of these nodes or graphs, nor of their edges: a start has read them."""
        return

    def leakage_warnings(self, pretrained_on: Sequence[StoreReference]) -> list[str]:
        """Warnings, where a model that was pretrained on these stores may have seen the test labels."""
        return []

    def time_warnings(self, until: int | None) -> list[str]:
        """Warnings, where a model that has seen the rows up to this time knows the future of scored labels."""
        return []

    def table_of(self, index: int) -> str | None:
        """In a typed graph, where tasks may differ in that: the kind that a task is about."""
        return None

    def chunks(self, budget: int) -> list[list[int]]:
        """Group like tasks, so that a chunk pads to at most `budget` examples and holds one kind of task."""
        chunks: list[list[int]] = []
        alike: dict[tuple[int, str], list[int]] = {}
        for task, classes in enumerate(self.class_counts):
            place = {0: 1, 1: 2}.get(classes, 0)  # classes, values, rankings
            alike.setdefault((place, self.table_of(task) or ""), []).append(task)
        for _, tasks in sorted(alike.items()):
            chunk: list[int] = []
            for task in sorted(tasks, key=self.sizes.__getitem__):
                if not chunk or (len(chunk) + 1) * max(self.sizes[task], MIN_TASK_SIZE) > budget:
                    chunk = []
                    chunks.append(chunk)
                chunk.append(task)
        return chunks
