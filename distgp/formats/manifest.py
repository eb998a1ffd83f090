"""A store's manifest, and the layout of its files in format version 3.

Version 2 is the same without blank times, the columns `row`, and the manifest's `inputs`, `overlap` and `mirrored`.
Version 1 also lacks tables, relations, time, segments and `reading`.

Internal node ids are dense, and contiguous per part. In a collection they are also contiguous per graph, graphs are
numbered in the same order, and no graph spans two parts. Row groups are small, so that readers can stream.

nodes/part-N.parquet, one row per node in internal order:
    id        int64 or string   as the user wrote it
    kind      string            only if `kinds` is set
    x         fixed_size_list<float32 or float16>
    label_J   int32 index into `classes`, or float64; null where unlabelled. One per entry of `labels["node"]`

edges/part-N.parquet, the edges into the part's nodes, sorted by (dst, src), no repeats. An undirected edge is stored in
both directions with the same values, a self-loop once:
    src, dst  int64             internal ids
    given     bool              true on exactly one row per edge: the direction in which the user first wrote it
    weight    float32           only if `weighted`; never negative
    x         fixed_size_list<float32 or float16>, only if `edge_features`
    label_J                     as above, for `labels["edge"]`

graphs/part-N.parquet, only in a collection, one row per graph in internal order:
    graph     int64 or string   as the user wrote it
    size      int64             its number of nodes, at least 1
    group     int32             only if `grouped`; graphs that a split keeps together, such as a molecule's scaffold
    label_J                     as above, for `labels["graph"]`

held-out/part-N.parquet, only if `held_out`: edges that were taken out of the graph in both directions, to be scored.
One row per edge, in the user's direction, in the part that owns dst: src, dst and label_J as in edges/.

A store with `relations` is typed, timed or both. Its edges/ hold every linked pair, whatever its relation and time.
Within a part its nodes are grouped by node type, and nodes/ has:
    x         list<float32>     if there are `tables`: the columns of its node type
    time      int64             when it came to exist. For `UNKNOWN_TIME`, that is the time of its first link
    hash      int64             the hash of its key, or else of its values. It sorts rows alike in every export
    row       int64             if there are `tables`: the identity of a row without a key, else 0

history/part-N.parquet, only in such a store: every link from both of its ends, with repeats, sorted by (dst, edge_type,
time, src's hash):
    src, dst  int64
    edge_type int16             see `EdgeType`
    time      int64             when it came to exist, or `UNKNOWN_TIME`
    row       int64             only in a timed edge list: the identity of its row, apart from its ends and its time
    x         fixed_size_list<float32>, only if some relation has values; narrower relations are padded

segments/NAME/TABLE.parquet hold what was appended, in the same columns. Their nodes and graphs continue the internal
ids, and form the last parts. Their edges and history may end at any node, and are sorted by dst. An edge replaces an
earlier file's row of the same pair. Degree features then follow from the edges, and not from `x`.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, StrictInt, StrictStr

from distgp.config import Config, digest
from distgp.io.document import Document, Fingerprint
from distgp.io.location import Location

#: Times are int64 microseconds since 1970, in UTC. Times that are plain numbers count as seconds.
SECOND = 10**6
DAY = 86_400 * SECOND
#: `NO_TIME` marks a row of a table without times, which is visible at all times. `UNKNOWN_TIME` marks a row whose time
#: is blank, which is visible at none. The difference of any two times fits int64.
NO_TIME = -(2**61)
UNKNOWN_TIME = 2**61
#: The start of the year 1 and the end of the year 9999, in seconds.
FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799
Level = Literal["node", "edge", "graph"]
TableName = Literal["nodes", "edges", "graphs", "held-out", "history"]
#: A class label as the user wrote it.
Label = StrictInt | StrictStr

Dtype = Literal["float32", "float16"]

ColumnType = Literal["number", "category", "tags", "date", "vector", "text", "blank"]
OverlapChoice = Literal["add", "replace"] | None
#: What replaces a missing feature value: one number for each feature, one for all, or None to refuse the input.
Fill = list[float] | float | None
VALUE_BYTES = {"float32": 4, "float16": 2}
#: The bytes in the host cache for a link's source, type and time, and for a node's offset, time and hash.
HISTORY_BYTES_PER_LINK = 14
HISTORY_BYTES_PER_NODE = 24
SEGMENTS = "segments"


class TimeFormat(Config):
    """The way in which a column writes its times."""

    #: "dates" are text or typed values, "compact" dates are numbers such as 20240131, and "numbers" are steps that are
    #: too small to be Unix times.
    style: Literal["dates", "compact", "unix", "numbers"] = "dates"
    #: The number of units in one second, for Unix times.
    per_second: int = 1
    #: Whether 03/04/2024 is in April. None where no cell was written like that.
    day_first: bool | None = None


class TimeRange(Config):
    """The earliest and the latest time in a store."""

    first: int
    last: int
    #: Whether the times are dates, and not plain numbers.
    dated: bool

    def show(self, time: int) -> str:
        """Format a time as a user would type it."""
        if not self.dated:
            return f"{time / SECOND:.6f}".rstrip("0").rstrip(".")
        time = min(max(time, FIRST_SECOND * SECOND), LAST_SECOND * SECOND)
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time)
        return moment.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")


class Column(Config):
    """One column of a user's table, with the type by which every export of it is read.

    A number is stored as it is, a date as days since 1970, tags as a 0 or 1 for each, a text as its embedding, and a
    blank as NaN. A category is stored as a 24-bit hash of its word in a typed graph, and like tags in a plain one.
    """

    name: str
    type: ColumnType
    width: int = 1
    #: Whether the column had no value in the first export. Its type stays "blank" until later values reveal it.
    began_blank: bool = False
    #: The words among a column's numbers that count as blank, such as "pending".
    blank_words: list[str] = Field(default_factory=list)
    format: TimeFormat | None = None
    #: The commonest words, by their hashes. Only `to_pyg` and the methods for plain graphs read them.
    categories: dict[int, str] = Field(default_factory=dict)
    #: Each word with the position of its 0 or 1. A typed graph's category lists hashes, unless its words are many.
    words: dict[str, int] = Field(default_factory=dict, exclude_if=lambda words: not words)

    @property
    def layout(self) -> tuple[str, str, int]:
        """The name, type and width that a model relies on. A model never reads a column that began blank."""
        return self.name, "blank" if self.began_blank else self.type, self.width

    @property
    def flat_width(self) -> int:
        """The column's width in a flat feature vector, where its commonest words are one-hot encoded."""
        return len(self.categories) if self.type == "category" else self.width


