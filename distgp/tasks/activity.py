"""How recently the items of a timed store have been active. Without a population, this says whom a task is about."""

import numpy as np

from distgp.formats.manifest import NO_TIME, edge_types
from distgp.sampling.graph import Graph

#: The limit of a kind of activity that says nothing about a task's items.
NO_LIMIT = float(-NO_TIME)
#: Labelled items that were idle for over twice this quantile are exceptions, and set no limit.
USUAL_QUANTILE = 0.99
#: Labels are a selection of active items if random ones would include at least this many that were idle for longer.
MIN_MISSING = 5
#: The limit is this many times longer where the labels are no such selection.
UNSELECTED_FACTOR = 2


def idle_times(graph: Graph, items: np.ndarray) -> np.ndarray:
    """Return how long timed items have gone without a link, in microseconds.

    Args:
        graph: A timed graph.
        items: Rows of a node, or of a pair of nodes, and then a time. A pair counts by its longer idle end.

    Returns:
        An [items, 1 + edge types] array. The first column is about all links and the node's own appearance.
    """
    times = items[:, -1]
    ends = []
    for nodes in items[:, :-1].T:
        newest = [np.minimum(graph.node_times[nodes], times)]
        for step in edge_types(graph.manifest.relations):
            links = graph.history.up_to(nodes, times, step.number, 2)  # of one, it would take the middle link
            newest.append(np.where(links.degree > 0, np.r_[links.time, NO_TIME][links.ptr[:-1]], NO_TIME))
        newest[0] = np.max(newest, 0)
        ends.append(np.where(np.equal(newest, NO_TIME), NO_LIMIT, times - np.array(newest)).T)
    return np.max(ends, 0)


def idle_limits(labelled: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the longest time for which a task's items may be idle, for each column of `idle_times`.

    One type of link has a limit only where the labelled items were evidently chosen for having such links recently.

    Args:
        labelled: The idle times of the task's labelled items.
        others: Those of random items that existed at the same times.
    """
    usual = np.quantile(labelled, USUAL_QUANTILE, 0, method="higher")
    longest = np.where(labelled <= 2 * usual, labelled, 0).max(0)
    share_beyond = (others > longest).sum(0) / max(len(others), 1)
    is_selection = (share_beyond - 2 * (labelled > longest).mean(0)) * len(labelled) >= MIN_MISSING
    limits = longest * (1 + 3 / len(labelled))  # the longest of few labels falls short of the true limit
    unselected = np.r_[UNSELECTED_FACTOR * limits[0], np.full(len(limits) - 1, NO_LIMIT)]
    return np.where(is_selection, limits, unselected).clip(max=NO_LIMIT)
