"""Batch normalisation whose statistics do not depend on how a batch is divided among workers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class BatchNorm(nn.Module):
    """As `nn.BatchNorm1d`, but it also takes a batch of one row or none."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        #: A differentiable sum over all workers. The training loop sets it when there are several.
        self.total: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor, sample: Tensor | None = None) -> Tensor:
        """Statistics come from the rows `sample`, or from all."""
        if not self.training or (self.total is None and sample is None and len(x) > 1):
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, self.training
            )
        total = self.total or (lambda values: values)
        rows = (x if sample is None else x.index_select(0, sample)).to(self.bias.dtype)
        sums = total(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
        count = sums[-1].detach().clamp(min=1)
        mean = sums[:-1] / count
        variance = total((rows - mean).square().sum(0)) / count
        with torch.no_grad():
            rate = 0.1 * (count > 1).to(mean.dtype)
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), rate)
        return torch.addcmul(self.bias, x - mean, self.weight * (variance + 1e-5).rsqrt())
