"""PyG's modules as encoders, and stores as PyG's data. The reference is always PyG itself, on the whole graph."""

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.loader import NeighborLoader

import distgp
from distgp.config import Registry
from distgp.nn.model import Model
from distgp.pretraining.objectives import OBJECTIVES
from distgp.sampling import backends
from distgp.sampling.graph import Graph
from distgp.sampling.trees import item_trees
from distgp.tuning.methods import TUNERS
from tests.graphs import awkward_graph, edge_list, padded_trees

TINY = {"hidden": 8, "fanout": [3, 3], "batch_size": 16, "steps": 2, "workers": 1}


class MaxOfDifferences(pyg.MessagePassing):
    def __init__(self, in_channels, out_channels):
        super().__init__(aggr="max")
        self.linear = torch.nn.Linear(2 * in_channels, out_channels)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.linear(torch.cat([x_i, x_j - x_i], 1))


BUILDERS = {
    "gatv2": lambda i, o: pyg.GATv2Conv(i, o, heads=2, concat=False),
    "pna": lambda i, o: pyg.PNAConv(i, o, ["mean", "max"], ["identity", "amplification"], torch.tensor([1, 4, 9, 3])),
    "own": MaxOfDifferences,
    "gcn-conv": pyg.GCNConv,
    "sage-model": lambda i, o: pyg.GraphSAGE(i, 24, 2, o),
}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(Registry, "ADDED", {})
    for name, build in BUILDERS.items():
        distgp.register_encoder(name, distgp.pyg_encoder(build))


def in_pyg(encoder, x, edge_index, **edge_values):
    for depth, layer in enumerate(encoder.layers):
        x = layer.module(x.relu() if depth else x, edge_index, **edge_values)
    return x


def untrained(graph, folder, encoder):
    settings = {"encoder": encoder, "hidden": 8, "inputs": "raw", "activation": "relu", "steps": 0}
    return distgp.pretrain(graph.store.location.uri, out=folder / "model", **settings)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_embeddings_and_full_trees_equal_the_module_on_the_whole_graph(tmp_path, monkeypatch, name, directed):
    monkeypatch.setattr(Graph, "SPAN_EDGES", 32)
    graph = awkward_graph(tmp_path, directed=directed)
    path = untrained(graph, tmp_path, name)
    encoder = Model.load(path).encoder()
    expected = in_pyg(encoder, graph.features.table, edge_list(graph)[0])
    assert_close(torch.tensor(np.stack(distgp.embed(graph.store.location.uri, model=path).z)), expected)
    if name == "gcn-conv":  # as in PyG, it sees only the sampled degrees of a tree's leaves
        return
    roots = torch.tensor([3, 0, 39, 7, 3])
    sampler = Model.load(path).sampler(graph)
    for tree in (
        sampler.tree(roots, 0, fanout=[-1, -1]),
        item_trees(graph, roots, [-1, -1], 0),
        padded_trees(graph, roots, [32, 32]),
        padded_trees(graph, roots, [32, 31]),
    ):
        assert_close(encoder(sampler.attach(tree)), expected[roots])


def test_torch_sparse_sums_for_a_model_in_inference_and_changes_nothing(tmp_path, monkeypatch):
    matrix = pytest.importorskip("torch_sparse").SparseTensor
    graph = awkward_graph(tmp_path, directed=True)
    encoder = distgp.load_encoder(untrained(graph, tmp_path, "sage-model"))
    given = []
    encoder.encoder.layers[0].module.register_forward_pre_hook(lambda _, inputs: given.append(type(inputs[1])))
    with torch.no_grad():
        with_it = encoder(graph.features.table, edge_list(graph)[0])
        monkeypatch.setattr(backends, "optional_import", lambda name: None)
        assert_close(with_it, encoder(graph.features.table, edge_list(graph)[0]))
    assert given == [matrix, torch.Tensor]


def test_edge_weights_and_features_reach_the_module(tmp_path):
    class Summing(pyg.MessagePassing):
        """It takes no weights, so they must scale its messages."""

        def __init__(self, in_channels, out_channels):
            super().__init__(aggr="sum")
            self.linear = torch.nn.Linear(in_channels, out_channels)

        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=self.linear(x))

    graph = awkward_graph(tmp_path, weighted=True, edge_width=2)
    x, (edge_index, weight, attr) = graph.features.table, edge_list(graph)
    dense = torch.zeros(40, 40).index_put((edge_index[1], edge_index[0]), weight)

    def layers_and_output(name, build, weight):
        distgp.register_encoder(name, distgp.pyg_encoder(build))
        encoder = distgp.load_encoder(untrained(graph, tmp_path / name, name))
        return encoder.encoder, encoder(x, edge_index, weight, attr)

    encoder, found = layers_and_output("summing", Summing, weight)
    first, second = (layer.module.linear for layer in encoder.layers)
    assert_close(found, dense @ second((dense @ first(x)).relu()), atol=1e-4, rtol=1e-4)
    encoder, found = layers_and_output("weighted", pyg.GraphConv, weight)
    assert_close(found, in_pyg(encoder, x, edge_index, edge_weight=weight))
    encoder, found = layers_and_output("with-features", pyg.GATv2Conv, None)
    assert_close(found, in_pyg(encoder, x, edge_index, edge_attr=attr))


