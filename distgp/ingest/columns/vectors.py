"""Check feature rows, and give them the store's type."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.ingest.staged import Dtype
from distgp.settings import Missing
from distgp.store.reader import list_column
from distgp.tables.limits import row_slices, rows_per_slice


def column_sums(x: np.ndarray) -> np.ndarray:
    """[2, width]: the sum and the number of each column's finite values. These add up over slices."""
    finite = np.isfinite(x)
    return np.stack([np.where(finite, x, 0).sum(axis=0, dtype=np.float64), finite.sum(axis=0)])


def fill_values(missing: Missing, sums: Callable[[], Any]) -> np.ndarray | float | None:
    """What `feature_column` puts in the gaps."""
    if missing == "mean":
        total, count = sums()
        return total / np.maximum(count, 1)
    return 0.0 if missing == "zero" else None


def feature_column(
    x: np.ndarray, dtype: Dtype, fill: np.ndarray | float | None, place: Callable[[int, int], str]
) -> pa.FixedSizeListArray:
    """[rows, width] values as a list column. `place(row, column)` names a value in a message."""
    if fill is not None and x.dtype.kind == "f":
        x = np.where(np.isnan(x), fill, x)
    with np.errstate(over="ignore"):
        stored = x.astype(dtype, copy=False)
    if not np.isfinite(stored).all():
        row, column = map(int, np.argwhere(~np.isfinite(stored))[0])
        value = x[row, column]
        if np.isnan(value):
            problem = "is missing or NaN. Fill it in, or pass --missing mean or --missing zero"
        elif np.isinf(value):
            problem = "is infinite. Correct it"
        elif dtype == "float16":
            problem = f"{value:g} is too large for float16. Rescale it, or use --dtype float32"
        else:
            problem = f"{value:g} is too large for {dtype}. Rescale it"
        raise InputError(f"{place(row, column)}: the feature value {problem}.")
    return list_column(stored)


def weight_column(weights: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """float32 weights."""
    wrong = ~((weights >= 0) & (weights <= np.finfo(np.float32).max))
    if wrong.any():
        row = int(wrong.argmax())
        shown = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
        raise InputError(
            f"{place(row)}: the weight is {shown}, but weights are finite and not negative. "
            "Correct it, or take the column as --label, or --ignore it."
        )
    return weights.astype(np.float32)


class FeatureMatrix:
    """A dense or SciPy sparse matrix, made into feature columns a slice at a time."""

    def __init__(self, name: str, x: Any, dtype: Dtype, missing: Missing) -> None:
        x = x.tocsr() if hasattr(x, "tocsr") else np.asarray(x)
        if x.ndim not in (1, 2) or x.dtype.kind not in "biuf":
            raise InputError(f"{name}: must be a matrix of numbers, not {x.dtype} of shape {x.shape}.")
        self.name = name
        self.dtype = dtype
        self.x = x[:, None] if x.ndim == 1 else x
        self.rows, self.width = self.x.shape
        self.fill = fill_values(missing, lambda: sum(column_sums(self._dense(rows)) for rows in self.slices()))

    def slices(self) -> list[slice]:
        return row_slices(self.rows, rows_per_slice(self.width))

    def _dense(self, rows: slice) -> np.ndarray:
        return self.x[rows] if isinstance(self.x, np.ndarray) else self.x[rows].toarray()

    def column(self, rows: slice) -> pa.Array:
        x = self._dense(rows)
        return feature_column(x, self.dtype, self.fill, lambda row, at: f"{self.name}[{rows.start + row}, {at}]")
