"""What the views of tree models share: they read a table of columns, on the CPU."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.tuning.methods.auto.views.base import AddScores, Experts, View


@dataclass
class TableView(View):
    #: Gives [items, columns], in any units.
    columns: Callable[[Tensor], Tensor]

    def table(self, items: Tensor) -> np.ndarray:
        return self.columns(items).cpu().numpy()

    @abstractmethod
    def scores(self, tensors: Tensors, table: np.ndarray) -> Tensor:
        """[items, outputs], from what a prompt keeps of one expert."""

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        return partial(self._add_scores, experts)

    def _add_scores(self, experts: Experts, total: Tensor, items: Tensor) -> None:
        table = self.table(items)
        for of_task, own in zip(total, experts, strict=True):
            for factor, tensors in own:
                scores = self.scores(tensors, table)
                of_task[: scores.shape[1]] += factor * scores.T.to(total.device)
