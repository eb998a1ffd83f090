"""Structure vectors: the leading eigenvectors of M = (D + τ)^-½ A (D + τ)^-½, with the edges taken as undirected.

τ keeps small pieces of the graph and dangling trees from claiming the leading eigenvectors (Qin and Rohe, NeurIPS
2013). They are found by Chebyshev-filtered subspace iteration (Zhou and Saad, 2007), which needs only sparse products,
span by span, and dense algebra of the vectors' width.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.executor import Executor
from distgp.formats.manifest import Dtype
from distgp.formats.records import StructureRecord
from distgp.io.location import Location
from distgp.log import logger, progress
from distgp.nn.model import STRUCTURE, Model
from distgp.ops.derived import Workspace, neighbour_sums
from distgp.ops.pagerank import IN_MEMORY_EDGES
from distgp.ops.products import linear
from distgp.ops.saved import SavedRows
from distgp.ops.structure import MIN_EIGENVALUE, column_weights, inverses
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore, TensorFeatureStore
from distgp.store.saved import Structure

#: τ, as a share of the mean degree.
REGULARISATION = 0.5
#: This many further vectors are iterated and then dropped, because the last ones of a subspace converge slowest.
SPARE_VECTORS = 16
#: Each round applies a polynomial of at most this degree. The degree is lowered where it would multiply some vectors
#: by more than `MAX_GROWTH`, because the others would then drown in float32's rounding.
DEGREE = 6
MAX_GROWTH = 3e6
#: The rounds end once the vectors' `residual` is below the tolerance, and after this many at the latest.
MAX_ROUNDS = 5
TOLERANCE = 0.02
#: A small graph costs little, so its rounds go on to this tolerance.
SMALL_GRAPH_TOLERANCE = 0.002
#: M's lowest eigenvalue is found to within this share, by the Lanczos method with this many vectors.
LOWEST_TOLERANCE = 0.1
LANCZOS_VECTORS = 10
#: Directions with less than this share of the largest one's energy are rounding noise, as in a tiny graph.
MIN_ENERGY = 1e-12


def _degrees(graph: Graph, tau: float, start: int, stop: int) -> Tensor:
    """Return D + τ for a range of nodes, as [nodes, 1]."""
    return graph.undirected.strength[start:stop, None] + tau


class _Recurrence(NamedTuple):
    """One step of the Chebyshev recurrence: gain · M x − shift · x − previous.

    Every array is kept as w = (D + τ)^-½ x. M x is then (D + τ)^-1 A w in that form, which needs no factor per edge.
    """

    w: FeatureStore
    tau: float
    gain: float = 1.0
    shift: float = 0.0
    previous: FeatureStore | None = None

    def rows(self, graph: Graph, start: int, stop: int) -> Tensor:
        rows = neighbour_sums(graph.undirected.span(start, stop), self.w)
        rows.mul_(self.gain / _degrees(graph, self.tau, start, stop))
        if self.shift:
            rows.sub_(self.w.span(start, stop), alpha=self.shift)
        return rows if self.previous is None else rows.sub_(self.previous.span(start, stop))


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
        number = max((number for number in range(1, MAX_ROUNDS + 1) if self._is_saved(number)), default=0)
        with progress("structure", MAX_ROUNDS) as update:
            while not (number and self._is_last(number)):
                number += 1
                executor.once(self._round, number)
                self._saved_round(number - 1).delete()
                update(MAX_ROUNDS if self._is_last(number) else number)
        return executor.once(self._finish, number)

    def _is_own(self, structure: Structure) -> bool:
        return structure.record.width == self.width and structure.record.seed == self.seed

    def _saved_round(self, number: int) -> Location:
        return self.scratch / f"round-{self.graph.manifest.fingerprint}-{self.width}-{self.seed}-{number}"

    def _is_saved(self, number: int) -> bool:
        return StructureRecord.found_in(self._saved_round(number))

    @property
    def _is_small(self) -> bool:
        return self.graph.manifest.edges <= IN_MEMORY_EDGES

    def _is_last(self, number: int) -> bool:
        residual = StructureRecord.read(self._saved_round(number)).residual
        return number == MAX_ROUNDS or residual < (SMALL_GRAPH_TOLERANCE if self._is_small else TOLERANCE)

    @cached_property
    def _tau(self) -> float:
        return REGULARISATION * float(self.graph.undirected.strength.double().mean()) or 1.0

    def _round(self, number: int) -> None:
        """Filter the last round's vectors, or random ones, and save the best vectors in their span.

        Each node gets its saved vector from its neighbours, as a new node would. That is one more step of the iteration
        at no cost, and it gives isolated nodes exactly zero.
        """
        graph = self.graph
        tau = self._tau
        width = self.width + SPARE_VECTORS
        folder = self._saved_round(number)
        with Workspace(graph, folder.uri) as workspace:
            if number == 1:
                start, cut, lowest = self._random_vectors(width), 0.0, self._lowest_eigenvalue(workspace)
            else:
                earlier = Structure.open(self._saved_round(number - 1))
                start = SavedRows(graph, earlier).span
                cut, lowest = max(min(earlier.record.eigenvalues), 0.0), earlier.record.lowest
            w = workspace.derive("0", width, lambda graph, *span: start(*span) * _degrees(graph, tau, *span).rsqrt())
            w = self._filtered(workspace, w, lowest, cut)
            product = workspace.derive("product", width, _Recurrence(w, tau).rows)
            eigenvalues, rotation, residual = self._rayleigh_ritz(w, product)
            rotation = (rotation * inverses(eigenvalues)).T.float().contiguous()

            def vectors(*span: int) -> Tensor:
                return linear(product.span(*span), rotation) * _degrees(graph, tau, *span).sqrt()

            fields = {"seed": self.seed, "regulariser": tau, "lowest": lowest, "residual": residual}
            Structure.write(folder, self._record(eigenvalues.tolist(), "float32", **fields), vectors)

    def _record(self, eigenvalues: list[float], dtype: Dtype, **fields: Any) -> StructureRecord:
        manifest = self.graph.manifest
        fingerprint = digest(manifest.fingerprint, eigenvalues)
        return StructureRecord.of(manifest, fingerprint, len(eigenvalues), dtype, eigenvalues=eigenvalues, **fields)

    def _random_vectors(self, width: int) -> Callable[[int, int], Tensor]:
        key = keys.subkey(self.seed, "structure")
        device = self.graph.device

        def rows(start: int, stop: int) -> Tensor:
            nodes = torch.arange(start, stop, device=device)
            return keys.uniform(key, nodes[:, None], torch.arange(width, device=device)) - 0.5

        return rows

    def _lowest_eigenvalue(self, workspace: Workspace) -> float:
        """Return a bound below M's eigenvalues. On a dense graph it lies far above −1, which halves the passes."""
        if self._is_small:
            return -1.0
        from scipy.sparse.linalg import LinearOperator, eigsh  # Predicting should not wait for this import.

        graph = self.graph
        scale = _degrees(graph, self._tau, 0, graph.nodes).rsqrt()
        names = map("lowest {}".format, count())

        def times(x: np.ndarray) -> np.ndarray:
            w = TensorFeatureStore("", torch.from_numpy(x).to(graph.device).view(-1, 1) * scale)
            product = workspace.derive(name := next(names), 1, _Recurrence(w, self._tau).rows)
            result = product.span(0, graph.nodes) / scale
            workspace.discard(name)
            return result.cpu().numpy()

        matrix = LinearOperator((graph.nodes, graph.nodes), times, dtype=np.float32)
        start = self._random_vectors(1)(0, graph.nodes).cpu().numpy()
        found, _ = eigsh(matrix, 1, which="SA", v0=start, ncv=LANCZOS_VECTORS, tol=LOWEST_TOLERANCE)
        return float(np.clip(found[0] * (1 + LOWEST_TOLERANCE), -1, -MIN_EIGENVALUE))

    def _filtered(self, workspace: Workspace, w: FeatureStore, lowest: float, cut: float) -> FeatureStore:
        """Return T(M) x. The Chebyshev polynomial T stays within ±1 from `lowest` to `cut`, and grows fastest above."""
        radius = (cut - lowest) / 2
        centre = (cut + lowest) / 2
        degree = int(math.acosh(MAX_GROWTH) / math.acosh(max((1 - centre) / radius, 2)))
        step = _Recurrence(w, self._tau, 1 / radius, centre / radius)
        for number in range(1, min(max(degree, 1), DEGREE) + 1):
            following = workspace.derive(str(number), w.width, step.rows)
            workspace.discard(str(number - 2))
            step = _Recurrence(following, self._tau, 2 / radius, 2 * centre / radius, step.w)
        workspace.discard(str(number - 1))
        return step.w

    def _rayleigh_ritz(self, w: FeatureStore, product: FeatureStore) -> tuple[Tensor, Tensor, float]:
        """Find M's eigenvectors in the span of x, given x and M x in the form of `_Recurrence`.

        Returns:
            The falling eigenvalues; the map from x to eigenvectors of mean square 1; and the residual, which is the
            root mean square of ‖M u − λ u‖ / ‖M u‖ with each vector u counted by its `column_weights`.
        """
        graph = self.graph
        gram, projected, squared = torch.zeros(3, w.width, w.width, dtype=torch.float64, device=graph.device)
        for span in graph.spans(w.width):
            root = _degrees(graph, self._tau, *span).sqrt()
            rows, products = ((array.span(*span) * root).double() for array in (w, product))
            gram.addmm_(rows.T, rows)
            projected.addmm_(rows.T, products)
            squared.addmm_(products.T, products)
        scale = gram.diagonal().clamp(min=MIN_ENERGY).rsqrt()
        energies, directions = torch.linalg.eigh(gram * scale * scale[:, None])
        sound = energies > MIN_ENERGY * energies[-1]
        whiten = scale[:, None] * directions * torch.where(sound, energies.rsqrt(), 0)
        eigenvalues, vectors = torch.linalg.eigh(whiten.T @ (projected + projected.T) @ whiten / 2)
        eigenvalues, rotation = eigenvalues.flip(0), (whiten @ vectors).flip(1)
        errors = 1 - eigenvalues.square() / (squared @ rotation * rotation).sum(0)
        errors = torch.where(eigenvalues > MIN_EIGENVALUE, errors, 0)[: self.width].cpu()
        weights = column_weights(self.width).square()
        return eigenvalues, rotation * graph.nodes**0.5, float((errors @ weights.double() / weights.sum()).abs().sqrt())

    def _finish(self, number: int) -> Structure:
        """Write the vectors of the last round in 16 bits, without the spare ones."""
        last = Structure.open(self._saved_round(number))
        fields = last.record.model_dump(include={"seed", "regulariser", "lowest", "residual"})
        rows = SavedRows(self.graph, last)
        record = self._record(last.record.eigenvalues[: self.width], "float16", **fields)
        return Structure.write(self.folder, record, lambda *span: rows.span(*span)[:, : self.width])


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
        # Rows that were derived from other structure vectors would not fit these.
        kept = {key: saved for key, saved in model.representations.items() if not graph.manifest.continues(key)}
        model = replace(model, representations=kept)
    return replace(model, structures=model.structures | {store: structure})


def applied_to(model: Model, graph: Graph, scratch: Location, executor: Executor, has_views: bool = False) -> Model:
    """Return the model with what it needs on a graph that it may not have been pretrained on.

    That is a map for the graph's features, and structure vectors if the encoder reads them or the caller `has_views`
    of them. Those of another graph are computed in `scratch`.
    """
    model = model.transferred(graph, executor)
    if not (has_views or model.reads_structure(graph.manifest)):
        return model
    if structure := model.structure_for(graph.manifest):
        executor.check_readable(structure.folder)
        return model
    if model.record.structure and not graph.graphs:
        executor.check_shared(scratch)
    return with_structure(model, graph, scratch / "model", scratch, executor)
