"""Bring columns to a mean of 0 and a variance of 1."""

import torch
from torch import Tensor

#: A column with a smaller standard deviation than this is constant but for rounding.
MIN_SPREAD = 1e-5


def inverse_spread(spread: Tensor, least: float = MIN_SPREAD) -> Tensor:
    """Return one over each standard deviation, or 0 where that is not above `least`."""
    return torch.where(spread > least, 1 / spread, 0)


def fit_standardiser(x: Tensor, least: float = MIN_SPREAD, added_variance: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return the mean of each column of the [..., n, width] rows, and the factor that standardises it.

    Args:
        x: The rows.
        least: A column with no larger standard deviation than this is constant, and gets the factor 0.
        added_variance: This is added to each column's variance, so that a column that hardly varies stays small.
    """
    variance, mean = torch.var_mean(x, -2, correction=0)
    return mean, torch.where(variance > least**2, (variance + added_variance).rsqrt(), 0)


def standardised(x: Tensor, mean: Tensor, scale: Tensor, limit: float) -> Tensor:
    """Return the rows standardised, with each value cut off at `limit` standard deviations."""
    return (x - mean).mul_(scale).clamp_(-limit, limit)
