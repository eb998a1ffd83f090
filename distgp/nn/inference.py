"""Exact computations over a whole graph, in bounded memory. Results are cached feature stores."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
from torch import Tensor

from distgp.io.tensors import fingerprint
from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.layers.convolutions import Layer, gcn_weights, is_loop
from distgp.nn.sparse import aggregate, pool, row_sum
from distgp.sampling import backends
from distgp.sampling.base import NodeSamplerInput
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern, to_device
from distgp.sampling.graph import Compute, Graph
from distgp.sampling.neighbour_sampling import sample_egos
from distgp.sampling.sampler import Sampler
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import ALL
from distgp.store.segments import split_by_cost

#: Up to this many edges and values, all steps of a propagation run in memory. Beyond it, torch-sparse's product,
#: which is slower than `aggregate`, would cost more than writing out each step does.
IN_MEMORY_EDGES = 1 << 20
IN_MEMORY_VALUES = 1 << 24
#: Members of ego subgraphs that are held at once, if each could reach the whole graph.
EGO_MEMBERS = 1 << 24
#: The nodes on which a user's encoder is tried, to tell whether it still computes what was cached.
PROBE_NODES = 64


def map_rows(
    graph: Graph, recipe: object, width: int, function: Callable[..., Tensor], *inputs: FeatureStore
) -> FeatureStore:
    """A row-wise `function` of one tensor per input. `recipe` names the function, as in `Graph.derive`."""
    return graph.derive(
        [recipe, *(rows.fingerprint for rows in inputs)],
        width,
        lambda _, start, stop: function(*(rows.span(start, stop) for rows in inputs)),
    )


def span_block(graph: Graph, x: FeatureStore, start: int, stop: int, undirected: bool = False) -> tuple[Block, Tensor]:
    """All edges into a range of nodes, and the table of `x` that they read."""
    topology = graph.undirected if undirected else graph.topology
    nodes = torch.arange(start, stop, device=graph.device)
    found = topology.neighbours(nodes)
    table, index = x.source(torch.cat([nodes, found.col]))
    own, col = index.tensor_split([len(nodes)])
    info = DegreeInfo(None, nodes, found.col, topology.strength, topology.loop)
    return Block(SparsityPattern(found.ptr, col, len(table)), found.weight, found.attr, own, info), table


@dataclass
class _OnWholeGraphs:
    """A `Compute` that applies `function(x, block)` to all of the graphs that a span touches, at once."""

    function: Callable[[Tensor, Block], Tensor]
    x: FeatureStore
    latest: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def __call__(self, graph: Graph, start: int, stop: int) -> Tensor:
        first = int(graph.graph_ptr[torch.searchsorted(graph.graph_ptr, start, right=True) - 1])
        last = int(graph.graph_ptr[torch.searchsorted(graph.graph_ptr, stop)])
        if (first, last) not in self.latest:
            found = graph.topology.neighbours(torch.arange(first, last, device=graph.device))
            block = Block(SparsityPattern(found.ptr, found.col - first, last - first), found.weight, found.attr)
            self.latest = {(first, last): self.function(self.x.span(first, last), block)}
        return self.latest[first, last][start - first : stop - first]


def propagate_block(x: Tensor, block: Block, steps: int, restart: float) -> Tensor:
    """`propagate` on a graph that is in memory."""
    weight, diagonal = gcn_weights(block)
    multiply = _sparse_matrix(block.pattern, weight)
    z = x
    for _ in range(steps):
        z = multiply(z).addcmul_(diagonal[:, None], z).lerp_(x, restart)
    return z


def propagate(graph: Graph, x: FeatureStore, steps: int, restart: float, undirected: bool = False) -> FeatureStore:
    """Personalised PageRank: from z = x, so many steps of z ← (1 − restart) · Â z + restart · x, with GCN's Â."""
    both_ways = undirected and graph.manifest.directed
    recipe = ["pagerank", x.fingerprint, steps, restart, both_ways]
    #: The step before the last, which is kept until the result is complete.
    unfinished: list[FeatureStore] = []

    def one_step(z: FeatureStore) -> Compute:
        def compute(graph: Graph, start: int, stop: int) -> Tensor:
            block, table = span_block(graph, z, start, stop, both_ways)
            weight, diagonal = gcn_weights(block)
            spread = aggregate(table, weight, block.pattern).addcmul_(diagonal[:, None], block.own_rows(table))
            return spread.lerp_(x.span(start, stop), restart)

        return compute

    def last_step() -> Compute:
        z = x
        for step in range(1, steps):
            z = graph.derive([recipe, step], x.width, one_step(z))
            if unfinished:
                graph.discard(unfinished.pop())
            unfinished.append(z)
        return one_step(z)

    if not steps:
        return x
    if graph.manifest.edges <= IN_MEMORY_EDGES and graph.nodes * x.width <= IN_MEMORY_VALUES and not both_ways:
        return graph.derive(recipe, x.width, _OnWholeGraphs(partial(propagate_block, steps=steps, restart=restart), x))
    result = graph.derive_lazily(recipe, x.width, last_step)
    if unfinished:
        graph.discard(unfinished.pop())
    return result


