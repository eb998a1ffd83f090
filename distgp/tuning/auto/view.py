"""What the default tuner mixes: views of the items, the experts that they fit, and the folds that test those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.ops.folds import stratified_folds
from distgp.ops.products import linear
from distgp.representation.statistics import Rows
from distgp.tasks.items import Items
from distgp.tasks.task import target_rows

MAX_FOLDS = 5
#: The number of held-out labels that suffices to weigh a few dozen experts. Large tasks reach it with fewer folds.
ENOUGH_HELD_OUT = 2048
#: The most items × classes in each table of scores that is kept while fitting.
MAX_SCORES = 1 << 20
#: The number of held-out labels at which a prior has its stated strength. It grows with their root, as noise does.
STRENGTH_LABELS = 10
#: The factor on a prior's strength for timed labels, which repeat each other and say less about later times.
TIMED_STRENGTH = 4.0
#: For each task, the factor and the tensors of each of its experts in one view.
Experts = Sequence[list[tuple[Tensor, Tensors]]]
#: A function that adds the scores of some items to a [tasks, outputs, items] total, in place.
AddScores = Callable[[Tensor, Items], None]
V = TypeVar("V", bound="View")


def strength_growth(held_out: int) -> float:
    """Return the factor on a prior's strength for this many held-out labels."""
    return (held_out / STRENGTH_LABELS) ** 0.5


