"""For a ranking: the members of the earlier classes that overlap with its positives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.store.graph_store import locate
from distgp.tuning.methods.auto.folds import Folds
from distgp.tuning.methods.auto.views.base import AddScores, Expert, Experts, Ranker, View

#: An earlier class votes for its members by its cosine with the positives, raised to each of these.
POWERS = (1, 2, 3)
#: An item's votes count by their log once they are more than this share of the most that a class has.
SMOOTHING = 0.1


@dataclass
class LikeClasses(View):
    #: The items with earlier labels, ascending, and their `LabelMatrix.members`.
    items: Tensor
    members: Tensors

    @cached_property
    def _table(self) -> csr_array:
        """[items + 1, classes]. The last row is empty, and stands for every item without earlier labels."""
        ptr, classes, sizes = (self.members[name].cpu().numpy() for name in ("ptr", "classes", "sizes"))
        return csr_array((np.ones(len(classes), np.float32), classes, np.append(ptr, ptr[-1])), (len(ptr), len(sizes)))

    def _rows(self, items: Tensor) -> csr_array:
        position, is_known = locate(items, self.items)
        return self._table[position.where(is_known, len(self.items)).numpy()]

    def fit(self, folds: Folds, unlabelled: Tensor) -> list[Expert]:
        return []

    def rank(self, folds: Folds, candidates: Tensor) -> list[Ranker]:
        overlap = torch.from_numpy(folds.used.float().cpu().numpy() @ self._rows(folds.items))
        if not overlap.any():
            return []
        cosines = overlap / self.members["sizes"].cpu().clamp(min=1).sqrt()
        relative = cosines / cosines.amax(1, keepdim=True).clamp(min=torch.finfo().tiny)
        rows = self._rows(folds.with_held_out(candidates))
        rankers = []
        for power in POWERS:
            votes = relative**power
            scores = _scores(rows, votes).to(folds.labels.device)
            rankers.append(Ranker(f"power_{power}", 1 / len(POWERS), scores, {"votes": votes[-1]}))
        return rankers

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        parts = [(task, factor, tensors["votes"]) for task, own in enumerate(experts) for factor, tensors in own]
        tasks, factors, votes = zip(*parts, strict=True)
        all_votes = torch.stack(votes).cpu()

        def add_scores(total: Tensor, items: Tensor) -> None:
            scores = torch.stack(factors)[:, None] * _scores(self._rows(items), all_votes).to(total.device)
            total[:, 0].index_add_(0, torch.tensor(tasks, device=total.device), scores)

        return add_scores


def _scores(rows: csr_array, votes: Tensor) -> Tensor:
    """[rankers, items], from the items' rows and [rankers, classes] votes."""
    return torch.from_numpy(rows @ votes.numpy().T).T.div(SMOOTHING).log1p()
