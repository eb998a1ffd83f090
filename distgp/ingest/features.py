"""Turn columns into feature vectors: numbers, lists of numbers, categories, lists of active indices, and text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import Dtype, Feature, FeatureEncoder, TextModel
from distgp.ingest.chunks import Chunk, StagedTable
from distgp.ingest.inputs import ACTIVE
from distgp.ingest.labels import Target, copies_label, determines_label, looks_like_id, separates_classes, value_codes
from distgp.ingest.matrices import column_sums, feature_column, fill_values
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.log import counted
from distgp.settings import Missing
from distgp.store.reader import list_column, matrix
from distgp.tables import dates, names
from distgp.tables.limits import MAX_CLASSES, MAX_FEATURES
from distgp.tables.table import Table, as_array, is_list, is_numeric, to_numbers, unwrapped
from distgp.text import choose_model, embed_texts, frozen_network

#: A column with more distinct words than this is a feature only if the user names it.
MAX_UNASKED_CATEGORIES = 100
#: Up to this many distinct words are categories as soon as one recurs. More must occur twice each on average.
FEW_CATEGORIES = 5
_NO_NUMBERS = "holds no numbers"
#: Slices of text are small, to share the work out and to lose little when a run is killed.
TEXTS_PER_SLICE = 1024
#: A store keeps this much of a node's text, which is more than the usual models read.
KEPT_CHARACTERS = 4096


def encode_features(table: Table, encoder: FeatureEncoder, dtype: Dtype) -> pa.Array:
    """Return a table's feature vectors as a list column of `encoder.width` values."""
    ends = np.cumsum([feature.width for feature in encoder.features])

    def place(row: int, column: int) -> str:
        name = encoder.features[np.searchsorted(ends, column, "right")].column
        return f'{table.place(row)}, column "{name}"'

    blocks = [feature_block(table, feature) for feature in encoder.features]
    x = blocks[0] if len(blocks) == 1 else np.concatenate([block.T for block in blocks]).T
    return feature_column(x, dtype, encoder.fill, place)


def feature_names(encoder: FeatureEncoder) -> list[str] | None:
    """Return a name for each value of an encoder's vectors, or None if some value has none."""
    found = []
    for feature in encoder.features:
        if feature.kind in ("vector", "active") or names.is_unnamed(feature.column):
            return None
        column = feature.column.lower()
        found += [column] if feature.kind == "number" else [f"{column}={word}" for word in feature.categories]
    return found


def as_lists(table: Table, feature: Feature) -> pa.Array:
    """Return a column as lists. Text is split at "|" for categories, and at commas or spaces for numbers."""
    values = as_array(table.data[feature.column])
    if is_list(values.type):
        return values
    if feature.kind == "category":
        return pc.split_pattern(table.strings(feature.column), "|")
    bare = pc.replace_substring(pc.replace_substring(unwrapped(values.cast(pa.string())), ",", " "), ";", " ")
    return pc.ascii_split_whitespace(pc.utf8_trim(bare, "[](){} \t\r\n"))


def feature_block(table: Table, feature: Feature) -> np.ndarray:
    """Return the [rows, feature.width] values of one column, with NaN for missing ones."""
    if feature.kind == "number":
        return table.numbers(feature.column)[:, None]
    lists = as_lists(table, feature)
    count = len(lists)
    values = lists.flatten()
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if feature.kind != "vector":
        if feature.kind == "category":
            values = pc.index_in(values.cast(pa.string()), pa.array(feature.categories, pa.string()))
        rows = np.repeat(np.arange(count), lengths)[np.asarray(values.is_valid())]
        indices = values.drop_null().cast(pa.int64()).to_numpy()
        is_known = (indices >= 0) & (indices < feature.width)  # Under --like, an export may have further indices.
        block = np.zeros((count, feature.width), np.float32)
        block[rows[is_known], indices[is_known]] = 1
        return block
    given = np.asarray(lists.is_valid())
    problem = f"{{}} does not have {feature.width} values like the other rows."
    table.refuse(given & (lengths != feature.width), feature.column, problem)
    if pa.types.is_float32(values.type):
        numbers = np.asarray(values)
    else:
        numbers, bad, _ = to_numbers(values, ".")
        wrong = np.zeros(count, bool)
        wrong[given] = bad.reshape(-1, feature.width).any(axis=1)
        table.refuse(wrong, feature.column, "{} is not a list of numbers. Correct it.")
    if given.all():
        return numbers.reshape(count, feature.width)
    block = np.full((count, feature.width), np.nan)
    block[given] = numbers.reshape(-1, feature.width)
    return block


