"""The store's format, version 1.

Internal node ids are dense, and contiguous per part. In a collection they are also contiguous per graph, graphs are
numbered in the same order, and no graph spans two parts. Row groups are small, so that readers can stream.

nodes/part-N.parquet, one row per node in internal order:
    id        int64 or string   as the user wrote it
    kind      string            only if `kinds` is set
    x         fixed_size_list<float32 or float16>
    label_J   int32 index into `classes`, or float64; null where unlabelled. One per entry of `labels["node"]`

edges/part-N.parquet, the edges into the part's nodes, sorted by (dst, src), no repeats. An undirected edge stands in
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
"""

from typing import ClassVar, Literal

from pydantic import Field, StrictInt, StrictStr

from distgp.config import Config, digest
from distgp.io.document import Document, Fingerprint

Level = Literal["node", "edge", "graph"]
TableName = Literal["nodes", "edges", "graphs", "held-out"]
#: A class label as the user wrote it.
Label = StrictInt | StrictStr
VALUE_BYTES = {"float32": 4, "float16": 2}


def part_file(table: TableName, part: int) -> str:
    return f"{table}/part-{part}.parquet"


class Part(Config):
    nodes: int
    edges: int
    graphs: int = 0
    #: Edges whose source lies in another part.
    cut: int = 0


class LabelColumn(Config):
    name: str
    #: The sorted classes, or None for a regression target.
    classes: list[Label] | None
    labelled: int


class FeatureSpace(Config):
    """What a feature vector means."""

    width: int
    origin: Literal["given", "degree", "text", "atoms"] = "given"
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
        """Whether both mean the same. Unnamed columns are taken on trust."""
        if self.names is None or other.names is None:
            return self.model_dump(exclude={"names"}) == other.model_dump(exclude={"names"})
        return self == other


class Manifest(Document):
    KIND: ClassVar[str] = "store"
    FILE: ClassVar[str] = "manifest.json"

    #: Of the content alone; see `sealed`.
    fingerprint: Fingerprint = "0" * 32
    #: For people: the input's name, and what `shard` took from it, merged or dropped.
    source: str = ""
    notes: list[str] = Field(default_factory=list)
    generated: bool = False
    partitioner: str = "stream"

    parts: list[Part]
    directed: bool = False
    weighted: bool = False
    grouped: bool = False
    held_out: int = 0
    #: The kinds of an edge's source and target, where equal ids of different kinds are different nodes.
    kinds: tuple[str, str] | None = None
    node_features: FeatureSpace
    edge_features: FeatureSpace | None = None
    dtype: Literal["float32", "float16"] = "float32"
    labels: dict[Level, list[LabelColumn]] = Field(default_factory=dict)

    @property
    def nodes(self) -> int:
        return sum(part.nodes for part in self.parts)

    @property
    def edges(self) -> int:
        """An undirected edge counts twice."""
        return sum(part.edges for part in self.parts)

    @property
    def graphs(self) -> int:
        """0 unless the store is a collection."""
        return sum(part.graphs for part in self.parts)

    @property
    def edge_tables(self) -> tuple[TableName, ...]:
        return ("edges", "held-out") if self.held_out else ("edges",)

    @property
    def feature_bytes(self) -> int:
        """The size of the nodes' features in memory."""
        return self.nodes * self.node_features.width * VALUE_BYTES[self.dtype]

    @property
    def decoded_bytes(self) -> int:
        """The size of the features and of the CSR, which has four 32-bit numbers for each node."""
        per_edge = 8 if self.weighted else 4
        if self.edge_features:
            per_edge += self.edge_features.width * VALUE_BYTES[self.dtype]
        return self.feature_bytes + 16 * self.nodes + self.edges * per_edge

    def sealed(self) -> "Manifest":
        """This manifest with its fingerprint set."""
        content = self.model_dump(mode="json", exclude={"fingerprint", "source", "notes", "generated", "partitioner"})
        return self.model_copy(update={"fingerprint": digest(content)})
