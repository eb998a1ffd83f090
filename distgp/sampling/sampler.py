"""Draw batches of trees, subgraphs and whole graphs, and neighbours and non-neighbours of nodes."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern, TreeBatch, to_device
from distgp.sampling.gpu import GpuFeatureStore
from distgp.sampling.graph import Graph
from distgp.sampling.trees import (
    EdgeFilter,
    NodeSamplerInput,
    TreeSamplerOutput,
    as_columns,
    can_pad,
    sample_padded_trees,
    sample_trees,
)
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import (
    GraphStore,
    HopInput,
    Neighbours,
    SamplerBackend,
    check_ids,
    locate,
    to_ptr,
    to_rows,
)

T = TypeVar("T")


class EgoSamplerOutput(NamedTuple):
    """The nodes of ego subgraphs. Ego g has `nodes[ptr[g]:ptr[g + 1]]`, ascending and with its seeds among them."""

    nodes: Tensor
    ptr: Tensor


def sample_egos(store: GraphStore, seeds: NodeSamplerInput) -> EgoSamplerOutput:
    """Return the nodes that neighbour sampling reaches from each seed node or pair."""
    size = len(store.degree)
    check_ids(seeds.nodes, 0, size)
    offsets = torch.arange(len(seeds.nodes) + 1, device=seeds.nodes.device) * size
    # A member is one number, ego · size + node, so that one sort serves all egos.
    members = frontier = (offsets[:-1, None] + as_columns(seeds.nodes)).unique()
    for hop, fanout in enumerate(seeds.fanout):
        nodes = frontier % size
        found = store.sample(HopInput(nodes, fanout, keys.subkey(seeds.key, hop), seeds.backend))
        reached = (frontier - nodes)[found.rows()] + found.col
        if hop + 1 < len(seeds.fanout):
            _, known = locate(reached, members)
            frontier = reached[~known].unique()
        members = torch.cat([members, reached]).unique()
    return EgoSamplerOutput(members % size, torch.searchsorted(members, offsets))


@dataclass
class Sampler:
    """Makes batches for an encoder. It takes ids on `graph.device`, and returns batches on `device`."""

    graph: Graph
    #: The encoder's input: the store's features after the model's feature map.
    x: FeatureStore
    #: Neighbours per hop, one entry per encoder layer.
    fanout: Sequence[int]
    device: torch.device
    #: Tuning always uses the keyed sampler, so that an item's answer never depends on its batch.
    backend: SamplerBackend = "keyed"
    #: The time spent getting feature rows so far.
    fetch_seconds: float = 0.0
    #: If set, batches take the rows of `x` from here, where some are already on `device`.
    hot_rows: FeatureStore | None = None
    #: If set, each node's exact first-layer sum over its neighbours. Plain `trees` then skip their widest hop.
    mixed: FeatureStore | None = None

    @property
    def is_padded(self) -> bool:
        """Whether trees have one shape, and those of many steps can be drawn at once."""
        return can_pad(self.graph.topology, self.fanout)

    def _load_rows(self) -> FeatureStore:
        """Return the array that batches read. If the graph is on a GPU, the array is loaded there first."""
        if isinstance(self.x, GpuFeatureStore):
            self.x.load()
        return self.hot_rows or self.x

    def _seeds(self, nodes: Tensor, key: int, fanout: Sequence[int] | None) -> NodeSamplerInput:
        return NodeSamplerInput(nodes, self.fanout if fanout is None else fanout, key, self.backend)

    def tree(
        self, roots: Tensor, key: int, edges: EdgeFilter | None = None, fanout: Sequence[int] | None = None
    ) -> TreeSamplerOutput:
        """Sample the trees of [n] roots without features, so that `attach` can join them once or several times."""
        return sample_trees(self.graph.topology, self._seeds(roots, key, fanout), edges)

    def trees_of_steps(
        self, roots: Tensor, key: keys.Key, edges: EdgeFilter | None = None
    ) -> Iterator[TreeSamplerOutput]:
        """Sample the trees of [steps, n] roots with one key for each step, all at once. It requires `is_padded`."""
        return sample_padded_trees(self.graph.topology, roots, self.fanout, key, edges)

    def rows(self, nodes: Tensor) -> Tensor:
        """Return the [nodes, width] input features of these nodes."""
        return self._fetch(lambda: self._load_rows().take(nodes))

    def attach(self, tree: TreeSamplerOutput, compact: bool = False) -> TreeBatch:
        """Join the input features to sampled trees. A `compact` batch gets its own copy of the rows that it uses."""
        return self._fetch(lambda: tree.attach(self._load_rows(), compact or self._copies_batches))

    def trees(self, roots: Tensor, key: int, edges: EdgeFilter | None = None, compact: bool = False) -> TreeBatch:
        """Sample the roots' computation trees, with their features.

        Args:
            roots: [n] node ids.
            key: The source of randomness, such as `draw.key("trees")`.
            edges: A filter for the edges, if some are to be left out.
            compact: Whether the batch gets its own copy of the feature rows, which may then be changed.

        Returns:
            A batch that an encoder maps to [n, width] embeddings.
        """
        if self.mixed is None or edges or compact:
            return self.attach(self.tree(roots, key, edges), compact)
        if len(self.fanout) > 1:
            batch = self.tree(roots, key, fanout=self.fanout[:-1]).attach(self._load_rows(), compact=True)
        else:
            batch = TreeBatch(self._load_rows().take(roots), [], torch.arange(len(roots), device=roots.device), roots)
        mixed = self.mixed
        if isinstance(mixed, GpuFeatureStore):
            mixed.load()
        return self._fetch(lambda: dataclasses.replace(batch, mixed=mixed.take(cast(Tensor, batch.nodes))))

    def ego_nodes(self, centres: Tensor, key: int, fanout: Sequence[int] | None = None) -> EgoSamplerOutput:
        """Return the nodes of the subgraphs that `egos` would sample, without their edges and features."""
        return sample_egos(self.graph.topology, self._seeds(centres, key, fanout))

    def egos(self, centres: Tensor, key: int, fanout: Sequence[int] | None = None) -> GraphBatch:
        """Sample induced subgraphs around [n] nodes or [n, 2] pairs. A pair's own edge is left out of its subgraph."""
        return self.subgraphs(*self.ego_nodes(centres, key, fanout), centres)

    def subgraphs(self, nodes: Tensor, ptr: Tensor, centres: Tensor | None = None) -> GraphBatch:
        """Return the subgraphs induced by the groups `nodes[ptr[g]:ptr[g + 1]]`.

        A group's nodes must be distinct and ascending, and must include its `centres`, if those are given.
        """
        found = self.graph.topology.induce(nodes, ptr)
        if centres is None:
            return self._graph_batch(found, nodes, ptr, None)
        group = to_rows(ptr, len(nodes))
        offsets = torch.arange(len(centres), device=nodes.device)[:, None] * self.graph.nodes
        roots = torch.searchsorted(group * self.graph.nodes + nodes, offsets + as_columns(centres))
        if roots.shape[1] == 2:
            row = found.rows()
            one, other = roots[group[row]].unbind(1)
            between = ((row == one) & (found.col == other)) | ((row == other) & (found.col == one))
            found = found.select(~between)
        return self._graph_batch(found, nodes, ptr, roots)

    def graphs(self, graphs: Tensor) -> GraphBatch:
        """Return these whole graphs of a collection as a batch."""
        nodes, ptr = self.graph.members(graphs)
        found = self.graph.topology.neighbours(nodes)
        shift = torch.arange(len(nodes), device=nodes.device) - nodes
        return self._graph_batch(dataclasses.replace(found, col=found.col + shift[found.rows()]), nodes, ptr, None)

    def _graph_batch(self, found: Neighbours, nodes: Tensor, ptr: Tensor, roots: Tensor | None) -> GraphBatch:
        block = Block(SparsityPattern(found.ptr, found.col, len(nodes)), found.weight, found.attr)
        return self._fetch(lambda: GraphBatch(self._load_rows().take(nodes), block, ptr, nodes, roots))

    @property
    def _copies_batches(self) -> bool:
        return self.device.type != self.graph.device.type

    def deliver(self, batch: T) -> T:
        """Return `batch` with all its tensors on `device`."""
        return to_device(batch, self.device) if self._copies_batches else batch

    def _fetch(self, with_features: Callable[[], T]) -> T:
        start = time.perf_counter()
        batch = self.deliver(with_features())
        self.fetch_seconds += time.perf_counter() - start
        return batch


