"""Find the separator and the header of a text table, and split it into rows with their line numbers.

CleverCSV chooses among separators. Arrow splits regular blocks, and the csv module all others. Matrix Market files and
NetworkX's edge lists are read too, and other formats are refused by name.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.settings import TableSettings
from distgp.tables.files import Text, open_text
from distgp.tables.limits import MAX_COLUMNS, MAX_ROW_CHARACTERS
from distgp.tables.names import column_names, count_known, is_vector_name, plain
from distgp.tables.table import Table, blanked, decimal_mark, is_number

#: As a separator, a space stands for any run of spaces and tabs.
SPACE = " "
#: The one separator of several characters, as in MovieLens. Such files quote nothing.
COLONS = "::"
COMMENT_MARKS = ("#", "%", "//")
_CLEAR_COMMENT = re.compile(r"(#+|%+|//)[ \t]")
_BLANKS = " \t\r\n"
#: What sqlcmd and psql print under a header, and after the last row.
_DECORATION = re.compile(r"\s*(--+([-+,;|\t ]*-)?|\(\d+ rows?( affected)?\))\s*$")
#: The separators to try. Of two that fit equally well, the earlier is taken.
SEPARATORS = ("\t", ";", ",", "|", SPACE)
#: A sample has at least `FEW_LINES` lines that are no comments. It then ends at either of the other limits.
FEW_LINES, SAMPLE_LINES, SAMPLE_CHARACTERS = 5, 1000, 1 << 17
MAX_TITLE_LINES = 50
MATRIX_MARKET = re.compile(r"%%?MatrixMarket", re.IGNORECASE)
_NETWORKX = r"^(?P<src>[^\s,;]+|[^\t,;]+)[\s,;](?P<dst>[^\t,;]+)[\s,;]\{(?P<attributes>(?:'.*)?)\}\s*$"
_SAVE = "Save it as CSV or Parquet"
_VIA_NETWORKX = "Read it with NetworkX and give distgp.shard the graph, or export its edges as CSV"
#: For each format that is refused: how a file starts after decompression, what it is called, and the way out.
_OTHERS = (
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", "a spreadsheet, a zip archive or a torch file", _SAVE),
    (rb"\x93NUMPY", "a NumPy array", _SAVE),
    (rb"ARROW1|\x89HDF|SQLite format|\x80[\x02-\x05]", "a Feather, HDF5, SQLite or pickle file", _SAVE),
    (rb"(?s).{257}ustar", "a tar archive", "Unpack it"),
    (rb'\s*(\[\s*)?\{\s*"', "JSON", _SAVE),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|graphml|gexf)", "XML, such as GraphML or GEXF", _VIA_NETWORKX),
    (rb"(?i)(.*\n){0,3}\s*(graph\s+\[|\*vertices\s|(di)?graph( .*)? ?\{)", "GML, Pajek or DOT", _VIA_NETWORKX),
    (rb"(.*\n){3}.* V[23]000\s", "an SDF or MOL file", "Write its SMILES to a table with RDKit"),
    (rb"\s*```", "Markdown", "Remove the lines of ```"),
    (rb"([^\0-\x08\x0e-\x1a]*[\0-\x08\x0e-\x1a]){20}", "binary data", _SAVE),
)


csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


@dataclass(frozen=True)
class Dialect:
    """The layout of one text table."""

    #: None if each whole line is one value.
    separator: str | None
    names: tuple[str, ...]
    #: The number of lines above the first row of data.
    skip: int = 0
    header: tuple[str, ...] | None = None
    #: Whether it is unclear if the first row is a header or data.
    doubtful: bool = False
    #: The decimal mark that the file's clear numbers use, if any.
    decimal: str | None = None
    #: The first line above the table that is no comment.
    title: str | None = None
    #: The file's first line, where some formats describe the graph.
    banner: str = ""
    #: If set, a row may end after this many cells, and its other cells are blank.
    fewest: int | None = None

    @property
    def repeated(self) -> tuple[str, ...] | None:
        """The header to skip wherever it recurs, as it does in joined files. A header of numbers is not skipped."""
        return None if "".join(self.header or ()).isdecimal() else self.header


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]

    @property
    def is_marked(self) -> bool:
        return self.text.lstrip().startswith(COMMENT_MARKS)

    def is_comment(self, separator: str, width: int) -> bool:
        """Return whether this is a comment. Ids may start with # too, so a line shaped like a row is none."""
        return self.is_marked and (
            len(self.cells) != width
            or not any(self.cells[1:] or [not _CLEAR_COMMENT.match(self.text)])
            or (separator == SPACE and not self.cells[0].strip("#%/"))
        )


