"""A report's elements, and the one HTML page that they make, which needs no script, no other file and no network.

All text in the elements is plain: only the template turns it into HTML, and escapes it.
"""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import groupby
from typing import Any, NamedTuple

import jinja2

#: The most characters in a table cell.
CELL_CHARACTERS = 300
#: The most characters of a task's, class's or label's name in a caption.
NAME_CHARACTERS = 60


class Cell(NamedTuple):
    text: str
    #: How the cell is coloured: "good", "bad", or empty for no colour.
    tone: str = ""


class Note(NamedTuple):
    text: str
    warning: bool = False


class Tiles(NamedTuple):
    """Headline figures, by name."""

    values: Mapping[str, str | Cell]


class HtmlTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    #: The columns that are aligned to the left.
    text_columns: Sequence[int] = (0,)
    caption: str = ""
    #: The number of rows that are shown before the table is unfolded.
    visible_rows: int = 12


class Picture(NamedTuple):
    title: str
    #: The image, as a data: URI.
    image: str
    caption: str


class Listing(NamedTuple):
    """A list of settings, which the page shows folded."""

    values: Mapping[str, Any]


Element = Note | Tiles | HtmlTable | Picture | Listing
CSS_CLASSES = {Note: "note", Tiles: "tiles", HtmlTable: "table", Picture: "picture", Listing: "listing"}


class Section(NamedTuple):
    title: str
    subtitle: str
    elements: Sequence[Element]

    def groups(self) -> list[tuple[str, list[Element]]]:
        """Return the runs of consecutive elements of one class, each with its CSS class."""
        return [(CSS_CLASSES[kind], list(group)) for kind, group in groupby(self.elements, type)]


def clipped(value: object, limit: int = CELL_CHARACTERS) -> str:
    """Return a value as one printable line of at most `limit` characters."""
    text = str(value)
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def quoted(name: object) -> str:
    return f'"{clipped(name, NAME_CHARACTERS)}"'


def formatted(value: Any) -> str:
    """Return a setting, a note or a result as the text of a cell."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, list | tuple):
        return clipped(", ".join(map(formatted, value)))
    return "–" if value is None else clipped(value)


def notes(lines: Iterable[str]) -> list[Element]:
    return [Note(line, line.startswith("Warning")) for line in lines]


def render(title: str, subtitle: str, sections: Sequence[Section]) -> bytes:
    """Return the HTML page of a report."""
    source = (files(__package__) / "page.html").read_text("utf-8")
    style = (files(__package__) / "page.css").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    html = page.render(title=title, subtitle=subtitle, sections=sections, style=style, formatted=formatted)
    return html.encode(errors="replace")
