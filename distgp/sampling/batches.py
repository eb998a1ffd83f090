"""The two batch types, and the blocks of edges that an encoder's layers see in both."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from distgp.store.graph_store import select_optional, to_rows


def widened(rows: Tensor) -> Tensor:
    """Return rows of a 16-bit table in float32. Under autocast, bfloat16 rows stay as they are."""
    if rows.dtype == torch.bfloat16 and torch.is_autocast_enabled(rows.device.type):
        return rows
    return rows.float() if rows.dtype in (torch.float16, torch.bfloat16) else rows


@dataclass(frozen=True, eq=False)
class SparsityPattern:
    """A sparse [targets, sources] matrix without values, in CSR form."""

    ptr: Tensor
    col: Tensor
    sources: int

    @property
    def targets(self) -> int:
        return len(self.ptr) - 1

    @cached_property
    def row(self) -> Tensor:
        return to_rows(self.ptr, len(self.col))

    @cached_property
    def transposed(self) -> tuple["SparsityPattern", Tensor]:
        """The transposed pattern, and the position that each of its edges has in this one."""
        return SparsityPattern.from_edges(self.row, self.col, self.targets, self.sources)

    @staticmethod
    def from_edges(src: Tensor, dst: Tensor, sources: int, targets: int) -> tuple["SparsityPattern", Tensor]:
        """Return the pattern of an edge list in any order, and the permutation that sorted its edges."""
        ordered, order = dst.sort(stable=True)
        ptr = torch.searchsorted(ordered, torch.arange(targets + 1, device=dst.device))
        return SparsityPattern(ptr, src.index_select(0, order), sources), order


@dataclass(frozen=True, eq=False)
class DegreeInfo:
    """The true degrees around a block that holds only some of a graph's edges."""

    #: [targets] each true degree divided by the sampled one, which makes a sampled sum unbiased.
    scale: Tensor | None
    #: The node id of each target, and of each edge's source.
    target_nodes: Tensor
    source_nodes: Tensor
    #: `GraphStore.strength` and `GraphStore.loop`, indexed by node id.
    strength: Tensor
    loop: Tensor
    #: The share of the graph's edges that an augmentation has left.
    kept: float = 1.0

    def gathered(self) -> "DegreeInfo":
        """Return a copy that holds only the block's own entries of the whole graph's arrays."""
        nodes, index = torch.cat([self.target_nodes, self.source_nodes]).unique(return_inverse=True)
        targets = len(self.target_nodes)
        return DegreeInfo(
            self.scale, index[:targets], index[targets:], self.strength[nodes], self.loop[nodes], self.kept
        )


