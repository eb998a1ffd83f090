"""Rows of delimited text, with their line numbers. Arrow splits regular blocks, and the csv module the others."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distgp.errors import InputError
from distgp.tables.cells import blanked
from distgp.tables.limits import MAX_ROW_CHARACTERS
from distgp.tables.text import Text

#: As a separator, a space stands for any run of spaces and tabs.
SPACE = " "
COMMENT_MARKS = ("#", "%", "//")
_CLEAR_COMMENT = re.compile(r"(#+|%+|//)[ \t]")
_BLANKS = " \t\r\n"
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


@dataclass(frozen=True)
class Dialect:
    #: None where each line is one value, as it stands.
    separator: str | None
    names: tuple[str, ...]
    #: Lines above the first row of data.
    skip: int = 0
    header: tuple[str, ...] | None = None
    #: Whether the first row could just as well be the other of header and data.
    doubtful: bool = False
    #: The decimal mark that the file's clear numbers use, if any.
    decimal: str | None = None
    #: The first line above the table that is no comment.
    title: str | None = None
    #: The file's first line, where some formats describe the graph.
    banner: str = ""
    #: If set, a row may end after so many cells, and its others are blank.
    fewest: int | None = None

    @property
    def repeated(self) -> tuple[str, ...] | None:
        """The header, which is skipped wherever it recurs, as in files that were joined. One of numbers is not."""
        return None if "".join(self.header or ()).isdecimal() else self.header


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]

    @property
    def is_marked(self) -> bool:
        return self.text.lstrip().startswith(COMMENT_MARKS)

    def is_comment(self, separator: str, width: int) -> bool:
        """A marked line is a comment unless it is shaped like a row, for ids may start with a mark too."""
        return self.is_marked and (
            len(self.cells) != width
            or not any(self.cells[1:] or [not _CLEAR_COMMENT.match(self.text)])
            or (separator == SPACE and not self.cells[0].strip("#%/"))
        )


def split(line: str, separator: str) -> list[str]:
    """A line in which quotes mean nothing."""
    if separator == SPACE:
        return re.split("[ \t]+", line.strip(_BLANKS))
    return [cell.strip(_BLANKS) for cell in line.split(separator)]


def _feed(text: Text, lines: list[str], separator: str) -> Iterator[str]:
    """The first line, and as many further ones as are asked for, which join `lines`."""
    while lines[-1]:
        yield lines[-1].replace("\t", " ") if separator == SPACE else lines[-1]
        lines.append(text.line())


def _quoted_cells(text: Text, first: str, separator: str) -> list[str]:
    """They may go on in further lines. Spaces around a cell count only inside quotes."""
    number = text.number
    lines = [first]
    try:
        cells = next(csv.reader(_feed(text, lines, separator), _quoting(separator)))
    except csv.Error:  # The file ends, or something follows a closing quote: padding, or as in "Weird Al" Yankovic.
        if len(lines) > 1:
            raise InputError(f'{text.name} line {number}: a quote (") is opened and never closed. Close it.') from None
        return [cell[1:-1] if cell[:1] == cell[-1:] == '"' else cell for cell in split(first, separator)]
    for index, cell in enumerate(cells):
        if cell != cell.strip(" \t") and '"' + cell.replace('"', '""') + '"' not in "".join(lines):
            cells[index] = cell.strip(" \t")
    return cells[:-1] if separator == SPACE and not cells[-1] else cells


@cache
def _quoting(separator: str) -> Any:
    return csv.reader((), delimiter=separator, skipinitialspace=True, strict=True).dialect


def rows_of(text: Text, block: str, separator: str) -> Iterator[Row]:
    """The rows that start in `block` and are not blank."""
    lines = text.unread(block)
    while lines:
        line = text.line()
        number = text.number
        has_quotes = '"' in line and not (line.startswith(COMMENT_MARKS) and line.count('"') % 2)
        cells = _quoted_cells(text, line, separator) if has_quotes else split(line, separator)
        if any(cells):
            yield Row(number, line, cells)


def _regular_block(block: str, dialect: Dialect, separator: str) -> pa.Table | None:
    """None unless each line is one ordinary row."""
    if any(mark[0] in block and (block.startswith(mark) or f"\n{mark}" in block) for mark in COMMENT_MARKS):
        return None
    if '"' in block and (' "' in block or '" ' in block or block[block.rfind("\n", 0, -1) + 1 :].count('"') % 2):
        return None
    if block.startswith("\ufeff") or (separator != "\t" and "\t" in block):
        return None
    content = block.encode()
    types = dict.fromkeys(dialect.names, pa.string())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=dialect.names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")) + (block[-1] != "\n"):
        return None
    if " " in block:
        table = pa.table([_blank_as_null(pc.utf8_trim(column, " ")) for column in table.columns], dialect.names)
    first = table.column(0)
    if first.null_count or (separator == SPACE and any(column.null_count for column in table.columns)):
        return None
    return None if dialect.repeated and pc.index(first, dialect.repeated[0]).as_py() >= 0 else table


def _blank_as_null(cells: pa.Array) -> pa.Array:
    return blanked(cells, pc.equal(cells, ""))


def _checked_rows(text: Text, block: str, dialect: Dialect, separator: str) -> Iterator[Row]:
    width = len(dialect.names)
    repeated = dialect.repeated
    for row in rows_of(text, block, separator):
        is_marked = row.is_marked
        if (is_marked and row.is_comment(separator, width)) or tuple(row.cells) == repeated:
            continue
        if len(row.cells) < (dialect.fewest or width) or any(row.cells[width:]):
            problem = f"has {len(row.cells)} cells, but the table has {width} columns ({row.text.strip()[:60]!r})"
            way_out = "Correct the line, put quotes around cells that hold the separator, or pass --separator"
            if separator in "\t ":
                way_out += ". An adjacency list or a SIF file must have one edge on each line"
            raise InputError(f"{text.name} line {row.line}: {problem}. {way_out}.")
        if is_marked and _CLEAR_COMMENT.match(row.text):
            raise InputError(
                f"{text.name} line {row.line}: {row.text.strip()[:60]!r} could be a comment or a row. "
                "Remove the line, or put quotes around its first cell."
            )
        if len(row.cells) < width:
            warning = f"Warning: {text.name} line {row.line} ends after {len(row.cells)} of {width} cells."
            if not (text.warning or "").startswith("Warning"):
                text.warning = f"{warning} The missing cells of such rows count as blank."
            row.cells.extend([""] * (width - len(row.cells)))
        yield row


def read_blocks(text: Text, dialect: Dialect) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Stream the rows as strings, blanks as null, with their line numbers."""
    for _ in range(dialect.skip):
        text.line()
    width = len(dialect.names)
    while block := text.block():
        if dialect.separator is None:
            lines = pc.utf8_trim_whitespace(pa.array(text.lines_of(block), pa.string()))
            table = pa.table([_blank_as_null(lines)], dialect.names[:1])
        elif (table := _regular_block(block, dialect, dialect.separator)) is None:
            numbers, cells = [], []
            for row in _checked_rows(text, block, dialect, dialect.separator):
                numbers.append(row.line)
                cells += row.cells[:width]
            flat = _blank_as_null(pa.array(cells, pa.string()))
            starts = np.arange(len(numbers)) * width
            yield pa.table([flat.take(starts + j) for j in range(width)], dialect.names), np.array(numbers, np.int64)
            continue
        yield table, np.arange(len(table)) + text.number + 1
        text.number += len(table)
