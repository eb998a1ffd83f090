"""The graph encoders: a stack of layers for plain graphs, and a network for each node type of typed or timed ones."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from distgp.config import Registry
from distgp.io.tensors import Tensors, under
from distgp.nn.layers import BatchNorm, Convolution, EncoderConfig, Layer
from distgp.sampling.batches import Block, GraphBatch, SparsityPattern, TreeBatch

ENCODERS: Registry[Callable[[int, int, int, EncoderConfig], Layer]] = Registry(
    "encoder",
    {
        "gcn": "distgp.nn.layers:Gcn",
        "sage": "distgp.nn.layers:Sage",
        "gin": "distgp.nn.layers:Gin",
        "gat": "distgp.nn.layers:Gat",
        "transformer": "distgp.nn.layers:Transformer",
    },
)
_NORMS: dict[str, Callable[[int], nn.Module]] = {"none": nn.Identity, "batch": BatchNorm, "layer": nn.LayerNorm}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "prelu": nn.PReLU, "elu": nn.ELU}

#: Standardised summaries are cut off here.
MAX_DEVIATIONS = 4.0
#: Added to each column's variance, so that a nearly constant column stays small. A row's own numbers have variance 1.
MIN_VARIANCE = 0.1


class Encoder(nn.Module):
    """A stack of layers, each followed by a norm, an activation and dropout.

    It uses a store's edge features if `edge_width` is set.
    """

    def __init__(self, config: EncoderConfig, width_in: int, edge_width: int = 0) -> None:
        super().__init__()
        self.config = config
        self.width_in = width_in
        self.edge_width = edge_width
        make_layer = ENCODERS[config.encoder]
        first = make_layer(width_in, config.hidden, edge_width, config)
        depth = 1 if first.is_whole_model else config.layers
        later = [make_layer(config.hidden, config.hidden, edge_width, config) for _ in range(depth - 1)]
        self.layers = nn.ModuleList([first, *later])
        self.norms = nn.ModuleList(_NORMS[config.norm](config.hidden) for _ in range(depth))
        activated = depth if config.activate_last else depth - 1
        self.activations = nn.ModuleList(_ACTIVATIONS[config.activation]() for _ in range(activated))
        #: The width of an embedding.
        self.width = config.hidden * depth if config.concat else config.hidden
        if config.residual:
            self.correction = nn.Linear(self.width, self.width)
            nn.init.zeros_(self.correction.weight)
            nn.init.zeros_(self.correction.bias)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def mixes_inputs_linearly(self) -> bool:
        """Whether the first layer's sums over neighbours need no weights, so that they can be computed beforehand."""
        is_built_in = ENCODERS.is_built_in(self.config.encoder)
        return is_built_in and isinstance(self.layers[0], Convolution) and not self.layers[0].rectified

    def finish(self, depth: int, h: Tensor, sample: Tensor | None = None) -> Tensor:
        """Apply the norm, activation and dropout that follow layer `depth`. Outside training this is row-wise."""
        norm = self.norms[depth]
        h = norm(h, sample) if isinstance(norm, BatchNorm) else norm(h)
        if depth < len(self.activations):
            h = self.activations[depth](h)
        if depth + 1 < len(self.layers) and self.config.dropout:
            h = nn.functional.dropout(h, self.config.dropout, self.training)
        return h

    def corrected(self, x: Tensor, h: Tensor) -> Tensor:
        """Return a residual encoder's output: the input `x`, cut or padded, plus a map of the layers' output `h`."""
        return nn.functional.pad(x, (0, self.width - self.width_in)) + self.config.correction_scale * self.correction(h)

    def forward(self, batch: TreeBatch | GraphBatch) -> Tensor:
        """Return [roots, width] embeddings for a batch of trees, or [nodes, width] for a batch of graphs."""
        blocks: list[Block | Tensor]
        if isinstance(batch, TreeBatch):
            # A whole model takes only the first block, which holds every sampled edge.
            blocks = list(batch.blocks[:1] if self.layers[0].is_whole_model else batch.blocks)
            if batch.mixed is not None:
                blocks.insert(0, batch.mixed)
        else:
            blocks = [batch.block] * len(self.layers)
        h = batch.x
        outputs = []
        for depth, (layer, block) in enumerate(zip(self.layers, blocks, strict=True)):
            roots = None
            if isinstance(batch, TreeBatch):
                roots = batch.roots if isinstance(block, Block) else batch.root_places
            h = layer(h, block) if isinstance(block, Block) else cast(Convolution, layer).from_mixed(block, h)
            # Trees share rows in a way that depends on the batch. Their roots do not, so batch statistics use those.
            h = self.finish(depth, h, roots)
            if self.config.concat or depth + 1 == len(blocks):
                outputs.append(h if roots is None else h.index_select(0, roots))
        h = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        if not self.config.residual:
            return h
        return self.corrected(batch.root_rows() if isinstance(batch, TreeBatch) else batch.x, h)

    def alone(self, x: Tensor) -> Tensor:
        """Embed each row as a node without neighbours."""
        ptr = torch.zeros(len(x) + 1, dtype=torch.long, device=x.device)
        return self.on_block(x, Block(SparsityPattern(ptr, ptr[:0], len(x))))

    def on_edges(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, edge_attr: Tensor | None = None
    ) -> Tensor:
        """Embed a graph that is given in PyG's form."""
        return self.on_block(x, Block.from_edges(len(x), edge_index, edge_weight, edge_attr))

    def on_block(self, x: Tensor, block: Block) -> Tensor:
        """Embed a whole graph."""
        nodes = torch.arange(len(x), device=x.device)
        return self(GraphBatch(x, block, torch.arange(2, device=x.device) * len(x), nodes))


