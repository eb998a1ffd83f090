"""Where a text table starts, and whether with a header. CleverCSV chooses its separator."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.settings import TableSettings
from distgp.tables import formats
from distgp.tables.cells import decimal_mark, is_number
from distgp.tables.delimited import COMMENT_MARKS, SPACE, Dialect, Row, rows_of, split
from distgp.tables.limits import MAX_COLUMNS
from distgp.tables.names import column_names, count_known, is_vector_name, plain
from distgp.tables.text import Text, open_text

#: Of two that fit equally well, the first is taken.
SEPARATORS = ("\t", ";", ",", "|", SPACE)
#: A sample has at least `FEW_LINES` lines, comments aside, and then ends at either bound.
FEW_LINES, SAMPLE_LINES, SAMPLE_CHARACTERS = 5, 1000, 1 << 17
MAX_TITLE_LINES = 50


@dataclass(frozen=True)
class Hints:
    """What the user said about a table."""

    header: bool | None = None
    encoding: str | None = None
    separator: str | None = None
    #: Column names given in flags.
    names: tuple[str, ...] = ()
    #: If any are given, a row may end once it has these columns, as where later ones were added to an export.
    needed: tuple[str, ...] = ()

    @staticmethod
    def of(settings: TableSettings, what: str) -> "Hints":
        header = what in settings.header if isinstance(settings.header, list) else settings.header
        return Hints(header, settings.encoding, settings.separator)


def _sample(text: Text) -> list[str]:
    lines: list[str] = []
    count = size = 0
    while (count < FEW_LINES or size < SAMPLE_CHARACTERS) and count < SAMPLE_LINES and (line := text.line()):
        lines.append(line)
        size += len(line)
        count += bool(line.strip()) and not line.startswith(COMMENT_MARKS)
    return lines


def _ends_an_id(line: str, separator: str) -> bool:
    """Whether the first cell would be one value, as an id is, and not several run together."""
    cell = line.partition(separator)[0].strip()
    are_numbers = " " in cell and all(map(is_number, cell.split()))
    return cell[:1] == '"' or is_number(cell) or not (are_numbers or re.search(r"[;,|]", cell))


def _separator(lines: Sequence[str], hints: Hints) -> str:
    """A header of usual names settles it, and so do tabs, which cells rarely hold."""
    lines = [line.strip(" \r\n") for line in lines if line.strip()]
    lines = ([line for line in lines if not line.startswith(COMMENT_MARKS)] or lines)[:MAX_TITLE_LINES]
    present = [separator for separator in SEPARATORS if any(separator in line for line in lines)]
    for separator in present:
        searched = lines[:1] if separator == SPACE else lines[:FEW_LINES]
        named = [line for line in searched if count_known(line.split(separator), hints.names) > 1]
        if named and (separator != SPACE or not re.search(r"[\t;,|]", named[0])):
            return separator
    tabbed = sum("\t" in line for line in lines)
    if 0 < tabbed < len(lines) and len({len(line.split()) for line in lines}) == 1:
        return SPACE
    is_one_name = count_known(lines[:1], hints.names) and not any(separator in lines[0] for separator in present)
    if 2 * tabbed > len(lines) or is_one_name:
        return "\t"
    present = [separator for separator in present if _ends_an_id(lines[-1], separator)] or present
    if len(present) < 2:
        return next(iter(present), "\t")
    from clevercsv.consistency import ConsistencyDetector  # a tenth of a second, which most files need not spend
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(separator, '"', "") for separator in present]
    scores = ConsistencyDetector().compute_consistency_scores("\n".join(lines).replace("\0", ""), dialects)
    return max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter or "\t"


def _starts_table(row: Row, following: Sequence[Row], width: int, hints: Hints) -> bool:
    """Whether this is the header or the first row, and no title or line of counts."""
    filled = [cell for cell in row.cells if cell]
    known = count_known(filled, hints.names)
    if all(map(is_number, filled)):
        return len(row.cells) >= width or not "".join(filled).isdecimal()
    if len(row.cells) != width or len(filled) < min(2, width):
        return known == len(filled) > 1
    # A title can be as wide as the table. One usual name will do below a row with gaps, which groups the columns.
    needed = 2 if all(row.cells[1:]) or known else 1
    return known > 1 or not any(len(next_.cells) == width and count_known(next_.cells) >= needed for next_ in following)


def _table_rows(rows: list[Row], separator: str, hints: Hints) -> tuple[list[Row], str | None]:
    """The rows from the header or the first row of data on, and the title above them."""
    unmarked = [row for row in rows if not row.is_marked] or rows
    width = Counter(len(row.cells) for row in reversed(unmarked)).most_common(1)[0][0]
    for row in rows[: rows.index(unmarked[0])]:
        names = split(row.text.lstrip("#%/ \t"), separator)
        if len(names) == width and count_known(names) > 1:
            return [row._replace(cells=names), *unmarked], None
    rows = [row for row in rows if not row.is_comment(separator, width)] or rows
    if len(rows[0].cells) == width - 1 > 1 and rows[0].text[0] == '"' and rows[1].text.startswith('"1"'):
        rows[0].cells.insert(0, "")  # R gives its row numbers no name.
    for start, row in enumerate(rows[:MAX_TITLE_LINES]):
        if _starts_table(row, rows[start + 1 : start + 4], width, hints):
            return rows[start:], rows[0].text.strip() if start else None
    return rows, None


def _is_header(first: list[str], body: list[list[str]], hints: Hints) -> bool | None:
    """None if nothing tells. The main sign of data is that ids recur."""
    known = count_known(first, hints.names)
    if known > 1 or first == ["", *map(str, range(len(first) - 1))] or (body and first[:2] == ["", body[0][0]]):
        return True
    below = {cell for cells in body for cell in cells}
    columns = [[cell for cell in column if cell] for column in zip(*body, strict=False)]
    if len(first) > 1 and body and first == list(map(str, range(len(first)))):  # how pandas names an array's columns
        if any(len(column) > 1 and all("." in cell for cell in column) for column in columns):
            return True
        return None if below.isdisjoint("012") else False
    recurs = not below.isdisjoint(cell for cell in first if cell)
    if known and (not recurs or len(first) == 1):
        return True
    numeric = [is_number(cell) for cell in first if cell]
    if recurs or all(numeric):
        return False
    for cell, column in zip(first, columns, strict=False):
        if cell and not is_number(cell) and column and all(map(is_number, column)):
            return True
    # Ids such as "u17" have a shape, which a column's name does not share.
    shapes = {re.sub(r"\d+", "0", cell) for cell in below}
    if any(numeric) or any(re.sub(r"\d+", "0", cell) in shapes for cell in first if cell):
        return False
    if all(len(cell) == 1 for cell in (*first, *below)):
        return False
    return True if len(body) >= 10 and len(shapes) <= len(first) and not any(map(str.isalpha, shapes)) else None


def find_dialect(file: Location, hints: Hints, first: Dialect | None = None) -> Dialect | None:
    """None if the file is empty. `first` is the dialect of the first file of the same table."""
    with open_text(file, hints.encoding) as text:
        lines = _sample(text)
    sample = "".join(lines)
    if not sample.strip():
        return None
    if special := formats.graph_dialect(str(file), lines):
        return special
    separator = hints.separator or _separator(lines, hints)
    rows: list[Row] = []
    with suppress(InputError):  # The sample ends inside quotes. If the file does too, reading it will say so.
        rows.extend(rows_of(Text("", io.BytesIO(), None), sample, separator))
    if not rows:
        return Dialect(separator, column_names([""])) if '"' in sample else None
    (top, *rest), title = _table_rows(rows, separator, hints)
    if len(top.cells) > MAX_COLUMNS:
        raise InputError(f"{file} line {top.line}: has more columns than the limit of {MAX_COLUMNS:,}. Transpose it?")
    is_header = _is_header(top.cells, [row.cells for row in rest], hints) if hints.header is None else hints.header
    names = column_names(top.cells if is_header else [""] * len(top.cells))
    if first and len(first.names) == len(names):
        repeated = sorted(map(plain, top.cells)) == sorted(map(plain, first.header or ()))
        if repeated or not (is_header and count_known(top.cells)):
            is_header = repeated
            names = column_names(top.cells) if repeated else first.names
    scalars = [index for index, name in enumerate(names[:200]) if separator != "," or not is_vector_name(name)]
    decimal = decimal_mark([row.cells[at] for row in (top, *rest) for at in scalars if at < len(row.cells)], separator)
    banner = lines[0][:200]
    header = tuple(top.cells) if is_header else None
    needed = set(map(plain, hints.needed))
    fewest = max((number for number, name in enumerate(names, 1) if plain(name) in needed), default=None)
    skip = top.line - (not is_header)
    return Dialect(separator, names, skip, header, is_header is None, decimal, title, banner, fewest)
