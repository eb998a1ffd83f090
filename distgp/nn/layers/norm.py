"""Batch normalisation whose statistics do not depend on how a batch is divided among workers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

#: The defaults of `batch_norm`, so that both paths agree.
MOMENTUM = 0.1
EPS = 1e-5


class BatchNorm(nn.Module):
    """As `nn.BatchNorm1d`, but it also takes a batch of one row or none."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.running_mean = nn.Buffer(torch.zeros(width))
        self.running_var = nn.Buffer(torch.ones(width))
        #: A differentiable sum over all workers. The training loop sets it when there are several.
        self.all_reduce: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor, sample: Tensor | None = None) -> Tensor:
        """Statistics come from the rows `sample`, or from all."""
        if not self.training or (self.all_reduce is None and sample is None and len(x) > 1):
            return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
        total = self.all_reduce or (lambda values: values)
        rows = (x if sample is None else x.index_select(0, sample)).to(self.bias.dtype)
        sums = total(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
        count = sums[-1].detach().clamp(min=1)
        mean = sums[:-1] / count
        variance = total((rows - mean).square().sum(0)) / count
        with torch.no_grad():
            rate = MOMENTUM * (count > 1).to(mean.dtype)
            # Through `data`, or an earlier call of `batch_norm` in this step would refuse its backward pass.
            self.running_mean.data.lerp_(mean, rate)
            self.running_var.data.lerp_(variance * count / (count - 1).clamp(min=1), rate)
        return torch.addcmul(self.bias, x - mean, self.weight * (variance + EPS).rsqrt())
