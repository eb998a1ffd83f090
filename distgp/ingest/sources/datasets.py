"""Datasets by name: PyG's, whose raw files are only read, and generated graphs, which are made a slice at a time."""

import json
import os
import re
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from distgp.config import Config, did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace, LabelColumn, Labels
from distgp.ingest.arrays import Arrays, pyg_arrays
from distgp.ingest.labels import describe_labels
from distgp.ingest.matrices import map_npy, map_npz
from distgp.ingest.steps import GRAPHS, MEMBERSHIP, StagedGraph, StepRunner, StepWorker, StoreOptions
from distgp.io.location import Location
from distgp.io.lock import exclusive
from distgp.log import logger
from distgp.store.reader import list_column
from distgp.tables.limits import MAX_CLASSES, MAX_FEATURES, MAX_NODES, SLICE_ROWS, rows_per_slice

#: The file of each MoleculeNet set, and its label columns. A pattern's "*" takes all that are no id or SMILES.
MOLECULE_SETS = {
    "ESOL": ("delaney-processed.csv", "measured log solubility in mols per litre"),
    "FreeSolv": ("SAMPL.csv", "expt"),
    "Lipo": ("Lipophilicity.csv", "exp"),
    "BBBP": ("BBBP.csv", "p_np"),
    "BACE": ("bace.csv", "Class"),
    "HIV": ("HIV.csv", "HIV_active"),
    "PCBA": ("pcba.csv", "*"),
    "MUV": ("muv.csv", "*"),
    "Tox21": ("tox21.csv", "*"),
    "ToxCast": ("toxcast_data.csv", "*"),
    "SIDER": ("sider.csv", "*"),
    "ClinTox": ("clintox.csv", "*"),
}
#: PyG's class for each family, and the family's names. TU has too many to list.
FAMILIES = {
    "planetoid": ("Planetoid", ["Cora", "CiteSeer", "PubMed"]),
    "amazon": ("Amazon", ["Computers", "Photo"]),
    "webkb": ("WebKB", ["Cornell", "Texas", "Wisconsin"]),
    "tu": ("TUDataset", []),
    "moleculenet": ("MoleculeNet", list(MOLECULE_SETS)),
    "reddit": ("Reddit", [""]),
    "reddit2": ("Reddit2", [""]),
}
REDDIT_FILES = {
    "reddit": ("reddit_data.npz", "reddit_graph.npz"),
    "reddit2": ("adj_full.npz", "feats.npy", "class_map.json"),
}
_NODE_AT = "staged/node-at"
_CLASS_OF = "staged/class-of"
#: The purposes of the generator's independent random streams.
_ORDER, _CENTRES, _FEATURES, _EDGES, _PILOT = range(5)
GRAPHS_PER_SLICE = 10_000
#: The number of draws that leaves the wanted edges is estimated from a pilot sample, by fixed-point iteration.
PILOT_DRAWS = 200_000
ITERATIONS = 30
MAX_DRAWS_PER_EDGE = 3
#: The sizes of a generated collection's graphs, and a node's chance of an edge besides the one to its parent.
MIN_GRAPH_NODES, MAX_GRAPH_NODES = 10, 30
EXTRA_EDGE_CHANCE = 0.3


class _Downloaded(Exception):
    """The exception that stops PyG before it processes what it has downloaded."""


