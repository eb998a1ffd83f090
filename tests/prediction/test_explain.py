"""Explanations come from the fitted model: the views add up to the score, and the named labels move it most."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit
from sklearn.linear_model import Ridge

import distgp
from distgp import InputError
from distgp.ops.ridge import ridge_likeness
from distgp.tuning.auto import labels as label_view
from tests import shop
from tests.communities import ALONE, COMMUNITY, IDS, edges, members, tag

REMOVED = 3


@pytest.mark.parametrize("rows", [4, 12])
def test_a_ridge_regressions_influence_is_that_of_refitting(rows):
    x, asked, y = (
        np.random.default_rng(seed).normal(size=shape) for seed, shape in enumerate([(rows, 6), (3, 6), rows])
    )
    fit = Ridge(0.5, fit_intercept=False).fit(x, y)
    without = [Ridge(0.5, fit_intercept=False).fit(np.delete(x, n, 0), np.delete(y, n)) for n in range(rows)]
    expected = np.stack([fit.predict(asked) - other.predict(asked) for other in without], 1)
    likeness = ridge_likeness(torch.tensor(x).float(), torch.tensor(asked).float(), 0.5)
    np.testing.assert_allclose(likeness.numpy() * (y - fit.predict(x)), expected, atol=1e-4)


def falls(tune, folder, labels, items, keys):
    """How far each answer falls without the labels that it names, and without as many random ones."""
    is_value = labels.label.dtype.kind == "f"
    tune(labels=labels, out=folder / "prompts")
    explained = distgp.predict(folder / "prompts", items=items, explain=True)
    rng = np.random.default_rng(0)
    trials = []
    for number, answer in explained.iterrows():
        named = pd.DataFrame(list(answer.examples[:REMOVED])).astype(labels[keys].dtypes).merge(labels, on=keys)
        assert len(named) == REMOVED and np.array_equal(named.label_x.astype(named.label_y.dtype), named.label_y)
        for name, rows in (("named", named), ("random", labels.sample(REMOVED, random_state=rng))):
            kept = labels.merge(rows[keys], how="left", indicator=True).query("_merge == 'left_only'")
            trials.append(kept.drop(columns="_merge").assign(task=f"{name}{number}"))
    tune(labels=pd.concat(trials), out=folder / "trials")
    found = distgp.predict(folder / "trials", items=items, all_classes=True)
    fell = {"named": [], "random": []}
    for number, answer in explained.iterrows():
        for name, own in fell.items():
            rows = found[found.task == f"{name}{number}"].merge(items[number : number + 1])
            if is_value:
                change = answer.label - rows.label.item()
            else:
                change = logit(answer.score) - logit(rows.score[rows.label == answer.label].item())
            own.append(change * np.sign(answer.examples[0]["weight"]))
    return np.array(fell["named"]), np.array(fell["random"])


def cora(request, tmp_path):
    store = request.getfixturevalue("cora_store")
    model = distgp.pretrain(store, out=tmp_path / "model", steps=20, structure=16, **ALONE)
    data = distgp.to_pyg(store)
    rows = pd.DataFrame({"id": data.id, "label": data.y})
    labels = rows.groupby("label").sample(8, random_state=0)
    return store, model, labels, rows.drop(labels.index).sample(6, random_state=0), ["id"]


def values(request, tmp_path):
    tune = request.getfixturevalue("tune_communities")
    rows = pd.DataFrame({"id": IDS, "label": COMMUNITY.to_numpy() + np.arange(len(IDS)) % 3 / 4})
    return *tune.args, tune.keywords["model"], rows[:24], rows[100:106], ["id"]


def positives(request, tmp_path):
    tune = request.getfixturevalue("tune_communities")
    rows = pd.DataFrame({"id": members(1, 30), "label": 1})
    return *tune.args, tune.keywords["model"], rows[:20], rows[24:], ["id"]


def molecules(request, tmp_path):
    pytest.importorskip("rdkit")
    table = pd.read_csv(next(request.getfixturevalue("data_dir").rglob("bace.csv"))).sample(150, random_state=0)
    store = distgp.shard(graphs=pd.DataFrame({"smiles": table.smiles.to_numpy()}), out=tmp_path / "store", **ALONE)
    rows = pd.DataFrame({"graph": range(150), "label": table.Class.to_numpy()})
    return store, distgp.pretrain(store, out=tmp_path / "model", **ALONE), rows[:40], rows[50:56], ["graph"]


def timed(request, tmp_path):
    store, model, _ = request.getfixturevalue("typed_shop")
    rows = shop.churn(shop.tables(), [100, 150, 200]).astype({"time": "datetime64[us]"})
    return store, model, rows[:70], rows[-6:], ["id", "time"]


@pytest.mark.parametrize("case", [cora, values, positives, molecules, timed])
def test_without_the_named_labels_an_answer_moves_more_than_without_random_ones(request, tmp_path, case):
    store, model, labels, asked, keys = case(request, tmp_path)

    def tune(**settings):
        return distgp.tune(store, model=model, **settings, **ALONE)

    named, random = falls(tune, tmp_path, labels, asked[keys].reset_index(drop=True), keys)
    assert named.mean() > 1.5 * np.abs(random).mean()


def test_the_views_add_up_to_the_log_odds(tune_communities, tmp_path):
    labels = pd.concat([tag("plain", 0), tag("corrected", 1)])
    tune_communities(
        labels=labels, prevalence=pd.DataFrame({"task": ["corrected"], "prevalence": [0.1]}), out=tmp_path / "p"
    )
    found = distgp.predict(tmp_path / "p", items=pd.DataFrame({"id": IDS[:30]}), all_classes=True, explain=True)
    both = np.log(found.score).groupby([found.task, found.id])
    bias = (
        2 * np.log(found.score)
        - both.transform("sum")
        - found.views.map(lambda views: sum(view["weight"] for view in views))
    )
    assert bias.groupby([found.task, found.label]).std().max() < 1e-4 < found.score.std()
    assert found.views.map(lambda views: views[0]["view"]).isin(["structure", "labels"]).all()
    plain = distgp.predict(tmp_path / "p", items=pd.DataFrame({"id": IDS[:30]}), all_classes=True)
    pd.testing.assert_frame_equal(found.drop(columns=["views", "examples"]), plain, atol=1e-3)


def test_the_views_add_up_with_more_than_two_classes(tune_communities, tmp_path):
    labels = pd.DataFrame({"id": IDS[:30], "label": COMMUNITY.iloc[:30].to_numpy()})
    tune_communities(labels=labels, out=tmp_path / "p")
    found = distgp.predict(tmp_path / "p", items=pd.DataFrame({"id": IDS[50:80]}), all_classes=True, explain=True)
    scores = found.score.astype(float)
    log_odds = np.log(scores) - np.log(scores.groupby(found.id).transform("sum") - scores)
    bias = log_odds - found.views.map(lambda views: sum(view["weight"] for view in views))
    assert bias.groupby(found.label).std().max() < 1e-4 and log_odds.std() > 1


def test_top_lists_in_a_csv_file_from_a_large_graphs_views(tune_communities, tmp_path, monkeypatch):
    monkeypatch.setattr(label_view, "RANKING_WORK", 0)
    tune_communities(labels=pd.DataFrame({"id": members(2, 10)}), out=tmp_path / "prompts")
    found = pd.read_csv(distgp.predict(tmp_path / "prompts", top=3, explain=True, out=tmp_path / "top.csv"))
    assert list(found.columns) == ["task", "id", "label", "score", "rank", "views", "examples"]
    assert "labels" in {view["view"] for view in json.loads(found.views[0])}
    assert {example["id"] for cell in found.examples for example in json.loads(cell)} <= set(members(2, 10))


def test_pairs_name_pairs(tune_communities, tmp_path):
    pairs = edges().drop_duplicates()[:30].assign(label=lambda rows: COMMUNITY[rows.src].to_numpy() % 2)
    tune_communities(labels=pairs, out=tmp_path / "prompts")
    found = distgp.predict(tmp_path / "prompts", items=edges()[40:43], explain=True)
    named = pd.DataFrame([example for examples in found.examples for example in examples])
    assert len(named.merge(pairs)) == len(named) > 5


def test_a_store_of_other_data_names_no_example(small_store, small_model, tmp_path):
    distgp.tune(small_store, model=small_model, shots=5, tasks=1, out=tmp_path / "prompts", **ALONE)
    other = distgp.shard(dataset="synthetic:small,nodes=400,edges=3000", seed=1, out=tmp_path / "other", **ALONE)
    found = distgp.predict(tmp_path / "prompts", store=other, items=pd.DataFrame({"id": [1, 2]}), explain=True)
    assert found.views.map(len).min() > 0 == found.examples.map(len).max()


def test_another_method_has_no_views(tune_communities, tmp_path):
    tune_communities(labels=tag("a", 0), method="floor", out=tmp_path / "prompts")
    with pytest.raises(InputError, match="needs the views of the default method"):
        distgp.predict(tmp_path / "prompts", explain=True)
