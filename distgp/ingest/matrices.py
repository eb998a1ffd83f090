"""Check feature values and weights, and read NumPy and SciPy matrices. Files are memory-mapped, never unpickled."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.formats.manifest import Dtype, Fill
from distgp.ingest.steps import StepWorker
from distgp.io.location import Location
from distgp.settings import Missing
from distgp.store.reader import list_column, matrix
from distgp.tables.files import find_files, open_bytes, starts_with
from distgp.tables.limits import MAX_FEATURES, row_slices, rows_per_slice
from distgp.tables.reader import paths_of

_MATRIX_STARTS = (b"\x93NUMPY", b"%%MatrixMarket", b"%MatrixMarket")


def column_sums(x: np.ndarray) -> np.ndarray:
    """Return the sum and the number of each column's finite values, as [2, width]. These add up over slices."""
    finite = np.isfinite(x)
    return np.stack([np.where(finite, x, 0).sum(axis=0, dtype=np.float64), finite.sum(axis=0)])


def fill_values(missing: Missing, sums: Callable[[], Any]) -> Fill:
    """Return what replaces missing values under `--missing`. `sums` computes the `column_sums`, if needed."""
    if missing == "mean":
        total, count = sums()
        return (total / np.maximum(count, 1)).tolist()
    return 0.0 if missing == "zero" else None


def feature_column(x: np.ndarray, dtype: Dtype, fill: Fill, place: Callable[[int, int], str]) -> pa.Array:
    """Return [rows, width] values as a list column of finite numbers. `place(row, column)` names a bad value."""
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
    """Return weights as float32, and refuse missing or negative ones. `place(row)` names a bad weight."""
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
    """A dense or SciPy sparse matrix, which is checked and converted a slice at a time."""

    def __init__(self, name: str, x: Any, dtype: Dtype, missing: Missing) -> None:
        """Check the matrix `x`, which may be None if there are no features. `name` is for messages."""
        if x is None or 0 in np.shape(x)[1:]:
            x = np.empty((0, 0))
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

    def array(self, rows: slice) -> np.ndarray:
        """Return some rows as a checked [rows, width] array, which has no columns if there are no features."""
        return matrix(self.column(rows)) if self.width else np.zeros((rows.stop - rows.start, 0), self.dtype)


@contextmanager
def _refusing_damage(file: Location, file_format: str = "NumPy") -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file}: is not a whole {file_format} file of plain numbers ({error}). Save it again with NumPy or SciPy."
        ) from None


def _mapped(stream: IO[bytes]) -> np.ndarray:
    """Copy a stream to a temporary file and map its array. The mapping outlives the file's name."""
    with stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, 1 << 24)
        copy.flush()
        return np.load(copy.name, mmap_mode="r", allow_pickle=False)


def map_npy(file: Location) -> np.ndarray:
    with _refusing_damage(file), file.on_disk() as path:
        return np.load(path, mmap_mode="r", allow_pickle=False)


def map_npz(file: Location, required: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """Return the memory-mapped arrays of a NumPy archive, by name."""
    with _refusing_damage(file), file.open() as stream, zipfile.ZipFile(stream) as archive:
        arrays = {name.removesuffix(".npy"): _mapped(archive.open(name)) for name in archive.namelist()}
    if absent := [name for name in required if name not in arrays]:
        raise InputError(f'{file}: has no array "{absent[0]}". Check that it is the right file.')
    return arrays


def matrix_source(source: Any) -> Any:
    """Return the file or the array if `source` is a matrix, and None if it is a table."""
    if not (paths := paths_of(source)):
        return source if hasattr(source, "shape") and not hasattr(source, "columns") else None
    file, *more = (file for path in paths for file in find_files(path.uri, "features"))
    if not (file.name.endswith((".npy", ".npz")) or starts_with(file).startswith(_MATRIX_STARTS)):
        return None
    if more:
        raise InputError(f"{file}: a feature matrix must be one file, but --features also has {more[0]}. Join them.")
    return file


def _from_archive(file: Location) -> Any:
    arrays = map_npz(file)
    if "format" not in arrays:
        if len(arrays) != 1:
            raise InputError(f"{file}: holds the arrays {', '.join(arrays)[:200]}. Save the features alone.")
        return next(iter(arrays.values()))
    import scipy.sparse

    try:
        if arrays["format"].item() in (b"csr", "csr"):
            csr = arrays["data"], arrays["indices"], arrays["indptr"]
            sparse = scipy.sparse.csr_array(csr, tuple(arrays["shape"]))
        else:
            with file.open() as stream:
                sparse = scipy.sparse.load_npz(stream)
        # SciPy's loops trust the indices.
        if hasattr(sparse, "check_format"):
            sparse.check_format(full_check=True)
        return sparse
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise InputError(f"{file}: is not a SciPy sparse matrix ({error}). Save it with save_npz.") from None


def _from_matrix_market(file: Location) -> Any:
    from scipy.io import mmread

    with _refusing_damage(file, "Matrix Market"), open_bytes(file) as stream:
        return mmread(stream)


def stage_matrix(worker: StepWorker, source: Any, dtype: Dtype, missing: Missing) -> tuple[list[str], int, int]:
    """Write node slices from a matrix with a row per node. Return them with the numbers of rows and columns."""
    name = str(source) if isinstance(source, Location) else "features"
    if isinstance(source, Location):
        read = {b"P": _from_archive, b"%": _from_matrix_market}.get(starts_with(source)[:1], map_npy)
        source = read(source)
    if len(source.shape) > 1 and not 0 < source.shape[1] <= MAX_FEATURES:
        raise InputError(f"{name}: has {source.shape[1]:,} features, but the limit is from 1 to {MAX_FEATURES:,}.")
    x = FeatureMatrix(name, source, dtype, missing)
    slices = []
    for rows in x.slices():
        columns = {"node": np.arange(rows.start, rows.stop), "x_0": x.column(rows)}
        slices.append(worker.put(f"staged/matrix-{rows.start}", pa.table(columns)))
    return slices, x.rows, x.width
