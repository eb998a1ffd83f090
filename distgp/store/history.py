"""The links of a typed or timed graph as they stood at a given time, from the host cache or from shard actors."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.formats.manifest import NO_TIME, UNKNOWN_TIME
from distgp.store.cache import array_writer, cached_array, entry
from distgp.store.decode import checked_links
from distgp.store.reader import NodeTypeIndex, Store, matrix


class History(NamedTuple):
    """The links of a list of nodes. Those of the i-th node are at `ptr[i]:ptr[i + 1]`, newest first."""

    ptr: np.ndarray
    src: np.ndarray
    time: np.ndarray
    #: How many of its node's links each link stands for. That is 1 unless the node has more links than the limit.
    weight: np.ndarray
    #: The [links, width] values on the links.
    values: np.ndarray
    #: The number of links that each node had before sampling.
    degree: np.ndarray

    def owners(self) -> np.ndarray:
        """Return for each link the position of its node in the list."""
        return np.arange(len(self.degree)).repeat(np.diff(self.ptr))

    def select(self, keep: np.ndarray) -> "History":
        """Return only the links for which the mask `keep` is true."""
        count = np.bincount(self.owners(), self.weight * keep, len(self.degree))
        own = (self.src[keep], self.time[keep], self.weight[keep], self.values[keep])
        return History(np.r_[0, keep.cumsum()][self.ptr], *own, count)

    def after(self, times: np.ndarray) -> "History":
        """Return only the links that are later than their node's entry in the [nodes] array `times`."""
        return self.select(self.time > times[self.owners()])

    def of_nodes(self, nodes: slice) -> "History":
        """Return the links of a run of the nodes."""
        ptr = self.ptr[nodes.start : nodes.stop + 1]
        links = slice(ptr[0], ptr[-1])
        own = (self.src[links], self.time[links], self.weight[links], self.values[links])
        return History(ptr - ptr[0], *own, self.degree[nodes])


class HistoryStore(ABC):
    """The interface that gives a node's links up to a time."""

    @abstractmethod
    def up_to(self, nodes: np.ndarray, times: np.ndarray, edge_type: int, limit: int) -> History:
        """Return each node's links of one type that exist at the node's time.

        Args:
            nodes: [n] Node ids.
            times: [n] The time at which each node is seen.
            edge_type: The `EdgeType.number` of the links.
            limit: The most links to return for a node. Of more, the newest are taken, and older ones at growing
                strides. The choice depends only on the links' times and the hashes of their ends, so neither later rows
                nor a node's id can change it.
        """


class CachedHistory(HistoryStore):
    """The history of a run of parts, in the host cache."""

    def __init__(self, store: Store, parts: range | None = None) -> None:
        parts, self._first, _ = store.span(parts)
        name = f"history-{parts.start}-{parts.stop}"
        self._arrays = entry(store.manifest.fingerprint, name, lambda folder: _decode(store, parts, folder))

    def up_to(self, nodes: np.ndarray, times: np.ndarray, edge_type: int, limit: int) -> History:
        from distgp.store import history_kernels  # Numba is slow to import.

        arrays = self._arrays
        rows = nodes.astype(np.int64) - self._first
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(arrays["ptr"]) - 1:  # Native code does not check.
            raise IndexError(f"node ids from {nodes.min()} to {nodes.max()} are not all in these parts")
        stops, counts = history_kernels.count_links(
            arrays["ptr"], arrays["edge_type"], arrays["time"], rows, np.ascontiguousarray(times), edge_type
        )
        ptr = np.r_[0, counts.clip(max=limit).cumsum()]
        links, weight = history_kernels.pick_links(arrays["time"], stops, counts, ptr)
        src, time, values = (arrays[name].take(links, axis=0) for name in ("src", "time", "x"))
        return History(ptr, src.astype(np.int64), time, weight, values, counts)


def _decode(store: Store, parts: range, folder: Path) -> None:
    links = sum(store.manifest.history[part] for part in parts)
    width = store.manifest.link_width
    columns = ["edge_type", "time", "x"] if width else ["edge_type", "time"]
    with (
        array_writer(folder / "src.npy", (links,), np.int32) as append_src,
        array_writer(folder / "edge_type.npy", (links,), np.int16) as append_edge_type,
        array_writer(folder / "time.npy", (links,), np.int64) as append_time,
        array_writer(folder / "x.npy", (links, width), np.float32) as append_x,
    ):
        for batch, _ in checked_links(store, "history", columns, parts, links, folder, np.int64):
            append_src(batch["src"].to_numpy())
            append_edge_type(batch["edge_type"].to_numpy())
            append_time(batch["time"].to_numpy())
            if width:
                append_x(matrix(batch["x"]))


def with_first_links(store: Store, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the stored `times` of some distinct nodes, with each blank replaced by the time of the first link."""
    is_blank = times == UNKNOWN_TIME
    if not is_blank.any():
        return times
    blank = pa.array(nodes[is_blank])
    first = np.full(len(blank), UNKNOWN_TIME)
    for links in store.row_groups(store.manifest.table_files("history"), ["dst", "time"]):
        found = pc.index_in(links["dst"], blank).fill_null(-1).to_numpy()
        np.minimum.at(first, found[found >= 0], links["time"].to_numpy()[found >= 0])
    times = times.copy()
    times[is_blank] = first
    return times


def decode_node_column(store: Store, name: str) -> np.ndarray:
    """Return every node's "hash", or the "time" at which it came to exist, from the host cache."""

    def blocks() -> list[np.ndarray]:
        values = store.table("nodes", [name])[name].to_numpy()
        return [with_first_links(store, np.arange(len(values)), values) if name == "time" else values]

    return cached_array(store.manifest.fingerprint, f"nodes-{name}", (store.manifest.nodes,), np.int64, blocks)


def stated_times(store: Store) -> np.ndarray:
    """Return every node's time as its row states it, and `NO_TIME` where that is blank.

    Asking about a node before this time is a mistake. Asking about a node with a blank time never is.
    """
    times = store.table("nodes", ["time"])["time"].to_numpy()
    return np.where(times == UNKNOWN_TIME, NO_TIME, times)


class CachedColumns:
    """The stored columns of one node type in a run of parts, in the host cache."""

    def __init__(self, store: Store, node_type: int, parts: range | None = None) -> None:
        self._parts = parts = store.span(parts)[0]
        self._node_type = node_type
        self._index = NodeTypeIndex(store.manifest)
        shape = (self._index.sizes[parts, node_type].sum(), store.manifest.tables[node_type].width)
        name = f"columns-{node_type}-{parts.start}-{parts.stop}"
        blocks = (batch["x"].flatten().to_numpy() for batch in store.batches_of_type(node_type, ["x"], parts))
        self._table = cached_array(store.manifest.fingerprint, name, shape, np.float32, lambda: blocks)

    def take(self, nodes: np.ndarray) -> np.ndarray:
        """Return the float32 [len(nodes), width] columns of nodes, which must be of this type."""
        return self._table.take(self._index.rows_of(self._node_type, nodes, self._parts.start), axis=0)
