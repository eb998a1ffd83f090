"""Dense products, by the kernel that suits the processor."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

#: oneDNN builds a kernel for each new shape, which only a product of about a millisecond repays.
MIN_MULTIPLICATIONS = 1 << 25
#: LLVM's names for the instructions that multiply bfloat16: x86's two, and Arm's.
BFLOAT16_FEATURES = ("avx512bf16", "amx-bf16", "bf16")


@cache
def prefers_onednn() -> bool:
    """With AVX-512. MKL, which `torch.mm` calls, leaves it unused on AMD's processors; with AVX2 both are as fast."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def multiplies_bfloat16(device_type: str) -> bool:
    """Whether the hardware does. Emulated, such products are slower than in float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features()
    return any(features.get(name) for name in BFLOAT16_FEATURES)


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left · rightᵀ + bias. This is the operator that `torch.compile` emits; the public way copies both operands."""
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T) if for_x else None,
            linear(grad.T, x.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    is_plain = x.is_cpu and x.dim() == 2 and x.dtype == weight.dtype == torch.float32
    is_large = len(x) * weight.numel() >= MIN_MULTIPLICATIONS
    if is_plain and is_large and prefers_onednn() and not torch.is_autocast_enabled("cpu"):
        return _OneDnnLinear.apply(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
