"""A Numba kernel that sums rows of a large table and multiplies the sums by a matrix, both at once.

Done one after the other, the sum waits for memory and the product for arithmetic. Here each piece of the product
prefetches the rows that the next tile's sums will need, which hides about half of that wait.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from distgp.sampling.kernels import kernel, prefetch

#: A piece of the product has so many rows and columns. It fills 12 of AVX2's 16 registers.
ROWS, COLUMNS = 6, 16
#: Rows that are summed ahead of the product.
TILE = 4 * ROWS
#: The float32 values in a cache line.
LINE = 16

_features = binding.get_host_cpu_features()
#: The only kind on which it has been timed. With wider registers the maths library's own product may well win.
SUITS_PROCESSOR = bool(_features.get("avx2") and _features.get("fma") and not _features.get("avx512f"))

_VECTOR = ir.VectorType(ir.FloatType(), COLUMNS)


class _Vector(types.Type):
    """`COLUMNS` float32 values in registers."""


_vector = _Vector("distgp_vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@intrinsic
def _load(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _VECTOR.as_pointer()), align=4)

    return _vector(types.int64), build


@intrinsic
def _store(_: Any, address: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _VECTOR.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(types.int64, _vector), build


@intrinsic
def _add_scaled(_: Any, total: Any, address: Any, vector: Any) -> Any:
    """total + (the float32 at `address`) · vector."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factor = builder.load(builder.inttoptr(arguments[1], ir.FloatType().as_pointer()))
        first = builder.insert_element(_VECTOR(None), factor, ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), COLUMNS)(None))
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{COLUMNS}f32")
        return builder.call(function, [spread, arguments[2], arguments[0]])

    return _vector(_vector, types.int64, _vector), build


@kernel
def _multiply(left: int, stride: int, panel: int, out: int, step: int, coming: np.ndarray) -> None:
    """out += left · panel for one piece, by address and with the strides in bytes. It prefetches the rows `coming`."""
    a, b, c = _load(out), _load(out + step), _load(out + 2 * step)
    d, e, f = _load(out + 3 * step), _load(out + 4 * step), _load(out + 5 * step)
    for offset in range(0, stride, 4 * LINE):
        for row in range(len(coming)):
            prefetch(coming[row] + offset)
        for inner in range(LINE):
            right, at = _load(panel + COLUMNS * (offset + 4 * inner)), left + offset + 4 * inner
            a, b = _add_scaled(a, at, right), _add_scaled(b, at + stride, right)
            c, d = _add_scaled(c, at + 2 * stride, right), _add_scaled(d, at + 3 * stride, right)
            e, f = _add_scaled(e, at + 4 * stride, right), _add_scaled(f, at + 5 * stride, right)
    for row in range(len(coming)):
        prefetch(coming[row] + stride)
    _store(out, a), _store(out + step, b), _store(out + 2 * step, c)
    _store(out + 3 * step, d), _store(out + 4 * step, e), _store(out + 5 * step, f)


@kernel
def _add_rows(
    sources: np.ndarray, width: int, row: np.ndarray, weight: np.ndarray, sums: np.ndarray, low: int, high: int
) -> None:
    """Add the edges from `low` up to `high`, whose rows have the addresses `sources`."""
    factors, tail = np.int64(weight.ctypes.data), 4 * (width - COLUMNS)
    while low < high:
        stop, total = low + 1, np.int64(sums.ctypes.data) + row[low] * sums.strides[0]
        while stop < high and row[stop] == row[low]:
            stop += 1
        last = _load(total + tail)  # it may overlap the vector before it, so it is read before that is written
        for edge in range(low, stop):
            last = _add_scaled(last, factors + 4 * edge, _load(sources[np.uint64(edge)] + tail))
        for offset in range(0, tail, 4 * COLUMNS):
            some = _load(total + offset)
            for edge in range(low, stop):
                some = _add_scaled(some, factors + 4 * edge, _load(sources[np.uint64(edge)] + offset))
            _store(total + offset, some)
        _store(total + tail, last)
        low = stop


@kernel
def sum_and_multiply(
    table: np.ndarray,
    col: np.ndarray,
    row: np.ndarray,
    weight: np.ndarray,
    panels: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """sums[i] = Σ weight[e] · table[col[e]] over the edges with row[e] = i, and out += sums · matrix.

    `row` ascends, and `table` has at least `COLUMNS` columns. `sums` and `out` have whole tiles of rows. `panels` is
    the matrix as [panels, width, COLUMNS]; its width and that of `sums` are padded to whole lines.
    """
    width, pieces = table.shape[1], len(panels) * (TILE // ROWS)
    addresses = np.int64(table.ctypes.data) + col * table.strides[0]
    bounds = np.searchsorted(row, np.arange(0, len(sums) + 2 * TILE, TILE))
    sums[:TILE] = 0
    _add_rows(addresses, width, row, weight, sums, 0, bounds[1])
    for tile in range(len(sums) // TILE):
        sums[(tile + 1) * TILE : (tile + 2) * TILE] = 0
        first, count = bounds[tile + 1], bounds[tile + 2] - bounds[tile + 1]
        low = first
        for piece in range(pieces):
            panel, top = piece // (TILE // ROWS), tile * TILE + piece % (TILE // ROWS) * ROWS
            high = first + count * (piece + 1) // pieces
            _multiply(
                np.int64(sums.ctypes.data) + top * sums.strides[0],
                sums.strides[0],
                np.int64(panels.ctypes.data) + panel * panels.strides[0],
                np.int64(out.ctypes.data) + top * out.strides[0] + 4 * COLUMNS * panel,
                out.strides[0],
                addresses[low:high],
            )
            _add_rows(addresses, width, row, weight, sums, low, high)
            low = high