@dataclass(frozen=True)
class Dataset:
    """One of PyG's datasets, with the folder to look for it in."""

    family: str
    name: str
    root: Location

    def __str__(self) -> str:
        return f"{self.family}:{self.name}".rstrip(":")

    @staticmethod
    def named(text: str, root: str | None) -> "Dataset":
        """Return the dataset with a name such as "planetoid:Cora", or refuse the name and suggest another."""
        family, _, name = (word.strip() for word in text.partition(":"))
        family = family.lower()
        if family not in FAMILIES:
            names = {other: FAMILIES[other][1] or ["MUTAG"] for other in FAMILIES}
            known = [f"{other}:{name}".rstrip(":") for other in names for name in names[other]]
            same = [full for full in known if full.lower().endswith(f":{family}")]
            hint = f'Did you mean "{same[0]}"?' if same else did_you_mean(family, [*FAMILIES, "synthetic"])
            raise InputError(f'Unknown dataset "{text}". {hint}')
        spelled = {known.lower(): known for known in FAMILIES[family][1]}
        if name.lower() not in spelled and (spelled or not re.fullmatch(r"\w[\w.-]*", name)):
            example = family if spelled else "tu:MUTAG or the like"
            hint = did_you_mean(name, spelled) if any(spelled) else f"Write {example}."
            raise InputError(f'Unknown dataset "{text}". {hint}')
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "distgp-datasets")
        return Dataset(family, spelled.get(name.lower(), name), Location.of(root or default))

    def _find(self, suffix: str) -> Location | None:
        """Find NAME + `suffix` in the root or in the family's folder. An archive may be in any folder of the root."""
        name = self.name or self.family
        places = [self.root, self.root / self.family, self.root.parent]
        if suffix == ".zip" and self.root.is_local and self.root.is_folder():
            places += [self.root / folder for folder in sorted(os.listdir(self.root.path))]
        found = [
            place / f"{spelling}{suffix}"
            for place in places
            for spelling in (name, name.lower(), name.upper(), name.capitalize())
            if place.is_folder() and (place != self.root.parent or spelling == self.root.name)
        ]
        if not self.name:
            found.append(self.root.with_ending(suffix))
        return next((place for place in found if place.exists() and (suffix == ".zip" or place.files())), None)

    def _open(self, root: str, **methods: Any) -> Any:
        """Open PyG's dataset under `root`, with some of its `methods` replaced."""
        import torch_geometric.datasets

        def quiet(dataset: Any) -> None:
            dataset.log = False
            base._process(dataset)

        base = getattr(torch_geometric.datasets, FAMILIES[self.family][0])
        options = {"use_node_attr": True, "use_edge_attr": True} if self.family == "tu" else {}
        subclass = type(base.__name__, (base,), {"_process": quiet, **methods})
        return subclass(root, self.name, **options) if self.name else subclass(root)

    def raw_folder(self) -> Location:
        """Return the folder of raw files, which PyG downloads if the root lacks it."""
        if found := self._find("/raw"):
            return found
        folder = self.root if self.root.name.lower() == self.family else self.root / self.family
        cause: object = "the root is not on this machine"
        if folder.is_local:
            logger.info(f"{self} is not under {self.root}. Downloading it there.")

            def stop(dataset: Any) -> None:
                raise _Downloaded(dataset.raw_dir)

            # PyG writes straight into the raw folder, which would then count as whole.
            draft = folder / f".{self.name or self.family}.download"
            try:
                with exclusive(draft):
                    draft.delete()
                    try:
                        self._open(draft.path, _process=stop)
                    except _Downloaded as done:
                        raw = folder / os.path.relpath(done.args[0], draft.path)
                        os.renames(done.args[0], raw.path)
                        return raw
                    finally:
                        draft.delete()
            except Exception as error:  # Each of PyG's download libraries has its own errors.
                cause = error
        raise InputError(
            f"{self} is not under {self.root}, and could not be downloaded ({cause}). "
            f"Pass --root with the folder that holds {self.name or self.family}/raw."
        )

    def arrays(self, directed: bool | None) -> Arrays:
        """Return the dataset as arrays. PyG parses a temporary copy of the raw files."""
        if not self.name:
            return _reddit(self.raw_folder(), str(self), bool(directed))
        archive = None if self._find("/raw") else self._find(".zip")
        raw = archive or self.raw_folder()
        with tempfile.TemporaryDirectory() as copy:

            def fill(dataset: Any) -> None:
                _copy_raw(raw, Location(dataset.raw_dir))
                if absent := [os.path.basename(path) for path in dataset.raw_paths if not os.path.exists(path)]:
                    raise InputError(f"{raw}: {absent[0]} is missing. Restore it, and check the case of the name.")

            try:
                dataset = self._open(copy, download=fill)
            except InputError:
                raise
            except Exception as error:  # A damaged file can fail anywhere in PyG's parsers.
                raise InputError(f"{raw}: PyG cannot read these files ({error!r}). Fetch them again.") from None
            return pyg_arrays(dataset, str(self), bool(directed))


def _copy_raw(raw: Location, target: Location) -> None:
    if raw.is_folder():
        for name in raw.files():
            (raw / name).copy_to(target / name)
        return
    with raw.open() as stream, zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
            if name.endswith(".txt"):
                (target / name.rpartition("/")[2]).write(archive.read(name))


class _CsrRows:
    """The row of each entry of a CSR matrix, worked out for one slice at a time."""

    def __init__(self, pointers: np.ndarray) -> None:
        self.pointers = np.asarray(pointers, np.int64)

    def __len__(self) -> int:
        return int(self.pointers[-1])

    def __getitem__(self, entries: slice) -> np.ndarray:
        counts: np.ndarray = np.diff(np.clip(self.pointers, entries.start, entries.stop))
        return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def _reddit(raw: Location, source: str, directed: bool) -> Arrays:
    """Map Reddit's raw arrays from disk, because PyG's classes would hold them all in memory."""
    if absent := [name for name in REDDIT_FILES[source] if not (raw / name).exists()]:
        raise InputError(f"{raw}: {absent[0]} is missing. Restore it, or remove the folder to download it again.")
    if source == "reddit":
        nodes = map_npz(raw / "reddit_data.npz", ("feature", "label"))
        coo = map_npz(raw / "reddit_graph.npz", ("row", "col"))
        x = nodes["feature"]
        return Arrays((coo["row"], coo["col"]), x, nodes["label"], directed=directed, nodes=len(x), source=source)
    csr = map_npz(raw / "adj_full.npz", ("indptr", "indices"))
    x = map_npy(raw / "feats.npy")
    try:
        classes = json.loads((raw / "class_map.json").read())
    except (OSError, ValueError) as error:
        raise InputError(f"{raw / 'class_map.json'}: cannot be read ({error}). Fetch it again.") from None
    y = [classes.get(str(node)) for node in range(len(x))]
    return Arrays((_CsrRows(csr["indptr"]), csr["indices"]), x, y, directed=directed, nodes=len(x), source=source)


class GeneratorConfig(Config):
    """The settings that all generated graphs have."""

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
    #: The number of edges after merging, with each undirected edge counted twice.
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
        """Draw `count` edges.

        Return the classes of their ends and the ends' ranks in those classes, each [2, count].
        """
        classes = np.searchsorted(self.starts, rng.integers(self.nodes, size=(2, count)), side="right") - 1
        np.copyto(classes[1], classes[0], where=rng.random(count) < self.homophily)
        return classes, (np.diff(self.starts)[classes] * rng.random((2, count)) ** 2).astype(np.int64)

    def draws_needed(self, seed: int) -> int:
        """Return how many draws leave `edges` after merging. m draws give m · E[(1 − e^(−mp)) / mp] distinct pairs."""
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
    """Parse a preset's name and changes to it, such as "small,features=100,signal=0"."""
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
    """Generate a graph or a collection as slices in the scratch space."""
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
