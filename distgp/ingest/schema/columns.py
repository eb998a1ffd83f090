"""Choose which columns of a schema's tables are stored, and convert them to their stored values."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Column, TextModel, TimeRange
from distgp.ingest.features import cut_note, embed_column
from distgp.settings import DeclaredType
from distgp.tables import dates, names
from distgp.tables.columns import CellReader, described, tag_lists, type_of, without_blank_words
from distgp.tables.hashing import hash_keys, read_keys
from distgp.tables.table import Table, blanked, is_list

#: The bits of a category's code. float32 holds whole numbers of this size exactly.
CODE_BITS = 24
#: How many of its commonest words a category lists, and the share of the rows that each must have.
LISTED_WORDS, MIN_WORD_SHARE = 16, 0.01
#: The most tags that get a value of their own, and the most words of a category that the store remembers.
MAX_TAGS, MAX_WORDS = 256, 1000


class ColumnChoice(Config):
    """How one column is stored, or why it is not."""

    name: str
    column: Column | None = None
    #: Why the column is left out, in words that can follow "which".
    reason: str = ""
    #: Whether the column is left out for holding dates, and whether those could be the times of its rows.
    is_unused_date: bool = False
    may_be_time: bool = False
    #: The unit of its dates if they are not days, and the type to declare in order to keep the column.
    unit: str | None = None
    kept_as: str = "date"
    #: The years in a number or a category that may hold dates. The store's times decide whether it is left out.
    periods: dates.Periods | None = None

    def within(self, span: TimeRange, is_timed: bool) -> "ColumnChoice":
        """Return the choice for a store with these times. A table that `is_timed` may repeat the year of its rows."""
        if not (self.column and self.periods and self.periods.may_tell_future(span)):
            return self
        if is_timed and dates.names_own_year(self.name):
            return self
        return ColumnChoice(name=self.name, is_unused_date=True, unit=self.periods.unit, kept_as=self.column.type)


def choose_column(sample: Table, name: str, declared: DeclaredType | None, has_steps: bool) -> ColumnChoice:
    """Decide from a sample of the rows how to store a column.

    `declared` is its type in the schema, if it has one. `has_steps` says that the schema's times are plain numbers.
    """
    if declared:
        return ColumnChoice(name=name, column=_with_common_words(sample, described(sample, name, declared)))
    if sample.is_index(name):
        return ColumnChoice(name=name, reason="counts the rows")
    if (doubt := names.why_no_feature(name)) == "looks like a split":
        return ColumnChoice(name=name, reason=doubt)
    if (holds := type_of(sample, name, has_steps)) is None:
        return ColumnChoice(name=name, reason=f"holds {sample.array(name).type}")
    column = described(sample, name, "category" if holds == "number" and doubt == "looks like an id" else holds)
    if column.format:
        unit = dates.coarse_unit(sample, name, column.format)
        may_be_time = not unit and dates.may_be_row_time(sample, name, column.format)
        return ColumnChoice(name=name, is_unused_date=True, may_be_time=may_be_time, unit=unit)
    column = _with_common_words(sample, column).model_copy(update={"began_blank": holds == "blank"})
    return ColumnChoice(name=name, column=column, periods=dates.find_periods(sample, name))


def _with_common_words(sample: Table, column: Column) -> Column:
    """Return a category or a column of tags with the commonest words in a sample. All other tags share one value."""
    if column.type == "tags":
        counts = Counter(tag_lists(sample.array(column.name)).flatten().drop_null().to_pylist())
        tags = sorted(tag for tag, _ in counts.most_common(MAX_TAGS))
        return column.model_copy(update={"width": len(tags) + 1, "words": {tag: at for at, tag in enumerate(tags)}})
    if column.type != "category":
        return column
    words = _words(sample, column.name)
    values, counts = pc.value_counts(words.drop_null()).flatten()
    order = np.argsort(-counts.to_numpy(), kind="stable")[:LISTED_WORDS]
    values = values.take(order[counts.to_numpy()[order] > max(1, MIN_WORD_SHARE * len(words))])
    commonest = zip(map(int, _codes(values)), values.cast(pa.string()).to_pylist(), strict=True)
    return column.model_copy(update={"categories": dict(commonest)})


def category_words(table: Table, column: Column) -> dict[str, int]:
    """Return a category's distinct cells with their codes, or one more than `MAX_WORDS` of them."""
    if column.type != "category" or is_list(table.array(column.name).type):
        return {}
    distinct = replace(table, data=pa.table({column.name: pc.unique(table.array(column.name))[: MAX_WORDS + 2]}))
    found = zip(distinct.strings(column.name).to_pylist(), _codes(_words(distinct, column.name)), strict=True)
    return {word: int(code) for word, code in found if not np.isnan(code)}


