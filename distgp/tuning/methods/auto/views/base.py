"""What a view is.

To add one, write a function from items to vectors, and list a `LinearView` of it in nodes.py, pairs.py or graphs.py,
with a share of its family's prior. `Survey.centred` and `Survey.kernel_features` bring vectors into the form that it
takes. A view that is no such function, like labels.py, subclasses `View`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.tuning.methods.auto.folds import Folds

#: For each task, its experts of one view, as their weights and tensors.
Experts = Sequence[list[tuple[Tensor, Tensors]]]
#: Adds to [tasks, outputs, items] the scores of those items.
AddScores = Callable[[Tensor, Tensor], None]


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

    @abstractmethod
    def fit(self, folds: Folds, unlabelled: Tensor) -> list[Expert]:
        """The list is empty if the view does not suit the task. `unlabelled` holds random items of its population."""

    def rank(self, folds: Folds, candidates: Tensor) -> list[Ranker]:
        """`fit` for positives alone. The list is empty if the view cannot learn from those."""
        return []

    @abstractmethod
    def bind(self, experts: Experts, outputs: int) -> AddScores:
        """Do once all that scoring with these experts needs, whatever the items."""

    def influence(
        self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Tensor, items: Tensor
    ) -> Influence | None:
        """Of the labels of a single fit. None if the view cannot tell."""
        return None
