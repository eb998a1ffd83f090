"""The encoder of typed and timed graphs: one network for each node type, which reads a node's history summaries.

Messages are averaged along each path before any weight meets them, as in SeHGNN (Yang et al., AAAI 2023). So every
path of relations has its own map into the hidden layer, and an embedding at time t needs only the summaries at t.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distgp.io.tensors import Tensors, under

#: Standardised summaries are cut off here.
MAX_DEVIATIONS = 4.0
#: Added to each column's variance, so that a nearly constant column stays small. A row's own numbers have variance 1.
MIN_VARIANCE = 0.1


class KindEncoder(nn.Module):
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
    def __init__(self, widths: Sequence[int], hidden: int, forecasts: Sequence[int]) -> None:
        super().__init__()
        self.width = hidden
        self.kinds = nn.ModuleList(
            KindEncoder(width, hidden, more) for width, more in zip(widths, forecasts, strict=True)
        )

    def of_kind(self, node_type: int) -> KindEncoder:
        encoder = self.kinds[node_type]
        assert isinstance(encoder, KindEncoder)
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
