"""The owner of a run of a store's parts. It only reads, so one that is started again on any host answers the same.

Requests and answers are NumPy arrays. torch is imported only by a shard that is asked about edges.
"""

import dataclasses
import io
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from distgp.allocator import reuse_freed_memory
from distgp.cluster import wire
from distgp.errors import DistgpError
from distgp.io.location import Location
from distgp.store.cache import cached_array
from distgp.store.decode import CsrArrays, decode_csr, decode_features
from distgp.store.reader import Store

if TYPE_CHECKING:
    from distgp.sampling.topology import CsrGraphStore, Neighbours

#: `Neighbours` on the wire: edges per node, their sources, and any weights and features.
Edges = tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]


def id_type(nodes: int) -> type[np.signedinteger]:
    """The type in which node ids travel."""
    return np.int32 if nodes < 2**31 else np.int64


def save_piece(folder: Location, start: int, rows: np.ndarray) -> None:
    """Publish the rows of a derived array that begin at node `start`."""
    with (folder / f"{start}-{start + len(rows)}.npy").writer() as stream:
        np.save(stream, rows)


def saved_pieces(folder: Location) -> list[tuple[int, int]]:
    """The ranges of nodes that have been published, in order."""
    names = (name.removesuffix(".npy").partition("-") for name in folder.files() if name.endswith(".npy"))
    return sorted((int(start), int(stop)) for start, _, stop in names)


class Shard:
    def __init__(self, store: Location, parts: range, derived: Location) -> None:
        self.store, self.parts, self.derived = Store.open(store), parts, derived
        self.start, self.stop = int(self.store.bounds[parts.start]), int(self.store.bounds[parts.stop])
        self._tables: dict[str, np.ndarray] = {}
        reuse_freed_memory()
        self._address = wire.serve(ray.util.get_node_ip_address(), self._try_to_answer)

    def address(self) -> wire.Address:
        return self._address

    def answer(self, request: list[Any]) -> list[Any]:
        """A request is the name of one of these methods, and its arguments."""
        methods = (self.rows, self.per_node, self.neighbours, self.has_edges, self.induce)
        result = {method.__name__: method for method in methods}[request[0]](*request[1:])  # type: ignore[operator]
        return list(result) if isinstance(result, tuple) else [result]

    def _try_to_answer(self, request: list[Any]) -> list[Any]:
        try:
            return self.answer(request)
        except Exception:  # the caller repeats the request through Ray, which can carry the error
            return []

    def rows(self, name: str | None, width: int, nodes: np.ndarray) -> np.ndarray:
        """Rows of the derived array `name`, or without a name of the features, in their stored precision."""
        return self._table(name, width).take(nodes - self.start, axis=0)

    def _table(self, name: str | None, width: int) -> np.ndarray:
        if name is None:
            return self._features
        if name not in self._tables:
            entry, shape = f"{name}-{self.start}-{self.stop}", (self.stop - self.start, width)
            fingerprint = self.store.manifest.fingerprint
            self._tables[name] = cached_array(fingerprint, entry, shape, "float32", lambda: self._pieces(name))
        return self._tables[name]

    def _pieces(self, name: str) -> Iterator[np.ndarray]:
        folder, reached = self.derived / name, self.start
        for start, stop in saved_pieces(folder):
            if start <= reached < min(stop, self.stop):
                yield np.load(io.BytesIO((folder / f"{start}-{stop}.npy").read()))[reached - start : self.stop - start]
                reached = stop
        if reached < self.stop:
            raise DistgpError(f"{folder}: files were removed while the job ran. Repeat the command.")

    @cached_property
    def _features(self) -> np.ndarray:
        return decode_features(self.store, self.parts)

    @cached_property
    def _arrays(self) -> CsrArrays:
        return decode_csr(self.store, self.parts)

    @cached_property
    def _csr(self) -> "CsrGraphStore":
        from distgp.sampling.topology import CsrGraphStore

        return CsrGraphStore(self._arrays)

    @cached_property
    def _padded(self) -> "CsrGraphStore":
        """The whole graph as this shard knows it: other shards' nodes have no edges."""
        from distgp.sampling.topology import CsrGraphStore

        ptr = np.pad(self._arrays.ptr, (self.start, self.store.manifest.nodes - self.stop), "edge")
        return CsrGraphStore(dataclasses.replace(self._arrays, first=0, ptr=ptr))

    def per_node(self, name: str) -> np.ndarray:
        """This shard's stretch of `GraphStore.degree`, `strength` or `loop`."""
        return np.diff(self._arrays.ptr) if name == "degree" else getattr(self._arrays, name)

    def neighbours(self, fanout: int, key: int, keyed: bool, nodes: np.ndarray) -> Edges:
        import torch

        from distgp.sampling.keys import subkey

        key = key if keyed else subkey(key, self.start)  # else all shards would draw the same numbers
        return self._packed(self._csr.neighbours(torch.from_numpy(nodes.astype(np.int64)), fanout, key, keyed))

    def has_edges(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        import torch

        return self._csr.has_edges(*(torch.from_numpy(ids.astype(np.int64)) for ids in (src, dst))).numpy()

    def induce(self, nodes: np.ndarray, groups: np.ndarray) -> Edges:
        """`GraphStore.induce`, with the edges into this shard's nodes only."""
        import torch

        return self._packed(self._padded.induce(*(torch.from_numpy(ids.astype(np.int64)) for ids in (nodes, groups))))

    def _packed(self, found: "Neighbours") -> Edges:
        index = id_type(max(self.store.manifest.nodes, len(found.ptr)))
        weight, attr = (None if values is None else values.numpy() for values in (found.weight, found.attr))
        return np.diff(found.ptr.numpy()).astype(index), found.col.numpy().astype(index), weight, attr