class NodeTable(Config):
    """One node type of a typed graph."""

    name: str
    #: The names of the key and time columns. Without a key, the ids count the rows from 0.
    key: str | None = None
    time: str | None = None
    time_format: TimeFormat | None = None
    columns: list[Column] = Field(default_factory=list)
    #: The table's label columns, as indices into the manifest's node labels.
    labels: list[int] = Field(default_factory=list)
    integer_ids: bool = True
    #: The number of the table's rows in each part.
    rows: list[int] = Field(default_factory=list)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)


class Relation(Config):
    """One type of link between two node types."""

    name: str
    #: The node types of the two ends, as indices into the manifest's tables.
    source: int = 0
    target: int = 0
    #: Whether a source has at most one target, as under a link column.
    to_one: bool = False
    #: Whether a link has no direction.
    symmetric: bool = False
    #: How many values each link has.
    width: int = 0
    #: The name of the PyG edge type that held the same links reversed, if there was one.
    reverse: str | None = None
    links: int = 0
    #: Whether a link's first value is PyG's `edge_weight`.
    weighted: bool = Field(False, exclude_if=lambda weighted: not weighted)


class EdgeType(NamedTuple):
    """One direction in which to follow a relation.

    Relation r has the edge type 2r, which starts at its targets, and 2r + 1, which starts at its sources.
    """

    number: int
    start: int
    end: int
    to_one: bool
    width: int

    @property
    def relation(self) -> int:
        return self.number // 2


def edge_types(relations: list[Relation]) -> list[EdgeType]:
    """Return both directions of every relation, or only one if the relation is symmetric."""
    found = []
    for index, relation in enumerate(relations):
        found.append(EdgeType(2 * index, relation.target, relation.source, False, relation.width))
        if not relation.symmetric:
            found.append(EdgeType(2 * index + 1, relation.source, relation.target, relation.to_one, relation.width))
    return found


