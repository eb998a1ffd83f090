"""Which items a saved timed task answers for, where the question leaves that open."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distgp.prediction.selection import SavedTask
from distgp.sampling.graph import Graph
from distgp.sampling.relational import has_appeared
from distgp.tasks.items import Items
from distgp.tasks.population import NO_LIMIT, idle_times

#: Items that are active long after all others are strays if they are at most this share of those active before them.
STRAY_SHARE = 0.05


def before_strays(graph: Graph, tasks: Sequence[SavedTask], items: Items) -> Items | None:
    """Return the timed items at a time before a few rows that are dated long after all others, if there are such rows.

    As of such a row, say an order for next spring, everybody else would seem to have been idle for months.
    """
    limit = min((task.record.idle_limits[0] for task in tasks if task.record.idle_limits), default=NO_LIMIT)
    if limit == NO_LIMIT:
        return None
    idle = np.sort(idle_times(graph, items)[:, 0])
    newer = np.arange(1, len(idle))
    active_then = idle.searchsorted(idle[1:] + limit, "right") - newer
    is_gap = (np.diff(idle) > limit / 2) & (newer <= STRAY_SHARE * active_then) & (idle[1:] < NO_LIMIT)
    if not is_gap.any():
        return None
    items = items.at(items.times - int(idle[1:][is_gap][0]))
    return items[np.all([has_appeared(graph, nodes, items.times) for nodes in items.ends], 0)]


@dataclass(frozen=True)
class ActiveItems:
    """For some timed tasks: the items that are as recently active as each one's labelled items were."""

    graph: Graph
    #: [tasks, columns of `idle_times`]: how long each task's items may be idle.
    limits: np.ndarray

    @staticmethod
    def among(graph: Graph, tasks: Sequence[SavedTask], items: Items) -> tuple["ActiveItems | None", Items]:
        """Return the tasks' limits if they have any, and those of the timed items that some task is about.

        Idle time counts from the newest link of any of the items, because tables are not all exported at once.
        """
        limits = [task.record.idle_limits for task in tasks]
        if not (any(limits) and len(items)):
            return None, items
        idle = idle_times(graph, items)
        table = np.array([own or [NO_LIMIT] * idle.shape[1] for own in limits]) + idle.min(0)
        return ActiveItems(graph, table), items[(idle <= table.max(0)).all(1)]

    def mask(self, tasks: np.ndarray, items: Items) -> np.ndarray:
        """Return whether each task is about each item. `tasks` are indices that broadcast against the [n] items."""
        is_active = np.ones(np.broadcast_shapes(tasks.shape, (len(items),)), bool)
        for idle, limits in zip(idle_times(self.graph, items).T, self.limits.T, strict=True):
            is_active &= idle <= limits[tasks]
        return is_active
