"""Generated graphs with heavy-tailed degrees and class structure, made a slice at a time."""

from functools import cached_property

import numpy as np
import pyarrow as pa
from pydantic import Field

from distgp.config import Config, did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace, LabelColumn
from distgp.ingest.columns.labels import describe_labels
from distgp.ingest.staged import GRAPHS, MEMBERSHIP, Labels, StagedGraph, StoreOptions
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.store.reader import list_column
from distgp.tables.limits import MAX_CLASSES, MAX_FEATURES, MAX_NODES, SLICE_ROWS, rows_per_slice

_NODE_AT = "staged/node-at"
_CLASS_OF = "staged/class-of"
#: Independent random streams.
_ORDER, _CENTRES, _FEATURES, _EDGES, _PILOT = range(5)
GRAPHS_PER_SLICE = 10_000
#: The draws that give the wanted edges are estimated from a pilot sample, by fixed-point iteration.
PILOT_DRAWS = 200_000
ITERATIONS = 30
MAX_DRAWS_PER_EDGE = 3
#: In a collection: the size of a graph, and a node's chance of an edge besides that to its parent.
MIN_GRAPH_NODES, MAX_GRAPH_NODES = 10, 30
EXTRA_EDGE_CHANCE = 0.3


class GeneratorConfig(Config):
    features: int = Field(ge=0, le=MAX_FEATURES)
    classes: int = Field(ge=2, le=MAX_CLASSES)
    #: The distance of each class's centre from the origin, in standard deviations of the features' noise.
    signal: float = Field(ge=0, le=1000)


