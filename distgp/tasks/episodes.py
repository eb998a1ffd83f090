"""The tasks of meta-learning. They are all binary and balanced, so that one head can serve every level."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Level
from distgp.formats.prompts import TaskType
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.tasks.drawn import EdgeRule, StoredLabels, edge_labels, majority_labels, stored_labels
from distgp.tasks.items import Items
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task, make_task

Kind = Literal["node", "edge", "subgraph", "graph"]
Split = Literal["train", "test"]
Labels = list[tuple[Kind, StoredLabels]]

#: The approximate limit on the nodes or graphs whose stored labels are read.
MAX_READ = 20_000
#: The most classes of one label column that make tasks. They are chosen at random.
MAX_CLASSES = 24


class EpisodeConfig(Config):
    """The settings of the episodes that `meta` draws."""

    #: The numbers of support and query items per class. A small class gives as many query items as it has left.
    shots: PositiveInt = 5
    queries: PositiveInt = 10
    #: The share of a store's nodes and graphs whose labels are read. Tuning from the start scores only the others.
    share: float = Field(0.5, gt=0, le=1)
    edge_rule: EdgeRule = "pairs"


def labels_of_store(graph: Graph, share: float, seed: int) -> tuple[Labels, Labels]:
    """Split every class column of a store into labels to train on and labels to test on.

    A random `share` of the nodes or graphs is trained on, and others are tested on. An edge belongs to a split only if
    both its ends do. If the share leaves no others, the two splits are the same.
    """
    train: Labels = []
    test: Labels = []
    for level, columns in graph.manifest.labels.items():
        rate = min(share, MAX_READ / (graph.graphs if level == "graph" else graph.nodes))
        for column in columns:
            if column.classes is None:
                continue
            stored = stored_labels(graph.store, level, column.name)
            uniform = keys.uniform(keys.subkey(seed, "read"), torch.tensor(stored.items)).numpy()
            for split, read in ((train, uniform < rate), (test, (uniform >= max(rate, 1 - rate)) | (rate == 1))):
                split.append((level, stored.subset(np.asarray(read.all(1)) if level == "edge" else read)))
    return train, test


def labels_of_tasks(source: TaskSource) -> Labels:
    """Return the training rows of a labels table's classification tasks."""
    tasks = (source.chunk([index])[0][0] for index, kind in enumerate(source.types) if kind is not TaskType.REGRESSION)
    return [
        (source.level, StoredLabels(str(task.name), task.classes, task.train.items.numpy(), task.train.labels.numpy()))
        for task in tasks
    ]


def with_derived(graph: Graph, given: Labels, rule: EdgeRule, seed: int) -> Labels:
    """Return the given labels, and those that node classes imply for edges and for a single graph's subgraphs."""
    result = list(given)
    for nodes in (labels for kind, labels in given if kind == "node" and len(labels.items)):
        members = torch.tensor(nodes.items, device=graph.device).sort().values
        edges = graph.topology.induce(members, members.new_tensor([0, len(members)]))
        pairs = torch.stack([members[edges.col], members[edges.rows()]], 1).cpu().numpy()
        result.append(("edge", edge_labels([pairs], nodes, graph.nodes, rule)))
        if not graph.graphs:
            result.append(("subgraph", majority_labels(graph, nodes, seed)))
    return result


def seen_items(given: Labels) -> dict[str, torch.Tensor]:
    """Return the ids of the "nodes" and "graphs" whose labels, or whose edges' labels, meta-learning reads."""
    ids = {"nodes": [np.zeros(0, np.int64)], "graphs": [np.zeros(0, np.int64)]}
    for kind, labels in given:
        ids["graphs" if kind == "graph" else "nodes"].append(labels.items.ravel())
    return {name: torch.from_numpy(np.unique(np.concatenate(parts))) for name, parts in ids.items()}


