"""Guess the keys of some tables and the links between them, from their columns' names and values."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.io.location import Location
from distgp.tables import dates, names
from distgp.tables.hashing import hash_keys, read_keys
from distgp.tables.table import Table, is_numeric, to_numbers

#: A column that is named after a table links to it if at least this share of its values are keys there. Any other
#: column needs the second share, and that many distinct values.
NAMED_SHARE, UNNAMED_SHARE, MIN_VALUES = 0.5, 0.95, 3
#: The last words in the names of columns that identify a row.
_KEY_WORDS = ("id", "key", "code", "sku", "uuid", "guid", "no", "number", "isbn", "pk")
#: Numbers under a name in the plural, such as rooms or max_users, count things and do not refer to one.
_PLURAL = re.compile(r"(?i)(?<![su])(?<!serie)(?<!specie)s$")
#: A column of ids that links to no table gets a table of its own if it has this many values, which repeat.
MIN_IMPLIED_ROWS = 256
#: A key of two columns is sought among this many of a table's columns.
MAX_KEY_COLUMNS = 8


@dataclass(frozen=True)
class Guess:
    """One entry of a drafted schema, with the evidence for it."""

    value: str
    evidence: str
    is_doubtful: bool = False


@dataclass
class DraftTable:
    """The first rows of a table, or all of them if it `is_whole`, and what has been guessed about it."""

    name: str
    places: list[Location]
    rows: Table
    is_whole: bool
    #: Whether its rows are the distinct values of a column in other tables.
    is_implied: bool = False
    key: Guess | None = None
    time: Guess | None = None
    links: dict[str, Guess] = field(default_factory=dict)
    #: Whether some links lead to rows that are missing.
    has_broken_links: bool = False
    _values: dict[str, tuple[np.ndarray, int]] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        """The columns whose cells could be keys: text, and whole numbers that a float does not round."""

        def may_hold_keys(cells: pa.Array) -> bool:
            if not pa.types.is_floating(cells.type):
                return is_numeric(cells.type) or cells.type == pa.string()
            values = np.nan_to_num(np.asarray(cells))
            return not np.any((values % 1 != 0) | (np.abs(values) > 2 ** np.finfo(values.dtype).nmant))

        found = self.rows.data.column_names
        return [name for name in found if not self.rows.is_index(name) and may_hold_keys(self.rows.array(name))]

    def values(self, key: str) -> tuple[np.ndarray, int]:
        """Return the hashes of the distinct values in one column or in several, and the number of filled rows."""
        if key not in self._values:
            cells = read_keys(self.rows, key).drop_null()
            self._values[key] = hash_keys(pc.unique(cells)), len(cells)
        return self._values[key]

    def is_unique(self, key: str) -> bool:
        return 0 < len(self.values(key)[0]) == len(self.rows.data)

    def share_in(self, column: str, target: "DraftTable", key: str) -> float:
        """Return the share of a column's distinct values that another table has in its column `key`."""
        own, theirs = pa.array(self.values(column)[0]), pa.array(target.values(key)[0])
        return pc.mean(pc.is_in(own, theirs)).as_py() or 0.0

    def spelled(self, key: str) -> str | None:
        """Return this table's spelling of another table's columns, or None if it lacks any of them."""
        own = {names.plain(name): name for name in self.columns}
        found = [own.get(names.plain(part), "") for part in key.split(",")]
        return ",".join(found) if all(found) else None


def _names_table(column: str, table: str) -> bool:
    """Return whether a column is named after a table, as customer and billing_customer_id are after customers."""
    words = names.words(column)
    words = words[:-1] if words[1:] and words[-1] in _KEY_WORDS else words
    stems = {"".join(words[first:]).removesuffix("id") for first in range(len(words))} | {words[-1]}
    own = names.plain(table).removeprefix("dim").removeprefix("tbl")
    return any(own in (stem, f"{stem}s", f"{stem}es", f"{stem[:-1]}ies") for stem in stems if stem)


def _looks_like_id(column: str) -> bool:
    return names.words(column)[-1] in _KEY_WORDS or names.why_no_feature(column) == "looks like an id"


def _single_key(table: DraftTable, others: Sequence[DraftTable]) -> Guess | None:
    """Return the column without blanks or repeats that is most clearly the table's own id."""

    def rank(column: str) -> int:
        if names.plain(column) == "id" or (_looks_like_id(column) and _names_table(column, table.name)):
            return 0
        if any(_names_table(column, other.name) for other in others):
            return 3  # It is a link, which happens not to repeat.
        is_shared = column == table.columns[0] and any(other.spelled(column) for other in others)
        return 1 if _looks_like_id(column) else 2 if is_shared else 3

    for column in sorted(table.columns, key=rank):
        if rank(column) < 3 and table.is_unique(column):
            return Guess(column, f"each of {len(table.rows.data):,} rows has a value of its own", rank(column) == 2)
    return None


