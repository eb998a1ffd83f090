"""The baseline, against the few lines that a user would write."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import distgp
from distgp.representation import pairs
from distgp.representation.graphs import graph_summaries
from distgp.tuning import propagation
from distgp.tuning.methods import baseline
from tests.examples import as_items
from tests.graphs import awkward_graph, edge_list, limit_spans, make_graph, open_graph


def propagated(graph, seeds, restart):
    """Twenty dense steps with PyG's normalisation."""
    index, weight = gcn_norm(*edge_list(graph)[:2], graph.nodes)
    matrix = torch.sparse_coo_tensor(index.flip(0), weight, (graph.nodes, graph.nodes)).to_dense().numpy()
    z = seeds
    for _ in range(20):
        z = (1 - restart) * matrix @ z + restart * seeds
    return z


def answers(store, labels, out, items=None):
    distgp.tune(store, method="baseline", labels=labels, out=out, workers=1)
    return distgp.predict(out, items=items, workers=1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("count", "restart"), [(3, 0.1), (20, 0.2)])
def test_for_nodes_it_is_label_propagation(tmp_path, monkeypatch, count, restart, weighted):
    limit_spans(monkeypatch, 50)
    monkeypatch.setattr("distgp.ops.pagerank.VALUES_AT_ONCE", 80)
    graph, y = awkward_graph(tmp_path, weighted), np.arange(count) % 3
    z = propagated(graph, np.pad(np.eye(3)[y], ((0, 40 - count), (0, 0))), restart)
    if count == 3:
        z /= z.sum(0)
    ours = answers(tmp_path / "store", pd.DataFrame({"id": range(count), "label": y}), tmp_path / "prompts")
    reached = z.sum(1) > 0
    assert ours.label[reached].tolist() == z[reached].argmax(1).tolist()
    np.testing.assert_allclose(ours.score[reached], z[reached].max(1) / z[reached].sum(1), atol=1e-5)
    assert ours.score[~reached].tolist() == pytest.approx([(y == 0).mean()] * (~reached).sum())


def test_numbers_spread_as_weighted_means(tmp_path):
    make_graph(tmp_path, [(0, 1), (1, 2), (3, 4)], 6)
    labels = pd.DataFrame({"id": [0, 2, 3], "label": [1.5, 3.5, 10.0]})
    values = answers(tmp_path / "store", labels, tmp_path / "prompts").label
    assert values[[1, 4, 5]].tolist() == pytest.approx([2.5, 10, 5])


def test_for_graphs_it_is_ridge_regression_on_the_floors_counts(collection_store, tmp_path):
    graph = open_graph(collection_store)
    x = StandardScaler().fit_transform(graph_summaries(graph, torch.arange(graph.graphs))).clip(-5, 5)
    x = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    y = np.random.default_rng(0).normal(size=30)
    ids = pd.read_parquet(f"{collection_store}/graphs").graph
    ours = answers(collection_store, pd.DataFrame({"graph": ids[:30], "label": y}), tmp_path / "prompts")
    np.testing.assert_allclose(ours.label, Ridge(baseline.PENALTY).fit(x[:30], y).predict(x), atol=1e-3)


def test_for_pairs_it_reads_popularity_and_common_neighbours(tmp_path):
    """Nodes 0 and 1 share the neighbours 2 and 3, of degrees 2 and 3. Nodes 0 and 4 share only 3."""
    graph = make_graph(tmp_path, [(0, 2), (1, 2), (0, 3), (1, 3), (3, 4)], 6)
    columns = pairs.popularity_and_similarity(graph, as_items(torch.tensor([[0, 1], [0, 4], [0, 5]]))).exp()
    assert columns[:, 0].tolist() == pytest.approx([4, 2, 2])
    assert (columns[:, 1] - pairs.SMOOTHING).tolist() == pytest.approx([1 / 2 + 1 / 3, 1 / 3, 0], abs=1e-6)


def test_it_stands_beside_every_score(small_store, small_model, tmp_path, capsys):
    drawing = {"shots": 3, "tasks": 3, "workers": 1}
    alone = distgp.tune(small_store, method="baseline", out=tmp_path / "alone", **drawing)
    capsys.readouterr()
    scores = distgp.tune(small_store, model=small_model, method="linear", out=tmp_path / "prompts", **drawing)
    assert scores.baseline_accuracy.tolist() == alone.accuracy.tolist() != scores.floor_accuracy.tolist()
    shown = f"{100 * alone.accuracy.mean():.1f} ±"
    assert any(line.startswith("baseline") and shown in line for line in capsys.readouterr().out.splitlines())
    distgp.report(tmp_path / "prompts", out=tmp_path / "page.html")
    assert shown in (tmp_path / "page.html").read_text()


def test_on_a_large_graph_it_is_scored_on_the_first_tasks_and_says_so(small_store, tmp_path, monkeypatch, capsys):
    manifest = open_graph(small_store).manifest
    one_task = propagation.work(manifest, distgp.info(small_store)["labels"][0]["classes"])
    monkeypatch.setattr(baseline, "COMPARISON_WORK", 2.5 * one_task)
    scores = distgp.tune(small_store, method="floor", shots=3, tasks=4, out=tmp_path / "prompts", workers=1)
    assert scores.baseline_accuracy.notna().tolist() == [True, True, False, False]
    assert "scored on the first 2 tasks only" in capsys.readouterr().err
