"""Many tasks' graphs, laid out once so that each step sends them through a frozen encoder under new prompts.

Three things keep a step cheap, and none changes its result:

- A prompt acts on a stored node in the same way in all graphs of a task, so each task holds each node once.
- Tokens send to nodes and never receive from them, so all of a task's copies of its tokens are equal. One stands for
  them, and nothing can pass through it from one graph to another.
- Rows are ordered by their distance from those that are read out. Each layer computes only the first so many.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from distgp.nn.encoder import Encoder
from distgp.nn.sparse import aggregate, row_sum
from distgp.sampling.batches import Block, DegreeInfo, GraphBatch, SparsityPattern, TreeBatch
from distgp.sampling.segments import to_ptr
from distgp.store.feature_store import FeatureStore

#: From the [graphs, 1 or 2, width] embeddings of an item's own nodes to its vector.
Readout = Callable[[Tensor], Tensor]


class PromptedGraphs:
    """Graph g belongs to `task[g]`, and each of the `tasks` has `tokens` extra nodes with room for every edge.

    A whole graph, or any graph without a `readout`, is read as the mean of its nodes and its tokens.
    """

    def __init__(
        self,
        encoder: Encoder,
        rows: FeatureStore,
        graphs: GraphBatch,
        task: Tensor,
        tasks: int,
        tokens: int,
        readout: Readout | None,
    ) -> None:
        self.encoder = encoder
        self.readout = None if graphs.roots is None else readout
        self.task, self._tasks, self._tokens, self._first = task, tasks, tokens, tasks * tokens
        self._given = rows, graphs
        depth = self._depths(graphs)
        order = depth.argsort(stable=True)[: int((depth <= encoder.config.layers).sum())]
        #: The rows that each layer computes.
        self._targets = [self._first + int((depth < far).sum()) for far in range(encoder.config.layers, 0, -1)]
        place = torch.full_like(depth, -1).index_copy(0, order, self._first + self._range(len(order), order))
        owner = task[graphs.graph[order]]
        self._gather_features(rows, graphs.nodes[order], owner)
        self._lay_edges(graphs, order, place, owner)
        if graphs.roots is not None and self.readout:
            self._roots = place[graphs.roots]
        else:
            members = torch.cat([place, self._tokens_of(task)])
            graph = torch.cat([graphs.graph, self._range(len(task), task).repeat_interleave(tokens)])
            self._pool = SparsityPattern.from_edges(members, graph, self._targets[-1], len(task))[0]

    @staticmethod
    def _range(count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def _tokens_of(self, task: Tensor) -> Tensor:
        """The rows of these tasks' tokens, one task after another."""
        return (task[:, None] * self._tokens + self._range(self._tokens, task)).flatten()

    def _depths(self, graphs: GraphBatch) -> Tensor:
        """Each row's hops from one that is read out, counted up to one more than the encoder reaches."""
        if graphs.roots is None or self.readout is None:
            return torch.zeros_like(graphs.nodes)
        layers, pattern = self.encoder.config.layers, graphs.block.pattern
        depth = torch.full_like(graphs.nodes, layers + 1).index_fill(0, graphs.roots.flatten(), 0)
        for hop in range(layers):
            reached = pattern.col[depth[pattern.row] == hop]
            depth[reached] = depth[reached].clamp(max=hop + 1)
        return depth

    def _gather_features(self, rows: FeatureStore, nodes: Tensor, owner: Tensor) -> None:
        size = int(nodes.max()) + 1
        sites, site = (owner * size + nodes).unique(return_inverse=True)
        counts = torch.bincount(sites // size, minlength=self._tasks)
        #: [tasks, nodes, width] the features of each task's distinct nodes, and which of them are not padding.
        self.mask = self._range(int(counts.max()), nodes) < counts[:, None]
        distinct, index = (sites % size).unique(return_inverse=True)
        table = rows.take(distinct).to(next(self.encoder.parameters()).dtype)
        self.x = table.new_zeros(*self.mask.shape, rows.width)
        self.x[self.mask] = table[index]
        self._site = site + owner * self.mask.shape[1] - to_ptr(counts)[owner]

    def _lay_edges(self, graphs: GraphBatch, order: Tensor, place: Tensor, owner: Tensor) -> None:
        """Edges among tokens, stored edges, then edges from tokens to nodes; and the order that sorts by target."""
        block, first, count = graphs.block, self._first, self._targets[0]
        row, col = block.pattern.row, block.pattern.col
        weight = self.x.new_ones(len(col)) if block.weight is None else block.weight.to(self.x.dtype)
        loop = weight.new_full(place.shape, -1).index_copy(0, row[row == col], weight[row == col])
        self._loop = torch.cat([weight.new_full((first,), -1), loop[order]])
        self._strength = row_sum(weight, block.pattern)[order]
        used = ((place >= 0) & (place < count))[row].nonzero()[:, 0]
        self._weight, targets = weight[used], self._range(count, place)
        among = self._tokens_of(self._range(self._tasks, place).repeat_interleave(self._tokens))
        sources = torch.cat([among, place[col[used]], self._tokens_of(owner[: count - first])])
        receivers = targets.repeat_interleave(self._tokens)
        receivers = torch.cat([receivers[: len(among)], place[row[used]], receivers[len(among) :]])
        whole, self._order = SparsityPattern.from_edges(sources, receivers, first + len(order), count)
        self._attr = None
        if block.attr is not None and self.encoder.edge_width:  # the tokens' edges have zeros for features
            padding = (0, 0, len(among), (count - first) * self._tokens)
            self._attr = torch.nn.functional.pad(block.attr[used].to(self.x.dtype), padding)[self._order]
        # The first layer reads from a table of the tokens and `x`; each later one from the rows of the one before.
        in_table = torch.cat([targets[:first], first + self._site])
        self._own, self._sources = in_table[:count], whole.col
        self._patterns = [SparsityPattern(whole.ptr, in_table[whole.col], first + self.mask.numel())] + [
            SparsityPattern(whole.ptr[: now + 1], whole.col[: int(whole.ptr[now])], before)
            for before, now in zip(self._targets, self._targets[1:], strict=False)
        ]

    def _blocks(self, weight: Tensor, strength: Tensor) -> list[Block]:
        blocks = []
        for depth, pattern in enumerate(self._patterns):
            edges, targets = len(pattern.col), self._range(pattern.targets, weight)
            around = DegreeInfo(None, targets, self._sources[:edges], strength, self._loop)
            attr = None if self._attr is None else self._attr[:edges]
            blocks.append(Block(pattern, weight[:edges], attr, None if depth else self._own, around))
        return blocks

    @cached_property
    def _plain_blocks(self) -> list[Block]:
        return self._blocks(self._weight[self._order], self._strength)

    @cached_property
    def unprompted(self) -> Tensor:
        """[graphs, width] with no prompt at all."""
        if self._tokens:
            return PromptedGraphs(self.encoder, *self._given, self.task, self._tasks, 0, self.readout).unprompted
        return self.encode(self.x)

    def encode(self, x: Tensor) -> Tensor:
        """[graphs, width], where there are no tokens and `x` takes the place of `self.x`."""
        return self._read_out(x.flatten(0, 1), self._plain_blocks)

    def encode_linked(self, tokens: Tensor, structure: Tensor, links: Tensor) -> Tensor:
        """[graphs, width], from [tasks, T, width] tokens, the [tasks, T, T] weights of the edges among them, and the
        [tasks, nodes, T] weights of their edges to the nodes of `self.x`."""
        links = links.flatten(0, 1)
        computed = links.index_select(0, self._site[: self._targets[0] - self._first])
        weight = torch.cat([structure.flatten(), self._weight, computed.flatten()]).index_select(0, self._order)
        strength = torch.cat([structure.sum(2).flatten(), self._strength + links.sum(1).index_select(0, self._site)])
        return self._read_out(torch.cat([tokens.flatten(0, 1), self.x.flatten(0, 1)]), self._blocks(weight, strength))

    def _read_out(self, table: Tensor, blocks: list[Block]) -> Tensor:
        h = self.encoder(TreeBatch(table, blocks, self._range(self._targets[-1], table)))
        if self.readout is None:
            return aggregate(h, None, self._pool) / self._pool.ptr.diff()[:, None]
        return self.readout(h.index_select(0, self._roots.flatten()).unflatten(0, self._roots.shape))
