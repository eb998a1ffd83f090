"""A first layer that reads sums which were computed once gives what sampling every neighbour gives."""

import numpy as np
import pytest
import torch

import distgp
from distgp.nn.encoder import Encoder
from distgp.nn.inference import mixed_inputs
from distgp.nn.layers import EncoderConfig
from distgp.nn.model import Model
from distgp.sampling.graph import LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.reader import Store
from tests.graphs import make_graph

CPU = torch.device("cpu")


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("more", [{}, {"norm": "batch", "concat": True}, {"residual": True}], ids=str)
@pytest.mark.parametrize("name", ["gcn", "sage", "gin"])
def test_embeddings_and_gradients_equal_those_of_full_trees(tmp_path, name, more, layers):
    random = np.random.default_rng(0)
    edges = random.integers(0, 55, (200, 2))
    graph = make_graph(tmp_path, edges, 60, edge_weight=random.uniform(0.5, 2, 200), directed=True)
    encoder = Encoder(EncoderConfig(encoder=name, hidden=16, layers=layers, **more), graph.features.width)
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    full = Sampler(graph, graph.features, [-1] * layers, CPU)
    exact = Sampler(graph, graph.features, [-1] * (layers - 1) + [1], CPU)
    exact.mixed = mixed_inputs(graph, encoder, graph.features).stored()
    roots = torch.tensor([7, 3, 7, 59, 20, 41])
    results = []
    for sampler in (full, exact):
        h = encoder(sampler.trees(roots, 0))
        results.append((h, torch.autograd.grad(h.sin().sum(), list(encoder.parameters()))))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"method": "graphprompt"}, True),
        ({"method": "graphprompt", "steps": 1, "batch_size": 8}, False),
        ({"method": "graphprompt", "encoder": "gat"}, False),
        ({"method": "dgi"}, False),
    ],
    ids=str,
)
def test_it_is_taken_where_the_method_and_the_layer_allow_it_and_it_pays(small_store, tmp_path, settings, expected):
    model = distgp.pretrain(
        small_store, out=tmp_path / "model", workers=1, **{"steps": 10, "structure": "off"} | settings
    )
    assert Model.load(model).record.schedule["exact_first_layer"] is expected


@pytest.mark.parametrize(
    ("given", "has_bfloat16", "expected"),
    [({}, True, "bf16"), ({}, False, "fp32"), ({"precision": "fp32"}, True, "fp32")],
)
def test_a_long_run_takes_16_bits_where_the_hardware_has_them(
    small_store, tmp_path, monkeypatch, given, has_bfloat16, expected
):
    monkeypatch.setattr("distgp.pretraining.runner.LARGE_RUN", 0)
    monkeypatch.setattr("distgp.pretraining.runner.multiplies_bfloat16", lambda _: has_bfloat16)
    settings = {"steps": 3, "structure": "off", "workers": 1}
    model = Model.load(distgp.pretrain(small_store, out=tmp_path / "model", **settings, **given))
    named = Model.load(distgp.pretrain(small_store, out=tmp_path / "named", precision=expected, **settings))
    assert model.record.schedule["precision"] == expected
    torch.testing.assert_close(model.tensors, named.tensors, atol=0, rtol=0)


def test_its_features_cannot_be_changed_unnoticed(small_store):
    graph = LocalGraph(Store.open(small_store))
    sampler = Sampler(graph, graph.features, [3, 3], CPU, mixed=graph.features)
    with pytest.raises(ValueError, match="compact=True"):
        sampler.trees(torch.arange(4), 0).with_features(torch.zeros(1))
    assert sampler.trees(torch.arange(4), 0, compact=True).mixed is None


def test_wide_inputs_are_sampled_because_their_sums_would_be_dense(tmp_path):
    store = distgp.shard(dataset="synthetic:small,nodes=100,edges=500,features=1025", out=tmp_path / "store", workers=1)
    settings = {"method": "graphprompt", "svd": "off", "inputs": "raw", "steps": 3, "structure": "off", "workers": 1}
    model = distgp.pretrain(store, out=tmp_path / "model", **settings)
    assert not Model.load(model).record.schedule["exact_first_layer"]
