"""What linked nodes have in common, measured on a sample of edges and without labels."""

import torch
from torch import Tensor

#: `homophily` looks at this many principal components.
COMPONENTS = 8


def homophily(rows: Tensor, own: Tensor, linked: Tensor) -> Tensor:
    """The share of the features' signal that linked nodes have in common, from -1 to 1.

    `rows` [n, width] are random nodes; edge e joins `rows[own[e]]` to `linked[e]`. On the leading principal components,
    this is the covariance across edges over the variance above noise, whose largest eigenvalue is the median's
    (1 + √(width / n))² times (Marchenko and Pastur). So weak features do not pass for a useless graph. If features
    are a class mean plus noise, it estimates the share of same-class edges, adjusted for chance; a little too
    high where they are weak.
    """
    centred = (rows - rows.mean(0)).double()
    values, vectors = torch.linalg.eigh(centred.T @ centred / len(rows))
    used = values[values > 1e-8]
    if len(own) < 2 or not len(used):
        return rows.new_zeros(())
    noise = used.median() * (1 + (len(used) / len(rows)) ** 0.5) ** 2
    values, vectors = values[-COMPONENTS:], vectors[:, -COMPONENTS:].float()
    one, other = rows[own] @ vectors, linked @ vectors
    products = ((one - one.mean(0)) * (other - other.mean(0))).sum(1)
    doubt = 3 * products.std() / len(own) ** 0.5
    covariance = products.mean() - products.mean().clamp(-doubt, doubt)
    return (covariance / ((values - noise).clamp(min=0).sum() + 0.02 * values.sum())).clamp(-1, 1).float()


def shared_directions(one: Tensor, other: Tensor) -> Tensor:
    """A [width, width] map that stretches what the two ends of the given edges share, and shrinks the rest.

    It is regularised canonical correlation analysis, with each direction scaled by the root of its correlation.
    """
    if len(one) < 2:
        return torch.eye(one.shape[1], device=one.device)
    one, other = (one - one.mean(0)).double(), (other - other.mean(0)).double()
    values, vectors = torch.linalg.eigh((one.T @ one + other.T @ other) / (2 * len(one)))
    whiten = vectors * (values + values.mean()).clamp(min=1e-8).rsqrt()
    across = one.T @ other / len(one)
    correlations, directions = torch.linalg.eigh(whiten.T @ (across + across.T) @ whiten / 2)
    return (whiten @ directions * correlations.clamp(min=1e-4).sqrt()).float()
