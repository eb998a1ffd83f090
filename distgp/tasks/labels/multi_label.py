"""Items that have several labels, in repeated rows or as a list in one cell."""

import re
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
