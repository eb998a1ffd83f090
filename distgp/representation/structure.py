"""Structure vectors: the leading eigenvectors of M = (D + τ)^-½ A (D + τ)^-½, with the edges taken as undirected.

τ keeps small pieces of the graph and dangling trees from claiming the leading eigenvectors (Qin and Rohe, NeurIPS
2013). They are found by the block Lanczos method. To bound its memory, it is restarted in rounds from its best
vectors so far (Wu and Simon, 2000).
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from distgp.config import digest
from distgp.executor import Executor
from distgp.formats.manifest import Dtype
from distgp.formats.records import StructureRecord
from distgp.io.location import Location
from distgp.log import logger, progress
from distgp.nn.model import STRUCTURE, Model
from distgp.ops.derived import Workspace
from distgp.ops.lanczos import BLOCK, Lanczos, RitzPairs
from distgp.ops.pagerank import IN_MEMORY_EDGES
from distgp.ops.saved import SavedRows, save_array
from distgp.ops.structure import MIN_EIGENVALUE, column_weights, inverses
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.saved import Structure

#: τ, as a share of the mean degree.
REGULARISATION = 0.5
#: A restart keeps this many further vectors, because the last ones that are kept converge slowest.
SPARE_VECTORS = 32
#: Each round adds this many blocks to those vectors.
STEPS = 7
#: The work ends once the vectors' `residual` is below the tolerance, and after this many rounds at the latest.
MAX_ROUNDS = 8
TOLERANCE = 0.02
#: A small graph costs little, so its rounds go on to this tolerance.
SMALL_GRAPH_TOLERANCE = 0.005


def residual(pairs: RitzPairs) -> float:
    """Return the root mean square of ‖M u − λ u‖ / ‖M u‖, with each vector u counted by its `column_weights`."""
    squares = pairs.residuals.square().sum(0)
    errors = torch.where(pairs.values > MIN_EIGENVALUE, squares / (squares + pairs.values.square()), 0)
    weights = column_weights(len(errors)).square().double()
    return float(errors @ weights / weights.sum()) ** 0.5


def _random_vectors(seed: int, graph: Graph, start: int, stop: int) -> Tensor:
    """Return a span of the first block. Isolated nodes get zeros, and so they do in all later blocks."""
    nodes = torch.arange(start, stop, device=graph.device)
    noise = keys.uniform(keys.subkey(seed, "structure"), nodes[:, None], torch.arange(BLOCK, device=graph.device))
    return (noise - 0.5) * (graph.undirected.strength[start:stop, None] > 0)


@dataclass(frozen=True)
class StructureSolver:
    """Computes a graph's structure vectors, in rounds from which an interrupted run resumes."""

    graph: Graph
    width: int
    seed: int
    #: The result is written to `folder`. Each round before the last is saved in `scratch` until the next one is.
    folder: Location
    scratch: Location

    def run(self, executor: Executor) -> Structure:
        if StructureRecord.found_in(self.folder) and self._is_own(finished := Structure.open(self.folder)):
            return finished
        self.folder.delete()
        number = max((one for one in range(MAX_ROUNDS) if StructureRecord.found_in(self._restart(one))), default=0)
        with progress("structure", MAX_ROUNDS) as update:
            while not StructureRecord.found_in(self.folder):
                number += 1
                executor.passes(partial(self._round, number), self.graph)
                self._restart(number - 1).delete()
                update(number)
            update(MAX_ROUNDS)
        return Structure.open(self.folder)

    def _is_own(self, structure: Structure) -> bool:
        return structure.record.width == self.width and structure.record.seed == self.seed

    def _restart(self, number: int) -> Location:
        """Return the folder of a round's kept vectors, whose last columns are the block to go on with."""
        return self.scratch / f"restart-{self.graph.manifest.fingerprint}-{self.width}-{self.seed}-{number}"

    def _round(self, number: int, graph: Graph) -> None:
        """Extend the last round's vectors, or random ones. Save the result, or else what the next round needs."""
        tau = REGULARISATION * float(graph.undirected.strength.double().mean()) or 1.0
        is_large = graph.manifest.edges > IN_MEMORY_EDGES
        tolerance = TOLERANCE if is_large else SMALL_GRAPH_TOLERANCE
        kept = self.width + SPARE_VECTORS
        with Workspace(graph, self._restart(number).uri) as workspace:
            lanczos = Lanczos(graph, workspace, tau, rough=is_large)
            if number == 1:
                lanczos.start(partial(_random_vectors, self.seed))
            else:
                earlier = Structure.open(self._restart(number - 1))
                lanczos.start(workspace.spans_of(SavedRows(graph, earlier)), earlier.record.eigenvalues)
            for _ in range(STEPS + math.ceil((kept - lanczos.size) / BLOCK)):
                lanczos.step()
                if is_large and lanczos.size > kept and residual(lanczos.ritz_pairs().first(self.width)) < tolerance:
                    break
            found = lanczos.ritz_pairs()
            pairs = found.first(self.width)
            dtype: Dtype
            if number == MAX_ROUNDS or residual(pairs) < tolerance:
                # Each node gets M u / λ, as a new node would from its neighbours. That is one more step at no cost.
                coefficients = torch.cat([pairs.vectors * pairs.values, pairs.residuals]) * inverses(pairs.values)
                folder, dtype = self.folder, "float16"
            else:
                pairs = found.first(kept)
                coefficients = torch.block_diag(pairs.vectors, torch.eye(BLOCK))
                folder, dtype = self._restart(number), "float32"
            record = self._record(pairs, coefficients.shape[1], dtype, tau)
            save_array(graph, folder, record, lanczos.vectors(coefficients))

    def _record(self, pairs: RitzPairs, width: int, dtype: Dtype, tau: float) -> StructureRecord:
        manifest = self.graph.manifest
        eigenvalues = pairs.values.tolist()
        fields = {"seed": self.seed, "regulariser": tau, "eigenvalues": eigenvalues, "residual": residual(pairs)}
        return StructureRecord.of(manifest, digest(manifest.fingerprint, eigenvalues), width, dtype, **fields)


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
