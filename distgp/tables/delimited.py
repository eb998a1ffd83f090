"""Split delimited text into cells, keeping each row's line number."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables.limits import MAX_ROW_CHARACTERS

#: As a delimiter, a space stands for any run of spaces and tabs.
SPACE = " "
COMMENT_MARKS = ("#", "%", "//")
BLOCK_CHARACTERS = 8 << 20
_COMPRESSION = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_CLEAR_COMMENT = re.compile(r"(#+|%+|//)[ \t]")

codecs.register_error(
    "or-cp1252",
    lambda error: (error.object[error.start : error.end].decode("cp1252"), error.end),  # type: ignore[union-attr]
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: tuple[str, ...]
    #: Lines above the first row of data.
    skip: int
    #: The header's cells, which are skipped wherever they recur, as in files that were joined.
    header: tuple[str, ...] | None
    #: Whether the first row could just as well be the other of header and data.
    doubtful: bool = False
    #: The decimal mark that the file's clear numbers use, if any.
    decimal: str | None = None
    #: The first line above the table that is no comment.
    title: str | None = None


@contextmanager
def open_text(file: Location, encoding: str | None = None) -> Iterator[TextIO]:
    """Decompress and decode. Bytes that are not Unicode are read as Windows-1252, unless `encoding` is given."""
    try:
        with file.open() as raw:
            start = raw.read(8)
        compression = next((name for magic, name in _COMPRESSION.items() if start.startswith(magic)), None)
        with file.fs.open_input_stream(file.path, compression=compression) as raw:
            stream = io.BufferedReader(raw)
            errors = "strict" if encoding else "or-cp1252"
            yield io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)[:4]), errors, newline="")
    except UnicodeError:
        raise InputError(
            f"{file}: is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save it as UTF-8."
        ) from None
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error}). Check that the file is whole and readable.") from None


@cache
def _cell(delimiter: str) -> re.Pattern[str]:
    """One cell, quoted or bare, and what ends it."""
    pad = "[ ]*+" if delimiter == "\t" else "[ \t]*+"
    mark = " \t" if delimiter == SPACE else re.escape(delimiter)
    end = r"(?:[ \t]*+(?:\r\n?|\n|\Z)|([ \t]))" if delimiter == SPACE else rf"{pad}(?:\r\n?|\n|\Z|({mark}))"
    return re.compile(rf'{pad}(?:"((?:[^"]++|"")*+)"|("(?:[^"]++|"")*+\Z)|([^{mark}\r\n]*+)){end}')


def split(record: str, delimiter: str) -> list[str] | None:
    """A record's cells, or None if it ends inside quotes. Spaces around a cell count only inside quotes."""
    if '"' not in record:
        if delimiter == SPACE:
            return re.split("[ \t]+", record.strip(" \t\r\n"))
        return [cell.strip(" \t\r\n") for cell in record.split(delimiter)]
    cells = []
    for match in _cell(delimiter).finditer(record):
        quoted, unclosed, bare, more = match.groups()
        if unclosed is not None:
            return None
        cells.append(bare.strip(" \t") if quoted is None else quoted.replace('""', '"'))
        if not more:
            break
    return cells


