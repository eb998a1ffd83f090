"""The encoder's input: a store's mapped features, either alone or prepared as the floor prepares them.

With the inputs in `FLOOR_INPUTS`, an encoder that only passes its input on is already as good as the floor. Where
features are missing or weak, structure vectors are added to any of these inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from distgp.formats.records import Inputs
from distgp.io.tensors import Tensors, fingerprint
from distgp.nn.features import FeatureMap, deviation, fit_feature_map, unit
from distgp.nn.smoothness import linked_rows, shared_directions, trust_in_neighbours
from distgp.ops.derived import Keep, LazyRows, MappedRows
from distgp.ops.pagerank import PropagatedRows, propagate_block
from distgp.ops.standardising import inverse_spread
from distgp.ops.structure import column_weights, structure_rows
from distgp.sampling import keys
from distgp.sampling.batches import Block, to_device
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.saved import Structure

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
PROPAGATION_TENSORS = ("centre", "own_centre", "own_weight", "gain", "floor_centre", "shared")
STRUCTURE_TENSORS = ("structure_weights", "feature_gain")
#: The length of the degree's code, and of weak features, beside structure vectors that have length 1 before they are
#: propagated. Propagation shortens those where a node is in no clear community, and the features then count more.
DEGREE_LENGTH = 0.14
WEAK_LENGTH = 0.3
#: The weights of the structure vectors fall by this power of their rank.
STRUCTURE_POWER = 0.6
#: Features are weak if they have at most this many columns, or if `trust_in_neighbours` is below this.
FEW_COLUMNS = 4
MIN_TRUST = 0.05
#: A graph with fewer nodes for each structure vector is too small for them to add anything to weak features.
MIN_NODES_PER_VECTOR = 8
UNIT_ROWS = FeatureMap({"unit": torch.ones(())})

#: Each graph, with the nodes that its statistics come from.
Samples = Sequence[tuple[Graph, Tensor]]
RowsOf = Callable[[Graph], FeatureStore]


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
    z = z @ fitted["shared"] if "shared" in fitted else z
    return _direction(_centred(z, fitted["centre"]) + fitted["own_weight"] * _centred(x, fitted["own_centre"]))


def _mapped(features: FeatureMap, keep: Keep, graph: Graph) -> FeatureStore:
    return features.rows(graph, keep, "mapped")


def _propagated(graph: Graph, x: FeatureStore, keep: Keep, name: str) -> FeatureStore:
    return keep(PropagatedRows(graph, x, STEPS, RESTART).named(name))


@dataclass(frozen=True)
class InputMap:
    """The map from a store to the encoder's input. `features` maps each row x, and `kind` says what follows.

    - `propagated`: gain · (z + own_weight · x), where z is x after personalised PageRank, and both are centred. With
      a `floor_centre`, the floor's vector stands before that, because scaling the columns can lose what it sees.
      With `shared`, z is first stretched along the directions that linked nodes have in common.
    - `counts`: the node's degree columns, then x. Summed over a graph, these are what the floor counts.

    With `structure_weights`, the propagated structure vectors are added to that. Their first column goes to the last
    place, so that they overlap only the features' padding and their weakest components.
    """

    kind: Inputs
    #: The tensors of `features`, and any of `PROPAGATION_TENSORS` and `STRUCTURE_TENSORS`.
    tensors: Tensors

    @cached_property
    def features(self) -> FeatureMap:
        others = PROPAGATION_TENSORS + STRUCTURE_TENSORS
        return FeatureMap({name: tensor for name, tensor in self.tensors.items() if name not in others})

    @property
    def structure_width(self) -> int:
        """The number of structure vectors that it reads."""
        return len(self.tensors.get("structure_weights", ()))

    def width(self, width_in: int) -> int:
        return max(self._feature_width(width_in), self.structure_width)

    def _feature_width(self, width_in: int) -> int:
        extra = DEGREE_COLUMNS if self.kind == "counts" else len(self.tensors.get("floor_centre", ()))
        return extra + self.features.width(width_in)

    def rows(self, graph: Graph, keep: Keep = LazyRows.stored, structure: Structure | None = None) -> FeatureStore:
        """Return the [nodes, width] inputs of a whole store. Only a collection may lack a `structure` that is read."""
        x = self._feature_rows(graph, keep)
        if not self.structure_width:
            return x
        arrays = [x]
        if structure:
            weights = self.tensors["structure_weights"]
            recipe = ["weighted structure", weights.tolist()]
            weighted = MappedRows(graph, recipe, len(weights), self._weighted, structure_rows(graph, structure))
            far = PropagatedRows(graph, weighted, STEPS, RESTART, rough=True)
            arrays.append(keep(far.named("structure_far")))
        recipe = ["inputs with structure", fingerprint(self.tensors)]
        width = max(x.width, self.structure_width)
        return keep(MappedRows(graph, recipe, width, self._with_structure, *arrays).named("inputs_with_structure"))

    def _feature_rows(self, graph: Graph, keep: Keep) -> FeatureStore:
        x = _mapped(self.features, keep, graph)
        if self.kind == "propagated":
            arrays = [x, _propagated(graph, x, keep, "mapped_far")]
            if "floor_centre" in self.tensors:
                arrays.append(_propagated(graph, UNIT_ROWS.lazy_rows(graph), keep, "unit_far"))
            recipe = ["propagated inputs", fingerprint(self.tensors)]
            width = self._feature_width(graph.manifest.node_features.width)
            rows = MappedRows(graph, recipe, width, self._joined, *arrays)
            return rows if self.structure_width else keep(rows.named("inputs"))
        if self.kind != "counts":
            return x

        def counts(graph: Graph, start: int, stop: int) -> Tensor:
            return torch.cat([_degree_columns(graph.topology.degree[start:stop]), x.span(start, stop)], 1)

        return graph.derive(["count inputs", x.fingerprint], DEGREE_COLUMNS + x.width, counts)

    def on_block(self, raw: Tensor, block: Block, structure: Tensor | None = None) -> Tensor:
        """Return the [nodes, width] inputs of a graph in memory, from its raw features, edges and structure vectors."""
        x = self.features(raw)
        if self.kind == "propagated":
            sources = [x, UNIT_ROWS(raw)] if "floor_centre" in self.tensors else [x]
            x = self._joined(x, *(propagate_block(rows, block, STEPS, RESTART) for rows in sources))
        if self.kind == "counts":
            x = torch.cat([_degree_columns(block.pattern.ptr.diff()), x], 1)
        if not self.structure_width:
            return x
        far = None if structure is None else propagate_block(self._weighted(structure), block, STEPS, RESTART)
        return self._with_structure(x, far)

    def _weighted(self, structure: Tensor) -> Tensor:
        return unit(structure[:, : self.structure_width] * self.tensors["structure_weights"].to(structure.device))

    def _with_structure(self, x: Tensor, far: Tensor | None = None) -> Tensor:
        """Return the inputs, from those of the features and the propagated `_weighted` structure vectors, if any."""
        fitted = to_device(self.tensors, x.device)
        width = max(x.shape[1], self.structure_width)
        x = pad(x * fitted["feature_gain"], (0, width - x.shape[1]))
        if far is not None:
            x = x + pad(far, (0, width - far.shape[1])).flip(1)
        return unit(x) * width**0.5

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


def fit_input_map(
    graphs: Sequence[Graph],
    width: int | None,
    kind: Inputs,
    structure: int | None = None,
    if_weak: bool = False,
    keep: Keep = LazyRows.stored,
) -> InputMap:
    """Fit one input map for graphs with the same features.

    Args:
        graphs: The graphs.
        width: The width to which the features are projected, if any.
        kind: The form of the input.
        structure: How many structure vectors join the input of single graphs without features.
        if_weak: Whether they also join features that are weak.
        keep: How the arrays that are computed on the way are kept. The map's `rows` read the same ones.
    """
    mapping = _fit_features(graphs, width, kind, keep)
    single_graphs = [graph for graph in graphs if graph.manifest.edges and not graph.graphs]
    if not (structure and single_graphs):
        return mapping
    samples = [(graph, _sample_nodes(graph)) for graph in single_graphs]
    features = graphs[0].manifest.node_features
    if features.origin == "degree":
        length = DEGREE_LENGTH
    elif if_weak and _are_weak(samples, partial(_mapped, mapping.features, keep), structure):
        length = WEAK_LENGTH
    else:
        return mapping
    x = _take(samples, partial(mapping.rows, keep=keep))
    tensors = {
        "structure_weights": column_weights(structure, STRUCTURE_POWER),
        "feature_gain": length * inverse_spread(x.square().sum(1).mean().sqrt()),
    }
    return InputMap(kind, mapping.tensors | tensors)


def _are_weak(samples: Samples, features: RowsOf, structure: int) -> bool:
    """Return whether the features say so little of the graphs that this many structure vectors should join them."""
    manifests = [graph.manifest for graph, _ in samples]
    if any(manifest.nodes < MIN_NODES_PER_VECTOR * structure for manifest in manifests):
        return False
    return manifests[0].node_features.width <= FEW_COLUMNS or bool(_trust(samples, features) < MIN_TRUST)


def _fit_features(graphs: Sequence[Graph], width: int | None, kind: Inputs, keep: Keep) -> InputMap:
    if kind == "counts":
        return InputMap(kind, fit_feature_map(graphs, width, "uncentred").tensors)
    if kind != "propagated":
        return InputMap(kind, fit_feature_map(graphs, width, kind).tensors)
    # A code of the degree is no table of attributes: standardising it would stress the rarest degrees.
    has_features = graphs[0].manifest.node_features.origin != "degree"
    features = fit_feature_map(graphs, width, "scaled" if has_features else "raw")
    samples = [(graph, _sample_nodes(graph)) for graph in graphs]
    is_projected = has_features and width is not None and width < graphs[0].manifest.node_features.width
    tensors = features.tensors | _fit_mixing(samples, partial(_mapped, features, keep), is_projected, keep)
    if has_features and width is None:  # projected rows already have unit length, as the floor's do
        floor = _take(samples, lambda graph: _propagated(graph, UNIT_ROWS.lazy_rows(graph), keep, "unit_far"))
        tensors["floor_centre"] = unit(floor).mean(0)
    return InputMap(kind, tensors)


def _sample_nodes(graph: Graph) -> Tensor:
    return torch.randperm(graph.nodes, generator=keys.generator("input sample"))[:SAMPLE].to(graph.device)


def _take(samples: Samples, rows_of: RowsOf) -> Tensor:
    return torch.cat([rows_of(graph).take(nodes).cpu() for graph, nodes in samples])


def _trust(samples: Samples, features: RowsOf) -> Tensor:
    trust = [trust_in_neighbours(graph, features(graph), nodes).cpu() for graph, nodes in samples]
    return torch.stack(trust).mean()


def _fit_mixing(samples: Samples, features: RowsOf, is_projected: bool, keep: Keep) -> Tensors:
    """Fit the mix of own and propagated features, in which the own ones count more where linked nodes are unlike.

    Their weight is squared, which leaves doubtful cases near the floor.
    """
    x = _take(samples, features)
    z = _take(samples, lambda graph: _propagated(graph, features(graph), keep, "mapped_far"))
    trust = _trust(samples, features)
    fitted = {"shared": _fit_shared(samples, features, trust)} if is_projected else {}
    fitted |= {
        "centre": _direction(z @ fitted["shared"] if fitted else z).mean(0),
        "own_centre": _direction(x).mean(0),
        "own_weight": (1 - trust).square(),
    }
    length = _mixed(x, z, fitted).square().sum(1).mean().sqrt()
    return fitted | {"gain": torch.where(length > 0, 1 / length, 1)}


def _fit_shared(samples: Samples, features: RowsOf, power: Tensor) -> Tensor:
    """Return a [width, width] map that stretches like `shared_directions` to this power, but rotates nothing."""
    ends = [torch.stack(linked_rows(graph, features(graph), nodes)).cpu() for graph, nodes in samples]
    directions, stretch, _ = torch.linalg.svd(shared_directions(*torch.cat(ends, 1)))
    return directions * (stretch / stretch[0]) ** power @ directions.T
