"""The views of a node."""

from functools import cached_property

import torch
from torch import Tensor

from distgp.io.tensors import fingerprint, prefixed, under
from distgp.nn.features import DEFAULT_WIDTH, FeatureMap, deviation, fit_feature_map, unit
from distgp.nn.inference import embed_alone
from distgp.nn.inputs import NARROW
from distgp.nn.smoothness import sample_edges, shared_directions, trust_in_neighbours
from distgp.ops.derived import LazyRows, MappedRows, neighbour_means
from distgp.ops.pagerank import PropagatedRows
from distgp.representation.structure import structure_rows
from distgp.store.feature_store import FeatureStore
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.labels import PropagatedLabels
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.auto.views.nearby import NearbyPositives
from distgp.tuning.methods.auto.views.survey import Survey, Vectors, gaussian
from distgp.tuning.methods.auto.views.trees import BoostedTrees
from distgp.tuning.propagation import LabelPropagator

#: Steps and restart of personalised PageRank, for a node's wider and its nearer surroundings.
FAR = (10, 0.1)
NEAR = (2, 0.2)
#: Dimensions that are kept of the kernels on degrees, and on tabular features.
DEGREE_WIDTH = 12
TABLE_WIDTH = 64
#: Equal directions can be this far apart once they are rounded to float16.
HALF_ROUNDING = torch.finfo(torch.float16).eps

#: Each family's prior: where linked nodes have like features, where they do not, and where there are no features.
PRIORS = {
    "own": (0.03, 0.70, 0.0),
    "neighbours": (0.02, 0.12, 0.0),
    "neighbourhood": (0.47, 0.05, 0.0),
    "embedding": (0.36, 0.03, 0.05),
    "structure": (0.06, 0.04, 0.57),
    "labels": (0.04, 0.03, 0.23),
    "degree": (0.02, 0.03, 0.15),
    "trees": (0.20, 0.50, 0.0),
}


def _spectral_weights(eigenvalues: Tensor) -> dict[str, Tensor]:
    """For each scale, the weights of the structure vectors' columns. Few large communities need steep ones."""
    rank = torch.arange(len(eigenvalues)) + 4.0  # so that the first few count alike
    second = eigenvalues[:2].min().clamp(min=1e-6)  # the first belongs to the degree, and may stand far above the rest
    return {
        "structure_fine": rank**-0.4,
        "structure": rank**-0.75,
        "structure_coarse": torch.exp(8 * ((eigenvalues / second).clamp(max=1) - 1)),
    }


