"""Many tasks' graphs, prepared once so that each step sends them through a frozen encoder under new prompts.

Three things keep a step cheap, and none changes its result.

First, a prompt acts on a stored node in the same way in all graphs of a task, so each task holds each node once.

Second, tokens send to nodes and never receive from them, so all of a task's copies of its tokens are equal. One copy
stands for all, and nothing can pass through it from one graph to another.

Third, rows are ordered by their distance from the rows that are read out, so that each layer computes only a prefix.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from distgp.nn.encoder import Encoder
from distgp.nn.features import UNCHANGED, Normaliser
from distgp.nn.layers import Gcn
from distgp.ops.products import aggregate, inverse_root, row_sum
from distgp.sampling.backends import kernels
from distgp.sampling.batches import Block, DegreeInfo, GraphBatch, SparsityPattern, TreeBatch
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import to_ptr

#: Maps the [graphs, 1 or 2, width] embeddings of items' target nodes to their [graphs, width] vectors.
Readout = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class PromptedGraphs:
    """The graphs of several tasks' items. Graph g belongs to `task[g]`, and each task has `tokens` extra nodes.

    A whole graph, or any graph without a `readout`, is read by `pooling` its nodes and its tokens. The `normaliser`
    acts on that vector, or on the embeddings that a `readout` gets.
    """

    encoder: Encoder
    features: FeatureStore
    graphs: GraphBatch
    task: Tensor
    tasks: int
    tokens: int
    readout: Readout | None
    pooling: str = "mean"
    normaliser: Normaliser = UNCHANGED

    def __post_init__(self) -> None:
        graphs = self.graphs
        layers = self.encoder.config.layers
        #: The first node's row. All tasks' tokens come before it.
        self._first = self.tasks * self.tokens
        self._roots = graphs.roots if self.readout else None
        hops = self._hops()
        order = hops.argsort(stable=True)[: int((hops <= layers).sum())]
        #: How many rows each layer computes.
        self._targets = [self._first + int((hops < limit).sum()) for limit in range(layers, 0, -1)]
        new_row = torch.full_like(hops, -1).index_copy(0, order, self._first + self._arange(len(order)))
        node_task = self.task[graphs.graph[order]]
        self._gather_features(graphs.nodes[order], node_task)
        self._shortcut = None
        if self.tokens and self._roots is None and self.pooling == "mean" and can_pool(self.encoder, self.x):
            self._shortcut = PooledGcn(self.encoder, graphs, self.task, self.x.flatten(0, 1), self._x_row)
            return
        self._build_edges(order, new_row, node_task)
        if self._roots is not None:
            self._roots = new_row[self._roots]
        else:
            rows = torch.cat([new_row, self._token_rows(self.task)])
            graph = torch.cat([graphs.graph, self._arange(graphs.graphs).repeat_interleave(self.tokens)])
            self._pool = SparsityPattern.from_edges(rows, graph, self._targets[-1], graphs.graphs)[0]

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.task.device)

    def _token_rows(self, task: Tensor) -> Tensor:
        """Return the rows of these tasks' tokens, one task after another."""
        return (task[:, None] * self.tokens + self._arange(self.tokens)).flatten()

    def _hops(self) -> Tensor:
        """Return each row's distance from a row that is read out, counted up to one more than the encoder's layers."""
        if self._roots is None:
            return torch.zeros_like(self.graphs.nodes)
        layers = self.encoder.config.layers
        pattern = self.graphs.block.pattern
        hops = torch.full_like(self.graphs.nodes, layers + 1).index_fill(0, self._roots.flatten(), 0)
        for hop in range(layers):
            reached = pattern.col[hops[pattern.row] == hop]
            hops[reached] = hops[reached].clamp(max=hop + 1)
        return hops

    def _gather_features(self, nodes: Tensor, task: Tensor) -> None:
        size = int(nodes.max()) + 1
        pairs, pair_index = (task * size + nodes).unique(return_inverse=True)
        counts = torch.bincount(pairs // size, minlength=self.tasks)
        #: [tasks, nodes] which rows of `x` are not padding. `x` holds the features of each task's distinct nodes.
        self.mask = self._arange(int(counts.max())) < counts[:, None]
        distinct, index = (pairs % size).unique(return_inverse=True)
        table = self.features.take(distinct).to(next(self.encoder.parameters()).dtype)
        self.x = table.new_zeros(*self.mask.shape, self.features.width)
        self.x[self.mask] = table[index]
        self._x_row = pair_index + task * self.mask.shape[1] - to_ptr(counts)[task]

    def _build_edges(self, order: Tensor, new_row: Tensor, task: Tensor) -> None:
        """Build each layer's pattern, from the edges among tokens, the stored edges, and those from tokens to nodes."""
        block = self.graphs.block
        first = self._first
        count = self._targets[0]
        row, col = block.pattern.row, block.pattern.col
        weight = self.x.new_ones(len(col)) if block.weight is None else block.weight.to(self.x.dtype)
        loop = weight.new_full(new_row.shape, -1).index_copy(0, row[row == col], weight[row == col])
        self._loop = torch.cat([weight.new_full((first,), -1), loop[order]])
        self._strength = row_sum(weight, block.pattern)[order]
        used = ((new_row >= 0) & (new_row < count))[row].nonzero()[:, 0]
        self._weight = weight[used]
        among = self._token_rows(self._arange(self.tasks).repeat_interleave(self.tokens))
        src = torch.cat([among, new_row[col[used]], self._token_rows(task[: count - first])])
        dst = self._arange(count).repeat_interleave(self.tokens)
        dst = torch.cat([dst[: len(among)], new_row[row[used]], dst[len(among) :]])
        edges, self._edge_order = SparsityPattern.from_edges(src, dst, first + len(order), count)
        self._sources = edges.col
        self._attr = None
        if block.attr is not None and self.encoder.edge_width:  # the tokens' edges have zeros for features
            padding = (0, 0, len(among), (count - first) * self.tokens)
            self._attr = torch.nn.functional.pad(block.attr[used].to(self.x.dtype), padding)[self._edge_order]
        # The first layer reads from a table of the tokens and `x`; each later one from the rows of the one before.
        table_row = torch.cat([self._arange(first), first + self._x_row])
        self._own = table_row[:count]
        self._patterns = [SparsityPattern(edges.ptr, table_row[edges.col], first + self.mask.numel())]
        for sources, targets in pairwise(self._targets):
            ptr = edges.ptr[: targets + 1]
            self._patterns.append(SparsityPattern(ptr, edges.col[: int(ptr[-1])], sources))

    def _blocks(self, weight: Tensor, strength: Tensor) -> list[Block]:
        blocks = []
        for layer, pattern in enumerate(self._patterns):
            edges = len(pattern.col)
            degrees = DegreeInfo(None, self._arange(pattern.targets), self._sources[:edges], strength, self._loop)
            attr = None if self._attr is None else self._attr[:edges]
            blocks.append(Block(pattern, weight[:edges], attr, self._own if layer == 0 else None, degrees))
        return blocks

    @cached_property
    def _plain_blocks(self) -> list[Block]:
        return self._blocks(self._weight[self._edge_order], self._strength)

    @cached_property
    def unprompted(self) -> Tensor:
        """The graphs' [graphs, width] vectors without any prompt."""
        return replace(self, tokens=0).unprompted if self.tokens else self.encode(self.x)

    @property
    def stores_activations(self) -> bool:
        """Whether a step's backward pass needs a row for each node."""
        return self._shortcut is None

    def encode(self, x: Tensor) -> Tensor:
        """Return the [graphs, width] vectors with the features `x` in place of `self.x`. There must be no tokens."""
        return self._read_out(x.flatten(0, 1), self._plain_blocks)

    def encode_linked(self, tokens: Tensor, structure: Tensor, links: Tensor) -> Tensor:
        """Return the [graphs, width] vectors with each task's tokens linked into its graphs.

        Args:
            tokens: [tasks, T, width] the tokens' features.
            structure: [tasks, T, T] the weights of the edges among tokens.
            links: [tasks, nodes, T] the weights of the edges from tokens to the nodes of `self.x`.
        """
        if self._shortcut:
            return self.normaliser(self._shortcut(tokens, structure, links))
        links = links.flatten(0, 1)
        used = links.index_select(0, self._x_row[: self._targets[0] - self._first])
        weight = torch.cat([structure.flatten(), self._weight, used.flatten()]).index_select(0, self._edge_order)
        strength = torch.cat([structure.sum(2).flatten(), self._strength + links.sum(1).index_select(0, self._x_row)])
        return self._read_out(torch.cat([tokens.flatten(0, 1), self.x.flatten(0, 1)]), self._blocks(weight, strength))

    def _read_out(self, table: Tensor, blocks: list[Block]) -> Tensor:
        h = self.encoder(TreeBatch(table, blocks, self._arange(self._targets[-1])))
        if self.readout is None or self._roots is None:
            sums = aggregate(h, None, self._pool)
            return self.normaliser(sums if self.pooling == "sum" else sums / self._pool.ptr.diff()[:, None])
        targets = self.normaliser(h.index_select(0, self._roots.flatten()))
        return self.readout(targets.unflatten(0, self._roots.shape))


def can_pool(encoder: Encoder, x: Tensor) -> bool:
    """Return whether `PooledGcn` applies: to two GCN layers with only ReLU between them, and to `x` on a CPU."""
    config = encoder.config
    extras = (config.activate_last, config.concat, config.residual, config.relu_messages, encoder.edge_width)
    is_plain = (config.encoder, config.layers, config.norm, config.activation) == ("gcn", 2, "none", "relu")
    return is_plain and not any(extras) and kernels(x) is not None


def _with_loops(block: Block, dtype: torch.dtype) -> tuple[SparsityPattern, Tensor]:
    """Return the pattern of A + I, and its [edges] weights. Where a loop is stored, the added one has weight 0."""
    pattern = block.pattern
    nodes = torch.arange(pattern.targets, device=pattern.col.device)
    ptr = pattern.ptr + torch.arange(pattern.targets + 1, device=nodes.device)
    stored = torch.arange(len(pattern.col), device=nodes.device) + pattern.row
    added = ptr[1:] - 1
    col = nodes.new_empty(len(stored) + len(added)).index_copy_(0, stored, pattern.col).index_copy_(0, added, nodes)
    weight = torch.ones_like(col, dtype=dtype)
    weight[added] -= row_sum((pattern.col == pattern.row).to(dtype), pattern)
    if block.weight is not None:
        weight[stored] = block.weight.to(dtype)
    return SparsityPattern(ptr, col, pattern.sources), weight


class PooledGcn:
    """A faster route to the same vectors in All in One's own case: linked tokens, a two-layer GCN and mean pooling.

    With Â the normalised adjacency of a graph with its tokens, and n its number of nodes and tokens, the vector is

    W₂ · (Σ_j c_j h_j) / n + b₂, where h = ReLU(Â X W₁ + b₁) and c_j = Σ_i Â_ij.

    So the second layer runs once for each graph, and not for each node. X W₁ is computed once for all steps, and one
    compiled loop sums the nodes' h without storing them.
    """

    def __init__(self, encoder: Encoder, graphs: GraphBatch, task: Tensor, x: Tensor, x_row: Tensor) -> None:
        """Graph g belongs to `task[g]`. Node i has the features `x[x_row[i]]`, where x is [tasks · nodes, width]."""
        self._first, self._second = cast(list[Gcn], encoder.layers)
        self._task = task
        self._x_row = x_row
        self._table = self._first.linear(x)
        self._edges, self._weight = _with_loops(graphs.block, x.dtype)
        self._table_edges = SparsityPattern(self._edges.ptr, x_row[self._edges.col], len(x))
        self._strength = row_sum(self._weight, self._edges)
        self._members = SparsityPattern(graphs.ptr, torch.arange(len(x_row), device=x.device), len(x_row))

    def __call__(self, tokens: Tensor, structure: Tensor, links: Tensor) -> Tensor:
        """Return [graphs, width] vectors as `PromptedGraphs.encode_linked` does. No gradient reaches `links`."""
        edges = self._edges
        links = links.flatten(0, 1).index_select(0, self._x_row)
        # Â, in three parts: [edges] among nodes; [tasks, T, T] among tokens; and from tokens to nodes, which is
        # the product of [nodes, T] to_nodes and [tasks, T] token_norm.
        node_norm = inverse_root(self._strength + links.sum(1))
        token_norm = inverse_root(structure.sum(2) + 1)
        among_nodes = self._weight * node_norm.index_select(0, edges.row) * node_norm.index_select(0, edges.col)
        loops = torch.eye(tokens.shape[1], dtype=tokens.dtype, device=tokens.device)
        among_tokens = (structure + loops) * token_norm[:, :, None] * token_norm[:, None]
        to_nodes = links * node_norm[:, None]

        sent = self._first.linear(tokens)
        h_tokens = (among_tokens @ sent + self._first.bias).relu()
        c_tokens = aggregate(to_nodes, None, self._members) * token_norm[self._task] + among_tokens.sum(1)[self._task]
        sums = (c_tokens[:, None] @ h_tokens.index_select(0, self._task))[:, 0]
        scaled = (sent * token_norm[..., None]).index_select(0, self._task)
        sums = sums + self._pooled_nodes(among_nodes, to_nodes, scaled)
        counts = self._members.ptr.diff() + tokens.shape[1]
        return self._second.linear(sums / counts[:, None]) + self._second.bias

    def _pooled_nodes(self, among_nodes: Tensor, to_nodes: Tensor, sent: Tensor) -> Tensor:
        """Return the [graphs, hidden] sums Σ c_j h_j over the nodes, when the tokens send [graphs, T, hidden] rows.

        Under ReLU the sum is piecewise linear in `sent`, so its value and its slopes give derivatives of every order.
        """
        compiled = kernels(sent)
        assert compiled is not None
        edges = self._table_edges
        c_nodes = torch.zeros_like(self._strength).index_add_(0, self._edges.col, among_nodes)
        sums = sent.new_zeros(len(sent), sent.shape[2])
        slopes = torch.zeros_like(sent if sent.requires_grad else sent[:0])
        arrays = (self._table, edges.ptr, edges.col, among_nodes, self._first.bias, to_nodes, sent, c_nodes)
        compiled.pool_rectified(*(a.detach().contiguous().numpy() for a in (*arrays, self._members.ptr, sums, slopes)))
        return sums + (slopes * (sent - sent.detach())).sum(1) if sent.requires_grad else sums
