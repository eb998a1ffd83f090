"""GraphCL and its three augmentations. Each is a function of a key and of node ids, so all workers agree on it."""

import dataclasses
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from distgp.nn.sparse import pool
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.objectives.contrast import draw_graphs, owners, projection, row_loss
from distgp.pretraining.schedule import Draw
from distgp.sampling import keys
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern
from distgp.sampling.sampler import Sampler
from distgp.sampling.segments import to_ptr

#: The encoder and schedule with which the All in One paper runs GraphCL and SimGRACE.
PAPER_ENCODER = {"encoder": "gcn", "layers": 2, "hidden": 100, "svd": 100}
PAPER_TRAINING = {"temperature": 0.1, "batch_size": 10, "lr": 0.01, "weight_decay": 1e-5, "steps": 2000}


def _block(old: Block, edges: Tensor, src: Tensor, dst: Tensor, nodes: int) -> Block:
    """The old block's `edges`, with their weights and features, between new ends."""
    pattern, order = SparsityPattern.from_edges(src[edges], dst[edges], nodes, nodes)
    weight, attr = (None if values is None else values[edges[order]] for values in (old.weight, old.attr))
    return Block(pattern, weight, attr)


def drop_nodes(batch: GraphBatch, ratio: float, key: int) -> GraphBatch:
    """Remove each node, with its edges, with probability `ratio`. Every graph keeps at least one."""
    luck, pattern = keys.uniform(key, owners(batch), batch.nodes), batch.block.pattern
    best = luck.new_zeros(batch.graphs).scatter_reduce(0, batch.graph, luck, "amax")
    keep = (luck >= ratio) | (luck == best[batch.graph])
    row, nodes = to_ptr(keep), batch.nodes[keep]
    edges = (keep[pattern.col] & keep[pattern.row]).nonzero().flatten()
    block = _block(batch.block, edges, row[pattern.col], row[pattern.row], len(nodes))
    return GraphBatch(batch.x[keep], block, row[batch.ptr], nodes)


def perturb_edges(batch: GraphBatch, ratio: float, key: int) -> GraphBatch:
    """With probability `ratio`, move an edge and its reverse to a random pair of the same graph. Loops stay."""
    src, dst = batch.block.pattern.col, batch.block.pattern.row
    ids = owners(batch)[dst], batch.nodes[src.minimum(dst)], batch.nodes[src.maximum(dst)]
    first, size = batch.ptr[batch.graph[dst]], batch.ptr.diff()[batch.graph[dst]]
    one = keys.bits(keys.subkey(key, "one"), *ids) % size
    other = (one + 1 + keys.bits(keys.subkey(key, "other"), *ids) % (size - 1).clamp(min=1)) % size
    moves, forward = (keys.uniform(key, *ids) < ratio) & (src != dst), src < dst
    src = torch.where(moves, first + torch.where(forward, one, other), src)
    dst = torch.where(moves, first + torch.where(forward, other, one), dst)
    edges = torch.arange(len(src), device=src.device)
    return dataclasses.replace(batch, block=_block(batch.block, edges, src, dst, len(batch.x)))


def mask_features(batch: GraphBatch, ratio: float, key: int) -> GraphBatch:
    """Zero each node's features with probability `ratio`."""
    return batch.with_features(batch.x * (keys.uniform(key, owners(batch), batch.nodes) >= ratio)[:, None])


AUGMENTATIONS = {"drop-nodes": drop_nodes, "perturb-edges": perturb_edges, "mask-features": mask_features}


class GraphClConfig(ObjectiveConfig):
    temperature: PositiveFloat = 0.1
    pooling: Literal["mean", "sum"] = "mean"
    #: With "random", each of a step's two views draws one of the three.
    augment: Literal["random", "drop-nodes", "perturb-edges", "mask-features"] = "random"
    ratio: float = Field(0.2, ge=0, lt=1)


class GraphCl(Objective[GraphClConfig]):
    """One view of a graph must pick its other view from those of the whole batch (You et al., NeurIPS 2020)."""

    Config = GraphClConfig
    DRAWS_GRAPHS = True
    DEFAULTS = {"batch_size": 128, "steps": 100}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_TRAINING}

    def build(self) -> None:
        self.projection = projection(self.encoder.width)

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[GraphBatch, GraphBatch]:
        batch = draw_graphs(sampler, draw)
        return self._view(batch, draw.key("first view")), self._view(batch, draw.key("second view"))

    def _view(self, batch: GraphBatch, key: int) -> GraphBatch:
        names = list(AUGMENTATIONS) if self.config.augment == "random" else [self.config.augment]
        return AUGMENTATIONS[names[key % len(names)]](batch, self.config.ratio, key)

    def loss(self, batch: tuple[GraphBatch, GraphBatch]) -> Tensor:
        z, other = (self.projection(pool(self.encoder(view), view.ptr, self.config.pooling)) for view in batch)
        return row_loss(self.world, z, other, self.config.temperature)
