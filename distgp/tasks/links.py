"""Link prediction on a store's held-out edges, in which each test edge is ranked among non-edges from its source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.errors import InputError
from distgp.formats.manifest import Level
from distgp.store.reader import Store
from distgp.tasks.drawn import FewShotTasks
from distgp.tasks.ids import stored_node_types, stored_pairs
from distgp.tasks.items import Items
from distgp.tasks.metrics import Evidence, TaskScores, TestSet
from distgp.tasks.population import Population
from distgp.tasks.task import Task, make_task

#: The `target` that asks for link prediction.
LINK = "link"
#: The number of non-edges that each test edge is ranked among.
NEGATIVES = 100
HITS = (1, 5, 10)
#: Tasks draw from at most this many held-out edges, unless one task needs more.
MAX_TRAIN_EDGES = 100_000
#: For each pass over the edges, the number of candidates that are drawn for each non-edge that is still missing.
TRIES = (4, 32, 256)
#: A pass checks at most this many candidates.
MAX_CANDIDATES = 1 << 22


def wants_links(store: Store, level: Level | None, target: str | None) -> bool:
    """Return whether the drawn tasks are link prediction.

    They are if `target` is "link" and no label column has that name. Without a target, they are if the store has
    held-out edges but no labels for them.
    """
    labels = store.manifest.labels
    if target is not None:
        return target == LINK and all(column.name != LINK for columns in labels.values() for column in columns)
    if not store.manifest.held_out or labels.get("edge") or labels.get("node"):
        return False
    return level == "edge" or (level is None and not labels.get("graph"))


class NonEdges:
    """A sampler of pairs that are not edges. It streams the edges, so the graph need not fit in memory."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # A target is replaced only by a node of its group: the same graph of a collection, and the same node type.
        self._group = np.zeros(store.manifest.nodes, np.int64)
        if store.manifest.graphs:
            self._group = np.arange(store.manifest.graphs).repeat(store.table("graphs", ["size"])["size"].to_numpy())
        if store.manifest.kinds:
            self._group = 2 * self._group + stored_node_types(store)
        self._members = self._group.argsort(kind="stable")
        self._sizes = np.bincount(self._group)

    def _codes(self, pairs: np.ndarray) -> np.ndarray:
        """Return one number for each of the [..., 2] pairs, which is the same in both directions."""
        src, dst = pairs[..., 0], pairs[..., 1]
        return np.minimum(src, dst) * self.store.manifest.nodes + np.maximum(src, dst)

    def unique_rows(self, pairs: np.ndarray) -> np.ndarray:
        """Return the rows of the [n, 2] pairs that neither repeat nor reverse an earlier row."""
        return np.sort(np.unique(self._codes(pairs), return_index=True)[1])

    def sample(
        self, edges: np.ndarray, count: int, rng: np.random.Generator, avoid: np.ndarray | None = None
    ) -> np.ndarray:
        """Draw `count` non-edges from the source of each of the [n, 2] edges, uniformly and with replacement.

        No drawn pair is an edge, a held-out edge or one of the pairs to `avoid`, in either direction.

        Returns:
            An [m, 1 + count, 2] array of each edge and its non-edges. An edge is left out if its source is linked to
            all or nearly all nodes of its target's group.
        """
        result = edges[:, None].repeat(1 + count, 1)
        result[:, 1:, 1] = -1
        starts = self._sizes.cumsum() - self._sizes
        for tries in TRIES:
            edge, slot = (result[..., 1] < 0).nonzero()
            if not len(edge):
                break
            group = self._group[edges[edge, 1], None]
            shape = (len(edge), max(1, min(tries, MAX_CANDIDATES // len(edge))))
            targets = self._members[starts[group] + rng.integers(self._sizes[group], size=shape)]
            pairs = np.stack(np.broadcast_arrays(edges[edge, :1], targets), 2)
            free = (pairs[..., 0] != targets) & ~self.linked(pairs)
            if avoid is not None:
                free &= ~np.isin(self._codes(pairs), self._codes(avoid))
            result[edge, slot, 1] = np.where(free.any(1), targets[np.arange(len(edge)), free.argmax(1)], -1)
        return result[(result[..., 1] >= 0).all(1)]

    def linked(self, pairs: np.ndarray) -> np.ndarray:
        """Return whether each of the [..., 2] pairs is an edge or a held-out edge, in either direction."""
        wanted, index = np.unique(self._codes(pairs), return_inverse=True)
        linked = np.zeros(len(wanted), bool)
        is_source = np.zeros(self.store.manifest.nodes, bool)
        is_source[pairs[..., 0]] = True
        for table in self.store.manifest.edge_tables:
            for batch in self.store.batches(table, ("src", "dst")):
                src, dst = batch["src"].to_numpy(), batch["dst"].to_numpy()
                near = is_source[src] | is_source[dst]
                codes = self._codes(np.stack([src[near], dst[near]], 1))
                positions = wanted.searchsorted(codes).clip(max=len(wanted) - 1)
                linked[positions[wanted[positions] == codes]] = True
        return linked[index].reshape(pairs.shape[:-1])


@dataclass(frozen=True)
class RankingTestSet(TestSet):
    """The test set that all link tasks share. In `items`, each edge is followed by its `NEGATIVES` non-edges."""

    def score(self, outputs: Tensor, positives: Sequence[int | None] = ()) -> list[TaskScores]:
        """Return each task's MRR and Hits@n, where an edge's rank is 1 + higher non-edges + tied non-edges / 2."""
        # Odds, because probabilities near 1 round to ties that their complements still resolve.
        odds = (outputs[..., 1].double() / outputs[..., 0]).cpu().unflatten(1, (-1, 1 + NEGATIVES))
        edge, negatives = odds.split([1, NEGATIVES], 2)
        results = []
        for ranks in 1 + NEGATIVES - (negatives < edge).sum(2) - (negatives == edge).sum(2).double() / 2:
            hits = {f"hits_{n}": float((ranks <= n).double().mean()) for n in HITS}
            # By chance, the share of its non-edges that an edge beats is uniform, with a variance of 1/12.
            evidence = Evidence(0.5 - float(ranks.mean() - 1) / NEGATIVES, 12.0 * len(ranks))
            results.append(TaskScores({"mrr": float((1 / ranks).mean()), **hits}, evidence=evidence))
        return results

    def constant_scores(self, training_labels: list[Tensor]) -> list[dict[str, float]]:
        """Return no scores, because a constant answer ranks nothing."""
        return [{} for _ in training_labels]


class LinkTasks(FewShotTasks):
    """Few-shot link prediction tasks, which are scored on half of the held-out edges.

    A task draws `shots` edges from the other half (class 1), each with one non-edge (class 0).
    """

    STREAM = "links"
    links = "held-out"

    def _load(self, store: Store, level: Level | None, regression: bool | None) -> None:
        if level not in (None, "edge") or regression or self._listed or self.config.ways not in (None, 2):
            raise InputError(
                "tune: link prediction tells pairs of two classes apart. Leave out --level, --regression, "
                "--population and ways."
            )
        if not store.manifest.held_out:
            raise InputError(
                f"{store.location} has no held-out edges, so the encoder would see the links that it is to predict. "
                "Shard it again with --hold-out 0.2, and pretrain on that store."
            )
        self.level = "edge"
        self.population = Population(store, "edge")
        self.classes = [0, 1]
        self.ways = 2
        non_edges = NonEdges(store)
        held_out = np.concatenate([pairs for pairs, _ in stored_pairs(store, "held-out")])
        held_out = self._rng("split").permutation(held_out[held_out[:, 0] != held_out[:, 1]])
        held_out = held_out[non_edges.unique_rows(held_out)]  # A directed graph may hold out an edge and its reverse.
        test, train = np.array_split(held_out, 2)
        train = non_edges.sample(train[: max(MAX_TRAIN_EDGES, 2 * self.per_class)], 1, self._rng("training"))
        #: The [n, 2, 2] training edges, each with its non-edge. No pair occurs twice, and none is tested on.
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
        self.fingerprint = digest(store.manifest.fingerprint, LINK, *self._arguments)

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet]:
        labels = np.tile([1, 0], self.per_class)
        is_train = np.arange(len(labels)) < 2 * self.shots
        tasks = []
        for index in indices:
            rows = self._rng(index).choice(len(self.train), self.per_class, replace=False)
            tasks.append(make_task(index, [0, 1], Items("edge", self.train[rows].reshape(-1, 2)), labels, is_train))
        items = Items("edge", self.test.reshape(-1, 2))
        truth = (torch.arange(len(items)) % (1 + NEGATIVES) == 0).long()
        return tasks, RankingTestSet(items, truth.expand(len(tasks), -1))
