"""One kind's map from its stored columns to inputs. It is fitted without labels, on a sample of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from distgp.formats.schema import DAY, Column
from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.features import DEFAULT_WIDTH, FeatureMap, RowsInMemory, fit_feature_map

#: More numbers than this, in one column or in all of a table's, are words or an embedding and not attributes.
MAX_ATTRIBUTES = 64
#: Standardised numbers are cut off here.
MAX_DEVIATIONS = 5.0
#: A column whose skewness is above this is logged.
SKEWED = 2.0
#: A word, a blank or a single row gets a column if at least this share of the sample has it, and as many lack it.
MIN_SHARE = 0.02
MIN_ROWS = 3
#: Of one column, or of the rows themselves.
MAX_WORDS = 16


class Inputs(NamedTuple):
    #: Columns that each mean something, and those of a vector whose direction does.
    attributes: np.ndarray
    vectors: np.ndarray


def _signed_log(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(x)), x)


@dataclass(frozen=True)
class RowMap:
    """Its tensors name stored columns by their positions.

    - `numbers`: each is logged at its `knee` if that is positive, less `mean`, times `scale`. A blank gives 0.
    - `dates`: those of the numbers that are read as days ago. A date that has not come yet counts as blank.
    - `gaps`: those of the numbers that also get a column for being blank.
    - `word_columns` and `words`: a column for each pair. `hashes`: one for each of these rows.
    - `shares`: taken from those columns of 0 and 1, so that zero is what is expected where no row is linked.
    - `wide`: these go through the `FeatureMap` under `vectors`.
    """

    tensors: Tensors

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self.tensors.items()}

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Of the attributes and of the vectors."""
        arrays = self._arrays
        wide = len(arrays["wide"])
        attributes = sum(len(arrays[name]) for name in ("numbers", "gaps", "words", "hashes"))
        return attributes, wide and FeatureMap(under("vectors", self.tensors)).width(wide)

    def __call__(self, stored: np.ndarray, hashes: np.ndarray, times: np.ndarray) -> Inputs:
        arrays = self._arrays
        numbers = _as_of(stored[:, arrays["numbers"]], arrays["dates"], times)
        blank = np.isnan(numbers)
        logged = arrays["knee"] > 0
        numbers[:, logged] = _signed_log(numbers[:, logged] / arrays["knee"][logged])
        numbers = ((numbers - arrays["mean"]) * arrays["scale"]).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        numbers[blank] = 0
        words = stored[:, arrays["word_columns"]] == arrays["words"]
        marks = np.concatenate([blank[:, arrays["gaps"]], words, hashes[:, None] == arrays["hashes"]], axis=1)
        vectors = torch.from_numpy(stored[:, arrays["wide"]]).nan_to_num()
        if vectors.shape[1]:
            vectors = FeatureMap(under("vectors", self.tensors))(vectors)
        return Inputs(np.concatenate([numbers, marks - arrays["shares"]], axis=1, dtype=np.float32), vectors.numpy())


def _as_of(numbers: np.ndarray, dates: np.ndarray, times: np.ndarray) -> np.ndarray:
    """In place."""
    if len(dates):
        ago = times[:, None] / DAY - numbers[:, dates]
        numbers[:, dates] = np.where(ago >= 0, ago, np.nan)
    return numbers


def _positions(columns: Sequence[Column]) -> dict[str, np.ndarray]:
    """The stored columns that are numbers, dates, categories or wide."""
    types = [one.type for one in columns]
    for index, column in enumerate(columns):
        if column.type in ("vector", "text"):
            types[index] = "number" if column.width <= MAX_ATTRIBUTES else "vector"
    each = np.array(types, str).repeat([one.width for one in columns])
    if np.sum(each == "number") > DEFAULT_WIDTH:
        each[each == "number"] = "vector"
    return {name: np.flatnonzero(each == name) for name in ("number", "date", "category", "vector")}


def _is_common(counts: np.ndarray, rows: int) -> np.ndarray:
    return np.minimum(counts, rows - counts) >= max(MIN_ROWS, MIN_SHARE * rows)


def _common_values(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values[values == values], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct[order[_is_common(counts[order], len(values))][:MAX_WORDS]]


def _fit_number(values: np.ndarray) -> tuple[float, float, float]:
    """The knee, the mean and the scale, of values that are not blank."""
    if not len(values) or not np.ptp(values):
        return 0.0, 0.0, 0.0
    knee = 0.0
    if abs(np.mean(((values - values.mean()) / values.std()) ** 3)) > SKEWED:
        knee = float(np.quantile(np.abs(values[values != 0]), 0.25))
        values = _signed_log(values / knee)
    return knee, float(values.mean()), float(1 / values.std())


def fit_row_map(
    columns: Sequence[Column], stored: np.ndarray, hashes: np.ndarray, times: np.ndarray, dated: bool
) -> RowMap:
    """From rows as paths meet them: one that many others link to stands many times. `dated` says that times are."""
    positions = _positions(columns)
    numeric = np.concatenate([positions["date"], positions["number"]])
    is_date = np.isin(numeric, positions["date"]) & dated
    values = _as_of(stored[:, numeric].astype(np.float64), np.flatnonzero(is_date), times)
    fitted = np.array([_fit_number(column[~np.isnan(column)]) for column in values.T]).reshape(-1, 3)
    has_gaps = _is_common(np.isnan(values).sum(0), len(values))
    kept = (fitted[:, 2] > 0) | has_gaps

    own_rows = _common_values(hashes)
    seen = {(hashes == one).tobytes() for one in own_rows}
    words = []
    for column in positions["category"]:
        for word in _common_values(stored[:, column]):
            rows = (stored[:, column] == word).tobytes()
            if rows not in seen:  # a name, a code and a URL often all mark the same rows
                seen.add(rows)
                words.append((column, word))
    arrays = {
        "numbers": numeric[kept],
        "dates": np.flatnonzero(is_date[kept]),
        "gaps": np.flatnonzero(has_gaps[kept]),
        **dict(zip(("knee", "mean", "scale"), fitted[kept].T.astype(np.float32), strict=True)),
        "word_columns": np.array([column for column, _ in words], np.int64),
        "words": np.array([word for _, word in words], np.float32),
        "hashes": own_rows,
        "wide": positions["vector"] if len(stored) else positions["vector"][:0],
    }
    marks = [*np.isnan(values).T[has_gaps], *(stored[:, at] == word for at, word in words)]
    arrays["shares"] = np.array([mark.mean() for mark in (*marks, *(hashes == one for one in own_rows))], np.float32)
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    if len(arrays["wide"]):
        distinct = np.unique(hashes, return_index=True)[1]
        rows_in_memory = RowsInMemory(torch.from_numpy(stored[distinct][:, arrays["wide"]]).nan_to_num())
        width = DEFAULT_WIDTH if len(arrays["wide"]) > DEFAULT_WIDTH else None
        tensors |= prefixed("vectors", fit_feature_map([rows_in_memory], width).tensors)
    return RowMap(tensors)
