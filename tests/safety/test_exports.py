"""Prompts carry over to a new export of their store by the user's ids, and refuse where they would be guessing."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.errors import InputError
from tests.communities import ALONE, COMMUNITY, IDS, edges, members

LABELS = pd.DataFrame({"task": "side", "id": IDS[:20], "label": COMMUNITY.iloc[:20].to_numpy()})
GONE = IDS[[0, *range(500, 540)]]
NEW = pd.Series(np.arange(40) % 4, [f"new{number}" for number in range(40)])


def next_export():
    """In another order, some nodes and a tenth of the edges are gone, and new nodes have joined the communities."""
    kept = edges().sample(frac=0.9, random_state=0).loc[lambda rows: ~rows.src.isin(GONE) & ~rows.dst.isin(GONE)]
    joined = [(name, other) for name, side in NEW.items() for other in members(side, 40)[-5:]]
    return pd.concat([pd.DataFrame(joined, columns=["src", "dst"]), kept])


def other_graph():
    """Its nodes have the same ids, but its communities are others."""
    renamed = dict(zip(IDS, np.random.default_rng(5).permutation(IDS), strict=True))
    return edges().map(renamed.get)


def accuracy(answers):
    return (answers.label.to_numpy() == pd.concat([COMMUNITY, NEW])[answers.id].to_numpy()).mean()


@pytest.fixture(scope="module")
def export(tune_communities, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "store"
    return distgp.shard(edges=next_export(), like=tune_communities.args[0], parts=3, out=out, **ALONE)


@pytest.mark.parametrize("method", ["auto", "baseline"])
def test_classes_keep_their_accuracy_on_old_and_new_nodes(tune_communities, export, tmp_path, method):
    tune_communities(labels=LABELS, method=method, out=tmp_path / "prompts")
    own = accuracy(distgp.predict(tmp_path / "prompts"))
    found = distgp.predict(tmp_path / "prompts", store=export)
    assert own > 0.8 and accuracy(found) > own - 0.03 and accuracy(found[found.id.isin(NEW.index)]) > 0.9


def test_so_they_do_on_the_edges_of_another_period(tune_communities, tmp_path):
    tune_communities(labels=LABELS, out=tmp_path / "prompts")
    rng = np.random.default_rng(7)
    renamed = COMMUNITY.index.to_series().groupby(COMMUNITY).transform(rng.permutation)
    later = distgp.shard(edges=edges().map(renamed.get), like=tune_communities.args[0], out=tmp_path / "later", **ALONE)
    assert accuracy(distgp.predict(tmp_path / "prompts", store=later)) > 0.95


def test_workers_carry_them_over_as_one_process_does(tune_communities, export, ray_executor, tmp_path):
    tune_communities(labels=LABELS, out=tmp_path / "prompts")
    alone = distgp.predict(tmp_path / "prompts", store=export, workers=1)
    spread = distgp.predict(tmp_path / "prompts", store=export, workers=2, placement="sharded")
    pd.testing.assert_frame_equal(spread, alone, atol=1e-3)


def test_a_ranking_keeps_its_labels_its_population_and_its_earlier_tasks(tune_communities, export, tmp_path):
    """Only the earlier task knows the club, which has nothing to do with the edges."""
    store, model = tune_communities.args[0], tune_communities.keywords["model"]
    club = np.random.default_rng(0).choice(IDS[:400], 60, replace=False)
    earlier = pd.DataFrame({"id": IDS, "club": np.isin(IDS, club).astype(int)})
    start = distgp.meta(store, model=model, method="auto", labels=earlier, out=tmp_path / "start", **ALONE)
    labels = pd.DataFrame({"task": "new", "id": club[:30]})
    population = pd.DataFrame({"id": IDS[:400]})
    tune_communities(labels=labels, start=start, population=population, out=tmp_path / "prompts")
    top = distgp.predict(tmp_path / "prompts", store=export, top=1000, explain=True)
    assert set(top.id) == set(IDS[:400]) - set(GONE) - set(labels.id)
    assert top.id[:25].isin(club).mean() > 0.9
    assert {example["id"] for examples in top.examples for example in examples} <= set(labels.id)


def test_the_rows_of_linked_tables_carry_over(tmp_path):
    def shard(links, ids, **settings):
        tables = {
            "people": {"path": pd.DataFrame({"id": ids}), "key": "id"},
            "calls": {"path": links, "links": {"src": "people", "dst": "people"}},
        }
        return distgp.shard(schema={"tables": tables}, **settings, **ALONE)

    store = shard(edges(), IDS, out=tmp_path / "store")
    model = distgp.pretrain(store, out=tmp_path / "model", steps=2, examples=64, structure=16, **ALONE)
    distgp.tune(store, model=model, labels=LABELS, out=tmp_path / "prompts", **ALONE)
    other = shard(next_export(), [*NEW.index, *np.setdiff1d(IDS, GONE)], like=store, out=tmp_path / "other")
    own = accuracy(distgp.predict(tmp_path / "prompts"))
    assert own > 0.8 and accuracy(distgp.predict(tmp_path / "prompts", store=other)) > own - 0.03


def test_a_predictor_follows_a_store_that_is_replaced_and_refuses_another_graph(tune_communities, tmp_path):
    store = shutil.copytree(tune_communities.args[0], tmp_path / "store")
    distgp.tune(store, model=tune_communities.keywords["model"], labels=LABELS, out=tmp_path / "prompts", **ALONE)
    predictor = distgp.Predictor(tmp_path / "prompts", store=store)
    distgp.shard(edges=next_export(), like=store, out=store, **ALONE)
    assert predictor.refresh() and accuracy(predictor.predict()) > 0.95
    distgp.shard(edges=other_graph(), like=store, out=store, **ALONE)
    with pytest.raises(InputError, match=r'task "side".*at chance on this store'):
        predictor.refresh()
    assert accuracy(predictor.predict()) > 0.95


def test_on_another_graph_only_the_tasks_that_features_can_answer_do(tmp_path):
    x = np.random.default_rng(0).normal(size=(len(IDS), 3))
    nodes = pd.DataFrame(x, columns=list("abc")).assign(id=IDS)
    store = distgp.shard(edges=edges(), nodes=nodes, out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", steps=5, hidden=8, structure=16, **ALONE)
    labels = pd.DataFrame({"id": IDS, "side": COMMUNITY.to_numpy(), "sign": (x[:, 0] > 0).astype(int)})
    distgp.tune(store, model=model, labels=labels[:40], out=tmp_path / "prompts", **ALONE)
    other = distgp.shard(edges=other_graph(), nodes=nodes, like=store, out=tmp_path / "other", **ALONE)
    found = distgp.predict(tmp_path / "prompts", store=other).merge(labels)
    assert set(found.task) == {"sign"} and (found.label == found.sign).mean() > 0.85
    with pytest.raises(InputError, match="at chance"):
        distgp.predict(tmp_path / "prompts", store=other, task="side")


def test_prompts_of_version_2_carry_over_while_their_store_is_there(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v2.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    distgp.shard(edges=pd.read_csv("edges.csv")[::-1], like="stores/bare", out="export", **ALONE)
    found = distgp.predict("prompts/bare", store="export", task="side")
    assert (found.label == np.where(found.id.str[1:].astype(int) % 2, "right", "left")).mean() > 0.9
    shutil.rmtree("stores/bare")
    with pytest.raises(InputError, match="at chance"):
        distgp.predict("prompts/bare", store="export", task="side")
