"""Decide whether label columns hold classes or numbers, encode them, and spot columns that give a label away."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Label, LabelColumn, Labels, Level
from distgp.settings import LabelType
from distgp.tables.labels import are_amounts, holds_strings, read_classes, spelling
from distgp.tables.limits import MAX_CLASSES
from distgp.tables.names import abridged, plain
from distgp.tables.table import NULLS, Table, mostly_numbers

#: Ids and captions have at least this share of distinct values. In under `MIN_CAPTIONS` rows, classes may too.
DISTINCT_SHARE, MIN_CAPTIONS = 0.9, 10
#: The notes name at most this many labels of each level.
MAX_LISTED = 8
#: The fewest rows from which a column is judged.
MIN_ROWS = 20
#: Whole numbers from here on are ids or times, not amounts.
MAX_AMOUNT = 1e8
#: A column gives a label away if it leaves at most this share of the errors of guessing the commonest class.
DETERMINED_ERRORS, SEPARATED_ERRORS = 0.01, 0.02
#: Above this correlation, a column is a copy of a regression target.
COPY_CORRELATION = 0.9999
#: Texts spell a label out if this share of them name their own class, and less than this share another row's.
OWN_CLASS_SHARE, OTHER_CLASS_SHARE = 0.9, 0.5


class LabelValues(Config):
    """The values that some rows have in a label column."""

    #: The number of rows with each value, by its text. Counting stops after `MAX_CLASSES` + 1 values.
    counts: dict[str, int]
    #: Whether the column's type makes the values strings, whatever they look like.
    strings: bool
    decimal: str | None

    def union(self, other: "LabelValues") -> "LabelValues":
        counts = dict(islice((Counter(self.counts) + Counter(other.counts)).items(), MAX_CLASSES + 1))
        return LabelValues(counts=counts, strings=self.strings or other.strings, decimal=self.decimal)


def label_values(table: Table, column: str) -> LabelValues:
    cells, counts = pc.value_counts(table.written(column).drop_null())[: MAX_CLASSES + 1].flatten()
    return LabelValues(
        counts=dict(zip(cells.cast(pa.string()).to_pylist(), counts.to_pylist(), strict=True)),
        strings=holds_strings(table, column),
        decimal="." if table.typed else table.decimal,
    )


def _cell_counts(seen: Sequence[LabelValues]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for values in seen:
        counts.update(values.counts)
    for blank in NULLS.to_pylist():
        del counts[blank]
    return counts


@dataclass(frozen=True)
class LabelTyping:
    """Decides whether label columns hold classes or numbers."""

    #: The value of `--label-type`.
    given: LabelType = "auto"
    #: Under `--append`, the store's label columns. They keep their types, which a few new rows may not show.
    stored: Labels = field(default_factory=dict)

    def column(
        self,
        source: str,
        level: Level,
        name: str,
        seen: Sequence[LabelValues],
        owner: str = "",
        are_indices: bool = False,
    ) -> LabelColumn:
        """Return a label column with its classes.

        Args:
            source: The input's name, for messages.
            level: What the column labels.
            name: The column's name.
            seen: Its values, in each file.
            owner: Its node type, which the store may have put in front of its name.
            are_indices: Whether up to 1,000 different integers are always classes, as in PyG.
        """
        by_name = {plain(column.name): column for column in self.stored.get(level, [])}
        stored = by_name.get(plain(owner + name)) or by_name.get(plain(name))
        label_type = self.given
        if stored and label_type == "auto":
            label_type = "number" if stored.classes is None else "class"
        counts = _cell_counts(seen)
        cells = sorted(counts)
        found = read_classes(cells, any(values.strings for values in seen), seen[0].decimal, label_type)
        if found is None:
            return LabelColumn(name=name, classes=None, labelled=0)
        classes = sorted(set(found) - {None})
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f'{source}: the label "{name}" has more classes than the limit of {MAX_CLASSES:,}. '
                "Name the right column with --label, or pass --label-type number."
            )
        if self.given == "auto":
            _refuse_respelled(source, name, (stored and stored.classes) or [], classes)
        named = source, f'the label "{name}"', "--label-type number or --label-type class"
        is_open = label_type == "auto" and not are_indices
        are_values = is_open and are_amounts(found, np.array([counts[cell] for cell in cells]), *named)
        return LabelColumn(name=name, classes=None if are_values else classes, labelled=0)


def _refuse_respelled(source: str, name: str, known: Sequence[Label], given: Sequence[Label]) -> None:
    """Refuse a new class that differs only in case or spacing from another one, given or known."""
    spellings = {spelling(label): label for label in known if isinstance(label, str)}
    for label in sorted(set(given) - set(known)):
        if isinstance(label, str) and (other := spellings.setdefault(spelling(label), label)) != label:
            raise InputError(
                f'{source}: in the label "{name}", the classes "{other[:40]}" and "{label[:40]}" differ only in case '
                "or spacing. Spell them alike; or if they are two classes, pass --label-type class."
            )


def why_no_label(seen: Sequence[LabelValues], rows: int, on_edges: bool) -> str | None:
    """Return the reason if a column that is named like a label holds none, as with Gephi's captions of nodes."""
    cells = list(_cell_counts(seen))
    if len(cells) <= on_edges:
        return "is the same in every row" if cells else "is empty"
    all_differ = len(cells) >= min(DISTINCT_SHARE * rows, MAX_CLASSES) and rows >= MIN_CAPTIONS
    return "holds names, not classes" if all_differ and not mostly_numbers(pa.array(cells), seen[0].decimal) else None


