"""Whole-graph computations, against dense references and against stale caches."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import APPNP

import distgp
from distgp.config import Registry
from distgp.ops import pagerank
from distgp.sampling import backends
from tests.graphs import awkward_graph, edge_list, limit_spans, open_graph


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Registry, "ADDED", {})


@pytest.mark.parametrize("way", ["torch-sparse", "without torch-sparse", "span by span"])
@pytest.mark.parametrize("kind", ["weighted", "collection"])
def test_propagation_is_pygs_appnp(tmp_path, collection_store, monkeypatch, way, kind):
    graph = awkward_graph(tmp_path, weighted=True) if kind == "weighted" else open_graph(collection_store)
    limit_spans(monkeypatch, 64 if kind == "weighted" else 4096)
    products = []
    if way == "torch-sparse":
        matrix = pytest.importorskip("torch_sparse").SparseTensor
        matmul = matrix.matmul
        monkeypatch.setattr(matrix, "matmul", lambda *given: products.append(1) or matmul(*given))
    elif way == "without torch-sparse":
        monkeypatch.setattr(backends, "optional_import", lambda name: None)
    else:
        monkeypatch.setattr(pagerank, "IN_MEMORY_EDGES", 0)
    found = pagerank.PropagatedRows(graph, graph.features, 3, 0.2).stored().span(0, graph.nodes)
    edge_index, weight, _ = edge_list(graph)
    assert_close(found, APPNP(3, 0.2)(graph.features.table, edge_index, weight), atol=1e-5, rtol=1e-4)
    assert bool(products) == (way == "torch-sparse")


FACTOR = 1.0


class Base(distgp.Layer):
    def __init__(self, width_in, width_out, edge_width, config):
        super().__init__()
        self.linear = torch.nn.Linear(width_in, width_out)

    def helper(self, total):
        return total * FACTOR

    def combine(self, own, messages, block):
        return self.linear(own + self.helper(distgp.aggregate(messages, block.weight, block.pattern)))


class OnlyAtHubs(Base):
    def helper(self, total):
        return torch.where(total.abs().amax(1, keepdim=True) > 1e9, 0, total) * FACTOR


def test_a_changed_layer_never_gets_the_embeddings_of_its_earlier_self(small_store, tmp_path, monkeypatch):
    def embedded(layer):
        distgp.register_encoder("own", layer)
        z = torch.tensor(np.stack(distgp.embed(small_store, model=tmp_path / "model").z))
        data = distgp.to_pyg(small_store)
        assert_close(z, distgp.load_encoder(tmp_path / "model")(data.x, data.edge_index), atol=1e-3, rtol=1e-4)
        return len(list((tmp_path / "cache").rglob("array.npy")))

    distgp.register_encoder("own", Base)
    distgp.pretrain(small_store, out=tmp_path / "model", method="dgi", encoder="own", hidden=4, steps=0, inputs="raw")
    entries = embedded(Base)
    assert embedded(Base) == entries
    assert embedded(OnlyAtHubs) > entries  # other code, even if few nodes would show it
    monkeypatch.setitem(globals(), "FACTOR", -2.0)
    embedded(Base)
