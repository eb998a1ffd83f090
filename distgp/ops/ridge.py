"""Ridge regression. Every function takes further leading axes, such as tasks or folds, and solves in float64."""

import torch
from torch import Tensor

#: A row's leverage is kept this far below 1, so that leaving the row out does not divide by zero.
MIN_SLACK = 1e-3


def gram_matrix(rows: Tensor) -> Tensor:
    """Return rowsᵀ · rows in float64. Over thousands of rows, float32's rounding can exceed a ridge penalty."""
    rows = rows.double()
    return rows.mT @ rows


def solve(gram: Tensor, targets: Tensor, penalty: float | Tensor) -> Tensor:
    """Return (gram + penalty · I)⁻¹ · targets in float32, for [..., k, k] matrices and [..., k, outputs] targets."""
    factor = torch.linalg.cholesky(gram + penalty * torch.eye(gram.shape[-1], device=gram.device))
    return torch.cholesky_solve(targets.double(), factor).float()


def ridge(x: Tensor, y: Tensor, penalty: float | Tensor) -> Tensor:
    """Return the weights that minimise ‖x · w − y‖² + penalty · ‖w‖², from the smaller of the two equal systems.

    Args:
        x: The [..., n, width] inputs.
        y: The [..., n, outputs] targets.
        penalty: One number, or a [..., 1, 1] tensor of several.

    Returns:
        The [..., width, outputs] weights.
    """
    if x.shape[-2] < x.shape[-1]:
        return x.mT @ solve(gram_matrix(x.mT), y, penalty)
    return solve(gram_matrix(x), x.mT.double() @ y.double(), penalty)


def ridge_likeness(labelled: Tensor, asked: Tensor, penalty: float) -> Tensor:
    """Return how much each prediction of a ridge regression falls without each of its rows, per unit of residual.

    Args:
        labelled: The [n, width] rows that it was fitted to.
        asked: The [m, width] rows that it predicts for.
        penalty: Its penalty.

    Returns:
        An [m, n] tensor.
    """
    if len(labelled) < labelled.shape[1]:
        mapped = solve(gram_matrix(labelled.T), labelled, penalty).T
    else:
        mapped = solve(gram_matrix(labelled), labelled.T, penalty)
    leverage = (labelled * mapped.T).sum(1)
    return asked @ mapped / (1 - leverage).clamp(min=MIN_SLACK)
