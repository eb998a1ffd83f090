"""Which items a saved task answers for, where the question leaves that open."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distgp.prediction.selection import SavedTask
from distgp.sampling.graph import Graph
from distgp.tasks.activity import NO_LIMIT, idle_times


@dataclass(frozen=True)
class ActiveItems:
    """For some timed tasks: the items that are as recently active as each one's labelled items were."""

    graph: Graph
    #: [tasks, columns of `idle_times`]: how long each task's items may be idle.
    limits: np.ndarray

    @staticmethod
    def among(graph: Graph, tasks: Sequence[SavedTask], items: np.ndarray) -> tuple["ActiveItems | None", np.ndarray]:
        """Return the tasks' limits if they have any, and those of the timed items that some task is about.

        Idle time counts from the newest link of any of the items, because tables are not all exported at once.
        """
        limits = [task.record.idle_limits for task in tasks]
        if not (any(limits) and len(items)):
            return None, items
        idle = idle_times(graph, items)
        table = np.array([own or [NO_LIMIT] * idle.shape[1] for own in limits]) + idle.min(0)
        return ActiveItems(graph, table), items[(idle <= table.max(0)).all(1)]

    def mask(self, tasks: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return whether each task is about each item. `tasks` are indices that broadcast against the [n] items."""
        is_active = np.ones(np.broadcast_shapes(tasks.shape, (len(items),)), bool)
        for idle, limits in zip(idle_times(self.graph, items).T, self.limits.T, strict=True):
            is_active &= idle <= limits[tasks]
        return is_active