@dataclass(frozen=True, eq=False)
class Block:
    """The edges along which one layer sends messages from a table of source rows to its targets."""

    pattern: SparsityPattern
    #: [edges] weights, which receive gradients. An edge of weight 0 counts as absent.
    weight: Tensor | None = None
    #: [edges, width] edge features.
    attr: Tensor | None = None
    #: [targets] each target's own row in the table. It is None if the targets are the table's first rows.
    own: Tensor | None = None
    #: The degrees in the rest of the graph. It is None if the block is a whole graph.
    surroundings: DegreeInfo | None = None
    #: What layers have worked out from this block, such as normalised weights.
    memo: dict[str, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def from_edges(nodes: int, edge_index: Tensor, weight: Tensor | None, attr: Tensor | None) -> "Block":
        """Return the block of a whole graph that is given in PyG's form."""
        if edge_index.numel() and (edge_index.min() < 0 or edge_index.max() >= nodes):
            raise IndexError(f"edge_index must hold row numbers of x, which has {nodes} rows")
        pattern, order = SparsityPattern.from_edges(edge_index[0].long(), edge_index[1].long(), nodes, nodes)
        return Block(pattern, select_optional(weight, order), select_optional(attr, order))

    def own_rows(self, table: Tensor) -> Tensor:
        """Return the [targets, width] rows of the table that belong to the targets themselves."""
        return widened(table[: self.pattern.targets] if self.own is None else table.index_select(0, self.own))

    def compacted(self, table: Tensor) -> tuple["Block", Tensor]:
        """Return this block and its table, reduced to the rows that the block uses."""
        if self.own is None:
            return self, table
        rows, index = torch.cat([self.own, self.pattern.col]).unique(return_inverse=True)
        pattern = SparsityPattern(self.pattern.ptr, index[len(self.own) :], len(rows))
        block = dataclasses.replace(self, pattern=pattern, own=index[: len(self.own)])
        return block, widened(table.index_select(0, rows))


@dataclass(frozen=True, eq=False)
class TreeBatch:
    """A batch of computation trees, with one block for each layer.

    Each block's targets are the rows that the next block reads, and the last block's targets are the roots.
    """

    #: The first block's table. Unless the batch is compact it is the whole feature array: do not transform it.
    x: Tensor
    blocks: Sequence[Block]
    #: For each requested root, its row among the last block's targets.
    roots: Tensor
    #: In a compact batch, the node of each row of `x`.
    nodes: Tensor | None = None
    #: If set, the first layer's exact `mix` for each row of `x`. That layer then has no block.
    mixed: Tensor | None = None

    @property
    def root_places(self) -> Tensor:
        """Each root's row of `x`."""
        own = self.blocks[0].own if self.blocks else None
        return self.roots if own is None else own.index_select(0, self.roots)

    def root_rows(self) -> Tensor:
        """Return the roots' own [roots, width] features."""
        return widened(self.x.index_select(0, self.root_places))

    def with_features(self, x: Tensor) -> "TreeBatch":
        if self.mixed is not None:
            raise ValueError("an exact first layer cannot see changed features: sample these trees with compact=True")
        return dataclasses.replace(self, x=x)


@dataclass(frozen=True, eq=False)
class GraphBatch:
    """Disjoint graphs: induced subgraphs, or whole small ones. Graph g has the rows `ptr[g]:ptr[g + 1]`."""

    x: Tensor
    block: Block
    ptr: Tensor
    #: The stored node behind each row.
    nodes: Tensor
    #: For ego subgraphs, [graphs, 1 or 2] rows of the node or pair at the centre.
    roots: Tensor | None = None

    @property
    def graphs(self) -> int:
        return len(self.ptr) - 1

    @cached_property
    def graph(self) -> Tensor:
        """The graph of each row."""
        return to_rows(self.ptr, len(self.x))

    def with_features(self, x: Tensor) -> "GraphBatch":
        return dataclasses.replace(self, x=x)

    def with_weights(self, factor: Tensor) -> "GraphBatch":
        """Return the batch with each edge's weight multiplied by `factor`, given in the order of `block.pattern`."""
        weight = factor if self.block.weight is None else factor * self.block.weight
        return dataclasses.replace(self, block=dataclasses.replace(self.block, weight=weight))


def map_tensors(value: Any, function: Callable[[Tensor], Tensor], before: Callable[[Any], Any] | None = None) -> Any:
    """Return a copy of `value` with `function` applied to every tensor in its dataclasses, tuples, lists and dicts.

    If `before` is given, each of those containers is first replaced by `before(container)`.
    """
    if isinstance(value, Tensor):
        return function(value)
    value = before(value) if before else value
    visit = partial(map_tensors, function=function, before=before)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: visit(getattr(value, name)) for name in names})
    if isinstance(value, dict):
        return {name: visit(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))  # a named tuple has `_make`
        return rebuild(map(visit, value))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with all its tensors on `device`. Copies to a GPU use pinned memory, so the host need not wait."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    def without_whole_graph(part: Any) -> Any:
        return part.gathered() if isinstance(part, DegreeInfo) and part.strength.device.type != device.type else part

    return map_tensors(value, move, without_whole_graph)
