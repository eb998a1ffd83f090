"""The floor's vectors of nodes: unit-length features, reduced by SVD, propagated, and centred."""

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import FeatureMap, deviation, fit_wide_columns, top_directions, unit
from distgp.nn.inputs import RESTART, STEPS
from distgp.ops.derived import MappedRows
from distgp.ops.pagerank import PropagatedRows
from distgp.representation.context import ModelOnGraph
from distgp.store.feature_store import FeatureStore

#: The name of the saved array, and the prefix of its statistics.
FLOOR = "floor"
SVD_WIDTH = 100


def fit_floor(context: ModelOnGraph, steps: int = STEPS) -> Tensors:
    """Return the statistics of `floor_rows`, which are the saved ones if the model has them."""
    if steps == STEPS and (saved := context.saved_statistics(FLOOR)):
        return saved
    graph = context.graph
    mapping = {"unit": torch.ones(())}
    if graph.manifest.node_features.width > SVD_WIDTH:
        mapping |= fit_wide_columns([graph])
        mapping["basis"] = top_directions([graph], FeatureMap(mapping), SVD_WIDTH)[0]
    z = _smoothed(context, mapping, steps)
    total = graph.total(z.width, lambda _, *span: unit(z.span(*span)).sum(0))
    return mapping | {"centre": (total / graph.nodes).to(graph.device, torch.float32)}


def _smoothed(context: ModelOnGraph, state: Tensors, steps: int) -> FeatureStore:
    mapping = FeatureMap({name: tensor.cpu() for name, tensor in state.items() if name != "centre"})
    x = mapping.lazy_rows(context.graph)
    z = PropagatedRows(context.graph, x, steps, RESTART, rough=context.is_rough) if steps else x
    return context.keep(z.named(f"{FLOOR}_far") if steps == STEPS else z)


def floor_rows(context: ModelOnGraph, state: Tensors, steps: int = STEPS) -> FeatureStore:
    """Return every node's vector of length 1, after this many steps of propagation."""
    z = _smoothed(context, state, steps)
    centre = state["centre"]

    def centred(rows: Tensor) -> Tensor:
        return unit(deviation(unit(rows), centre))

    rows = MappedRows(context.graph, [FLOOR, centre.tolist()], z.width, centred, z)
    return context.keep(rows.named(FLOOR)) if context.saves and steps == STEPS else rows