def with_words(column: Column, found: Iterable[dict[str, int]]) -> Column:
    """Return a category with further words. If it then has too many, it remembers none."""
    if column.type != "category":
        return column
    words = dict(sorted(ChainMap(column.words, *found).items()))
    return column.model_copy(update={"words": words if len(words) <= MAX_WORDS else {}})


def late_column(source: str, choice: ColumnChoice) -> Column:
    """Return how to store a column that was blank so far. It stays one value wide, as the store's models know it."""
    column = choice.column or Column(name=choice.name, type="blank")
    if column.type in ("vector", "tags"):
        raise InputError(
            f'{source}: column "{column.name}" holds {column.type.removesuffix("s")}s, for which the store has no '
            'room, because it was blank in the first export. List it under "ignore", or shard the whole export without '
            "--like."
        )
    commonest = dict(list(column.categories.items())[:1]) or {-1: ""}
    return column.model_copy(update={"began_blank": True, "categories": commonest if column.type == "category" else {}})


def _words(table: Table, name: str) -> pa.Array:
    """Return a category's cells in the normal form that is hashed, with null for blanks."""
    cells = table.array(name)
    if is_list(cells.type):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
    if pa.types.is_floating(cells.type):
        return blanked(cells, pc.is_nan(cells)).cast(pa.string())
    words = read_keys(table, name)
    if words.type == pa.int64():
        return words
    return without_blank_words(pc.utf8_lower(pc.utf8_trim_whitespace(words)))


def _codes(words: pa.Array) -> np.ndarray:
    return np.where(words.is_null(), np.nan, hash_keys(words) % (1 << CODE_BITS))


def stored_columns(
    table: Table, columns: Sequence[Column], reader: CellReader, text_model: TextModel | None, device: str
) -> np.ndarray:
    """Return a table's stored values as float32 [rows, width]. Stray cells add to the reader's warnings."""
    x = np.empty((len(table.data), sum(column.width for column in columns)), np.float32)
    start = 0
    for column in columns if len(x) else ():
        name = column.name
        if column.type == "blank":
            block = np.full(len(x), np.nan)
        elif column.type == "category":
            block = _codes(_words(table, name))
        elif column.type == "text":
            assert text_model
            texts = table.strings(name)
            block, cut = embed_column(blanked(texts, pc.equal(texts, "\\N")), text_model, device)
            if cut:
                reader.warnings[name] = cut_note(f'column "{name}" of {table.name}')
        else:
            block = _fitting(table, column, reader)
        x[:, start : start + column.width] = block.reshape(len(x), -1)
        start += column.width
    return x


def _fitting(table: Table, column: Column, reader: CellReader) -> np.ndarray:
    """Return a column's values, after refusing those that float32 cannot hold. An infinite number is blank."""
    name = column.name
    block = reader.values(table, column)
    is_huge = (np.abs(block) > np.finfo(np.float32).max).any(1)
    if column.type != "number":
        table.refuse(is_huge, name, "{} is not finite. Correct it.")
        return block
    is_wrong = is_huge & np.isfinite(block[:, 0]) & (name not in reader.declared)
    table.refuse(is_wrong, name, f"{{}} is too large. {reader.way_out(name)}")
    return reader.blanked(table, name, block[:, 0], is_huge)
