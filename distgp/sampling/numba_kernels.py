"""Numba kernels for the loops at which torch is slow on a CPU. They do not check their indices.

Each has an equivalent in plain torch, which serves GPUs and which the tests compare it with.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from distgp.jit import jit
from distgp.sampling import keys

STEP, FIRST, SECOND = (np.uint64(value % 2**64) for value in (keys.STEP, keys.FIRST, keys.SECOND))
#: If a node has this many neighbours for each node of its subgraph, its row is searched and not scanned.
HUB_FACTOR = 40
#: Rows are prefetched this many edges ahead, by their first four cache lines.
PREFETCH_EDGES = 8

kernel = jit(nogil=True, error_model="numpy", fastmath={"contract"})


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), int32(0), int32(2), int32(1)])
        return context.get_dummy_value()

    return types.void(types.int64), build


@intrinsic
def _widen(_: Any, value: Any) -> Any:
    """Convert a float16 to float32. Numba has no float16, so the value comes as its int16 bits."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), build


@kernel
def _mix(state: np.uint64, index: int) -> np.uint64:
    x = np.uint64(index + 1) * STEP + state
    x = (x ^ (x >> np.uint64(30))) * FIRST
    x = (x ^ (x >> np.uint64(27))) * SECOND
    return x ^ (x >> np.uint64(31))


@kernel
def pick_edges(starts: np.ndarray, degrees: np.ndarray, nodes: np.ndarray, ptr: np.ndarray, key: int) -> np.ndarray:
    """Sample edges without replacement by Floyd's algorithm, as `backends.pick_keyed` does in torch."""
    edges = np.empty(ptr[-1], np.int64)
    for row in range(len(nodes)):
        first, count = ptr[row], ptr[row + 1] - ptr[row]
        start, degree = starts[row], degrees[row]
        state = _mix(np.uint64(key), nodes[row])
        for slot in range(count):
            last = degree - count + slot
            edge = start + last
            if count < degree:
                drawn = start + np.int64((_mix(state, slot) & np.uint64(2**63 - 1)) % np.uint64(last + 1))
                taken = False
                for earlier in range(first, first + slot):
                    taken |= edges[earlier] == drawn
                edge = edge if taken else drawn
            edges[first + slot] = edge
    return edges


@kernel
def _grown(array: np.ndarray, needed: int) -> np.ndarray:
    larger = np.empty(2 * needed, array.dtype)
    larger[: len(array)] = array
    return larger


@kernel
def _scan(col: np.ndarray, start: int, stop: int, member: np.ndarray, edges: np.ndarray, found: int) -> int:
    for edge in range(start, stop):
        edges[np.uint64(found)] = edge
        found += member[np.uint64(col[np.uint64(edge)])]
    return found


@kernel
def _search(col: np.ndarray, start: int, stop: int, wanted: np.ndarray, edges: np.ndarray, found: int) -> int:
    for node in wanted:
        start += int(np.searchsorted(col[start:stop], node))
        if start < stop and col[start] == node:
            edges[found] = start
            found += 1
    return found


@kernel
def induce(ptr: np.ndarray, col: np.ndarray, nodes: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the edges inside each group of ascending nodes, as (ptr, source positions, edge ids).

    See `GraphStore.induce` for the arguments.
    """
    member, place = np.zeros(len(ptr) - 1, np.uint8), np.empty(len(ptr) - 1, np.int64)
    out = np.zeros(len(nodes) + 1, np.int64)
    edges, sources = np.empty(8 * len(nodes), np.int64), np.empty(8 * len(nodes), np.int64)
    found = 0
    for group in range(len(groups) - 1):
        first, last = groups[group], groups[group + 1]
        for index in range(first, last):
            member[nodes[index]], place[nodes[index]] = 1, index
            prefetch(np.int64(col.ctypes.data) + np.int64(ptr[nodes[index]]) * col.itemsize)
        for index in range(first, last):
            if found + last - first >= len(edges):
                edges, sources = _grown(edges, found + last - first + 1), _grown(sources, found + last - first + 1)
            start, stop = np.int64(ptr[nodes[index]]), np.int64(ptr[nodes[index] + 1])
            if stop - start > HUB_FACTOR * (last - first):
                found = _search(col, start, stop, nodes[first:last], edges, found)
            else:
                found = _scan(col, start, stop, member, edges, found)
            out[index + 1] = found
            for slot in range(out[index], found):
                sources[slot] = place[col[edges[slot]]]
        for index in range(first, last):
            member[nodes[index]] = 0
    return out, sources[:found], edges[:found]


@kernel
def sum_half_rows(table: np.ndarray, ptr: np.ndarray, col: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """Set out[i] = Σ weight[e] · table[col[e]] over row i's edges, in float32. torch would sum into float16."""
    stride, address = table.strides[0], np.int64(table.ctypes.data)
    for row in range(len(ptr) - 1):
        total = out[row]
        total[:] = 0
        for edge in range(ptr[row], ptr[row + 1]):
            if edge + PREFETCH_EDGES < len(col):
                for offset in (0, 64, 128, 192):
                    prefetch(address + col[edge + PREFETCH_EDGES] * stride + offset)
            source, factor = table[col[edge]], weight[edge]
            for column in range(table.shape[1]):
                total[column] += factor * _widen(source[column])


@njit(inline="always")
def _add_scaled(total: np.ndarray, factor: np.float32, row: np.ndarray) -> None:
    for column in range(len(total)):
        total[column] += factor * row[column]


@kernel
def pool_rectified(
    table: np.ndarray,
    ptr: np.ndarray,
    col: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    links: np.ndarray,
    sent: np.ndarray,
    share: np.ndarray,
    graph_ptr: np.ndarray,
    sums: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """Add Σ share[i] · ReLU(bias + Σ weight[e] · table[col[e]] + links[i] · sent[g]) over graph g's rows to sums[g].

    Unless `slopes` is empty, add that sum's derivative by each entry of sent[g] to slopes[g]. No row is ever written to
    memory; see `PooledGcn._pooled_nodes`.
    """
    width = table.shape[1]
    h = np.empty(width, table.dtype)
    for graph in range(len(graph_ptr) - 1):
        total = sums[graph]
        for row in range(graph_ptr[graph], graph_ptr[graph + 1]):
            for column in range(width):
                h[column] = bias[column]
            for edge in range(ptr[row], ptr[row + 1]):
                _add_scaled(h, weight[edge], table[col[edge]])
            for token in range(links.shape[1]):
                _add_scaled(h, links[row, token], sent[graph, token])
            for column in range(width):
                slope = share[row] * np.float32(h[column] > 0)
                total[column] += slope * h[column]
                h[column] = slope
            if len(slopes):
                for token in range(links.shape[1]):
                    _add_scaled(slopes[graph, token], links[row, token], h)
