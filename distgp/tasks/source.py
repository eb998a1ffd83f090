"""Where a run's tasks come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from distgp.formats.manifest import Label, Level
from distgp.formats.prompts import TaskType
from distgp.tasks.hidden import Hidden
from distgp.tasks.items import Items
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