def part_file(table: TableName, part: int) -> str:
    return f"{table}/part-{part}.parquet"


class Part(Config):
    """The sizes of one part of a store."""

    nodes: int
    edges: int
    graphs: int = 0
    #: The number of edges whose source lies in another part.
    cut: int = 0


class Segment(Config):
    """The files that one append has added, or several appends once they are merged."""

    #: The number of the append, or "FIRST-LAST" for merged appends.
    name: str = Field(pattern=r"^\d+(-\d+)?$")
    nodes: int = 0
    graphs: int = 0

    def file(self, table: TableName) -> str:
        return f"{SEGMENTS}/{self.name}/{table}.parquet"


class Revision(Config):
    """The fingerprint and the sizes that a store had before an append."""

    model_config = ConfigDict(extra="ignore")  # Version 2 also kept a hash of the appended input here.

    fingerprint: Fingerprint
    nodes: int
    edges: int
    graphs: int

    @staticmethod
    def of(manifest: "Manifest") -> "Revision":
        sizes = {"nodes": manifest.nodes, "edges": manifest.edges, "graphs": manifest.graphs}
        return Revision(fingerprint=manifest.fingerprint, **sizes)


class LabelColumn(Config):
    """One column of labels in a store."""

    name: str
    #: The sorted classes followed by any that appends added, or None for a regression target.
    classes: list[Label] | None
    labelled: int


Labels = dict[Level, list[LabelColumn]]


class FeatureSpace(Config):
    """The width and the meaning of a feature vector."""

    width: int
    origin: Literal["given", "degree", "text", "atoms", "table"] = "given"
    #: One name per column, where the input had names.
    names: list[str] | None = None
    #: The sentence-transformers model that embedded the text.
    text_model: str | None = None

    def __str__(self) -> str:
        if self.text_model:
            return f"{self.width} features from the text model {self.text_model}"
        text = f"{self.width} features" if self.origin == "given" else f"{self.width} {self.origin} features"
        if not self.names:
            return text
        return f"{text} ({', '.join(self.names[:4])}{', ...' if len(self.names) > 4 else ''})"

    def matches(self, other: "FeatureSpace") -> bool:
        """Return whether both spaces mean the same. Names are compared only if both have them."""
        if self.names is None or other.names is None:
            return self.model_dump(exclude={"names"}) == other.model_dump(exclude={"names"})
        return self == other


class FeatureEncoder(Config):
    """The columns of a plain graph's table that become consecutive values of the feature vector."""

    columns: list[Column] = Field(default_factory=list)
    fill: Fill = None

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)


def _migrated_encoder(encoder: dict[str, Any]) -> dict[str, Any]:
    """Return an encoder of version 2, whose "active" columns listed the indices of their ones, as it is saved today."""
    columns = []
    for one in encoder.get("features", []):
        words = map(str, range(min(one["width"], 10**6))) if one["kind"] == "active" else one["categories"]
        column = {"name": one["column"], "type": one["kind"].replace("active", "tags"), "width": one["width"]}
        columns.append(column | {"words": {word: position for position, word in enumerate(words)}})
    return {"columns": encoder.get("columns", columns), "fill": encoder.get("fill")}


class TableReading(Config):
    """The columns that one input table had, and what they were used for."""

    columns: list[str] = Field(default_factory=list)
    #: The column of each role, such as "src" or "time".
    roles: dict[str, str] = Field(default_factory=dict)
    labels: list[str] = Field(default_factory=list)
    #: The decimal mark that its numbers showed, if any.
    decimal: str | None = None
    #: Whether its schema said to drop links to missing rows.
    skips_unknown: bool = False


class TextModel(Config):
    """The sentence-transformers model that embeds a store's text, with all that is needed to use it alike again."""

    #: Its hub id, or its folder's name with a hash of the files; and the hub id or the path that it is loaded from.
    name: str
    source: str
    #: The commit on the hub, and the width of an embedding. Stores of format versions 1 and 2 have recorded neither.
    revision: str | None = None
    width: int | None = None
    #: What the model expects before a question, and before a text that is searched.
    query_prefix: str = ""
    document_prefix: str = ""

    def __str__(self) -> str:
        """Return the name of its embeddings, which a prefix changes."""
        return f'{self.name} after "{self.document_prefix}"' if self.document_prefix else self.name


