"""Views that read a table of columns on the CPU, and the gradient-boosted trees of LightGBM."""

import zlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.representation.statistics import Rows
from distgp.tasks.items import Items
from distgp.tuning.auto.view import AddScores, Expert, Experts, Folds, Influence, View, task_by_task

#: With fewer labels than this, in total or per class on average, trees find nothing that the linear experts miss.
MIN_LABELS = 64
MIN_LABELS_PER_CLASS = 25
#: The most classes for which trees are grown. Each class costs a tree in every round.
MAX_CLASSES = 20
#: The number of boosting rounds grows with the root of the number of labels, within these bounds.
MIN_ROUNDS = 40
MAX_ROUNDS = 300
ROUNDS_PER_ROOT = 2
#: A leaf must hold this share of the labels. That minimum is kept between `MIN_LEAF` and `BoostedTrees.MAX_LEAF`.
LEAF_SHARE = 0.05
MIN_LEAF = 3
#: Each tree reads this share of the columns, chosen at random, but no more than this many.
COLUMN_SHARE = 0.6
COLUMNS_PER_TREE = 64
#: A function from an [items, columns] table to its [items, outputs] scores.
TableScorer = Callable[[np.ndarray], Tensor]
PARAMETERS = {
    "num_leaves": 12,
    "lambda_l2": 1.0,
    "max_bin": 63,
    "min_data_in_bin": 1,
    # One thread and one layout, so that a task's result does not depend on its worker.
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}


@dataclass
class TableView(View):
    """A view whose experts are trees on a table of columns."""

    #: Returns the [items, columns] table, in any units.
    columns: Rows

    def table(self, items: Items) -> np.ndarray:
        return self.columns(items).cpu().numpy()

    @staticmethod
    @abstractmethod
    def scorer(tensors: Tensors) -> TableScorer:
        """Return the function that scores a table, given the saved tensors of one expert."""

    @abstractmethod
    def leaves(self, tensors: Tensors, table: np.ndarray) -> np.ndarray:
        """Return the [items, trees] number of the leaf that each row of a table reaches."""

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        scorers = [(task, factor, self.scorer(tensors)) for task, own in enumerate(experts) for factor, tensors in own]

        def add_scores(total: Tensor, items: Items) -> None:
            table = self.table(items)
            for task, factor, scorer in scorers:
                scores = scorer(table)
                total[task, : scores.shape[1]].addcmul_(factor, scores.T.to(total.device))

        return add_scores

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> Influence:
        """Return each label's influence, treating trees as averages of their leaves' labels (Lin and Jeon, 2006)."""
        table = self.table(folds.items)
        leaves = self.leaves(tensors, np.concatenate([table, self.table(items)]))
        count, trees = leaves.shape
        per_tree = int(leaves.max()) + 1
        entries = (np.ones(leaves.size), (leaves + per_tree * np.arange(trees)).ravel(), trees * np.arange(count + 1))
        members = csr_array(entries, (count, trees * per_tree))
        labelled = members[: len(table)]
        likeness = members[len(table) :] @ diags_array(1 / labelled.sum(0).clip(min=1) / trees) @ labelled.T
        targets = folds.targets() - folds.targets().mean(0)
        scores = self.scorer(tensors)(table).to(targets.device)
        slope = (scores * targets).sum() / targets.square().sum().clamp(min=torch.finfo().tiny)
        return Influence(targets.new_tensor(likeness.toarray()), slope * targets)


class BoostedTrees(TableView):
    """A view with one expert, LightGBM's gradient-boosted trees."""

    RATE = 0.07
    MAX_LEAF = 20
    #: The most rows × columns in the training table. Labels beyond that are left out at random.
    MAX_VALUES = 1 << 24

    @task_by_task
    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        count = len(folds.items)
        if count < max(MIN_LABELS, MIN_LABELS_PER_CLASS * folds.outputs) or folds.outputs > MAX_CLASSES:
            return []
        pool = self.table(unlabelled)
        others = folds.held_out + np.random.default_rng(0).permutation(count - folds.held_out)
        rows = np.concatenate([np.arange(folds.held_out), others[: self.MAX_VALUES // pool.shape[1]]])
        table = self.table(folds.items[rows])
        labels = folds.labels.cpu().numpy()[rows]
        held_out = []
        for used in folds.used.cpu().numpy()[:, rows]:
            columns = self.chosen_columns(table[used], labels[used], folds.outputs)
            booster = self._boost(table[np.ix_(used, columns)], labels[used], folds.outputs)
            held_out.append(_scores(booster, table[: folds.held_out, columns], folds.outputs))
        device = folds.labels.device
        packed = bytearray(zlib.compress(booster.model_to_string().encode()))
        tensors = {"model": torch.frombuffer(packed, dtype=torch.uint8), "outputs": torch.tensor(folds.outputs)}
        tensors["columns"] = torch.tensor(columns)
        pool_scores = _scores(booster, pool[:, columns], folds.outputs).T.to(device)
        return [Expert("boosted", 1.0, folds.out_of_sample(torch.stack(held_out).to(device)), pool_scores, tensors)]

    def _boost(self, table: np.ndarray, labels: np.ndarray, outputs: int) -> Any:
        import lightgbm  # It takes a second to import, and few jobs need it.

        objective: dict[str, Any] = {"objective": "multiclass", "num_class": outputs}
        if outputs <= 2:
            objective = {"objective": "regression" if outputs == 1 else "binary"}
        leaf = int(np.clip(LEAF_SHARE * len(table), MIN_LEAF, self.MAX_LEAF))
        rounds = int(np.clip(ROUNDS_PER_ROOT * len(table) ** 0.5, MIN_ROUNDS, MAX_ROUNDS))
        sizes = {
            "learning_rate": self.RATE,
            "min_data_in_leaf": leaf,
            "feature_fraction": min(COLUMN_SHARE, COLUMNS_PER_TREE / table.shape[1]),
        }
        return lightgbm.train(PARAMETERS | objective | sizes, lightgbm.Dataset(table, labels), rounds)

    def chosen_columns(self, table: np.ndarray, labels: np.ndarray, outputs: int) -> np.ndarray:
        """Return the indices of the columns that one fit reads."""
        return np.arange(table.shape[1])

    @staticmethod
    def scorer(tensors: Tensors) -> TableScorer:
        booster = _unpacked(tensors["model"].cpu().numpy().tobytes())
        columns = tensors["columns"].cpu().numpy()
        outputs = int(tensors["outputs"])
        return lambda table: _scores(booster, table[:, columns], outputs)

    def leaves(self, tensors: Tensors, table: np.ndarray) -> np.ndarray:
        booster = _unpacked(tensors["model"].cpu().numpy().tobytes())
        found = booster.predict(table[:, tensors["columns"].cpu().numpy()], pred_leaf=True, num_threads=1)
        return found.reshape(len(table), -1)


@lru_cache(maxsize=16)
def _unpacked(packed: bytes) -> Any:
    import lightgbm

    return lightgbm.Booster(model_str=zlib.decompress(packed).decode())


def _scores(booster: Any, table: np.ndarray, outputs: int) -> Tensor:
    """Return a booster's [items, outputs] logits or values for a table."""
    scores = torch.from_numpy(booster.predict(table, raw_score=True, num_threads=1)).float().view(len(table), -1)
    return torch.cat([-scores, scores], 1) / 2 if outputs == 2 else scores