class BlockModelConfig(GeneratorConfig):
    """A degree-corrected block model (Karrer and Newman, 2011).

    Each class has a run of slots, and nodes are assigned to slots at random. An edge's end falls on slot ⌊size · u²⌋ of
    its class for uniform u, which gives degrees a power-law tail of exponent 3.
    """

    nodes: int = Field(ge=2, le=MAX_NODES)
    #: After merging, with each undirected edge counted twice.
    edges: int = Field(ge=0)
    #: The chance that an edge is made to stay in its class. The others end anywhere.
    homophily: float = Field(ge=0, le=1)
    #: Class c has a share of the nodes proportional to (c + 3)^-imbalance.
    imbalance: float = Field(ge=0, le=3)

    @cached_property
    def starts(self) -> np.ndarray:
        shares = np.cumsum((np.arange(self.classes) + 3.0) ** -self.imbalance)
        spare = np.rint(shares / shares[-1] * (self.nodes - self.classes)).astype(np.int64)
        return np.r_[0, spare] + np.arange(self.classes + 1)

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The classes of both ends of `count` edges, and their ranks in those classes: each [2, count]."""
        classes = np.searchsorted(self.starts, rng.integers(self.nodes, size=(2, count)), side="right") - 1
        np.copyto(classes[1], classes[0], where=rng.random(count) < self.homophily)
        return classes, (np.diff(self.starts)[classes] * rng.random((2, count)) ** 2).astype(np.int64)

    def draws_needed(self, seed: int) -> int:
        """How many draws leave `edges` after merging: m draws give m · E[(1 − e^(−mp)) / mp] distinct pairs."""
        classes, ranks = self.draw(_rng(seed, _PILOT), PILOT_DRAWS)
        sizes = np.diff(self.starts)[classes]
        same = classes[0] == classes[1]
        within = (np.sqrt(ranks + 1) - np.sqrt(ranks)) / np.sqrt(sizes)
        shares = sizes / self.nodes
        chance = 2 * within.prod(0) * shares[0] * (self.homophily * same + (1 - self.homophily) * shares[1])
        chance = chance[~same | (ranks[0] != ranks[1])]
        draws = wanted = self.edges / 2
        for _ in range(ITERATIONS if wanted else 0):
            draws = wanted / max(np.sum(-np.expm1(-draws * chance) / (draws * chance)) / len(same), 1e-9)
            if draws > MAX_DRAWS_PER_EDGE * wanted:
                raise InputError(f"{self.edges:,} edges are too many for {self.nodes:,} nodes. Lower edges=.")
        return round(draws)


class CollectionConfig(GeneratorConfig):
    """Random trees with a few more edges. With a signal, later classes have more pronounced hubs."""

    graphs: int = Field(ge=2, le=MAX_NODES // MAX_GRAPH_NODES)


PRESETS: dict[str, GeneratorConfig] = {
    "small": BlockModelConfig(nodes=3000, edges=24_000, features=32, classes=5, signal=1.5, homophily=0.6, imbalance=0),
    "reddit": BlockModelConfig(
        nodes=232_965, edges=23_213_838, features=602, classes=41, signal=2, homophily=0.7, imbalance=0.8
    ),
    "graphs": CollectionConfig(graphs=600, features=8, classes=3, signal=0.35),
}


def parse_config(name: str) -> GeneratorConfig:
    """From a preset's name and changes to it, such as "small,features=100,signal=0"."""
    preset, *changes = (word.strip() for word in name.split(","))
    if (config := PRESETS.get(preset.lower())) is None:
        raise InputError(f'Unknown generated graph "{preset}". {did_you_mean(preset, PRESETS)}')
    values: dict = dict(change.partition("=")[::2] for change in changes)
    changed = type(config).parse(config.model_dump() | values, f"synthetic:{preset}")
    if isinstance(config, BlockModelConfig) and isinstance(changed, BlockModelConfig):
        if changed.classes > changed.nodes:
            raise InputError(f"synthetic:{preset}: there are more classes than nodes. Lower classes=.")
        if "edges" not in values:
            return changed.model_copy(update={"edges": config.edges * changed.nodes // config.nodes})
    return changed


def _rng(seed: int, purpose: int, start: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, start])


def _assign_node_classes(worker: StepWorker, config: BlockModelConfig, seed: int) -> None:
    node_at = _rng(seed, _ORDER).permutation(config.nodes)
    class_of = np.empty(config.nodes, np.int32)
    class_of[node_at] = np.repeat(np.arange(config.classes), np.diff(config.starts))
    worker.put_array(_NODE_AT, node_at.astype(np.int32))
    worker.put_array(_CLASS_OF, class_of)


def _assign_graph_classes(worker: StepWorker, config: CollectionConfig, seed: int) -> int:
    rng = _rng(seed, _ORDER)
    labels = (rng.permutation(config.graphs) % config.classes).astype(np.int32)
    sizes = rng.integers(MIN_GRAPH_NODES, MAX_GRAPH_NODES + 1, config.graphs)
    membership = np.repeat(np.arange(config.graphs, dtype=np.int32), sizes)
    worker.put(GRAPHS, pa.table({"graph": np.arange(config.graphs), "label_0": labels}))
    worker.put_array(MEMBERSHIP, membership)
    worker.put_array(_CLASS_OF, labels[membership])
    return len(membership)


def _node_slice(worker: StepWorker, start: int, config: GeneratorConfig, options: StoreOptions) -> str:
    classes = worker.array(_CLASS_OF, np.int32)[start : start + rows_per_slice(config.features)]
    nodes = np.arange(start, start + len(classes))
    columns = {"node": nodes, "id": nodes}
    if isinstance(config, BlockModelConfig):
        columns["label_0"] = classes
    if config.features:
        centres = _rng(options.seed, _CENTRES).standard_normal((config.classes, config.features), np.float32)
        centres *= config.signal / np.linalg.norm(centres, axis=1, keepdims=True)
        x = _rng(options.seed, _FEATURES, start).standard_normal((len(nodes), config.features), np.float32)
        x += centres[classes]
        columns["x_0"] = list_column(x.astype(options.dtype, copy=False))
    return worker.put(f"staged/nodes-{start}", pa.table(columns))


def _put_edges(worker: StepWorker, start: int, src: np.ndarray, dst: np.ndarray) -> tuple[str, int]:
    edges = pa.table({"src": src[src != dst].astype(np.int32), "dst": dst[src != dst].astype(np.int32)})
    return worker.put(f"staged/edges-{start}", edges), len(edges)


def _edge_slice(worker: StepWorker, start: int, config: BlockModelConfig, seed: int, draws: int) -> tuple[str, int]:
    classes, ranks = config.draw(_rng(seed, _EDGES, start), min(SLICE_ROWS, draws - start))
    return _put_edges(worker, start, *worker.array(_NODE_AT, np.int32)[config.starts[classes] + ranks])


def _tree_slice(worker: StepWorker, start: int, config: CollectionConfig, seed: int) -> tuple[str, int]:
    membership = worker.array(MEMBERSHIP, np.int32)
    rng = _rng(seed, _EDGES, start)
    low, high = np.searchsorted(membership, np.array([start, start + GRAPHS_PER_SLICE], np.int32))
    nodes = np.arange(low, high)
    roots = np.searchsorted(membership, membership[low:high])
    pull = 1 + 3 * min(config.signal, 1) * worker.array(_CLASS_OF, np.int32)[low:high] / (config.classes - 1)
    parents = roots + ((nodes - roots) * rng.random((2, len(nodes))) ** pull).astype(np.int64)
    extra = rng.random(len(nodes)) < EXTRA_EDGE_CHANCE
    return _put_edges(worker, start, np.r_[nodes, nodes[extra]], np.r_[parents[0], parents[1, extra]])


def stage_synthetic(steps: StepRunner, source: str, config: GeneratorConfig, options: StoreOptions) -> StagedGraph:
    if isinstance(config, BlockModelConfig):
        nodes = config.nodes
        graphs = 0
        draws = config.draws_needed(options.seed)
        steps.one(_assign_node_classes, config, options.seed)
        edges = steps.map(
            "Drawing edges", _edge_slice, range(0, max(draws, 1), SLICE_ROWS), config, options.seed, draws
        )
    else:
        assert isinstance(config, CollectionConfig)
        nodes = steps.one(_assign_graph_classes, config, options.seed)
        graphs = config.graphs
        edges = steps.map("Drawing edges", _tree_slice, range(0, graphs, GRAPHS_PER_SLICE), config, options.seed)
    label = LabelColumn(name="label", classes=list(range(config.classes)), labelled=0)
    labels: Labels = {"graph" if graphs else "node": [label]}
    starts = range(0, nodes, rows_per_slice(config.features))
    return StagedGraph(
        source=source,
        nodes=nodes,
        edges=sum(count for _, count in edges),
        graphs=graphs,
        node_slices=steps.map("Drawing features", _node_slice, starts, config, options),
        edge_slices=[name for name, _ in edges],
        node_features=FeatureSpace(width=config.features) if config.features else None,
        labels=labels,
        generated=True,
        numbered_nodes=isinstance(config, CollectionConfig),
        numbered_graphs=isinstance(config, CollectionConfig),
        notes=["This graph is generated, not real data.", *describe_labels(labels)],
    )
