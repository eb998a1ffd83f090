"""What every kind of input is turned into before it becomes a store: slices in the scratch space, and a StagedGraph.

Nodes are numbered from 0 in the input's order. The slices are Arrow tables:

    node slices   `node`, and any of `id`, `kind`, `label_J` and `x_K`, the features from column K on. Several slices
                  may hold different columns of one node.
    edge slices   `src`, `dst`, and all or none with `weight`, `x` and `label_J`; `held` marks edges to hold out.
    GRAPHS        in a collection, one row per graph: `graph`, and maybe `group` and `label_J`.
    MEMBERSHIP    in a collection, an int32 array with each node's row in GRAPHS.

In a typed or timed graph, nodes also have `time` and `hash`, and edges `time` and the even `edge_type` of their
relation. With `tables`, the nodes are numbered kind by kind, and have their columns as the list `x`.

The nodes of `tables` and the edges of a timed list have their identity as `row`. Those nodes and any edges may have
`seen`, which marks the rows of a file that the store has taken in before.
"""

from typing import Any, Literal

from pydantic import Field

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace, LabelColumn, Level
from distgp.formats.schema import NodeTable, Relation
from distgp.ingest.taken import InputFile
from distgp.tables.limits import MAX_FEATURES, MAX_NODES

GRAPHS = "staged/graphs"
MEMBERSHIP = "staged/membership"
Dtype = Literal["float32", "float16"]
Labels = dict[Level, list[LabelColumn]]


class StagedGraph(Config):
    source: str
    nodes: int
    #: Rows of the edge slices.
    edges: int
    graphs: int = 0
    node_slices: list[str]
    edge_slices: list[str]
    #: None asks for degree features.
    node_features: FeatureSpace | None = None
    edge_features: FeatureSpace | None = None
    labels: Labels = Field(default_factory=dict)
    directed: bool = False
    weighted: bool = False
    grouped: bool = False
    generated: bool = False
    kinds: list[str] | None = None
    notes: list[str] = Field(default_factory=list)
    #: Each with all its rows as one part's.
    tables: list[NodeTable] = Field(default_factory=list)
    relations: list[Relation] = Field(default_factory=list)
    #: None without times; else whether they are dates.
    dated: bool | None = None
    reading: dict[str, Any] | None = None
    #: The files whose rows would count twice if they were applied again, or else the hash of an object in memory.
    files: list[InputFile] = Field(default_factory=list)
    content: str | None = None
    #: As in the manifest. It is known once the edges are routed.
    mirrored: bool | None = None

    #: For an append. The nodes from this one on are only named, and have no features of their own.
    described: int | None = None
    #: The table of the store's rows that are linked to, whose `node` column continues the staged numbers.
    linked_rows: str | None = None
    #: Whether the input has all the columns that the identities of the store's rows cover.
    has_identities: bool = True
    #: Whether a collection's ids only count its nodes, and its graphs.
    numbered_nodes: bool = False
    numbered_graphs: bool = False

    @property
    def inputs(self) -> list[str]:
        """The hashes by which a store knows this input if it comes again."""
        return [self.content] if self.content else [file.content for file in self.files]

    @property
    def is_relational(self) -> bool:
        return bool(self.tables or self.relations)

    def label_names(self, level: Level) -> list[str]:
        return [f"label_{index}" for index in range(len(self.labels.get(level, [])))]


class StoreOptions(Config):
    """The user's wishes for the store, whatever the input."""

    parts: int | None = None
    partitioner: Literal["stream", "metis"] = "stream"
    dtype: Dtype = "float32"
    #: The fraction of edges to hold out.
    hold_out: float = 0.0
    seed: int = 0


def check_size(source: str, nodes: int, width: int) -> None:
    if not 0 < nodes <= MAX_NODES:
        raise InputError(f"{source}: has {nodes:,} nodes, but a store takes from 1 to {MAX_NODES:,}.")
    if width > MAX_FEATURES:
        raise InputError(f"{source}: has {width:,} features, more than the limit of {MAX_FEATURES:,}. Reduce them.")
