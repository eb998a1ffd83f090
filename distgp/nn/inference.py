"""Exact computations over a whole graph, one layer at a time, in bounded memory. Results are cached `FeatureStore`."""

import hashlib
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from distgp.nn.convolutions import Layer, gcn_weights
from distgp.nn.encoder import Encoder
from distgp.nn.sparse import aggregate, pool
from distgp.sampling.batches import SparsityPattern, moved
from distgp.sampling.egos import ego_nodes
from distgp.sampling.graph import Graph
from distgp.sampling.segments import runs
from distgp.sampling.topology import ALL
from distgp.sampling.trees import span_block
from distgp.store.feature_store import FeatureStore


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A hash of tensors' names, shapes and values."""
    checksum = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        checksum.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return checksum.hexdigest()[:32]


def map_rows(
    graph: Graph, recipe: object, width: int, function: Callable[..., Tensor], *inputs: FeatureStore
) -> FeatureStore:
    """A row-wise `function` of one tensor per input. `recipe` names the function, as in `Graph.derive`."""
    return graph.derive(
        [recipe, *(rows.key for rows in inputs)],
        width,
        lambda _, start, stop: function(*(rows.span(start, stop) for rows in inputs)),
    )


def propagate(graph: Graph, z: FeatureStore, restart: FeatureStore | None = None, rate: float = 0.0) -> FeatureStore:
    """One step z ← (1 − rate) · Â z + rate · restart, where Â is normalised as in GCN."""

    def compute(graph: Graph, start: int, stop: int) -> Tensor:
        block, table = span_block(graph.topology, z, start, stop)
        weight, diagonal = gcn_weights(block)
        spread = aggregate(table, weight, block.pattern).addcmul_(diagonal[:, None], block.own_rows(table))
        return spread if restart is None else spread.lerp_(restart.span(start, stop), rate)

    return graph.derive(["propagate", z.key, restart and restart.key, rate], z.width, compute)


def embed(graph: Graph, encoder: Encoder, x: FeatureStore) -> FeatureStore:
    """What the encoder, in eval mode, gives on the whole graph with every neighbour."""
    encoder.eval()
    # A user's own layer may change while its name and weights stay, so its code is part of the key.
    kind = type(encoder.layers[0])
    code = [getattr(kind, name).__code__ for name in ("message", "combine")]
    own_code = (
        [] if kind.__module__.startswith("distgp.") else [repr((c.co_code, c.co_names, c.co_consts)) for c in code]
    )
    identity = [encoder.config.model_dump(), fingerprint(encoder.state_dict()), own_code]
    outputs = []
    for depth in range(len(encoder.layers)):
        x = _embed_layer(graph, encoder, depth, x, identity)
        outputs.append(x)
    if encoder.config.concat and len(outputs) > 1:
        return map_rows(graph, "concat", encoder.width, lambda *rows: torch.cat(rows, 1), *outputs)
    return x


def _embed_layer(graph: Graph, encoder: Encoder, depth: int, x: FeatureStore, identity: object) -> FeatureStore:
    layer, device = cast(Layer, encoder.layers[depth]), next(encoder.parameters()).device
    probe = torch.zeros(1, x.width, device=device)
    sent = layer.message(probe)
    messages = x
    if sent is not probe:
        messages = map_rows(
            graph, ["message", identity, depth], sent.shape[1], lambda h: layer.message(h.to(device)), x
        )

    def compute(graph: Graph, start: int, stop: int) -> Tensor:
        block, table = span_block(graph.topology, messages, start, stop)
        if table.device.type != device.type:
            block, table = moved(block.compacted(table), device)
        return encoder.finish(depth, layer.combine(x.span(start, stop).to(device), table, block))

    return graph.derive(["layer", identity, depth, x.key], encoder.config.hidden, compute)


def context_sums(graph: Graph, h: FeatureStore, hops: int, how: str = "sum") -> FeatureStore:
    """For each node, the "sum" or "mean" of `h` over the set of nodes within `hops` of it, itself included."""

    def compute(graph: Graph, start: int, stop: int) -> Tensor:
        if hops == 1:
            block, table = span_block(graph.topology, h, start, stop)
            missing = graph.topology.loop[start:stop] < 0  # a self-loop has already brought the node in
            total = aggregate(table, None, block.pattern) + block.own_rows(table) * missing[:, None]
            return total / (block.pattern.ptr.diff() + missing)[:, None] if how == "mean" else total
        pieces = []
        for centres in torch.arange(start, stop, device=graph.device).split(max(1, (1 << 24) // graph.nodes)):
            nodes, ptr = ego_nodes(graph.topology, centres, [ALL] * hops, 0)
            table, index = h.source(nodes)
            total = aggregate(table, None, SparsityPattern(ptr, index, len(table)))
            pieces.append(total / ptr.diff()[:, None] if how == "mean" else total)
        return torch.cat(pieces)

    return graph.derive(["context", h.key, hops, how], h.width, compute) if hops else h


def pool_graphs(graph: Graph, h: FeatureStore, graphs: Tensor, how: str = "sum") -> Tensor:
    """[graphs, width]: the "sum" or "mean" of `h` over each of these graphs of a collection."""
    sizes = graph.graph_ptr[graphs + 1] - graph.graph_ptr[graphs]
    pieces = []
    for run in list(runs(sizes * h.width, 4 * graph.SPAN_VALUES)) or [slice(0, 0)]:
        nodes, ptr = graph.members(graphs[run])
        pieces.append(pool(h.take(nodes), ptr, how))
    return torch.cat(pieces)
