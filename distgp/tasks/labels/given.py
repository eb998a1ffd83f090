"""A task's labels as the user gave them. Prompts keep them, so that later ones can be added."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distgp.formats.manifest import Label
from distgp.tasks.items import Items
from distgp.tasks.task import find_label


class GivenLabels(NamedTuple):
    """One row for each item: in the order of the items or, if they have times, of those."""

    name: Label
    #: Sorted, and None for values. It may have some that no training row has.
    classes: list[Label] | None
    items: Items
    labels: np.ndarray
    split: np.ndarray
    #: For one of an item's several labels: the start that its name shares with the others'.
    group: str | None = None

    def equals(self, other: "GivenLabels") -> bool:
        arrays = ((self.labels, other.labels), (self.split, other.split))
        return (
            self.classes == other.classes
            and self.items.same_as(other.items)
            and all(np.array_equal(*pair) for pair in arrays)
        )

    def take(self, rows: np.ndarray) -> "GivenLabels":
        return self._replace(items=self.items[rows], labels=self.labels[rows], split=self.split[rows])


@dataclass(frozen=True)
class EarlierLabels:
    """Those of saved prompts. Tasks go by their names as text."""

    #: Each task's `group`.
    groups: Mapping[str, str | None]
    load: Callable[[str], GivenLabels]
    timed: bool
    #: Whether the tasks that the new table does not name are wanted too.
    keeps_all: bool = False

    def get(self, name: Label) -> GivenLabels | None:
        return self.load(str(name)) if str(name) in self.groups else None


def _values(given: GivenLabels) -> np.ndarray:
    return given.labels if given.classes is None else np.array(given.classes, np.float32)[given.labels]


def _spelled_like(label: Label, classes: list[Label]) -> Label:
    if (index := find_label(label, classes)) is not None:
        return classes[index]
    is_integer = str(label).removeprefix("-").isdecimal() and str(int(label)) == str(label)
    return int(label) if is_integer and isinstance(classes[0], int) else str(label)


def _labels_of_both(earlier: GivenLabels, new: GivenLabels) -> tuple[list[Label] | None, np.ndarray]:
    """Of the earlier rows and then the new ones. Whole numbers are values beside fractions, and text beside words."""
    if earlier.classes is None or new.classes is None:
        return None, np.concatenate([_values(earlier), _values(new)])
    spelled = [*earlier.classes, *(_spelled_like(label, earlier.classes) for label in new.classes)]
    if any(isinstance(label, str) for label in spelled):
        spelled = list(map(str, spelled))
    classes = sorted(set(spelled))
    index_of = {label: index for index, label in enumerate(classes)}
    indices = np.array([index_of[label] for label in spelled])
    return classes, indices[np.concatenate([earlier.labels, new.labels + len(earlier.classes)])]


def merged(earlier: GivenLabels, new: GivenLabels, has_split: bool) -> tuple[GivenLabels, np.ndarray]:
    """A new row replaces an earlier one of its item, whose split it keeps unless it `has_split`.

    Also returns each row's position among the new ones, or -1.
    """
    classes, labels = _labels_of_both(earlier, new)
    count = len(earlier.items)
    replaced = new.items.positions_in(earlier.items)
    split = new.split if has_split else np.where(replaced >= 0, earlier.split[replaced], new.split)
    items = Items.concat([earlier.items, new.items])
    rows = np.r_[np.arange(count), count + np.flatnonzero(replaced < 0)]
    rows[replaced[replaced >= 0]] = count + np.flatnonzero(replaced >= 0)
    rows = rows[(items.times[rows] if items.is_timed else items[rows].codes()).argsort(kind="stable")]
    both = earlier._replace(classes=classes, items=items, labels=labels, split=np.concatenate([earlier.split, split]))
    both = both.take(rows)
    if classes is not None and both.group is None:  # a correction may have emptied a class
        used, labels = np.unique(both.labels, return_inverse=True)
        both = both._replace(classes=[classes[index] for index in used], labels=labels)
    return both, np.maximum(rows - count, -1)
