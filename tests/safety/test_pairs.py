"""A labelled pair never sees its own edge, so its task scores what it will score on links that are really new."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.metrics import roc_auc_score

import distgp
from distgp.config import Registry
from tests.communities import ALONE, COMMUNITY, IDS, edges

EDGES = edges().loc[lambda rows: rows.src != rows.dst]
EDGES = EDGES[~pd.DataFrame(np.sort(EDGES)).duplicated().to_numpy()]


def pairs_of(rows, **columns):
    return pd.DataFrame({"src": rows[:, 0], "dst": rows[:, 1], **columns})


def strangers(count):
    """Pairs that no edge joins."""
    return pd.DataFrame({"src": IDS[:count], "dst": IDS[2 : count + 2], "label": 0})


def links_and_strangers(count, first=0):
    return pd.concat([EDGES[first : first + count].assign(label=1), strangers(first + count)[first:]])


@pytest.mark.parametrize("name", ["cora", pytest.param("facebook", marks=pytest.mark.cluster)])
def test_the_printed_auroc_is_that_on_links_which_the_store_never_held(data_dir, cora_store, tmp_path, name):
    if name == "cora":
        data = distgp.to_pyg(cora_store)
        every = data.edge_index.numpy().T
        features = {"nodes": pd.DataFrame({"id": range(data.num_nodes)}), "features": scipy.sparse.csr_matrix(data.x)}
    else:
        every = pd.read_csv(data_dir / "csv/facebook/facebook_edges.csv").to_numpy()
        features = {"features": data_dir / "csv/facebook/facebook.json"}
    rng = np.random.default_rng(0)
    every = rng.permutation(every[every[:, 0] < every[:, 1]])
    random = np.unique(np.sort(rng.integers(0, every.max() + 1, (2500, 2))), axis=0)
    linked = set(map(tuple, every))
    unlinked = rng.permutation([pair for pair in random if pair[0] != pair[1] and tuple(pair) not in linked])
    store = distgp.shard(edges=pairs_of(every[800:]), **features, out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", steps=100, structure=32, **ALONE)
    labels = pd.concat([pairs_of(every[800:1600], label=1), pairs_of(unlinked[:800], label=0)])
    labels["split"] = np.resize(["train", "test", "test", "test"], len(labels))
    printed = distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", **ALONE).auroc[0]
    new = pd.concat([pairs_of(every[:800], label=1), pairs_of(unlinked[800:1600], label=0)])
    found = distgp.predict(tmp_path / "prompts", items=new[["src", "dst"]], label=1, workers=1)
    assert printed > 0.85 and printed == pytest.approx(roc_auc_score(new.label, found.score), abs=0.03)


@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_a_tuner_of_ones_own_finds_no_labelled_edge(tune_communities, request, tmp_path, monkeypatch, placement):
    class Peeking(distgp.Tuner):
        def fit(self, tasks):
            graph = self.context.graph
            src, dst = tasks[0].train.items.T
            seen = graph.topology.has_edges(src, dst) | graph.topology.has_edges(dst, src)
            degrees = graph.features.take(torch.arange(graph.nodes))[:, -1].mul(4).expm1().round().sum()
            return [distgp.Prompt({}, {"seen": int(seen.sum()), "degrees": int(degrees)}) for _ in tasks]

        def predict(self, prompts, items):
            return torch.full((len(prompts), len(items), 2), 0.5)

    if placement == "sharded":
        request.getfixturevalue("ray_executor")
    monkeypatch.setattr(Registry, "ADDED", {})
    distgp.register_tuner("peeking", Peeking)
    labels = links_and_strangers(30)
    scores = tune_communities(labels=labels, method="peeking", placement=placement, out=tmp_path / "prompts")
    assert scores.notes[0] == f'{{"seen": 0, "degrees": {distgp.info(tune_communities.args[0])["edges"] - 60}}}'


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A store of the communities with random features, and a model that has learned from all of its edges."""
    folder = tmp_path_factory.mktemp("pairs")
    nodes = pd.DataFrame({"id": IDS, "x": list(np.random.default_rng(0).normal(size=(len(IDS), 80)).astype("f"))})
    store = distgp.shard(edges=EDGES, nodes=nodes, out=folder / "store", **ALONE)
    return store, distgp.pretrain(store, out=folder / "model", hidden=8, steps=5, structure=8, **ALONE), nodes


