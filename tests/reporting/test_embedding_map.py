import numpy as np
import pytest
import torch

import distgp
from distgp.nn.inference import embed, pool_graphs
from distgp.nn.model import Model
from distgp.reporting import model_sections as maps
from distgp.reporting.page import Note, Picture
from distgp.sampling.graph import LocalGraph
from distgp.store.cache import cache_root
from distgp.store.reader import Store
from tests.graphs import write_store


@pytest.fixture
def rings(tmp_path):
    """Twelve rings of five nodes, which sampled trees see whole, and an untrained model. Nothing is in the cache."""
    nodes = np.arange(60)
    x = np.random.default_rng(0).normal(size=(60, 6))
    edges = np.stack([nodes, nodes // 5 * 5 + (nodes + 1) % 5])
    store = write_store(tmp_path / "store", edge_index=edges, x=x, graph=nodes // 5, parts=3)
    path = distgp.pretrain(store.location.uri, out=tmp_path / "model", method="dgi", steps=0, hidden=8, workers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
        yield store, Model.load(path)


def test_sampled_embeddings_are_the_exact_ones_where_trees_see_everything(rings):
    store, model = rings
    graph, items = LocalGraph(store), torch.tensor([1, 7, 11])
    nodes, graphs = (maps.sampled_embeddings(model, graph, items, of_graphs) for of_graphs in (False, True))
    entries = {path.name.split("-")[0] for path in (cache_root() / store.manifest.fingerprint).glob("*/")}
    assert entries == {"csr", "nodes"}  # nothing was computed for the whole graph
    exact = embed(graph, model.encoder(), model.sampler(graph).x)
    torch.testing.assert_close(nodes, exact.take(items))
    torch.testing.assert_close(graphs, pool_graphs(graph, exact, items, "mean"))


def test_a_large_store_is_mapped_only_once_it_is_in_the_cache(rings, monkeypatch):
    store, model = rings
    monkeypatch.setattr(maps, "READ_BYTES", 1000)
    assert isinstance(maps.embedding_map(model, store, True), Note)
    assert not cache_root().exists()
    _ = LocalGraph(store).topology, LocalGraph(store).features
    assert isinstance(maps.embedding_map(model, store, True), Picture)


@pytest.mark.parametrize("read_bytes", [maps.READ_BYTES, 5000])
def test_sampled_items_have_their_own_labels(tmp_path, monkeypatch, read_bytes):
    monkeypatch.setattr(maps, "POINTS", 30)
    monkeypatch.setattr(maps, "READ_BYTES", read_bytes)
    nodes = np.arange(300)
    y = np.where(nodes % 4, nodes + 0.5, np.nan)
    store = write_store(tmp_path / "s", edge_index=np.stack([nodes, nodes // 2]), x=np.ones((300, 1)), y=y, parts=6)
    items, labels = maps.sample_items(store, False)
    assert len(set(items)) == 30
    np.testing.assert_array_equal(labels, y[store.table("nodes", ["id"])["id"].to_numpy()[items]])
    parts = set(store.bounds.searchsorted(items, "right"))
    assert len(parts) <= 3 if read_bytes == 5000 else len(parts) > 3


def test_graphs_of_a_collection_have_their_own_labels(collection_store):
    store = Store.open(collection_store)
    items, labels = maps.sample_items(store, True)
    assert labels.tolist() == store.table("graphs", ["label_0"])["label_0"].take(items).to_pylist()


def test_the_map_keeps_clusters_apart():
    groups = torch.arange(90) % 3
    z = 4 * torch.eye(3, 20)[groups] + 0.3 * torch.randn(90, 20, generator=torch.Generator().manual_seed(0))
    points = torch.from_numpy(maps.project_2d(z))
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)
    assert torch.equal(groups[nearest], groups)


@pytest.mark.parametrize("z", [torch.ones(1, 4), torch.ones(50, 4), torch.arange(50.0)[:, None]])
def test_degenerate_embeddings_still_get_a_place(z):
    points = maps.project_2d(z)
    assert points.shape == (len(z), 2)
    assert np.isfinite(points).all()
