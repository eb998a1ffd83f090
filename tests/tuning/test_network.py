"""The network that the default tuner trains for node tasks with many labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.nn import SAGEConv

import distgp
from distgp.nn.residual import HIDDEN, ResidualNetwork
from distgp.sampling.batches import Block
from distgp.tuning.auto import network
from distgp.tuning.prompt_set import PromptSet
from tests.graphs import limit_spans

COUNT, LABELLED = 900, 600
ALONE = {"workers": 1, "overwrite": True}
IDS = np.array([f"n{node}" for node in range(COUNT)])
EDGES = pd.DataFrame({"src": IDS, "dst": np.roll(IDS, 1)})
BITS = np.random.default_rng(0).integers(0, 2, (COUNT, 2))
NODES = pd.DataFrame({"id": IDS, "a": BITS[:, 0], "b": BITS[:, 1]})
#: On the ring, the number of neighbours that have both bits. No mean of the features over any hop shows that.
BOTH = np.roll(BITS.all(1), 1).astype(int) + np.roll(BITS.all(1), -1)
SPLIT = np.where(np.random.default_rng(1).permutation(COUNT) < LABELLED, "train", "test")


def labels(values):
    return pd.DataFrame({"id": IDS, "label": values, "split": SPLIT})


@pytest.fixture(autouse=True)
def small_tasks_get_a_network(monkeypatch):
    for name, value in {"MIN_LABELS": 500, "MIN_MINORITY": 50, "MAX_STEPS": 60}.items():
        monkeypatch.setattr(network, name, value)


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring")
    store = distgp.shard(edges=EDGES, nodes=NODES, out=folder / "store", **ALONE)
    model = distgp.pretrain(store, out=folder / "model", steps=0, hidden=8, structure=8, **ALONE)
    return lambda **settings: distgp.tune(store, model=model, **ALONE | settings)


def weights(prompts):
    return [task.notes["weight_network"] for task in PromptSet.open(str(prompts)).tasks]


def test_it_learns_what_no_other_view_can_and_keeps_that_in_a_new_export(tune, tmp_path, monkeypatch):
    table = labels(BOTH.clip(max=1))
    without = tune(labels=table, out=tmp_path / "without", network_seconds=0)
    scores = tune(labels=table, out=tmp_path / "p")
    assert scores.accuracy.item() > 0.98 > 0.93 > without.accuracy.item()
    assert weights(tmp_path / "without") == [0]

    items = table.loc[SPLIT == "test", ["id"]]
    answers = distgp.predict(tmp_path / "p", items=items, label=1, explain=True)
    assert roc_auc_score(table.label[SPLIT == "test"], answers.score) == pytest.approx(scores.auroc.item())
    assert answers.views.map(lambda views: views[0]["view"]).mode().item() == "network"
    odds = distgp.predict(tmp_path / "p", items=items, label=0).score
    bias = np.log(answers.score / odds) - answers.views.map(lambda views: sum(view["weight"] for view in views))
    assert bias.std() < 1e-3

    limit_spans(monkeypatch, 100)
    export = distgp.shard(edges=EDGES[::-1], nodes=NODES[::-1], parts=3, out=tmp_path / "export", **ALONE)
    again = distgp.predict(tmp_path / "p", store=export, items=items, label=1)
    np.testing.assert_allclose(again.score, answers.score, atol=2e-3)


def test_it_learns_values_from_sampled_subgraphs(tune, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "WHOLE_NODES", 400)
    monkeypatch.setattr(network, "ROOTS", 100)
    table = labels(BOTH + 0.5)
    without = tune(labels=table, out=tmp_path / "p", network_seconds=0)
    assert tune(labels=table, out=tmp_path / "p").mae.item() < 0.7 * without.mae.item()


def test_it_finds_nothing_in_noise_and_reads_no_test_label(tune, tmp_path):
    noise = np.random.default_rng(2).integers(0, 2, COUNT)
    scores = tune(labels=labels(noise), out=tmp_path / "p")
    assert not scores.reliable.item() and scores.auroc.item() == pytest.approx(0.5, abs=0.13)
    tune(labels=labels(np.where(SPLIT == "test", 1 - noise, noise)), out=tmp_path / "flipped")
    pd.testing.assert_frame_equal(distgp.predict(tmp_path / "p"), distgp.predict(tmp_path / "flipped"))


def test_only_tasks_with_many_labels_share_the_budget(tune, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(network, "MAX_STEPS", 20)
    seconds = 1.5 * network.MIN_STEPS * network.step_seconds(8, COUNT, 2 * COUNT)
    large = labels(BOTH.clip(max=1))
    tune(labels=pd.concat([large.assign(task=0), large[:99].assign(task=1)]), out=tmp_path, network_seconds=seconds)
    assert sorted(weight > 0 for weight in weights(tmp_path)) == [False, True]
    tune(labels=pd.concat([large.assign(task=0), large.assign(task=1)]), out=tmp_path, network_seconds=seconds)
    assert weights(tmp_path) == [0, 0] and "get no network" in capsys.readouterr().err
    corrected = large[SPLIT == "train"][:2].assign(task=0, label=lambda rows: 1 - rows.label)
    tune(labels=corrected[:1], out=tmp_path, update=True, overwrite=False)
    assert weights(tmp_path) == [0, 0]
    tune(labels=corrected[1:], out=tmp_path, update=True, overwrite=False, network_seconds=2 * seconds)
    assert sorted(weight > 0 for weight in weights(tmp_path)) == [False, True]


def test_its_layers_are_those_of_pyg():
    torch.manual_seed(0)
    own = ResidualNetwork(3, 2, 2, 4)
    first, edges = torch.randn(20, HIDDEN), torch.randint(20, (2, 50))
    h = first
    for norm, layer in zip(own.norms, own.layers, strict=True):
        theirs = SAGEConv(HIDDEN, HIDDEN)
        theirs.lin_l.weight, theirs.lin_l.bias, theirs.lin_r.weight = layer.linear.weight, layer.bias, layer.root.weight
        h = h + theirs(norm(h), edges).relu()
    found = own(first, lambda: [(slice(None), Block.from_edges(20, edges, None, None))])
    torch.testing.assert_close(found, own.head(h), atol=1e-5, rtol=1e-4)
