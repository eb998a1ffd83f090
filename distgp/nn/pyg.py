"""The adapter that makes a PyG convolution or model an encoder."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import MessagePassing

from distgp.errors import InputError
from distgp.nn.layers import EncoderConfig, Layer
from distgp.ops.products import is_loop
from distgp.sampling import backends, keys
from distgp.sampling.batches import Block
from distgp.sampling.trees import number_nodes


class PygLayer(Layer):
    """A layer that calls a PyG module as `module(x, edge_index)`.

    The module sees a block as an ordinary graph, whose first nodes are the block's targets.
    """

    build: ClassVar[Callable[..., nn.Module]]

    def __init__(self, width_in: int, width_out: int, edge_width: int, config: EncoderConfig) -> None:
        super().__init__()
        build = type(self).build
        self.width_in = width_in
        self.width_out = width_out
        self.edge_width = edge_width if "edge_dim" in inspect.signature(build).parameters else 0
        edge_options = {"edge_dim": edge_width} if self.edge_width else {}
        self.module = build(width_in, width_out, **edge_options)
        self.is_whole_model = not isinstance(self.module, MessagePassing)
        has_argument = "edge_weight" in inspect.signature(self.module.forward).parameters
        self.takes_weights = getattr(self.module, "supports_edge_weight", has_argument)

    def combine(self, own: Tensor, messages: Tensor, block: Block) -> Tensor:
        present = slice(None) if block.weight is None else block.weight != 0
        x, edge_index = _as_graph(own, messages, block, present)
        weight = None if block.weight is None else block.weight[present]
        attr = block.attr[present] if block.attr is not None and self.edge_width else None
        output = self._run(x, edge_index, weight, attr)
        if output.shape[1:] != (self.width_out,):
            raise InputError(
                f"The encoder's {type(self.module).__name__} gives rows of the shape {list(output.shape[1:])}, but was "
                f"asked for out_channels={self.width_out}. With several heads, pass concat=False or divide by them."
            )
        return output[: len(own)]

    def _run(self, x: Tensor, edge_index: Tensor, weight: Tensor | None, attr: Tensor | None) -> Tensor:
        options = {} if attr is None else {"edge_attr": attr}
        if weight is None:
            return self.module(x, self._adjacency(edge_index, len(x)), **options)
        if self.takes_weights:
            return self.module(x, edge_index, edge_weight=weight, **options)
        set_masks(self.module, weight, edge_index, apply_sigmoid=False)  # multiplies each edge's message
        try:
            return self.module(x, edge_index, **options)
        finally:
            clear_masks(self.module)

    def _adjacency(self, edge_index: Tensor, nodes: int) -> Any:
        """Return a torch-sparse matrix if PyG's own layers can then sum without a row for each edge, or else
        `edge_index`.

        torch-sparse has no second derivative, which meta-learning needs, so this is for inference only.
        """
        convolutions = [module for module in self.module.modules() if isinstance(module, MessagePassing)]
        from_pyg = all(
            type(module).__module__.startswith("torch_geometric.") for module in [self.module, *convolutions]
        )
        fuses = from_pyg and all(convolution.fuse for convolution in convolutions)
        torch_sparse = backends.optional_import("torch_sparse")
        if not (torch_sparse and fuses and edge_index.is_cpu) or torch.is_grad_enabled():
            return edge_index
        source, target = edge_index
        return torch_sparse.SparseTensor(row=target, col=source, sparse_sizes=(nodes, nodes))

    def needs_whole_graph(self) -> bool:
        """Find out by trial whether a node's output depends on more than its own neighbours and their edges to it."""
        device = next(self.parameters()).device
        generator = keys.generator("receptive field")
        x = torch.randn(4, self.width_in, generator=generator).to(device)
        complete = (~torch.eye(4, dtype=torch.bool, device=device)).nonzero().T.flip(0)
        complete = complete[:, (complete[0] != 3) | (complete[1] != 0)]  # node 3 is two hops from node 0
        attr = torch.ones(complete.shape[1], self.edge_width, device=device) if self.edge_width else None
        with torch.no_grad():
            whole = self._run(x, complete, None, attr)
            star = self._run(x[:3], complete[:, :2], None, None if attr is None else attr[:2])
        return self.is_whole_model or not torch.allclose(whole[0], star[0], atol=1e-6)


def _as_graph(own: Tensor, table: Tensor, block: Block, present: Tensor | slice) -> tuple[Tensor, Tensor]:
    """Return a block as PyG's `x` and `edge_index`, with the targets' rows first and only the `present` edges."""
    info = block.surroundings
    col = block.pattern.col[present]
    row = block.pattern.row[present]
    if info is None:
        return table, torch.stack([col, row])
    targets = info.target_nodes
    if block.weight is not None:  # in padded trees a node can be several targets, of which some are without edges
        targets = torch.full_like(targets, -1).index_put((row,), targets[row])
    others, sources = number_nodes(targets, info.source_nodes[present])
    sources = torch.where(is_loop(block)[present], row, sources)
    table_rows = sources.new_zeros(len(own) + len(others)).index_put((sources,), col)
    x = torch.cat([own, table.index_select(0, table_rows[len(own) :]).to(own.dtype)])
    return x, torch.stack([sources, row])
