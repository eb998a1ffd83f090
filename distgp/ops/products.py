"""The sparse and dense matrix products of encoders, and the normalised edge weights that they take.

`aggregate` and `edge_dot` need no row for each edge in memory. Each is the other's gradient, so both can be
differentiated twice. Two private operators of torch make products faster; without them, public ones take over.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from distgp.sampling.backends import kernels
from distgp.sampling.batches import Block, DegreeInfo, SparsityPattern, widened

#: oneDNN builds a kernel for each new shape, which only a product of about a millisecond repays.
MIN_MULTIPLICATIONS = 1 << 25
#: From this many edges, a GPU's sums outside training are a CSR product. `embedding_bag` gives each row one thread
#: for each column, so all others would wait for a hub.
MIN_CSR_EDGES = 1 << 18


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


def _runs(private_operator: Callable[..., Tensor], *arguments: Any) -> bool:
    """Return whether this torch still has an operator that it does not promise, and takes these arguments for it."""
    try:
        private_operator(*arguments)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def _fused_edge_dot(targets: Tensor, table: Tensor, pattern: SparsityPattern) -> Tensor:
    """Compute `edge_dot` by a private operator of torch, which needs no row for each edge."""
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(
        targets.contiguous(), table.contiguous(), pattern.col, pattern.ptr, pattern.row, 0
    )


@cache
def has_fused_edge_dot() -> bool:
    one_edge = SparsityPattern(torch.arange(2), torch.arange(1), 1)
    return _runs(_fused_edge_dot, torch.ones(1, 1), torch.ones(1, 1), one_edge)


class _EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, targets: Tensor, table: Tensor, pattern: SparsityPattern) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(targets, table)
        if table.dtype == targets.dtype and len(pattern.col) and has_fused_edge_dot():
            return _fused_edge_dot(targets, table, pattern)
        return (targets.index_select(0, pattern.row) * table.index_select(0, pattern.col)).sum(1)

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


def _csr_matrix(weight: Tensor | None, pattern: SparsityPattern) -> Tensor:
    values = torch.ones_like(pattern.col, dtype=torch.float32) if weight is None else weight.float()
    shape = (pattern.targets, pattern.sources)
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors a beta feature.
        return torch.sparse_csr_tensor(pattern.ptr, pattern.col, values, shape, check_invariants=False)


def aggregate(table: Tensor, weight: Tensor | None, pattern: SparsityPattern) -> Tensor:
    """Sum, for each target, the weighted rows of its edges' sources.

    Args:
        table: [sources, width] the rows to sum.
        weight: [edges] a factor for each edge, or None for ones.
        pattern: The edges, grouped by target.

    Returns:
        The [targets, width] sums. A target without edges gets zeros.
    """
    is_training = torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled()
    if table.is_cuda and not is_training and table.dtype == torch.float32 and len(pattern.col) >= MIN_CSR_EDGES:
        return _csr_matrix(weight, pattern) @ table
    if table.requires_grad:
        return _Aggregate.apply(_full(table), weight, pattern)
    return widened(_Aggregate.apply(table, weight, pattern))  # the table may be all features, so it is not copied


def edge_dot(targets: Tensor, table: Tensor, pattern: SparsityPattern) -> Tensor:
    """Return the [edges] dot products of each edge's row in `targets` with its source's row in `table`."""
    return _EdgeDot.apply(_full(targets), _full(table) if table.requires_grad else table, pattern)


def row_sum(values: Tensor, pattern: SparsityPattern) -> Tensor:
    """Sum per-edge values over each target's edges."""
    return values.new_zeros(pattern.targets, *values.shape[1:]).index_add(0, pattern.row, values)


def pool(rows: Tensor, ptr: Tensor, how: str = "sum") -> Tensor:
    """Return the [groups, width] "sum" or "mean" of each run of rows `rows[ptr[g]:ptr[g + 1]]`."""
    runs = SparsityPattern(ptr, torch.arange(len(rows), device=rows.device), len(rows))
    total = row_sum(_full(rows), runs)
    return total / ptr.diff().clamp(min=1)[:, None] if how == "mean" else total


def is_loop(block: Block) -> Tensor:
    """Return an [edges] mask of the edges that join a node to itself."""
    info = block.surroundings
    if info is None:
        return block.pattern.col == block.pattern.row
    return info.source_nodes == info.target_nodes.index_select(0, block.pattern.row)


def gcn_weights(block: Block, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Return the entries of D^-½ Â D^-½: those of the [edges], and those of the [targets] diagonal.

    Â is the adjacency A, with a loop of weight 1 added to each node that has none.
    """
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
    """Return the [edges] weights under which a sum over the sampled edges estimates the sum over all. None is ones."""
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
    """Return whether oneDNN multiplies faster than `torch.mm` here, and can be called.

    It does with AVX-512, which MKL leaves unused on AMD's processors. With AVX2 both are equally fast.
    """
    is_faster = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_faster and _runs(_times_transposed, torch.ones(1, 1), torch.ones(1, 1))


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left · rightᵀ + bias by the private operator that `torch.compile` emits.

    The public way to call oneDNN copies both operands.
    """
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
    """Compute `torch.nn.functional.linear`, through oneDNN where that is faster."""
    is_plain = x.is_cpu and x.dim() == 2 and x.dtype == weight.dtype == torch.float32
    is_large = len(x) * weight.numel() >= MIN_MULTIPLICATIONS
    if is_plain and is_large and prefers_onednn() and not torch.is_autocast_enabled("cpu"):
        return _OneDnnLinear.apply(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
