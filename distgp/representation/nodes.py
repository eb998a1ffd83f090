"""The vectors of a node that come from the whole graph, and so cannot use times."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distgp.io.tensors import fingerprint, prefixed, under
from distgp.nn.features import DEFAULT_WIDTH, FeatureMap, fit_feature_map, unit
from distgp.nn.inference import embed_alone
from distgp.nn.inputs import NARROW
from distgp.nn.smoothness import linked_rows, shared_directions, trust_in_neighbours, trust_in_peers
from distgp.ops.derived import LazyRows, MappedRows, NodeRows, neighbour_means
from distgp.ops.pagerank import PropagatedRows
from distgp.ops.structure import column_weights, structure_rows
from distgp.representation.statistics import HALF_ROUNDING, Rows, Statistics, Vectors, centred_directions, gaussian
from distgp.representation.summaries import Summariser
from distgp.sampling.batches import to_device
from distgp.sampling.graph import Graph
from distgp.sampling.relational import hops, paths_from
from distgp.store.feature_store import FeatureStore
from distgp.store.reader import NodeTypeIndex
from distgp.tasks.items import Items

#: The steps and the restart of personalised PageRank, for a node's wider and for its nearer surroundings.
FAR = (10, 0.1)
NEAR = (2, 0.2)
#: The dimensions that are kept of the kernels on degrees and on tabular features.
DEGREE_WIDTH = 12
TABLE_WIDTH = 64
#: A walk to a peer goes on along this many links at each hop, which are drawn from at most this many.
BRANCHES, CHOICES = 2, 64
#: Each family's prior: where linked nodes have similar features, where they do not, and where there are no features.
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


class Nodes:
    """What all vectors of nodes are built from, in a graph with one type of node."""

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics
        self.context = statistics.context
        self.graph = self.context.graph
        self.sample = statistics.sample.tensor.to(self.graph.device)
        self.has_features = self.graph.manifest.node_features.origin != "degree"
        #: Whether the features are columns that each mean something. Wider ones are words or an embedding.
        self.has_table = self.has_features and self.graph.manifest.node_features.width <= DEFAULT_WIDTH // 2
        self.far = FAR
        self.near = NEAR

    @cached_property
    def x(self) -> FeatureStore:
        """The nodes' features as the model maps them, unless they are then unscaled or too wide for a covariance."""
        record = self.context.model.record
        mapping = self.context.model.feature_map(self.graph.manifest.node_features)
        if mapping and not record.layout and record.inputs == "scaled" and record.width_in <= 4 * DEFAULT_WIDTH:
            return mapping.rows(self.graph, self.context.keep, "mapped")
        state = self.statistics.state
        name = f"{self.statistics.prefix}features"
        if not under(name, state):
            width = DEFAULT_WIDTH if self.graph.manifest.node_features.width > DEFAULT_WIDTH else None
            state |= prefixed(name, fit_feature_map([self.graph], width).tensors)
        mapping = FeatureMap(to_device(under(name, state), torch.device("cpu")))
        return mapping.rows(self.graph, self.context.keep, "features")

    @cached_property
    def log_degrees(self) -> tuple[FeatureStore, FeatureStore]:
        """The log of each node's degree, and the mean of that over its neighbours."""

        def log_degree(graph: Graph, nodes: Tensor) -> Tensor:
            return graph.undirected.degree[nodes, None].log1p()

        own = self.context.keep(NodeRows(self.graph, "log degree", 1, log_degree).named("degree"))
        return own, self.context.keep(neighbour_means(self.graph, own).named("degree_around"))

    @cached_property
    def trust(self) -> float:
        """How far linked nodes have similar features, from 0 to 1."""
        return float(self.statistics.fitted("trust", self._measure_trust))

    def _measure_trust(self) -> Tensor:
        return trust_in_neighbours(self.graph, self.x, self.sample)

    def linked_features(self) -> tuple[Tensor, Tensor]:
        """Return the [n, width] features at one end, and those at the other end, of a sample of edges."""
        return linked_rows(self.graph, self.x, self.sample)

    def prior(self, family: str) -> float:
        """Return the weight that a family of `PRIORS` has on this graph before any label is seen."""
        if_alike, if_unlike, if_featureless = PRIORS[family]
        return if_unlike + self.trust * (if_alike - if_unlike) if self.has_features else if_featureless

    def notes(self) -> list[str]:
        """Return what the user is told of the priors."""
        if not self.has_features:
            return ["The nodes have no features, so auto starts from the graph's structure."]
        if self.trust > 0.5:
            return ["Linked nodes have similar features, so auto starts from the neighbourhood."]
        return ["Linked nodes do not have similar features, so auto starts from each node's own features."]

    def rows_of(self, *arrays: FeatureStore) -> Rows:
        """Return the function that gives some nodes' rows of these arrays, side by side."""

        def rows(nodes: Items) -> Tensor:
            found = [array.take(nodes.tensor.to(self.graph.device)) for array in arrays]
            return (found[0] if len(found) == 1 else torch.cat(found, 1)).to(self.context.device)

        return rows

    def kept(self, name: str, array: LazyRows) -> FeatureStore:
        """Return an array that the model may have saved under this name. A wide one is kept in 16 bits."""
        return self.context.keep(array.named(name), half=array.width > NARROW)

    def vectors(self, name: str, prior: float, array: FeatureStore, portable: bool = True) -> Vectors:
        """Return the centred rows of an array, which is `kept` if it is lazy. Wide rows lose their length."""
        rows = self.rows_of(self.kept(name, array) if isinstance(array, LazyRows) else array)
        return Vectors(name, prior, portable, self.statistics.centred(name, rows, HALF_ROUNDING))

    def propagated(self, x: FeatureStore, walk: tuple[int, float]) -> LazyRows:
        return PropagatedRows(self.graph, x, *walk, undirected=True, rough=self.context.is_rough)

    def smoothed(self, name: str, array: FeatureStore, weights: Tensor) -> LazyRows:
        """Return an array with its columns weighed, every row brought to length 1 and centred, and then propagated."""
        device = self.context.device
        mean = self.statistics.fitted(
            name, lambda: unit(array.take(self.sample) * weights.to(self.graph.device)).mean(0)
        )
        recipe = ["centred", fingerprint({"weights": weights, "mean": mean})]

        def centred(block: Tensor) -> Tensor:
            return centred_directions(block.to(device) * weights.to(device), mean)

        return self.propagated(MappedRows(self.graph, recipe, array.width, centred, array), self.far)

    def neighbourhood(self, prior: float) -> list[Vectors]:
        """Return the features propagated far and near, in the directions that linked nodes have in common."""
        shared = self.statistics.fitted("shared", lambda: shared_directions(*self.linked_features()))
        recipe = ["shared directions", fingerprint({"shared": shared})]
        filtered = MappedRows(self.graph, recipe, self.x.width, lambda rows: rows @ shared.to(rows.device), self.x)
        far, near = (self.propagated(filtered, walk) for walk in (self.far, self.near))
        return [self.vectors("neighbourhood", 0.7 * prior, far), self.vectors("neighbourhood_near", 0.3 * prior, near)]


