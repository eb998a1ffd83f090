"""A task as a tuner sees it, with training labels and perhaps validation labels, but never a test label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.formats.prompts import TaskType
from distgp.tasks.items import Items

#: The labels that mean yes and no, in upper or lower case.
POSITIVE_WORDS = ("1", "true", "yes", "t")
NEGATIVE_WORDS = ("0", "false", "no", "f")
#: The name of the task in a table that has no column of tasks.
UNNAMED = "label"
#: The largest share of their standard deviation by which rounding may move a regression's values.
MAX_ROUNDING = 0.1
#: Values are constant if their standard deviation is below this share of their size. The rest is float64's rounding.
CONSTANT = 1e-14


@dataclass(frozen=True)
class Examples:
    """Items with their labels: [n] int64 indices into the task's classes, or [n] float32 values."""

    about: Items
    labels: Tensor

    @property
    def items(self) -> Tensor:
        """The items' ids, which are all that a tuner without times reads: [n] nodes or graphs, or [n, 2] pairs."""
        return self.about.tensor

    def subset(self, rows: Tensor) -> "Examples":
        return Examples(self.about[rows], self.labels[rows])

    def evenly_spaced(self, count: int) -> "Examples":
        """Return at most `count` of the examples."""
        return self.subset(torch.arange(0, len(self.labels), -(-len(self.labels) // count)))


@dataclass(frozen=True)
class Task:
    """One question to learn.

    Attributes:
        name: The user's name for it.
        classes: Its classes, or None for a regression. A ranking has two: pseudo-negatives and positives.
        train: The examples to learn from. If they have times, they are sorted by time.
        validation: Examples on which a tuner may choose its best step.
        candidates: For a ranking, random other items of its population.
        unlabelled: If the user has listed the task's population, some of its items in random order.
        descriptions: The description of each class that the user has defined in words, by its label as text. It may
            be empty. Such a class may have no example.
    """

    name: Label
    classes: list[Label] | None
    train: Examples
    validation: Examples | None = None
    candidates: Items | None = None
    unlabelled: Items | None = None
    descriptions: Mapping[str, str] = field(default_factory=dict)

    @property
    def type(self) -> TaskType:
        if self.candidates is not None:
            return TaskType.RANKING
        return TaskType.REGRESSION if self.classes is None else TaskType.CLASSIFICATION

    @property
    def positives(self) -> Items:
        """The training items of class 1."""
        return self.train.about[self.train.labels == 1]

    @property
    def labelled(self) -> Items:
        """The items whose labels the user has given for this task to learn from."""
        if self.type is TaskType.RANKING:
            return self.positives
        return Items.concat([examples.about for examples in (self.train, self.validation) if examples])

    @property
    def classes_without_labels(self) -> list[int]:
        """The indices of the classes that only their names define."""
        if not self.descriptions:
            return []
        return (self.train.labels.bincount(minlength=self.outputs) == 0).nonzero().flatten().tolist()

    @property
    def some_items(self) -> Items:
        """Items that show which node type the task is about: its labelled ones, or else some of its population."""
        return self.labelled if len(self.labelled) else self.unlabelled or self.candidates or self.labelled

    @property
    def outputs(self) -> int:
        """The number of columns that a tuner predicts."""
        return 1 if self.classes is None else len(self.classes)


def positive_class(classes: Sequence[Label] | None) -> int | None:
    """Return the index of the class that means yes, if there are two classes and exactly one of them does."""
    words = [str(label).strip().casefold() for label in classes or ()]
    found = [n for n, word in enumerate(words) if word in POSITIVE_WORDS and (word != "t" or "f" in words)]
    return found[0] if len(found) == 1 and len(words) == 2 else None


def find_label(typed: object, labels: Sequence[Label]) -> int | None:
    """Return the index of the label that a user has typed, or else of the only label that means the same, or None."""

    def meaning(label: object) -> str:
        word = str(label).strip().casefold()
        return "1" if word in POSITIVE_WORDS else "0" if word in NEGATIVE_WORDS else word

    if str(typed) in (written := list(map(str, labels))):
        return written.index(str(typed))
    alike = [index for index, label in enumerate(labels) if meaning(label) == meaning(typed)]
    return alike[0] if len(alike) == 1 else None


def check_precision(values: np.ndarray, where: str) -> None:
    """Refuse a regression's [n] values if float32, in which tuners compute, would round their differences away."""
    if not len(values) or (spread := values.std(dtype=np.float64)) <= CONSTANT * np.abs(values).max():
        return
    if np.abs(values.astype(np.float32) - values).max() > MAX_ROUNDING * spread:
        raise InputError(
            f"{where}: the values lie near {values.mean():.6g} and differ by only about {spread:.2g}, but a regression "
            "keeps seven digits. Subtract a constant from them."
        )


def make_task(name: Label, classes: list[Label] | None, items: Items, y: np.ndarray, is_train: np.ndarray) -> Task:
    """Return a task of items with the [n] labels `y`. The items that `is_train` does not mark are for validation."""
    train = Examples(items[is_train], torch.from_numpy(y[is_train]))
    validation = Examples(items[~is_train], torch.from_numpy(y[~is_train]))
    return Task(name, classes, train, None if is_train.all() else validation)


@dataclass(frozen=True)
class PaddedTasks:
    """The examples of T tasks as padded tensors, with at most S examples and C classes per task."""

    #: The distinct items of all tasks, and the [T, S] position of each example among them.
    items: Tensor
    index: Tensor
    #: The [T, S] labels, which are 0 where padded, and a [T, S] mask of the real examples.
    labels: Tensor
    mask: Tensor
    #: A [T, C] mask of the real classes.
    classes: Tensor

    @staticmethod
    def of(tasks: Sequence[Task], device: torch.device, validation: bool = False) -> "PaddedTasks":
        """Pad the tasks' training or `validation` examples. All tensors but `items` are moved to `device`.

        A task without validation examples gets a row of padding.
        """
        examples = [task.train for task in tasks]
        if validation:
            examples = [task.validation or Examples(task.train.about[:0], task.train.labels[:0]) for task in tasks]
        items, index = Items.concat([one.about for one in examples]).sorted_distinct()
        counts = torch.tensor([len(one.labels) for one in examples])
        outputs = torch.tensor([task.outputs for task in tasks])
        return PaddedTasks(
            items.tensor,
            pad_sequence(list(torch.from_numpy(index).split(counts.tolist())), batch_first=True).to(device),
            pad_sequence([one.labels for one in examples], batch_first=True).to(device),
            (torch.arange(int(counts.max())) < counts[:, None]).to(device),
            (torch.arange(int(outputs.max())) < outputs[:, None]).to(device),
        )

    @property
    def regression(self) -> bool:
        return self.labels.is_floating_point()

    def gather(self, vectors: Tensor) -> Tensor:
        """Return the examples' [T, S, width] vectors, given the [items, width] vectors of `items`. Padding is zero."""
        return vectors.index_select(0, self.index.flatten()).unflatten(0, self.index.shape) * self.mask[..., None]

    def one_hot(self) -> Tensor:
        """Return the labels as a [T, S, C] one-hot tensor, which is zero where padded."""
        return (torch.nn.functional.one_hot(self.labels, self.classes.shape[1]) * self.mask[..., None]).float()

    def class_means(self, vectors: Tensor) -> Tensor:
        """Return the [T, C, width] mean of each class's vectors, given [T, S, width] vectors."""
        members = self.one_hot().mT.to(vectors.dtype)
        return members @ vectors / members.sum(2, keepdim=True).clamp(min=1)

    def mean(self, values: Tensor) -> Tensor:
        """Return each task's mean of [T, S] values over its real examples."""
        return (values * self.mask).sum(1) / self.mask.sum(1).clamp(min=1)

    def masked(self, logits: Tensor) -> Tensor:
        """Return [T, n, C] logits in which padded classes have no probability."""
        return logits.masked_fill(~self.classes[:, None], -1e9)

    def loss(self, outputs: Tensor) -> Tensor:
        """Return each task's mean cross-entropy of [T, S, C] logits, or mean squared error of [T, S, 1] values."""
        if self.regression:
            return self.mean((outputs[..., 0] - self.labels).square())
        # The classes move to the middle axis, because torch vectorises a softmax poorly along a short last one.
        return -self.mean(self.masked(outputs).mT.log_softmax(1).gather(1, self.labels[:, None])[:, 0])

    def score(self, outputs: Tensor) -> Tensor:
        """Return each task's accuracy with ties broken by the loss, or its negated squared error. Higher is better."""
        if self.regression:
            return -self.loss(outputs)
        return self.mean(self.masked(outputs).argmax(2) == self.labels) - 1e-4 * self.loss(outputs).tanh()


def target_rows(labels: Tensor, outputs: int) -> Tensor:
    """Return [..., n] classes as [..., n, outputs] one-hot rows, or [..., n] values as an [..., n, 1] column."""
    if labels.is_floating_point():
        return labels[..., None]
    return torch.zeros(*labels.shape, outputs, device=labels.device).scatter_(-1, labels.long()[..., None], 1.0)


class GivenLabels(NamedTuple):
    """A task's labels as the user gave them, which prompts keep so that `tune --update` can add to them.

    There is one row for each item. The rows are sorted by time if the items have times, and otherwise by item.
    """

    name: Label
    #: The sorted classes, or None for a regression. Some of them may have no training row.
    classes: list[Label] | None
    items: Items
    labels: np.ndarray
    split: np.ndarray
    #: For a task of `--multi-label`, the prefix that its name shares with the tasks of the column's other labels.
    group: str | None = None
    #: What `--classes` has said of the task, as in `Task.descriptions`.
    descriptions: Mapping[str, str] = {}

    def equals(self, other: "GivenLabels") -> bool:
        arrays = ((self.labels, other.labels), (self.split, other.split))
        return (
            (self.classes, self.descriptions) == (other.classes, other.descriptions)
            and self.items.same_as(other.items)
            and all(np.array_equal(*pair) for pair in arrays)
        )

    def take(self, rows: np.ndarray) -> "GivenLabels":
        return self._replace(items=self.items[rows], labels=self.labels[rows], split=self.split[rows])
