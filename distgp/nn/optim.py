"""The optimiser of all training, and its state as named tensors for checkpoints."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from distgp.io.tensors import Tensors

#: The names under which checkpoints hold AdamW's state.
SAVED_NAMES = {"exp_avg": "first", "exp_avg_sq": "second", "step": "step"}


def adamw(parameters: Iterable[Any], lr: float, weight_decay: float = 0.0) -> AdamW:
    return AdamW(parameters, lr, weight_decay=weight_decay, fused=True)


def parameters_of(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def backward(optimiser: Optimizer, loss: Tensor) -> list[Tensor]:
    """Set and return the gradients of this optimiser's parameters alone.

    Parameters that the loss does not use get zeros, so that a step does not depend on which worker's batch used them.
    """
    parameters = parameters_of(optimiser)
    optimiser.zero_grad()
    loss.backward(inputs=parameters)
    grads = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        grads.append(parameter.grad)
    return grads


def minimise(optimiser: Optimizer, loss: Tensor) -> None:
    """Take one step down the loss."""
    backward(optimiser, loss)
    optimiser.step()


def optimiser_state(optimiser: Optimizer, prefix: str) -> Tensors:
    """Return the optimiser's state as tensors whose names begin with `prefix`."""
    return {
        f"{prefix}.{SAVED_NAMES[name]}.{index}": tensor
        for index, state in optimiser.state_dict()["state"].items()
        for name, tensor in state.items()
    }


def load_optimiser_state(optimiser: Optimizer, prefix: str, saved: Mapping[str, Tensor]) -> None:
    """Restore the state that `optimiser_state` has returned."""
    state = {}
    for index, parameter in enumerate(parameters_of(optimiser)):
        state[index] = {name: saved[f"{prefix}.{saved_name}.{index}"] for name, saved_name in SAVED_NAMES.items()}
        for name in ("exp_avg", "exp_avg_sq"):  # the fused kernel needs these laid out as their parameter is
            state[index][name] = torch.empty_like(parameter).copy_(state[index][name])
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
