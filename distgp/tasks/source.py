"""Where a run's tasks come from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from distgp.store.manifest import Label, Level
from distgp.store.records import StoreReference
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import Task


class TaskSource(ABC):
    """A numbered list of tasks at one level. It is sent to each worker once, and builds chunks there."""

    level: Level
    names: list[Label]
    #: For each task: how many labelled items it tunes on, and its classes (0 for regression).
    sizes: list[int]
    class_counts: list[int]
    #: Whether any task has test labels.
    scored: bool = True
    #: Changes whenever the tasks do.
    fingerprint: str
    #: Worth telling the user.
    notes: list[str]

    @abstractmethod
    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet | None]:
        """These tasks, all of one kind, and their test labels if they have any."""

    def withhold(self, seen: np.ndarray) -> None:
        """Do not score the store's labels of these nodes or graphs, nor of their edges: a start has read them."""
        return

    def doubts(self, pretrained_on: Sequence[StoreReference]) -> list[str]:
        """Warnings, where a model that was pretrained on these stores may have seen the test labels."""
        return []

    def chunks(self, budget: int) -> list[list[int]]:
        """Group like tasks, so that a chunk pads to at most `budget` examples and mixes no regression with classes."""
        groups: list[list[int]] = []
        order = sorted(range(len(self.names)), key=lambda task: (self.class_counts[task] == 0, self.sizes[task]))
        for task in order:
            fits = groups and (len(groups[-1]) + 1) * max(self.sizes[task], 16) <= budget
            if fits and (self.class_counts[groups[-1][0]] == 0) == (self.class_counts[task] == 0):
                groups[-1].append(task)
            else:
                groups.append([task])
        return groups
