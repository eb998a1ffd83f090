"""What a manifest says of a typed or timed graph: its tables, their columns, its relations and its times."""

from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from pydantic import Field

from distgp.config import Config

#: Times are int64 microseconds since 1970, in UTC. Plain numbers count as seconds.
SECOND = 10**6
DAY = 86_400 * SECOND
#: The time of a row whose table has no times, and that of a row whose time is blank, which no answer may see. The
#: difference of any two times fits int64.
NO_TIME = -(2**61)
UNKNOWN_TIME = 2**61
#: The start of the year 1 and the end of the year 9999, in seconds.
FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799


class TimeFormat(Config):
    """How a column writes its times."""

    #: dates are text or typed, and compact ones are numbers such as 20240131. Plain numbers are too small for Unix's.
    style: Literal["dates", "compact", "unix", "numbers"] = "dates"
    #: Of Unix times: how many make a second.
    per_second: int = 1
    #: Whether 03/04/2024 is in April. None where no cell was written like that.
    day_first: bool | None = None


class TimeRange(Config):
    first: int
    last: int
    #: Whether the times are dates, and not plain numbers.
    dated: bool

    def show(self, time: int) -> str:
        """As a user would type it."""
        if not self.dated:
            return f"{time / SECOND:.6f}".rstrip("0").rstrip(".")
        time = min(max(time, FIRST_SECOND * SECOND), LAST_SECOND * SECOND)
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time)
        return moment.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")


class Column(Config):
    """One column of a table, and how it is stored. No statistic enters its values, so no row depends on another.

    A number is itself, a date is days since 1970, a category is a 24-bit hash of its word, and a text is its embedding.
    A blank is NaN.
    """

    name: str
    type: Literal["number", "category", "date", "vector", "text", "blank"]
    width: int = 1
    #: Whether it had no value in the first export. Its type is then "blank", until later values show it.
    began_blank: bool = False
    #: The words among a column's numbers that count as blank, such as "pending".
    blank_words: list[str] = Field(default_factory=list)
    format: TimeFormat | None = None
    #: The commonest words, by their hashes. Only `to_pyg` and the methods that know no time read them.
    categories: dict[int, str] = Field(default_factory=dict)

    @property
    def layout(self) -> tuple[str, str, int]:
        """What a model relies on. One that saw only blanks does not read the column, whatever it holds later."""
        return self.name, "blank" if self.began_blank else self.type, self.width

    @property
    def flat_width(self) -> int:
        """With its commonest words one-hot."""
        return len(self.categories) if self.type == "category" else self.width


class NodeTable(Config):
    """One kind of node."""

    name: str
    #: The columns of its ids and times. Without a key, the ids count the rows from 0.
    key: str | None = None
    time: str | None = None
    time_format: TimeFormat | None = None
    columns: list[Column] = Field(default_factory=list)
    #: Its label columns, as indices into the manifest's node labels.
    labels: list[int] = Field(default_factory=list)
    integer_ids: bool = True
    #: Its rows in each part.
    rows: list[int] = Field(default_factory=list)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)


class Relation(Config):
    name: str
    #: The kinds of its ends, as indices into the tables.
    source: int = 0
    target: int = 0
    #: Whether a source has at most one target, as under a link column.
    to_one: bool = False
    #: Whether a link has no direction.
    symmetric: bool = False
    #: How many values each link has.
    width: int = 0
    #: For PyG: the name of the edge type that held the same links reversed.
    reverse: str | None = None
    links: int = 0


class EdgeType(NamedTuple):
    """One way to follow a relation. Relation r has the numbers 2r, from its targets, and 2r + 1, from its sources."""

    number: int
    start: int
    end: int
    to_one: bool
    width: int

    @property
    def relation(self) -> int:
        return self.number // 2


def edge_types(relations: list[Relation]) -> list[EdgeType]:
    found = []
    for index, relation in enumerate(relations):
        found.append(EdgeType(2 * index, relation.target, relation.source, False, relation.width))
        if not relation.symmetric:
            found.append(EdgeType(2 * index + 1, relation.source, relation.target, relation.to_one, relation.width))
    return found
