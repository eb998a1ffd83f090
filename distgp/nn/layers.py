"""The layers of an encoder, and the settings that they are built from.

In the layers that attend over a node's neighbours, an edge's weight multiplies its term in the softmax.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import batch_norm, leaky_relu

from distgp.config import Config
from distgp.ops.products import Linear, aggregate, edge_dot, gcn_weights, is_loop, linear, row_sum, sum_weights
from distgp.sampling.batches import Block, SparsityPattern, widened

#: The slope of GAT's LeakyReLU, as in its paper.
NEGATIVE_SLOPE = 0.2
#: The logit of an absent edge. Unlike −∞, it can be subtracted from itself.
MASKED = -1e30
#: The logit of an edge of weight 0 may exceed its target's maximum. It is cut off here, so that it stays finite.
MAX_EXPONENT = 30

#: The defaults of torch's `batch_norm`, so that both paths of `BatchNorm` agree.
MOMENTUM = 0.1
EPS = 1e-5


class EncoderConfig(Config):
    """An encoder's settings."""

    encoder: str = "gcn"
    hidden: int = Field(128, gt=0, le=16384)
    layers: int = Field(2, gt=0, le=32)
    #: The attention heads of gat and transformer. The greatest common divisor of this and `hidden` is used.
    heads: int = Field(4, gt=0)
    norm: Literal["none", "batch", "layer"] = "none"
    activation: Literal["relu", "prelu", "elu"] = "relu"
    dropout: float = Field(0.0, ge=0, lt=1)
    #: Whether the activation also follows the last layer.
    activate_last: bool = False
    #: Whether the embedding joins the outputs of all layers, or is the last one's.
    concat: bool = False
    #: Whether gcn, sage and gin pass each neighbour's row through ReLU before it is summed.
    relu_messages: bool = False
    #: Whether the embedding is the node's own input plus a correction from the layers, which starts at zero.
    residual: bool = False
    #: The factor on a residual encoder's correction. It sets how fast training can move an embedding from its input.
    correction_scale: float = Field(1.0, gt=0)


class Layer(nn.Module, ABC):
    """One round of message passing. Subclasses take `(width_in, width_out, edge_width, config)`.

    It comes in two halves, so that inference can compute each node's `message` once for the whole graph.
    """

    #: Whether it passes messages over all hops by itself, so that an encoder has only one of it.
    is_whole_model = False

    def needs_whole_graph(self) -> bool:
        """Return whether a node's output depends on more than its own edges. Inference then cannot go span by span."""
        return False

    def message(self, x: Tensor) -> Tensor:
        """Return what each row of the [nodes, width_in] `x` sends along its edges. Rows must not affect each other."""
        return x

    @abstractmethod
    def combine(self, own: Tensor, messages: Tensor, block: Block) -> Tensor:
        """Compute the layer's output for the block's targets.

        Args:
            own: [targets, width_in] the targets' own inputs.
            messages: The table of `message` rows that the block's edges index.
            block: The edges, with their `pattern`, `weight` and `attr`.

        Returns:
            The [targets, width_out] outputs.
        """

    def forward(self, x: Tensor, block: Block) -> Tensor:
        block, x = block.compacted(x)
        return self.combine(block.own_rows(x), self.message(x), block)


class Convolution(Layer):
    """A layer of the form finish(W · mix(x)), where `mix` is a weighted sum of rows. W comes first if that is cheaper.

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
        """Return the mix's [edges] weights (None for ones), and the [targets] weights of own rows (None for zeros)."""

    def finish(self, mixed: Tensor, x: Tensor, block: Block | None) -> Tensor:
        """Apply the rest of the layer. The targets' inputs are `block.own_rows(x)`, or `x` itself without a block."""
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

    def from_mixed(self, mixed: Tensor, x: Tensor) -> Tensor:
        """Return the output for some nodes, from their [n, width_in] `mix` of the inputs and their own inputs."""
        return self.finish(self.linear(mixed), x, None)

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
    """The graph convolution D^-½ Â D^-½ X W + b (Kipf and Welling, ICLR 2017)."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__(width_in, width_out, edge_width, config)
        nn.init.xavier_uniform_(self.linear.weight)

    def coefficients(self, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return gcn_weights(block, dtype)


class Sage(Convolution):
    """GraphSAGE: W₁ x_i + W₂ mean_j x_j + b (Hamilton, Ying and Leskovec, NeurIPS 2017). The mean is weighted."""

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
    """The graph isomorphism network MLP(x_i + Σ_j x_j), with one hidden layer (Xu et al., ICLR 2019)."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__(width_in, width_out, edge_width, config)
        self.output = Linear(width_out, width_out)

    def coefficients(self, block: Block, dtype: torch.dtype) -> tuple[Tensor | None, Tensor]:
        return sum_weights(block), torch.ones(1, dtype=dtype, device=block.pattern.col.device)

    def finish(self, mixed: Tensor, x: Tensor, block: Block | None) -> Tensor:
        return self.output((mixed + self.bias).relu())


