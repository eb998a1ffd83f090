"""The warm predictor gives the rows of `predict`."""

import shutil

import pandas as pd
import pytest

import distgp
from distgp import InputError
from tests import shop
from tests.communities import ALONE, IDS, edges, members, tag


def same(prompts, questions):
    predictor = distgp.Predictor(prompts)
    for question in questions * 2:
        pd.testing.assert_frame_equal(predictor.predict(**question), distgp.predict(prompts, **question), atol=1e-4)


@pytest.mark.parametrize("method", ["auto", "graphprompt"])
def test_nodes(tune_communities, tmp_path, method):
    labels = [tag("a", 0), tag("b", 1, 40), pd.DataFrame({"task": "like", "id": members(2, 8), "label": 1})]
    tune_communities(labels=pd.concat(labels), method=method, out=tmp_path / "prompts")
    items = pd.DataFrame({"id": [*IDS[:5], IDS[0]]})
    questions = [{}, {"task": "b", "label": "no"}, {"all_classes": True}, {"top": 2}, {"explain": method == "auto"}]
    same(tmp_path / "prompts", [{"top": 3}, *({"items": items, **more} for more in questions)])


def test_graphs(collection_store, collection_model, tmp_path):
    distgp.tune(collection_store, model=collection_model, shots=3, tasks=2, out=tmp_path / "prompts", workers=1)
    same(tmp_path / "prompts", [{"items": pd.DataFrame({"graph": [5, 0]})}])


def test_links_and_kinds(tmp_path):
    store = distgp.shard(edges=edges(), kinds="user,film", out=tmp_path / "store", **ALONE)
    distgp.tune(store, links=True, out=tmp_path / "links", workers=1)
    same(tmp_path / "links", [{"items": edges()[:3]}, {"items": edges()[["src"]][:2], "top": 4}])
    distgp.tune(
        store,
        labels=edges()[:9].dst.to_frame("id").assign(kind="film"),
        method="baseline",
        out=tmp_path / "films",
        workers=1,
    )
    same(tmp_path / "films", [{"items": pd.DataFrame({"id": edges().dst[0], "kind": ["film", "user"]})}])


def test_rows_at_their_times(typed_shop):
    items = shop.churn(shop.tables(), [210, 250])[["id", "time"]][::20]
    same(typed_shop[2], [{"items": items}, {"items": items[["id"]], "task": "churn", "explain": True}])


def test_lists_of_items_unknown_ids_and_refresh(tune_communities, tmp_path):
    store = shutil.copytree(tune_communities.args[0], tmp_path / "store")
    distgp.tune(store, model=tune_communities.keywords["model"], labels=tag("a", 0), out=tmp_path / "prompts", **ALONE)
    predictor = distgp.Predictor(tmp_path / "prompts")
    items = [{"id": IDS[0]}, {"id": "newcomer"}]
    distgp.shard(edges=pd.DataFrame({"src": "newcomer", "dst": members(0, 3)}), out=store, append=True, workers=1)
    distgp.tune(store, labels=tag("b", 1), out=tmp_path / "prompts", update=True, workers=1)
    with pytest.raises(InputError, match='row 2: node "newcomer" is not in the store'):
        predictor.predict(items)
    assert predictor.predict(items, skip_unknown=True).id.tolist() == [IDS[0]]
    assert predictor.refresh() and not predictor.refresh()
    assert predictor.predict(items).label.tolist() == [1, 1, 0, 0] and predictor.tasks.task.tolist() == ["a", "b"]


def test_a_top_list_of_active_items_outlives_the_store_and_the_cache(typed_shop, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    store = shutil.copytree(typed_shop[0], tmp_path / "store")
    question = {"task": "churn", "label": "1", "top": 5}
    predictor = distgp.Predictor(typed_shop[2], store=store)
    expected = distgp.predict(typed_shop[2], store=store, **question)
    shutil.rmtree(store)
    shutil.rmtree(tmp_path / "cache")
    pd.testing.assert_frame_equal(predictor.predict(**question), expected, atol=1e-4)