@dataclass(frozen=True)
class BinaryProblem:
    """The problem of telling one class from another, or from all the rest if `other` is None."""

    name: str
    labels: StoredLabels
    one: int
    other: int | None

    def items_by_class(self) -> tuple[np.ndarray, np.ndarray]:
        labels = self.labels.labels
        is_other = labels != self.one if self.other is None else labels == self.other
        return self.labels.items[labels == self.one], self.labels.items[is_other]


def _binary_problems(given: Labels, kind: Kind, shots: int, seed: int) -> Iterator[BinaryProblem]:
    for labels in (labels for its_kind, labels in given if its_kind == kind):
        if kind == "edge":  # A pair and its reverse have the same subgraph, so only one of them may be drawn.
            labels = labels.subset(np.unique(np.sort(labels.items, 1), axis=0, return_index=True)[1])
        names = labels.classes or []
        counts = np.bincount(labels.labels)
        eligible = sorted(np.flatnonzero(counts > shots).tolist(), key=lambda c: keys.subkey(seed, "classes", c))
        chosen = sorted(eligible[:MAX_CLASSES])
        for one, other in itertools.combinations(chosen, 2):
            yield BinaryProblem(f"{labels.name}: {names[one]} or {names[other]}", labels, one, other)
        for one in chosen:
            if np.count_nonzero(counts) > 2 and len(labels.labels) - counts[one] > shots:
                yield BinaryProblem(f"{labels.name}: {names[one]} or the rest", labels, one, None)


class Episodes:
    """The episodes of a run, each with one task of every `Kind`. Episode n depends only on the seed, split and n."""

    def __init__(self, train: Labels, test: Labels, config: EpisodeConfig, seed: int, place: str) -> None:
        """Use half of each kind's problems for training, on the items of `train`, and the rest on those of `test`."""
        self.config = config
        self.seed = seed
        self.problems: Mapping[Split, dict[Kind, list[BinaryProblem]]] = {"train": {}, "test": {}}
        for kind in dict.fromkeys(kind for kind, _ in train):
            problems = list(_binary_problems(train, kind, config.shots, seed))
            if not problems:
                continue
            problems.sort(key=lambda problem: keys.subkey(seed, "split", problem.name))
            self.problems["train"][kind] = problems[: (len(problems) + 1) // 2]
            trained = {problem.name for problem in self.problems["train"][kind]}
            if unseen := [one for one in _binary_problems(test, kind, config.shots, seed) if one.name not in trained]:
                self.problems["test"][kind] = unseen
        if not self.problems["train"]:
            raise InputError(
                f"{place}: meta-learning needs two classes with more than {config.shots} labelled items each, and "
                "found none. Label more items, or lower --set shots=N."
            )

    def count(self, split: Split) -> int:
        return sum(map(len, self.problems[split].values()))

    def tasks(self, split: Split, numbers: Sequence[int]) -> dict[Kind, list[Task]]:
        """Return the tasks of these episodes.

        Each has its support set in `train`, and its query set in `validation`.
        """
        return {kind: [self.task(split, kind, number) for number in numbers] for kind in self.problems[split]}

    def task(self, split: Split, kind: Kind, number: int) -> Task:
        problems = self.problems[split][kind]
        epoch, index = divmod(number, len(problems))
        order = np.random.default_rng(keys.subkey(self.seed, split, kind, "order", epoch)).permutation(len(problems))
        problem = problems[order[index]]
        rng = np.random.default_rng(keys.subkey(self.seed, split, kind, number))
        # Which class is number 1 is random. Otherwise the head learns the training tasks by heart, and fails on others.
        by_class = problem.items_by_class()[:: rng.choice([1, -1])]
        size = min(self.config.shots + self.config.queries, *map(len, by_class))
        items = np.concatenate([rng.choice(members, size, replace=False) for members in by_class])
        is_support = np.arange(len(items)) % size < self.config.shots
        return make_task(problem.name, [0, 1], Items(level_of(kind), items), np.arange(2).repeat(size), is_support)


def level_of(kind: Kind) -> Level:
    """Return the level of a kind's items. A subgraph is identified by its centre node."""
    return "node" if kind == "subgraph" else kind
