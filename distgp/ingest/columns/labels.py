"""Decide whether a label column holds classes or numbers, and encode it."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Label, LabelColumn
from distgp.ingest.staged import Labels
from distgp.settings import LabelType
from distgp.tables.cells import mostly_numbers
from distgp.tables.labels import holds_strings, numbers_are_values, read_classes, spelling
from distgp.tables.limits import MAX_CLASSES
from distgp.tables.names import abridged
from distgp.tables.table import Table

#: Ids and captions have at least this share of distinct values. Fewer rows than `MIN_CAPTIONS` may be classes.
DISTINCT_SHARE, MIN_CAPTIONS = 0.9, 10
#: Of each level, the notes name this many labels.
MAX_LISTED = 8


class LabelValues(Config):
    """What some rows hold in a label column."""

    #: How many rows have each of its values, as text. It stops at one more value than MAX_CLASSES.
    counts: dict[str, int]
    #: Whether they are strings by their type, whatever they look like.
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
    del counts[""]
    return counts


def infer_label(
    source: str, name: str, seen: Sequence[LabelValues], label_type: LabelType, may_be_amounts: bool = True
) -> LabelColumn:
    """Decide what the column holds. Without `may_be_amounts`, up to 1,000 whole numbers are always classes."""
    counts = _cell_counts(seen)
    cells = sorted(counts)
    found = read_classes(cells, any(values.strings for values in seen), seen[0].decimal, label_type)
    classes = None if found is None else sorted(set(found) - {None})
    if classes and len(classes) > MAX_CLASSES:
        raise InputError(
            f'{source}: the label "{name}" has more classes than the limit of {MAX_CLASSES:,}. '
            "Name the right column with --label, or pass --label-type number."
        )
    if found and classes and label_type == "auto":
        refuse_respelled(source, name, [], classes)
        if may_be_amounts and _are_amounts(source, name, found, [counts[cell] for cell in cells]):
            classes = None
    return LabelColumn(name=name, classes=classes, labelled=0)


def _are_amounts(source: str, name: str, found: Sequence[Label | None], counts: Sequence[int]) -> bool:
    """Return whether the classes that were `found` in cells with these counts are really whole-number values."""
    if any(isinstance(label, str) for label in found):
        return False
    is_label = np.array([label is not None for label in found])
    values, value_of_cell = np.unique([label for label in found if label is not None], return_inverse=True)
    if (verdict := numbers_are_values(values, np.bincount(value_of_cell, np.array(counts)[is_label]))) is None:
        raise InputError(
            f'{source}: the {len(values):,} whole numbers from {values[0]} to {values[-1]} in the label "{name}" could '
            "be amounts or the codes of classes. Pass --label-type number or --label-type class."
        )
    return verdict


def refuse_respelled(source: str, name: str, known: Sequence[Label], added: Sequence[Label]) -> None:
    """Refuse an added class that differs only in case or spacing from another one, added or known."""
    spellings = {spelling(label): label for label in known if isinstance(label, str)}
    for label in added:
        if isinstance(label, str) and (other := spellings.setdefault(spelling(label), label)) != label:
            raise InputError(
                f'{source}: in the label "{name}", the classes "{other[:40]}" and "{label[:40]}" differ only in case '
                "or spacing. Spell them alike; or if they are two classes, pass --label-type class."
            )


def why_no_label(seen: Sequence[LabelValues], rows: int, on_edges: bool) -> str | None:
    """For a column that only its name makes a label. Gephi, for one, calls a node's caption its label."""
    cells = list(_cell_counts(seen))
    if len(cells) <= on_edges:
        return "is the same in every row" if cells else "is empty"
    all_differ = len(cells) >= min(DISTINCT_SHARE * rows, MAX_CLASSES) and rows >= MIN_CAPTIONS
    return "holds names, not classes" if all_differ and not mostly_numbers(pa.array(cells), seen[0].decimal) else None


def encode_labels(table: Table, column: str, label: LabelColumn) -> pa.Array:
    """int32 indices into the classes, or float64; null where unlabelled."""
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
    """Notes for people, on each level that has labels."""
    notes = []
    for level, columns in labels.items():
        shown = []
        for column in columns:
            holds = "numbers" if column.classes is None else f"{len(column.classes):,} classes"
            shown.append(f'"{column.name}" ({holds})')
        if columns:
            notes.append(f"{level.capitalize()} labels: {abridged(shown, MAX_LISTED)}.")
    return notes
