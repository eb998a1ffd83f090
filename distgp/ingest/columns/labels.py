"""Decide whether a label column holds classes or numbers, and encode it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.ingest.columns.spelling import lookalikes
from distgp.ingest.request import LabelType
from distgp.store.manifest import LabelColumn
from distgp.tables.cells import MISSING_WORDS, as_array, as_written, is_numeric, to_numbers
from distgp.tables.limits import MAX_CLASSES
from distgp.tables.table import Table

#: Whole numbers with more distinct values than this are taken for a regression target.
MAX_NUMBERED_CLASSES = 1000


class LabelValues(Config):
    """What some rows hold in a label column."""

    #: Its distinct values as text, or one more than MAX_CLASSES of them.
    distinct: list[str]
    #: Whether they are strings by their type, whatever they look like.
    strings: bool
    decimal: str | None

    def joined(self, other: "LabelValues") -> "LabelValues":
        distinct = list(dict.fromkeys([*self.distinct, *other.distinct]))[: MAX_CLASSES + 1]
        return LabelValues(distinct=distinct, strings=self.strings or other.strings, decimal=self.decimal)


def label_values(table: Table, column: str) -> LabelValues:
    values = table.written(column)
    kind = as_array(table.data[column]).type
    return LabelValues(
        distinct=pc.unique(values).drop_null()[: MAX_CLASSES + 1].cast(pa.string()).to_pylist(),
        strings=table.typed and not is_numeric(kind) and not pa.types.is_null(kind),
        decimal="." if table.typed else table.decimal,
    )


def infer_label(source: str, name: str, seen: Sequence[LabelValues], label_type: LabelType) -> LabelColumn:
    """Strings and whole numbers (also "1.0") are classes. Other numbers are a regression target."""
    distinct = sorted({value for values in seen for value in values.distinct} - {""})
    numeric = not any(values.strings for values in seen)
    if label_type == "number":
        return LabelColumn(name=name, classes=None, labelled=0)
    classes: list = distinct
    if numeric and distinct:
        text = pa.array([value for value in distinct if value.lower() not in MISSING_WORDS], pa.string())
        numbers, bad, _ = to_numbers(text, seen[0].decimal)
        coded = pc.any(pc.match_substring_regex(text, r"^(\+[0-9]+|0[0-9]+|(?i:true|false|inf))$")).as_py()
        if pa.types.is_integer(as_written(text).type):
            classes = sorted(as_written(text).to_pylist())
        elif not bad.any() and np.all((numbers == np.round(numbers)) & (np.abs(numbers) < 2**53)):
            classes = distinct if coded else np.unique(numbers).astype(np.int64).tolist()
        elif label_type == "auto" and np.sum(~bad & (numbers != np.round(numbers))) > max(bad.sum() * 3, 0):
            # A stray word among the numbers is reported when the column is encoded.
            return LabelColumn(name=name, classes=None, labelled=0)
        if label_type == "auto" and classes is not distinct and len(classes) > MAX_NUMBERED_CLASSES:
            return LabelColumn(name=name, classes=None, labelled=0)
    if len(classes) > MAX_CLASSES:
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


def describe_labels(level: str, columns: Sequence[LabelColumn]) -> list[str]:
    """A note for people, if there are labels."""
    shown = [
        f'"{column.name}" ({"numbers" if column.classes is None else f"{len(column.classes):,} classes"})'
        for column in columns[:8]
    ]
    more = f" and {len(columns) - 8:,} more" if len(columns) > 8 else ""
    alike = [
        note for column in columns for note in lookalikes(column.classes or [], f'in "{column.name}", the classes')
    ]
    return [f"{level.capitalize()} labels: {', '.join(shown)}{more}.", *alike[:3]] if columns else []