class Reading(Config):
    """How a store's input was read. `shard --like` and `shard --append` read further input in the same way."""

    #: The flags that were given and that say what the columns mean.
    settings: dict[str, Any] = Field(default_factory=dict)
    #: The input tables, by their flag or their name in the schema. Empty if they are not known.
    tables: dict[str, TableReading] = Field(default_factory=dict)
    encoders: dict[str, FeatureEncoder] = Field(default_factory=dict)
    #: The `--kinds` that no node table listed, so that any id names a node. Without `--kinds`, "" stands for all ids.
    open_kinds: list[str] = Field(default_factory=list)
    #: The position of the two features that tell the `--kinds` apart, if the nodes have them.
    kind_features: int | None = None
    time_format: TimeFormat | None = None
    text_model: TextModel | None = None


class GraphDescription(Config):
    """What is known of a graph as soon as its input has been read, before it is divided into parts."""

    #: The input's name, and notes for the user on what `shard` took from it, merged or dropped.
    source: str = ""
    notes: list[str] = Field(default_factory=list)
    generated: bool = False
    directed: bool = False
    weighted: bool = False
    grouped: bool = False
    #: The node types of an edge list's sources and targets. Equal ids of different types are different nodes.
    kinds: tuple[str, str] | None = None
    edge_features: FeatureSpace | None = None
    labels: Labels = Field(default_factory=dict)
    #: The node types of a typed graph.
    tables: list[NodeTable] = Field(default_factory=list)
    relations: list[Relation] = Field(default_factory=list)
    reading: Reading = Field(default_factory=Reading)
    #: Whether the first input listed every undirected, weighted edge in both directions with the same weight.
    mirrored: bool | None = None

    @property
    def is_relational(self) -> bool:
        """Whether the graph is typed or timed, and so has a history."""
        return bool(self.tables or self.relations)

    @property
    def link_width(self) -> int:
        """The number of values that the history keeps for each link."""
        return max((relation.width for relation in self.relations), default=0)