class TypedNodes(Nodes):
    """What the vectors of the nodes of one type are built from, in a graph of linked tables.

    A node's *peers* are those of its own type that its paths lead back to, such as a paper's co-authored papers. They
    take the place of its neighbours: only their columns are propagated, over as many more steps as the way to them is
    longer.
    """

    def __init__(self, statistics: Statistics, node_type: int) -> None:
        super().__init__(statistics)
        paths = paths_from(self.graph.manifest, node_type)
        self.ways_back = [path for path in paths if hops(path) and path[-1].end == node_type]
        self.x = _RowsOfType(self.context.summariser, node_type, self.context.model.record.fingerprint)
        self.has_features = bool(self.x.width)
        stretch = min(map(len, self.ways_back), default=1)
        self.far = (FAR[0] * stretch, FAR[1] / stretch)
        self.near = (NEAR[0] * stretch, NEAR[1] / stretch)

    def _measure_trust(self) -> Tensor:
        return trust_in_peers(*self.linked_features())

    def linked_features(self) -> tuple[Tensor, Tensor]:
        """Return the [n, width] features of some nodes, and those of a peer of each."""
        rng = np.random.default_rng(0)
        pairs = [np.zeros((0, 2), np.int64)]
        for path in self.ways_back:
            starts = ends = self.statistics.sample.ids
            for step in path:
                latest = np.full(len(ends), self.graph.manifest.latest)
                links = self.graph.history.up_to(ends, latest, step.number, CHOICES)
                walks = np.flatnonzero(links.degree).repeat(1 if step.to_one else BRANCHES)
                starts = starts[walks]
                ends = links.src[rng.integers(links.ptr[walks], links.ptr[walks + 1])]
            pairs.append(np.stack([starts, ends], 1)[starts != ends])
        own, peers = torch.from_numpy(np.concatenate(pairs)).T
        return self.x.take(own), self.x.take(peers)


class _RowsOfType(FeatureStore):
    """The inputs of the nodes of one type, with zeros for all other nodes."""

    def __init__(self, summariser: Summariser, node_type: int, model: str) -> None:
        self._summariser = summariser
        self._node_type = node_type
        width = self._inputs(np.zeros(0, np.int64)).shape[1]
        super().__init__(summariser.graph.fingerprint_of(["rows of type", model, node_type]), width)

    def _inputs(self, nodes: np.ndarray) -> np.ndarray:
        times = np.full(len(nodes), self._summariser.graph.manifest.latest)
        attributes, vectors = self._summariser.own(self._node_type, nodes, times)
        return vectors if vectors.shape[1] else attributes

    def take(self, ids: Tensor) -> Tensor:
        nodes = ids.numpy()
        is_own = NodeTypeIndex(self._summariser.graph.manifest).type_of(nodes) == self._node_type
        rows = np.zeros((len(nodes), self.width), np.float32)
        rows[is_own] = self._inputs(nodes[is_own])
        return torch.from_numpy(rows)


