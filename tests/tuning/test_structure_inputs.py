"""The papers' methods on graphs whose features are missing or weak, where their encoders read structure vectors."""

import networkx
import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import distgp
from tests import communities
from tests.communities import ALONE, COMMUNITY, IDS, NODES

LABELS = pd.DataFrame({"id": IDS[:20], "label": COMMUNITY.iloc[:20].to_numpy()})
QUICK = {"steps": 5, "structure": 16, **ALONE}
PAIRINGS = [
    ("graphprompt", "graphprompt"),
    ("graphcl", "all-in-one"),
    ("adgcl", "linear"),
    ("gft", "gft"),
    ("dgi", "finetune"),
    ("auto", "supervised"),
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return distgp.shard(edges=communities.edges(), out=tmp_path_factory.mktemp("inputs") / "store", **ALONE)


@pytest.fixture(scope="module")
def model(store):
    return distgp.pretrain(store, out=f"{store}-model", method="graphprompt", **QUICK)


@pytest.fixture(scope="module")
def prompts(store, model):
    distgp.tune(store, model=model, labels=LABELS, method="graphprompt", out=f"{store}-prompts", **ALONE)
    return f"{store}-prompts"


def accuracy(prompts, **settings):
    found = distgp.predict(prompts, workers=1, **settings).set_index("id").label
    return (found[IDS] == COMMUNITY).mean()


def pretrained_and_tuned(store, folder, method="graphprompt", tuner="graphprompt", **settings):
    model = distgp.pretrain(store, out=folder / "model", method=method, **QUICK | settings)
    distgp.tune(store, model=model, labels=LABELS, method=tuner, out=folder / "prompts", **ALONE)
    return accuracy(folder / "prompts")


@pytest.mark.parametrize(("method", "tuner"), PAIRINGS)
def test_every_method_finds_communities_from_edges_alone(store, tmp_path, method, tuner):
    assert pretrained_and_tuned(store, tmp_path, method, tuner) > 0.9


@pytest.mark.parametrize("settings", [{"structure": "off"}, {"inputs": "propagated"}])
def test_they_can_be_left_out(store, tmp_path, settings):
    assert pretrained_and_tuned(store, tmp_path, **settings) < 0.5


@pytest.mark.parametrize(("columns", "signal", "is_weak"), [(2, 0, True), (32, 0, True), (32, 2, False)])
def test_they_join_weak_features_and_leave_good_ones_alone(tmp_path, columns, signal, is_weak):
    x = np.random.default_rng(0).normal(size=(NODES, columns)) + signal * np.eye(32)[COMMUNITY, :columns]
    nodes = pd.DataFrame({"id": IDS, "x": list(x)})
    store = distgp.shard(edges=communities.edges(), nodes=nodes, out=tmp_path / "store", **ALONE)
    assert pretrained_and_tuned(store, tmp_path) > 0.9
    without = distgp.pretrain(store, out=tmp_path / "off", method="graphprompt", **QUICK | {"structure": "off"})
    one, other = (np.stack(distgp.embed(store, model=model).z) for model in (tmp_path / "model", without))
    assert np.array_equal(one, other) != is_weak


def test_prompts_carry_to_a_new_export_and_refuse_another_graph(store, prompts, tmp_path):
    shuffled = communities.edges().sample(frac=0.95, random_state=0)
    export = distgp.shard(edges=shuffled, like=store, out=tmp_path / "new", **ALONE)
    assert accuracy(prompts, store=export) > accuracy(prompts) - 0.03
    other = distgp.shard(edges="other " + shuffled, out=tmp_path / "other", **ALONE)
    with pytest.raises(distgp.InputError, match="would answer at chance on this store"):
        distgp.predict(prompts, store=other, workers=1)
    with pytest.raises(distgp.InputError, match="would answer at chance on this store"):
        distgp.Predictor(prompts, store=other)


def test_the_default_tuner_answers_on_another_graph_from_the_views_that_do_not_read_them(store, model, tmp_path):
    degrees = communities.edges().stack().value_counts()
    ends = pd.DataFrame({"id": [*degrees.index[:20], *degrees.index[-20:]], "label": ["hub"] * 20 + ["leaf"] * 20})
    distgp.tune(store, model=model, labels=ends, out=tmp_path / "prompts", **ALONE)
    other = distgp.shard(edges="other " + communities.edges(), out=tmp_path / "other", **ALONE)
    found = distgp.predict(tmp_path / "prompts", store=other, workers=1).set_index("id").label
    assert (found["other " + ends.id].to_numpy() == ends.label).mean() > 0.9


def test_a_collection_beside_the_graph_does_not_turn_them_off(store, tmp_path):
    graphs = distgp.shard(dataset=[networkx.path_graph(size) for size in range(3, 30)], out=tmp_path / "paths", **ALONE)
    model = distgp.pretrain([store, graphs], out=tmp_path / "model", method="graphprompt", **QUICK)
    distgp.tune(store, model=model, labels=LABELS, method="graphprompt", out=tmp_path / "prompts", **ALONE)
    assert accuracy(tmp_path / "prompts") > 0.9
    assert np.isfinite(np.stack(distgp.embed(graphs, model=model).z)).all()


def test_the_model_can_be_tuned_and_embedded_on_another_graph(model, tmp_path):
    other = distgp.shard(edges=communities.edges()[::-1][:-100], out=tmp_path / "other", **ALONE)
    distgp.tune(other, model=model, labels=LABELS, method="graphprompt", out=tmp_path / "prompts", **ALONE)
    assert accuracy(tmp_path / "prompts") > 0.9
    z = np.stack(distgp.embed(other, model=model).set_index("id").z[IDS])
    centres = np.stack([z[number::4].mean(0) for number in range(4)])
    assert ((z @ (centres - z.mean(0)).T).argmax(1) == COMMUNITY).mean() > 0.9


@pytest.mark.parametrize("directed", [False, True])
def test_the_exported_encoder_reads_them_for_the_grown_store_or_for_a_numbered_part_of_it(tmp_path, directed):
    edges = communities.edges()
    is_old = ~edges.isin(IDS[-100:]).any(axis=1)
    store = distgp.shard(edges=edges[is_old], directed=directed, out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphprompt", **QUICK)
    distgp.shard(edges=edges[~is_old], out=store, append=True, workers=1)
    data = distgp.to_pyg(store)
    encoder = distgp.load_encoder(model)
    expected = torch.tensor(np.stack(distgp.embed(store, model=model).z))
    assert_close(encoder(data.x, data.edge_index), expected, atol=0.02, rtol=0.01)
    order = torch.randperm(NODES, generator=torch.Generator().manual_seed(0))
    renumbered = encoder(data.x[order], order.argsort()[data.edge_index], n_id=order)
    assert_close(renumbered, expected[order], atol=0.02, rtol=0.01)
    with pytest.raises(distgp.InputError, match="Pass n_id"):
        encoder(data.x, data.edge_index[:, 10:])


def test_labelled_pairs_do_not_see_their_own_edges_through_them(tmp_path):
    random = np.random.default_rng(0)
    edges = pd.DataFrame(random.integers(0, 500, (2500, 2)), columns=["src", "dst"]).query("src < dst")
    edges = edges.drop_duplicates()
    store = distgp.shard(edges=edges, nodes=pd.DataFrame({"id": range(500)}), out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphprompt", steps=0, **ALONE)
    absent = pd.DataFrame(random.integers(0, 500, (700, 2)), columns=["src", "dst"]).query("src < dst")
    pairs = pd.concat([edges[:300].assign(label=1), absent.assign(label=0)]).drop_duplicates(["src", "dst"])
    pairs["split"] = np.where(random.random(len(pairs)) < 0.3, "train", "test")
    for method in ("graphprompt", "supervised"):
        scores = distgp.tune(store, model=model, labels=pairs, method=method, out=tmp_path / "prompts", **ALONE)
        assert scores.auroc[0] < 0.6
