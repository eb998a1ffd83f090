"""Check that the columns taken for an edge's ends are that, and that they share one space of ids."""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.ingest.columns.leaks import MIN_ROWS
from distgp.ingest.inputs import InputTable
from distgp.settings import InputSettings
from distgp.tables import names
from distgp.tables.cells import as_array, is_numeric, mostly_match, to_numbers
from distgp.tables.formats import MATRIX_MARKET
from distgp.tables.table import Table

_ITEMS = ("movie", "film", "item", "product", "book", "song", "track", "business")
_RELATIONS = ("interaction", "type", "edgetype", "relationship")
#: Roles are guessed from the start of a table: so many rows and columns.
MAX_ROWS, MAX_COLUMNS = 5000, 20
#: Another pair of columns casts doubt on the ends if it has this many times their overlap, and more than times and
#: amounts have with ids by accident.
BETTER_OVERLAP, MIN_OVERLAP = 4, 0.1
FRACTION = r"^-?\d*\.\d*[1-9]\d*$"
#: Ends, weight and time. A table of two rows with more columns is more likely an array of shape 2 × E.
EDGE_LIST_WIDTH = 4


def holds_numbers(head: Table, column: str) -> bool:
    """Whether most of a column's first values are numbers."""
    return head.type_of(column, MAX_ROWS) in ("numbers", "blanks")


def distinct_ids(head: Table, column: str) -> pa.Array:
    """A column's first values as text, or none if they cannot be ids."""
    kind = as_array(head.data[column][:1]).type
    can_be_ids = is_numeric(kind) or kind == pa.string()
    return pc.unique(head.strings(column)).drop_null() if can_be_ids else pa.array([], "string")


def shared(ids: pa.Array, known: pa.Array) -> int:
    return pc.sum(pc.is_in(ids, known)).as_py() or 0


def _overlap(first: pa.Array, second: pa.Array) -> float:
    """Jaccard's index."""
    return shared(first, second) / max(1, len(first) + len(second) - shared(first, second))


def is_triple(head: Table, columns: Sequence[str]) -> bool:
    """Head, relation, tail: the middle is a word that is no id, and the ends are alike."""
    first, middle, last = (distinct_ids(head, name) for name in columns)
    if holds_numbers(head, columns[1]) or shared(middle, first):
        return False
    alike = holds_numbers(head, columns[0]) == holds_numbers(head, columns[2])
    return alike and (shared(last, first) > 0 or len(middle) < len(last))


def refuse_matrix(table: InputTable) -> None:
    head = table.head
    columns = head.data.column_names
    rows = len(head.data)
    if not 1 < rows <= len(columns) > 2:
        return
    is_labelled = distinct_ids(head, columns[0]).to_pylist() == columns[1 : rows + 1]
    values = [to_numbers(head.array(name), head.decimal)[0] for name in columns[is_labelled:][:MAX_COLUMNS]]
    corner = np.stack(values, axis=1)[:MAX_COLUMNS]
    square = corner[:, : len(corner)]
    way_out = "or if its rows are edges, name their ends with --src and --dst"
    if rows == 2 and not is_labelled:
        is_wide = len(columns) > EDGE_LIST_WIDTH and (not head.has_header or columns[-1].isdecimal())
        if np.all(corner == np.round(corner)) and (is_wide or set(corner[0]) == set(corner[1])):
            raise InputError(
                f"{table.name}: looks like a 2 x E array, a column for each edge. Transpose it; {way_out}."
            )
        return
    is_symmetric = np.array_equal(square, square.T)
    if is_labelled or is_symmetric or not square.diagonal().any() or np.isin(corner, (0, 1)).all():
        raise InputError(f"{table.name}: looks like an adjacency matrix. Save its numpy.argwhere instead; {way_out}.")


def refuse_wrong_ends(table: InputTable, ends: Sequence[str], others: Sequence[str]) -> None:
    """For ends that were taken by their position. Real ones share more ids with each other than with other columns."""
    ids = {name: distinct_ids(table.head, name) for name in (*ends, *others[:MAX_COLUMNS])}
    src, dst = (ids[name] for name in ends)
    has_words = not all(holds_numbers(table.head, name) for name in others[:MAX_COLUMNS])
    is_attribute = any(
        mostly_match(ids[name], FRACTION) or names.plain(name) in _RELATIONS or (has_words and len(ids[name]) == 1)
        for name in ends
    )
    rows = len(table.head.data)
    rivals = [name for name in others[:MAX_COLUMNS] if len(ids[name]) < rows or rows < MIN_ROWS]  # not a counter
    needed = max(MIN_OVERLAP, BETTER_OVERLAP * _overlap(src, dst))
    has_rival = any(
        len(ids[rival]) >= len(ids[replaced]) and _overlap(ids[kept], ids[rival]) > needed
        for (kept, replaced), rival in product((ends, ends[::-1]), rivals)
    )
    if has_rival or (is_attribute and others and not shared(src, dst) and rows > 1):
        raise InputError(
            f"{table.name}: it is unclear which of {names.listing([*ends, *others])} are an edge's ends, for "
            f'"{ends[0]}" and "{ends[1]}" share few ids or none. Name them with --src and --dst.'
        )


def refuse_two_kinds(table: InputTable, ends: Sequence[str], settings: InputSettings, by_position: bool) -> None:
    """Equal ids would be one node. Also refuses what a file's banner says cannot be directed."""
    if settings.directed and MATRIX_MARKET.match(table.banner) and "general" not in table.banner.lower():
        raise InputError(f"{table.name}: holds one triangle of a symmetric matrix. Leave out --directed.")
    kinds = [names.plain(end).removesuffix("id") for end in ends]
    if re.match(r"%.* bip\b", table.banner):  # KONECT's word
        kinds = ["user", "item"]
    are_unlike = by_position and not settings.kinds and (kinds[0] in _ITEMS) != (kinds[1] in _ITEMS)
    if are_unlike and shared(*(distinct_ids(table.head, name) for name in ends)):
        raise InputError(
            f'{table.name}: "{ends[0]}" and "{ends[1]}" share ids, but seem to be different kinds of node. Pass --kinds'
            f' {",".join(kinds)} to keep them apart, or --src "{ends[0]}" --dst "{ends[1]}" if equal ids are one node.'
        )