class Manifest(GraphDescription, Document):
    """The description of a store, which lists all its files. It is written last."""

    KIND: ClassVar[str] = "store"
    FILE: ClassVar[str] = "manifest.json"
    VERSION: ClassVar[int] = 3

    #: A hash of the store's content, which `with_fingerprint` sets.
    fingerprint: Fingerprint = "0" * 32
    partitioner: str = "stream"

    parts: list[Part]
    held_out: int = 0
    node_features: FeatureSpace
    dtype: Dtype = "float32"

    #: The number of rows in each part's history.
    history: list[int] = Field(default_factory=list)
    time: TimeRange | None = None
    #: The input files that must not be applied twice, in the form that `IngestedFiles` describes.
    inputs: list[str] = Field(default_factory=list)
    #: The latest value of `--overlap`.
    overlap: OverlapChoice = None

    segments: list[Segment] = Field(default_factory=list)
    #: The segments that the latest merge replaced. Their files stay until the next merge, for jobs that read them.
    retired: list[str] = Field(default_factory=list)
    #: The store before each append, the oldest first.
    revisions: list[Revision] = Field(default_factory=list)

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        reading = content.get("reading") or {}
        encoders = {what: _migrated_encoder(encoder) for what, encoder in reading.get("encoders", {}).items()}
        return content | {"reading": reading | {"encoders": encoders}}

    @classmethod
    def read(cls, folder: Location) -> Self:
        """Read a store's manifest. If it does not say how the input was read, infer that from the graph.

        Stores of version 1, and those made from arrays, have no record of their input tables.
        """
        manifest = super().read(folder)
        reading = manifest.reading
        nodes, edges = manifest.node_features, manifest.edge_features
        text_model = nodes.text_model or (edges and edges.text_model)
        if not reading.tables:
            reading = Reading(
                settings={"directed": manifest.directed, "kinds": list(manifest.kinds or ()), "text_model": text_model},
                open_kinds=[""] if nodes.origin == "degree" else [],
                kind_features=nodes.width - 2 if manifest.kinds and nodes.origin == "given" else None,
            )
        if text_model and not reading.text_model:
            described = TextModel(name=text_model, source=reading.settings.get("text_model") or text_model)
            reading = reading.model_copy(update={"text_model": described})
        return manifest.model_copy(update={"reading": reading})

    @property
    def lineage(self) -> list[str]:
        """The store's fingerprint, followed by those that it had before appends. Internal ids never change."""
        return [self.fingerprint, *(revision.fingerprint for revision in reversed(self.revisions))]

    def continues(self, fingerprint: str | None) -> bool:
        """Return whether this is the store with that fingerprint, perhaps with rows appended."""
        return fingerprint in self.lineage

    def part_files(self, table: TableName, parts: Iterable[int]) -> list[str]:
        """Return the files of a table for some parts. A part that appends have added has only segment files."""
        names = [part_file(table, part) for part in parts]
        return [name for name in names if name in self.files or not self.segments]

    def segment_files(self, table: TableName, segments: Iterable[Segment] | None = None) -> list[str]:
        """Return the files of a table in some segments, by default in all."""
        names = (segment.file(table) for segment in (self.segments if segments is None else segments))
        return [name for name in names if name in self.files]

    def table_files(self, table: TableName) -> list[str]:
        """Return all files of a table, those of the parts first."""
        return self.part_files(table, range(len(self.parts))) + self.segment_files(table)

    @property
    def latest(self) -> int:
        """The store's last time, which applies to items that name no time."""
        return self.time.last if self.time else 0

    @property
    def layout(self) -> str:
        """A hash of the meaning of the node types, columns and relations. A typed model needs it to match."""
        tables = [(table.name, [column.layout for column in table.columns]) for table in self.tables]
        relations = [relation.model_dump(exclude={"links", "reverse"}) for relation in self.relations]
        spaces = [] if tables else [space.model_dump() for space in (self.node_features, self.edge_features) if space]
        return digest(tables, relations, spaces, self.node_features.text_model, self.time is None)

    @property
    def nodes(self) -> int:
        return sum(part.nodes for part in self.parts)

    @property
    def edges(self) -> int:
        """The number of edges, where an undirected edge counts twice."""
        return sum(part.edges for part in self.parts)

    @property
    def graphs(self) -> int:
        """The number of graphs in a collection, or 0 for a single graph."""
        return sum(part.graphs for part in self.parts)

    @property
    def edge_tables(self) -> tuple[TableName, ...]:
        return ("edges", "held-out") if self.held_out else ("edges",)

    @property
    def feature_bytes(self) -> int:
        """The size of the nodes' features in memory."""
        if self.tables:
            return sum(sum(table.rows) * table.width for table in self.tables) * VALUE_BYTES[self.dtype]
        return self.nodes * self.node_features.width * VALUE_BYTES[self.dtype]

    @property
    def decoded_bytes(self) -> int:
        """The size of the store in the host cache: its features, its CSR and its history."""
        per_edge = 8 if self.weighted else 4
        if self.edge_features:
            per_edge += self.edge_features.width * VALUE_BYTES[self.dtype]
        size = self.feature_bytes + 16 * self.nodes + self.edges * per_edge
        if self.is_relational:
            size += HISTORY_BYTES_PER_NODE * self.nodes
            size += (HISTORY_BYTES_PER_LINK + 4 * self.link_width) * sum(self.history)
        return size

    def with_fingerprint(self) -> "Manifest":
        """Return this manifest with its fingerprint set. A plain graph keeps the fingerprint of version 1."""
        left_out = {"fingerprint", "source", "notes", "generated", "partitioner", "reading", "retired"}
        left_out |= {"inputs", "overlap", "mirrored"}
        if not self.segments:
            left_out |= {"segments", "revisions"}
        if not self.is_relational:
            left_out |= {"tables", "relations", "history", "time"}
        content = self.model_dump(mode="json", exclude=left_out)
        return self.model_copy(update={"fingerprint": digest(content)})


def trained_node_types(manifest: Manifest) -> list[int]:
    """Return the node types for which pretraining trains an encoder.

    Tables without a key are left out, because their rows are mostly events, which tasks seldom ask about.
    """
    return [number for number, table in enumerate(manifest.tables) if table.key] or list(
        range(len(manifest.tables) or 1)
    )
