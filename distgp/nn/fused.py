"""A layer's sum over edges and its matrix product as one operation, where the rows come from main memory."""

from typing import Any

import torch
from torch import Tensor

from distgp.sampling.backends import kernels
from distgp.sampling.batches import Block
from distgp.sampling.topology import check_ids

#: A smaller table stays in the processor's cache, and leaves no wait to hide.
MIN_TABLE_BYTES = 32 << 20
#: Narrower rows are summed faster by `embedding_bag`.
MIN_WIDTH = 256


def can_fuse(table: Tensor, matrix: Tensor) -> bool:
    """Whether the kernel can multiply rows of `table` by `matrix`, and is the faster way. It uses one thread."""
    if table.shape[1] < MIN_WIDTH or table.nbytes < MIN_TABLE_BYTES or torch.get_num_threads() > 1:
        return False
    plain = table.dtype == matrix.dtype == torch.float32 and table.is_contiguous() and not table.requires_grad
    if not plain or torch.is_autocast_enabled("cpu") or not kernels(table):
        return False
    from distgp.nn.fused_kernel import COLUMNS, SUITS_PROCESSOR

    return SUITS_PROCESSOR and len(matrix) % COLUMNS == 0


class _SumLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, table: Tensor, col: Tensor, row: Tensor, weight: Tensor, targets: int
    ) -> Tensor:
        from distgp.nn.fused_kernel import COLUMNS, LINE, TILE, sum_and_multiply

        check_ids(col, 0, len(table))
        rows, width = targets + -targets % TILE, table.shape[1]
        panels = torch.nn.functional.pad(matrix.detach(), (0, -width % LINE)).unflatten(0, (-1, COLUMNS)).mT
        sums, out = table.new_empty(rows, panels.shape[1]), table.new_zeros(rows, len(matrix))
        sum_and_multiply(*(t.contiguous().numpy() for t in (table, col, row, weight.float(), panels, sums, out)))
        ctx.save_for_backward(sums[:targets, :width])
        return out.resize_(targets, len(matrix))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.T @ ctx.saved_tensors[0], *[None] * 5


def _own(block: Block) -> Tensor:
    return torch.arange(block.pattern.targets) if block.own is None else block.own


def own_linear(table: Tensor, block: Block, matrix: Tensor) -> Tensor:
    """`block.own_rows(table) @ matrix.T`. Only `matrix` gets a gradient."""
    targets = block.pattern.targets
    return _SumLinear.apply(matrix, table, _own(block), torch.arange(targets), torch.ones(targets), targets)


def mix_linear(table: Tensor, block: Block, weight: Tensor | None, diagonal: Tensor | None, matrix: Tensor) -> Tensor:
    """`Convolution.mix`, with these coefficients, times `matrix.T`. Only `matrix` gets a gradient."""
    pattern = block.pattern
    col, row, weight = pattern.col, pattern.row, torch.ones(len(pattern.col)) if weight is None else weight
    if diagonal is not None:  # each target's own row becomes its last edge
        targets = torch.arange(pattern.targets)
        places = torch.cat([torch.arange(len(col)) + row, pattern.ptr[1:] + targets])
        joined = map(torch.cat, ([col, _own(block)], [row, targets], [weight, diagonal.expand(len(targets))]))
        col, row, weight = (torch.empty_like(values).scatter_(0, places, values) for values in joined)
    return _SumLinear.apply(matrix, table, col, row, weight, pattern.targets)
