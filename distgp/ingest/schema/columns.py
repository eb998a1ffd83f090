"""Decide what the feature columns of a schema's tables hold, and convert them to their stored values."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import DAY, NO_TIME, Column, Feature, TextModel, TimeFormat, TimeRange
from distgp.ingest.features import as_lists, classify, cut_note, embed_column, feature_block
from distgp.ingest.schema.spec import DeclaredType
from distgp.tables import dates, names
from distgp.tables.hashing import hash_keys, read_keys
from distgp.tables.labels import split_lists
from distgp.tables.table import (
    AMBIGUOUS,
    MISSING_WORDS,
    NULLS,
    Table,
    blanked,
    holds_amounts,
    is_list,
    matches,
    to_numbers,
)
from distgp.tables.times import read_times, time_clues, time_format

#: The bits of a category's code. float32 holds whole numbers of this size exactly.
CODE_BITS = 24
#: How many of its commonest words a category lists, and the share of the rows that each must have.
LISTED_WORDS, MIN_WORD_SHARE = 16, 0.01
#: A column of numbers remembers this many of the words that count as blank.
MAX_BLANK_WORDS = 100
#: The most tags that get a value of their own, and the most words of a category that the store remembers.
MAX_TAGS, MAX_WORDS = 256, 1000
#: A column of text holds tags if at least this share of its cells look like lists of them.
MIN_TAGGED_SHARE = 0.05

_DIGIT = r"\d"
_LIST = r"\||^[\[{][^:]*[\]}]$"
_NO_WORDS = pa.array([word for word in MISSING_WORDS if word in ("nan", "null", "\\n", "<na>", "#n/a")])
#: The words that databases write for a boolean, with false and true in turn.
_TRUTH_WORDS = pa.array(["f", "t", "no", "yes", "n", "y"])


@dataclass(frozen=True)
class ColumnReading:
    """How the cells of one table are read."""

    text_model: TextModel | None
    appends: bool
    #: The columns that have a type in the schema.
    declared: set[str]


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
    cells = sample.array(name)
    if declared:
        return ColumnChoice(name=name, column=_declared_column(sample, name, declared))
    if sample.is_index(name):
        return ColumnChoice(name=name, reason="counts the rows")
    if names.why_no_feature(name) == "looks like a split":
        return ColumnChoice(name=name, reason="looks like a split")
    if not len(given_rows(sample, name).data):
        return ColumnChoice(name=name, column=Column(name=name, type="blank", began_blank=True))
    written = dates.date_format(sample, name)
    if not written and has_steps and dates.is_named_like_a_step(name) and sample.type_of(name) == "numbers":
        written = TimeFormat(style="numbers")
    if written:
        unit = dates.coarse_unit(sample, name, written)
        may_be_time = not unit and dates.may_be_row_time(sample, name, written)
        return ColumnChoice(name=name, is_unused_date=True, may_be_time=may_be_time, unit=unit)
    if (feature := classify(sample, name)) is None:
        return ColumnChoice(name=name, reason=f"holds {cells.type}")
    guess: DeclaredType = "category"
    if feature.kind == "vector" and _are_vectors(sample, feature):
        guess = "vector"
    elif names.why_no_feature(name) != "looks like an id" and holds_amounts(cells, sample.decimal):
        guess = "number"
    elif _are_tags(cells):
        guess = "tags"
    return ColumnChoice(
        name=name, column=_declared_column(sample, name, guess), periods=dates.find_periods(sample, name)
    )


def _are_vectors(sample: Table, feature: Feature) -> bool:
    """Return whether nearly all lists are equally long. Digits with spaces, as in a phone number, are no vector."""
    cells = sample.array(feature.column)
    lengths = pc.list_value_length(as_lists(sample, feature)).drop_null().to_numpy()
    is_marked = is_list(cells.type) or names.is_vector_name(feature.column) or matches(cells, r"[.,;\[({]").any()
    return bool(is_marked and np.mean(lengths == feature.width) > 1 - MIN_TAGGED_SHARE)


def _are_tags(cells: pa.Array) -> bool:
    """Return whether cells are lists, such as "a|b" or "{a,b}", whose entries recur in other combinations."""
    if not is_list(cells.type) and not (cells.type == pa.string() and matches(cells, _LIST).mean() >= MIN_TAGGED_SHARE):
        return False
    entries = _tags(cells if is_list(cells.type) else pc.unique(cells)).flatten()
    return 0 < pc.count_distinct(entries).as_py() < len(entries)


def _tags(cells: pa.Array) -> pa.Array:
    """Return each cell as a list of tags."""
    if is_list(cells.type):
        return cells.cast(pa.list_(pa.string()))
    return pa.array(split_lists(cells.cast(pa.string()).fill_null("").to_pylist()), pa.list_(pa.string()))


def _tag_block(table: Table, column: Column, warnings: dict[str, str]) -> np.ndarray:
    """Return the [rows, tags] zeros and ones of a column of tags."""
    cells = table.array(column.name)
    distinct = cells if is_list(cells.type) else pc.unique(cells)
    lists = _tags(distinct)
    feature = Feature(column.name, "category", column.width, tuple(column.words))
    block = feature_block(Table.of(table.name, pa.table({column.name: lists})), feature)
    if set(pc.unique(lists.flatten()).to_pylist()) - {None, *column.words, *NULLS.to_pylist()}:
        warnings[column.name] = f'Warning: {table.name}, column "{column.name}": its rare or new tags are left out.'
    return block if distinct is cells else block[pc.index_in(cells, distinct).to_numpy()]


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


def _declared_column(sample: Table, name: str, declared: DeclaredType) -> Column:
    """Return how to store a column of a known type, with the words or the format that a sample shows."""
    if declared == "category":
        return Column(name=name, type="category", categories=_commonest(_words(sample, name)))
    if declared == "tags":
        counts = Counter(_tags(sample.array(name)).flatten().drop_null().to_pylist())
        tags = sorted({tag for tag, _ in counts.most_common(MAX_TAGS)} - set(NULLS.to_pylist())) or [""]
        return Column(name=name, type="tags", width=len(tags), words={tag: at for at, tag in enumerate(tags)})
    if declared == "vector":
        lengths = pc.list_value_length(as_lists(sample, Feature(name, "vector"))).drop_null().to_numpy()
        return Column(name=name, type="vector", width=max(1, np.bincount(lengths, minlength=1).argmax()))
    if declared == "date":
        written = time_format([time_clues(sample, name)])
        return Column(name=name, type="date", format=written)
    words = _strays(sample.array(name), to_numbers(sample.array(name), sample.decimal)[1]).drop_null()
    has_numbers = 2 * matches(words, _DIGIT).sum() < len(given_rows(sample, name).data)
    words = pc.unique(words if has_numbers else words.filter(~matches(words, _DIGIT)))
    return Column(name=name, type="number", blank_words=sorted(words.to_pylist())[:MAX_BLANK_WORDS])


def given_rows(table: Table, name: str) -> Table:
    """Return the rows in which a column is not blank."""
    cells = table.array(name)
    is_blank = cells.is_null(nan_is_null=True)
    if pa.types.is_string(cells.type):
        is_blank = pc.or_(is_blank, pc.is_in(pc.utf8_lower(cells), pa.array(["", *_NO_WORDS.to_pylist()])))
    rows = np.flatnonzero(~np.asarray(is_blank))
    return replace(table, data=table.data.select([name])).take(rows)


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
    words = pc.utf8_lower(pc.utf8_trim_whitespace(words))
    return blanked(words, pc.is_in(words, _NO_WORDS))


def _codes(words: pa.Array) -> np.ndarray:
    return np.where(words.is_null(), np.nan, hash_keys(words) % (1 << CODE_BITS))


def _commonest(words: pa.Array) -> dict[int, str]:
    """Return the commonest words by their codes."""
    values, counts = pc.value_counts(words.drop_null()).flatten()
    order = np.argsort(-counts.to_numpy(), kind="stable")[:LISTED_WORDS]
    values = values.take(order[counts.to_numpy()[order] > max(1, MIN_WORD_SHARE * len(words))])
    return dict(zip(map(int, _codes(values)), values.cast(pa.string()).to_pylist(), strict=True))


def _strays(cells: pa.Array, where: np.ndarray) -> pa.Array:
    """Return as text the cells that could not be read, and null for the others."""
    if not pa.types.is_string(cells.type):  # A typed value is no word, so a digit stands in for it.
        return blanked(pa.repeat("0", len(cells)), ~(where & np.asarray(cells.is_valid())))
    return blanked(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), ~where)


def _numbers(table: Table, column: Column, reading: ColumnReading, warnings: dict[str, str]) -> np.ndarray:
    """Read a column of numbers. A word among them is blank, unless it may be a value in a new spelling."""
    name = column.name
    cells = table.array(name)
    values, is_stray, ambiguous = to_numbers(cells, table.decimal)
    table.refuse(ambiguous, name, AMBIGUOUS)
    is_declared = name in reading.declared
    way_out = "" if is_declared else f', or add "types: {{{name}: number}}" to have such cells count as blank'
    is_huge = np.abs(values) > np.finfo(np.float32).max
    table.refuse(is_huge & np.isfinite(values) & (not is_declared), name, f"{{}} is too large. Correct it{way_out}.")
    if is_stray.any():
        words = _strays(cells, is_stray)
        is_unknown = is_stray & ~np.asarray(pc.is_in(words, pa.array(column.blank_words, pa.string())))
        truth = pc.index_in(words, _TRUTH_WORDS).fill_null(-1).to_numpy()
        if np.all(truth[is_unknown] >= 0) and np.isin(values[~np.isnan(values)], (0, 1)).all():
            values = np.where(is_unknown, truth % 2, values)
            is_stray, is_unknown = is_stray & ~is_unknown, np.zeros(len(values), bool)
        is_doubtful = is_unknown & matches(words, _DIGIT) if is_declared else is_unknown
        if (reading.appends and not is_declared) or is_doubtful.sum() > np.isfinite(values).sum():
            table.refuse(is_doubtful, name, f"{{}} is no number, but the column holds numbers. Correct it{way_out}.")
    if (is_blank := is_stray | is_huge).any():
        row = int(is_blank.argmax())
        cell = str(table.data[name][row].as_py())[:40]
        warning = f'Warning: {table.place(row)}, column "{name}": "{cell}" is no number, so such cells count as blank.'
        warnings.setdefault(name, warning)
    return np.where(is_blank, np.nan, values)


def _days(table: Table, column: Column) -> np.ndarray:
    """Return a column's dates as float32 days since 1970, rounded up so that none seems to pass early."""
    assert column.format
    times = read_times(table, column.name, column.format, strict=False)
    unread = _strays(table.array(column.name), times == NO_TIME)
    read_times(
        table.take(np.flatnonzero(matches(unread, _DIGIT))), column.name, column.format
    )  # This refuses unreadable dates.
    exact = np.where(times == NO_TIME, np.nan, times / DAY)
    days = exact.astype(np.float32)
    return np.where(days < exact, np.nextafter(days, np.float32(np.inf)), days)


