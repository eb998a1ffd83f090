"""Reading a graph's saved structure vectors, and extending them to nodes that were appended later."""

from dataclasses import replace

import torch
from torch import Tensor

from distgp.formats.records import StructureRecord
from distgp.ops.derived import LazyRows, Workspace, neighbour_sums
from distgp.ops.products import row_sum
from distgp.ops.saved import SavedRows
from distgp.sampling.batches import SparsityPattern
from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import Neighbours
from distgp.store.saved import Structure

#: Eigenvalues below this count as zero, and so do their vectors: linked nodes do not agree on them.
MIN_EIGENVALUE = 1e-4
#: An appended node gets a vector if it lies within this many edges of a node that has one.
APPENDED_HOPS = 3


def column_weights(width: int, power: float = 0.75) -> Tensor:
    """Return how much each of the vectors counts. The weights fall with the rank, but the first few count alike."""
    return (torch.arange(width) + 4.0) ** -power


def inverses(eigenvalues: Tensor) -> Tensor:
    """Return 1 / λ, or 0 for the eigenvalues that count as zero."""
    return torch.where(eigenvalues > MIN_EIGENVALUE, 1 / eigenvalues, 0)


def from_neighbours(graph: Graph, vectors: FeatureStore, record: StructureRecord, edges: Neighbours) -> Tensor:
    """Return the [nodes, width] vectors of nodes with these `edges` into the graph. They need not belong to it.

    This is the eigenvector equation u = M u / λ, read for one more row of M (the Nyström extension).
    """
    weight = torch.ones_like(edges.col, dtype=torch.float32) if edges.weight is None else edges.weight
    strength = row_sum(weight, SparsityPattern(edges.ptr, edges.col, graph.nodes))
    weight = weight * (graph.undirected.strength[edges.col] + record.regulariser).rsqrt()
    product = neighbour_sums(replace(edges, weight=weight), vectors) * (strength + record.regulariser).rsqrt()[:, None]
    return product * inverses(torch.tensor(record.eigenvalues, device=graph.device))


class _ExtendedRows(LazyRows):
    """The vectors of `known`, in which each appended node without a vector gets one from its neighbours."""

    def __init__(self, graph: Graph, known: FeatureStore, structure: Structure) -> None:
        super().__init__(graph, ["from neighbours", known.fingerprint], known.width)
        self._known = known
        self._record = structure.record
        self._known_nodes = structure.known_nodes

    def prepare(self, workspace: Workspace) -> Compute:
        known = workspace.stored(self._known)
        return lambda graph, *span: self._filled(graph, torch.arange(*span, device=graph.device), known)

    def take(self, ids: Tensor) -> Tensor:
        return self._filled(self.graph, ids.to(self.graph.device), self._known).to(ids.device)

    def span(self, start: int, stop: int) -> Tensor:
        return self.take(torch.arange(start, stop, device=self.graph.device))

    def _filled(self, graph: Graph, ids: Tensor, known: FeatureStore) -> Tensor:
        rows = known.take(ids)
        lacks = (ids >= self._known_nodes) & ~rows.any(1)
        if lacks.any():
            rows[lacks] = from_neighbours(graph, known, self._record, graph.undirected.neighbours(ids[lacks]))
        return rows


def structure_rows(graph: Graph, structure: Structure) -> FeatureStore:
    """Return structure vectors for all of the graph's nodes, including those appended since they were computed."""
    rows: FeatureStore = SavedRows(graph, structure)
    for _ in range(APPENDED_HOPS if graph.nodes > structure.known_nodes else 0):
        rows = _ExtendedRows(graph, rows, structure)
    return rows
