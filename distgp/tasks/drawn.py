"""Few-shot tasks drawn from a store's labels, and scored on the items that they did not draw."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field, PositiveInt

from distgp.config import Config, digest
from distgp.errors import InputError
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.store.manifest import Level
from distgp.store.reader import Store
from distgp.tasks.metrics import TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.stored import EdgeRule, default_level, stored_labels
from distgp.tasks.subgraphs import majority_labels
from distgp.tasks.task import Examples, Task


class DrawConfig(Config):
    #: The store's label column; by default its first. "link" asks for link prediction on held-out edges.
    target: str | None = None
    #: Validation items per class, on which a tuner chooses its best step.
    validation_shots: int = Field(0, ge=0)
    #: Each task takes this many classes at random, from those that have enough items. By default it takes all.
    ways: int | None = Field(None, ge=2)
    #: Tasks are scored on a fixed random sample of at most this many items.
    test_items: PositiveInt = 100_000
    edge_rule: EdgeRule = "pairs"


class DrawnTasks(TaskSource):
    """Task t follows from the seed and t alone, so every method is compared on the same tasks."""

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
        self.level, self.shots, self.config, self.seed = level or default_level(store), shots, config, seed
        subgraphs = self.level == "graph" and not store.manifest.graphs and bool(store.manifest.labels.get("node"))
        self.level = "node" if subgraphs else self.level
        stored = stored_labels(store, self.level, config.target, config.edge_rule)
        stored = majority_labels(LocalGraph(store), stored, seed) if subgraphs else stored
        self.classes, self.items, self.labels = stored.classes, stored.items, stored.labels
        if regression and self.classes is not None:
            if any(isinstance(label, str) for label in self.classes):
                raise InputError(
                    f'{store.location}: the label "{stored.name}" is not a number, so it cannot be regressed.'
                )
            self.classes, self.labels = None, np.array(self.classes, np.float32)[self.labels]
        self.notes = ["Each item is the subgraph around a node, with its majority class."] if subgraphs else []
        # A regression draws from all items, as if they were one class.
        groups = np.zeros(len(self.labels), np.int64) if self.classes is None else self.labels
        self.members = np.split(groups.argsort(kind="stable"), np.bincount(groups, minlength=1).cumsum()[:-1])
        derived = subgraphs or (self.level == "edge" and not store.manifest.labels.get("edge"))
        self.eligible = self._eligible(store, optional=derived or config.ways is not None)
        self.ways = len(self.eligible) if self.classes is None else config.ways or len(self.eligible)
        self.pool = np.arange(len(self.items))
        if len(self.pool) > config.test_items:
            self.pool = np.sort(self._generator("test").choice(len(self.pool), config.test_items, replace=False))
            self.notes.append(f"Scores are on a random {len(self.pool):,} of the {len(self.items):,} labelled items.")
        self.names = list(range(count))
        self.sizes = [self.ways * (shots + config.validation_shots)] * count
        self.class_counts = [0 if self.classes is None else self.ways] * count
        self.fingerprint = digest(
            store.manifest.fingerprint, self.level, subgraphs, shots, count, config.model_dump(), seed, regression
        )

    def withhold(self, seen: np.ndarray) -> None:
        self.pool = self.pool[~np.isin(self.items[self.pool], seen).reshape(len(self.pool), -1).any(1)]
        if not len(self.pool):
            raise InputError("--start has read every label, so none is left to score. Run meta with --set share=0.5.")
        self.notes.append(f"Scores are on the {len(self.pool):,} items whose labels the start has not read.")

    def _generator(self, *purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(keys.subkey(self.seed, "tasks", *purpose))

    def _eligible(self, store: Store, optional: bool) -> np.ndarray:
        """The classes with enough items to draw from and one to spare for testing."""
        needed = self.shots + self.config.validation_shots + 1
        counts = np.array([len(members) for members in self.members])
        eligible, short = (counts >= needed).nonzero()[0], ((counts < needed) & (counts > 0)).nonzero()[0]
        wanted = 1 if self.classes is None else self.config.ways or 2
        if len(short) and (not optional or len(eligible) < wanted):
            worst = int(short[counts[short].argmin()])
            who = "the label" if self.classes is None else f'class "{self.classes[worst]}"'
            way_out = f", or draw from the larger classes with --set ways={len(eligible)}" * (len(eligible) > 1)
            raise InputError(
                f"{store.location}: {who} has only {counts[worst]} labelled {self.level}{'s' * int(counts[worst] > 1)}"
                f", but --shots {self.shots} needs {needed}, with one to test on. Lower --shots{way_out}."
            )
        if len(eligible) < wanted:
            raise InputError(
                f"{store.location}: a task needs {wanted} classes, but only {len(eligible)} have labelled items."
            )
        if len(short):
            self.notes.append(f"Left out {len(short)} classes with fewer than {needed} items.")
        return eligible

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], TestSet]:
        tasks, truths = [], []
        for index in indices:
            random = self._generator(index)
            chosen = np.sort(random.choice(self.eligible, self.ways, replace=False))
            wanted = self.shots + self.config.validation_shots
            drawn = np.stack([random.choice(self.members[label], wanted, replace=False) for label in chosen])
            number = np.full(len(self.members), -1)
            number[chosen] = np.arange(len(chosen))

            def labels(rows: np.ndarray, number: np.ndarray = number) -> np.ndarray:
                return self.labels[rows] if self.classes is None else number[self.labels[rows]]

            train, validation = (
                Examples(torch.from_numpy(self.items[rows.ravel()]), torch.from_numpy(labels(rows.ravel())))
                for rows in np.split(drawn, [self.shots], 1)
            )
            classes = None if self.classes is None else [self.classes[label] for label in chosen]
            tasks.append(Task(index, classes, train, validation if len(validation.labels) else None))
            truth, place = labels(self.pool), self.pool.searchsorted(drawn).clip(max=len(self.pool) - 1)
            truth[place[self.pool[place] == drawn]] = np.nan if self.classes is None else -1
            truths.append(truth)
        return tasks, TestSet(torch.from_numpy(self.items[self.pool]), torch.from_numpy(np.stack(truths)))
