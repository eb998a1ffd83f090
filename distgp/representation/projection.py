"""One joint projection of a node's linear vectors, so that one saved row and one product score it in all views."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from distgp.io.tensors import fingerprint
from distgp.ops.derived import NodeRows
from distgp.ops.products import linear
from distgp.representation.statistics import Projection, Rows, Statistics, Vectors
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.tasks.items import Items

#: The name of the saved array, and of the statistic that holds the weight of each projected vector.
VIEWS = "views"
#: Before the projection, vectors are scaled by their prior to this power. Labels may overrule the prior, so the power
#: is low.
PRIOR_POWER = 0.25
#: The projection has no more directions than it needs to keep this share of the vectors' squared length.
KEPT_SHARE = 0.995


def projected(statistics: Statistics, vectors: Sequence[Vectors], width: int) -> list[Vectors]:
    """Return the vectors, with the linear ones restored from at most `width` principal components of them all.

    Vectors that the saved statistics do not know, such as a user's own, stay as they are.
    """
    if VIEWS not in statistics.state:
        _fit(statistics, [one for one in vectors if one.suits == "linear" and one.prior], width)
    members = [one for one in vectors if f"{one.name}.projection" in statistics.state]
    bases = [statistics.state[f"{one.name}.projection"].float() for one in members]
    weights = statistics.state[VIEWS]
    basis = torch.cat([weight * basis for weight, basis in zip(weights, bases, strict=True)]).T.contiguous()

    def components(_: Graph, nodes: Tensor) -> Tensor:
        return linear(_side_by_side(members, Items("node", nodes.cpu().numpy())), basis)

    context = statistics.context
    array = NodeRows(context.graph, [VIEWS, fingerprint({VIEWS: basis})], len(basis), components).named(VIEWS)
    joint = _remembering(context.keep(array, half=True), context.graph, context.device)
    restored = {
        one.name: _restored(one, Projection(joint, basis.T / weight))
        for one, basis, weight in zip(members, bases, weights, strict=True)
    }
    return [restored.get(one.name, one) for one in vectors]


def _side_by_side(vectors: Sequence[Vectors], items: Items) -> Tensor:
    return torch.cat([one.rows(items) for one in vectors], 1)


def _fit(statistics: Statistics, vectors: Sequence[Vectors], width: int) -> None:
    """Add the vectors' weights to the statistics, and each one's [its width, components] rows of the basis."""
    weights = statistics.fitted(VIEWS, lambda: torch.tensor([one.prior**PRIOR_POWER for one in vectors]))
    blocks = [weight * one.rows(statistics.sample) for weight, one in zip(weights, vectors, strict=True)]
    rows = torch.cat(blocks, 1)
    energies, directions = torch.linalg.eigh((rows.T @ rows).double())
    needed = int((energies.flip(0).cumsum(0) < KEPT_SHARE * energies.sum()).sum()) + 1
    basis = directions.flip(1)[:, : min(width, needed)].half()
    for one, own in zip(vectors, basis.split([block.shape[1] for block in blocks]), strict=True):
        statistics.fitted(f"{one.name}.projection", own.contiguous)


def _remembering(array: FeatureStore, graph: Graph, device: torch.device) -> Rows:
    """Return the function that reads an array's rows. It keeps the latest, which all views ask for in turn."""
    latest: list[tuple[Items, Tensor]] = []

    def rows(items: Items) -> Tensor:
        if not (latest and latest[0][0].same_as(items)):
            latest[:] = [(items, array.take(items.tensor.to(graph.device)).to(device))]
        return latest[0][1]

    return rows


def _restored(vectors: Vectors, projection: Projection) -> Vectors:
    return replace(vectors, rows=lambda items: projection.rows(items) @ projection.restore, projection=projection)
