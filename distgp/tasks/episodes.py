"""Meta-learning's tasks: binary and balanced, so that one head serves every level."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.errors import InputError
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.manifest import Level
from distgp.tasks.source import TaskSource
from distgp.tasks.stored import EdgeRule, StoredLabels, edge_labels, stored_labels
from distgp.tasks.subgraphs import majority_labels
from distgp.tasks.task import Examples, Task

Kind = Literal["node", "edge", "subgraph", "graph"]
Split = Literal["train", "test"]
Labels = list[tuple[Kind, StoredLabels]]

#: Of a store's labels, those of at most about this many nodes or graphs are read.
MAX_READ = 20_000
#: Of a label with more classes, a random choice of this many make tasks.
MAX_CLASSES = 24


class EpisodeConfig(Config):
    #: A task's support items for each of its two sides; and its query items, or as many as are left.
    shots: PositiveInt = 5
    queries: PositiveInt = 10
    #: The share of a store's nodes and graphs whose labels are read. Tuning from the start scores only the others.
    share: float = Field(0.5, gt=0, le=1)
    edge_rule: EdgeRule = "pairs"


def _subset(labels: StoredLabels, chosen: np.ndarray) -> StoredLabels:
    return StoredLabels(labels.name, labels.classes, labels.items[chosen], labels.labels[chosen])


def labels_of_store(graph: Graph, share: float, seed: int) -> tuple[Labels, Labels]:
    """Every column of classes: on a random share of the nodes or graphs, to train on; and on others, to test on.

    An edge needs both its ends in the one or the other. Where the share leaves no others, the two are the same.
    """
    train: Labels = []
    test: Labels = []
    for level, columns in graph.manifest.labels.items():
        rate = min(share, MAX_READ / (graph.graphs if level == "graph" else graph.nodes))
        for column in (column for column in columns if column.classes is not None):
            stored = stored_labels(graph.store, level, column.name)
            luck = keys.uniform(keys.subkey(seed, "read"), torch.tensor(stored.items)).numpy()
            for found, read in ((train, luck < rate), (test, (luck >= max(rate, 1 - rate)) | (rate == 1))):
                found.append((level, _subset(stored, np.asarray(read.all(1)) if level == "edge" else read)))
    return train, test


def labels_of_tasks(source: TaskSource) -> Labels:
    """The training rows of a labels table's classification tasks."""
    tasks = (source.chunk([index])[0][0] for index, classes in enumerate(source.class_counts) if classes)
    return [
        (source.level, StoredLabels(str(task.name), task.classes, task.train.items.numpy(), task.train.labels.numpy()))
        for task in tasks
    ]


def with_derived(graph: Graph, given: Labels, rule: EdgeRule, seed: int) -> Labels:
    """Also the labels that node classes give to the edges between them, and in a single graph to subgraphs."""
    found = list(given)
    for nodes in (labels for kind, labels in given if kind == "node" and len(labels.items)):
        members = torch.tensor(nodes.items, device=graph.device).sort().values
        edges = graph.topology.induce(members, members.new_tensor([0, len(members)]))
        pairs = torch.stack([members[edges.col], members[edges.rows()]], 1).cpu().numpy()
        found.append(("edge", edge_labels([pairs], nodes, graph.nodes, rule)))
        if not graph.graphs:
            found.append(("subgraph", majority_labels(graph, nodes, seed)))
    return found


def seen_items(given: Labels) -> dict[str, torch.Tensor]:
    """The "nodes" and "graphs" whose labels, or whose edges' labels, meta-learning reads."""
    ids = {"nodes": [np.zeros(0, np.int64)], "graphs": [np.zeros(0, np.int64)]}
    for kind, labels in given:
        ids["graphs" if kind == "graph" else "nodes"].append(labels.items.ravel())
    return {name: torch.from_numpy(np.unique(np.concatenate(parts))) for name, parts in ids.items()}