def feature_vectors(nodes: Nodes) -> list[Vectors]:
    """Return a node's own features, its neighbours' and those of its surroundings."""
    if not nodes.has_features:
        return []
    if isinstance(nodes, TypedNodes):  # The summaries of its history hold its own columns and its neighbours'.
        return nodes.neighbourhood(nodes.prior("neighbourhood") + nodes.prior("embedding")) if nodes.ways_back else []
    statistics = nodes.statistics
    own = Vectors("own", nodes.prior("own"), True, statistics.centred("own", nodes.rows_of(nodes.x)))
    one_hop = nodes.context.keep(neighbour_means(nodes.graph, nodes.x).named("neighbours"), half=not nodes.has_table)
    neighbours = nodes.vectors("neighbours", nodes.prior("neighbours"), one_hop)
    around = [neighbours, *nodes.neighbourhood(nodes.prior("neighbourhood"))]
    if not nodes.has_table:
        return [own, *around]
    standardised = statistics.standardised("table", nodes.rows_of(nodes.x))
    two_hops = nodes.context.keep(neighbour_means(nodes.graph, one_hop).named("two_hops"))
    table = nodes.rows_of(nodes.x, one_hop, two_hops, *nodes.log_degrees)
    return [
        replace(own, prior=own.prior / 2),
        *around,
        Vectors(
            "own_kernel", own.prior / 2, True, statistics.kernel_features("table", standardised, gaussian, TABLE_WIDTH)
        ),
        Vectors("trees", nodes.prior("trees"), True, table, "trees"),
    ]


def embedding_vectors(nodes: Nodes) -> list[Vectors]:
    """Return the encoder's output, propagated. An encoder that has learned to read nodes alone is applied so."""
    context = nodes.context
    record = context.model.record
    if record.layout or not (nodes.has_features or record.schedule.get("steps")):
        return []
    portable = not context.model.reads_structure(nodes.graph.manifest)
    if not (portable or nodes.statistics.is_own_store()):
        return []
    is_alone = record.options.get("root_alone")
    h = embed_alone(nodes.graph, context.encoder, context.sampler.x) if is_alone else context.embeddings
    smoothed = nodes.smoothed("embedded", h, torch.ones(1))
    return [nodes.vectors("embedding", nodes.prior("embedding"), smoothed, portable)]


def degree_vectors(nodes: Nodes) -> list[Vectors]:
    """Return kernels of a node's degree: by itself, and beside the mean degree of its neighbours."""
    found = []
    for name, share, columns in (("degree", 2 / 3, 1), ("degree_around", 1 / 3, 2)):
        degrees = nodes.statistics.standardised(name, nodes.rows_of(*nodes.log_degrees[:columns]))
        rows = nodes.statistics.kernel_features(name, degrees, gaussian, DEGREE_WIDTH * columns)
        found.append(Vectors(name, share * nodes.prior("degree"), True, rows))
    return found


def structure_vectors(nodes: Nodes) -> list[Vectors]:
    """Return the structure vectors at three scales. Few large communities need steep weights on the columns."""
    structure = nodes.context.model.structure_for(nodes.graph.manifest)
    if structure is None or not (nodes.statistics.is_own_store() and nodes.graph.manifest.edges):
        return []
    eigenvalues = torch.tensor(structure.record.eigenvalues)
    second = eigenvalues[:2].min().clamp(min=1e-6)  # the first belongs to the degree, and may stand far above the rest
    scales = {
        "structure_fine": column_weights(len(eigenvalues), 0.4),
        "structure": column_weights(len(eigenvalues)),
        "structure_coarse": torch.exp(8 * ((eigenvalues / second).clamp(max=1) - 1)),
    }
    array = structure_rows(nodes.graph, structure)
    prior = nodes.prior("structure") / len(scales)
    if not nodes.context.is_rough:  # Older models propagate each scale by itself.
        return [nodes.vectors(name, prior, nodes.smoothed(name, array, scale), False) for name, scale in scales.items()]
    far = nodes.rows_of(nodes.kept("structure", nodes.smoothed("structure", array, scales["structure"])))

    def at_scale(name: str) -> Rows:
        factors = (scales[name] / scales["structure"]).to(nodes.context.device)
        return nodes.statistics.centred(name, lambda items: far(items) * factors, HALF_ROUNDING)

    return [Vectors(name, prior, False, at_scale(name)) for name in scales]
