"""Features for graphs that have none."""

import numpy as np

from distgp.store.manifest import FeatureSpace

DEGREE_FEATURES = FeatureSpace(width=64, origin="degree")
_EXACT, _BINS_PER_DOUBLING = 32, 4


def degree_features(degrees: np.ndarray) -> np.ndarray:
    """[nodes, 64]: one-hot degree, exact below 32 and then in four bins per doubling; last, ln(1 + degree) / 4."""
    coarse = _EXACT + np.floor(_BINS_PER_DOUBLING * np.log2(np.maximum(degrees, _EXACT) / _EXACT)).astype(np.int64)
    bins = np.minimum(np.where(degrees < _EXACT, degrees, coarse), DEGREE_FEATURES.width - 2)
    x = np.zeros((len(degrees), DEGREE_FEATURES.width), np.float32)
    x[np.arange(len(degrees)), bins] = 1
    x[:, -1] = np.log1p(degrees) / 4
    return x
