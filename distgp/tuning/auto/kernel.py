"""Kernel ridge regression on the labelled molecules themselves, with no landmarks in between.

A molecule's value is best told by its closest labelled relatives, which landmarks blur. Classes gain little from that,
so only regressions get this view.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from cachetools import LRUCache
from torch import Tensor

from distgp.io.tensors import Tensors, fingerprint
from distgp.representation.graphs import molecule_kernel
from distgp.representation.statistics import Rows
from distgp.tasks.items import Items
from distgp.tuning.auto.view import AddScores, Expert, Experts, Folds, Influence, View, task_by_task

#: The most labels of a task. Its time grows with their cube, and its prompt keeps the row of each.
MAX_LABELS = 4096
#: The variance of the values' noise, as a share of that of the values.
PENALTY = 0.05
#: The most numbers that are kept between questions: the rows and the inverse kernel of one task with `MAX_LABELS`.
KEPT_VALUES = 1 << 25


@dataclass
class ExactKernel(View):
    """A view with one expert. Its prompt holds the labelled molecules' rows, so it answers on any store."""

    #: Returns the rows that `molecule_kernel` compares.
    rows: Rows
    #: The latest unpacked rows of prompts, and inverse kernels of explanations, which further questions need again.
    _kept: LRUCache[str, Tensor] = field(default_factory=lambda: LRUCache(KEPT_VALUES, torch.numel), repr=False)

    def _remembered(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        if (found := self._kept.get(key)) is None:
            self._kept[key] = found = compute()
        return found

    def _inverse(self, labelled: Tensor) -> Tensor:
        kernel = molecule_kernel(labelled, labelled).double()
        kernel.diagonal().add_(PENALTY)
        return torch.cholesky_inverse(torch.linalg.cholesky(kernel))

    @task_by_task
    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        if not folds.regression or folds.size > MAX_LABELS:
            return []
        rows = self.rows(folds.items).half()
        inverse = self._inverse(rows.float())
        factors = inverse @ folds.targets().double()
        out_of_sample = folds.targets(slice(folds.held_out)).clone()
        for used in folds.used[:-1]:  # A block of the inverse gives the errors of the fit that leaves that block out.
            left_out = (~used).nonzero()[:, 0]
            out_of_sample[left_out] -= torch.linalg.solve(
                inverse[left_out[:, None], left_out], factors[left_out]
            ).float()
        packed = bytearray(zlib.compress(rows.cpu().numpy().tobytes(), 1))
        tensors = {"rows": torch.frombuffer(packed, dtype=torch.uint8), "factors": factors[:, 0].float()}
        return [Expert("exact", 1.0, out_of_sample, out_of_sample.new_zeros(1, 0), tensors)]

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        parts = [
            (task, factor, own, fingerprint(own)) for task, of_task in enumerate(experts) for factor, own in of_task
        ]

        def add_scores(total: Tensor, items: Items) -> None:
            asked = self.rows(items)
            for task, factor, tensors, key in parts:
                labelled = self._remembered(key, partial(_labelled_rows, tensors))
                total[task, 0] += factor * molecule_kernel(asked, labelled) @ tensors["factors"]

        return add_scores

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> Influence:
        """Return the exact influence of each label."""
        labelled = self.rows(folds.items)
        inverse = self._remembered(fingerprint({"labelled": folds.items.tensor}), partial(self._inverse, labelled))
        likeness = molecule_kernel(self.rows(items), labelled).double() @ inverse / inverse.diagonal()
        return Influence(likeness.float(), (inverse @ folds.targets().double()).float())


def _labelled_rows(tensors: Tensors) -> Tensor:
    """Return the rows that a prompt has saved. They are mostly zeros, and stay compressed until they are needed."""
    unpacked = bytearray(zlib.decompress(tensors["rows"].cpu().numpy().tobytes()))
    factors = tensors["factors"]
    return torch.frombuffer(unpacked, dtype=torch.float16).view(len(factors), -1).to(factors)