class NodeViews:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.context = survey.context
        self.graph = survey.graph
        self.has_features = self.graph.manifest.node_features.origin != "degree"
        self.far = FAR
        #: Whether the features are a few columns that each mean something, and not words or an embedding.
        self.tabular = self.has_features and self.graph.features.width <= DEFAULT_WIDTH // 2

    def all(self) -> list[View]:
        views = [*self._features(), *self._embeddings(), *self._degrees()]
        if self.survey.same_store and self.graph.manifest.edges:
            views += self._structure()
            propagator = LabelPropagator(self.graph)
            views.append(PropagatedLabels("labels", self._prior("labels"), False, propagator, self.has_features))
            views.append(NearbyPositives("labels_nearby", self._prior("labels"), False, self.graph))
        return views

    def notes(self) -> list[str]:
        if not self.has_features:
            return ["The nodes have no features, so auto starts from the graph's structure."]
        if self._trust_in_neighbours > 0.5:
            return ["Linked nodes have like features, so auto starts from the neighbourhood."]
        return ["Linked nodes do not have like features, so auto starts from each node's own features."]

    def _prior(self, family: str) -> float:
        if_alike, if_unlike, if_featureless = PRIORS[family]
        if not self.has_features:
            return if_featureless
        return if_unlike + self._trust_in_neighbours * (if_alike - if_unlike)

    @cached_property
    def _trust_in_neighbours(self) -> float:
        return float(self.survey.fitted("trust", lambda: trust_in_neighbours(self.graph, self._x, self._nodes)))

    @cached_property
    def _nodes(self) -> Tensor:
        return self.survey.sample.to(self.graph.device)

    @cached_property
    def _x(self) -> FeatureStore:
        """The model's inputs, unless they are unscaled or too wide for a covariance matrix."""
        record = self.context.model.record
        if not record.layout and record.inputs == "scaled" and record.width_in <= 4 * DEFAULT_WIDTH:
            return self.context.sampler.x
        state = self.survey.state
        if not under("features", state):
            width = DEFAULT_WIDTH if self.graph.features.width > DEFAULT_WIDTH else None
            state |= prefixed("features", fit_feature_map([self.graph], width).tensors)
        return FeatureMap({name: tensor.cpu() for name, tensor in under("features", state).items()}).rows(
            self.graph, self.context.keep
        )

    def rows_of(self, *arrays: FeatureStore) -> Vectors:
        """The arrays' rows, side by side."""

        def rows(nodes: Tensor) -> Tensor:
            found = [array.take(nodes.to(self.graph.device)) for array in arrays]
            return (found[0] if len(found) == 1 else torch.cat(found, 1)).to(self.context.device)

        return rows

    def centred(self, name: str, rows: LazyRows) -> Vectors:
        """`Survey.centred`. That reads only the directions of wide rows, so only those are kept, in 16 bits."""
        if rows.width <= NARROW:
            return self.survey.centred(name, self.rows_of(self.context.keep(rows)))
        directions = MappedRows(self.graph, "directions", rows.width, lambda z: unit(z).half(), rows)
        return self.survey.centred(name, self.rows_of(self.context.keep(directions, half=True)), HALF_ROUNDING)

    def view(self, name: str, prior: float, rows: LazyRows, portable: bool = True) -> View:
        return LinearView(name, prior, portable, self.centred(name, rows))

    def _features(self) -> list[View]:
        if not self.has_features:
            return []
        graph = self.graph
        x = self._x

        def fit() -> Tensor:
            own, linked = sample_edges(graph, self._nodes)
            return shared_directions(x.take(self._nodes)[own], x.take(linked))

        shared = self.survey.fitted("shared", fit)
        recipe = ["shared directions", fingerprint({"shared": shared})]
        filtered = MappedRows(graph, recipe, x.width, lambda rows: rows @ shared.to(rows.device), x)
        far = PropagatedRows(graph, filtered, *FAR, undirected=True)
        near = PropagatedRows(graph, filtered, *NEAR, undirected=True)
        views = [
            LinearView("own", self._prior("own"), True, self.survey.centred("own", self.rows_of(x))),
            self.view("neighbours", self._prior("neighbours"), neighbour_means(graph, x)),
            self.view("neighbourhood", 0.7 * self._prior("neighbourhood"), far),
            self.view("neighbourhood_near", 0.3 * self._prior("neighbourhood"), near),
        ]
        if not self.tabular:
            return views
        own = self.survey.standardised("table", self.rows_of(x))
        curved = self.survey.kernel_features("table", own, gaussian, TABLE_WIDTH)
        views[0].prior /= 2
        around = self.context.keep(neighbour_means(graph, x))
        columns = self.rows_of(x, around, self.context.keep(neighbour_means(graph, around)), *self._log_degrees)
        return [
            *views,
            LinearView("own_kernel", views[0].prior, True, curved),
            BoostedTrees("trees", self._prior("trees"), True, columns),
        ]

    def _embeddings(self) -> list[View]:
        """The encoder's output, propagated. That of an encoder which has learned to read nodes alone is taken so."""
        context = self.context
        record = context.model.record
        if record.layout or not (self.has_features or record.schedule.get("steps")):
            return []
        if record.options.get("root_alone"):
            h: FeatureStore = embed_alone(self.graph, context.encoder, context.sampler.x)
        else:
            h = context.embeddings
        return [self.view("embedding", self._prior("embedding"), self._smoothed("embedded", h, torch.ones(1)))]

    def _smoothed(self, name: str, rows: FeatureStore, weights: Tensor) -> LazyRows:
        """Weigh the columns, bring every row to length 1, so that each has the same say, centre and propagate."""
        device = self.context.device
        mean = self.survey.fitted(name, lambda: unit(rows.take(self._nodes) * weights.to(self.graph.device)).mean(0))
        recipe = ["centred", fingerprint({"weights": weights, "mean": mean})]

        def centred(block: Tensor) -> Tensor:
            block = block.to(device)
            return unit(deviation(unit(block * weights.to(device)), mean)) * block.any(1, keepdim=True)

        directions = MappedRows(self.graph, recipe, rows.width, centred, rows)
        return PropagatedRows(self.graph, directions, *self.far, undirected=True, half=rows.width > NARROW)

    def _structure(self) -> list[View]:
        structure = self.context.model.structure_for(self.graph.manifest)
        if structure is None:
            return []
        rows = structure_rows(self.graph, structure)
        scales = _spectral_weights(torch.tensor(structure.record.eigenvalues))
        prior = self._prior("structure") / len(scales)
        return [self.view(name, prior, self._smoothed(name, rows, weights), False) for name, weights in scales.items()]

    @cached_property
    def _log_degrees(self) -> tuple[FeatureStore, FeatureStore]:
        """A node's own, and the mean of its neighbours'."""
        own = self.graph.derive(
            "log degree", 1, lambda graph, *span: graph.undirected.degree[slice(*span), None].log1p()
        )
        return own, self.context.keep(neighbour_means(self.graph, own))

    def _degrees(self) -> list[View]:
        views: list[View] = []
        for name, share, columns in (("degree", 2 / 3, 1), ("degree_around", 1 / 3, 2)):
            degrees = self.survey.standardised(name, self.rows_of(*self._log_degrees[:columns]))
            vectors = self.survey.kernel_features(name, degrees, gaussian, DEGREE_WIDTH * columns)
            views.append(LinearView(name, share * self._prior("degree"), True, vectors))
        return views