def _softmax(
    logits: Tensor, weight: Tensor | None, pattern: SparsityPattern, self_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the attention on the edges and on each target itself, from [edges, heads] and [targets, heads] logits."""
    present = logits if weight is None else logits.masked_fill(weight[:, None] == 0, MASKED)
    maximum = self_logits.detach().scatter_reduce(0, pattern.row[:, None].expand_as(logits), present.detach(), "amax")
    terms = (logits - maximum.index_select(0, pattern.row)).clamp(max=MAX_EXPONENT).exp()
    if weight is not None:
        terms = terms * weight[:, None]
    self_term = (self_logits - maximum).exp()
    total = row_sum(terms, pattern) + self_term
    return terms / total.index_select(0, pattern.row), self_term / total


def _per_head(product: Callable[..., Tensor], left: Tensor, right: Tensor, pattern: SparsityPattern) -> Tensor:
    """Apply a sparse product to each head, which is axis 1 of both operands and of the result."""
    return torch.stack([product(*head, pattern) for head in zip(left.unbind(1), right.unbind(1), strict=True)], 1)


class Gat(Layer):
    """Graph attention over the neighbours and the node itself, heads concatenated (Veličković et al., ICLR 2018)."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__()
        heads = math.gcd(config.heads, width_out)
        self.linear = nn.Linear(width_in, width_out, bias=False)
        self.as_source = nn.Parameter(torch.empty(heads, width_out // heads))
        self.as_target = nn.Parameter(torch.empty(heads, width_out // heads))
        self.edge = nn.Linear(edge_width, heads, bias=False) if edge_width else None
        self.bias = nn.Parameter(torch.zeros(width_out))
        for weight in (self.linear.weight, self.as_source, self.as_target):
            nn.init.xavier_uniform_(weight)

    def message(self, x: Tensor) -> Tensor:
        return self.linear(x)

    def combine(self, own: Tensor, messages: Tensor, block: Block) -> Tensor:
        block, messages = block.compacted(messages)
        pattern = block.pattern
        values = messages.unflatten(1, self.as_source.shape)
        self_values = block.own_rows(values)
        alpha_src = (values * self.as_source).sum(2)
        alpha_dst = (self_values * self.as_target).sum(2)
        logits = alpha_src.index_select(0, pattern.col) + alpha_dst.index_select(0, pattern.row)
        if self.edge is not None and block.attr is not None:
            logits = logits + self.edge(block.attr)
        weight = sum_weights(block)
        not_loop = (~is_loop(block)).to(logits.dtype)
        weight = not_loop if weight is None else not_loop * weight
        self_logits = leaky_relu(block.own_rows(alpha_src) + alpha_dst, NEGATIVE_SLOPE)
        alpha, self_alpha = _softmax(leaky_relu(logits, NEGATIVE_SLOPE), weight, pattern, self_logits)
        out = _per_head(aggregate, values, alpha, pattern) + self_alpha[..., None] * self_values
        return out.flatten(1) + self.bias


class Transformer(Layer):
    """Scaled dot-product attention over the neighbours, plus a linear skip (Shi et al., IJCAI 2021)."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__()
        heads = math.gcd(config.heads, width_out)
        self.shape = (heads, width_out // heads)
        self.query = nn.Linear(width_in, width_out)
        self.key = nn.Linear(width_in, width_out)
        self.value = nn.Linear(width_in, width_out)
        self.skip = nn.Linear(width_in, width_out)
        self.edge = nn.Linear(edge_width, width_out, bias=False) if edge_width else None

    def message(self, x: Tensor) -> Tensor:
        return torch.cat([self.key(x), self.value(x)], 1)

    def combine(self, own: Tensor, messages: Tensor, block: Block) -> Tensor:
        block, messages = block.compacted(messages)
        pattern = block.pattern
        k, v = messages.unflatten(1, (2, *self.shape)).unbind(1)
        q = self.query(own).unflatten(1, self.shape) / math.sqrt(self.shape[1])
        logits = _per_head(edge_dot, q, k, pattern)
        edges = None
        if self.edge is not None and block.attr is not None:
            edges = self.edge(block.attr).unflatten(1, self.shape)
            logits = logits + (q.index_select(0, pattern.row) * edges).sum(2)
        no_self = logits.new_full((pattern.targets, logits.shape[1]), MASKED)
        alpha, _ = _softmax(logits, sum_weights(block), pattern, no_self)
        out = _per_head(aggregate, v, alpha, pattern)
        if edges is not None:
            out = out + row_sum(edges * alpha[..., None], pattern)
        return out.flatten(1) + self.skip(own)


class BatchNorm(nn.Module):
    """Batch normalisation whose statistics do not depend on how a batch is divided among workers.

    Unlike `nn.BatchNorm1d`, it also takes a batch of one row or none.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.running_mean = nn.Buffer(torch.zeros(width))
        self.running_var = nn.Buffer(torch.ones(width))
        #: A differentiable sum over all workers. The training loop sets it when there are several.
        self.all_reduce: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor, sample: Tensor | None = None) -> Tensor:
        """Normalise the rows of `x`. In training, the statistics come from the rows `sample`, or else from all."""
        if not self.training or (self.all_reduce is None and sample is None and len(x) > 1):
            return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
        total = self.all_reduce or (lambda values: values)
        rows = (x if sample is None else x.index_select(0, sample)).to(self.bias.dtype)
        sums = total(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
        count = sums[-1].detach().clamp(min=1)
        mean = sums[:-1] / count
        variance = total((rows - mean).square().sum(0)) / count
        with torch.no_grad():
            rate = MOMENTUM * (count > 1).to(mean.dtype)
            # Through `data`, or an earlier call of `batch_norm` in this step would refuse its backward pass.
            self.running_mean.data.lerp_(mean, rate)
            self.running_var.data.lerp_(variance * count / (count - 1).clamp(min=1), rate)
        return torch.addcmul(self.bias, x - mean, self.weight * (variance + EPS).rsqrt())
