import numpy as np
import pytest

from distgp import InputError
from tests.ingest.helpers import features, labels, run_shard


def homophily(store):
    y, edges = np.array(labels(store)), store.table("edges", ["src", "dst"])
    return np.mean(y[edges["src"].to_numpy()] == y[edges["dst"].to_numpy()])


def accuracy(store):
    """Of the nearest class mean, fitted on half of the nodes."""
    x, y = features(store), np.array(labels(store))
    means = np.stack([x[::2][y[::2] == label].mean(axis=0) for label in range(y.max() + 1)])
    return np.mean(np.linalg.norm(x[1::2, None] - means, axis=2).argmin(axis=1) == y[1::2])


def test_small_has_classes_that_are_neither_obvious_nor_hidden(tmp_path):
    store = run_shard(tmp_path, dataset="synthetic:small")
    assert features(store).shape == (3000, 32)
    assert store.manifest.generated
    assert 0.45 < accuracy(store) < 0.75
    assert homophily(store) == pytest.approx(0.6 + 0.4 / 5, abs=0.02)
    assert run_shard(tmp_path, dataset="synthetic:small").manifest == store.manifest
    assert run_shard(tmp_path, dataset="synthetic:small", seed=1).manifest.fingerprint != store.manifest.fingerprint


def test_a_noise_graph_holds_nothing_to_learn(tmp_path):
    store = run_shard(tmp_path, dataset="synthetic:small,features=100,signal=0,homophily=0")
    assert accuracy(store) == pytest.approx(0.2, abs=0.04)
    assert homophily(store) == pytest.approx(0.2, abs=0.02)


def test_edges_are_counted_after_merging_and_degrees_have_a_heavy_tail(tmp_path):
    store = run_shard(tmp_path, dataset="synthetic:reddit,nodes=20000,edges=1000000,features=0")
    assert store.manifest.edges == pytest.approx(10**6, rel=0.005)
    degrees = np.bincount(store.table("edges", ["dst"])["dst"].to_numpy())
    assert degrees.max() > 20 * np.median(degrees)
    assert len(set(labels(store))) == 41


def test_graphs(tmp_path):
    store = run_shard(tmp_path, dataset="synthetic:graphs,graphs=90", parts=4)
    assert np.bincount(labels(store, "graph")).tolist() == [30, 30, 30]
    graph = np.repeat(np.arange(90), store.table("graphs", ["size"])["size"].to_numpy())
    src, dst = (column.to_numpy() for column in store.table("edges", ["src", "dst"]).columns)
    assert np.array_equal(graph[src], graph[dst])
    assert len(np.unique(dst)) == store.manifest.nodes


@pytest.mark.parametrize(
    ("name", "message"),
    [("smal", 'mean "small"'), ("small,node=5", 'mean "nodes"'), ("small,nodes=10,edges=999", "too many")],
)
def test_bad_recipes(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        run_shard(tmp_path, dataset=f"synthetic:{name}")
