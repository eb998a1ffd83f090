"""Link prediction: tasks over a store's held-out edges, each test edge ranked among non-edges from the same node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.errors import InputError
from distgp.sampling import keys
from distgp.store.manifest import Level
from distgp.store.reader import Store
from distgp.store.records import StoreReference
from distgp.tasks.drawn import DrawConfig
from distgp.tasks.items import stored_pairs
from distgp.tasks.metrics import TaskScores, TestSet
from distgp.tasks.non_edges import NonEdges
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Examples, Task

#: The `target` that asks for link prediction.
LINK = "link"
#: Non-edges that each test edge is ranked among.
NEGATIVES = 100
HITS = (1, 5, 10)
#: Tasks draw from at most this many held-out edges, unless one task needs more.
POOL = 100_000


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
    """`items` holds runs of one edge and its `NEGATIVES` non-edges. Every task is scored on all of them."""

    def score(self, outputs: Tensor) -> list[TaskScores]:
        """rank = 1 + #higher + #tied / 2. MRR is the mean of 1 / rank, and Hits@n the share with rank ≤ n."""
        # Odds, because probabilities near 1 round to ties that their complements still resolve.
        odds = (outputs[..., 1].double() / outputs[..., 0]).cpu().unflatten(1, (-1, 1 + NEGATIVES))
        edge, others = odds[..., :1], odds[..., 1:]
        ranks = 1 + NEGATIVES - (others < edge).sum(2) - (others == edge).sum(2).double() / 2
        return [
            TaskScores(
                {"mrr": float((1 / rank).mean()), **{f"hits_{n}": float((rank <= n).double().mean()) for n in HITS}}
            )
            for rank in ranks
        ]

    def baseline(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """A constant answer ranks nothing."""
        return [{} for _ in training_labels]


class LinkTasks(TaskSource):
    """Half the held-out edges are the test. A task draws `shots` others (class 1), each with a non-edge (class 0)."""

    def __init__(
        self,
        store: Store,
        level: Level | None,
        shots: int,
        count: int,
        config: DrawConfig,
        seed: int,
        regression: bool | None = None,
    ) -> None:
        if level not in (None, "edge") or regression or config.ways not in (None, 2):
            raise InputError(
                "tune: link prediction tells pairs of two classes apart. Leave out --level, --regression and ways."
            )
        if not store.manifest.held_out:
            raise InputError(
                f"{store.location} has no held-out edges, so the encoder would see the links that it is to predict. "
                "Shard it again with --hold-out 0.2, and pretrain on that store."
            )
        self.level, self.shots, self.seed = "edge", shots, seed
        self.wanted, self.store = shots + config.validation_shots, store.manifest.fingerprint
        held = np.concatenate([pairs for pairs, _ in stored_pairs(store, "held-out")])
        non_edges, held = NonEdges(store), self._generator("split").permutation(held[held[:, 0] != held[:, 1]])
        held = held[non_edges.firsts(held)]  # a directed graph may hold out an edge and its reverse
        test, rest = np.array_split(held, 2)
        rest, test = rest[: max(POOL, 2 * self.wanted)], test[: max(1, config.test_items // (1 + NEGATIVES))]
        couples = non_edges.beside(rest, 1, self._generator("training"))
        #: [n, 2, 2]: an edge and its non-edge. No pair stands twice, and none is tested on.
        self.couples = couples[non_edges.firsts(couples[:, 1])]
        self.runs = non_edges.beside(test, NEGATIVES, self._generator("test"), avoid=self.couples[:, 1])
        if len(self.couples) < self.wanted or not len(self.runs):
            raise InputError(
                f"{store.location}: of its {len(held):,} held-out edges, {len(self.couples):,} can be trained on and "
                f"{len(self.runs):,} tested on, each with non-edges from the same node; --shots {shots} needs "
                f"{self.wanted:,} and 1. Lower --shots, or shard it again with a larger --hold-out."
            )
        chance = np.mean(1 / np.arange(1, NEGATIVES + 2))
        self.notes = [
            f"Link prediction: {len(self.runs):,} held-out edges are each ranked among {NEGATIVES} non-edges. "
            f"Guessing gives an MRR of {chance:.3f}."
        ]
        self.names = list(range(count))
        self.sizes, self.class_counts = [2 * self.wanted] * count, [2] * count
        self.fingerprint = digest(self.store, LINK, shots, count, config.model_dump(), seed)

    def _generator(self, purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(keys.subkey(self.seed, "links", purpose))

    def doubts(self, pretrained_on: Sequence[StoreReference]) -> list[str]:
        others = [reference.path for reference in pretrained_on if reference.fingerprint != self.store]
        warning = (
            f"Warning: the model was pretrained on {', '.join(others)}. If that holds the edges that are held out "
            "here, the model has seen the answers and the scores are too high: pretrain on this store instead."
        )
        return [warning] if others else []

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet]:
        def examples(couples: np.ndarray) -> Examples:
            return Examples(torch.from_numpy(couples.reshape(-1, 2)), torch.tensor([1, 0]).repeat(len(couples)))

        tasks = []
        for index in indices:
            drawn = self.couples[self._generator(index).choice(len(self.couples), self.wanted, replace=False)]
            train, validation = map(examples, np.split(drawn, [self.shots]))
            tasks.append(Task(index, [0, 1], train, validation if len(validation.labels) else None))
        items = torch.tensor(self.runs.reshape(-1, 2))
        truth = (torch.arange(len(items)) % (1 + NEGATIVES) == 0).long()
        return tasks, RankingTestSet(items, truth.expand(len(tasks), -1))
