"""A task's labels, divided for cross-validation."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.tasks.task import Task, target_rows

MAX_FOLDS = 5
#: Held-out labels that suffice to weigh a few dozen experts. With many labels, fewer folds reach this number.
ENOUGH_HELD_OUT = 2048
#: Bounds the items × classes of each table of scores that fitting keeps.
MAX_SCORES = 1 << 20


@dataclass(frozen=True)
class Folds:
    """Fit f leaves out the items of fold f, and one last fit leaves out none. The held-out items come first."""

    items: Tensor
    #: [n] class indices; or values, standardised.
    labels: Tensor
    #: The number of classes, or 1 for a regression.
    outputs: int
    #: [held out] each one's fold, and the number of folds, which is 0 if no label can be spared.
    fold: Tensor
    count: int
    timed: bool = False

    @staticmethod
    def of(task: Task, labels: Tensor) -> "Folds":
        """Stratified, so that every fit sees every class. `labels` are the task's, on the device that fits.

        A timed task's folds are stretches of time, from the latest back, because neighbouring labels are alike.
        """
        total = len(labels)
        order = torch.arange(total).flip(0) if task.timed else torch.randperm(total, generator=keys.generator("folds"))
        classes = torch.zeros(total, dtype=torch.long) if task.classes is None else task.train.labels
        order = order[classes[order].argsort(stable=True)]
        sizes = classes.bincount()
        can_be_spared = sizes[classes[order]] > 1
        wanted = max(1, min(ENOUGH_HELD_OUT, MAX_SCORES // task.outputs))
        parts = max(min(MAX_FOLDS, int(sizes.max())), total // wanted)
        count = min(parts, -(-wanted * parts // total)) if can_be_spared.any() else 0
        part = torch.arange(total) % parts
        if task.timed:
            rank = torch.arange(total) - (sizes.cumsum(0) - sizes)[classes[order]]
            part = rank * parts // sizes[classes[order]]
        held = can_be_spared & (part < count)
        if not held.any():
            count = 0
        rows = torch.cat([order[held], order[~held]])
        device = labels.device
        examples = task.train.items[rows], labels[rows.to(device)]
        return Folds(*examples, task.outputs, part[held].to(device), count, task.timed)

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

    def with_held_out(self, items: Tensor) -> Tensor:
        return torch.cat([self.items[: self.held_out], items])

    def targets(self, rows: slice = slice(None)) -> Tensor:
        """[rows, outputs] one-hot classes, or values."""
        return target_rows(self.labels[rows], self.outputs)

    def out_of_sample(self, scores: Tensor) -> Tensor:
        """From every fit's [fits, held out, outputs] scores, each item's from the fit that has not seen it."""
        return scores[self.fold, torch.arange(self.held_out, device=scores.device)]
