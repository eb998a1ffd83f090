"""All in One's own case, by a shorter route to the same vectors: linked tokens, a two-layer GCN and mean pooling.

With Â the normalised adjacency of a graph with its tokens, and n its nodes and tokens, the vector is

    W₂ · (Σ_j c_j h_j) / n + b₂,    where h = ReLU(Â X W₁ + b₁) and c_j = Σ_i Â_ij.

So the second layer runs once for each graph, and not for each node. X W₁ is computed once for all steps, and one
compiled loop sums the nodes' h without storing them. It runs on a CPU; the general route is its twin.
"""

from typing import cast

import torch
from torch import Tensor

from distgp.nn.encoder import Encoder
from distgp.nn.layers.convolutions import Gcn
from distgp.ops.sparse import aggregate, inverse_root, row_sum
from distgp.sampling.backends import kernels
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern


def can_pool(encoder: Encoder, x: Tensor) -> bool:
    """Whether it is two GCN layers with ReLU between them and nothing else, and the compiled loop can read `x`."""
    config = encoder.config
    extras = (config.activate_last, config.concat, config.residual, config.relu_messages, encoder.edge_width)
    is_plain = (config.encoder, config.layers, config.norm, config.activation) == ("gcn", 2, "none", "relu")
    return is_plain and not any(extras) and kernels(x) is not None


def _with_loops(block: Block, dtype: torch.dtype) -> tuple[SparsityPattern, Tensor]:
    """A + I, and its [edges] weights. A stored loop keeps its own weight, and the one that is added then has none."""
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
    """Graph g belongs to `task[g]`. Node i has the features `x[x_row[i]]`, from [tasks · nodes, width]."""

    def __init__(self, encoder: Encoder, graphs: GraphBatch, task: Tensor, x: Tensor, x_row: Tensor) -> None:
        self._first, self._second = cast(list[Gcn], encoder.layers)
        self._task = task
        self._x_row = x_row
        self._table = self._first.linear(x)
        self._edges, self._weight = _with_loops(graphs.block, x.dtype)
        self._table_edges = SparsityPattern(self._edges.ptr, x_row[self._edges.col], len(x))
        self._strength = row_sum(self._weight, self._edges)
        self._members = SparsityPattern(graphs.ptr, torch.arange(len(x_row), device=x.device), len(x_row))

    def __call__(self, tokens: Tensor, structure: Tensor, links: Tensor) -> Tensor:
        """[graphs, width], from the arguments of `PromptedGraphs.encode_linked`. No gradient reaches `links`."""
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
        """[graphs, hidden] Σ c_j h_j over the nodes, where each graph's tokens send [T, hidden] rows.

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
