"""Divide labelled items into folds for cross-validation."""

import torch
from torch import Tensor

from distgp.sampling import keys


def stratified_folds(classes: Tensor, count: int, by_time: bool = False) -> tuple[Tensor, Tensor]:
    """Spread the items of each class evenly over the folds, so that every fit sees every class.

    Args:
        classes: The [n] class of each item. Give zeros for values.
        count: The number of folds.
        by_time: Whether the items stand in the order of time. Neighbouring labels are then alike, so each fold is a
            stretch of time, and fold 0 is the latest. Otherwise the folds are random, and the same in every call.

    Returns:
        The [n] positions of the items, class by class; and the [n] fold of each of those.
    """
    total = len(classes)
    order = torch.arange(total).flip(0) if by_time else torch.randperm(total, generator=keys.generator("folds"))
    order = order[classes[order].argsort(stable=True)]
    if not by_time:
        return order, torch.arange(total) % count
    sizes = classes.bincount()
    rank = torch.arange(total) - (sizes.cumsum(0) - sizes)[classes[order]]
    return order, rank * count // sizes[classes[order]]
