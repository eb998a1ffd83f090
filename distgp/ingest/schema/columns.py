"""Decide what a table's further columns hold, and store them as `Column` says."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.ingest.columns.features import Feature, classify, feature_block
from distgp.ingest.schema.spec import DeclaredType
from distgp.ingest.sources.text import embed_texts
from distgp.store.schema import ALWAYS, DAY, Column, TimeFormat
from distgp.tables import dates, names
from distgp.tables.cells import MISSING_WORDS, blanked, holds_amounts, is_list, to_numbers
from distgp.tables.keys import hash_keys, read_keys
from distgp.tables.table import Table
from distgp.tables.times import read_times, time_clues, time_format

#: float32 holds whole numbers of so many bits.
CODE_BITS = 24
#: The commonest words that a category lists, and the share of the rows that each must have.
LISTED_WORDS, MIN_WORD_SHARE = 16, 0.01
_NO_WORDS = pa.array([word for word in MISSING_WORDS if word in ("nan", "null", "\\n", "<na>", "#n/a")])


class ColumnChoice(Config):
    """How one column is stored, or why it is not."""

    name: str
    column: Column | None = None
    #: Why it is left out, in words that follow "which".
    reason: str = ""
    #: Whether it is left out for holding dates, and whether those could be the times of the table's rows.
    is_unused_date: bool = False
    may_be_time: bool = False


def choose_column(sample: Table, name: str, declared: DeclaredType | None, has_steps: bool) -> ColumnChoice:
    """Decide from a sample of the rows how to store a column.

    `declared` is its type in the schema, if it has one. `has_steps` says that the schema's times are plain numbers.
    """
    cells = sample.array(name)
    if declared:
        return ColumnChoice(name=name, column=_declared_column(sample, name, declared))
    if sample.is_index(name):
        return ColumnChoice(name=name, reason="counts the rows")
    if names.bookkeeping(name) == "looks like a split":
        return ColumnChoice(name=name, reason="looks like a split")
    written = dates.date_format(sample, name)
    if not written and has_steps and dates.is_named_like_a_step(name) and sample.type_of(name) == "numbers":
        written = TimeFormat(style="numbers")
    if written:
        return ColumnChoice(name=name, is_unused_date=True, may_be_time=dates.may_be_row_time(sample, name, written))
    if (feature := classify(sample, name)) is None:
        return ColumnChoice(name=name, reason=f"holds {cells.type}")
    if feature.kind == "vector":
        return ColumnChoice(name=name, column=Column(name=name, type="vector", width=feature.width))
    is_number = names.bookkeeping(name) != "looks like an id" and holds_amounts(cells, sample.decimal)
    return ColumnChoice(name=name, column=_declared_column(sample, name, "number" if is_number else "category"))


def _declared_column(sample: Table, name: str, declared: DeclaredType) -> Column:
    if declared == "category":
        return Column(name=name, type="category", categories=_commonest(_words(sample, name)))
    if declared == "date":
        written = time_format([time_clues(sample, name)])
        read_times(sample, name, written, strict=bool(np.all(read_times(sample, name, written, False) == ALWAYS)))
        return Column(name=name, type="date", format=written)
    return Column(name=name, type="number")


def _words(table: Table, name: str) -> pa.Array:
    cells = table.array(name)
    if is_list(cells.type):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
    if pa.types.is_floating(cells.type):
        return blanked(cells, pc.is_nan(cells)).cast(pa.string())
    words = read_keys(table, name)
    if words.type == pa.int64():
        return words
    words = pc.utf8_lower(pc.utf8_trim_whitespace(words))
    return blanked(words, pc.is_in(words, _NO_WORDS))


def _codes(words: pa.Array) -> np.ndarray:
    return np.where(words.is_null(), np.nan, hash_keys(words) % (1 << CODE_BITS))


def _commonest(words: pa.Array) -> dict[int, str]:
    values, counts = pc.value_counts(words.drop_null()).flatten()
    order = np.argsort(-counts.to_numpy(), kind="stable")[:LISTED_WORDS]
    values = values.take(order[counts.to_numpy()[order] > max(1, MIN_WORD_SHARE * len(words))])
    return dict(zip(map(int, _codes(values)), values.cast(pa.string()).to_pylist(), strict=True))


def _numbers(table: Table, name: str, warnings: dict[str, str]) -> np.ndarray:
    values, strays, ambiguous = to_numbers(table.array(name), table.decimal)
    problem = "the comma in {} could be a decimal mark or a thousands separator. Write it with a point, or with none."
    table.refuse(ambiguous, name, problem)
    unusable = strays | (np.abs(values) > np.finfo(np.float32).max)
    if unusable.any():
        row = int(unusable.argmax())
        cell = str(table.data[name][row].as_py())[:40]
        warning = f'Warning: {table.place(row)}, column "{name}": "{cell}" is no number, so such cells count as blank.'
        warnings.setdefault(name, warning)
    return np.where(unusable, np.nan, values)


def _days(table: Table, column: Column) -> np.ndarray:
    """Rounded up, so that no date seems to have passed before it has."""
    assert column.format
    times = read_times(table, column.name, column.format, strict=False)
    exact = np.where(times == ALWAYS, np.nan, times / DAY)
    days = exact.astype(np.float32)
    return np.where(days < exact, np.nextafter(days, np.float32(np.inf)), days)


def stored_columns(
    table: Table, columns: Sequence[Column], text_model: str, device: str, warnings: dict[str, str]
) -> np.ndarray:
    """[rows, width] in float32. `warnings` gains one for each column of numbers with a stray cell."""
    x = np.empty((len(table.data), sum(column.width for column in columns)), np.float32)
    start = 0
    for column in columns if len(x) else ():
        name = column.name
        if column.type == "number":
            block = _numbers(table, name, warnings)
        elif column.type == "category":
            block = _codes(_words(table, name))
        elif column.type == "date":
            block = _days(table, column)
        elif column.type == "vector":
            block = feature_block(table, Feature(name, "vector", column.width))
            table.refuse((np.abs(block) > np.finfo(np.float32).max).any(1), name, "{} is not finite. Correct it.")
        else:
            block = embed_texts(_texts(table, name), text_model, device)
        x[:, start : start + column.width] = block.reshape(len(x), -1)
        start += column.width
    return x


def _texts(table: Table, name: str) -> pa.Array:
    texts = table.strings(name)
    return blanked(texts, pc.equal(texts, "\\N"))
