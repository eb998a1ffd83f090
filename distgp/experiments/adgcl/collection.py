"""What AD-GCL's protocols share: labelled collections, their fixed splits, and result rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from distgp.config import Config
from distgp.errors import InputError
from distgp.experiments.context import ExperimentContext, tune_and_score, tuner_options
from distgp.nn.model import Model
from distgp.ops.products import pool
from distgp.pretraining.trainer import Trainer
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.tasks.metrics import TestSet
from distgp.tasks.stored import StoredLabels, stored_labels
from distgp.tasks.task import make_task
from distgp.tuning.scores import SHARES
from distgp.tuning.spec import TunerSpec

#: The share of a fold's training part that validates.
VALIDATION_SHARE = 0.2
GRAPHS_PER_BATCH = 256


@dataclass(frozen=True)
class Split:
    """Disjoint positions among the labelled graphs."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def has_classes(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "i"


def score(y_pred: np.ndarray | np.number, y_true: np.ndarray) -> float:
    """Accuracy, or RMSE."""
    return float((y_pred == y_true).mean() if has_classes(y_true) else np.sqrt(np.square(y_pred - y_true).mean()))


def k_folds(labels: np.ndarray, count: int, seed: int, validation_share: float = VALIDATION_SHARE) -> list[Split]:
    """Each fold is the test part once, and a share of the rest validates. Classes are stratified."""
    state = keys.subkey(seed, "folds") % 2**32
    splitter = StratifiedKFold if has_classes(labels) else KFold
    splits = []
    for rest, test in splitter(count, shuffle=True, random_state=state).split(labels, labels):
        strata = labels[rest] if has_classes(labels) else None
        train, validation = train_test_split(rest, test_size=validation_share, stratify=strata, random_state=state)
        splits.append(Split(train, validation, test))
    return splits


def group_split(groups: np.ndarray) -> Split:
    """The 80/10/10 scaffold split: whole groups, largest first, go to the first part that has room for them.

    Of equally large groups, the one that begins later in the store goes first.
    """
    _, first, index, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    part = np.full(len(sizes), 2)
    taken = [0, 0]
    for group in np.lexsort((first, sizes))[::-1]:
        for candidate, tenths in enumerate((8, 9)):
            if 10 * (sum(taken[: candidate + 1]) + sizes[group]) <= tenths * len(groups):
                part[group] = candidate
                taken[candidate] += sizes[group]
                break
    return Split(*(np.flatnonzero(part[index] == number) for number in range(3)))


@dataclass(frozen=True)
class Collection(StoredLabels):
    """A store's labelled graphs."""

    graph: Graph
    device: str

    @property
    def metric(self) -> str:
        return "accuracy" if has_classes(self.labels) else "rmse"

    def folds(self, count: int, seed: int, validation_share: float = VALIDATION_SHARE) -> list[Split]:
        try:
            return k_folds(self.labels, count, seed, validation_share)
        except ValueError as error:
            raise InputError(
                f"{self.graph.store.location}: too few labelled graphs for these splits ({str(error).rstrip('.')}). "
                "Use fewer folds, or a larger collection."
            ) from None

    def scaffold_split(self) -> Split:
        store = self.graph.store
        if not store.manifest.grouped:
            raise InputError(f"{store.location} has no groups to split by. Shard molecules, whose scaffolds are those.")
        split = group_split(store.table("graphs", ["group"])["group"].to_numpy()[self.items])
        fewest = 2 if has_classes(self.labels) else 1
        for name, part in vars(split).items():
            if len(np.unique(self.labels[part])) < fewest:
                raise InputError(
                    f"{store.location}: the {name} part of its scaffold split is empty or holds one class. "
                    "Use a collection with more scaffolds."
                )
        return split

    @torch.no_grad()
    def embeddings(self, trainer: Trainer) -> np.ndarray:
        """The labelled graphs' summed node vectors, from the encoder as it now is, in eval mode."""
        encoder = trainer.objective.encoder.eval()
        items = torch.from_numpy(self.items).to(self.graph.device)
        batches = map(trainer.loader.samplers[0].graphs, items.split(GRAPHS_PER_BATCH))
        vectors = torch.cat([pool(encoder(batch), batch.ptr) for batch in batches])
        encoder.train()
        return vectors.cpu().numpy()

    def test_scores(self, model: Model, method: str, options: Mapping, split: Split, seed: int) -> dict[str, float]:
        """The scores of a tuning method, which is given the training and validation labels only."""
        rows = np.concatenate([split.train, split.validation])
        task = make_task(self.name, self.classes, self.items[rows], self.labels[rows], np.isin(rows, split.train))
        test_set = TestSet(torch.tensor(self.items[split.test]), torch.tensor(self.labels[None, split.test]))
        spec = TunerSpec(method, tuner_options(method, options, "tune"), model, self.graph, "graph", self.device, seed)
        (scores,) = tune_and_score(spec, [task], test_set)
        return scores | ({"rmse": scores["mse"] ** 0.5} if "mse" in scores else {})

    def constant_score(self, split: Split) -> float:
        """The score of always answering the test part's largest class, or the mean training value."""
        y_true = self.labels[split.test]
        return score(np.bincount(y_true).argmax() if has_classes(y_true) else self.labels[split.train].mean(), y_true)


class ProtocolSettings(Config):
    #: The stores to score, by name; by default all.
    stores: list[str] | None = None
    #: How many seeds, counting from the job's. Rows hold the mean and the standard deviation over them.
    seeds: PositiveInt = 3

    def graphs(self, context: ExperimentContext) -> dict[str, Graph]:
        return {name: context.graph(name) for name in self.stores or context.stores}

    def collections(self, context: ExperimentContext) -> dict[str, Collection]:
        collections = {}
        for name, graph in self.graphs(context).items():
            if not graph.manifest.labels.get("graph"):
                raise InputError(f'experiment: the store "{name}" has no graph labels. Name others under "stores".')
            labels = stored_labels(graph.store, "graph")
            collections[name] = Collection(**vars(labels), graph=graph, device=context.executor.device)
        return collections

    def seed_range(self, context: ExperimentContext) -> range:
        return range(context.seed, context.seed + self.seeds)


def result_row(store: str, variant: str, metric: str, values: Sequence[float], **more: float | str) -> dict[str, Any]:
    """The mean and standard deviation of one value per seed. Shares are in per cent."""
    scaled = np.array(values) * (100 if metric in SHARES else 1)
    spread = {"mean": float(scaled.mean()), "std": float(scaled.std())}
    return {"store": store, "variant": variant, **more, "metric": metric, **spread}
