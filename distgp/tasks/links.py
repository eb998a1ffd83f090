"""Link prediction: tasks over a store's held-out edges, each test edge ranked among non-edges from the same node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.errors import InputError
from distgp.store.manifest import Level
from distgp.store.reader import Store
from distgp.store.records import StoreReference
from distgp.tasks.drawn import FewShotTasks
from distgp.tasks.items import stored_pairs
from distgp.tasks.metrics import TaskScores, TestSet
from distgp.tasks.non_edges import NonEdges
from distgp.tasks.task import Task, make_task

#: The `target` that asks for link prediction.
LINK = "link"
#: Non-edges that each test edge is ranked among.
NEGATIVES = 100
HITS = (1, 5, 10)
#: Tasks draw from at most this many held-out edges, unless one task needs more.
MAX_TRAIN_EDGES = 100_000


def wants_links(store: Store, level: Level | None, target: str | None) -> bool:
    """If `target` asks for them and names no label; or by default, where held-out edges have no label to take."""
    labels = store.manifest.labels
    if target is not None:
        return target == LINK and all(column.name != LINK for columns in labels.values() for column in columns)
    if not store.manifest.held_out or labels.get("edge") or labels.get("node"):
        return False
    return level == "edge" or (level is None and not labels.get("graph"))


@dataclass(frozen=True)
class RankingTestSet(TestSet):
    """`items` holds each edge followed by its `NEGATIVES` non-edges. Every task is scored on all of them."""

    def score(self, outputs: Tensor) -> list[TaskScores]:
        """rank = 1 + #higher + #tied / 2. MRR is the mean of 1 / rank, and Hits@n the share with rank ≤ n."""
        # Odds, because probabilities near 1 round to ties that their complements still resolve.
        odds = (outputs[..., 1].double() / outputs[..., 0]).cpu().unflatten(1, (-1, 1 + NEGATIVES))
        higher_or_tied = NEGATIVES - (odds[..., 1:] < odds[..., :1]).sum(2)
        tied = (odds[..., 1:] == odds[..., :1]).sum(2)
        results = []
        for ranks in 1 + higher_or_tied - tied.double() / 2:
            hits = {f"hits_{n}": float((ranks <= n).double().mean()) for n in HITS}
            results.append(TaskScores({"mrr": float((1 / ranks).mean()), **hits}))
        return results

    def baseline(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """A constant answer ranks nothing."""
        return [{} for _ in training_labels]


class LinkTasks(FewShotTasks):
    """Half the held-out edges are the test. A task draws `shots` others (class 1), each with a non-edge (class 0)."""

    STREAM = "links"

    def _load(self, store: Store, level: Level | None, regression: bool | None) -> None:
        if level not in (None, "edge") or regression or self.config.ways not in (None, 2):
            raise InputError(
                "tune: link prediction tells pairs of two classes apart. Leave out --level, --regression and ways."
            )
        if not store.manifest.held_out:
            raise InputError(
                f"{store.location} has no held-out edges, so the encoder would see the links that it is to predict. "
                "Shard it again with --hold-out 0.2, and pretrain on that store."
            )
        self.level = "edge"
        self.classes = [0, 1]
        self.ways = 2
        self.store_fingerprint = store.manifest.fingerprint
        non_edges = NonEdges(store)
        held_out = np.concatenate([pairs for pairs, _ in stored_pairs(store, "held-out")])
        held_out = self._rng("split").permutation(held_out[held_out[:, 0] != held_out[:, 1]])
        held_out = held_out[non_edges.unique_rows(held_out)]  # a directed graph may hold out an edge and its reverse
        test, train = np.array_split(held_out, 2)
        train = non_edges.sample(train[: max(MAX_TRAIN_EDGES, 2 * self.per_class)], 1, self._rng("training"))
        #: [n, 2, 2]: an edge and its non-edge. No pair stands twice, and none is tested on.
        self.train = train[non_edges.unique_rows(train[:, 1])]
        test = test[: max(1, self.config.test_items // (1 + NEGATIVES))]
        self.test = non_edges.sample(test, NEGATIVES, self._rng("test"), avoid=self.train[:, 1])
        if len(self.train) < self.per_class or not len(self.test):
            raise InputError(
                f"{store.location}: of its {len(held_out):,} held-out edges, {len(self.train):,} can be trained on and "
                f"{len(self.test):,} tested on, each with non-edges from the same node; --shots {self.shots} needs "
                f"{self.per_class:,} and 1. Lower --shots, or shard it again with a larger --hold-out."
            )
        chance = np.mean(1 / np.arange(1, NEGATIVES + 2))
        self.notes.append(
            f"Link prediction: {len(self.test):,} held-out edges are each ranked among {NEGATIVES} non-edges. "
            f"Guessing gives an MRR of {chance:.3f}."
        )
        self.fingerprint = digest(self.store_fingerprint, LINK, *self._arguments)

    def doubts(self, pretrained_on: Sequence[StoreReference]) -> list[str]:
        others = [reference.path for reference in pretrained_on if reference.fingerprint != self.store_fingerprint]
        warning = (
            f"Warning: the model was pretrained on {', '.join(others)}. If that holds the edges that are held out "
            "here, the model has seen the answers and the scores are too high: pretrain on this store instead."
        )
        return [warning] if others else []

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet]:
        labels = np.tile([1, 0], self.per_class)
        is_train = np.arange(len(labels)) < 2 * self.shots
        tasks = []
        for index in indices:
            rows = self._rng(index).choice(len(self.train), self.per_class, replace=False)
            tasks.append(make_task(index, [0, 1], self.train[rows].reshape(-1, 2), labels, is_train))
        items = torch.tensor(self.test.reshape(-1, 2))
        truth = (torch.arange(len(items)) % (1 + NEGATIVES) == 0).long()
        return tasks, RankingTestSet(items, truth.expand(len(tasks), -1))
