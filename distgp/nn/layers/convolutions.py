"""Layers whose edge coefficients do not depend on the features: GCN, GraphSAGE and GIN."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from distgp.nn.config import EncoderConfig
from distgp.ops.products import Linear, linear
from distgp.ops.sparse import aggregate, gcn_weights, row_sum, sum_weights
from distgp.sampling.batches import Block, widened


class Layer(nn.Module, ABC):
    """One round of message passing. Subclasses take `(width_in, width_out, edge_width, config)`.

    It comes in two halves, so that inference can compute each node's `message` once for the whole graph.
    """

    #: Whether it passes messages over all hops by itself, so that an encoder has only one of it.
    is_whole_model = False

    def needs_whole_graph(self) -> bool:
        """Whether a node's output depends on more than the edges into it, so that inference cannot go span by span."""
        return False

    def message(self, x: Tensor) -> Tensor:
        """The row-wise part: what a node sends."""
        return x

    @abstractmethod
    def combine(self, own: Tensor, messages: Tensor, block: Block) -> Tensor:
        """The targets' outputs, from their own inputs and the table of messages that `block` indexes."""

    def forward(self, x: Tensor, block: Block) -> Tensor:
        block, x = block.compacted(x)
        return self.combine(block.own_rows(x), self.message(x), block)


class Convolution(Layer):
    """finish(W · mix(x)), where `mix` is a weighted sum of rows. W may therefore come first, where that is cheaper.

    With edge features, or under `relu_messages`, a neighbour sends ReLU(x_j + E e_ij) instead, as in GINE.
    """

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__()
        self.linear = Linear(width_in, width_out, bias=False)
        self.bias = nn.Parameter(torch.zeros(width_out))
        self.edge = nn.Linear(edge_width, width_in, bias=False) if edge_width else None
        self.rectified = config.relu_messages or edge_width > 0
        self.narrows = width_out < width_in and not self.rectified

    @abstractmethod
    def coefficients(self, block: Block, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
        """The [edges] weights of the mix (None for ones), and the [targets] weights of own rows (None for zeros)."""

    def finish(self, mixed: Tensor, x: Tensor, block: Block | None) -> Tensor:
        """The rest of the layer. The targets' inputs are `block.own_rows(x)`, or `x` itself without a block."""
        return mixed + self.bias

    def mix(self, table: Tensor, block: Block) -> Tensor:
        weight, diagonal = self.coefficients(block, self.bias.dtype)
        if self.edge is not None and block.attr is not None:
            sent = (table.index_select(0, block.pattern.col) + self.edge(block.attr)).relu()
            mixed = row_sum(sent if weight is None else sent * weight[:, None], block.pattern)
        elif self.rectified:
            used, rows = block.compacted(table)
            mixed = aggregate(rows.relu(), weight, used.pattern)
        else:
            mixed = aggregate(table, weight, block.pattern)
        return mixed if diagonal is None else torch.addcmul(mixed, diagonal[:, None], block.own_rows(table))

    def message(self, x: Tensor) -> Tensor:
        return self.linear(x) if self.narrows else x

    def combine(self, own: Tensor, messages: Tensor, block: Block) -> Tensor:
        mixed = self.mix(messages, block)
        return self.finish(mixed if self.narrows else self.linear(mixed), own, None)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        if block.surroundings is None:  # as many targets as sources, so let the narrower side travel
            return self.combine(x, self.message(x), block)
        if self.narrows and len(x) < block.pattern.targets:  # many targets share a few rows
            return self.finish(self.mix(self.linear(widened(x)), block), x, block)
        return self.finish(self.linear(self.mix(x, block)), x, block)


class Gcn(Convolution):
    """D^-½ Â D^-½ X W + b (Kipf and Welling, ICLR 2017)."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__(width_in, width_out, edge_width, config)
        nn.init.xavier_uniform_(self.linear.weight)

    def coefficients(self, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return gcn_weights(block, dtype)


class Sage(Convolution):
    """W₁ x_i + W₂ mean_j x_j + b (Hamilton, Ying and Leskovec, NeurIPS 2017). Edge weights make it a weighted mean."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__(width_in, width_out, edge_width, config)
        self.root = Linear(width_in, width_out, bias=False)

    def coefficients(self, block: Block, dtype: torch.dtype) -> tuple[Tensor, None]:
        pattern = block.pattern
        if block.weight is None:
            return pattern.ptr.diff().to(dtype).reciprocal().index_select(0, pattern.row), None
        total = row_sum(block.weight, pattern)
        return block.weight / torch.where(total > 0, total, 1).index_select(0, pattern.row), None

    def finish(self, mixed: Tensor, x: Tensor, block: Block | None) -> Tensor:
        if block and len(x) < block.pattern.targets:
            return block.own_rows(linear(widened(x), self.root.weight, self.bias)).add_(mixed)
        return linear(block.own_rows(x) if block else x, self.root.weight, self.bias).add_(mixed)


class Gin(Convolution):
    """MLP(x_i + Σ_j x_j), with one hidden layer (Xu et al., ICLR 2019)."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__(width_in, width_out, edge_width, config)
        self.output = Linear(width_out, width_out)

    def coefficients(self, block: Block, dtype: torch.dtype) -> tuple[Tensor | None, Tensor]:
        return sum_weights(block), torch.ones(1, dtype=dtype, device=block.pattern.col.device)

    def finish(self, mixed: Tensor, x: Tensor, block: Block | None) -> Tensor:
        return self.output((mixed + self.bias).relu())
