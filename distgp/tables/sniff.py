"""Work out a text table's delimiter, header and title from its first lines."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables.cells import decimal_mark, is_number
from distgp.tables.delimited import COMMENT_MARKS, SPACE, Dialect, Lines, is_comment, open_text, split
from distgp.tables.limits import MAX_COLUMNS
from distgp.tables.names import count_known, plain

DELIMITERS = ("\t", ";", ",", "|", SPACE)
SAMPLE_LINES, SAMPLE_CHARACTERS, MAX_TITLE_LINES = 1000, 1 << 17, 50


@dataclass(frozen=True)
class Hints:
    """What the user said about the files."""

    header: bool | None = None
    encoding: str | None = None
    #: Column names given in flags.
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Reading:
    """The sample as one delimiter sees it."""

    delimiter: str
    #: (line number, cells), from the header or first row on.
    rows: list[tuple[int, list[str]]]
    known: int
    title: str | None

    @property
    def merit(self) -> tuple[bool, bool, float]:
        first = self.rows[0][1]
        agreeing = sum(len(cells) == len(first) for _, cells in self.rows) / len(self.rows)
        # "1 2 0,5" is three numbers, not two cells.
        spaced = self.delimiter == "," and " " in first[0] and all(map(is_number, first[0].split()))
        several = len(first) > 1 and not spaced
        return several and (agreeing > 0.5 or self.known > 1), several and self.known > 1, agreeing


def _sample(file: Location, encoding: str | None) -> str:
    pieces: list[str] = []
    with open_text(file, encoding) as stream:
        lines, size = Lines(stream, str(file)), 0
        while (len(pieces) < 5 or size < SAMPLE_CHARACTERS) and len(pieces) < SAMPLE_LINES and (line := lines.line()):
            size += len(line)
            # Long runs of comments are not part of the sample's budget.
            if pieces and line.startswith(COMMENT_MARKS) and pieces[-1].startswith(COMMENT_MARKS):
                pieces[-1] += line
            else:
                pieces.append(line)
    return "".join(pieces)


def _read(sample: str, delimiter: str, hints: Hints) -> _Reading | None:
    records = []
    try:
        for record in Lines(io.StringIO(), "").records(sample, delimiter):
            records.append(record)
    except InputError:
        pass  # The sample ends inside quotes. If the file does too, reading it will say so.
    if not records:
        return None
    unmarked = [record for record in records if not record[1].startswith(COMMENT_MARKS)] or records
    width = Counter(len(cells) for _, _, cells in reversed(unmarked)).most_common(1)[0][0]
    if sample.startswith("%%MatrixMarket"):
        records = unmarked = unmarked[1:] or unmarked  # Its first row holds the sizes.

    start, known, title = None, 0, None
    for index, (number, text, cells) in enumerate(records):
        marked = text.startswith(COMMENT_MARKS)
        if marked and number < unmarked[0][0]:
            names = split(text.lstrip("#%/ \t"), delimiter) or []
            if len(names) == width and (known := count_known(names)) > 1:
                start, records[index] = index, (number, "", names)
                break
            if re.match(r"[#%/]+(\s|$)", text) or len(cells) != width:
                continue
        known, filled = count_known(cells, hints.names), sum(map(bool, cells))
        numeric = all(is_number(cell) for cell in cells if cell)
        fits = len(cells) == width and filled >= min(2, width)
        if numeric or fits or (known > 1 and known == filled) or (known == len(cells) == 1) or index > MAX_TITLE_LINES:
            # A title can have as many words as the table has columns.
            if fits and not numeric and known < 2 and _names_follow(cells, records[index + 1 : index + 4]):
                title = title or text.strip()
                continue
            start = index
            break
        title = title or text.strip()
    if start is None:
        start, known, title = 0, 0, None
    width = len(records[start][2])
    body = [
        (line, cells) for line, text, cells in records[start + 1 :] if not is_comment(text, cells, delimiter, width)
    ]
    return _Reading(delimiter, [(records[start][0], records[start][2]), *body], known, title)


def _names_follow(row: list[str], records: Sequence[tuple[int, str, list[str]]]) -> bool:
    """Whether a header comes soon. One usual name is enough below a row with gaps, such as one that groups columns."""
    needed = 2 if all(row[1:]) or count_known(row) else 1
    return any(len(cells) == len(row) and count_known(cells) >= needed for _, _, cells in records)


def _is_header(reading: _Reading) -> bool | None:
    """None if nothing tells."""
    first, *body = (cells for _, cells in reading.rows)
    if reading.known > 1 or first == ["", *map(str, range(len(first) - 1))]:
        return True
    recurs = not {cell for cells in body for cell in cells}.isdisjoint(cell for cell in first if cell)
    if reading.known and (not recurs or len(first) == 1):
        return True
    numeric = [is_number(cell) for cell in first if cell]
    if recurs or all(numeric):
        return False
    for cell, column in zip(first, zip(*body, strict=False), strict=False):
        if cell and not is_number(cell) and any(column) and all(is_number(value) for value in column if value):
            return True
    if any(numeric):
        return False
    # Ids such as "u17" have a shape, which a column's name does not share.
    shapes = {re.sub(r"\d+", "0", cell) for cells in body for cell in cells}
    if any(re.sub(r"\d+", "0", cell) in shapes for cell in first if cell):
        return False
    if all(len(cell) == 1 for cells in (first, *body) for cell in cells):
        return False
    return True if len(body) >= 10 and len(shapes) <= len(first) and not any(map(str.isalpha, shapes)) else None


def column_names(header: Sequence[str]) -> tuple[str, ...]:
    """Distinct names. A column without one, or with one that is taken, is known by its number."""
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip().lstrip("\ufeff")
        names[f"{name} (column {number})" if name in names else name or f"column {number}"] = None
    return tuple(names)


def sniff(file: Location, hints: Hints, first: Dialect | None = None) -> Dialect | None:
    """The file's dialect, or None if it is empty. `first` is that of the first file of the same table."""
    sample = _sample(file, hints.encoding)
    if len(re.findall(r"[\0-\x08\x0e-\x1a]", sample[:2000])) > max(12, len(sample[:2000]) / 25):
        raise InputError(f"{file}: is not a text table or a Parquet file. Save it as CSV or Parquet.")
    readings = [reading for delimiter in DELIMITERS if (reading := _read(sample, delimiter, hints))]
    if not readings:
        if '"' in sample:
            raise InputError(f'{file} line 1: a quote (") is opened and never closed. Close it.')
        return None
    reading = max(readings, key=lambda reading: reading.merit)
    alone = next((other for other in readings if other.known == len(other.rows[0][1]) == 1), None)
    if alone and not reading.merit[1] and alone.rows[0][0] <= reading.rows[0][0]:
        reading = alone
    line, cells = reading.rows[0]
    if len(cells) > MAX_COLUMNS:
        raise InputError(f"{file} line {line}: has more columns than the limit of {MAX_COLUMNS:,}.")
    is_header = _is_header(reading) if hints.header is None else hints.header
    names = column_names(cells if is_header else [""] * len(cells))
    if first and len(first.names) == len(cells):
        repeated = sorted(map(plain, cells)) == sorted(map(plain, first.header or ()))
        if repeated or not (is_header and reading.known):
            is_header, names = repeated, column_names(cells) if repeated else first.names
    decimal = decimal_mark([cell for _, row in reading.rows for cell in row[:200]], reading.delimiter)
    header = tuple(cells) if is_header else None
    return Dialect(reading.delimiter, names, line - (not is_header), header, is_header is None, decimal, reading.title)
