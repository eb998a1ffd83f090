"""The fixed splits of a labelled collection that all compared methods share."""

from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from distgp.sampling import keys


@dataclass(frozen=True)
class Split:
    """Disjoint positions among the labelled graphs."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def has_classes(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "i"


def folds(labels: np.ndarray, count: int, seed: int, held: float = 0.2) -> list[Split]:
    """Each fold is the test part once; the share `held` of the rest validates. Classes are stratified."""
    state, stratified = keys.subkey(seed, "folds") % 2**32, has_classes(labels)
    splits = []
    for rest, test in (StratifiedKFold if stratified else KFold)(count, shuffle=True, random_state=state).split(
        labels, labels
    ):
        strata = labels[rest] if stratified else None
        train, validation = train_test_split(rest, test_size=held, stratify=strata, random_state=state)
        splits.append(Split(train, validation, test))
    return splits


def by_group(groups: np.ndarray) -> Split:
    """The 80/10/10 scaffold split: whole groups, largest first, go to the first part that has room for them.

    Of equally large groups, the one that begins later in the store goes first.
    """
    _, first, index, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    part, taken = np.full(len(sizes), 2), [0, 0]
    for group in np.lexsort((first, sizes))[::-1]:
        for candidate, tenths in enumerate((8, 9)):
            if 10 * (sum(taken[: candidate + 1]) + sizes[group]) <= tenths * len(groups):
                part[group] = candidate
                taken[candidate] += sizes[group]
                break
    return Split(*(np.flatnonzero(part[index] == number) for number in range(3)))
