"""Items that have several labels, in repeated rows or as a list in one cell."""

import re
from collections import Counter
from collections.abc import Sequence

#: These part a list. Commas do so unless the column has others and they stand inside a label.
_SEPARATOR = re.compile(r"[;|\n]")
_BRACKETED = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)(['"])(.*?)\1(?!\w)""")


def split_lists(cells: Sequence[str]) -> list[list[str]]:
    """The labels in each of a column's distinct cells, such as "a;b", "a, b" or "['a', 'b']"."""
    lists = [_split(cell) for cell in cells]
    known = {label for labels in lists for label in labels}
    only_commas = not any(_SEPARATOR.search(cell) for cell in cells)

    def at_commas(label: str) -> list[str]:
        parts = _trimmed(label.split(","))
        return parts if only_commas or known.issuperset(parts) else [label]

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


def find_list(cells: Sequence[str]) -> tuple[int | None, bool]:
    """The position of a cell that seems to be a list of labels and not one class's name, and whether that is plain.

    It seems so if it has a part in common with another cell. It is plain if all its parts stand in other cells too, and
    one of them is a whole cell.
    """
    lists = [set(labels) for labels in split_lists(cells)]
    occurrences = Counter(label for labels in lists for label in labels)
    alone = {label for labels in lists if len(labels) == 1 for label in labels}
    shared = {label for label, count in occurrences.items() if count > 1}
    suspects = [position for position, labels in enumerate(lists) if len(labels) > 1 and labels & shared]
    for position in suspects:
        if lists[position] & alone and lists[position] <= shared:
            return position, True
    return next(iter(suspects), None), False
