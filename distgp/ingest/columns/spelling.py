"""Warn of ids and classes that are kept apart although a person may have meant them to be the same."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.tables.table import Table


def _normalise(word: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", word).casefold().split())
    return re.sub(r"(?<=\d)\.0+$|\.$", "", text)


def lookalikes(words: Iterable[object], what: str) -> list[str]:
    """A warning, if two of the distinct `words` differ only in case, spacing, Unicode form or a final point."""
    seen: dict[str, str] = {}
    for word in words:
        if isinstance(word, str) and (other := seen.setdefault(_normalise(word), word)) != word:
            return [f"Warning: {what} {other[:40]!a} and {word[:40]!a} look alike, but are kept apart as typed."]
    return []


def odd_ids(table: Table, column: str, ids: pa.Array) -> tuple[int, str | None]:
    """How many of a text file's ids are not plain digits, and the first of them with its place."""
    if table.typed or ids.type != pa.string():
        return 0, None
    odd = ~pc.match_substring_regex(ids, "^-?[0-9]+$").to_numpy(zero_copy_only=False)
    row = int(np.argmax(odd))
    return int(odd.sum()), f'{table.place(row)}, column "{column}": the id {ids[row].as_py()[:40]!r}' if odd[
        row
    ] else None