class NodeTypeEncoder(nn.Module):
    """The network of one node type, which maps [n, width_in] summaries to [n, hidden] embeddings."""

    mean: Tensor
    scale: Tensor
    factors: Tensor

    def __init__(self, width_in: int, hidden: int, forecasts: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width_in))
        self.register_buffer("scale", torch.ones(width_in))
        self.register_buffer("factors", torch.ones(width_in))
        self.layers = nn.Sequential(nn.Linear(width_in, 2 * hidden), nn.ELU(), nn.Linear(2 * hidden, hidden))
        #: Maps an embedding to the standardised future that pretraining predicts. Without times it has no rows.
        self.forecast = nn.Parameter(torch.zeros(forecasts, hidden))

    def fit_columns(self, table: Tensor, factors: Tensor) -> None:
        """Fit the standardisation to a sample of summaries. `factors` says how much each column then counts."""
        self.factors = factors
        if len(table):
            variance, self.mean = torch.var_mean(table, 0, correction=0)
            self.scale = (variance + MIN_VARIANCE).rsqrt() * (variance > 0)

    def standardised(self, table: Tensor) -> Tensor:
        return ((table - self.mean) * self.scale).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS).mul_(self.factors)

    def forward(self, table: Tensor) -> Tensor:
        return self.layers(self.standardised(table))


class RelationalEncoder(nn.Module):
    """The encoder of typed and timed graphs: one network for each node type, which reads a node's history summaries.

    Messages are averaged along each path before any weight meets them, as in SeHGNN (Yang et al., AAAI 2023). So every
    path of relations has its own map into the hidden layer, and an embedding at time t needs only the summaries at t.
    """

    def __init__(self, widths: Sequence[int], hidden: int, forecasts: Sequence[int]) -> None:
        super().__init__()
        self.width = hidden
        self.kinds = nn.ModuleList(
            NodeTypeEncoder(width, hidden, more) for width, more in zip(widths, forecasts, strict=True)
        )

    def of_type(self, node_type: int) -> NodeTypeEncoder:
        encoder = self.kinds[node_type]
        assert isinstance(encoder, NodeTypeEncoder)
        return encoder

    @staticmethod
    def frozen(tensors: Tensors, node_types: int, hidden: int) -> "RelationalEncoder":
        """Return the frozen encoder that a model's tensors hold."""
        weights = under("encoder", tensors)
        widths, forecasts = (
            [len(weights[f"kinds.{node_type}.{name}"]) for node_type in range(node_types)]
            for name in ("mean", "forecast")
        )
        with torch.device("meta"):
            encoder = RelationalEncoder(widths, hidden, forecasts)
        encoder.load_state_dict(weights, assign=True)
        return encoder.eval().requires_grad_(False)
