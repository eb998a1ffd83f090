"""Choose the feature columns of a plain graph's tables, and turn them into feature vectors. Text is embedded."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import Column, Dtype, FeatureEncoder, TextModel
from distgp.ingest.chunks import Chunk, StagedTable
from distgp.ingest.inputs import ACTIVE
from distgp.ingest.labels import Target, copies_label, determines_label, looks_like_id, separates_classes, value_codes
from distgp.ingest.matrices import column_sums, feature_column, fill_values
from distgp.ingest.roles import Roles
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.log import counted
from distgp.settings import Missing
from distgp.store.reader import list_column, matrix
from distgp.tables import dates, names
from distgp.tables.columns import CellReader, described, indicators, tag_lists, type_of, without_blank_words
from distgp.tables.limits import MAX_CLASSES, MAX_FEATURES
from distgp.tables.table import Table, is_list, to_numbers
from distgp.text import choose_model, embed_texts, frozen_network

#: A column with more distinct words than this is a feature only if the user names it.
MAX_UNASKED_CATEGORIES = 100
#: Up to this many distinct words are categories as soon as one recurs. More must occur twice each on average.
FEW_CATEGORIES = 5
#: The types of which each word becomes one feature.
WORD_TYPES = ("category", "tags")
#: Slices of text are small, to share the work out and to lose little when a run is killed.
TEXTS_PER_SLICE = 1024
#: A store keeps this much of a node's text, which is more than the usual models read.
KEPT_CHARACTERS = 4096
_DATES, _NAMES = "looks like a date", "looks like names or ids; --text embeds it"


def _word_lists(table: Table, column: Column, roles: Roles) -> pa.Array:
    """Return each cell of a category or of tags as a list of words.

    A category that was only guessed may have a few cells such as "a|b". As in a schema, "7.0" is 7 and NULL is blank,
    unless the column already has such a word.
    """
    if column.type == "tags" or is_list(table.array(column.name).type):
        return tag_lists(table.array(column.name), column.words or None)
    cells = table.strings(column.name).dictionary_encode()
    usual = pc.replace_substring_regex(without_blank_words(cells.dictionary), r"^(-?\d+)\.0+$", r"\1")
    words = pc.if_else(pc.is_in(cells.dictionary, pa.array(column.words, pa.string())), cells.dictionary, usual)
    return pc.split_pattern(words, "|", max_splits=0 if column.name in roles.types else None).take(cells.indices)


def _blocks(table: Table, columns: Sequence[Column], roles: Roles) -> list[np.ndarray]:
    """Return the [rows, width] values of each column, with NaN for missing ones."""
    reader = CellReader(True, roles.types, "pass --types {}=category if it holds codes, or {}=number and --missing")
    return [
        indicators(_word_lists(table, one, roles), one) if one.type == "category" else reader.values(table, one)
        for one in columns
    ]


def encode_features(table: Table, roles: Roles, encoder: FeatureEncoder, dtype: Dtype) -> pa.Array:
    """Return a table's feature vectors as a list column of `encoder.width` values."""
    ends = np.cumsum([column.width for column in encoder.columns])

    def place(row: int, position: int) -> str:
        return f'{table.place(row)}, column "{encoder.columns[np.searchsorted(ends, position, "right")].name}"'

    blocks = _blocks(table, encoder.columns, roles)
    x = blocks[0] if len(blocks) == 1 else np.concatenate([block.T for block in blocks]).T
    return feature_column(x, dtype, encoder.fill, place)


def feature_names(encoder: FeatureEncoder) -> list[str] | None:
    """Return a name for each value of an encoder's vectors, or None if some value has none."""
    found = []
    for column in encoder.columns:
        if column.type == "vector" or column.name == ACTIVE or names.is_unnamed(column.name):
            return None
        name = column.name.lower()
        found += [f"{name}={word}" for word in column.words] if column.type in WORD_TYPES else [name]
    return found