def neighbour_means(graph: Graph, x: FeatureStore) -> FeatureStore:
    """The mean of `x` over each node's neighbours in either direction, without the node itself; zero if it has none."""

    def compute(graph: Graph, start: int, stop: int) -> Tensor:
        block, table = span_block(graph, x, start, stop, undirected=True)
        weight = (~is_loop(block)).float()
        if block.weight is not None:
            weight *= block.weight
        total = row_sum(weight, block.pattern)
        return aggregate(table, weight, block.pattern) / torch.where(total > 0, total, 1)[:, None]

    return graph.derive(["neighbour means", x.fingerprint], x.width, compute)


def _sparse_matrix(pattern: SparsityPattern, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """The product with this square matrix: torch-sparse's where it is installed, and on a CPU."""
    torch_sparse = backends.optional_import("torch_sparse") if weight.is_cpu else None
    if torch_sparse is None:
        return lambda z: aggregate(z, weight, pattern)
    sizes = (pattern.targets, pattern.sources)
    matrix = torch_sparse.SparseTensor(
        rowptr=pattern.ptr, col=pattern.col, value=weight, sparse_sizes=sizes, is_sorted=True
    )
    return matrix.matmul


def embed(graph: Graph, encoder: Encoder, x: FeatureStore) -> FeatureStore:
    """What the encoder, in eval mode, gives on the whole graph with every neighbour."""
    encoder.eval()
    identity = _identity(graph, encoder, x)
    h = x
    outputs = []
    for depth in range(len(encoder.layers)):
        h = _embed_layer(graph, encoder, depth, h, identity)
        outputs.append(h)
    if encoder.config.concat and len(outputs) > 1:
        h = map_rows(graph, "concat", encoder.width, lambda *rows: torch.cat(rows, 1), *outputs)
    if not encoder.config.residual:
        return h
    recipe = ["residual", identity]
    return map_rows(
        graph, recipe, encoder.width, lambda *rows: encoder.corrected(*to_device(rows, encoder.device)), x, h
    )


def embed_alone(graph: Graph, encoder: Encoder, x: FeatureStore) -> FeatureStore:
    """What the encoder, in eval mode, gives for each node without its neighbours."""
    encoder.eval()
    recipe = ["alone", _identity(graph, encoder, x)]
    return map_rows(graph, recipe, encoder.width, lambda rows: encoder.alone(rows.to(encoder.device)), x)


def _identity(graph: Graph, encoder: Encoder, x: FeatureStore) -> list:
    return [encoder.config.model_dump(), fingerprint(encoder.state_dict()), _own_code(graph, encoder, x)]


@torch.no_grad()
def _own_code(graph: Graph, encoder: Encoder, x: FeatureStore) -> list[str]:
    """What tells apart two versions of a user's layer with the same name and weights.

    That is the code of all its methods; and, for the helpers and globals that those use, its output on a few nodes.
    """
    if ENCODERS.is_built_in(encoder.config.encoder):
        return []
    found = []
    for module in encoder.layers[0].modules():
        for _, method in inspect.getmembers(type(module), inspect.isfunction):
            if not method.__module__.startswith(("torch.", "torch_geometric.", "distgp.")):
                code = method.__code__
                found.append(repr([code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]]))
    sampler = Sampler(graph, x, [2] * encoder.config.layers, encoder.device)
    output = encoder(
        sampler.trees(torch.arange(0, graph.nodes, graph.nodes // PROBE_NODES + 1, device=graph.device), 0)
    )
    moments = (output * torch.linspace(1, 2, output.shape[1], device=output.device)).double()
    return [*found, f"{moments.relu().mean():.4g} {moments.square().mean():.4g}"]  # coarser than rounding errors


def _embed_layer(graph: Graph, encoder: Encoder, depth: int, x: FeatureStore, identity: object) -> FeatureStore:
    layer = cast(Layer, encoder.layers[depth])
    device = encoder.device
    recipe = ["layer", identity, depth, x.fingerprint]
    if layer.needs_whole_graph():
        whole = _OnWholeGraphs(lambda *inputs: encoder.finish(depth, layer(*to_device(inputs, device))), x)
        return graph.derive(recipe, encoder.config.hidden, whole)

    probe = torch.zeros(1, x.width, device=device)
    sent = layer.message(probe)
    messages = x
    if sent is not probe:
        messages = map_rows(
            graph, ["message", identity, depth], sent.shape[1], lambda h: layer.message(h.to(device)), x
        )

    def compute(graph: Graph, start: int, stop: int) -> Tensor:
        block, table = span_block(graph, messages, start, stop)
        if table.device.type != device.type:
            block, table = to_device(block.compacted(table), device)
        return encoder.finish(depth, layer.combine(x.span(start, stop).to(device), table, block))

    return graph.derive(recipe, encoder.config.hidden, compute)


def context_sums(graph: Graph, h: FeatureStore, hops: int, how: str = "sum") -> FeatureStore:
    """For each node, the "sum" or "mean" of `h` over the set of nodes within `hops` of it, itself included."""

    def one_hop(graph: Graph, start: int, stop: int) -> Tensor:
        block, table = span_block(graph, h, start, stop)
        missing = graph.topology.loop[start:stop] < 0  # a self-loop has already brought the node in
        total = aggregate(table, None, block.pattern) + block.own_rows(table) * missing[:, None]
        return total / (block.pattern.ptr.diff() + missing)[:, None] if how == "mean" else total

    def many_hops(graph: Graph, start: int, stop: int) -> Tensor:
        pieces = []
        for centres in torch.arange(start, stop, device=graph.device).split(max(1, EGO_MEMBERS // graph.nodes)):
            nodes, ptr = sample_egos(graph.topology, NodeSamplerInput(centres, [ALL] * hops))
            table, index = h.source(nodes)
            total = aggregate(table, None, SparsityPattern(ptr, index, len(table)))
            pieces.append(total / ptr.diff()[:, None] if how == "mean" else total)
        return torch.cat(pieces)

    if not hops:
        return h
    return graph.derive(["context", h.fingerprint, hops, how], h.width, one_hop if hops == 1 else many_hops)


def pool_graphs(graph: Graph, h: FeatureStore, graphs: Tensor, how: str = "sum") -> Tensor:
    """[graphs, width]: the "sum" or "mean" of `h` over each of these graphs of a collection."""
    sizes = graph.graph_ptr[graphs + 1] - graph.graph_ptr[graphs]
    pieces = []
    for part in list(split_by_cost(sizes * h.width, 4 * graph.SPAN_VALUES)) or [slice(0, 0)]:
        nodes, ptr = graph.members(graphs[part])
        pieces.append(pool(h.take(nodes), ptr, how))
    return torch.cat(pieces)
