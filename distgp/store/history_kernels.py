"""Numba kernels over a history's CSR, whose rows are sorted by edge type and then by time."""

import numpy as np

from distgp.jit import jit


@jit(nogil=True)
def count_links(
    ptr: np.ndarray, edge_types: np.ndarray, link_times: np.ndarray, rows: np.ndarray, times: np.ndarray, edge_type: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of `rows` where its links of one type up to its time end, and how many they are."""
    stops = np.empty(len(rows), np.int64)
    counts = np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        own = edge_types[ptr[row] : ptr[row + 1]]
        start = ptr[row] + np.searchsorted(own, edge_type)
        stop = ptr[row] + np.searchsorted(own, edge_type, side="right")
        counts[i] = np.searchsorted(link_times[start:stop], times[i], side="right")
        stops[i] = start + counts[i]
    return stops, counts


@jit(nogil=True)
def pick_links(
    link_times: np.ndarray, stops: np.ndarray, counts: np.ndarray, ptr: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Divide each row's links into strata, and return the middle link and the size of each, newest first.

    Row i has the `counts[i]` links before `stops[i]`, and gets `ptr[i + 1] - ptr[i]` strata. They grow geometrically
    towards the past, or are equal in size if all the links have one time.
    """
    links = np.empty(ptr[-1], np.int64)
    weights = np.empty(ptr[-1], np.float32)
    for i, count in enumerate(counts):
        strata = ptr[i + 1] - ptr[i]
        is_even = strata in (count, 1) or link_times[stops[i] - 1] == link_times[stops[i] - count]
        growth = 1.0 if is_even else count ** (1 / (strata - 1))
        bound = 1.0
        start = 0
        for stratum in range(strata):
            stop = count * (stratum + 1) // strata if is_even else max(start + 1, round(bound))
            links[ptr[i] + stratum] = stops[i] - 1 - (start + stop - 1) // 2
            weights[ptr[i] + stratum] = stop - start
            bound *= growth
            start = stop
    return links, weights