def _problem(sample: Table, column: Column, targets: Sequence[Target], staged: StagedTable) -> tuple[str | None, bool]:
    """Return what speaks against a column as a feature, if anything, and whether that suffices to leave it out."""
    name, rows = column.name, staged.rows
    if column.type == "vector" or name == ACTIVE:
        return None, False
    if reason := names.why_no_feature(name):
        return reason, True
    if sample.data[name].null_count == len(sample.data) == rows:
        return "is empty", True
    is_numeric = column.type not in WORD_TYPES
    if is_numeric:
        values = to_numbers(sample.array(name), sample.decimal)[0]
        if looks_like_id(values, rows) or (name == "column 1" and np.array_equal(values, np.arange(rows))):
            return "looks like an id", True
    else:
        lists = _word_lists(sample, column, staged.roles)
        distinct, words = len(pc.unique(lists.flatten())), len(lists.flatten())
        if distinct > MAX_UNASKED_CATEGORIES or distinct > max(words / 2, min(words - 1, FEW_CATEGORIES)):
            return _NAMES, True
        if distinct == 1 and words == len(lists):
            return "is the same in every row", True
        values = value_codes(pc.binary_join(lists, "|"))
    for target in targets:
        if determines_label(values, target) or (is_numeric and copies_label(values, target)):
            return f'gives the label "{target.column.name}" away', True
        if is_numeric and separates_classes(values, target):
            return f'alone tells the classes of "{target.column.name}" apart', False
    return None, False


def choose_features(
    sample: Table, staged: StagedTable, targets: Sequence[Target], is_timed: bool
) -> tuple[list[Column], list[str]]:
    """Return the columns that qualify as features, and notes on the others. One that the user names always does."""
    roles = staged.roles
    features, notes = [], []
    dropped: dict[str, list[str]] = {}
    for name in roles.features:
        is_named = roles.named or name in roles.types
        if (holds := roles.types.get(name) or ("tags" if name == ACTIVE else type_of(sample, name))) is None:
            if is_named:
                raise InputError(f'{staged.name}: column "{name}" holds {sample.data[name].type}, which is no feature.')
            dropped.setdefault(f"holds {sample.data[name].type}", []).append(name)
            continue
        # Dates that are written as numbers keep those values, unless the user declares them to be dates.
        stays_number = holds == "blank" or (holds == "date" and name not in roles.types and sample.holds_numbers(name))
        column = described(sample, name, "number" if stays_number else holds)
        tells_time = holds == "date" or (is_timed and dates.may_tell_time(sample, name))
        reason, is_sure = (_DATES, True) if tells_time else _problem(sample, column, targets, staged)
        if reason and is_sure and not is_named:
            dropped.setdefault(reason, []).append(name)
            continue
        features.append(column)
        if reason and reason != _NAMES and roles.types.get(name) != "date":
            notes.append(f'Warning: the feature "{name}" {reason}. To leave it out, pass --ignore.')
    notes += [f"Not a feature: {names.listing(columns, whole=True)} ({reason})." for reason, columns in dropped.items()]
    if dropped:
        notes[-1] += " --feature-columns overrides this."
    return features, notes


def _words_of_chunk(worker: StepWorker, chunk: Chunk, columns: list[Column], roles: Roles) -> list[list[str]]:
    table = chunk.load(worker)
    words = (_word_lists(table, column, roles).flatten() for column in columns)
    return [pc.unique(found).drop_null()[: MAX_FEATURES + 1].to_pylist() for found in words]


def _words_of(steps: StepRunner, staged: StagedTable, columns: Sequence[Column]) -> dict[str, set[str]]:
    """Return all the words that a table has in each of its categories and columns of tags."""
    columns = [column for column in columns if column.type in WORD_TYPES]
    by_chunk = steps.map("Finding categories", _words_of_chunk, staged.chunks if columns else [], columns, staged.roles)
    return {one.name: {word for found in by_chunk for word in found[at]} - {""} for at, one in enumerate(columns)}