def split(line: str, separator: str) -> list[str]:
    """Split a line into cells, without regard to quotes."""
    if separator == SPACE:
        return re.split("[ \t]+", line.strip(_BLANKS))
    return [cell.strip(_BLANKS) for cell in line.split(separator)]


def _feed(text: Text, lines: list[str], separator: str) -> Iterator[str]:
    """Yield the line in `lines`, and then further lines on demand, which are added to `lines`."""
    while lines[-1]:
        yield lines[-1].replace("\t", " ") if separator == SPACE else lines[-1]
        lines.append(text.line())


def _quoted_cells(text: Text, first: str, separator: str, width: int) -> list[str]:
    """Split a row with quotes, which may continue on further lines. Spaces count only inside quotes.

    `width` is the number of cells that is expected.
    """
    number = text.number
    lines = [first]
    if '\\"' in first:  # Spark and MySQL write a quote as \", but elsewhere a cell may end with a backslash.
        for escape in (None, "\\"):
            with suppress(csv.Error):
                if len(cells := next(csv.reader([first.rstrip(_BLANKS)], _quoting(separator, escape)))) == width:
                    return cells
    # Many tab-separated files quote nothing. A quote opens no cell if its line and the next are both whole rows.
    is_stray = separator == "\t" and first.count('"') % 2 and first.count("\t") == text.peek().count("\t") == width - 1
    try:
        cells = next(
            csv.reader(lines if is_stray and width > 1 else _feed(text, lines, separator), _quoting(separator))
        )
    except csv.Error:  # The file ends, or text follows a closing quote, as in "Weird Al" Yankovic.
        if len(lines) > 1:
            raise InputError(f'{text.name} line {number}: a quote (") is opened and never closed. Close it.') from None
        return [cell[1:-1] if cell[:1] == cell[-1:] == '"' else cell for cell in split(first, separator)]
    for index, cell in enumerate(cells):
        if cell != cell.strip(" \t") and '"' + cell.replace('"', '""') + '"' not in "".join(lines):
            cells[index] = cell.strip(" \t")
    return cells[:-1] if separator == SPACE and not cells[-1] else cells


@cache
def _quoting(separator: str, escape: str | None = None) -> Any:
    return csv.reader((), delimiter=separator, escapechar=escape, skipinitialspace=True, strict=True).dialect


def rows_of(text: Text, block: str, separator: str, width: int) -> Iterator[Row]:
    """Yield the rows that start in `block` and are not blank. `width` is the number of cells that is expected."""
    lines = text.unread(block)
    while lines:
        line = text.line()
        number = text.number
        has_quotes = (
            '"' in line and separator != COLONS and not (line.startswith(COMMENT_MARKS) and line.count('"') % 2)
        )
        cells = _quoted_cells(text, line, separator, width) if has_quotes else split(line, separator)
        if any(cells) and not (_DECORATION.match(line) and (number <= 2 or len(cells) == 1 < width)):
            yield Row(number, line, cells)


def _regular_block(block: str, dialect: Dialect, separator: str) -> pa.Table | None:
    """Split a block with Arrow, or return None unless each of its lines is one ordinary row."""
    if any(mark[0] in block and (block.startswith(mark) or f"\n{mark}" in block) for mark in COMMENT_MARKS):
        return None
    last_line = block[block.rfind("\n", 0, -1) + 1 :]
    if '"' in block and (any(odd in block for odd in (' "', '" ', '\\"')) or last_line.count('"') % 2):
        return None
    if block.startswith(("\ufeff", "--")) or (separator != "\t" and "\t" in block):
        return None
    content = (block.replace(COLONS, "\t") if separator == COLONS else block).encode()
    splitting = {"delimiter": "\t", "quote_char": False} if separator == COLONS else {"delimiter": separator}
    types = dict.fromkeys(dialect.names, pa.string())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=dialect.names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(**splitting, newlines_in_values=True),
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
    for row in rows_of(text, block, separator, width):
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
    """Yield blocks of rows as strings, with null for blanks, together with their line numbers."""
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


@dataclass(frozen=True)
class Hints:
    """What the user's flags say about a text table."""

    header: bool | None = None
    encoding: str | None = None
    separator: str | None = None
    #: The column names that the flags mention.
    names: tuple[str, ...] = ()
    #: If set, a row may end once it has these columns. That happens when later columns were added to an export.
    needed: tuple[str, ...] = ()
    #: Whether the cells hold words, so that a space is never taken for the separator.
    has_words: bool = False
    #: The decimal mark that earlier files of the same table have shown.
    decimal: str | None = None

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
    """Return whether the separator would leave one value in the first cell, and not several run together."""
    cell = line.partition(separator)[0].strip()
    are_numbers = " " in cell and all(map(is_number, cell.split()))
    return cell[:1] == '"' or is_number(cell) or not (are_numbers or re.search(r"[;,|]", cell))


