"""A stored graph, opened for computing: its graph store, its feature store, and arrays derived from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from distgp.config import digest
from distgp.executor import pause
from distgp.sampling.backends import CsrGraphStore
from distgp.sampling.gpu import RESIDENT_ARRAYS, GpuFeatureStore, prefetch
from distgp.store.cache import cached_array, has_entry, remove, store_paths
from distgp.store.decode import FeatureArray, cached_features, decode_csr, decode_undirected
from distgp.store.feature_store import FeatureStore, FlatFeatures, SparseFeatureStore, TensorFeatureStore
from distgp.store.graph_store import GraphStore, concat_ranges, split_by_cost, to_ptr
from distgp.store.history import CachedColumns, CachedHistory, HistoryStore, decode_node_column
from distgp.store.reader import Store

T = TypeVar("T")
#: `compute(graph, start, stop)` gives the rows of those nodes. It may be pickled, with all that it holds.
Compute = Callable[["Graph", int, int], Tensor]
#: Gives a `Compute`, and keeps what that reads for as long as its block lasts.
Prepare = Callable[[], AbstractContextManager[Compute]]

#: Of a worker's part of a GPU, the share that a graph's edges and arrays may fill. Batches need the rest.
GPU_SHARE_OF_GRAPH = 0.5
#: The widest array that the defaults derive: the structure vectors while they are iterated.
DERIVED_WIDTH = 144
#: An edge with features has a message of its own. So many of its values count as one further edge.
MESSAGE_VALUES_PER_EDGE = 16


class Graph(ABC):
    """Each subclass is one back end. It pickles as a small description, and opens again where it is unpickled."""

    #: Bound what one call of a `Compute` sees: edges, and values of its input or output.
    SPAN_EDGES = 1 << 19
    SPAN_VALUES = 1 << 21
    #: Whether shard actors hold it. distgp itself never asks; users' methods may.
    remote = False

    def __init__(self, store: Store, gpu_share: float = 1.0) -> None:
        """`gpu_share` is how much of a GPU each process that opens the graph has to itself."""
        self.gpu_share = gpu_share
        self.store = store
        self.manifest = store.manifest
        self.nodes = store.manifest.nodes
        self.graphs = store.manifest.graphs
        self._derived: dict[str, FeatureStore] = {}
        store_paths[store.manifest.fingerprint] = store.location.uri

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

    @cached_property
    @abstractmethod
    def history(self) -> HistoryStore:
        """Only a typed or timed graph has one."""

    @abstractmethod
    def _table_columns(self, kind: int, nodes: np.ndarray) -> np.ndarray: ...

    def columns(self, kind: int, nodes: np.ndarray) -> np.ndarray:
        """[nodes, width]: what the user's tables say of nodes of one kind. Degree features would hold all times."""
        pause()
        if not self.manifest.tables and self.manifest.node_features.origin != "degree":
            return self.features.take(torch.from_numpy(nodes)).numpy()
        if self.manifest.tables and self.manifest.tables[kind].width:
            return self._table_columns(kind, nodes)
        return np.zeros((len(nodes), 0), np.float32)

    @cached_property
    def node_times(self) -> np.ndarray:
        return decode_node_column(self.store, "time")

    @cached_property
    def node_hashes(self) -> np.ndarray:
        return decode_node_column(self.store, "hash")

    @abstractmethod
    def stream(self, calls: Iterator[Callable[[], T]], device: torch.device) -> Generator[T, None, None]:
        """The results of calls that sample batches for `device`, in order, made ahead wherever that hides a wait."""

    @abstractmethod
    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore: ...

    @abstractmethod
    def has_derived(self, recipe: object) -> bool:
        """Whether that array is there without computing."""

    @abstractmethod
    def _discard(self, fingerprint: str) -> None: ...

    def derive(self, recipe: object, width: int, compute: Compute) -> FeatureStore:
        """A [nodes, width] array, computed span by span and cached, so that no process holds it whole.

        `recipe` is JSON-like and must name all that the values depend on, such as the fingerprints of inputs.
        """
        return self.derive_lazily(recipe, width, lambda: nullcontext(compute))

    def derive_lazily(self, recipe: object, width: int, prepare: Prepare, half: bool = False) -> FeatureStore:
        """`derive`, for inputs that are worth making only if the array is not cached. `half` keeps it as float16."""
        fingerprint = self.fingerprint_of(recipe)
        if fingerprint not in self._derived:
            with torch.no_grad():
                self._derived[fingerprint] = self._derive(fingerprint, width, prepare, "float16" if half else "float32")
        return self._derived[fingerprint]

    def fingerprint_of(self, recipe: object) -> str:
        return digest(self.manifest.fingerprint, recipe)

    def discard(self, rows: FeatureStore) -> None:
        """Free a derived array. Its recipe must be one that no other job can be using."""
        del self._derived[rows.fingerprint]
        self._discard(rows.fingerprint)

    def costs(self, degrees: Tensor, width: int) -> Tensor:
        """The memory that a row of this width takes to compute, for nodes of these degrees, in units of one edge."""
        per_node = self.SPAN_EDGES * max(width, self.manifest.node_features.width) // self.SPAN_VALUES + 1
        per_edge = 1 + width // MESSAGE_VALUES_PER_EDGE if self.manifest.edge_features else 1
        return degrees.long() * per_edge + per_node

    def spans(self, width: int, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Ranges of nodes that are small enough to work on, with all their edges."""
        for span in split_by_cost(self.costs(self.topology.degree[start:stop], width), self.SPAN_EDGES):
            yield start + span.start, start + span.stop

    @property
    def gpu_bytes(self) -> int:
        """What the graph may take of this process's GPU. It ignores what is free now, so that all workers agree."""
        _, total = torch.cuda.mem_get_info()
        return int(GPU_SHARE_OF_GRAPH * self.gpu_share * total)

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


class LocalGraph(Graph):
    """Memory-mapped from the host cache. Its edges move to the GPU if asked to, and if its arrays fit beside them."""

    def __init__(self, store: Store, device: str = "cpu", gpu_share: float = 1.0) -> None:
        super().__init__(store, gpu_share)
        self._wanted_device = "cpu" if store.manifest.is_relational else device
        self._columns: dict[int, CachedColumns] = {}
        self._resident: LRUCache[str, Tensor] = LRUCache(RESIDENT_ARRAYS)

    def __reduce__(self) -> tuple:
        return LocalGraph, (self.store, self._wanted_device, self.gpu_share)

    @cached_property
    def device(self) -> torch.device:
        manifest = self.manifest
        edge_bytes = manifest.decoded_bytes - manifest.feature_bytes
        two_way_copy = 2 * edge_bytes * manifest.directed
        array_bytes = max(manifest.feature_bytes, 4 * DERIVED_WIDTH * self.nodes)
        needed = edge_bytes + two_way_copy + RESIDENT_ARRAYS * array_bytes
        if self._wanted_device != "cpu" and torch.cuda.is_available() and needed < self.gpu_bytes:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @cached_property
    def topology(self) -> GraphStore:
        return CsrGraphStore(decode_csr(self.store), self.device)

    @cached_property
    def features(self) -> FeatureStore:
        if self.manifest.tables:
            return FlatFeatures(self.manifest, self.columns)
        return self._feature_store(self.manifest.fingerprint, cached_features(self.store))

    @cached_property
    def history(self) -> HistoryStore:
        return CachedHistory(self.store)

    def _table_columns(self, kind: int, nodes: np.ndarray) -> np.ndarray:
        if kind not in self._columns:
            self._columns[kind] = CachedColumns(self.store, kind)
        return self._columns[kind].take(nodes)

    def _feature_store(self, fingerprint: str, array: FeatureArray) -> FeatureStore:
        if not isinstance(array, np.ndarray):
            return SparseFeatureStore(fingerprint, array, self.device)
        rows = TensorFeatureStore(fingerprint, torch.from_numpy(array))
        return rows if self.device.type == "cpu" else GpuFeatureStore(rows, self.device, self._resident)

    def stream(self, calls: Iterator[Callable[[], T]], device: torch.device) -> Generator[T, None, None]:
        if device.type == self.device.type:
            return (call() for call in calls)
        return prefetch(([call()] for call in calls), 2, device)

    def _entry(self, fingerprint: str) -> str:
        return f"{fingerprint}-{self.device.type}"

    def has_derived(self, recipe: object) -> bool:
        return has_entry(self.manifest.fingerprint, self._entry(self.fingerprint_of(recipe)))

    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore:
        def blocks() -> Iterator[np.ndarray]:
            with prepare() as compute:
                for span in self.spans(width):
                    yield compute(self, *span).to("cpu", getattr(torch, dtype)).numpy()

        array = cached_array(self.manifest.fingerprint, self._entry(fingerprint), (self.nodes, width), dtype, blocks)
        return self._feature_store(fingerprint, array)

    def _discard(self, fingerprint: str) -> None:
        self._resident.pop(fingerprint, None)
        remove(self.manifest.fingerprint, self._entry(fingerprint))
