"""The shard actor, which serves some of a store's parts. It only reads, so it answers the same after a restart.

Requests and answers are NumPy arrays. torch is imported only by a shard that is asked about edges.
"""

import io
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distgp.errors import DistgpError
from distgp.formats.manifest import Manifest
from distgp.io.location import Location
from distgp.store.cache import cached_array, remove
from distgp.store.decode import CsrArrays, FeatureArray, cached_features, decode_csr, decode_undirected, dense_rows
from distgp.store.history import CachedColumns, CachedHistory, History
from distgp.store.reader import Store

if TYPE_CHECKING:
    from torch import Tensor

    from distgp.store.graph_store import GraphStore, Neighbours, SamplerBackend

#: A node's rows cost about as much as this many edges.
EDGES_PER_NODE = 100
#: `Neighbours` as arrays: each node's number of edges, their sources, and any weights and features.
Edges = tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]


class Request(NamedTuple):
    shard: int
    method: str
    arguments: tuple


def id_type(nodes: int) -> type[np.signedinteger]:
    """Return the integer type in which the ids of a graph with this many nodes are sent."""
    return np.int32 if nodes < 2**31 else np.int64


def divide(sizes: list[int], count: int) -> list[range]:
    """Cut parts of these sizes into `count` runs of about equal size, or fewer if some would have only empty parts."""
    filled = np.flatnonzero(sizes)
    count = min(count, len(filled))
    middles = (np.cumsum(sizes) - np.array(sizes) / 2)[filled] * count / sum(sizes)
    firsts = [0]
    for run in range(1, count):
        firsts.append(int(np.clip(middles.searchsorted(run), firsts[-1] + 1, len(filled) - count + run)))
    cuts = [0, *filled[firsts[1:]].tolist(), len(sizes)]
    return list(map(range, cuts[:-1], cuts[1:]))


def balanced_runs(manifest: Manifest, count: int) -> list[range]:
    """Return the runs of parts of at most `count` owners, which take about equal time and memory."""
    return divide([part.edges + EDGES_PER_NODE * part.nodes for part in manifest.parts], count)


def save_piece(folder: Location, start: int, rows: np.ndarray) -> None:
    """Publish the rows of a derived array that begin at node `start`."""
    with (folder / f"{start}-{start + len(rows)}.npy").writer() as stream:
        np.save(stream, rows)


def saved_pieces(folder: Location) -> list[tuple[int, int]]:
    """Return the ranges of nodes whose rows have been published, in order."""
    names = (name.removesuffix(".npy").partition("-") for name in folder.files() if name.endswith(".npy"))
    return sorted((int(start), int(stop)) for start, _, stop in names)


def _tensor(ids: np.ndarray) -> "Tensor":
    import torch

    return torch.from_numpy(ids.astype(np.int64))


class Shard:
    def __init__(self, store: Store, parts: range, derived: Location) -> None:
        self.store = store
        self.parts = parts
        self.derived = derived
        self.start, self.stop = self.store.bounds[[parts.start, parts.stop]].tolist()
        self._tables: dict[str | None, FeatureArray] = {}
        self._columns: dict[int, CachedColumns] = {}
        self._graphs: dict[bool, GraphStore] = {}

    def answer(self, requests: list[Request]) -> list[Any]:
        return [getattr(self, request.method)(*request.arguments) for request in requests]

    def rows(self, name: str | None, width: int, dtype: str, nodes: np.ndarray) -> np.ndarray:
        """Return rows of the derived array `name`, or of the features if that is None, in their stored precision."""
        if name not in self._tables:
            table = self._derived_table(name, width, dtype) if name else cached_features(self.store, self.parts)
            self._tables[name] = table
        return dense_rows(self._tables[name], nodes - self.start)

    def columns(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        if node_type not in self._columns:
            self._columns[node_type] = CachedColumns(self.store, node_type, self.parts)
        return self._columns[node_type].take(nodes)

    @cached_property
    def _history(self) -> CachedHistory:
        return CachedHistory(self.store, self.parts)

    def history(self, nodes: np.ndarray, times: np.ndarray, edge_type: int, limit: int) -> History:
        return self._history.up_to(nodes, times, edge_type, limit)

    def _derived_table(self, name: str, width: int, dtype: str) -> np.ndarray:
        def pieces() -> Iterator[np.ndarray]:
            folder = self.derived / name
            reached = self.start
            for start, stop in saved_pieces(folder):
                if start <= reached < min(stop, self.stop):
                    piece = np.load(io.BytesIO((folder / f"{start}-{stop}.npy").read()))
                    yield piece[reached - start : self.stop - start]
                    reached = stop
            if reached < self.stop:
                raise DistgpError(f"{folder}: files were removed while the job ran. Repeat the command.")

        shape = (self.stop - self.start, width)
        return cached_array(self.store.manifest.fingerprint, self._entry(name), shape, dtype, pieces)

    def _entry(self, name: str) -> str:
        return f"{name}-{self.start}-{self.stop}"

    def discard(self, name: str) -> tuple[()]:
        """Free this shard's copy of a derived array."""
        self._tables.pop(name, None)
        remove(self.store.manifest.fingerprint, self._entry(name))
        return ()

    def _arrays(self, both_ways: bool) -> CsrArrays:
        return (decode_undirected if both_ways else decode_csr)(self.store, self.parts)

    def _edges(self, both_ways: bool) -> "GraphStore":
        """Return the whole graph as this shard knows it: other shards' nodes have no edges."""
        from distgp.sampling.backends import CsrGraphStore

        if both_ways not in self._graphs:
            self._graphs[both_ways] = CsrGraphStore(self._arrays(both_ways).among(self.store.manifest.nodes))
        return self._graphs[both_ways]

    def per_node(self, both_ways: bool, name: str) -> np.ndarray:
        """Return this shard's part of `GraphStore.degree`, `strength` or `loop`."""
        arrays = self._arrays(both_ways)
        return np.diff(arrays.ptr) if name == "degree" else getattr(arrays, name)

    def sample(self, both_ways: bool, fanout: int, key: int, backend: "SamplerBackend", nodes: np.ndarray) -> Edges:
        from distgp.sampling.keys import subkey
        from distgp.store.graph_store import HopInput

        if backend == "pyg-lib":
            key = subkey(key, self.start)  # else all shards would draw the same numbers
        return self._packed(self._edges(both_ways).sample(HopInput(_tensor(nodes), fanout, key, backend)))

    def has_edges(self, both_ways: bool, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return self._edges(both_ways).has_edges(_tensor(src), _tensor(dst)).numpy()

    def induce(self, both_ways: bool, nodes: np.ndarray, groups: np.ndarray) -> Edges:
        """Compute `GraphStore.induce` for the edges into this shard's nodes only."""
        return self._packed(self._edges(both_ways).induce(_tensor(nodes), _tensor(groups)))

    def _packed(self, found: "Neighbours") -> Edges:
        index = id_type(max(self.store.manifest.nodes, len(found.ptr)))
        weight = None if found.weight is None else found.weight.numpy()
        attr = None if found.attr is None else found.attr.numpy()
        return np.diff(found.ptr.numpy()).astype(index), found.col.numpy().astype(index), weight, attr