def classify(sample: Table, name: str) -> Feature | None:
    """Return how a column can be encoded, judging by a sample of rows, or None if it cannot be a feature."""
    holds = sample.type_of(name, len(sample.data))
    arrow_type = sample.array(name).type
    cell = arrow_type.value_type if is_list(arrow_type) else arrow_type
    if name == ACTIVE or holds in ("numbers", "blanks"):
        return Feature(name, "active" if name == ACTIVE else "number")
    if cell in (pa.string(), pa.large_string()) and (is_list(arrow_type) or holds != "lists"):
        return Feature(name, "category")
    if holds != "lists" or not (is_numeric(cell) or cell in (pa.bool_(), pa.string())):
        return None
    modes = pc.mode(pc.list_value_length(as_lists(sample, Feature(name, "vector")))).field("mode").to_pylist()
    return Feature(name, "vector", modes[0]) if any(modes) else None


def _problem(
    sample: Table, feature: Feature, targets: Sequence[Target], rows: int, times: set[str]
) -> tuple[str | None, bool]:
    """Return what speaks against a column as a feature, if anything, and whether that suffices to leave it out."""
    name = feature.column
    if feature.kind in ("vector", "active"):
        return None, False
    if reason := names.why_no_feature(name):
        return reason, True
    if sample.data[name].null_count == len(sample.data) and len(sample.data) == rows:
        return "is empty", True
    numeric = feature.kind == "number"
    if name in times or (not numeric and dates.date_format(sample, name)):
        return "looks like a date", True
    if numeric:
        values = to_numbers(sample.array(name), sample.decimal)[0]
        if looks_like_id(values, rows) or (name == "column 1" and np.array_equal(values, np.arange(rows))):
            return "looks like an id", True
    else:
        words = as_lists(sample, feature).flatten().cast(pa.string())
        distinct = len(pc.unique(words))
        if distinct > MAX_UNASKED_CATEGORIES or distinct > max(len(words) / 2, min(len(words) - 1, FEW_CATEGORIES)):
            return "looks like names or ids; --text embeds it", True
        if distinct == 1 and not sample.data[name].null_count:
            return "is the same in every row", True
        values = value_codes(pc.binary_join(as_lists(sample, feature), "|"))
    for target in targets:
        if determines_label(values, target) or (numeric and copies_label(values, target)):
            return f'gives the label "{target.column.name}" away', True
        if numeric and separates_classes(values, target):
            return f'alone tells the classes of "{target.column.name}" apart', False
    return None, False


def choose_features(
    sample: Table, staged: StagedTable, targets: Sequence[Target], times: set[str]
) -> tuple[list[Feature], list[str]]:
    """Return the columns that qualify as features, and notes on the others. Those in `times` never do."""
    features, notes = [], []
    dropped: dict[str, list[str]] = {}
    for name in staged.roles.features:
        feature = classify(sample, name)
        if feature is None and staged.roles.named:
            raise InputError(f'{staged.name}: column "{name}" holds {sample.data[name].type}, which is no feature.')
        reason, sure = _problem(sample, feature, targets, staged.rows, times) if feature else (_NO_NUMBERS, True)
        if reason and sure and not staged.roles.named:
            dropped.setdefault(reason, []).append(name)
        elif feature:
            features.append(feature)
            if reason and not (staged.roles.named and reason.startswith("looks like names")):
                notes.append(f'Warning: the feature "{name}" {reason}. To leave it out, pass --ignore.')
    notes += [f"Not a feature: {names.listing(columns, whole=True)} ({reason})." for reason, columns in dropped.items()]
    if dropped:
        notes[-1] += " --feature-columns overrides this."
    return features, notes


