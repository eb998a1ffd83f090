"""Gradient descent on many tasks at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.optim import adamw, minimise


def descend(
    start: Tensors,
    loss: Callable[[Tensors], Tensor],
    steps: int,
    lr: float,
    weight_decay: float = 0.0,
    merit: Callable[[Tensors], Tensor] | None = None,
) -> Tensors:
    """Adam on parameters whose first axis is the task. `loss` gives one value per task, so the tasks stay apart.

    With a `merit` from validation labels, each task keeps its best step, and the latest of equally good ones.
    """
    parameters = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
        for name, tensor in start.items()
    }
    optimiser = adamw(parameters.values(), lr, weight_decay)
    kept = {name: tensor.detach() for name, tensor in parameters.items()}
    best = None
    if merit:
        kept = {name: tensor.clone() for name, tensor in kept.items()}
        best = merit(kept)
    for _ in range(steps):
        with torch.enable_grad():
            minimise(optimiser, loss(parameters).sum())
        if merit and best is not None:
            with torch.no_grad():
                now = merit(parameters)
                better, best = now >= best, best.maximum(now)
                for name, tensor in parameters.items():
                    kept[name] = torch.where(better.view(-1, *[1] * (tensor.dim() - 1)), tensor, kept[name])
    return kept