@dataclass(frozen=True)
class Contrast:
    """One class against another, or against all the rest."""

    name: str
    labels: StoredLabels
    one: int
    other: int | None

    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        items, labels = self.labels.items, self.labels.labels
        return items[labels == self.one], items[labels != self.one if self.other is None else labels == self.other]


def _contrasts(labels: StoredLabels, shots: int, seed: int) -> Iterator[Contrast]:
    if labels.items.ndim == 2:  # a pair has one graph in either order, so it must not be in both support and query
        labels = _subset(labels, np.unique(np.sort(labels.items, 1), axis=0, return_index=True)[1])
    counts, names = np.bincount(labels.labels), labels.classes or []
    large = sorted((counts > shots).nonzero()[0].tolist(), key=lambda c: keys.subkey(seed, "classes", c))
    chosen = sorted(large[:MAX_CLASSES])
    for one, other in itertools.combinations(chosen, 2):
        yield Contrast(f"{labels.name}: {names[one]} or {names[other]}", labels, one, other)
    for one in chosen if np.count_nonzero(counts) > 2 else ():
        if len(labels.labels) - counts[one] > shots:
            yield Contrast(f"{labels.name}: {names[one]} or the rest", labels, one, None)


class Episodes:
    """An episode has one task of each kind. Episode n follows from the seed, the split and n alone."""

    def __init__(self, train: Labels, test: Labels, config: EpisodeConfig, seed: int, place: str) -> None:
        """Half of each kind's tasks train, on the items of `train`. The others are tested, on those of `test`."""
        self.config, self.seed = config, seed
        self.contrasts: Mapping[Split, dict[Kind, list[Contrast]]] = {"train": {}, "test": {}}
        for kind in dict.fromkeys(kind for kind, _ in train):
            found, spare = (
                [c for its, one in labels if its == kind for c in _contrasts(one, config.shots, seed)]
                for labels in (train, test)
            )
            found.sort(key=lambda contrast: keys.subkey(seed, "split", contrast.name))
            if trained := found[: (len(found) + 1) // 2]:
                self.contrasts["train"][kind], names = trained, {contrast.name for contrast in trained}
                if unseen := [contrast for contrast in spare if contrast.name not in names]:
                    self.contrasts["test"][kind] = unseen
        if not self.contrasts["train"]:
            raise InputError(
                f"{place}: meta-learning needs two classes with more than {config.shots} labelled items each, and "
                "found none. Label more items, or lower --set shots=N."
            )

    def count(self, split: Split) -> int:
        return sum(map(len, self.contrasts[split].values()))

    def tasks(self, split: Split, numbers: Sequence[int]) -> dict[Kind, list[Task]]:
        """These episodes' tasks. A task's support set is its `train`, and its query set its `validation`."""
        return {kind: [self.task(split, kind, number) for number in numbers] for kind in self.contrasts[split]}

    def task(self, split: Split, kind: Kind, number: int) -> Task:
        contrasts, shots = self.contrasts[split][kind], self.config.shots
        turn, index = divmod(number, len(contrasts))
        order = np.random.default_rng(keys.subkey(self.seed, split, kind, "order", turn)).permutation(len(contrasts))
        random, contrast = np.random.default_rng(keys.subkey(self.seed, split, kind, number)), contrasts[order[index]]
        # Which side is class 1 is random. Otherwise the head learns the training tasks by heart, and fails on others.
        sides = contrast.sides()[:: random.choice([1, -1])]
        size = min(shots + self.config.queries, *map(len, sides))
        drawn = torch.from_numpy(np.stack([random.choice(side, size, replace=False) for side in sides]))
        support, query = (
            Examples(part.flatten(0, 1), torch.arange(2).repeat_interleave(part.shape[1]))
            for part in drawn.split([shots, size - shots], 1)
        )
        return Task(contrast.name, [0, 1], support, query)


def level_of(kind: Kind) -> Level:
    """What a kind's items are: a subgraph goes by its centre."""
    return "node" if kind == "subgraph" else kind
