import numpy as np
import pytest
import torch
from torch.testing import assert_close

from distgp.nn.features import fit_feature_map
from tests.graphs import make_graph


@pytest.mark.parametrize(("width", "density"), [(30, 1), (1500, 1), (1500, 0.02)], ids=["exact", "iterated", "sparse"])
def test_the_basis_is_numpys_top_singular_vectors_with_fixed_signs(tmp_path, width, density):
    random = np.random.default_rng(0)
    x = (random.normal(size=(200, 6)) * 0.6 ** np.arange(6)) @ random.normal(size=(6, width))
    x *= random.random(width) < density
    expected = np.linalg.svd(x, full_matrices=False)[2][:4].T
    expected *= np.sign(expected[np.abs(expected).argmax(0), range(4)])
    basis = fit_feature_map([make_graph(tmp_path, [], 200, x)], 4, "raw").tensors["basis"]
    assert_close(basis, torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_narrow_features_are_standardised_where_not_binary_and_padded(tmp_path):
    graph = make_graph(tmp_path, [], 4, [[1, -500, 7], [0, 3, 7], [0, 8000, 7], [1, 0, 7]])
    mapped = fit_feature_map([graph], 5).rows(graph).table
    assert mapped[:, 0].tolist() == [1, 0, 0, 1] and mapped[:, 2:].abs().max() < 1e-6
    assert_close(torch.std_mean(mapped[:, 1], correction=0), (torch.tensor(1.0), torch.tensor(0.0)))


def test_all_zero_features_map_to_finite_values(tmp_path):
    graph = make_graph(tmp_path, [], 3, np.zeros((3, 9)))
    assert fit_feature_map([graph], 4).rows(graph).table.tolist() == [[0.0] * 4] * 3
