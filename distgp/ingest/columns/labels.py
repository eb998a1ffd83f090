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
from distgp.tables.cells import MISSING_WORDS, as_written, is_numeric, lookalikes, to_numbers
from distgp.tables.limits import MAX_CLASSES
from distgp.tables.names import abridged
from distgp.tables.table import Table

#: Whole numbers with more distinct values than this are taken for a regression target.
MAX_NUMBERED_CLASSES = 1000
#: So is a column with more than this many distinct fractions for each word.
FRACTIONS_PER_WORD = 3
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
    values = table.written(column)
    kind = table.array(column).type
    return LabelValues(
        distinct=pc.unique(values).drop_null()[: MAX_CLASSES + 1].cast(pa.string()).to_pylist(),
        strings=table.typed and not is_numeric(kind) and not pa.types.is_null(kind),
        decimal="." if table.typed else table.decimal,
    )


def _classes(seen: Sequence[LabelValues], auto: bool) -> list | None:
    """Strings and whole numbers (also "1.0") are classes. If `auto`, other numbers give None: a regression target."""
    distinct = sorted({value for values in seen for value in values.distinct} - {""})
    if not distinct or any(values.strings for values in seen):
        return distinct
    text = pa.array([value for value in distinct if value.lower() not in MISSING_WORDS], pa.string())
    numbers, bad, _ = to_numbers(text, seen[0].decimal)
    if pa.types.is_integer(as_written(text).type):
        classes = sorted(as_written(text).to_pylist())
    elif bad.any() or not np.all((numbers == np.round(numbers)) & (np.abs(numbers) < 2**53)):
        # A stray word among the numbers is reported when the column is encoded.
        fractions = np.sum(~bad & (numbers != np.round(numbers)))
        return None if auto and fractions > FRACTIONS_PER_WORD * bad.sum() else distinct
    elif pc.any(pc.match_substring_regex(text, r"^(\+[0-9]+|0[0-9]+|(?i:true|false|inf))$")).as_py():
        return distinct
    else:
        classes = np.unique(numbers).astype(np.int64).tolist()
    return None if auto and len(classes) > MAX_NUMBERED_CLASSES else classes


def infer_label(source: str, name: str, seen: Sequence[LabelValues], label_type: LabelType) -> LabelColumn:
    classes = None if label_type == "number" else _classes(seen, auto=label_type == "auto")
    if classes and len(classes) > MAX_CLASSES:
        raise InputError(
            f'{source}: the label "{name}" has more classes than the limit of {MAX_CLASSES:,}. '
            "Name the right column with --label."
        )
    return LabelColumn(name=name, classes=classes, labelled=0)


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
