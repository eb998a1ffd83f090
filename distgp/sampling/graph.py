"""A stored graph, opened for computing: its graph store, its feature store, and arrays derived from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from cachetools import LRUCache
from scipy.sparse import csr_array
from torch import Tensor

from distgp.config import digest
from distgp.executor import pause
from distgp.formats.manifest import Manifest
from distgp.sampling.backends import CsrGraphStore
from distgp.sampling.gpu import RESIDENT_ARRAYS, GpuFeatureStore, prefetch
from distgp.store.cache import cached_array, has_entry, store_paths
from distgp.store.decode import FeatureArray, cached_features, decode_csr, decode_undirected
from distgp.store.feature_store import FeatureStore, FlatFeatures, SparseFeatureStore, TensorFeatureStore
from distgp.store.graph_store import GraphStore, concat_ranges, split_by_cost, to_ptr
from distgp.store.history import CachedColumns, CachedHistory, HistoryStore, decode_node_column
from distgp.store.reader import Store
from distgp.store.saved import SavedArray
from distgp.store.scratch import Scratch
from distgp.store.texts import CachedTexts

T = TypeVar("T")
#: `compute(graph, start, stop)` returns the rows of that range of nodes. It may be pickled, with all that it holds.
Compute = Callable[["Graph", int, int], Tensor]
#: Returns a context manager that yields a `Compute`, and keeps the inputs of that alive until it exits.
Prepare = Callable[[], AbstractContextManager[Compute]]

#: The share of a worker's GPU memory that a graph's edges and arrays may fill. Batches need the rest.
GPU_SHARE_OF_GRAPH = 0.5
#: The widest array that the defaults read along edges.
DERIVED_WIDTH = 128
#: A GPU's spans are this many times as large as a CPU's, so that they keep it busy.
GPU_SPAN_FACTOR = 16
#: On the host, temporary arrays stay in memory up to this many bytes in all. Further ones go to the host cache.
IN_MEMORY_BYTES = 400 << 20
#: An edge with features has a message of its own. This many of its values cost as much memory as one further edge.
MESSAGE_VALUES_PER_EDGE = 16


class Graph(ABC):
    """A store, opened for computing. Each subclass is one back end.

    A graph pickles as a small description, and is opened again in the process that unpickles it.
    """

    #: The most edges, and the most values of input or output, that one call of a `Compute` sees.
    SPAN_EDGES = 1 << 19
    SPAN_VALUES = 1 << 21
    #: Whether shard actors hold the graph. Users' methods may ask this, to learn what is cheap.
    remote = False
    #: Whether it is the driver's view of a graph that a group holds in parts. A `Compute` may then read other rows than
    #: those of its span only through `FeatureStore.source`, and only along the span's edges.
    is_divided = False

    def __init__(self, store: Store, gpu_share: float = 1.0) -> None:
        """Open nothing yet. `gpu_share` is how much of a GPU each process that opens the graph has to itself."""
        self.gpu_share = gpu_share
        self.store = store
        self.manifest = store.manifest
        self.nodes = store.manifest.nodes
        self.graphs = store.manifest.graphs
        #: The parts whose rows this process computes.
        self.own_parts = range(len(store.manifest.parts))
        self._derived: dict[str, FeatureStore] = {}
        self._columns: dict[int, CachedColumns] = {}
        store_paths[store.manifest.fingerprint] = store.location.uri

    @property
    def own_nodes(self) -> range:
        _, first, count = self.store.span(self.own_parts)
        return range(first, first + count)

    @cached_property
    def device(self) -> torch.device:
        """The device on which node ids must be given, and on which rows are returned."""
        return torch.device("cpu")

    @cached_property
    @abstractmethod
    def topology(self) -> GraphStore:
        """The edges, as they are stored."""

    @cached_property
    @abstractmethod
    def undirected(self) -> GraphStore:
        """The edges in both directions. For a directed store they are a second copy."""

    @cached_property
    @abstractmethod
    def features(self) -> FeatureStore:
        """The nodes' features, as they are stored."""

    @cached_property
    def history(self) -> HistoryStore:
        """Each node's links by type and time. Only a typed or timed graph has them."""
        return CachedHistory(self.store)

    def _table_columns(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        if node_type not in self._columns:
            self._columns[node_type] = CachedColumns(self.store, node_type, self.own_parts)
        return self._columns[node_type].take(nodes)

    def columns(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        """Return the [nodes, width] values that the user's tables hold for nodes of one type.

        Features that were made from degrees are left out, because they count the links of all times.
        """
        pause()
        if not self.manifest.tables and self.manifest.node_features.origin != "degree":
            return self.features.take(torch.from_numpy(nodes)).numpy()
        if self.manifest.tables and self.manifest.tables[node_type].width:
            return self._table_columns(node_type, nodes)
        return np.zeros((len(nodes), 0), np.float32)

    @cached_property
    def _texts(self) -> CachedTexts:
        return CachedTexts(self.store)

    def texts(self, nodes: np.ndarray) -> list[str]:
        """Return the texts of some nodes, if the store keeps them."""
        return self._texts.take(nodes)

    @cached_property
    def node_times(self) -> np.ndarray:
        return decode_node_column(self.store, "time")

    @cached_property
    def node_hashes(self) -> np.ndarray:
        return decode_node_column(self.store, "hash")

    def stream(self, calls: Iterator[Callable[[], T]], device: torch.device) -> Generator[T, None, None]:
        """Yield the results of calls that sample batches for `device`, in order.

        The calls are made ahead wherever that hides a wait.
        """
        if device.type == self.device.type:
            return (call() for call in calls)
        return prefetch(([call()] for call in calls), 2, device)

    def for_passes(self, device: str) -> "Graph":
        """Return the graph in the form in which this process makes passes over its edges fastest, but cannot train."""
        return self

    def by_owner(self, function: Callable[[Any], T]) -> list[T]:
        """Call `function(graph)` in each process that owns parts, and return the results in the parts' order."""
        return [function(self)]

    @abstractmethod
    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore: ...

    def has_derived(self, recipe: object) -> bool:
        """Return whether the array of this recipe is available without computing it."""
        return self.fingerprint_of(recipe) in self._derived

    @abstractmethod
    def _discard(self, fingerprint: str) -> None: ...

    def derive(self, recipe: object, width: int, compute: Compute) -> FeatureStore:
        """Return a [nodes, width] array that is computed span by span and cached, so that no process holds it whole.

        `recipe` is JSON-like and must name all that the values depend on, such as the fingerprints of inputs.
        """
        return self.derive_lazily(recipe, width, lambda: nullcontext(compute))

    def derive_lazily(self, recipe: object, width: int, prepare: Prepare, half: bool = False) -> FeatureStore:
        """Derive an array as `derive` does, but call `prepare` for its inputs only if it is not cached.

        With `half`, the array is kept as float16.
        """
        fingerprint = self.fingerprint_of(recipe)
        if fingerprint not in self._derived:
            with torch.no_grad():
                self._derived[fingerprint] = self._derive(fingerprint, width, prepare, "float16" if half else "float32")
        return self._derived[fingerprint]

    def temporary(self, recipe: object, width: int, compute: Compute, rough: bool = False) -> FeatureStore:
        """Derive an array that its owner will `discard`. With `rough`, it may be rounded to bfloat16."""
        return self.derive(recipe, width, compute)

    def total(self, width: int, compute: Compute) -> Tensor:
        """Return the sum of `compute` over all spans of arrays of this width, in float64 and on the host."""

        def own(graph: Graph) -> Tensor:
            return reduce(torch.add, map(Tensor.double, graph.blocks(width, compute))).cpu()

        return reduce(torch.add, self.by_owner(own))

    @torch.no_grad()
    def blocks(self, width: int, compute: Compute) -> Iterator[Tensor]:
        """Yield the result of `compute` for each of the `spans`."""
        for span in self.spans(width):
            yield compute(self, *span)

    def has_decoded(self, saved: SavedArray) -> bool:
        """Return whether `decoded` would need to read no file."""
        return self.has_derived(["decoded", saved.record.fingerprint])

    def decoded(self, saved: SavedArray) -> FeatureStore:
        """Return a saved array in a form that is cheap to read at random. It has no rows for appended nodes."""

        def compute(_: Graph, start: int, stop: int) -> Tensor:
            return torch.from_numpy(saved.read(np.arange(start, stop).clip(max=saved.record.nodes - 1)))

        recipe = ["decoded", saved.record.fingerprint]
        return self.derive_lazily(
            recipe, saved.record.width, lambda: nullcontext(compute), saved.record.dtype != "float32"
        )

    def fingerprint_of(self, recipe: object) -> str:
        return digest(self.manifest.fingerprint, recipe)

    def discard(self, rows: FeatureStore) -> None:
        """Free a derived array. Its recipe must be one that no other job can be using."""
        del self._derived[rows.fingerprint]
        self._discard(rows.fingerprint)

    def costs(self, degrees: Tensor, width: int) -> Tensor:
        """Return the memory that a row of this width takes to compute at each of these degrees, counted in edges."""
        per_node = self.SPAN_EDGES * max(width, self.manifest.node_features.width) // self.SPAN_VALUES + 1
        per_edge = 1 + width // MESSAGE_VALUES_PER_EDGE if self.manifest.edge_features else 1
        return degrees.long() * per_edge + per_node

    def spans(self, width: int) -> Iterator[tuple[int, int]]:
        """Yield (start, stop) ranges of this process's nodes that are small enough to work on, with all their edges.

        No range crosses from one part into the next, so they are the same however the parts are divided.
        """
        budget = self.SPAN_EDGES * (1 if self.device.type == "cpu" else GPU_SPAN_FACTOR)
        for start, stop in pairwise(self.store.bounds[self.own_parts.start : self.own_parts.stop + 1].tolist()):
            for span in split_by_cost(self.costs(self._degrees_on_host[start:stop], width), budget):
                yield start + span.start, start + span.stop

    @cached_property
    def _degrees_on_host(self) -> Tensor:
        return self.topology.degree.cpu()

    @property
    def gpu_bytes(self) -> int:
        """The bytes of this process's GPU that the graph may take. It ignores what is free, so that workers agree."""
        _, total = torch.cuda.mem_get_info()
        return int(GPU_SHARE_OF_GRAPH * self.gpu_share * total)

    @cached_property
    def graph_ptr(self) -> Tensor:
        """The [graphs + 1] offsets of each graph's nodes in a collection. A single graph counts as one."""
        sizes = self.store.table("graphs", ["size"])["size"].to_numpy() if self.graphs else [self.nodes]
        return to_ptr(torch.tensor(sizes)).to(self.device)

    def members(self, graphs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nodes of these graphs, one graph after another, and the [graphs + 1] offsets between them."""
        starts = self.graph_ptr[graphs]
        sizes = self.graph_ptr[graphs + 1] - starts
        return concat_ranges(starts, sizes), to_ptr(sizes)


def _edge_bytes(manifest: Manifest) -> int:
    """Return the bytes of a store's edges, with those of a directed store's copy in both directions."""
    return (manifest.decoded_bytes - manifest.feature_bytes) * (3 if manifest.directed else 1)


def _read_bytes(manifest: Manifest, samples: bool) -> int:
    """Return the bytes of the arrays that a GPU reads at random. Those include the features only if it `samples`."""
    return RESIDENT_ARRAYS * max(manifest.feature_bytes * samples, 4 * DERIVED_WIDTH * manifest.nodes)


def gpu_bytes_needed(manifest: Manifest) -> float:
    """Return the memory that a worker needs to itself on a GPU, in order to keep the store there."""
    return (_edge_bytes(manifest) + _read_bytes(manifest, samples=True)) / GPU_SHARE_OF_GRAPH


class LocalGraph(Graph):
    """A graph that is memory-mapped from the host cache.

    If a GPU is asked for, the edges move there, provided that the graph's arrays fit beside them. With `streams_edges`,
    it is enough that the arrays fit: the edges then stay on the host, and each span's are copied when they are read.
    """

    def __init__(self, store: Store, device: str = "cpu", gpu_share: float = 1.0, streams_edges: bool = False) -> None:
        super().__init__(store, gpu_share)
        self._wanted_device = device
        self._streams_edges = streams_edges
        self._resident: LRUCache[str, Tensor] = LRUCache(RESIDENT_ARRAYS)

    def __reduce__(self) -> tuple:
        return LocalGraph, (self.store, self._wanted_device, self.gpu_share, self._streams_edges)

    def for_passes(self, device: str) -> Graph:
        if self.device.type == device:
            return self
        return LocalGraph(self.store, device, self.gpu_share, streams_edges=True)

    @cached_property
    def _room_on_gpu(self) -> float:
        """The bytes that are left for edges and temporary arrays, beside the arrays that are being read."""
        if self._wanted_device == "cpu" or self.manifest.is_relational or not torch.cuda.is_available():
            return 0
        return self.gpu_bytes - _read_bytes(self.manifest, samples=not self._streams_edges)

    @property
    def _edge_bytes(self) -> float:
        share = sum(self.manifest.parts[part].edges for part in self.own_parts) / max(self.manifest.edges, 1)
        return share * _edge_bytes(self.manifest)

    @property
    def _edges_stay_on_host(self) -> bool:
        return self._edge_bytes >= self._room_on_gpu

    @cached_property
    def device(self) -> torch.device:
        if self._room_on_gpu > 0 and (self._streams_edges or not self._edges_stay_on_host):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @cached_property
    def _scratch(self) -> Scratch:
        on_gpu = self._room_on_gpu - (0 if self._edges_stay_on_host else self._edge_bytes)
        return Scratch(self.manifest.fingerprint, self.device, IN_MEMORY_BYTES if self.device.type == "cpu" else on_gpu)

    @cached_property
    def topology(self) -> GraphStore:
        return CsrGraphStore(decode_csr(self.store), self.device, self._edges_stay_on_host)

    @cached_property
    def undirected(self) -> GraphStore:
        if not self.manifest.directed:
            return self.topology
        return CsrGraphStore(decode_undirected(self.store), self.device, self._edges_stay_on_host)

    @cached_property
    def features(self) -> FeatureStore:
        if self.manifest.tables:
            return FlatFeatures(self.manifest, self.columns)
        return self._feature_store(self.manifest.fingerprint, cached_features(self.store, self.own_parts))

    def _feature_store(self, fingerprint: str, array: FeatureArray | Tensor) -> FeatureStore:
        if isinstance(array, csr_array):
            return SparseFeatureStore(fingerprint, array, self.device)
        rows = TensorFeatureStore(fingerprint, array if isinstance(array, Tensor) else torch.from_numpy(array))
        is_in_place = rows.table.device.type == self.device.type
        return rows if is_in_place else GpuFeatureStore(rows, self.device, self._resident)

    def _entry(self, fingerprint: str) -> str:
        return f"{fingerprint}-{self.device.type}"

    def has_derived(self, recipe: object) -> bool:
        return has_entry(self.manifest.fingerprint, self._entry(self.fingerprint_of(recipe)))

    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore:
        def blocks() -> Iterator[np.ndarray]:
            with prepare() as compute:
                for block in self.blocks(width, compute):
                    yield block.to(getattr(torch, dtype)).cpu().numpy()

        array = cached_array(self.manifest.fingerprint, self._entry(fingerprint), (self.nodes, width), dtype, blocks)
        return self._feature_store(fingerprint, array)

    def temporary(self, recipe: object, width: int, compute: Compute, rough: bool = False) -> FeatureStore:
        fingerprint = self.fingerprint_of(recipe)
        dtype = torch.bfloat16 if rough and self.device.type == "cpu" else torch.float32
        table = self._temporary_table(fingerprint, width, dtype, self.blocks(width, compute))
        self._derived[fingerprint] = self._feature_store(fingerprint, table)
        return self._derived[fingerprint]

    def _temporary_table(self, fingerprint: str, width: int, dtype: torch.dtype, blocks: Iterator[Tensor]) -> Tensor:
        return self._scratch.table(len(self.own_nodes), width, dtype, blocks)

    def has_decoded(self, saved: SavedArray) -> bool:
        return has_entry(saved.record.store, saved.record.fingerprint)

    def decoded(self, saved: SavedArray) -> FeatureStore:
        record = saved.record  # The entry belongs to the store as it was then, so that it outlives an append.
        array = cached_array(record.store, record.fingerprint, (record.nodes, record.width), record.dtype, saved.blocks)
        return self._feature_store(record.fingerprint, array)

    def _discard(self, fingerprint: str) -> None:
        self._resident.pop(fingerprint, None)
