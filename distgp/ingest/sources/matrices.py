"""Node features that come as one matrix, dense or sparse, with a row per node in the nodes' order."""

from typing import Any

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.ingest.columns.vectors import FeatureMatrix, spans
from distgp.ingest.outline import Dtype
from distgp.ingest.request import Missing
from distgp.ingest.sources.npz import map_npy, map_npz
from distgp.ingest.steps import Worker
from distgp.io.location import Location
from distgp.tables.files import find_files, starts_with
from distgp.tables.limits import MAX_FEATURES
from distgp.tables.table import is_path


def matrix_source(source: Any) -> Any:
    """The file or the array, if `source` is a matrix and not a table."""
    if not is_path(source):
        return source if hasattr(source, "shape") and not hasattr(source, "columns") else None
    file, *more = find_files(Location.of(source).uri, "features")
    return file if not more and (file.name.endswith((".npy", ".npz")) or starts_with(file, 6) == b"\x93NUMPY") else None


def _from_archive(file: Location) -> Any:
    arrays = map_npz(file)
    if "format" not in arrays:
        if len(arrays) != 1:
            raise InputError(f"{file}: holds the arrays {', '.join(arrays)[:200]}. Save the features alone.")
        return next(iter(arrays.values()))
    import scipy.sparse

    try:
        if arrays["format"].item() in (b"csr", "csr"):
            sparse = scipy.sparse.csr_array(
                (arrays["data"], arrays["indices"], arrays["indptr"]), tuple(arrays["shape"])
            )
        else:
            with file.open() as stream:
                sparse = scipy.sparse.load_npz(stream)
        # SciPy's loops trust the indices.
        if hasattr(sparse, "check_format"):
            sparse.check_format(full_check=True)
        return sparse
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise InputError(f"{file}: is not a SciPy sparse matrix ({error}). Save it with save_npz.") from None


def stage_matrix(
    worker: Worker, source: Any, offset: int, dtype: Dtype, missing: Missing
) -> tuple[list[str], int, int]:
    """Node slices with the features from column `offset` on, and the matrix's rows and width."""
    name = str(source) if isinstance(source, Location) else "features"
    if isinstance(source, Location):
        source = _from_archive(source) if starts_with(source, 2) == b"PK" else map_npy(source)
    if len(source.shape) > 1 and not 0 < source.shape[1] <= MAX_FEATURES:
        raise InputError(f"{name}: has {source.shape[1]:,} features, but the limit is from 1 to {MAX_FEATURES:,}.")
    x, slices = FeatureMatrix(name, source, dtype, missing), []
    for rows in spans(*x.shape):
        columns = {"node": np.arange(rows.start, rows.stop), f"x_{offset}": x.column(rows)}
        slices.append(worker.put(f"staged/matrix-{rows.start}", pa.table(columns)))
    return slices, *x.shape
