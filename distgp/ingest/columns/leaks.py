"""Spot columns that look like ids, or that give a label away, in a sample of rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.formats.manifest import LabelColumn

#: Fewer rows show too little.
MIN_ROWS = 20
#: Whole numbers from here on are ids or times, not amounts.
MAX_AMOUNT = 1e8
#: A column gives a label away if it leaves at most this share of the errors of guessing the commonest class.
DETERMINED_ERRORS, SEPARATED_ERRORS = 0.01, 0.02
#: Above this correlation, a column is a copy of a regression target.
COPY_CORRELATION = 0.9999
#: Texts spell a label out if this share of them name their own class, and less than this share another row's.
OWN_CLASS_SHARE, OTHER_CLASS_SHARE = 0.9, 0.5


@dataclass(frozen=True)
class Target:
    """A label column on the sampled rows: class indices or numbers, NaN where unlabelled."""

    column: LabelColumn
    values: np.ndarray


def codes(values: pa.Array) -> np.ndarray:
    """Equal numbers for equal values, and NaN for blanks."""
    return np.asarray(pc.dictionary_encode(values).indices, np.float64)


def looks_like_id(values: np.ndarray, rows: int) -> bool:
    """Distinct whole numbers that count the table's `rows`, or that are too long to be amounts."""
    if len(values) < MIN_ROWS or np.any(values != np.round(values)) or len(np.unique(values)) < len(values):
        return False
    return bool(np.ptp(values) < rows or values.min() >= MAX_AMOUNT)


def _finite_pairs(values: np.ndarray, target: Target) -> tuple[np.ndarray, np.ndarray]:
    known = np.isfinite(values) & np.isfinite(target.values)
    return values[known], target.values[known]


def determines(values: np.ndarray, target: Target, chance: float = 1e-4) -> bool:
    """Whether values recur, and rows of equal value have equal labels, with odds below `chance` of an accident."""
    values, labels = _finite_pairs(values, target)
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    recurs = sizes[groups] > 1
    if 2 * recurs.sum() <= len(values):
        return False
    _, labels, shares = np.unique(labels[recurs], return_inverse=True, return_counts=True)
    pairs, counts = np.unique(groups[recurs] * len(shares) + labels, return_counts=True)
    agreeing = np.zeros(len(sizes), np.int64)
    np.maximum.at(agreeing, pairs // len(shares), counts)
    errors = len(labels) - agreeing.sum()
    base_errors = len(labels) - shares.max()
    # Rare classes can all fall on one value by accident, so only rows outside the commonest class count as evidence.
    repeats = min(len(labels) - np.count_nonzero(agreeing), 2 * base_errors)
    return bool(errors <= DETERMINED_ERRORS * base_errors and np.sum((shares / len(labels)) ** 2) ** repeats < chance)


def copies(values: np.ndarray, target: Target) -> bool:
    """Whether a numeric column is a regression target over again, in whatever unit."""
    values, labels = _finite_pairs(values, target)
    if target.column.classes is not None or len(values) < MIN_ROWS // 2 or not (np.ptp(values) and np.ptp(labels)):
        return False
    return bool(abs(np.corrcoef(values, labels)[0, 1]) > COPY_CORRELATION)


def separates(values: np.ndarray, target: Target) -> bool:
    """Whether thresholds on a numeric column tell the classes apart, but for one row in a hundred."""
    values, labels = _finite_pairs(values, target)
    if target.column.classes is None or len(values) < 2 * MIN_ROWS:
        return False
    classes, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.unique(values, return_inverse=True)[1]
    by_mean = np.argsort(np.bincount(labels, ranks) / sizes)
    # Ties are shuffled, so that a table sorted by label does not pass for separated.
    order = np.lexsort((np.random.default_rng(0).random(len(ranks)), ranks))
    errors = np.sum(labels[order] != np.repeat(by_mean, sizes[by_mean]))
    base_errors = len(labels) - sizes.max()
    return bool(len(classes) > 1 and base_errors >= MIN_ROWS // 2 and errors <= SEPARATED_ERRORS * base_errors)


def _spaced(text: object) -> str:
    return " ".join(["", *re.findall(r"[^\W_]+", str(text).casefold()), ""])


def spells_out(texts: Sequence[str | None], target: Target) -> bool:
    """Whether most texts hold the name of their own class, and few that of another row's."""
    rows = [row for row, text in enumerate(texts) if text and not np.isnan(target.values[row])]
    if target.column.classes is None or len(np.unique(target.values[rows])) < 2:
        return False
    names = [_spaced(name) for name in target.column.classes]
    words = [_spaced(texts[row]) for row in rows]
    labels = target.values[rows].astype(int)
    others = np.random.default_rng(0).permutation(labels)
    own = [names[label] in text for text, label in zip(words, labels, strict=True)]
    foreign = [names[other] in text for text, other, label in zip(words, others, labels, strict=True) if other != label]
    return bool(np.mean(own) >= OWN_CLASS_SHARE and np.mean(foreign or [False]) < OTHER_CLASS_SHARE)
