"""Decide whether the cells of a label column are classes, values or lists, for every verb."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.settings import LabelType
from distgp.tables.table import MISSING_WORDS, Table, as_written, is_numeric, matches, to_numbers

#: More distinct whole numbers than this are a regression target, unless they count the classes without a gap.
MAX_NUMBERED_CLASSES = 1000
#: Up to this many whole numbers are classes, unless at least `MIN_AMOUNTS` large ones mostly occur only once.
FEW_CLASSES = 10
MIN_AMOUNTS = 5
#: More than this many whole numbers may be amounts if they occur, unevenly, less often than `FEW_LABELS` on average.
MANY_CLASSES = 50
FEW_LABELS = 5
#: Numbers below this may be a sample of numbered classes, of which a large one has more than this share of the labels.
MAX_INDEX = 100
LARGE_CLASS = 0.15
#: Whole numbers are amounts if the frequencies of neighbouring ones correlate more than this.
SMOOTH_CORRELATION = 0.6
#: A column is a regression target if it has more than this many distinct fractions for each word.
FRACTIONS_PER_WORD = 3
#: The whole numbers that are really names, and so keep their spelling.
_SPELLED = r"^(\+[0-9]+|0[0-9]+|(?i:true|false|inf))$|[$€£¥%]"
#: The characters that separate the labels of a list. Commas do too, unless the column has these and a label contains
#: one.
_SEPARATOR = re.compile(r"[;|\n]")
_BRACKETED = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)(['"])(.*?)\1(?!\w)""")


def are_amounts(found: Sequence[Label | None], counts: np.ndarray, place: str, column: str, flags: str) -> bool:
    """Return whether the classes that `read_classes` has found are really whole-number values, and refuse if unclear.

    Args:
        found: The class of each distinct cell.
        counts: How many rows have each of those cells.
        place: Where the labels are, for the message.
        column: What the message calls their column.
        flags: The flags that settle the question.
    """
    is_label = np.array([label is not None for label in found])
    if not is_label.any() or any(isinstance(label, str) for label in found):
        return False
    values, value_of_cell = np.unique([label for label in found if label is not None], return_inverse=True)
    if (verdict := _numbers_are_values(values, np.bincount(value_of_cell, counts[is_label]))) is None:
        raise InputError(
            f"{place}: the {len(values):,} whole numbers from {values[0]} to {values[-1]} in {column} could be amounts "
            f"or the codes of classes. Pass {flags}."
        )
    return verdict


def _numbers_are_values(values: np.ndarray, counts: np.ndarray) -> bool | None:
    """Return whether whole-number labels are amounts rather than classes, or None if they do not show which.

    Args:
        values: The distinct labels of one task, ascending.
        counts: How many items have each of them.
    """
    are_mostly_distinct = 2 * np.sum(counts == 1) > len(values)
    if len(values) <= FEW_CLASSES:
        is_doubtful = are_mostly_distinct and len(values) >= MIN_AMOUNTS and np.abs(values).max() >= 100
        return None if is_doubtful else False
    are_even = counts.min() >= max(2, counts.max() / 2)
    is_sparse = values[0] < -1 or values[-1] > 2 * len(values)
    if 0 <= values[0] < FEW_CLASSES and values[-1] < MAX_INDEX:
        return False if are_even else _small_numbers_are_values(values, counts, is_sparse and are_mostly_distinct)
    if counts.min() == counts.max() > 1 or (are_even and is_sparse) or _are_numbered(values):
        return False
    are_like_ages = not is_sparse and FEW_CLASSES <= values[0] < MAX_INDEX
    if are_like_ages or (is_sparse and are_mostly_distinct) or _are_smooth(values, counts):
        return True
    is_doubtful = counts.min() == 1 if is_sparse else values[0] >= FEW_CLASSES
    return None if is_doubtful else False


def _are_numbered(values: np.ndarray) -> bool:
    return bool(values[0] >= 0 and values[-1] <= len(values))


def _small_numbers_are_values(values: np.ndarray, counts: np.ndarray, are_scattered: bool) -> bool | None:
    """Return whether uneven numbers from about 0 on are counts rather than numbered classes, or None if unclear."""
    if not _are_smooth(values, counts):
        are_thin = len(values) > MANY_CLASSES and 1 < counts.mean() < FEW_LABELS
        return None if are_scattered or are_thin else False
    # Classes that are numbered by their frequency are smooth too, but begin with a large one.
    if counts[:2].max() > max(LARGE_CLASS * counts.sum(), counts[2:].max()):
        return False if _are_numbered(values) else None
    return True


