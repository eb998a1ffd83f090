"""AdamW on torch's fused kernel, with its state as plain named tensors for checkpoints.

`torch.optim`'s classes import the compiler stack, which costs every worker seconds at start-up.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class Adam:
    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        self.parameters, self.lr, self.weight_decay = list(parameters), lr, weight_decay
        self._first = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._second = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._steps = [torch.zeros((), device=parameter.device) for parameter in self.parameters]

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Of this optimiser's parameters alone, with zeros for those that the loss does not use."""
        return list(torch.autograd.grad(loss, self.parameters, materialize_grads=True))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], lr_factor: float = 1.0) -> None:
        # The fused kernel walks memory, so a gradient must be laid out as its parameter is.
        laid_out = [
            gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
            for gradient, parameter in zip(gradients, self.parameters, strict=True)
        ]
        adamw(
            self.parameters,
            laid_out,
            self._first,
            self._second,
            [],
            self._steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.lr * lr_factor,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def state(self, prefix: str) -> dict[str, Tensor]:
        """The live tensors: copy into them to restore."""
        groups = {"first": self._first, "second": self._second, "step": self._steps}
        return {f"{prefix}.{name}.{n}": tensor for name, group in groups.items() for n, tensor in enumerate(group)}
