"""Layers that attend over a node's neighbours. An edge's weight multiplies its term in the softmax."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from distgp.nn.config import EncoderConfig
from distgp.nn.layers.convolutions import Layer
from distgp.ops.sparse import aggregate, edge_dot, is_loop, row_sum, sum_weights
from distgp.sampling.batches import Block, SparsityPattern

#: Of GAT's LeakyReLU, as in the paper.
NEGATIVE_SLOPE = 0.2
#: The logit of what is absent. Unlike −∞, it can be subtracted from itself.
MASKED = -1e30
#: An edge of weight 0 may exceed its target's maximum, and its exponential must stay finite.
MAX_EXPONENT = 30


def _softmax(
    logits: Tensor, weight: Tensor | None, pattern: SparsityPattern, self_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """The attention from [edges, heads] logits, and from a further [targets, heads] logit for the target itself."""
    present = logits if weight is None else logits.masked_fill(weight[:, None] == 0, MASKED)
    maximum = self_logits.detach().scatter_reduce(0, pattern.row[:, None].expand_as(logits), present.detach(), "amax")
    terms = (logits - maximum.index_select(0, pattern.row)).clamp(max=MAX_EXPONENT).exp()
    if weight is not None:
        terms = terms * weight[:, None]
    self_term = (self_logits - maximum).exp()
    total = row_sum(terms, pattern) + self_term
    return terms / total.index_select(0, pattern.row), self_term / total


def _per_head(product: Callable[..., Tensor], left: Tensor, right: Tensor, pattern: SparsityPattern) -> Tensor:
    """A sparse product for each head. Axis 1 is the head."""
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
