"""Structure vectors: the leading eigenvectors of M = (D + τ)^-½ A (D + τ)^-½, with the edges taken as undirected.

τ keeps small pieces of the graph and dangling trees from claiming the leading eigenvectors (Qin and Rohe, NeurIPS
2013). They are found by Chebyshev-filtered subspace iteration (Zhou and Saad, 2007), which needs only sparse products,
span by span, and dense algebra of the vectors' width.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from distgp.executor import Executor
from distgp.formats.records import StructureRecord
from distgp.io.location import Location
from distgp.log import logger, progress
from distgp.nn.model import STRUCTURE, Model
from distgp.ops.derived import LazyRows, Workspace
from distgp.ops.products import aggregate, row_sum
from distgp.sampling import keys
from distgp.sampling.batches import SparsityPattern
from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import Neighbours
from distgp.store.structure import Structure

#: τ, as a share of the mean degree.
REGULARISATION = 0.5
#: This many further vectors are iterated and then dropped, because the last ones of a subspace converge slowest.
SPARE_VECTORS = 16
#: Each round applies a polynomial of this degree. A higher one would spread the vectors' sizes past float32's reach.
DEGREE = 6
#: The rounds of subspace iteration. Tasks gain nothing from more.
ROUNDS = 4
#: Directions with less than this share of the largest one's energy are rounding noise, as in a tiny graph.
MIN_ENERGY = 1e-12
#: Eigenvalues below this count as zero, and so do their vectors: linked nodes do not agree on them.
MIN_EIGENVALUE = 1e-4
#: An appended node gets a vector if it lies within this many edges of a node that has one.
APPENDED_HOPS = 3


def _regulariser(graph: Graph) -> float:
    return REGULARISATION * float(graph.undirected.strength.double().mean()) or 1.0


def _product(graph: Graph, edges: Neighbours, vectors: FeatureStore, tau: float) -> Tensor:
    """Return the [targets, width] rows of M · vectors, for targets that are known only by their `edges`."""
    table, index = vectors.source(edges.col)
    pattern = SparsityPattern(edges.ptr, index, len(table))
    weight = graph.undirected.strength.index_select(0, edges.col).add_(tau).rsqrt_()
    degree = edges.ptr.diff()
    if edges.weight is not None:
        weight = weight * edges.weight
        degree = row_sum(edges.weight, pattern)
    return aggregate(table, weight, pattern).mul_((degree + tau).rsqrt()[:, None])


def _edges_of(graph: Graph, start: int, stop: int) -> Neighbours:
    return graph.undirected.span(start, stop)


def from_neighbours(graph: Graph, vectors: FeatureStore, record: StructureRecord, edges: Neighbours) -> Tensor:
    """Return the [nodes, width] vectors of nodes with these `edges` into the graph. They need not belong to it.

    This is the eigenvector equation u = M u / λ, read for one more row of M (the Nyström extension).
    """
    eigenvalues = torch.tensor(record.eigenvalues, device=graph.device)
    inverse = torch.where(eigenvalues > MIN_EIGENVALUE, 1 / eigenvalues, 0)
    return _product(graph, edges, vectors, record.regulariser) * inverse


class StructureRows(LazyRows):
    """The saved vectors, with zeros for nodes that were appended later.

    With an `owner`, the stored array is a private copy, which that owner may discard.
    """

    def __init__(self, graph: Graph, structure: Structure, owner: str = "") -> None:
        assert graph.manifest.continues(structure.record.store), "one store's rows say nothing about another's"
        super().__init__(graph, ["structure", structure.fingerprint, owner], structure.width)
        self._structure = structure

    def prepare(self, workspace: Workspace) -> Compute:
        return lambda _, start, stop: self.span(start, stop)

    def take(self, ids: Tensor) -> Tensor:
        rows = torch.zeros(len(ids), self.width)
        is_saved = ids.cpu() < self._structure.record.nodes
        rows[is_saved] = self._structure.take(ids.cpu()[is_saved])
        return rows.to(ids.device)

    def span(self, start: int, stop: int) -> Tensor:
        if stop > self._structure.record.nodes:
            return self.take(torch.arange(start, stop, device=self.graph.device))
        return self._structure.span(start, stop).to(self.graph.device)


class _ExtendedRows(LazyRows):
    """The vectors of `known`, in which each appended node without a vector gets one from its neighbours."""

    def __init__(self, known: LazyRows, structure: Structure) -> None:
        super().__init__(known.graph, ["from neighbours", known.fingerprint], known.width)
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


def structure_rows(graph: Graph, structure: Structure) -> LazyRows:
    """Return structure vectors for all of the graph's nodes, including those appended since they were computed."""
    rows: LazyRows = StructureRows(graph, structure)
    for _ in range(APPENDED_HOPS if graph.nodes > structure.known_nodes else 0):
        rows = _ExtendedRows(rows, structure)
    return rows


