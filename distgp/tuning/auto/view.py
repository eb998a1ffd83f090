"""What the default tuner mixes: views of the items, the experts that they fit, and the folds that test those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.ops.folds import stratified_folds
from distgp.tasks.items import Items
from distgp.tasks.task import target_rows

MAX_FOLDS = 5
#: Held-out labels that suffice to weigh a few dozen experts. With many labels, fewer folds reach this number.
ENOUGH_HELD_OUT = 2048
#: Bounds the items × classes of each table of scores that fitting keeps.
MAX_SCORES = 1 << 20
#: For each task, its experts of one view, as their weights and tensors.
Experts = Sequence[list[tuple[Tensor, Tensors]]]
#: Adds to [tasks, outputs, items] the scores of those items.
AddScores = Callable[[Tensor, Items], None]


@dataclass(frozen=True)
class Folds:
    """Fit f leaves out the items of fold f, and one last fit leaves out none. The held-out items come first."""

    items: Items
    #: [n] class indices; or values, standardised.
    labels: Tensor
    #: The number of classes, or 1 for a regression.
    outputs: int
    #: [held out] each one's fold, and the number of folds, which is 0 if no label can be spared.
    fold: Tensor
    count: int

    @staticmethod
    def of(items: Items, labels: Tensor, outputs: int) -> "Folds":
        """Divide labelled items into folds. The [n] `labels` are on the device that fits."""
        total = len(labels)
        classes = torch.zeros(total, dtype=torch.long) if labels.is_floating_point() else labels.cpu()
        sizes = classes.bincount()
        wanted = max(1, min(ENOUGH_HELD_OUT, MAX_SCORES // outputs))
        parts = max(min(MAX_FOLDS, int(sizes.max())), total // wanted)
        order, part = stratified_folds(classes, parts, items.is_timed)
        count = min(parts, -(-wanted * parts // total))
        is_held = (sizes[classes[order]] > 1) & (part < count)
        rows = torch.cat([order[is_held], order[~is_held]])
        fold = part[is_held].to(labels.device)
        return Folds(items[rows], labels[rows.to(labels.device)], outputs, fold, count if len(fold) else 0)

    @property
    def regression(self) -> bool:
        return self.labels.is_floating_point()

    @property
    def held_out(self) -> int:
        return len(self.fold)

    @cached_property
    def sizes(self) -> Tensor:
        """[classes] the labels of each class."""
        return self.labels.bincount(minlength=self.outputs).float()

    @cached_property
    def used(self) -> Tensor:
        """[fits, n] whether a fit learns from an item."""
        fold = torch.nn.functional.pad(self.fold, (0, len(self.labels) - self.held_out), value=-1)
        return fold != torch.arange(self.count + 1, device=fold.device)[:, None]

    def with_held_out(self, items: Items) -> Items:
        """Return the held-out items, followed by these."""
        return Items.concat([self.items[: self.held_out], items])

    def targets(self, rows: slice = slice(None)) -> Tensor:
        """[rows, outputs] one-hot classes, or values."""
        return target_rows(self.labels[rows], self.outputs)

    def out_of_sample(self, scores: Tensor) -> Tensor:
        """From every fit's [fits, held out, outputs] scores, each item's from the fit that has not seen it."""
        return scores[self.fold, torch.arange(self.held_out, device=scores.device)]


@dataclass
class Expert:
    """One model of one view, fitted to one task."""

    name: str
    #: Its share of the view's prior.
    share: float
    #: [held out, outputs] from fits that have not seen the item; and [unlabelled, outputs] from all labels.
    out_of_sample: Tensor
    unlabelled: Tensor
    #: What the prompt keeps.
    tensors: Tensors
    #: If set, takes [unlabelled, classes] soft labels and the [classes] shares that they get, and fits again.
    refit: Callable[[Tensor, Tensor], "Expert"] | None = None


@dataclass
class Ranker:
    """One model of one view, fitted to positives alone. Its scores have one output."""

    name: str
    share: float
    #: [fits, held out + candidates] every fit's scores, first of the positives that some fit has not seen.
    scores: Tensor
    tensors: Tensors


class Influence(NamedTuple):
    """Without labelled item i, an expert's scores of item j would be lower by about `likeness[j, i] * effect[i]`."""

    #: [items, labelled] and [labelled, outputs].
    likeness: Tensor
    effect: Tensor


@dataclass
class View(ABC):
    name: str
    #: Its weight before any label is seen. The views of a family divide one weight among them.
    prior: float
    #: Whether what a task learns from it means the same on another store.
    portable: bool
    #: Whether it was pretrained on the time after the labels. Its scores on those are then no evidence of a signal.
    knows_outcomes: bool = field(default=False, kw_only=True)

    @property
    def family(self) -> str:
        """What the user is told of: "structure" for "structure_fine"."""
        return self.name.partition("_")[0]

    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        """Return the view's experts for a task, or none if it does not suit it. `unlabelled` holds random items."""
        return []

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        """`fit` for positives alone. The list is empty if the view cannot learn from those."""
        return []

    @abstractmethod
    def bind(self, experts: Experts, outputs: int) -> AddScores:
        """Do once all that scoring with these experts needs, whatever the items."""

    def influence(
        self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items
    ) -> Influence | None:
        """Of the labels of a single fit. None if the view cannot tell."""
        return None
