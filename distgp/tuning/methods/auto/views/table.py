"""What the views of tree models share: they read a table of columns, on the CPU."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.tuning.methods.auto.folds import Folds
from distgp.tuning.methods.auto.views.base import AddScores, Experts, Influence, View


@dataclass
class TableView(View):
    #: Gives [items, columns], in any units.
    columns: Callable[[Tensor], Tensor]

    def table(self, items: Tensor) -> np.ndarray:
        return self.columns(items).cpu().numpy()

    @abstractmethod
    def scorer(self, tensors: Tensors) -> Callable[[np.ndarray], Tensor]:
        """From a table to its [items, outputs] scores, given what a prompt keeps of one expert."""

    @abstractmethod
    def leaves(self, tensors: Tensors, table: np.ndarray) -> np.ndarray:
        """[items, trees]: the number of the leaf that each reaches."""

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        scorers = [(task, factor, self.scorer(tensors)) for task, own in enumerate(experts) for factor, tensors in own]

        def add_scores(total: Tensor, items: Tensor) -> None:
            table = self.table(items)
            for task, factor, scorer in scorers:
                scores = scorer(table)
                total[task, : scores.shape[1]].addcmul_(factor, scores.T.to(total.device))

        return add_scores

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Tensor, items: Tensor) -> Influence:
        """Trees average the labels in an item's leaves (Lin and Jeon, 2006), in the scale of their own scores."""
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
