"""The features of a graph that has none."""

import numpy as np

from distgp.formats.manifest import FeatureSpace

DEGREE_FEATURES = FeatureSpace(width=64, origin="degree")
#: They are exact below this degree, and from there on have this many bins per doubling.
EXACT_DEGREES = 32
BINS_PER_DOUBLING = 4


def degree_features(degrees: np.ndarray) -> np.ndarray:
    """[nodes, 64]: the degree's bin, one-hot; last, ln(1 + degree) / 4."""
    doublings = np.log2(np.maximum(degrees, EXACT_DEGREES) / EXACT_DEGREES)
    bins = np.minimum(degrees, EXACT_DEGREES) + np.floor(BINS_PER_DOUBLING * doublings).astype(np.int64)
    x = np.zeros((len(degrees), DEGREE_FEATURES.width), np.float32)
    x[np.arange(len(degrees)), np.minimum(bins, DEGREE_FEATURES.width - 2)] = 1
    x[:, -1] = np.log1p(degrees) / 4
    return x