def _find_categories(worker: StepWorker, chunk: Chunk, features: list[Feature]) -> list[list[str] | int]:
    """Return for each feature the words in a chunk, or the width that its lists of active indices need."""
    table = chunk.load(worker)
    found: list[list[str] | int] = []
    for feature in features:
        lists = as_lists(table, feature)
        values = lists.flatten()
        if feature.kind == "category":
            found.append(pc.unique(values.cast(pa.string())).drop_null()[: MAX_CLASSES + 1].to_pylist())
            continue
        indices = values.cast(pa.int64()).fill_null(-1).to_numpy()
        wrong = np.zeros(len(lists), bool)
        wrong[pc.list_parent_indices(lists).to_numpy()[(indices < 0) | (indices >= MAX_FEATURES)]] = True
        table.refuse(wrong, feature.column, f"{{}} has an index outside 0 to {MAX_FEATURES - 1:,}, the limit.")
        found.append(int(indices.max(initial=0)) + 1)
    return found


def check_new_categories(steps: StepRunner, staged: StagedTable, encoder: FeatureEncoder) -> list[str]:
    """Return a warning for each column in which an append has categories that the store has no feature for.

    New categories are refused if they seem to be the store's own in another spelling.
    """
    features = [feature for feature in encoder.features if feature.kind == "category"]
    by_chunk = steps.map("Finding categories", _find_categories, staged.chunks if features else [], features)
    notes = []
    for feature, found in zip(features, zip(*by_chunk, strict=True), strict=True):
        words = {word for some in found for word in some} - {""}
        if new := sorted(words - set(feature.categories)):
            place = f'{staged.name}: column "{feature.column}" has {names.listing(new)}'
            is_respelled = not set(map(names.plain, new)).isdisjoint(map(names.plain, feature.categories))
            if is_respelled or 1 < len(new) == len(words):
                raise InputError(
                    f"{place}, but the store's categories are {names.listing(feature.categories)}. Spell them alike, "
                    "or shard the whole export afresh."
                )
            notes.append(f"Warning: {place}, which the store has no feature for, so such cells count as blank.")
    return notes


def _sums(worker: StepWorker, chunk: Chunk, features: list[Feature]) -> list[list[float]]:
    table = chunk.load(worker)
    sums = []
    for feature in features:
        has_gaps = feature.kind in ("number", "vector")
        sums.append(column_sums(feature_block(table, feature)) if has_gaps else np.zeros((2, feature.width)))
    return np.concatenate(sums, axis=1).tolist()


def check_categories(source: str, column: str, count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f'{source}: column "{column}" has more categories than the limit of {MAX_CLASSES:,}. '
            "Pass it to --ignore or --text."
        )


def fit_encoder(steps: StepRunner, staged: StagedTable, features: list[Feature], missing: Missing) -> FeatureEncoder:
    """Complete the features with what only the whole table can tell: all categories, and the means."""
    open_ended = [feature for feature in features if feature.kind in ("category", "active")]
    by_chunk = steps.map("Finding categories", _find_categories, staged.chunks if open_ended else [], open_ended)
    settled = {}
    for feature, found in zip(open_ended, zip(*by_chunk, strict=True), strict=True):
        if feature.kind == "active":
            settled[feature] = replace(feature, width=max(found))
            continue
        categories = sorted({word for words in found for word in words} - {""})
        check_categories(staged.name, feature.column, len(categories))
        settled[feature] = replace(feature, width=len(categories), categories=tuple(categories))
    features = [settled.get(feature, feature) for feature in features]
    if not any(feature.width for feature in features):
        return FeatureEncoder()
    fill = fill_values(missing, lambda: np.sum(steps.map("Taking means", _sums, staged.chunks, features), axis=0))
    return FeatureEncoder(features=features, fill=fill)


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
