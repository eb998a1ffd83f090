"""Ridge regression for many tasks at once, in closed form."""

import torch
from torch import Tensor

from distgp.tasks.task import PaddedTasks


def fit_ridge(x: Tensor, batch: PaddedTasks, penalty: float) -> tuple[Tensor, Tensor]:
    """[T, 1, width] weights and [T, 1] intercepts from [T, S, width] vectors. `penalty` scales their variance."""
    mask = batch.mask[..., None]
    count = mask.sum(1, keepdim=True)
    centre, level = (x * mask).sum(1, keepdim=True) / count, batch.mean(batch.labels)[:, None]
    x, y = ((x - centre) * mask).double(), ((batch.labels - level)[..., None] * mask).double()
    ridge = (penalty * x.square().sum((1, 2), keepdim=True) / count).clamp(min=1e-12)
    few = x.shape[1] < x.shape[2]  # solve the smaller of the two equivalent systems
    gram = x @ x.mT if few else x.mT @ x
    gram = gram + ridge * torch.eye(gram.shape[1], device=x.device)
    factor = torch.linalg.cholesky(gram)
    weight = (x.mT @ torch.cholesky_solve(y, factor) if few else torch.cholesky_solve(x.mT @ y, factor)).mT.float()
    return weight, level - (weight * centre).sum(2)