def test_an_update_hides_the_new_pairs_edges_too(trained, tmp_path):
    store, model, _ = trained
    first = pd.concat([links_and_strangers(20).assign(task=task) for task in "ab"])
    second = links_and_strangers(10, first=20).assign(task="a")
    distgp.tune(store, model=model, labels=first, out=tmp_path / "updated", seed=3, **ALONE)
    scores = distgp.tune(store, model=model, labels=second, out=tmp_path / "updated", update=True, workers=1)
    afresh = distgp.tune(store, model=model, labels=pd.concat([first, second]), out=tmp_path / "all", seed=3, **ALONE)
    pd.testing.assert_frame_equal(scores, afresh)
    pd.testing.assert_frame_equal(*(distgp.predict(tmp_path / name) for name in ("updated", "all")))


def test_the_edges_stay_hidden_after_an_append_and_in_a_new_export(trained, tmp_path):
    _, model, nodes = trained
    store = distgp.shard(edges=EDGES, nodes=nodes, out=tmp_path / "store", **ALONE)
    labels = links_and_strangers(40)
    distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", **ALONE)
    question = {"items": labels[["src", "dst"]], "label": 1, "workers": 1}
    before = distgp.predict(tmp_path / "prompts", **question).score
    export = distgp.shard(edges=EDGES[::-1], nodes=nodes[::-1], like=store, parts=3, out=tmp_path / "export", **ALONE)
    distgp.shard(nodes=nodes[:1].assign(id="new"), out=store, append=True, workers=1)
    for other in (store, export):
        np.testing.assert_allclose(
            distgp.predict(tmp_path / "prompts", store=other, **question).score, before, atol=0.01
        )


def test_a_model_is_pretrained_again_only_if_its_store_held_the_held_out_edges(trained, tmp_path, capsys):
    _, model, nodes = trained
    store = distgp.shard(edges=EDGES, nodes=nodes, hold_out=0.2, out=tmp_path / "store", **ALONE)
    own = distgp.pretrain(store, out=tmp_path / "own", hidden=8, steps=5, structure=8, sampler="keyed", **ALONE)
    found = []
    for given, again in ((model, True), (own, False)):
        capsys.readouterr()
        settings = {"target": "link", "shots": 5, "tasks": 1, "test_items": 2020, "out": tmp_path / "prompts"}
        found.append(distgp.tune(store, model=given, method="linear", **settings, **ALONE))
        assert ("Pretraining it again" in capsys.readouterr().err) == again
    pd.testing.assert_frame_equal(*found)


def test_labels_on_every_edge_leave_a_graph_to_learn_from(tune_communities, tmp_path):
    labels = EDGES.assign(label=COMMUNITY[EDGES.src].to_numpy() % 2, split=np.resize(["train", "test"], len(EDGES)))
    new_pair = strangers(1).assign(label=COMMUNITY[IDS[0]] % 2, split="test")
    scores = tune_communities(labels=pd.concat([labels, new_pair]), out=tmp_path / "prompts")
    assert scores.accuracy[0] > 0.9 and scores.labelled[0] == pytest.approx(len(EDGES) / 8, rel=0.15)
    listed = distgp.predict(tmp_path / "prompts", label=1, top=len(EDGES)).merge(labels, on=["src", "dst"])
    assert set(listed.split) == {"test"}


def loose_groups(folder, weights=None):
    """Shard 30 groups whose edges stay inside six times in ten. Return the edges, labelled by that, and tuning."""
    rng = np.random.default_rng(0)
    src = rng.integers(0, 900, 4500)
    dst = np.where(rng.random(4500) < 0.6, 30 * rng.integers(0, 30, 4500) + src % 30, rng.integers(0, 900, 4500))
    rows = pairs_of(rng.permutation(np.unique(np.sort(np.c_[src, dst]), axis=0))).query("src != dst")
    rows = rows.assign(
        label=(rows.src % 30 == rows.dst % 30).astype(int), split=np.resize(["train", "test"], len(rows))
    )
    stored = rows[["src", "dst"]].assign(**{"weight": weights(rows, rng)} if weights else {})
    store = distgp.shard(edges=stored, out=folder / "store", **ALONE)
    model = distgp.pretrain(store, out=folder / "model", **ALONE)
    return rows, lambda **settings: distgp.tune(store, model=model, out=folder / "prompts", **settings, **ALONE)


