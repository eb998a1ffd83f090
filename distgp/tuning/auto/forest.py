"""A random forest on wide columns, for tasks with few labels. scikit-learn grows it, and it runs on the CPU.

Each fold grows some of the trees. Those give that fold's out-of-sample scores, and all trees together are the forest.
"""

from typing import Any

import numpy as np
import sklearn.tree
import torch

from distgp.io.tensors import Tensors
from distgp.jit import jit
from distgp.tasks.items import Items
from distgp.tuning.auto.trees import TableScorer, TableView
from distgp.tuning.auto.view import Expert, Folds, task_by_task

#: The number of trees. Twice as many gave no gain.
TREES = 150
#: The bounds on a task's labels. With fewer the trees are stumps, and with more they cost far more than other views.
MIN_LABELS = 8
MAX_LABELS = 160


class Forest(TableView):
    """A view with one expert, a random forest."""

    @task_by_task
    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        if not (folds.count and MIN_LABELS <= len(folds.items) <= MAX_LABELS):
            return []
        table = self.table(folds.items)
        targets = folds.targets().cpu().numpy()
        used = folds.used[:-1].cpu().numpy()
        random = np.random.RandomState(0)
        parts = [_grow(table[rows], targets[rows], TREES // folds.count, random) for rows in used]
        device = folds.labels.device
        held_out = torch.stack([self.scorer(_packed(part))(table[: folds.held_out]) for part in parts]).to(device)
        tensors = _packed([tree for part in parts for tree in part])
        pool = self.scorer(tensors)(self.table(unlabelled)).T.to(device)
        return [Expert("forest", 1.0, folds.out_of_sample(held_out), pool, tensors)]

    @staticmethod
    def scorer(tensors: Tensors) -> TableScorer:
        """Return the function that gives the mean of the leaves which each row of a table reaches."""
        nodes = _nodes(tensors)
        value = tensors["value"].float().cpu().numpy()
        return lambda table: torch.from_numpy(_mean_leaves(_leaves(table, *nodes), nodes[0], value))

    def leaves(self, tensors: Tensors, table: np.ndarray) -> np.ndarray:
        return _leaves(table, *_nodes(tensors))


def _grow(table: np.ndarray, targets: np.ndarray, count: int, random: np.random.RandomState) -> list[Any]:
    """Grow `count` regression trees. On one-hot classes, squared error gives the same splits as Gini impurity.

    scikit-learn's input checks are skipped, because they would take most of the time.
    """
    with sklearn.config_context(skip_parameter_validation=True):
        models = [sklearn.tree.DecisionTreeRegressor(max_features="sqrt", random_state=random) for _ in range(count)]
        return [model.fit(table, targets, check_input=False).tree_ for model in models]


def _packed(trees: list[Any]) -> Tensors:
    """Return the nodes of all trees as flat tensors.

    A leaf has a negative column, and a left child follows its parent.
    """
    arrays = {
        "sizes": np.array([tree.node_count for tree in trees], np.int16),
        "column": np.concatenate([tree.feature for tree in trees]).astype(np.int16),
        "threshold": np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
        "right": np.concatenate([tree.children_right for tree in trees]).astype(np.int16),
        "value": np.concatenate([tree.value[..., 0] for tree in trees]).astype(np.float16),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _nodes(tensors: Tensors) -> list[np.ndarray]:
    return [tensors[name].cpu().numpy() for name in ("sizes", "column", "threshold", "right")]


@jit(boundscheck=True)
def _leaves(
    table: np.ndarray, sizes: np.ndarray, column: np.ndarray, threshold: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return the [items, trees] leaf that each item reaches, numbered from its tree's root."""
    leaves = np.empty((len(table), len(sizes)), np.int32)
    for item, row in enumerate(table):
        root = 0
        for tree, size in enumerate(sizes):
            node = root
            while column[node] >= 0:
                node = node + 1 if row[column[node]] <= threshold[node] else root + right[node]
            leaves[item, tree] = node - root
            root += size
    return leaves


@jit(boundscheck=True)
def _mean_leaves(leaves: np.ndarray, sizes: np.ndarray, value: np.ndarray) -> np.ndarray:
    total = np.zeros((len(leaves), value.shape[1]), np.float32)
    for item in range(len(leaves)):
        root = 0
        for tree, size in enumerate(sizes):
            for output in range(value.shape[1]):
                total[item, output] += value[root + leaves[item, tree], output] / len(sizes)
            root += size
    return total