def _are_smooth(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether neighbouring numbers occur about equally often, as amounts do and the codes of classes do not."""
    counted = dict(zip(values.tolist(), counts.tolist(), strict=True))
    following = np.array([counted.get(value + 1, 0) for value in values.tolist()])
    pairs = np.log1p([counts, following])
    return bool(pairs.std(1).all() and np.corrcoef(pairs)[0, 1] > SMOOTH_CORRELATION)


def spelling(label: str) -> str:
    """Return what two classes have in common if they differ only in case or spacing."""
    return "".join(label.casefold().split())


def holds_strings(table: Table, column: str) -> bool:
    """Return whether a column's type says that its cells are strings, whatever they look like."""
    arrow_type = table.array(column).type
    return table.typed and not is_numeric(arrow_type) and not pa.types.is_null(arrow_type)


def read_classes(cells: Sequence[str], strings: bool, decimal: str | None, label_type: LabelType) -> list | None:
    """Return the class of each distinct cell of a label column, or None if the column is a regression target.

    Strings and whole numbers, even as "1.0", are classes. Among numbers, a cell such as "NA" has the class None.
    `strings` says that the column's type makes its cells strings.
    """
    if label_type == "number":
        return None
    if strings:
        return list(cells)
    text = pa.array([None if cell.lower() in MISSING_WORDS else cell for cell in cells], pa.string())
    if not pa.types.is_integer((whole := as_written(text)).type):
        numbers, bad, ambiguous = to_numbers(pc.utf8_rtrim(text, "%"), decimal)
        fractions = np.sum(np.nan_to_num(numbers, posinf=0, neginf=0) % 1 != 0)
        # An unclear "1,234", or a stray word among fractions, is reported when they are read.
        if label_type == "auto" and fractions + ambiguous.sum() > FRACTIONS_PER_WORD * bad.sum():
            return None
        if bad.any():
            return list(cells)
        if fractions or ambiguous.any() or np.any(np.abs(numbers) >= 2**53) or matches(text, _SPELLED).any():
            return text.to_pylist()
        whole = pa.array(numbers, from_pandas=True).cast(pa.int64())
    count = pc.count_distinct(whole).as_py()
    if label_type == "auto" and count > MAX_NUMBERED_CLASSES:
        return whole.to_pylist() if pc.min(whole).as_py() >= 0 and pc.max(whole).as_py() <= count else None
    return whole.to_pylist()


def split_lists(cells: Sequence[str], known: Collection[str] | None = None) -> list[list[str]]:
    """Split each of a column's distinct cells into its labels. A cell may look like "a;b", "a, b" or "['a', 'b']".

    A comma may also be part of a label. The `known` labels settle that, or without them the other cells.
    """
    lists = [_split(cell) for cell in cells]
    seen = {label for labels in lists for label in labels}
    only_commas = not any(_SEPARATOR.search(cell) for cell in cells)

    def at_commas(label: str) -> list[str]:
        parts = _trimmed(label.split(","))
        are_separate = only_commas or seen.issuperset(parts) if known is None else label not in known
        return parts if are_separate else [label]

    return [
        labels if _BRACKETED.fullmatch(cell) else [part for label in labels for part in at_commas(label)]
        for cell, labels in zip(cells, lists, strict=True)
    ]


def _split(cell: str) -> list[str]:
    if not _BRACKETED.fullmatch(cell):
        return _trimmed(_SEPARATOR.split(cell))
    inside = cell.strip()[1:-1]
    if quoted := _QUOTED.findall(inside):
        return _trimmed([label for _, label in quoted])
    return _trimmed(re.split(r"[,;|]", inside))


def _trimmed(parts: list[str]) -> list[str]:
    return [part.strip() for part in parts if part.strip()]


def find_list(cells: Sequence[str]) -> int | None:
    """Return the position of a cell that seems to be a list of labels, because it shares a part with another cell.

    Names such as "Paris, Texas" and "Paris, France" share parts too. They are told apart by having only commas, as many
    parts as each other, and the shared part always in the same place.
    """
    lists = split_lists(cells)
    places: dict[str, list[tuple[int, int]]] = {}
    for labels in lists:
        for place, label in enumerate(labels):
            places.setdefault(label, []).append((place, len(labels)))
    for position, (cell, labels) in enumerate(zip(cells, lists, strict=True)):
        shared = [places[label] for label in labels if len(labels) > 1 and len(places[label]) > 1]
        may_be_name = not (_SEPARATOR.search(cell) or _BRACKETED.fullmatch(cell))
        if shared and not (may_be_name and all(len(set(found)) == 1 for found in shared)):
            return position
    return None