def _separator(lines: Sequence[str], hints: Hints) -> str:
    """Choose the separator. A header of usual names settles it, and so do tabs, which cells rarely hold."""
    lines = [line.strip(" \r\n") for line in lines if line.strip()]
    lines = ([line for line in lines if not line.startswith(COMMENT_MARKS)] or lines)[:MAX_TITLE_LINES]
    even = [one for one in (*SEPARATORS, COLONS) if all(0 < line.count(one) == lines[0].count(one) for line in lines)]
    if even == [COLONS] and lines[1:]:
        return COLONS
    present = [separator for separator in SEPARATORS if any(separator in line for line in lines)]
    present = [separator for separator in present if not (hints.has_words and separator == SPACE)]
    for separator in present:
        searched = lines[:1] if separator == SPACE else lines[:FEW_LINES]
        named = [line for line in searched if count_known(line.split(separator), hints.names) > 1]
        if named and (separator != SPACE or not re.search(r"[\t;,|]", named[0])):
            return separator
    tabbed = sum("\t" in line for line in lines)
    if not hints.has_words and 0 < tabbed < len(lines) and len({len(line.split()) for line in lines}) == 1:
        return SPACE
    is_one_name = count_known(lines[:1], hints.names) and not any(separator in lines[0] for separator in present)
    if 2 * tabbed > len(lines) or is_one_name:
        return "\t"
    present = [separator for separator in present if _ends_an_id(lines[-1], separator)] or present
    if len(present) < 2:
        return next(iter(present), "\t")
    from clevercsv.consistency import ConsistencyDetector  # The import takes 0.1 s, which most files can save.
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(separator, '"', "") for separator in present]
    scores = ConsistencyDetector().compute_consistency_scores("\n".join(lines).replace("\0", ""), dialects)
    return max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter or "\t"


def _starts_table(row: Row, following: Sequence[Row], width: int, hints: Hints) -> bool:
    """Return whether a row is the header or the first row of data, rather than a title or a line of counts."""
    filled = [cell for cell in row.cells if cell]
    known = count_known(filled, hints.names)
    if all(map(is_number, filled)):
        return len(row.cells) >= width or not "".join(filled).isdecimal()
    if len(row.cells) != width or len(filled) < min(2, width):
        return known == len(filled) > 1
    # A title can be as wide as the table, so look for a header below it. If the row has gaps, it may group the columns,
    # and then one usual name below is enough.
    needed = 2 if all(row.cells[1:]) or known else 1
    return known > 1 or not any(len(next_.cells) == width and count_known(next_.cells) >= needed for next_ in following)


def _table_rows(rows: list[Row], separator: str, hints: Hints) -> tuple[list[Row], str | None]:
    """Return the rows from the header or the first row of data on, and the title above them."""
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
    """Return whether the first row is a header, or None if unclear. The main sign of data is that ids recur."""
    known = count_known(first, hints.names)
    if known > 1 or first == ["", *map(str, range(len(first) - 1))] or (body and first[:2] == ["", body[0][0]]):
        return True
    below = {cell for cells in body for cell in cells}
    columns = [[cell for cell in column if cell] for column in zip(*body, strict=False)]
    # pandas numbers an array's columns from 0.
    if len(first) > 1 and body and first == list(map(str, range(len(first)))):
        if any(len(column) > 1 and all("." in cell for cell in column) for column in columns):
            return True
        return None if below.isdisjoint("012") else False
    recurs = not below.isdisjoint(cell for cell in first if cell)
    numeric = [is_number(cell) for cell in first if cell]
    heads_numbers = any(
        cell and not is_number(cell) and column and all(map(is_number, column))
        for cell, column in zip(first, columns, strict=False)
    )
    # A column's name may also be a value further down, as in a table with the columns id, status and active.
    names_ids = any(plain(cell) == "id" and cell not in below for cell in first)
    if known and (not recurs or len(first) == 1 or heads_numbers or names_ids):
        return True
    if recurs or all(numeric):
        return False
    if heads_numbers:
        return True
    # Ids such as "u17" have a shape, which a column's name does not share.
    shapes = {re.sub(r"\d+", "0", cell) for cell in below}
    if any(numeric) or any(re.sub(r"\d+", "0", cell) in shapes for cell in first if cell):
        return False
    if all(len(cell) == 1 for cell in (*first, *below)):
        return False
    return True if len(body) >= 10 and len(shapes) <= len(first) and not any(map(str.isalpha, shapes)) else None


