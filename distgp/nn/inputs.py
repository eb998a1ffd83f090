"""The encoder's input: a store's mapped features, either alone or prepared as the floor prepares them.

With the inputs in `FLOOR_INPUTS`, an encoder that only passes its input on is already as good as the floor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from distgp.formats.records import Inputs
from distgp.io.tensors import Tensors, fingerprint
from distgp.nn.features import FeatureMap, deviation, fit_feature_map, unit
from distgp.nn.smoothness import trust_in_neighbours
from distgp.ops.derived import Keep, LazyRows, MappedRows
from distgp.ops.pagerank import PropagatedRows, propagate_block
from distgp.sampling import keys
from distgp.sampling.batches import Block, to_device
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore

FLOOR_INPUTS = ("propagated", "counts")
#: The steps and the restart probability of the floor's personalised PageRank.
STEPS = 10
RESTART = 0.1
#: The one-hot degree has a column for each degree up to this, which higher degrees share.
MAX_DEGREE = 10
DEGREE_COLUMNS = MAX_DEGREE + 3
#: Statistics come from at most this many nodes of each store.
SAMPLE = 8192
#: Rows of at most this many columns keep their length, which carries too much of their meaning to be dropped.
NARROW = 16
#: The length of the scaled features beside the floor's unit vector. It is enough to help where columns' units differ.
SCALED_LENGTH = 0.7
PROPAGATION_TENSORS = ("centre", "own_centre", "own_weight", "gain", "floor_centre")
UNIT_ROWS = FeatureMap({"unit": torch.ones(())})

#: Each graph, with the nodes that its statistics come from.
Samples = Sequence[tuple[Graph, Tensor]]


def _degree_columns(degree: Tensor) -> Tensor:
    """Return [n, DEGREE_COLUMNS] columns for these degrees: a one, the log degree, and the one-hot degree."""
    degree = degree.long()
    return torch.column_stack(
        [torch.ones_like(degree), degree.log1p(), one_hot(degree.clamp(max=MAX_DEGREE), MAX_DEGREE + 1)]
    )


def _direction(rows: Tensor) -> Tensor:
    return rows if rows.shape[1] <= NARROW else unit(rows)


def _centred(rows: Tensor, centre: Tensor) -> Tensor:
    return _direction(deviation(_direction(rows), centre))


def _mixed(x: Tensor, z: Tensor, fitted: Tensors) -> Tensor:
    return _direction(_centred(z, fitted["centre"]) + fitted["own_weight"] * _centred(x, fitted["own_centre"]))


def _propagated(graph: Graph, x: FeatureStore, keep: Keep = LazyRows.stored, name: str = "") -> FeatureStore:
    return keep(PropagatedRows(graph, x, STEPS, RESTART).named(name))


@dataclass(frozen=True)
class InputMap:
    """The map from a store to the encoder's input. `features` maps each row x, and `kind` says what follows.

    - `propagated`: gain · (z + own_weight · x), where z is x after personalised PageRank, and both are centred. With
      a `floor_centre`, the floor's vector stands before that, because scaling the columns can lose what it sees.
    - `counts`: the node's degree columns, then x. Summed over a graph, these are what the floor counts.
    """

    kind: Inputs
    #: The tensors of `features`, and any of `PROPAGATION_TENSORS`.
    tensors: Tensors

    @cached_property
    def features(self) -> FeatureMap:
        return FeatureMap({name: tensor for name, tensor in self.tensors.items() if name not in PROPAGATION_TENSORS})

    def width(self, width_in: int) -> int:
        extra = DEGREE_COLUMNS if self.kind == "counts" else len(self.tensors.get("floor_centre", ()))
        return extra + self.features.width(width_in)

    def rows(self, graph: Graph, keep: Keep = LazyRows.stored) -> FeatureStore:
        """Return the [nodes, width] inputs of a whole store."""
        x = self.features.rows(graph, keep, "mapped")
        if self.kind == "propagated":
            arrays = [x, _propagated(graph, x, keep, "mapped_far")]
            if "floor_centre" in self.tensors:
                arrays.append(_propagated(graph, UNIT_ROWS.lazy_rows(graph), keep, "unit_far"))
            recipe = ["propagated inputs", fingerprint(self.tensors)]
            width = self.width(graph.manifest.node_features.width)
            return keep(MappedRows(graph, recipe, width, self._joined, *arrays).named("inputs"))
        if self.kind != "counts":
            return x

        def counts(graph: Graph, start: int, stop: int) -> Tensor:
            return torch.cat([_degree_columns(graph.topology.degree[start:stop]), x.span(start, stop)], 1)

        return graph.derive(["count inputs", x.fingerprint], DEGREE_COLUMNS + x.width, counts)

    def on_block(self, raw: Tensor, block: Block) -> Tensor:
        """Return the [nodes, width] inputs of a graph in memory, from its raw features and its edges."""
        x = self.features(raw)
        if self.kind == "propagated":
            sources = [x, UNIT_ROWS(raw)] if "floor_centre" in self.tensors else [x]
            return self._joined(x, *(propagate_block(rows, block, STEPS, RESTART) for rows in sources))
        if self.kind == "counts":
            return torch.cat([_degree_columns(block.pattern.ptr.diff()), x], 1)
        return x

    def _joined(self, x: Tensor, z: Tensor, floor: Tensor | None = None) -> Tensor:
        """Return the "propagated" inputs, scaled to entries of about 1.

        Args:
            x: [n, width] the mapped features.
            z: [n, width] the mapped features after propagation.
            floor: [n, width] the unit-length raw features after propagation, if the map has a `floor_centre`.
        """
        fitted = to_device(self.tensors, x.device)
        mixed = fitted["gain"] * _mixed(x, z, fitted)
        if floor is None:
            return mixed * mixed.shape[1] ** 0.5
        joined = torch.cat([unit(deviation(unit(floor), fitted["floor_centre"])), SCALED_LENGTH * mixed], 1)
        return joined * (joined.shape[1] / (1 + SCALED_LENGTH**2)) ** 0.5


def fit_input_map(graphs: Sequence[Graph], width: int | None, kind: Inputs) -> InputMap:
    """Fit one input map for graphs with the same features. With a `width`, the features are projected to it."""
    if kind == "counts":
        return InputMap(kind, fit_feature_map(graphs, width, "uncentred").tensors)
    if kind != "propagated":
        return InputMap(kind, fit_feature_map(graphs, width, kind).tensors)
    # A code of the degree is no table of attributes: standardising it would stress the rarest degrees.
    has_features = graphs[0].manifest.node_features.origin != "degree"
    features = fit_feature_map(graphs, width, "scaled" if has_features else "raw")
    samples = [(graph, _sample_nodes(graph)) for graph in graphs]
    tensors = features.tensors | _fit_mixing(samples, features)
    if has_features and width is None:  # projected rows already have unit length, as the floor's do
        floor = _take(samples, lambda graph: _propagated(graph, UNIT_ROWS.lazy_rows(graph)))
        tensors["floor_centre"] = unit(floor).mean(0)
    return InputMap(kind, tensors)


def _sample_nodes(graph: Graph) -> Tensor:
    return torch.randperm(graph.nodes, generator=keys.generator("input sample"))[:SAMPLE].to(graph.device)


def _take(samples: Samples, rows_of: Callable[[Graph], FeatureStore]) -> Tensor:
    return torch.cat([rows_of(graph).take(nodes).cpu() for graph, nodes in samples])


def _fit_mixing(samples: Samples, features: FeatureMap) -> Tensors:
    """Fit the mix of own and propagated features, in which the own ones count more where linked nodes are unlike.

    Their weight is squared, which leaves doubtful cases near the floor.
    """
    x = _take(samples, features.rows)
    z = _take(samples, lambda graph: _propagated(graph, features.rows(graph)))
    trust = [trust_in_neighbours(graph, features.rows(graph), nodes).cpu() for graph, nodes in samples]
    fitted = {
        "centre": _direction(z).mean(0),
        "own_centre": _direction(x).mean(0),
        "own_weight": (1 - torch.stack(trust).mean()).square(),
    }
    length = _mixed(x, z, fitted).square().sum(1).mean().sqrt()
    return fitted | {"gain": torch.where(length > 0, 1 / length, 1)}