def draw_linked(graph: Graph, nodes: Tensor, key: keys.Key) -> Tensor:
    """Draw a uniform neighbour of each node, other than the node itself, or -1 if it has none.

    Only a graph that can be padded takes [steps, n] nodes with a key for each step.
    """
    pair_key = keys.derived(key, "two")  # at most one of two neighbours is the node itself
    if graph.topology.max_padded_fanout:
        pair = graph.topology.padded(nodes, 2, pair_key)
        first, second = (pair.real & (pair.col != nodes[..., None])).unbind(-1)
        take_first = first & (~second | (keys.bits(key, nodes) % 2 == 0))
        return torch.where(take_first, pair.col[..., 0], torch.where(second, pair.col[..., 1], -1))
    found = graph.topology.neighbours(nodes, 2, int(pair_key))
    found = found.select(found.col != nodes[found.rows()])
    counts = found.ptr.diff()
    chosen = found.ptr[:-1] + keys.bits(key, nodes) % counts.clamp(min=1)
    return torch.where(counts > 0, torch.nn.functional.pad(found.col, (0, 1))[chosen], -1)


def draw_unlinked(graph: Graph, nodes: Tensor, key: int, draws: Tensor | None = None) -> Tensor:
    """Draw for each node a uniform other node of its graph that is not its neighbour, or -1 if there is none.

    Equal nodes get equal answers, unless `draws` numbers them differently.
    """
    member = torch.searchsorted(graph.graph_ptr, nodes, right=True) - 1
    first = graph.graph_ptr[member]
    size = graph.graph_ptr[member + 1] - first
    draws = nodes if draws is None else draws
    drawn = first + keys.bits(key, draws) % size
    redo = ((drawn == nodes) | graph.topology.has_edges(drawn, nodes)).nonzero().flatten()
    if len(redo):
        noise = keys.bits(keys.subkey(key, "again"), draws[redo])
        drawn[redo] = _draw_exactly(graph, nodes[redo], first[redo], size[redo], noise)
    return drawn


def _draw_exactly(graph: Graph, nodes: Tensor, first: Tensor, size: Tensor, noise: Tensor) -> Tensor:
    """Draw an allowed node without rejection. The r-th lies r places in, plus one for each forbidden node before it."""
    found = graph.topology.neighbours(nodes)
    everyone = torch.arange(len(nodes), device=nodes.device)
    forbidden = torch.cat([found.rows() * graph.nodes + found.col, everyone * graph.nodes + nodes]).unique()
    row = forbidden // graph.nodes
    node = forbidden % graph.nodes
    counts = row.bincount(minlength=len(nodes))
    allowed = size - counts
    rank = noise % allowed.clamp(min=1)
    allowed_before = node - first[row] - (torch.arange(len(row), device=row.device) - to_ptr(counts)[row])
    skipped = row[allowed_before <= rank[row]].bincount(minlength=len(nodes))
    return torch.where(allowed > 0, first + rank + skipped, -1)