@pytest.mark.parametrize("weights", [None, lambda rows, rng: rng.uniform(1, 2, len(rows))], ids=["plain", "weighted"])
def test_a_task_about_the_stores_edges_gets_its_printed_score_on_the_others(tmp_path, weights):
    rows, tune = loose_groups(tmp_path, weights)
    printed = tune(labels=rows[:800]).accuracy[0]
    found = distgp.predict(tmp_path / "prompts", items=rows[800:][["src", "dst"]], workers=1)
    assert printed > 0.85 and np.mean(found.label.to_numpy() == rows.label[800:]) == pytest.approx(printed, abs=0.03)


def test_listing_the_stores_edges_as_the_population_of_a_ranking_hides_none(tmp_path):
    rows, tune = loose_groups(tmp_path)
    positives = rows.query("label == 1")[["src", "dst"]][:100]
    alone = tune(labels=positives).auroc[0]
    assert alone > 0.65 and tune(labels=positives, population=rows[["src", "dst"]]).auroc[0] == pytest.approx(
        alone, abs=0.03
    )
    with pytest.raises(distgp.InputError, match="too many to hide"):
        tune(labels=positives, population=pd.concat([rows[["src", "dst"]], pairs_of(np.array([[0, 0]]))]))


def test_a_weight_that_gives_the_label_away_is_hidden(tmp_path):
    def stars(rows, rng):
        rows["label"] = rng.integers(0, 2, len(rows))
        return 0.1 + 20 * rows.label

    rows, tune = loose_groups(tmp_path, stars)
    assert tune(labels=rows[:800]).auroc[0] < 0.58


def test_a_pair_is_not_scored_on_the_label_of_its_reverse(tune_communities, tmp_path):
    once = links_and_strangers(20).assign(split="train")
    mirrored = once.rename(columns={"src": "dst", "dst": "src"}).assign(split=np.resize(["train", "test"], 40))
    new = EDGES[20:21].assign(label=1, split="test")
    scores = tune_communities(labels=pd.concat([once, mirrored, new]), out=tmp_path / "prompts")
    assert scores.labelled[0] == 40 and "auroc" not in scores  # Only the new link is scored, which is one class.


def test_drawn_tasks_do_not_read_their_label_from_an_edges_weight(tmp_path):
    rng = np.random.default_rng(0)
    stars = rng.integers(0, 2, 1500)
    rows = pairs_of(rng.integers(0, 600, (1500, 2)), weight=rng.uniform(0.1, 0.2, 1500) + 20 * stars, label=stars)
    store = distgp.shard(edges=rows, weight="weight", out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", **ALONE)
    assert distgp.tune(store, model=model, shots=40, tasks=3, out=tmp_path / "prompts", **ALONE).auroc.mean() < 0.6


def test_meta_does_not_score_pairs_on_their_own_edges(tmp_path):
    rng = np.random.default_rng(0)
    pairs = pairs_of(rng.permutation(np.unique(np.sort(rng.integers(0, 400, (900, 2))), axis=0))).query("src != dst")
    store = distgp.shard(edges=pairs[:600], nodes=pd.DataFrame({"id": range(400)}), out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphprompt", steps=2, structure="off", **ALONE)
    labels = pd.concat([pairs[:120].assign(label=1), pairs[600:720].assign(label=0)])
    labels["task"] = np.arange(len(labels)) % 6
    start = distgp.meta(store, model=model, labels=labels, method="gpf", steps=1, out=tmp_path / "start", **ALONE)
    assert distgp.info(start)["summary"]["accuracy_baseline"]["mean"] < 0.58