class _Recurrence(NamedTuple):
    """One step of the Chebyshev recurrence: gain · M x − shift · x − previous."""

    x: FeatureStore
    tau: float
    gain: float = 1.0
    shift: float = 0.0
    previous: FeatureStore | None = None

    def rows(self, graph: Graph, start: int, stop: int) -> Tensor:
        rows = _product(graph, _edges_of(graph, start, stop), self.x, self.tau).mul_(self.gain)
        if self.shift:
            rows.sub_(self.x.span(start, stop), alpha=self.shift)
        return rows if self.previous is None else rows.sub_(self.previous.span(start, stop))

    def derive(self, graph: Graph) -> FeatureStore:
        recipe = ["recurrence", self.x.fingerprint, self.gain, self.shift]
        return graph.derive(recipe, self.x.width, self.rows)


@dataclass(frozen=True)
class StructureSolver:
    """Computes a graph's structure vectors, in rounds from which an interrupted run resumes."""

    graph: Graph
    width: int
    seed: int
    #: The result is written to `folder`. Each round is saved in `scratch` until the next one is.
    folder: Location
    scratch: Location

    def run(self, executor: Executor) -> Structure:
        if StructureRecord.found_in(self.folder) and self._is_own(finished := Structure.open(self.folder)):
            return finished
        self.folder.delete()
        done = max((number for number in range(1, ROUNDS + 1) if self._is_saved(number)), default=0)
        with progress("structure", ROUNDS) as update:
            for number in range(done + 1, ROUNDS + 1):
                executor.once(self._round, number)
                self._saved_round(number - 1).delete()
                update(number)
        return executor.once(StructureSolver._finish, self)

    def _is_own(self, structure: Structure) -> bool:
        return structure.width == self.width and structure.record.seed == self.seed

    def _saved_round(self, number: int) -> Location:
        return self.scratch / f"structure-{self.graph.manifest.fingerprint}-{self.width}-{self.seed}-{number}"

    def _is_saved(self, number: int) -> bool:
        return StructureRecord.found_in(self._saved_round(number))

    def _round(self, number: int) -> None:
        graph = self.graph
        tau = _regulariser(graph)
        if number == 1:
            start = self._random_vectors()
            cut = 0.0
        else:
            earlier = Structure.open(self._saved_round(number - 1))
            start = StructureRows(graph, earlier, self.scratch.uri).stored()
            cut = max(min(earlier.record.eigenvalues), 0.0)
        x = self._filtered(start, tau, cut)
        eigenvalues, rotation = self._rayleigh_ritz(x, tau)
        record = StructureRecord(
            store=graph.manifest.fingerprint,
            nodes=graph.nodes,
            seed=self.seed,
            regulariser=tau,
            eigenvalues=eigenvalues.tolist(),
        )
        Structure.write(self._saved_round(number), record, lambda *span: (x.span(*span).double() @ rotation).float())
        graph.discard(x)

    def _random_vectors(self) -> FeatureStore:
        width = self.width + SPARE_VECTORS
        key = keys.subkey(self.seed, "structure")

        def compute(graph: Graph, start: int, stop: int) -> Tensor:
            nodes = torch.arange(start, stop, device=graph.device)
            return keys.uniform(key, nodes[:, None], torch.arange(width, device=graph.device)) - 0.5

        return self.graph.derive(["random", key, width, self.scratch.uri], width, compute)

    def _filtered(self, x: FeatureStore, tau: float, cut: float) -> FeatureStore:
        """Return T(M) x. The Chebyshev polynomial T stays within ±1 from −1 to `cut`, and grows fastest above."""
        radius = (cut + 1) / 2
        centre = (cut - 1) / 2
        previous = x
        current = _Recurrence(x, tau, 1 / radius, centre / radius).derive(self.graph)
        for _ in range(DEGREE - 1):
            following = _Recurrence(current, tau, 2 / radius, 2 * centre / radius, previous).derive(self.graph)
            self.graph.discard(previous)
            previous = current
            current = following
        self.graph.discard(previous)
        return current

    def _rayleigh_ritz(self, x: FeatureStore, tau: float) -> tuple[Tensor, Tensor]:
        """Return M's falling eigenvalues in the span of x, and the map from x to eigenvectors of mean square 1."""
        graph = self.graph
        product = _Recurrence(x, tau).derive(graph)
        gram = torch.zeros(x.width, x.width, dtype=torch.float64, device=graph.device)
        projected = torch.zeros_like(gram)
        for span in graph.spans(x.width):
            rows = x.span(*span).double()
            gram.addmm_(rows.T, rows)
            projected.addmm_(rows.T, product.span(*span).double())
        graph.discard(product)
        scale = gram.diagonal().clamp(min=MIN_ENERGY).rsqrt()
        energies, directions = torch.linalg.eigh(gram * scale * scale[:, None])
        sound = energies > MIN_ENERGY * energies[-1]
        whiten = scale[:, None] * directions * torch.where(sound, energies.rsqrt(), 0)
        eigenvalues, vectors = torch.linalg.eigh(whiten.T @ (projected + projected.T) @ whiten / 2)
        return eigenvalues.flip(0), (whiten @ vectors).flip(1) * graph.nodes**0.5

    def _finish(self) -> Structure:
        """Write the result. Each node gets its vector as a new node would, which gives isolated nodes exactly zero."""
        graph = self.graph
        last = Structure.open(self._saved_round(ROUNDS))
        iterated = StructureRows(graph, last, self.scratch.uri).stored()

        def compute(graph: Graph, start: int, stop: int) -> Tensor:
            return from_neighbours(graph, iterated, last.record, _edges_of(graph, start, stop))[:, : self.width]

        vectors = graph.derive(["extended", iterated.fingerprint], self.width, compute)
        record = last.record.model_copy(update={"eigenvalues": last.record.eigenvalues[: self.width]})
        structure = Structure.write(self.folder, record, vectors.span)
        graph.discard(vectors)
        graph.discard(iterated)
        return structure


def with_structure(model: Model, graph: Graph, folder: Location, scratch: Location, executor: Executor) -> Model:
    """Return the model with the graph's structure vectors, copied or computed into the model folder `folder`.

    A model that takes none is returned unchanged. So is any model on a collection, because no edge joins its graphs.
    """
    if model.record.structure is None or graph.graphs:
        return model
    structure = model.structure_for(graph.manifest)
    store = structure.record.store if structure else graph.manifest.fingerprint
    target = folder / STRUCTURE / store
    if structure:
        structure = structure.copy_to(target)
    else:
        logger.info(f"Computing {model.record.structure} structure vectors for {graph.store.location}.")
        seed = model.record.schedule["seed"]
        structure = StructureSolver(graph, model.record.structure, seed, target, scratch).run(executor)
    return replace(model, structures=model.structures | {store: structure})