def encode_labels(table: Table, column: str, label: LabelColumn) -> pa.Array:
    """Return a label column as int32 indices into its classes, or as float64 values, with null for no label."""
    if label.classes is None:
        numbers = table.numbers(column)
        table.refuse(np.isinf(numbers), column, "the label {} is not finite. Correct it, or leave it blank.")
        return pa.array(numbers, from_pandas=True)
    values = table.written(column)
    if not label.classes or isinstance(label.classes[0], str):
        return pc.index_in(values.cast(pa.string()), pa.array(label.classes, pa.string()))
    if not pa.types.is_integer(values.type):
        values = pa.array(table.numbers(column), from_pandas=True).cast(pa.int64(), safe=False)
    return pc.index_in(values, pa.array(label.classes, pa.int64()))


def describe_labels(labels: Labels) -> list[str]:
    """Return a note for the user on each level that has labels."""
    notes = []
    for level, columns in labels.items():
        shown = []
        for column in columns:
            holds = "numbers" if column.classes is None else f"{len(column.classes):,} classes"
            shown.append(f'"{column.name}" ({holds})')
        if columns:
            notes.append(f"{level.capitalize()} labels: {abridged(shown, MAX_LISTED)}.")
    return notes


@dataclass(frozen=True)
class Target:
    """A label column's values on sampled rows: class indices or numbers, with NaN for no label."""

    column: LabelColumn
    values: np.ndarray


def value_codes(values: pa.Array) -> np.ndarray:
    """Return a float code for each cell, which is equal for equal values and NaN for blanks."""
    return np.asarray(pc.dictionary_encode(values).indices, np.float64)


def looks_like_id(values: np.ndarray, rows: int) -> bool:
    """Return whether values are distinct integers that count the table's `rows`, or are too large for amounts."""
    if len(values) < MIN_ROWS or np.any(values != np.round(values)) or len(np.unique(values)) < len(values):
        return False
    return bool(np.ptp(values) < rows or values.min() >= MAX_AMOUNT)


def _finite_pairs(values: np.ndarray, target: Target) -> tuple[np.ndarray, np.ndarray]:
    known = np.isfinite(values) & np.isfinite(target.values)
    return values[known], target.values[known]


def determines_label(values: np.ndarray, target: Target, chance: float = 1e-4) -> bool:
    """Return whether rows with equal values have equal labels, with a probability below `chance` of an accident."""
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


def copies_label(values: np.ndarray, target: Target) -> bool:
    """Return whether a numeric column repeats a regression target, in whatever unit."""
    values, labels = _finite_pairs(values, target)
    if target.column.classes is not None or len(values) < MIN_ROWS // 2 or not (np.ptp(values) and np.ptp(labels)):
        return False
    return bool(abs(np.corrcoef(values, labels)[0, 1]) > COPY_CORRELATION)


def separates_classes(values: np.ndarray, target: Target) -> bool:
    """Return whether thresholds on a numeric column tell the classes apart almost without error."""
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


def spells_out_label(texts: Sequence[str | None], target: Target) -> bool:
    """Return whether most texts contain the name of their own class, and few that of another row's class."""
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
