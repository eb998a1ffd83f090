"""What a page is made of. All text in these is plain: only the template turns it into HTML, and escapes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

#: Longer cells are cut.
CELL_CHARACTERS = 300


@dataclass(frozen=True)
class Cell:
    text: str
    #: "good", "bad" or nothing.
    tone: str = ""


@dataclass(frozen=True)
class Note:
    kind: ClassVar[str] = "note"
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Tiles:
    """Headline figures, by name."""

    kind: ClassVar[str] = "tiles"
    values: Mapping[str, str | Cell]


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    #: The columns that hold words, and so are aligned to the left.
    worded: Sequence[int] = (0,)
    caption: str = ""
    #: The rows that show before the table is unfolded.
    open_rows: int = 12


@dataclass(frozen=True)
class Picture:
    kind: ClassVar[str] = "picture"
    title: str
    #: A data: URI.
    image: str
    caption: str


@dataclass(frozen=True)
class Listing:
    """Settings, folded away."""

    kind: ClassVar[str] = "listing"
    title: str
    values: Mapping[str, str]


Block = Note | Tiles | Table | Picture | Listing


@dataclass(frozen=True)
class Section:
    title: str
    subtitle: str = ""
    blocks: Sequence[Block] = field(default_factory=list)


def clipped(value: object, limit: int = CELL_CHARACTERS) -> str:
    """One printable line of at most `limit` characters."""
    text = str(value)
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def written(value: Any) -> str:
    """A setting, a note or a result as a cell."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, list | tuple):
        return clipped(", ".join(map(written, value)))
    return "–" if value is None else clipped(value)


def listing(title: str, *settings: Mapping[str, Any]) -> Listing:
    return Listing(title, {name: written(value) for values in settings for name, value in values.items()})


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def notes(lines: Iterable[str]) -> list[Block]:
    return [Note(line, line.startswith("Warning")) for line in lines]