@dataclass(frozen=True)
class Folds:
    """A task's labelled items, divided for cross-validation, with the held-out items first.

    Fit f leaves out the items of fold f, and one last fit uses all items.

    The folds of tasks with the same `shape` can be stacked into a *batch*. Its labels, and all that is computed from
    them, have a leading axis of tasks. Its items are those of one task after another.
    """

    items: Items
    #: The [n] class indices or standardised values.
    labels: Tensor
    #: The number of classes, or 1 for a regression.
    outputs: int
    #: The fold of each held-out item, and the number of folds, which is 0 if no label can be held out.
    fold: Tensor
    count: int
    #: Whether only one fold is held out because a view has asked for that.
    one_fold: bool = False

    @staticmethod
    def of(items: Items, labels: Tensor, outputs: int, one_fold: bool = False) -> "Folds":
        """Divide labelled items into folds, or hold out only `one_fold`. The [n] `labels` are on the fitting device."""
        total = len(labels)
        classes = torch.zeros(total, dtype=torch.long) if labels.is_floating_point() else labels.cpu()
        sizes = classes.bincount()
        wanted = max(1, min(ENOUGH_HELD_OUT, MAX_SCORES // outputs))
        parts = max(min(MAX_FOLDS, int(sizes.max())), total // wanted)
        order, part = stratified_folds(classes, parts, items.is_timed)
        count = 1 if one_fold else min(parts, -(-wanted * parts // total))
        is_held = (sizes[classes[order]] > 1) & (part < count)
        rows = torch.cat([order[is_held], order[~is_held]])
        fold = part[is_held].to(labels.device)
        return Folds(items[rows], labels[rows.to(labels.device)], outputs, fold, count if len(fold) else 0, one_fold)

    @staticmethod
    def stack(tasks: Sequence["Folds"]) -> "Folds":
        """Return the batch of several tasks that have the same `shape`."""
        items = Items.concat([one.items for one in tasks]) if tasks[1:] else tasks[0].items
        return replace(tasks[0], items=items, labels=torch.stack([one.labels for one in tasks]))

    def __getitem__(self, tasks: int | slice) -> "Folds":
        """Return one task of a batch, or a smaller batch."""
        rows = torch.arange(len(self.items)).view(-1, self.size)[tasks].flatten()
        return replace(self, items=self.items[rows], labels=self.labels[tasks])

    @property
    def shape(self) -> tuple[int, int, bool, bytes]:
        """What the tasks of a batch have in common. They need no padding, so each is fitted as it would be alone."""
        return self.size, self.outputs, self.one_fold, self.fold.cpu().numpy().tobytes()

    @property
    def regression(self) -> bool:
        return self.labels.is_floating_point()

    @property
    def size(self) -> int:
        """The number of a task's labels."""
        return self.labels.shape[-1]

    @property
    def held_out(self) -> int:
        return len(self.fold)

    @property
    def prior_strength(self) -> float:
        """The factor on the strength of the prior on the experts' weights."""
        return strength_growth(self.held_out) * (TIMED_STRENGTH if self.items.is_timed else 1)

    @cached_property
    def sizes(self) -> Tensor:
        """The [classes] number of labels in each class."""
        ones = torch.ones_like(self.labels, dtype=torch.float32)
        return ones.new_zeros(*ones.shape[:-1], self.outputs).scatter_add_(-1, self.labels, ones)

    @cached_property
    def used(self) -> Tensor:
        """A [fits, n] mask of the items that each fit learns from."""
        fold = torch.nn.functional.pad(self.fold, (0, self.size - self.held_out), value=-1)
        return fold != torch.arange(self.count + 1, device=fold.device)[:, None]

    def with_held_out(self, items: Items) -> Items:
        """Return a single task's held-out items, followed by these."""
        return Items.concat([self.items[: self.held_out], items])

    def rows(self, vectors: Rows, rows: slice) -> Tensor:
        """Return the [rows, width] vectors of some of the items."""
        positions = torch.arange(len(self.items)).view(self.labels.shape)[..., rows]
        return vectors(self.items[positions.flatten()]).unflatten(0, positions.shape)

    def targets(self, rows: slice = slice(None)) -> Tensor:
        """Return the [rows, outputs] one-hot classes or values of some rows."""
        return target_rows(self.labels[..., rows], self.outputs)

    def members(self, rows: slice = slice(None)) -> Tensor:
        """Return the [fits, outputs, rows] targets of some rows, with zeros for those that a fit leaves out."""
        return self.used[:, None, rows] * self.targets(rows).mT[..., None, :, :]

    def out_of_sample(self, scores: Tensor) -> Tensor:
        """Select from [fits, held out, outputs] scores each item's score in the fit that has not seen it."""
        return scores[..., self.fold, torch.arange(self.held_out, device=scores.device), :]


@dataclass(frozen=True)
class Pool:
    """The vectors of some unlabelled items in one view. Most tasks of a run have the same ones."""

    items: Items
    #: The [items, width + 1] vectors, with a last column of ones for the intercept.
    inputs: Tensor

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors of the vectors' covariance. They are centred on the store already."""
        vectors = self.inputs[:, :-1]
        variances, directions = torch.linalg.eigh(vectors.T @ vectors / len(vectors))
        return variances.clamp(min=0), directions

    def scores(self, weight: Tensor) -> Tensor:
        """Return the [..., outputs, items] scores by [..., width + 1, outputs] weights, from a single product."""
        return linear(weight.mT.flatten(0, -2), self.inputs).unflatten(0, weight.mT.shape[:-1])


@dataclass
class Expert:
    """One model of one view, fitted to one task or to a batch."""

    name: str
    #: The expert's share of its view's prior.
    share: float
    #: The [held out, outputs] out-of-sample scores.
    out_of_sample: Tensor
    #: The final fit's [outputs, unlabelled] scores.
    unlabelled: Tensor
    #: The tensors that the prompt saves. In a batch, each is stacked, or is a list if its size differs between tasks.
    tensors: dict[str, Any]
    #: The probability that the task has a signal, by what the expert knows besides the labels.
    signal: float = 0.0
    #: The unlabelled items, for an expert that may be fitted to them too.
    pool: Pool | None = None

    @staticmethod
    def stack(tasks: Sequence["Expert"]) -> "Expert":
        """Return the expert of a batch, given that of each of its tasks."""
        return replace(
            tasks[0],
            out_of_sample=torch.stack([one.out_of_sample for one in tasks]),
            unlabelled=torch.stack([one.unlabelled for one in tasks]),
            tensors={name: [one.tensors[name] for one in tasks] for name in tasks[0].tensors},
        )


def task_by_task(fit: Callable[[V, Folds, Items], list[Expert]]) -> Callable[[V, Folds, Items], list[Expert]]:
    """Turn a `View.fit` for a single task into one for a batch. The task's shape must decide which experts it has."""

    @wraps(fit)
    def fit_batch(view: V, folds: Folds, unlabelled: Items) -> list[Expert]:
        tasks = [fit(view, folds[task], unlabelled) for task in range(len(folds.labels))]
        return list(map(Expert.stack, zip(*tasks, strict=True)))

    return fit_batch


@dataclass
class Ranker:
    """One model of one view, fitted to positives alone. Its scores have one output."""

    name: str
    share: float
    #: Every fit's [fits, held out + candidates] scores: first of the held-out positives, and then of the candidates.
    scores: Tensor
    tensors: Tensors
    #: As in `Expert`.
    signal: float = 0.0


class Influence(NamedTuple):
    """Without labelled item i, an expert's scores of item j would be lower by about `likeness[j, i] * effect[i]`."""

    #: The [items, labelled] similarities, and the [labelled, outputs] effect of each label.
    likeness: Tensor
    effect: Tensor


@dataclass
class View(ABC):
    """One way of looking at the items, which fits a few experts to each task."""

    name: str
    #: The view's weight before any label is seen. The views of a family divide one weight among them.
    prior: float
    #: Whether what a task learns from this view means the same on another store.
    portable: bool
    #: Whether it was pretrained on the time after the labels. Its scores on them are then no evidence of a signal.
    knows_outcomes: bool = field(default=False, kw_only=True)

    @property
    def family(self) -> str:
        """The name that users see, which is "structure" for the view "structure_fine"."""
        return self.name.partition("_")[0]

    @property
    def is_evidence(self) -> bool:
        """Whether its scores on held-out labels can show that a task has a signal."""
        return not self.knows_outcomes

    def needs_one_fold(self, labels: Tensor, outputs: int) -> bool:
        """Return whether it would fit a task with these labels only if a single fold is held out."""
        return False

    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        """Return the view's experts for a batch of tasks, or none if it does not suit them.

        `unlabelled` holds random items.
        """
        return []

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        """Return the view's rankers for a task with only positives, or none if it cannot learn from those."""
        return []

    @abstractmethod
    def bind(self, experts: Experts, outputs: int) -> AddScores:
        """Return a function that adds these experts' scores, after doing all work that does not depend on the items."""

    def influence(
        self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items
    ) -> Influence | None:
        """Return how each label of a single fit affects one expert's scores of `items`, or None if that is unknown."""
        return None
