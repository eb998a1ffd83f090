"""Layers that attend over a node's neighbours. An edge's weight multiplies its term in the softmax."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from distgp.nn.config import EncoderConfig
from distgp.nn.convolutions import Layer, is_loop, sum_weights
from distgp.nn.sparse import aggregate, edge_dot, row_sum
from distgp.sampling.batches import Block, SparsityPattern


def _softmax(
    logits: Tensor, weight: Tensor | None, pattern: SparsityPattern, own: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The shares of [edges, heads] logits and of a further [targets, heads] logit for the target itself, if given."""
    own = logits.new_full((pattern.targets, logits.shape[1]), -1e30) if own is None else own
    present = logits if weight is None else logits.masked_fill(weight[:, None] == 0, -1e30)
    top = own.detach().scatter_reduce(0, pattern.row[:, None].expand_as(logits), present.detach(), "amax")
    terms = (logits - top.index_select(0, pattern.row)).clamp(max=30).exp()
    terms = terms if weight is None else terms * weight[:, None]
    own_term = (own - top).exp()
    total = row_sum(terms, pattern) + own_term
    return terms / total.index_select(0, pattern.row), own_term / total


def _by_head(values: Tensor, shares: Tensor, pattern: SparsityPattern) -> Tensor:
    """Aggregate [sources, heads, width] values under [edges, heads] shares."""
    return torch.stack([aggregate(*head, pattern) for head in zip(values.unbind(1), shares.unbind(1), strict=True)], 1)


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
        pattern, values = block.pattern, messages.unflatten(1, self.as_source.shape)
        mine, sent = block.own_rows(values), (values * self.as_source).sum(2)
        wanted = (mine * self.as_target).sum(2)
        logits = sent.index_select(0, pattern.col) + wanted.index_select(0, pattern.row)
        if self.edge is not None and block.attr is not None:
            logits = logits + self.edge(block.attr)
        weight, others = sum_weights(block), (~is_loop(block)).to(logits.dtype)
        own_logits = leaky_relu(block.own_rows(sent) + wanted, 0.2)
        shares, own_share = _softmax(
            leaky_relu(logits, 0.2), others if weight is None else others * weight, pattern, own_logits
        )
        return (_by_head(values, shares, pattern) + own_share[..., None] * mine).flatten(1) + self.bias


class Transformer(Layer):
    """Scaled dot-product attention over the neighbours, plus a linear skip (Shi et al., IJCAI 2021)."""

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__()
        heads = math.gcd(config.heads, width_out)
        self.shape = (heads, width_out // heads)
        self.query, self.key, self.value, self.skip = (nn.Linear(width_in, width_out) for _ in range(4))
        self.edge = nn.Linear(edge_width, width_out, bias=False) if edge_width else None

    def message(self, x: Tensor) -> Tensor:
        return torch.cat([self.key(x), self.value(x)], 1)

    def combine(self, own: Tensor, messages: Tensor, block: Block) -> Tensor:
        block, messages = block.compacted(messages)
        pattern = block.pattern
        keys, values = messages.unflatten(1, (2, *self.shape)).unbind(1)
        query = self.query(own).unflatten(1, self.shape) / math.sqrt(self.shape[1])
        logits = torch.stack(
            [edge_dot(*head, pattern) for head in zip(query.unbind(1), keys.unbind(1), strict=True)], 1
        )
        edges = None if self.edge is None or block.attr is None else self.edge(block.attr).unflatten(1, self.shape)
        if edges is not None:
            logits = logits + (query.index_select(0, pattern.row) * edges).sum(2)
        shares, _ = _softmax(logits, sum_weights(block), pattern, None)
        attended = _by_head(values, shares, pattern)
        if edges is not None:
            attended = attended + row_sum(edges * shares[..., None], pattern)
        return attended.flatten(1) + self.skip(own)