def _double_key(table: DraftTable, others: Sequence[DraftTable]) -> Guess | None:
    """Return two columns that identify the table's rows together, if another table refers to them by those."""
    shared = [name for name in table.columns if any(other.spelled(name) for other in others)]
    shared.sort(key=lambda name: not (_looks_like_id(name) or dates.names_own_year(name)))
    for key in map(",".join, combinations(shared[:MAX_KEY_COLUMNS], 2)):
        spelled = ((other, other.spelled(key)) for other in others)
        users = (other for other, own in spelled if own and not other.is_unique(own))
        if table.is_unique(key) and any(
            one.share_in(str(one.spelled(key)), table, key) >= UNNAMED_SHARE for one in users
        ):
            return Guess(key, f"each of {len(table.rows.data):,} rows has a pair of its own, and other tables use it")
    return None


def _candidates(table: DraftTable, target: DraftTable) -> Iterator[tuple[str, bool]]:
    """Yield the columns of a table that may link to `target`, each with whether its name says so."""
    assert target.key
    key = target.key.value
    same = table.spelled(key) if names.plain(key) != "id" and table is not target else None
    if "," in key:
        yield from [(same, True)] if same else []
        return
    has_words = not target.rows.holds_numbers(key)
    for column in table.columns:
        is_own_key = bool(table.key and table.key.value == column)
        if not has_words and column != same and _PLURAL.search(column):
            continue
        if _names_table(column, target.name) and not (is_own_key and _names_table(column, table.name)):
            yield column, True
        elif not is_own_key and (column == same or has_words or _spans(table, column, target, key)):
            yield column, column == same


def _spans(table: DraftTable, column: str, target: DraftTable, key: str) -> bool:
    """Return whether a column of numbers could refer to a key. Small numbers are among the keys of nearly any table."""
    if names.words(column)[-1] not in ("id", "by", "to"):
        return False
    own, theirs = (to_numbers(one.rows.array(name), ".")[0] for one, name in ((table, column), (target, key)))
    return bool(np.nanmax(own, initial=0) > np.nanmedian(theirs))


def _find_links(table: DraftTable, tables: Sequence[DraftTable]) -> None:
    """Link each of a table's columns to the table that fits it best, if any does."""
    found: dict[str, list[tuple[bool, float, DraftTable]]] = {}
    for target in (one for one in tables if one.key):
        assert target.key
        for column, is_named in _candidates(table, target):
            share = table.share_in(column, target, target.key.value)
            is_enough = share >= UNNAMED_SHARE and len(table.values(column)[0]) >= MIN_VALUES
            if is_enough or (is_named and share >= NAMED_SHARE * target.is_whole and share):
                found.setdefault(column, []).append((is_named, share, target))
    for column, fits in found.items():
        is_named, share, target = max(fits, key=lambda fit: (*fit[:2], -len(fit[2].rows.data)))
        rivals = [one.name for named, _, one in fits if named == is_named and one is not target]
        count = len(table.values(column)[0])
        evidence = f"{round(share * count):,} of its {count:,} values are keys there"
        evidence += "" if target.is_whole else " among the first rows"
        evidence += "" if is_named else ", but its name does not say so"
        evidence += f"; it also fits {names.listing(rivals, whole=True)}" if rivals else ""
        table.links[column] = Guess(target.name, evidence, bool(rivals) or not is_named or share < UNNAMED_SHARE)
        table.has_broken_links |= share < 1 and target.is_whole


def _implied_tables(tables: Sequence[DraftTable]) -> Iterator[DraftTable]:
    """Yield a table for each column of ids that no file lists, such as the users who gave ratings, and link to it."""
    users: dict[str, list[tuple[DraftTable, str]]] = {}
    for table in tables:
        used = {part for key in (*table.links, *([table.key.value] if table.key else [])) for part in key.split(",")}
        for column in (name for name in table.columns if name not in used and names.words(name)[1:][-1:] == ["id"]):
            users.setdefault("_".join(names.words(column)[:-1]) + "s", []).append((table, column))
    for name, own in users.items():
        repeats = (MIN_IMPLIED_ROWS <= len(one.values(column)[0]) <= len(one.rows.data) / 2 for one, column in own)
        if any(repeats) and all(table.name != name for table in tables):
            for table, column in own:
                table.links[column] = Guess(name, "that table is made of these values")
            first, column = own[0]
            rows = replace(first.rows, data=first.rows.data.select([column]))
            key = Guess(column, "it is named like an id, and its values repeat")
            yield DraftTable(name, [place for table, _ in own for place in table.places], rows, True, True, key)


def with_keys_and_links(tables: list[DraftTable]) -> list[DraftTable]:
    """Set the `key` and the `links` of every table. Return the tables, followed by those that their ids imply."""
    for table in tables:
        others = [other for other in tables if other is not table]
        table.key = _single_key(table, others) or _double_key(table, others)
    for table in tables:
        _find_links(table, tables)
    return [*tables, *_implied_tables(tables)]
