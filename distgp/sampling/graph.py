"""A stored graph, opened for computing: its graph store, its feature store, and arrays derived from them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.sampling.backends.csr import CsrGraphStore
from distgp.store.cache import cached_array, remove
from distgp.store.decode import decode_csr, decode_features
from distgp.store.feature_store import FeatureStore, TensorFeatureStore
from distgp.store.graph_store import GraphStore
from distgp.store.reader import Store
from distgp.store.segments import concat_ranges, split_by_cost, to_ptr
from distgp.store.undirected import decode_undirected

T = TypeVar("T")
#: `compute(graph, start, stop)` gives the rows of those nodes. It may be pickled, with all that it holds.
Compute = Callable[["Graph", int, int], Tensor]

#: The share of a card that a store may fill. Derived arrays and batches need the rest.
GPU_SHARE_OF_STORE = 1 / 3
#: An edge with features has a message of its own. So many of its values count as one further edge.
MESSAGE_VALUES_PER_EDGE = 16


class Graph(ABC):
    """Each subclass is one back end. It pickles as a small description, and opens again where it is unpickled."""

    #: Bound what one call of a `Compute` sees: edges, and values of its input or output.
    SPAN_EDGES = 1 << 19
    SPAN_VALUES = 1 << 21
    #: Whether shard actors hold it. distgp itself never asks; users' methods may.
    remote = False

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = store.manifest
        self.nodes = store.manifest.nodes
        self.graphs = store.manifest.graphs
        self._derived: dict[str, FeatureStore] = {}

    @property
    def device(self) -> torch.device:
        """Where node ids must be, and where rows come back."""
        return torch.device("cpu")

    @cached_property
    @abstractmethod
    def topology(self) -> GraphStore: ...

    @cached_property
    def undirected(self) -> GraphStore:
        """The edges in both directions. For a directed store each host makes a copy, whatever the placement."""
        if self.manifest.directed:
            return CsrGraphStore(decode_undirected(self.store), self.device)
        return self.topology

    @cached_property
    @abstractmethod
    def features(self) -> FeatureStore: ...

    @abstractmethod
    def stream(self, calls: Iterator[Callable[[], T]], device: torch.device) -> Generator[T, None, None]:
        """The results of calls that sample batches for `device`, in order, made ahead wherever that hides a wait."""

    @abstractmethod
    def _derive(self, fingerprint: str, width: int, prepare: Callable[[], Compute]) -> FeatureStore: ...

    @abstractmethod
    def _discard(self, fingerprint: str) -> None: ...

    def derive(self, recipe: object, width: int, compute: Compute) -> FeatureStore:
        """A [nodes, width] array, computed span by span and cached, so that no process holds it whole.

        `recipe` is JSON-like and must name all that the values depend on, such as the fingerprints of inputs.
        """
        return self.derive_lazily(recipe, width, lambda: compute)

    def derive_lazily(self, recipe: object, width: int, prepare: Callable[[], Compute]) -> FeatureStore:
        """`derive`, for a `Compute` whose inputs are worth making only if the array is not cached."""
        fingerprint = digest(self.manifest.fingerprint, recipe)
        if fingerprint not in self._derived:
            with torch.no_grad():
                self._derived[fingerprint] = self._derive(fingerprint, width, prepare)
        return self._derived[fingerprint]

    def discard(self, rows: FeatureStore) -> None:
        """Free a derived array. Its recipe must be one that no other job can be using."""
        del self._derived[rows.fingerprint]
        self._discard(rows.fingerprint)

    def spans(self, width: int, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Ranges of nodes that are small enough to work on, with all their edges."""
        per_node = self.SPAN_EDGES * max(width, self.features.width) // self.SPAN_VALUES + 1
        per_edge = 1 + width // MESSAGE_VALUES_PER_EDGE if self.manifest.edge_features else 1
        for span in split_by_cost(self.topology.degree[start:stop].long() * per_edge + per_node, self.SPAN_EDGES):
            yield start + span.start, start + span.stop

    @cached_property
    def graph_ptr(self) -> Tensor:
        """Graph g holds the nodes from `graph_ptr[g]` up to `graph_ptr[g + 1]`. A single graph counts as one."""
        sizes = self.store.table("graphs", ["size"])["size"].to_numpy() if self.graphs else [self.nodes]
        return to_ptr(torch.tensor(sizes)).to(self.device)

    def members(self, graphs: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes of these graphs, one graph after another, and the [graphs + 1] offsets between them."""
        starts = self.graph_ptr[graphs]
        sizes = self.graph_ptr[graphs + 1] - starts
        return concat_ranges(starts, sizes), to_ptr(sizes)


def prefetch(groups: Iterator[list[T]], ahead: int, device: torch.device) -> Generator[T, None, None]:
    """The items of the groups, in order. A thread makes up to `ahead` groups while an earlier one is in use."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        if device.type == "cuda":  # a new thread starts out on the first card
            thread.submit(torch.cuda.set_device, torch.cuda.current_device())
        coming = deque(thread.submit(next, groups, list[T]()) for _ in range(ahead))
        while group := coming.popleft().result():
            coming.append(thread.submit(next, groups, list[T]()))
            yield from group


class LocalGraph(Graph):
    """Memory-mapped from the host cache, and moved to the GPU if asked to and if it fits there."""

    def __init__(self, store: Store, device: str = "cpu") -> None:
        super().__init__(store)
        self._wanted_device = device

    def __reduce__(self) -> tuple:
        return LocalGraph, (self.store, self._wanted_device)

    @cached_property
    def device(self) -> torch.device:
        if self._wanted_device != "cpu" and torch.cuda.is_available():
            _, total = torch.cuda.mem_get_info()  # not what is free now, so that all workers decide alike
            if self.manifest.decoded_bytes < GPU_SHARE_OF_STORE * total:
                return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @cached_property
    def topology(self) -> GraphStore:
        return CsrGraphStore(decode_csr(self.store), self.device)

    @cached_property
    def features(self) -> FeatureStore:
        table = torch.from_numpy(decode_features(self.store))
        return TensorFeatureStore(self.manifest.fingerprint, table.to(self.device))

    def stream(self, calls: Iterator[Callable[[], T]], device: torch.device) -> Generator[T, None, None]:
        _ = self.topology  # decoded now, and not between two steps while other workers wait
        if device.type == self.device.type:
            return (call() for call in calls)
        return prefetch(([call()] for call in calls), 2, device)

    def _entry(self, fingerprint: str) -> str:
        return f"{fingerprint}-{self.device.type}"

    def _derive(self, fingerprint: str, width: int, prepare: Callable[[], Compute]) -> FeatureStore:
        def blocks() -> Iterator[np.ndarray]:
            compute = prepare()
            for span in self.spans(width):
                yield compute(self, *span).cpu().numpy()

        array = cached_array(
            self.manifest.fingerprint, self._entry(fingerprint), (self.nodes, width), "float32", blocks
        )
        return TensorFeatureStore(fingerprint, torch.from_numpy(array).to(self.device))

    def _discard(self, fingerprint: str) -> None:
        remove(self.manifest.fingerprint, self._entry(fingerprint))
