"""`pretrain A B C`: one model for several stores."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import distgp
from distgp import InputError
from distgp.formats.manifest import FeatureSpace
from distgp.pretraining.objectives import OBJECTIVES
from tests.graphs import awkward_graph, make_graph
from tests.trainers import make_trainer


@pytest.fixture(scope="module")
def stores(tmp_path_factory, small_store, collection_store):
    """A graph, a collection, and a weighted graph with edge features. Their node features all differ."""
    return [small_store, collection_store, awkward_graph(tmp_path_factory.mktemp("many"), True, 3).store.location.uri]


@pytest.mark.parametrize("method", OBJECTIVES.names())
def test_every_method_learns_from_each_store_and_embeds_them_all(stores, tmp_path, method):
    settings = {"method": method, "hidden": 8, "fanout": [2, 2], "batch_size": 6, "svd": 8, "workers": 1}
    models = [
        distgp.pretrain(
            *stores, out=tmp_path / str(n), steps=2, weights=[1 if n == i else 1e-9 for i in range(3)], **settings
        )
        for n in range(3)
    ]
    first_layers = [next(distgp.load_encoder(model).parameters()) for model in models]
    assert not any(torch.equal(first_layers[n], first_layers[n - 1]) for n in range(3))
    mixed = distgp.pretrain(*stores, out=tmp_path / "mixed", steps=9, **settings)
    described = distgp.info(mixed)
    assert len(described["stores"]) == len(described["features"]) == 3
    for store in stores:
        z = np.stack(distgp.embed(store, model=mixed, workers=1)["z"])
        assert np.isfinite(z).all() and z.std(0).max() > 0


def test_weights_set_each_stores_share_of_the_steps_and_each_gets_whole_epochs(tmp_path):
    graphs = [make_graph(tmp_path / str(n), [(0, 1)], 12, x=np.arange(12)[:, None] + 100 * n) for n in range(3)]
    trainer = make_trainer("gft", graphs, {"hidden": 4, "batch_size": 4, "steps": 300, "inputs": "raw"}, [6, 3, 1])
    roots = torch.cat([trainer.loader.batch(step).x[:, 0] for step in range(300)]).long()
    assert ((roots // 100).bincount() / len(roots)).tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.07)
    for n in range(3):
        assert sorted((roots[roots // 100 == n] % 100)[:12].tolist()) == list(range(12))


def text_store(folder, text_model, seed):
    """A store that records `text_model` as the source of its features."""
    store = make_graph(folder, [(0, 1), (1, 2)], 6, x=np.random.default_rng(seed).normal(size=(6, 5))).store
    space = FeatureSpace(width=5, origin="text", text_model=text_model)
    store.manifest.model_copy(update={"node_features": space}).with_fingerprint().write(store.location)
    return store.location.uri


@pytest.mark.parametrize("method", OBJECTIVES.names())
def test_stores_share_a_feature_map_only_if_one_text_model_embedded_them(tmp_path, method):
    one, same, other = (text_store(tmp_path / str(n), name, n) for n, name in enumerate(["a/one", "a/one", "b/other"]))
    settings = {"method": method, "hidden": 4, "steps": 0, "workers": 1}
    model = distgp.pretrain(one, same, out=tmp_path / "model", **settings)
    spaces = json.loads(Path(model, "model.json").read_text())["spaces"]
    assert [space["text_model"] for space in spaces] == ["a/one"]
    with pytest.raises(InputError, match=r"a/one.*b/other.*Shard them with one text model"):
        distgp.pretrain(one, same, other, out=tmp_path / "refused", **settings)
    assert not (tmp_path / "refused").exists()
    with pytest.raises(InputError, match=r"b/other.*a/one.*Shard it again"):
        distgp.embed(other, model=model, workers=1)
