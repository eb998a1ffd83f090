"""Operations on the rows of SciPy's CSR matrices. None needs sorted columns, which products do not have."""

import heapq

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, vstack

from distgp.jit import jit
from distgp.store.graph_store import split_by_cost

#: The most multiplications in one block of a product, which also bounds the block's entries.
BLOCK_WORK = 1 << 24


def from_pairs(pairs: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """Return a matrix with ones at the [n, 2] (row, column) pairs, which may repeat."""
    rows, columns = pairs.astype(np.int32).T
    return csr_array((np.ones(len(pairs), np.float32), (rows, columns)), shape).sign()


def row_numbers(matrix: csr_array) -> np.ndarray:
    """Return the row of each stored entry."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def with_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def scaled(matrix: csr_array, rows: np.ndarray | None = None, columns: np.ndarray | None = None) -> csr_array:
    """Return the matrix with each entry multiplied by the factors of its row and its column."""
    values = matrix.data
    if rows is not None:
        values = values * rows.repeat(np.diff(matrix.indptr))
    if columns is not None:
        values = values * columns[matrix.indices]
    return with_values(matrix, values.astype(np.float32))


def largest(matrix: csr_array, count: int, without: csr_array | None = None) -> csr_array:
    """Return each row's `count` largest entries in falling order, leaving out places where `without` has an entry.

    Equal entries keep their stored order.
    """
    count = min(count, matrix.shape[1])
    refused = _pattern(csr_array(matrix.shape) if without is None else without)
    kept, ptr = _largest(*_pattern(matrix), _values(matrix), *refused, count, matrix.shape[1])
    return csr_array((matrix.data[kept], matrix.indices[kept], ptr.astype(matrix.indptr.dtype)), matrix.shape)


def sampled(matrix: csr_array, count: int, rng: np.random.Generator) -> csr_array:
    """Return at most `count` random entries of each row of a 0/1 matrix, scaled so that the row keeps its sum."""
    kept = largest(with_values(matrix, rng.random(matrix.nnz, np.float32)), count)
    ones = with_values(kept, np.ones_like(kept.data))
    return scaled(ones, rows=np.diff(matrix.indptr) / np.diff(kept.indptr).clip(1))


def first_free(order: np.ndarray, count: int, taken: csr_array) -> csr_array:
    """Return a matrix whose rows have ones at the first `count` columns of `order` where `taken` has no entry."""
    wanted = np.minimum(count + np.diff(taken.indptr), len(order))
    ptr = np.concatenate([[0], wanted.cumsum()])
    places = np.arange(ptr[-1]) - ptr[:-1].repeat(wanted)
    kept = largest(csr_array((-places, order[places], ptr), taken.shape), count, taken)
    return with_values(kept, np.ones(kept.nnz, np.float32))


def values_at(matrix: csr_array, pattern: csr_array) -> np.ndarray:
    """Return the matrix's value, or zero, at each stored entry of `pattern`."""
    return _values_at(*_pattern(matrix), _values(matrix), *_pattern(pattern), matrix.shape[1])


def multiplications(left: csr_array, right: csr_array) -> torch.Tensor:
    """Return how many multiplications each row of `left @ right` takes."""
    return torch.from_numpy(with_values(left, np.ones_like(left.data)) @ np.diff(right.indptr)).long()


def most_alike(left: csr_array, right: csr_array, count: int) -> csr_array:
    """Return the `count` largest entries in each row of the square `left @ right`, without its diagonal.

    The product is computed in blocks of rows, and is never held whole.
    """
    itself = eye_array(left.shape[0], dtype=np.float32, format="csr")
    parts = split_by_cost(multiplications(left, right) + 1, BLOCK_WORK)
    return vstack([largest(left[part] @ right, count, itself[part]) for part in parts], "csr")


def _pattern(matrix: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix's offsets and columns, in the types that the kernels are compiled for."""
    return np.asarray(matrix.indptr, np.int64), np.asarray(matrix.indices, np.int32)


def _values(matrix: csr_array) -> np.ndarray:
    return np.ascontiguousarray(matrix.data, np.float32)


@jit()
def _largest(
    ptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    refused_ptr: np.ndarray,
    refused_columns: np.ndarray,
    count: int,
    width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the entries that `largest` keeps, and the offsets of the rows among them."""
    kept = np.empty(min(len(values), count * len(ptr)), np.int64)
    kept_ptr = np.zeros(len(ptr), np.int64)
    refused_in = np.full(width, -1, np.int32)
    end = 0
    for row in range(len(ptr) - 1):
        for position in range(refused_ptr[row], refused_ptr[row + 1]):
            refused_in[refused_columns[position]] = row
        # The best so far, as a heap whose first entry is the worst of them.
        best = [(values[0], 0) for _ in range(0)]
        for position in range(ptr[row], ptr[row + 1]):
            is_full = len(best) == count
            if (is_full and values[position] <= best[0][0]) or refused_in[columns[position]] == row:
                continue
            if is_full:
                heapq.heapreplace(best, (values[position], -position))
            else:
                heapq.heappush(best, (values[position], -position))
        for place in range(end + len(best) - 1, end - 1, -1):
            kept[place] = -heapq.heappop(best)[1]
            end += 1
        kept_ptr[row + 1] = end
    return kept[:end], kept_ptr


@jit()
def _values_at(
    ptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    wanted_ptr: np.ndarray,
    wanted_columns: np.ndarray,
    width: int,
) -> np.ndarray:
    found = np.empty(len(wanted_columns), np.float32)
    dense = np.zeros(width, np.float32)
    for row in range(len(ptr) - 1):
        for position in range(ptr[row], ptr[row + 1]):
            dense[columns[position]] = values[position]
        for position in range(wanted_ptr[row], wanted_ptr[row + 1]):
            found[position] = dense[wanted_columns[position]]
        for position in range(ptr[row], ptr[row + 1]):
            dense[columns[position]] = 0
    return found
