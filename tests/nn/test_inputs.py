"""The inputs under which an encoder starts as the floor, and the residual encoder that passes them on."""

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch_geometric.nn import APPNP

import distgp
from distgp.nn.inference import embed
from distgp.nn.inputs import DEGREE_COLUMNS, fit_input_map
from tests.graphs import awkward_graph, edge_list, make_graph, sampler_of, small_graphs
from tests.models import make_encoder, saved_weights


def two_sides(folder, across):
    """200 nodes whose 24 features tell their side. Every edge stays on a side, or every edge crosses."""
    random = np.random.default_rng(0)
    side = np.arange(200) % 2
    src = random.integers(0, 200, 600)
    dst = (src + 2 * random.integers(1, 100, 600) + across) % 200
    x = random.normal(size=(200, 24)) + 2 * side[:, None] * np.sign(random.normal(size=24))
    return make_graph(folder, np.stack([src, dst], 1), 200, x)


def centred(rows):
    return normalize(normalize(rows) - normalize(rows).mean(0))


@pytest.mark.parametrize(("across", "own_weight"), [(False, 0), (True, 1)])
def test_propagated_inputs_are_pagerank_and_own_features_where_neighbours_differ(tmp_path, across, own_weight):
    graph = two_sides(tmp_path, across)
    inputs = fit_input_map([graph], None, "propagated")
    x = inputs.features(graph.features.table)
    z, floor = (APPNP(K=10, alpha=0.1)(rows, edge_list(graph)[0]) for rows in (x, normalize(graph.features.table)))
    mixed = normalize(centred(z) + own_weight * centred(x))
    wanted = normalize(torch.cat([centred(floor), 0.7 * mixed], 1)) * 48**0.5
    assert_close(inputs.rows(graph).table, wanted, atol=1e-4, rtol=1e-4)
    padded = fit_input_map([graph], 30, "propagated").rows(graph).table  # a given width has no room for both
    assert_close(padded[:, :24], mixed * 30**0.5, atol=1e-4, rtol=1e-4)


def test_summed_count_inputs_count_nodes_degrees_and_features(tmp_path):
    x = [[1, 0], [1, 30], [0, 40], [0, 0]]
    graph = make_graph(tmp_path, [(0, 1), (1, 2)], 4, x, graph=[0, 0, 0, 1])
    path, single = fit_input_map([graph], None, "counts").rows(graph).table.split([3, 1])
    size = (30**2 / 2 + 40**2 / 2) ** 0.5
    assert path.sum(0).tolist() == pytest.approx([3, np.log(2 * 3 * 2), 0, 2, 1, *[0] * 8, 2, 70 / size])
    assert single.sum(0).tolist() == [1, 0, 1, *[0] * 12]


def test_a_wide_one_hot_code_keeps_its_used_columns_and_a_dense_table_is_projected(tmp_path):
    one_hot = np.eye(300)[[7] * 5 + [250] * 3 + [100] * 2]
    graph = make_graph(tmp_path / "sparse", [], 10, one_hot, graph=[0] * 10)
    kept = fit_input_map([graph], 4, "counts").rows(graph).table[:, DEGREE_COLUMNS:]
    assert kept.sum(0).tolist() == [5, 3, 2, 0]
    dense = make_graph(tmp_path / "dense", [], 10, one_hot + 0.1, graph=[0] * 10)
    assert fit_input_map([dense], 4, "counts").tensors["basis"][:, 0].count_nonzero() == 300


@given(small_graphs())
def test_inputs_are_finite_on_any_graph(tmp_path_factory, drawn):
    graph = make_graph(tmp_path_factory.mktemp("graph"), *drawn)
    for kind in ("propagated", "counts"):
        inputs = fit_input_map([graph], None, kind)
        rows = inputs.rows(graph).table
        assert rows.shape == (graph.nodes, inputs.width(5)) and rows.isfinite().all()


@pytest.mark.parametrize("hidden", [4, 8])
@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat"])
def test_a_residual_encoder_starts_as_its_input_and_then_adds_its_layers(tmp_path, name, hidden):
    graph = awkward_graph(tmp_path)
    x, edges = graph.features.table, edge_list(graph)[0]
    plain = make_encoder(5, encoder=name, hidden=hidden)
    encoder = make_encoder(5, encoder=name, hidden=hidden, residual=True, correction_scale=0.5)
    encoder.layers = plain.layers
    own = torch.cat([x, torch.zeros(40, 3)], 1)[:, :hidden]
    assert torch.equal(encoder.on_edges(x, edges), own)
    torch.nn.init.normal_(encoder.correction.weight)
    wanted = own + 0.5 * plain.on_edges(x, edges) @ encoder.correction.weight.T
    roots = torch.tensor([39, 0, 7, 0])
    assert_close(encoder.on_edges(x, edges), wanted)
    assert_close(embed(graph, encoder, graph.features).table, wanted, atol=1e-4, rtol=1e-4)
    for compact in (False, True):
        trees = sampler_of(graph, [-1, -1]).trees(roots, 0, compact=compact)
        assert_close(encoder(trees), wanted[roots], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("inputs", ["propagated", "counts"])
def test_the_exported_encoder_computes_the_same_inputs_from_pygs_edges(tmp_path, inputs):
    graph = awkward_graph(tmp_path, weighted=True, directed=True)
    store = graph.store.location.uri
    settings = {"method": "graphprompt", "inputs": inputs, "steps": 3, "lr": 0.1, "keep": "last", "workers": 1}
    model = distgp.pretrain(store, out=tmp_path / "model", **settings)
    assert saved_weights(model)["encoder.correction.weight"].any()
    edges, weight, _ = edge_list(graph)
    exported = distgp.load_encoder(model)(graph.features.table, edges, weight)
    assert_close(exported, torch.tensor(np.stack(distgp.embed(store, model=model).z)), atol=1e-3, rtol=1e-3)
