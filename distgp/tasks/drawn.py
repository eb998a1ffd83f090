"""The labels that a store holds, and the few-shot tasks that are drawn from them and scored on the remaining items."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, PositiveInt

from distgp.config import Config, did_you_mean, digest
from distgp.errors import InputError
from distgp.formats.manifest import Label, Level, TableName
from distgp.sampling import keys
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.induced import SubgraphConfig, induced_nodes
from distgp.store.graph_store import locate, to_rows
from distgp.store.reader import Store
from distgp.tables.limits import MAX_TASK_CLASSES
from distgp.tasks.ids import stored_pairs
from distgp.tasks.items import Items, positions_by_code
from distgp.tasks.metrics import TestSet
from distgp.tasks.population import Population
from distgp.tasks.source import Hidden, TaskSource, affordable_pairs, edges_among
from distgp.tasks.task import Task, check_precision, make_task

#: How an edge takes a class from its ends. "pairs" uses the unordered pair of their classes. "same" uses their common
#: class, and leaves out edges whose ends differ.
EdgeRule = Literal["pairs", "same"]
#: The most subgraphs that are labelled. If there are more labelled nodes, a random sample of them become centres.
MAX_SUBGRAPHS = 20_000
SUBGRAPHS_PER_BATCH = 1024


@dataclass(frozen=True)
class StoredLabels:
    """One label column of a store, without its unlabelled items."""

    name: str
    #: The column's classes, or None for a regression target.
    classes: list[Label] | None
    items: np.ndarray
    #: The [n] int64 indices into `classes`, or float32 values.
    labels: np.ndarray

    def subset(self, rows: np.ndarray) -> "StoredLabels":
        return StoredLabels(self.name, self.classes, self.items[rows], self.labels[rows])


def default_level(store: Store) -> Level:
    for level in ("graph", "node", "edge"):
        if store.manifest.labels.get(level):
            return level
    raise InputError(f"{store.location} has no labels to draw tasks from. Pass --labels FILE, or shard it with labels.")


def stored_labels(store: Store, level: Level, target: str | None = None, edge_rule: EdgeRule = "pairs") -> StoredLabels:
    """Return the label column `target` of one level, or its first column.

    Edges without labels of their own take them from the classes of their ends. If the store has held-out edges, only
    those are used as items, because the encoder has never seen them.
    """
    columns = store.manifest.labels.get(level) or []
    edges: TableName = "held-out" if store.manifest.held_out else "edges"
    if not columns and level == "edge" and store.manifest.labels.get("node"):
        nodes = stored_labels(store, "node", target)
        if nodes.classes is None:
            raise InputError(
                f'{store.location}: edges have no labels, and the node label "{nodes.name}" has no classes.'
            )
        return edge_labels((pairs for pairs, _ in stored_pairs(store, edges)), nodes, store.manifest.nodes, edge_rule)
    if not columns:
        raise InputError(f"{store.location} has no {level} labels. Choose another --level, or pass --labels FILE.")
    names = [column.name for column in columns]
    if target is not None and target not in names:
        raise InputError(f'{store.location} has no {level} label "{target}". {did_you_mean(target, names)}')
    index = 0 if target is None else names.index(target)
    field = f"label_{index}"
    if level == "edge":
        pairs, batches = zip(*stored_pairs(store, edges, (field,)), strict=True)
        items = np.concatenate(pairs)
        values = pa.chunked_array([batch[field] for batch in batches])
    else:
        values = store.table("graphs" if level == "graph" else "nodes", [field])[field]
        items = np.arange(len(values))
    classes = columns[index].classes
    labels = values.drop_null().to_numpy()
    if classes is None:
        check_precision(labels, f'{store.location}, label "{names[index]}"')
    labels = labels.astype(np.float32 if classes is None else np.int64)
    return StoredLabels(names[index], classes, items[values.is_valid().to_numpy()], labels)


def edge_labels(edges: Iterable[np.ndarray], nodes: StoredLabels, node_count: int, rule: EdgeRule) -> StoredLabels:
    """Return the labels that batches of [n, 2] edges take from the classes of their ends."""
    assert nodes.classes is not None
    count = len(nodes.classes)
    class_of_node = np.full(node_count, -1, np.int32)
    class_of_node[nodes.items] = nodes.labels
    items = [np.zeros((0, 2), np.int64)]
    codes = [np.zeros(0, np.int64)]
    for pairs in edges:
        low, high = np.sort(class_of_node[pairs], 1).astype(np.int64).T
        keep = (low >= 0) & (pairs[:, 0] != pairs[:, 1]) & ((low == high) | (rule == "pairs"))
        items.append(pairs[keep])
        codes.append((low * count + high)[keep])
    used, labels = np.unique(np.concatenate(codes), return_inverse=True)
    ends = [(nodes.classes[code // count], nodes.classes[code % count]) for code in used.tolist()]
    classes: list[Label] = [low if rule == "same" else f"{low}+{high}" for low, high in ends]
    return StoredLabels(nodes.name, classes, np.concatenate(items), labels)


def majority_labels(graph: Graph, nodes: StoredLabels, seed: int) -> StoredLabels:
    """Return labels for graph tasks on a single graph, where an item is the induced subgraph around a node.

    A subgraph has the id of its centre. It takes the most common class of its labelled nodes, and the lowest class in a
    tie. The subgraphs follow the default `SubgraphConfig` whatever the tuner reads, so that all tuners get the same
    tasks.
    """
    if nodes.classes is None:
        raise InputError(
            f'{graph.store.location}: it is a single graph, and its node label "{nodes.name}" has no classes for '
            "subgraphs to take. Use --level node."
        )
    count = len(nodes.classes)
    labelled, order = torch.tensor(nodes.items, device=graph.device).sort()
    classes = torch.tensor(nodes.labels, device=graph.device)[order]
    centres = labelled[keys.bits(keys.subkey(seed, "subgraphs"), labelled).argsort()[:MAX_SUBGRAPHS]].sort().values
    labels = []
    for batch in centres.split(SUBGRAPHS_PER_BATCH):
        members, ptr = induced_nodes(graph.topology, batch, SubgraphConfig(), seed)
        position, has_label = locate(members, labelled)
        votes = (to_rows(ptr, len(members)) * count + classes[position])[has_label]
        labels.append(torch.bincount(votes, minlength=len(batch) * count).view(-1, count).cpu().numpy().argmax(1))
    return StoredLabels(nodes.name, nodes.classes, centres.cpu().numpy(), np.concatenate(labels))


class DrawConfig(Config):
    """The settings of the tasks that `tune --shots` draws."""

    #: The store's label column, by default its first. "link" asks for link prediction on held-out edges.
    target: str | None = None
    #: The number of validation items per class, on which a tuner chooses its best step.
    validation_shots: int = Field(0, ge=0)
    #: Each task takes this many classes at random, from those that have enough items. By default it takes all.
    ways: int | None = Field(None, ge=2)
    #: Tasks are scored on a fixed random sample of at most this many items.
    test_items: PositiveInt = 100_000
    edge_rule: EdgeRule = "pairs"


class FewShotTasks(TaskSource):
    """Randomly drawn tasks. Task t depends only on the seed and t, so all methods are compared on the same tasks."""

    #: The name that keeps a subclass's random numbers independent of the others'.
    STREAM: str
    #: The classes of which each task takes `ways`. A regression has None, and treats all items as one class.
    classes: list[Label] | None
    ways: int

    def __init__(
        self,
        store: Store,
        level: Level | None,
        shots: int,
        count: int,
        config: DrawConfig,
        seed: int,
        regression: bool | None = None,
        listed: Callable[[Level], Items] | None = None,
    ) -> None:
        """Prepare `count` tasks with `shots` training items per class.

        If the user has given a population, `listed(level)` reads it, and the tasks use only its items.
        """
        self._listed = listed
        self.shots = shots
        self.config = config
        self.seed = seed
        self.per_class = shots + config.validation_shots
        self._arguments = (shots, count, config.model_dump(), seed)  # for the fingerprint
        self.names = list(range(count))
        self.notes = []
        self._load(store, level, regression)
        self.sizes = [self.ways * self.per_class] * count
        self.class_counts = [0 if self.classes is None else self.ways] * count

    @abstractmethod
    def _load(self, store: Store, level: Level | None, regression: bool | None) -> None:
        """Read what the tasks draw from, and set `level`, `population`, `classes`, `ways` and `fingerprint`."""

    def classes_of(self, index: int) -> list[Label] | None:
        return self.classes

    def _rng(self, purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(keys.subkey(self.seed, self.STREAM, purpose))


class DrawnTasks(FewShotTasks):
    """Tasks that are drawn from one label column of a store."""

    STREAM = "tasks"

    def _load(self, store: Store, level: Level | None, regression: bool | None) -> None:
        self.level = level or default_level(store)
        subgraphs = self.level == "graph" and not store.manifest.graphs and bool(store.manifest.labels.get("node"))
        if subgraphs:
            self.level = "node"
        stored = stored_labels(store, self.level, self.config.target, self.config.edge_rule)
        if subgraphs:
            stored = majority_labels(LocalGraph(store), stored, self.seed)
            self.notes.append("Each item is the subgraph around a node, with its majority class.")
        self.population = Population(store, self.level)
        stored = self._usable(store, stored)
        self.classes = stored.classes
        self.items = Items(self.level, stored.items)
        self.labels = stored.labels
        if regression and self.classes is not None:
            if any(isinstance(label, str) for label in self.classes):
                raise InputError(
                    f'{store.location}: the label "{stored.name}" is not a number, so it cannot be regressed.'
                )
            self.labels = np.array(self.classes, np.float32)[self.labels]
            self.classes = None
        groups = np.zeros(len(self.labels), np.int64) if self.classes is None else self.labels
        self.members = positions_by_code(groups)
        derived = subgraphs or (self.level == "edge" and not store.manifest.labels.get("edge"))
        self.eligible = self._eligible(store, may_skip=derived or self.config.ways is not None)
        self.ways = 1 if self.classes is None else self.config.ways or len(self.eligible)
        if self.ways > MAX_TASK_CLASSES:
            raise InputError(
                f"tune: {self.ways:,} classes exceed a task's limit of {MAX_TASK_CLASSES:,}. Pass --set ways=N."
            )
        self.test_rows = np.arange(len(self.items))
        if len(self.items) > (limit := self.config.test_items):
            self.test_rows = np.sort(self._rng("test").choice(len(self.items), limit, replace=False))
            self.notes.append(f"Scores are on a random {limit:,} of the {len(self.items):,} labelled items.")
        self.fingerprint = digest(store.manifest.fingerprint, self.level, subgraphs, *self._arguments, regression)

    def _usable(self, store: Store, stored: StoredLabels) -> StoredLabels:
        """Return the labels within the population. Edges whose weights or features could give them away are hidden."""
        if self._listed:
            population = self.population.listing(items := self._listed(self.level))
            self.populations = dict.fromkeys(self.names, population)
            stored = stored.subset(Items(self.level, stored.items).isin(items))
        manifest = store.manifest
        if self.level == "edge" and not manifest.held_out and (manifest.weighted or manifest.edge_features):
            groups = np.zeros(len(stored.labels)) if stored.classes is None else stored.labels
            stored = stored.subset(*affordable_pairs(store, [(stored.items, groups)]))
            self.hidden = Hidden(edges_among(store, stored.items))
        return stored

    def table_of(self, index: int) -> str | None:
        return self.population.table_of(self.items[:1])

    def withhold(self, seen: np.ndarray) -> None:
        is_seen = self.items[self.test_rows].involve(seen)
        self.test_rows = self.test_rows[~is_seen]
        if not len(self.test_rows):
            raise InputError("--start has read every label, so none is left to score. Run meta with --set share=0.5.")
        self.notes.append(f"Scores are on the {len(self.test_rows):,} items whose labels the start has not read.")

    def _eligible(self, store: Store, may_skip: bool) -> np.ndarray:
        """Return the classes that have enough items to draw a task from, and one more to test on."""
        needed = self.per_class + 1
        counts = np.array([len(members) for members in self.members])
        eligible = np.flatnonzero(counts >= needed)
        too_small = np.flatnonzero((counts < needed) & (counts > 0))
        min_ways = 1 if self.classes is None else self.config.ways or 2
        if len(too_small) and (not may_skip or len(eligible) < min_ways):
            smallest = too_small[counts[too_small].argmin()]
            subject = "the label" if self.classes is None else f'class "{self.classes[smallest]}"'
            noun = f"{self.level}s" if counts[smallest] > 1 else self.level
            way_out = f", or draw from the larger classes with --set ways={len(eligible)}" if len(eligible) > 1 else ""
            raise InputError(
                f"{store.location}: {subject} has only {counts[smallest]} labelled {noun}, but --shots {self.shots} "
                f"needs {needed}, with one to test on. Lower --shots{way_out}."
            )
        if len(eligible) < min_ways:
            raise InputError(
                f"{store.location}: a task needs {min_ways} classes, but only {len(eligible)} have labelled items."
            )
        if len(too_small):
            self.notes.append(f"Left out {len(too_small)} classes with fewer than {needed} items.")
        return eligible

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet]:
        tasks, truths = zip(*map(self._draw, indices), strict=True)
        return list(tasks), TestSet(self.items[self.test_rows], torch.from_numpy(np.stack(truths)))

    def _draw(self, index: int) -> tuple[Task, np.ndarray]:
        """Return one task, and its row of `TestSet.truth`."""
        rng = self._rng(index)
        chosen = np.sort(rng.choice(self.eligible, self.ways, replace=False))
        rows = np.concatenate([rng.choice(self.members[label], self.per_class, replace=False) for label in chosen])
        classes = None
        labels = self.labels[rows]
        truth = self.labels[self.test_rows]
        if self.classes is not None:
            classes = [self.classes[label] for label in chosen]
            renumbered = np.full(len(self.members), -1)
            renumbered[chosen] = np.arange(self.ways)
            labels = renumbered[labels]
            truth = renumbered[truth]
        positions = self.test_rows.searchsorted(rows).clip(max=len(truth) - 1)
        truth[positions[self.test_rows[positions] == rows]] = np.nan if classes is None else -1
        is_train = np.arange(len(rows)) % self.per_class < self.shots
        task = make_task(index, classes, self.items[rows], labels, is_train)
        return replace(task, unlabelled=self.population_of(index).unlabelled(task)), truth
