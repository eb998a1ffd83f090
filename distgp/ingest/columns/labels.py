"""Decide whether a label column holds classes or numbers, and encode it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.ingest.staged import Labels
from distgp.settings import LabelType
from distgp.store.manifest import LabelColumn
from distgp.tables.cells import lookalikes, mostly_numbers
from distgp.tables.labels import holds_strings, read_classes
from distgp.tables.limits import MAX_CLASSES
from distgp.tables.names import abridged
from distgp.tables.table import Table

#: Ids and captions have at least this share of distinct values. Fewer rows than `MIN_CAPTIONS` may be classes.
DISTINCT_SHARE, MIN_CAPTIONS = 0.9, 10
#: Of each level, the notes name this many labels, and warn of this many.
MAX_LISTED, MAX_WARNINGS = 8, 3


class LabelValues(Config):
    """What some rows hold in a label column."""

    #: Its distinct values as text, or one more than MAX_CLASSES of them.
    distinct: list[str]
    #: Whether they are strings by their type, whatever they look like.
    strings: bool
    decimal: str | None

    def union(self, other: "LabelValues") -> "LabelValues":
        distinct = list(dict.fromkeys([*self.distinct, *other.distinct]))[: MAX_CLASSES + 1]
        return LabelValues(distinct=distinct, strings=self.strings or other.strings, decimal=self.decimal)


def label_values(table: Table, column: str) -> LabelValues:
    return LabelValues(
        distinct=pc.unique(table.written(column)).drop_null()[: MAX_CLASSES + 1].cast(pa.string()).to_pylist(),
        strings=holds_strings(table, column),
        decimal="." if table.typed else table.decimal,
    )


def infer_label(source: str, name: str, seen: Sequence[LabelValues], label_type: LabelType) -> LabelColumn:
    cells = sorted({value for values in seen for value in values.distinct} - {""})
    found = read_classes(cells, any(values.strings for values in seen), seen[0].decimal, label_type)
    classes = None if found is None else sorted(set(found) - {None})
    if classes and len(classes) > MAX_CLASSES:
        raise InputError(
            f'{source}: the label "{name}" has more classes than the limit of {MAX_CLASSES:,}. '
            "Name the right column with --label, or pass --label-type number."
        )
    return LabelColumn(name=name, classes=classes, labelled=0)


def why_no_label(seen: Sequence[LabelValues], rows: int, on_edges: bool) -> str | None:
    """For a column that only its name makes a label. Gephi, for one, calls a node's caption its label."""
    cells = list({value for values in seen for value in values.distinct} - {""})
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
        shown, warnings = [], []
        for column in columns:
            holds = "numbers" if column.classes is None else f"{len(column.classes):,} classes"
            shown.append(f'"{column.name}" ({holds})')
            warnings += lookalikes(column.classes or [], f'in "{column.name}", the classes')
        if columns:
            notes += [f"{level.capitalize()} labels: {abridged(shown, MAX_LISTED)}.", *warnings[:MAX_WARNINGS]]
    return notes