def stored_columns(
    table: Table, columns: Sequence[Column], reading: ColumnReading, device: str, warnings: dict[str, str]
) -> np.ndarray:
    """Return a table's stored values as float32 [rows, width]. Stray cells among numbers add to `warnings`."""
    x = np.empty((len(table.data), sum(column.width for column in columns)), np.float32)
    start = 0
    for column in columns if len(x) else ():
        name = column.name
        if column.type == "blank":
            block = np.full(len(x), np.nan)
        elif column.type == "number":
            block = _numbers(table, column, reading, warnings)
        elif column.type == "category":
            block = _codes(_words(table, name))
        elif column.type == "tags":
            block = _tag_block(table, column, warnings)
        elif column.type == "date":
            block = _days(table, column)
        elif column.type == "vector":
            block = feature_block(table, Feature(name, "vector", column.width))
            table.refuse((np.abs(block) > np.finfo(np.float32).max).any(1), name, "{} is not finite. Correct it.")
        else:
            assert reading.text_model
            block, cut = embed_column(_texts(table, name), reading.text_model, device)
            if cut:
                warnings[name] = cut_note(f'column "{name}" of {table.name}')
        x[:, start : start + column.width] = block.reshape(len(x), -1)
        start += column.width
    return x


def _texts(table: Table, name: str) -> pa.Array:
    texts = table.strings(name)
    return blanked(texts, pc.equal(texts, "\\N"))
