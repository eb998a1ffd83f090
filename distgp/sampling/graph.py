"""A stored graph, opened for computing: its topology, its features, and arrays derived from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from distgp.config import digest
from distgp.sampling.segments import ranges, runs, to_ptr
from distgp.sampling.topology import CsrGraphStore, GraphStore
from distgp.store.cache import cached_array
from distgp.store.decode import decode_csr, decode_features
from distgp.store.feature_store import FeatureStore, TensorFeatureStore
from distgp.store.reader import Store

#: `compute(graph, start, stop)` gives the rows of those nodes. It may be pickled, with all that it holds.
Compute = Callable[["Graph", int, int], Tensor]


class Graph(ABC):
    """It pickles as a small description, and opens again in the process that unpickles it."""

    #: Bound what one call of a `Compute` sees: edges, and values of its input or output.
    SPAN_EDGES = 1 << 19
    SPAN_VALUES = 1 << 21
    #: Whether batches wait on the network, so that it pays to draw them ahead.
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
    @abstractmethod
    def features(self) -> FeatureStore: ...

    @abstractmethod
    def _derive(self, key: str, width: int, compute: Compute) -> FeatureStore: ...

    def derive(self, recipe: object, width: int, compute: Compute) -> FeatureStore:
        """A [nodes, width] array, computed span by span and cached, so that no process holds it whole.

        `recipe` is JSON-like and must name all that the values depend on: the keys of the input rows, and the
        fingerprints of any weights.
        """
        key = digest(self.manifest.fingerprint, recipe)
        if key not in self._derived:
            with torch.no_grad():
                self._derived[key] = self._derive(key, width, compute)
        return self._derived[key]

    def spans(self, width: int, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Ranges of nodes that are small enough to work on, with all their edges."""
        per_node = self.SPAN_EDGES * max(width, self.features.width) // self.SPAN_VALUES + 1
        per_edge = 1 + (self.manifest.edge_features is not None) * width // 16  # such edges have a message each
        for run in runs(self.topology.degree[start:stop].long() * per_edge + per_node, self.SPAN_EDGES):
            yield start + run.start, start + run.stop

    @cached_property
    def graph_ptr(self) -> Tensor:
        """Graph g holds the nodes from `graph_ptr[g]` up to `graph_ptr[g + 1]`. A single graph counts as one."""
        sizes = self.store.table("graphs", ["size"])["size"].to_numpy() if self.graphs else [self.nodes]
        return to_ptr(torch.tensor(sizes)).to(self.device)

    def members(self, graphs: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes of these graphs, one graph after another, and the [graphs + 1] offsets between them."""
        starts = self.graph_ptr[graphs]
        sizes = self.graph_ptr[graphs + 1] - starts
        return ranges(starts, sizes), to_ptr(sizes)


class LocalGraph(Graph):
    """Memory-mapped from the host cache, and moved to the GPU if asked to and if it fits there."""

    def __init__(self, store: Store, device: str = "cpu") -> None:
        super().__init__(store)
        self._wanted = device

    def __reduce__(self) -> tuple:
        return LocalGraph, (self.store, self._wanted)

    @cached_property
    def device(self) -> torch.device:
        if self._wanted == "cpu" or not torch.cuda.is_available():
            return torch.device("cpu")
        # A third of the card, because derived arrays and batches need room too. The total, not what is free now,
        # so that all workers decide alike.
        fits = self.manifest.decoded_bytes < torch.cuda.mem_get_info()[1] / 3
        return torch.device("cuda", torch.cuda.current_device()) if fits else torch.device("cpu")

    @cached_property
    def topology(self) -> GraphStore:
        return CsrGraphStore(decode_csr(self.store), self.device)

    @cached_property
    def features(self) -> FeatureStore:
        return TensorFeatureStore(
            self.manifest.fingerprint, torch.from_numpy(decode_features(self.store)).to(self.device)
        )

    def _derive(self, key: str, width: int, compute: Compute) -> FeatureStore:
        array = cached_array(
            self.manifest.fingerprint,
            f"{key}-{self.device.type}",
            (self.nodes, width),
            "float32",
            lambda: (compute(self, *span).cpu().numpy() for span in self.spans(width)),
        )
        return TensorFeatureStore(key, torch.from_numpy(array).to(self.device))
