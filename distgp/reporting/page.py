"""A report's elements, and the one HTML page that they make, which needs no script, no other file and no network.

All text in the elements is plain: only the template turns it into HTML, and escapes it.
"""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import groupby
from typing import Any, NamedTuple

import jinja2

#: Longer cells are cut.
CELL_CHARACTERS = 300
#: So are longer names of tasks, classes and labels in a caption.
NAME_CHARACTERS = 60


class Cell(NamedTuple):
    text: str
    #: "good", "bad" or nothing.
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
    #: The rows that show before the table is unfolded.
    visible_rows: int = 12


class Picture(NamedTuple):
    title: str
    #: A data: URI.
    image: str
    caption: str


class Listing(NamedTuple):
    """Settings, folded away."""

    values: Mapping[str, Any]


Element = Note | Tiles | HtmlTable | Picture | Listing
CSS_CLASSES = {Note: "note", Tiles: "tiles", HtmlTable: "table", Picture: "picture", Listing: "listing"}


class Section(NamedTuple):
    title: str
    subtitle: str
    elements: Sequence[Element]

    def groups(self) -> list[tuple[str, list[Element]]]:
        """Consecutive elements of one kind, with their CSS class."""
        return [(CSS_CLASSES[kind], list(group)) for kind, group in groupby(self.elements, type)]


def clipped(value: object, limit: int = CELL_CHARACTERS) -> str:
    """One printable line of at most `limit` characters."""
    text = str(value)
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def quoted(name: object) -> str:
    return f'"{clipped(name, NAME_CHARACTERS)}"'


def formatted(value: Any) -> str:
    """A setting, a note or a result as a cell."""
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
    source = (files(__package__) / "page.html").read_text("utf-8")
    style = (files(__package__) / "page.css").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    html = page.render(title=title, subtitle=subtitle, sections=sections, style=style, formatted=formatted)
    return html.encode(errors="replace")
