"""Models, starts and prompts on a store that has been appended to; and a job that runs day after day."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.errors import InputError
from tests import communities, shop
from tests.communities import ALONE, COMMUNITY, IDS, NODES, tag

OLD, NEW = IDS[: NODES * 4 // 5], IDS[NODES * 4 // 5 :]
EDGES = communities.edges()
IS_OLD = EDGES.src.isin(OLD) & EDGES.dst.isin(OLD)
LABELS = pd.DataFrame({"id": OLD[:20], "label": COMMUNITY.iloc[:20].to_numpy()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A store of edges alone, so that all rests on structure vectors; its fifth of new nodes came after tuning."""
    folder = tmp_path_factory.mktemp("second-day")
    store = distgp.shard(edges=EDGES[IS_OLD], out=folder / "store", parts=2, **ALONE)
    model = distgp.pretrain(store, out=folder / "model", structure=16, hidden=8, **ALONE)
    for method in ("auto", "baseline", "graphprompt"):
        distgp.tune(store, model=model, labels=LABELS, method=method, out=folder / method, **ALONE)
    earlier = pd.concat([tag(name, number).query("id in @OLD") for number, name in enumerate("ab")])
    distgp.meta(store, model=model, method="auto", labels=earlier, out=folder / "start", **ALONE)
    distgp.embed(store, model=model, out=folder / "before.parquet")
    distgp.shard(edges=EDGES[~IS_OLD], out=store, append=True, workers=1)
    return folder


def accuracy(prompts, ids):
    found = distgp.predict(prompts, workers=1).set_index("id").label
    return (found[ids] == COMMUNITY[ids]).mean()


def test_old_prompts_answer_for_new_nodes(folder):
    for method in ("auto", "baseline"):
        assert accuracy(folder / method, NEW) > accuracy(folder / method, OLD) - 0.03 > 0.85
    assert len(distgp.predict(folder / "graphprompt")) == NODES
    assert not distgp.predict(folder / "auto", top=200).id.isin(LABELS.id).any()


def test_a_few_new_nodes_from_an_empty_cache_and_shards_give_the_same(folder, tmp_path, monkeypatch, ray_executor):
    items = pd.DataFrame({"id": NEW[:3]})
    expected = distgp.predict(folder / "auto").merge(items).sort_values("id", ignore_index=True)
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path))
    for settings in ({}, {"placement": "sharded"}):
        found = distgp.predict(folder / "auto", items=items, **settings).sort_values("id", ignore_index=True)
        pd.testing.assert_frame_equal(found, expected, atol=1e-3)


def test_new_nodes_get_structure_vectors_like_their_communitys(folder):
    before = pd.read_parquet(folder / "before.parquet").set_index("id").structure
    now = distgp.embed(folder / "store", model=folder / "model").set_index("id").structure
    np.testing.assert_array_equal(np.stack(now[OLD]), np.stack(before[OLD]))
    centres = np.stack([np.stack(now[OLD[number::4]]).mean(0) for number in range(4)])
    assert ((np.stack(now[NEW]) @ centres.T).argmax(1) == COMMUNITY[NEW]).mean() > 0.95


def test_a_chain_of_new_nodes_gets_vectors_for_three_steps(folder, tmp_path):
    store = shutil.copytree(folder / "store", tmp_path / "store")
    distgp.shard(edges=pd.DataFrame({"src": [OLD[0], *"abc"], "dst": list("abcd")}), out=store, append=True, workers=1)
    vectors = distgp.embed(store, model=folder / "model").set_index("id").structure
    assert [vectors[node].any() for node in "abcd"] == [True, True, True, False]


def test_info_says_how_much_has_changed(folder):
    added = {"nodes": len(NEW), "nodes_share": 0.2}
    for name, since in (("store", "since_sharding"), ("model", "since_pretraining"), ("auto", "since_pretraining")):
        assert added.items() <= distgp.info(folder / name)[since].items()
    assert Path(distgp.report(folder / "auto", out=folder / "report.html")).read_text().count(f"{NODES:,}")


def test_new_nodes_are_suggested_labelled_and_tuned_on(folder, tmp_path, capsys):
    store, model = folder / "store", folder / "model"
    prompts = shutil.copytree(folder / "auto", tmp_path / "prompts")
    asked = distgp.suggest(store, model=model, prompts=prompts, count=30)
    assert asked.id.isin(NEW).any() and not asked.id.isin(LABELS.id).any()
    asked["label"] = COMMUNITY[asked.id].to_numpy()
    assert distgp.tune(store, labels=asked, out=prompts, update=True, workers=1).labelled.tolist() == [50]
    distgp.tune(store, model=model, labels=pd.concat([LABELS, asked]), out=tmp_path / "afresh", workers=1)
    updated, afresh = (distgp.predict(tmp_path / name, all_classes=True).score for name in ("prompts", "afresh"))
    assert np.abs(updated - afresh).mean() < 0.01
    distgp.tune(store, model=model, start=folder / "start", labels=tag("new", 0), out=tmp_path / "started", workers=1)
    assert "Computing" not in capsys.readouterr().err


def test_timed_prompts_read_the_appended_rows(typed_shop, tmp_path):
    tables = shop.tables()
    early = tables | {
        name: tables[name][tables[name][time] <= shop.CUTOFF]
        for name, time in [("customers", "joined"), ("orders", "placed")]
    }
    store = distgp.shard(schema=shop.schema(early), out=tmp_path / "store", **ALONE)
    distgp.shard(schema=shop.schema(tables), out=store, append=True, overlap="replace", workers=1)
    whole, appended = (distgp.predict(typed_shop[2], store=one, all_classes=True) for one in (None, store))
    order = ["task", "id", "label"]
    pd.testing.assert_frame_equal(
        *(found.sort_values(order, ignore_index=True) for found in (appended, whole)), atol=1e-4
    )


def test_a_job_appends_and_updates_without_pretraining_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(
        "shard: {edges: edges.csv, append: true}\npretrain: {structure: 8}\ntune: {labels: labels.csv, update: true}\n"
    )
    monkeypatch.setattr("distgp.stages.report.run", lambda settings: None)
    EDGES[IS_OLD].to_csv("edges.csv", index=False)
    LABELS.to_csv("labels.csv", index=False)
    distgp.run("job.yaml", out="run", workers=1)
    EDGES[~IS_OLD].to_csv("edges.csv", index=False)
    pd.DataFrame({"id": NEW[:1], "label": 0}).to_csv("labels.csv", index=False)
    with pytest.raises(InputError, match=r"predictions\.parquet already exists"):
        distgp.run("job.yaml", out="run", workers=1)
    distgp.run("job.yaml", out="run", workers=1, overwrite=True)
    assert "pretrain: already done" in capsys.readouterr().err
    assert len(pd.read_parquet("run/predictions.parquet")) == NODES
    assert pd.read_parquet("run/prompts/scores.parquet").labelled.tolist() == [21]
