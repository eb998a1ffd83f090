import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import distgp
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


def words_and_counts(kind):
    """Bags of words that tell 4 classes apart, the classes, and columns of counts that say nothing of them."""
    random = np.random.default_rng(0)
    classes = np.arange(600) % 4
    words = random.random((600, 400)) < np.where(np.arange(400) % 4 == classes[:, None], 0.09, 0.02)
    views = random.lognormal(6, 2, (600, 12)).round()
    counts = {
        "large": views[:, :2],
        "many": views,
        "small": random.poisson(3, (600, 2)),
        "mostly zero": views[:, :1] * (random.random((600, 1)) < 0.4),
        "signed": random.normal(0, 1000, (600, 2)),
        "beside an embedding": views[:, :2],
    }
    if kind == "beside an embedding":
        words = (words - words.mean(0)) @ np.linalg.svd(words - words.mean(0))[2][:200].T
    return words.astype(np.float32), classes, counts[kind].astype(np.float32)


@pytest.mark.parametrize("kind", ["large", "many", "small", "mostly zero", "signed", "beside an embedding"])
def test_counts_beside_words_cost_little_and_can_still_be_learned(tmp_path, kind):
    words, classes, counts = words_and_counts(kind)
    edges = pd.DataFrame({"src": range(600), "dst": np.random.default_rng(1).permutation(600)})

    def accuracy(name, features, labels, labelled):
        store = distgp.shard(edges=edges, features=features, out=tmp_path / name, workers=1)
        model = distgp.pretrain(store, out=tmp_path / f"{name}-model", steps=0, structure="off", workers=1)
        table = pd.DataFrame({"id": range(labelled), "label": labels[:labelled]})
        distgp.tune(store, model=model, labels=table, out=tmp_path / f"{name}-prompts", workers=1)
        found = distgp.predict(tmp_path / f"{name}-prompts", items=pd.DataFrame({"id": range(200, 600)}), workers=1)
        return (found.label == labels[found.id]).mean()

    both = np.c_[words, counts]
    assert accuracy("both", both, classes, 40) > accuracy("words", words, classes, 40) - 0.03
    if kind == "large":
        assert accuracy("count", both, (counts[:, 0] > np.median(counts[:, 0])).astype(int), 200) > 0.8
