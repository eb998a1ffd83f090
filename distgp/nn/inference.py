"""An encoder's exact output for every node in bounded memory, and sums of rows over contexts and graphs."""

import inspect
from functools import partial
from typing import cast

import torch
from torch import Tensor

from distgp.io.tensors import fingerprint
from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.layers import Convolution, Layer
from distgp.ops.derived import Keep, LazyRows, MappedRows, NeighbourhoodRows, OnWholeGraphs, Workspace, span_block
from distgp.ops.products import aggregate, pool
from distgp.sampling.batches import Block, SparsityPattern, to_device
from distgp.sampling.graph import Compute, Graph
from distgp.sampling.sampler import Sampler, sample_egos
from distgp.sampling.trees import NodeSamplerInput
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import ALL, split_by_cost

#: The most members of ego subgraphs that are held at once, supposing that each could reach the whole graph.
EGO_MEMBERS = 1 << 24
#: A user's encoder is tried on this many nodes, to tell whether it still computes what was cached.
PROBE_NODES = 64


def embed(graph: Graph, encoder: Encoder, x: FeatureStore, keep: Keep = LazyRows.stored) -> FeatureStore:
    """Return the encoder's [nodes, width] output for the input `x`, in eval mode and with every neighbour."""
    return keep(embedded_rows(graph, encoder, x))


def embedded_rows(graph: Graph, encoder: Encoder, x: FeatureStore) -> LazyRows:
    """Return the array that `embed` gives, without computing any of it yet."""
    encoder.eval()
    identity = _identity(graph, encoder, x)
    outputs: list[LazyRows] = []
    for depth in range(len(encoder.layers)):
        outputs.append(_LayerRows(graph, encoder, depth, outputs[-1] if outputs else x, identity))
    h = outputs[-1]
    if encoder.config.concat and len(outputs) > 1:
        h = MappedRows(graph, "concat", encoder.width, lambda *rows: torch.cat(rows, 1), *outputs)
    if not encoder.config.residual:
        return h
    recipe = ["residual", identity]
    return MappedRows(
        graph, recipe, encoder.width, lambda *rows: encoder.corrected(*to_device(rows, encoder.device)), x, h
    )


def embed_alone(graph: Graph, encoder: Encoder, x: FeatureStore) -> LazyRows:
    """Return the encoder's output in eval mode for each node without its neighbours, as a lazy array."""
    encoder.eval()
    recipe = ["alone", _identity(graph, encoder, x)]
    return MappedRows(graph, recipe, encoder.width, lambda rows: encoder.alone(rows.to(encoder.device)), x)


def mixed_inputs(graph: Graph, encoder: Encoder, x: FeatureStore) -> LazyRows:
    """Return the first layer's `mix` of `x` over all neighbours, for an encoder that `mixes_inputs_linearly`."""
    mix = cast(Convolution, encoder.layers[0]).mix
    return NeighbourhoodRows(graph, ["mixed", encoder.config.encoder], x.width, mix, x).named("mixed")


def _identity(graph: Graph, encoder: Encoder, x: FeatureStore) -> list:
    return [encoder.config.model_dump(), fingerprint(encoder.state_dict()), _own_code(graph, encoder, x)]


@torch.no_grad()
def _own_code(graph: Graph, encoder: Encoder, x: FeatureStore) -> list[str]:
    """Return strings that tell apart two versions of a user's layer with the same name and weights.

    They hold the code of all its methods, and its output on a few nodes, which reflects any helpers and globals.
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


def _on_device(table: Tensor, block: Block, device: torch.device) -> tuple[Tensor, Block]:
    if table.device.type != device.type:
        block, table = to_device(block.compacted(table), device)
    return table, block


def _apply_layer(encoder: Encoder, depth: int, table: Tensor, block: Block) -> Tensor:
    return encoder.finish(depth, encoder.layers[depth](*_on_device(table, block, encoder.device)))


class _LayerRows(NeighbourhoodRows):
    def __init__(self, graph: Graph, encoder: Encoder, depth: int, x: FeatureStore, identity: object) -> None:
        function = partial(_apply_layer, encoder, depth)
        super().__init__(graph, ["layer", identity, depth], encoder.config.hidden, function, x)
        self._encoder = encoder
        self._depth = depth
        self._layer = cast(Layer, encoder.layers[depth])
        self._needs_whole_graph = self._layer.needs_whole_graph()

    def take(self, ids: Tensor) -> Tensor:
        return self.stored().take(ids) if self._needs_whole_graph else super().take(ids)

    def prepare(self, workspace: Workspace) -> Compute:
        """Compute each node's message once, so that the spans which read it need not compute it again."""
        if self._needs_whole_graph:
            return OnWholeGraphs(self._function, workspace.spans_of(self.x))
        encoder = self._encoder
        depth = self._depth
        layer = self._layer
        device = encoder.device
        messages = x = workspace.stored(self.x)
        probe = torch.zeros(1, x.width, device=device)
        if (sent := layer.message(probe)) is not probe:
            messages = workspace.derive(
                f"messages {self.fingerprint}", sent.shape[1], lambda _, *span: layer.message(x.span(*span).to(device))
            )

        def compute(graph: Graph, start: int, stop: int) -> Tensor:
            block, table = span_block(graph, messages, start, stop)
            own = x.span(start, stop).to(device)
            return encoder.finish(depth, layer.combine(own, *_on_device(table, block, device)))

        return compute


def context_sums(
    graph: Graph, h: FeatureStore, hops: int, how: str = "sum", keep: Keep = LazyRows.stored
) -> FeatureStore:
    """Return for each node the "sum" or "mean" of `h` over the nodes within `hops` of it, itself included."""

    def one_hop(table: Tensor, block: Block) -> Tensor:
        info = block.surroundings
        assert info is not None
        missing = info.loop[info.target_nodes] < 0  # a self-loop has already brought the node in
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
    if hops == 1:
        return keep(NeighbourhoodRows(graph, ["context", how], h.width, one_hop, h))
    return graph.derive(["context", h.fingerprint, hops, how], h.width, many_hops)


def pool_graphs(graph: Graph, h: FeatureStore, graphs: Tensor, how: str = "sum") -> Tensor:
    """Return the [graphs, width] "sum" or "mean" of `h` over each of these graphs of a collection."""
    sizes = graph.graph_ptr[graphs + 1] - graph.graph_ptr[graphs]
    pieces = []
    for part in list(split_by_cost(sizes * h.width, 4 * graph.SPAN_VALUES)) or [slice(0, 0)]:
        nodes, ptr = graph.members(graphs[part])
        pieces.append(pool(h.take(nodes), ptr, how))
    return torch.cat(pieces)
