"""A residual GraphSAGE network that predicts labels from nodes' inputs and from other nodes' labels."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from distgp.nn.layers import EncoderConfig, Sage
from distgp.ops.products import Linear
from distgp.sampling.batches import Block

HIDDEN = 64
#: The standard deviation with which a label's embedding starts.
LABEL_SPREAD = 0.3
#: Yields consecutive ranges of a graph's nodes, each with the block of all edges into it.
Spans = Callable[[], Iterable[tuple[slice, Block]]]


class ResidualNetwork(nn.Module):
    """Layers of the form h ← h + ReLU(GraphSAGE(LayerNorm(h))), between two linear maps.

    A node's first state is the sum of `from_inputs` and, if its label is given, `from_labels` (Shi et al., IJCAI 2021).
    """

    def __init__(self, width_in: int, label_width: int, layers: int, outputs: int) -> None:
        super().__init__()
        self.from_inputs = Linear(width_in, HIDDEN)
        self.from_labels = nn.Linear(label_width, HIDDEN, bias=False)
        nn.init.normal_(self.from_labels.weight, std=LABEL_SPREAD)
        self.norms = nn.ModuleList(nn.LayerNorm(HIDDEN) for _ in range(layers))
        self.layers = nn.ModuleList(Sage(HIDDEN, HIDDEN, 0, EncoderConfig()) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, outputs))

    def forward(self, h: Tensor, spans: Spans, dropout: Callable[[Tensor], Tensor] = lambda h: h) -> Tensor:
        """Return the [nodes, outputs] scores of a graph's nodes, given their [nodes, HIDDEN] first states."""
        for norm, layer in zip(self.norms, self.layers, strict=True):
            assert isinstance(layer, Sage)
            z = norm(h)
            parts = [layer.combine(z[span], z, block) for span, block in spans()]
            h = h + dropout((torch.cat(parts) if parts[1:] else parts[0]).relu_())
        return self.head(h)


class ReusedDropout:
    """Dropout that draws one table of masks, and reads it from a random row on. New masks would double a step's time.

    Args:
        rate: The share of entries that are dropped.
        like: A [rows, width] tensor of about the size of those that it will be applied to.
    """

    def __init__(self, rate: float, like: Tensor) -> None:
        self._masks = nn.functional.dropout(like.new_ones(3 * len(like), like.shape[1]), rate)

    def __call__(self, h: Tensor) -> Tensor:
        if len(h) >= len(self._masks):
            self._masks = self._masks.repeat(1 + len(h) // len(self._masks), 1)
        first = int(torch.randint(len(self._masks) - len(h), ()))
        return h * self._masks[first : first + len(h)]