def find_dialect(file: Location, hints: Hints, first: Dialect | None = None) -> Dialect | None:
    """Return a file's dialect, or None if it is empty. `first` is the dialect of the table's first file."""
    with open_text(file, hints.encoding) as text:
        lines = _sample(text)
    sample = "".join(lines)
    if not sample.strip():
        return None
    if special := graph_dialect(str(file), lines):
        return special
    separator = hints.separator or _separator(lines, hints)
    rows: list[Row] = []
    with suppress(InputError):  # The sample ends inside quotes. If the file does too, reading it will say so.
        rows.extend(rows_of(Text("", io.BytesIO(), None), sample, separator, len(split(lines[0], separator))))
    if not rows:
        return Dialect(separator, column_names([""])) if '"' in sample else None
    (top, *rest), title = _table_rows(rows, separator, hints)
    if len(top.cells) > MAX_COLUMNS:
        raise InputError(f"{file} line {top.line}: has more columns than the limit of {MAX_COLUMNS:,}. Transpose it?")
    is_header = _is_header(top.cells, [row.cells for row in rest], hints) if hints.header is None else hints.header
    if title and count_known(rows[0].cells, hints.names) > 1 and not count_known(top.cells, hints.names):
        problem = f"has {len(rows[0].cells)} names, but line {top.line} has {len(top.cells)} cells"
        raise InputError(f"{file} line {rows[0].line}: {problem}. Give every column a name, or remove that line.")
    names = column_names(top.cells if is_header else [""] * len(top.cells))
    if first and len(first.names) == len(names):
        repeated = sorted(map(plain, top.cells)) == sorted(map(plain, first.header or ()))
        if repeated or not (is_header and count_known(top.cells)):
            is_header = repeated
            names = column_names(top.cells) if repeated else first.names
    scalars = [index for index, name in enumerate(names[:200]) if separator != "," or not is_vector_name(name)]
    cells = [row.cells[at] for row in (top, *rest) for at in scalars if at < len(row.cells)]
    decimal = decimal_mark(cells, separator, (first and first.decimal) or hints.decimal)
    banner = lines[0][:200]
    header = tuple(top.cells) if is_header else None
    needed = set(map(plain, hints.needed))
    fewest = max((number for number, name in enumerate(names, 1) if plain(name) in needed), default=None)
    skip = top.line - (not is_header)
    return Dialect(separator, names, skip, header, is_header is None, decimal, title, banner, fewest)


def refuse_other_formats(name: str, start: bytes, what: str) -> None:
    """Refuse a file whose first bytes show that it is no text table, and name its format."""
    is_wide_text = b"\0" in start[:2] or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    for pattern, description, way_out in () if is_wide_text else _OTHERS:
        if re.match(pattern, start):
            raise InputError(f"{name}: is {description}, not a text table of {what} or a Parquet file. {way_out}.")


def graph_dialect(name: str, lines: Sequence[str]) -> Dialect | None:
    """Return the dialect of a Matrix Market file or a NetworkX edge list, or None for any other first `lines`."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip() and line[0] not in "#%"]
    if filled and MATRIX_MARKET.match(lines[0]):
        from scipy.io import mminfo

        try:
            rows, columns, _, layout, field, _ = mminfo(io.BytesIO("".join(lines[: filled[0][0]]).encode()))
        except (ValueError, OverflowError) as error:
            raise InputError(f"{name}: its Matrix Market header cannot be read ({error}). Correct it.") from None
        if layout != "coordinate":
            raise InputError(f"{name}: is a dense Matrix Market array. Save a sparse matrix, or a table.")
        names = column_names([""] * (2 if field == "pattern" else 3))
        return Dialect(SPACE, names, filled[0][0], decimal=".", banner=lines[0].strip() + " bip" * (rows != columns))
    if filled and all(re.match(_NETWORKX, line) for _, line in filled):
        keys = re.findall(r"(?:\{|, )'(\w+)': ", "".join(lines))
        return Dialect(None, column_names(["src", "dst", *dict.fromkeys(keys)]), filled[0][0] - 1, decimal=".")
    return None


def networkx_columns(lines: Table, names: Sequence[str]) -> pa.Table:
    """Split lines such as `0 1 {'weight': 0.5}` into the two ends and a column for each attribute."""
    parts = pc.extract_regex(lines.array(names[0]), _NETWORKX)
    lines.refuse(np.asarray(parts.is_null()), names[0], "{} is not two nodes and their attributes. Correct it.")
    columns = [parts.field("src"), parts.field("dst")]
    for name in names[2:]:
        pattern = rf"'{name.split()[0]}': (?:np\.\w+\()?(?P<value>'[^']*'|\[[^\]]*\]|[^,)]*)"
        columns.append(pc.utf8_trim(pc.extract_regex(parts.field("attributes"), pattern).flatten()[0], "'"))
    return pa.table(columns, names)