class Lines:
    """A text stream that counts lines, and refuses overlong ones."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self.stream, self.name = stream, name
        #: Of the last line read.
        self.number = 0
        self._returned = io.StringIO()

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.name} line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Check for missing line ends or an unclosed quote; keep long vectors in Parquet or .npy."
        )

    def line(self) -> str:
        text = self._returned.readline() or self.stream.readline(MAX_ROW_CHARACTERS + 1)
        self.number += bool(text)
        if len(text) > MAX_ROW_CHARACTERS:
            raise self._too_long(self.number)
        return text

    def block(self) -> str:
        """Many whole lines, not counted yet."""
        return self.stream.read(BLOCK_CHARACTERS) + self.stream.readline(MAX_ROW_CHARACTERS + 1)

    def records(self, block: str, delimiter: str) -> Iterator[tuple[int, str, list[str]]]:
        """The line number, text and cells of each record that starts in `block` and is not blank."""
        self._returned = io.StringIO(block, newline="")
        while self._returned.tell() < len(block):
            text = self.line()
            first = self.number
            cells = split(text, delimiter)
            if cells is None and text.startswith(COMMENT_MARKS):
                continue
            pieces, size = [text], len(text)
            while cells is None:
                pieces.append(self.line())
                size += len(pieces[-1])
                if not pieces[-1]:
                    raise InputError(f'{self.name} line {first}: a quote (") is opened and never closed. Close it.')
                if size > MAX_ROW_CHARACTERS:
                    raise self._too_long(first)
                if '"' in pieces[-1].replace('""', ""):
                    cells = split("".join(pieces), delimiter)
            if any(cells):
                yield first, text, cells


def is_comment(text: str, cells: Sequence[str], delimiter: str, width: int) -> bool:
    """A marked line is a comment unless it is shaped like a row, for ids may start with a mark too."""
    if not text.lstrip().startswith(COMMENT_MARKS):
        return False
    return (
        len(cells) != width
        or not any(cells[1:] or [not _CLEAR_COMMENT.match(text)])
        or (delimiter == SPACE and not cells[0].strip("#%/"))
    )


def _plain_block(block: str, dialect: Dialect) -> pa.Table | None:
    """Parse a block at Arrow's speed, if each of its lines is one ordinary row."""
    delimiter = dialect.delimiter
    if any(mark[0] in block and (block.startswith(mark) or f"\n{mark}" in block) for mark in COMMENT_MARKS):
        return None
    if '"' in block and (' "' in block or '" ' in block or block[block.rfind("\n", 0, -1) + 1 :].count('"') % 2):
        return None
    if block.startswith("\ufeff") or (delimiter != "\t" and "\t" in block):
        return None
    content = block.encode()
    try:
        table = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(column_names=dialect.names, use_threads=False, block_size=len(content) + 1),
            csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            csv.ConvertOptions(
                column_types=dict.fromkeys(dialect.names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    ends = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    if len(table) != len(ends) + (block[-1] != "\n") or np.diff(ends, prepend=0, append=len(content)).max() > (
        MAX_ROW_CHARACTERS
    ):
        return None
    if " " in block:
        trimmed = [pc.utf8_trim(column, " ") for column in table.columns]
        table = pa.table([pc.if_else(pc.equal(column, ""), None, column) for column in trimmed], dialect.names)
    first = table.column(0)
    if first.null_count or (delimiter == SPACE and any(column.null_count for column in table.columns)):
        return None
    return None if dialect.header and pc.index(first, dialect.header[0]).as_py() >= 0 else table


def _careful_rows(lines: Lines, block: str, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    width = len(dialect.names)
    for number, text, cells in lines.records(block, dialect.delimiter):
        if is_comment(text, cells, dialect.delimiter, width) or tuple(cells) == dialect.header:
            continue
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{lines.name} line {number}: has {len(cells)} cells, but the table has {width} columns "
                f"({text.strip()[:60]!r}). Correct the line, and put quotes around cells that hold the separator."
            )
        if _CLEAR_COMMENT.match(text):
            raise InputError(
                f"{lines.name} line {number}: {text.strip()[:60]!r} could be a comment or a row. "
                "Remove the line, or put quotes around its first cell."
            )
        yield number, cells[:width]


def read_blocks(file: Location, dialect: Dialect, encoding: str | None) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Stream the rows as strings, blanks as null, with their line numbers."""
    with open_text(file, encoding) as stream:
        lines = Lines(stream, str(file))
        for _ in range(dialect.skip):
            lines.line()
        while block := lines.block():
            if (table := _plain_block(block, dialect)) is not None:
                yield table, np.arange(lines.number + 1, lines.number + 1 + len(table))
                lines.number += len(table)
                continue
            numbers, cells = [], []
            for number, row in _careful_rows(lines, block, dialect):
                numbers.append(number)
                cells += row
            if numbers:
                flat, width = pa.array(cells, pa.string()), len(dialect.names)
                flat = pc.if_else(pc.equal(flat, ""), None, flat)
                starts = np.arange(len(numbers)) * width
                yield pa.table([flat.take(starts + j) for j in range(width)], dialect.names), np.array(numbers)
