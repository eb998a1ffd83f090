"""Sparse products without a row per edge in memory. Each is the other's gradient, so both differentiate twice."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from distgp.sampling.backends import kernels
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern, widened

#: oneDNN builds a kernel for each new shape, which only a product of about a millisecond repays.
MIN_MULTIPLICATIONS = 1 << 25
#: LLVM's names for the instructions that multiply bfloat16: x86's two, and Arm's.
BFLOAT16_FEATURES = ("avx512bf16", "amx-bf16", "bf16")


def _sum_rows(table: Tensor, weight: Tensor | None, pattern: SparsityPattern) -> Tensor:
    half = table.dtype == torch.float16
    if not len(pattern.col):
        return table.new_zeros(pattern.targets, table.shape[1], dtype=torch.float32 if half else None)
    table = table.detach().contiguous()
    if half and (compiled := kernels(table)):
        out = torch.empty(pattern.targets, table.shape[1])
        factors = torch.ones(len(pattern.col)) if weight is None else weight.detach().float()
        arrays = (table.view(torch.int16), pattern.ptr, pattern.col, factors, out)
        compiled.sum_half_rows(*(array.contiguous().numpy() for array in arrays))
        return out
    col = pattern.col
    if half:  # sums in half precision would overflow
        table, col = table.index_select(0, col).float(), torch.arange(len(col), device=col.device)
    weight = None if weight is None else weight.detach().to(table.dtype)
    return embedding_bag(col, table, pattern.ptr, mode="sum", per_sample_weights=weight, include_last_offset=True)


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, weight: Tensor | None, pattern: SparsityPattern) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(table if ctx.needs_input_grad[1] else None, weight)
        return _sum_rows(table, weight, pattern)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        table, weight = ctx.saved_tensors
        return (
            _scatter(grad, weight, ctx.pattern) if ctx.needs_input_grad[0] else None,
            edge_dot(grad, table, ctx.pattern) if ctx.needs_input_grad[1] else None,
            None,
        )


class _EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, targets: Tensor, table: Tensor, pattern: SparsityPattern) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(targets, table)
        if table.dtype != targets.dtype or not len(pattern.col):
            return (targets.index_select(0, pattern.row) * table.index_select(0, pattern.col)).sum(1)
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(
            targets.contiguous(), table.contiguous(), pattern.col, pattern.ptr, pattern.row, 0
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        targets, table = ctx.saved_tensors
        return (
            aggregate(table, grad, ctx.pattern) if ctx.needs_input_grad[0] else None,
            _scatter(targets, grad, ctx.pattern) if ctx.needs_input_grad[1] else None,
            None,
        )


def _scatter(rows: Tensor, weight: Tensor | None, pattern: SparsityPattern) -> Tensor:
    transposed, order = pattern.transposed
    return aggregate(rows, None if weight is None else weight.index_select(0, order), transposed)


def _full(values: Tensor) -> Tensor:
    return values.float() if values.dtype == torch.bfloat16 else values


def aggregate(table: Tensor, weight: Tensor | None, pattern: SparsityPattern) -> Tensor:
    """[targets, width]: for each target, the sum over its edges of weight · table[source]."""
    if table.requires_grad:
        return _Aggregate.apply(_full(table), weight, pattern)
    return widened(_Aggregate.apply(table, weight, pattern))  # it may be all of the features, so it is not copied


def edge_dot(targets: Tensor, table: Tensor, pattern: SparsityPattern) -> Tensor:
    """[edges]: for each edge, targets[target] · table[source]."""
    return _EdgeDot.apply(_full(targets), _full(table) if table.requires_grad else table, pattern)


def row_sum(values: Tensor, pattern: SparsityPattern) -> Tensor:
    """Sum per-edge values over each target's edges."""
    return values.new_zeros(pattern.targets, *values.shape[1:]).index_add(0, pattern.row, values)


def pool(rows: Tensor, ptr: Tensor, how: str = "sum") -> Tensor:
    """The "sum" or "mean" of each run of rows `ptr[g]:ptr[g + 1]`."""
    runs = SparsityPattern(ptr, torch.arange(len(rows), device=rows.device), len(rows))
    total = row_sum(_full(rows), runs)
    return total / ptr.diff().clamp(min=1)[:, None] if how == "mean" else total


def is_loop(block: Block) -> Tensor:
    """[edges] whether an edge joins a node to itself."""
    info = block.surroundings
    if info is None:
        return block.pattern.col == block.pattern.row
    return info.source_nodes == info.target_nodes.index_select(0, block.pattern.row)


def gcn_weights(block: Block, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The entries of D^-½ Â D^-½ for the edges and for the diagonal. Â has a loop of weight 1 wherever A has none."""
    if "gcn" in block.memo:
        return block.memo["gcn"]
    pattern = block.pattern
    info = block.surroundings
    if info is None and block.weight is None and not len(pattern.col):
        ones = torch.ones(pattern.targets, dtype=dtype, device=pattern.col.device)
        return ones[:0], ones
    looped = is_loop(block)
    weight = sum_weights(block)
    if weight is None:
        weight = torch.ones_like(looped, dtype=dtype)
    if info is None:
        diagonal = row_sum(weight * looped, pattern) + (row_sum(looped.to(dtype), pattern) == 0)
        target = inverse_root(row_sum(weight * ~looped, pattern) + diagonal)
        source = target.index_select(0, pattern.col)
    else:
        diagonal = info.loop[info.target_nodes].abs()
        target = _normaliser(info, info.target_nodes)
        if len(info.strength) < len(pattern.col):  # many edges over few nodes, as in inference
            source = _normaliser(info, slice(None)).index_select(0, info.source_nodes)
        else:
            source = _normaliser(info, info.source_nodes)
    result = weight * ~looped * source * target.index_select(0, pattern.row), diagonal * target * target
    if not weight.requires_grad:
        block.memo["gcn"] = result
    return result


def sum_weights(block: Block) -> Tensor | None:
    """Edge weights under which a sum over the sampled edges estimates the sum over all."""
    if block.surroundings is None or block.surroundings.scale is None:
        return block.weight
    scale = block.surroundings.scale.index_select(0, block.pattern.row)
    return scale if block.weight is None else scale * block.weight


def _normaliser(info: DegreeInfo, nodes: Tensor | slice) -> Tensor:
    loop = info.loop[nodes]
    return inverse_root((info.strength[nodes] - loop.clamp(min=0)) * info.kept + loop.abs())


def inverse_root(degree: Tensor) -> Tensor:
    return degree.clamp(min=1e-12).rsqrt() * (degree > 0)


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