@pytest.mark.parametrize("method", OBJECTIVES.names())
@pytest.mark.parametrize("name", ["gatv2", "pna", "sage-model"])
def test_every_objective_trains_it(small_store, tmp_path, name, method):
    before, after = (
        Model.load(
            distgp.pretrain(small_store, out=tmp_path / str(n), encoder=name, method=method, **TINY | {"steps": n})
        )
        for n in (0, 2)
    )
    moved = [key for key in before.tensors if not torch.equal(before.tensors[key], after.tensors[key])]
    assert any(key.startswith("encoder.layers.0.module") for key in moved)
    assert method != "adgcl" or any(key.startswith("augmenter.gnn") for key in moved)


@pytest.mark.parametrize("name", ["gatv2", "sage-model"])
def test_every_tuner_and_meta_learn_with_it(small_store, tmp_path, name):
    model = distgp.pretrain(small_store, out=tmp_path / "model", encoder=name, **TINY | {"hidden": 32, "lr": 0.01})
    for method in TUNERS.names():
        steps = {} if method in ("auto", "floor", "baseline") else {"steps": 10}
        scores = distgp.tune(small_store, model=model, out=tmp_path / method, method=method, shots=10, tasks=1, **steps)
        assert scores.auroc[0] > 0.6, method
        assert len(distgp.predict(tmp_path / method)) == 400
    start = distgp.meta(small_store, model=model, out=tmp_path / "start", steps=1, episodes=1, test_episodes=1)
    assert np.isfinite(distgp.info(start)["summary"]["loss"]["mean"])


def test_it_travels_to_rays_workers_and_shards(ray_executor, small_store, tmp_path, monkeypatch):
    monkeypatch.setattr(Graph, "SPAN_EDGES", 2048)
    model = distgp.pretrain(small_store, out=tmp_path / "model", encoder="pna", **TINY)
    del Registry.ADDED["encoder", "own"]  # workers cannot import this module
    here = distgp.embed(small_store, model=model, workers=1)
    there = distgp.embed(small_store, model=model, workers=2, placement="sharded")
    np.testing.assert_allclose(np.stack(there.z), np.stack(here.z), atol=1e-5)


def test_a_module_of_another_width_is_named(small_store, tmp_path):
    distgp.register_encoder("wide", distgp.pyg_encoder(lambda i, o: pyg.GATv2Conv(i, o, heads=2)))
    with pytest.raises(distgp.InputError, match=r"GATv2Conv gives rows of the shape \[16\].*out_channels=8"):
        distgp.pretrain(small_store, out=tmp_path / "model", encoder="wide", **TINY)


def random_data(seed, nodes=30):
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(nodes, (2, 3 * nodes), generator=generator).unique(dim=1)
    values = {"x": (nodes, 4), "edge_weight": (edge_index.shape[1],), "edge_attr": (edge_index.shape[1], 2)}
    data = Data(
        edge_index=edge_index, **{name: torch.rand(shape, generator=generator) for name, shape in values.items()}
    )
    data.y = torch.arange(nodes) % 4 - 1
    return data


def test_data_comes_back_as_it_went_in(tmp_path):
    given = random_data(0)
    found = distgp.to_pyg(distgp.shard(dataset=given, out=tmp_path / "store", parts=3, workers=1))
    assert found.validate() and found.id.tolist() != sorted(found.id.tolist())
    found = found.subgraph(found.id.argsort()).sort()
    for name in given.keys():  # noqa: SIM118
        assert_close(found[name], given[name], msg=name)


def test_a_collection_and_text_ids_come_back(tmp_path):
    graphs = [random_data(seed, 5 + seed).update({"y": torch.tensor([seed / 2])}) for seed in range(4)]
    found = distgp.to_pyg(distgp.shard(dataset=graphs, out=tmp_path / "graphs", workers=1))
    expected = Batch.from_data_list([graphs[number] for number in found.graph_id])
    assert_close((found.x, found.batch, found.graph_y), (expected.x, expected.batch, expected.y))
    (tmp_path / "edges.csv").write_text("src,dst\nann,bob\n")
    found = distgp.to_pyg(distgp.shard(edges=tmp_path / "edges.csv", out=tmp_path / "named", directed=True, workers=1))
    assert found.id[found.edge_index.numpy()].tolist() == [["ann"], ["bob"]]


@pytest.mark.parametrize(("dtype", "zeros"), [("float32", 0), ("float16", 0), ("float32", 500)])
def test_neighbor_loader_gives_from_the_stores_what_it_gives_from_data(tmp_path, dtype, zeros):
    pytest.importorskip("pyg_lib")
    data = random_data(1)
    data.x = torch.nn.functional.pad(data.x, (0, zeros))  # Features that are mostly zero are cached sparse.
    store = distgp.shard(dataset=data, out=tmp_path / "store", parts=2, dtype=dtype, workers=1)
    conv = pyg.SAGEConv(4 + zeros, 3)
    loaders = [NeighborLoader(distgp.to_pyg(store), [-1, -1], batch_size=8, is_sorted=True)]
    loaders.append(NeighborLoader(distgp.pyg_stores(store), [-1, -1], batch_size=8, input_nodes=torch.arange(30)))
    for expected, found in zip(*loaders, strict=True):
        for name in ("n_id", "x", "y", "edge_index"):
            assert_close(found[name], expected[name], msg=name)
        assert_close(conv(found.x, found.edge_index), conv(expected.x, expected.edge_index))
