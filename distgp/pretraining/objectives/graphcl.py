"""GraphCL and its three augmentations. Each is a function of a key and of node ids, so all workers agree on it."""

import dataclasses
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from distgp.pretraining.objectives.base import Draw
from distgp.pretraining.objectives.contrast import (
    ContrastConfig,
    GraphContrast,
    Projection,
    contrast_from_floor,
    draw_graphs,
    graph_ids,
    row_loss,
)
from distgp.sampling import keys
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern
from distgp.sampling.sampler import Sampler
from distgp.store.graph_store import select_optional, to_ptr


def _rewire(block: Block, edges: Tensor, src: Tensor, dst: Tensor, nodes: int) -> Block:
    """Return a block of the chosen `edges`, with their weights and features, between the new ends `src` and `dst`."""
    pattern, order = SparsityPattern.from_edges(src[edges], dst[edges], nodes, nodes)
    return Block(pattern, select_optional(block.weight, edges[order]), select_optional(block.attr, edges[order]))


def drop_nodes(batch: GraphBatch, ratio: float, key: int) -> GraphBatch:
    """Remove each node, with its edges, with probability `ratio`. Every graph keeps at least one."""
    noise = keys.uniform(key, graph_ids(batch), batch.nodes)
    highest = noise.new_zeros(batch.graphs).scatter_reduce(0, batch.graph, noise, "amax")
    keep = (noise >= ratio) | (noise == highest[batch.graph])
    nodes = batch.nodes[keep]
    new_row = to_ptr(keep)
    src, dst = batch.block.pattern.col, batch.block.pattern.row
    edges = (keep[src] & keep[dst]).nonzero().flatten()
    block = _rewire(batch.block, edges, new_row[src], new_row[dst], len(nodes))
    return GraphBatch(batch.x[keep], block, new_row[batch.ptr], nodes)


def perturb_edges(batch: GraphBatch, ratio: float, key: int) -> GraphBatch:
    """With probability `ratio`, move an edge and its reverse to a random pair of the same graph. Loops stay."""
    src, dst = batch.block.pattern.col, batch.block.pattern.row
    ids = graph_ids(batch)[dst], batch.nodes[src.minimum(dst)], batch.nodes[src.maximum(dst)]
    first = batch.ptr[batch.graph[dst]]
    size = batch.ptr.diff()[batch.graph[dst]]
    u = keys.bits(keys.subkey(key, "one"), *ids) % size
    v = (u + 1 + keys.bits(keys.subkey(key, "other"), *ids) % (size - 1).clamp(min=1)) % size
    moves = (keys.uniform(key, *ids) < ratio) & (src != dst)
    forward = src < dst
    src = torch.where(moves, first + torch.where(forward, u, v), src)
    dst = torch.where(moves, first + torch.where(forward, v, u), dst)
    edges = torch.arange(len(src), device=src.device)
    return dataclasses.replace(batch, block=_rewire(batch.block, edges, src, dst, len(batch.x)))


def mask_features(batch: GraphBatch, ratio: float, key: int) -> GraphBatch:
    """Zero each node's features with probability `ratio`."""
    return batch.with_features(batch.x * (keys.uniform(key, graph_ids(batch), batch.nodes) >= ratio)[:, None])


AUGMENTATIONS = {"drop-nodes": drop_nodes, "perturb-edges": perturb_edges, "mask-features": mask_features}


class GraphClConfig(ContrastConfig):
    #: τ. A low one tells single graphs apart, and not groups.
    temperature: PositiveFloat = 1.0
    projection: Projection = "none"
    #: With "random", each of a step's two views draws one of the three. Two views of an ego subgraph must share few
    #: nodes, or an encoder that starts as the floor can match them without learning.
    augment: Literal["random", "drop-nodes", "perturb-edges", "mask-features"] = "drop-nodes"
    ratio: float = Field(0.6, ge=0, lt=1)


class GraphCl(GraphContrast[GraphClConfig]):
    """One view of a graph must pick its other view from those of the whole batch (You et al., NeurIPS 2020).

    z and z' are the two views, encoded, pooled and projected. The loss is their `row_loss`.
    """

    Config = GraphClConfig
    PLAIN = {"temperature": 0.1, "projection": "mlp", "augment": "random", "ratio": 0.2}

    @classmethod
    def floor_defaults(cls, collection: bool) -> dict[str, Any]:
        """Return the settings that start it as the floor. Whole graphs are summed, and augmented as in the paper."""
        own = {"pooling": "sum", "augment": "random", "ratio": 0.2} if collection else {}
        return contrast_from_floor(collection) | own

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[GraphBatch, GraphBatch]:
        batch = draw_graphs(sampler, draw)
        return self._view(batch, draw.key("first view")), self._view(batch, draw.key("second view"))

    def _view(self, batch: GraphBatch, key: int) -> GraphBatch:
        names = list(AUGMENTATIONS) if self.config.augment == "random" else [self.config.augment]
        return AUGMENTATIONS[names[key % len(names)]](batch, self.config.ratio, key)

    def loss(self, batch: tuple[GraphBatch, GraphBatch]) -> Tensor:
        z, other = (self.project(self.encoder(view), view) for view in batch)
        return row_loss(self.world, z, other, self.config.temperature)