def check_new_categories(steps: StepRunner, staged: StagedTable, encoder: FeatureEncoder) -> list[str]:
    """Return a warning for each column in which an append has categories that the store has no feature for.

    New categories are refused if they seem to be the store's own in another spelling.
    """
    known = {column.name: list(column.words) for column in encoder.columns}
    notes = []
    for name, words in _words_of(steps, staged, encoder.columns).items():
        if new := sorted(words - set(known[name])):
            place = f'{staged.name}: column "{name}" has {names.listing(new)}'
            is_respelled = not set(map(names.plain, new)).isdisjoint(map(names.plain, known[name]))
            are_all_new = known[name] and staged.rows > 1 and 1 < len(new) == len(words)
            if name != ACTIVE and (is_respelled or are_all_new):
                raise InputError(
                    f"{place}, but the store's categories are {names.listing(known[name])}. Spell them alike, or shard "
                    "the whole export afresh."
                )
            notes.append(f"Warning: {place}, which the store has no feature for, so such cells count as blank.")
    return notes


def _sums(worker: StepWorker, chunk: Chunk, columns: list[Column], roles: Roles) -> list[list[float]]:
    table = chunk.load(worker)
    sums = [
        np.zeros((2, column.width)) if column.type in WORD_TYPES else column_sums(*_blocks(table, [column], roles))
        for column in columns
    ]
    return np.concatenate(sums, axis=1).tolist()


def check_categories(source: str, column: str, count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f'{source}: column "{column}" has more categories than the limit of {MAX_CLASSES:,}. '
            "Pass it to --ignore or --text."
        )


def with_all_words(column: Column, words: Sequence[str]) -> Column:
    """Return a category or a column of tags in which each of these words has a feature."""
    return column.model_copy(update={"width": len(words), "words": {word: at for at, word in enumerate(words)}})


def fit_encoder(steps: StepRunner, staged: StagedTable, columns: list[Column], missing: Missing) -> FeatureEncoder:
    """Complete the columns with what only the whole table can tell: all categories, and the means."""
    found = _words_of(steps, staged, columns)
    settled = []
    for column in columns:
        if column.name == ACTIVE:
            column = with_all_words(column, list(map(str, range(max(map(int, found[ACTIVE]), default=0) + 1))))
        elif column.name in found:
            check_categories(staged.name, column.name, len(found[column.name]))
            column = with_all_words(column, sorted(found[column.name]))
        # If nothing may be missing, a word among numbers is better refused as what it is.
        settled.append(column.model_copy(update={"blank_words": []}) if missing == "error" else column)
    if not any(column.width for column in settled):
        return FeatureEncoder()
    shared = settled, staged.roles
    fill = fill_values(missing, lambda: np.sum(steps.map("Taking means", _sums, staged.chunks, *shared), axis=0))
    return FeatureEncoder(columns=settled, fill=fill)


def describe_text_model(worker: StepWorker, given: str, earlier: TextModel | None) -> TextModel:
    return choose_model(given, earlier, worker.device)


def embed_column(texts: pa.Array, model: TextModel, device: str) -> tuple[np.ndarray, int]:
    """Return the [rows, width] embeddings of a column, and how many of its texts were cut."""
    return embed_texts(frozen_network(model, device), texts, model.document_prefix)


def embed_slice(worker: StepWorker, name: str, model: TextModel, column: str, dtype: Dtype) -> tuple[str, int]:
    """Add the embedding of a slice's `text` to the end of `column`. Only nodes keep the text itself.

    Returns:
        The new slice, and how many of its texts were cut.
    """
    rows = worker.get(name)
    texts = rows["text"].combine_chunks()
    x, cut = embed_column(texts, model, worker.device)
    if column in rows.column_names:
        x = np.hstack([matrix(rows[column].combine_chunks()), x])
    rows = rows.select([other for other in rows.column_names if other not in ("text", column)])
    if "node" in rows.column_names:
        rows = rows.append_column("text", pc.utf8_slice_codeunits(texts.cast(pa.string()), 0, KEPT_CHARACTERS))
    return worker.put(f"{name}-embedded", rows.append_column(column, list_column(x.astype(dtype)))), cut


def cut_note(place: str, count: int | None = None) -> str:
    texts = counted(count, "text") if count else "some texts"
    return (
        f"Warning: in {place}, the text model read only the beginning of {texts}, up to its limit on tokens. "
        "Put what matters first, or choose a --text-model with a higher limit."
    )
