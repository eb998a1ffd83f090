"""A task is about its population: unlabelled items come from it, and its answers stay within it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp import InputError
from tests import shop
from tests.communities import ALONE, COMMUNITY, IDS, members, tag

HALF = pd.DataFrame({"id": IDS[COMMUNITY < 2]})
TABLES = shop.tables()


def test_answers_top_lists_and_suggestions_stay_within_it(tune_communities, tmp_path):
    labels = pd.concat([tag("half", 0), tag("all", 0), pd.DataFrame({"task": "few", "id": members(3, 5), "label": 1})])
    population = pd.concat([HALF.assign(task="half"), pd.DataFrame({"task": "few", "id": IDS[:60]})])
    prompts = tmp_path / "prompts"
    tune_communities(labels=labels, population=population, out=prompts)
    expected = {"half": set(HALF.id), "few": set(IDS[:60]), "all": set(IDS)}
    for answers in (distgp.predict(prompts), distgp.Predictor(prompts).predict()):
        assert answers.groupby("task").id.agg(set).to_dict() == expected
    for items in (None, pd.DataFrame({"id": IDS})):
        top = distgp.predict(prompts, items=items, label=1, top=len(IDS)).groupby("task").id.agg(set)
        assert top.to_dict() == {task: ids - set(labels.id[labels.task == task]) for task, ids in expected.items()}
    assert len(distgp.predict(prompts, items=pd.DataFrame({"id": members(3, 100)}), task="half")) == 100
    store, model = tune_communities.args[0], tune_communities.keywords["model"]
    assert set(distgp.suggest(store, model=model, prompts=prompts, task="half", count=20).id) <= expected["half"]


def test_unlabelled_items_and_the_prevalence_are_those_of_the_population(tune_communities, tmp_path):
    labels = pd.DataFrame({"id": [*members(0, 3), *members(1, 3)], "label": [1, 1, 1, 0, 0, 0]})
    population = pd.DataFrame({"id": [*members(0, 20), *members(1, 140)]})
    scores = tune_communities(labels=labels, population=population, out=tmp_path / "prompts")
    assert json.loads(scores.notes[0])["unlabelled_items"] == 160 and scores.prevalence[0] < 0.3
    tune_communities(labels=labels, population=population, prevalence=0.125, out=tmp_path / "prompts")
    assert distgp.predict(tmp_path / "prompts", label=1).score.mean() == pytest.approx(0.125, abs=1e-3)


def test_a_ranking_is_scored_against_its_population(tune_communities, tmp_path):
    """Within their own community, its members cannot be told apart."""
    labels = pd.DataFrame({"id": members(0, 80)})
    assert tune_communities(labels=labels, out=tmp_path / "prompts").auroc[0] > 0.85
    population = pd.DataFrame({"id": members(0, 150)})
    assert tune_communities(labels=labels, population=population, out=tmp_path / "prompts").auroc[0] < 0.7


def test_an_update_keeps_it_gives_it_to_new_tasks_and_can_replace_it(tune_communities, tmp_path):
    update = {"out": tmp_path / "prompts", "update": True, "overwrite": False}
    tune_communities(labels=tag("a", 0), population=HALF, out=tmp_path / "prompts")
    tune_communities(labels=pd.concat([tag("a", 0, 11), tag("b", 1)]), **update)
    assert distgp.predict(tmp_path / "prompts").groupby("task").id.agg(set).tolist() == [set(HALF.id)] * 2
    tune_communities(labels=tag("b", 1), population=HALF[:100], **update)
    assert distgp.predict(tmp_path / "prompts").groupby("task").id.agg(set).tolist() == [set(HALF.id[:100])] * 2


def test_drawn_tasks_and_jobs_take_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("some.csv").write_text("id\n" + "\n".join(map(str, range(100))))
    job = """
    shard: {dataset: "synthetic:small,nodes=200,edges=800"}
    tune: {method: floor, shots: 1, tasks: 1, population: some.csv}
    predict: {}
    """
    Path("job.yaml").write_text(job)
    distgp.run("job.yaml", out="run", workers=1)
    assert sorted(pd.read_parquet("run/predictions.parquet").id) == list(range(100))


@pytest.mark.parametrize(
    ("population", "message"),
    [
        (HALF.assign(task="b"), 'row 1: there is no task "b"'),
        (pd.DataFrame({"id": [IDS[0], "nobody"]}), 'row 2: node "nobody" is not in the store'),
    ],
)
def test_a_mistake_in_it_is_named(tune_communities, tmp_path, population, message):
    with pytest.raises(InputError, match=message):
        tune_communities(labels=tag("a", 0), population=population, out=tmp_path / "prompts")


def idle_days(ids):
    orders = TABLES["orders"]
    return (orders.placed.max() - orders.groupby("customer").placed.max()[list(ids)]) / shop.DAY


@pytest.mark.parametrize("with_emails", [False, True])
def test_a_timed_task_answers_for_the_items_that_are_as_active_as_its_labelled_ones(tmp_path, with_emails):
    """Emails go to every customer for ever, so they say nothing about who is active."""
    schema = shop.schema(TABLES)
    if with_emails:
        days = pd.DataFrame({"sent": shop.START + shop.DAY * np.arange(9, shop.DAYS, 10)})
        emails = TABLES["customers"].merge(days, "cross").query("sent >= joined")[["id", "sent"]]
        schema["tables"]["emails"] = {"path": emails, "time": "sent", "links": {"id": "customers"}}
    store = distgp.shard(schema=schema, out=tmp_path / "store", **ALONE)
    churn = shop.churn(TABLES, range(50, 251, 25))
    everyone = TABLES["customers"].assign(time=shop.START + 270 * shop.DAY, label=lambda rows: rows.age % 2)
    labels = pd.concat([churn.assign(task="churn"), everyone[["id", "time", "label"]].assign(task="everyone")])
    distgp.tune(store, labels=labels, method="baseline", out=tmp_path / "prompts", **ALONE)
    idle = idle_days(TABLES["customers"].id)
    for question in ({}, {"top": 1000}):
        answered = distgp.predict(tmp_path / "prompts", label=1, **question).groupby("task").id.agg(set)
        assert answered["churn"] == set(idle.index[idle <= 25]) and answered["everyone"] == set(idle.index)
    assert len(distgp.predict(tmp_path / "prompts", items=TABLES["customers"][["id"]], task="churn")) == len(idle)


@pytest.mark.parametrize("table", ["orders", "customers"])
def test_a_row_that_is_dated_ahead_does_not_make_everybody_else_idle(tmp_path, table):
    store = distgp.shard(schema=shop.schema(TABLES), out=tmp_path / "store", **ALONE)
    distgp.tune(store, labels=shop.churn(TABLES, [150, 200, 250]), method="baseline", out=tmp_path / "prompts", **ALONE)
    before = distgp.predict(tmp_path / "prompts", label=1).set_index("id")
    later = TABLES["orders"].placed.max() + 60 * shop.DAY
    schema = shop.schema(TABLES)["tables"][table]
    row = TABLES[table][:1].assign(**{schema["time"]: later}, **({"id": "new"} if table == "customers" else {}))
    distgp.shard(schema={"tables": {table: schema | {"path": row}}}, out=store, append=True, workers=1)
    after = distgp.predict(tmp_path / "prompts", label=1).set_index("id")
    assert set(before.index) - set(after.index) <= set(row.get("customer", ())) and len(after) <= len(before) + 1
    assert set(after.time) == set(before.time)


def test_other_dates_in_it_are_not_the_time_to_answer_at(typed_shop, tune_communities, tmp_path):
    settings = {"labels": shop.churn(TABLES, [100, 150]), "method": "baseline", "out": tmp_path / "prompts", **ALONE}
    for name in ("contract_start", "last_order"):
        distgp.tune(typed_shop[0], population=TABLES["customers"][["id"]].assign(**{name: "2024-06-01"}), **settings)
        assert set(distgp.predict(tmp_path / "prompts").time) == {TABLES["orders"].placed.max()}
    tune_communities(labels=tag("a", 0), population=HALF.assign(date="2024-06-01"), out=tmp_path / "plain")
    assert set(distgp.predict(tmp_path / "plain").id) == set(HALF.id)


def test_a_listed_population_overrules_that_and_may_have_times(typed_shop, tmp_path):
    settings = {"labels": shop.churn(TABLES, [100, 150]), "method": "baseline", "out": tmp_path / "prompts", **ALONE}
    some = TABLES["customers"][["id"]][:70]
    distgp.tune(typed_shop[0], population=some, **settings)
    assert set(distgp.predict(tmp_path / "prompts").id) == set(some.id) and idle_days(some.id).max() > 100
    timed = shop.churn(TABLES, [200, 250])[["id", "time"]]
    distgp.tune(typed_shop[0], population=timed, **settings)
    found = distgp.predict(tmp_path / "prompts")
    assert set(zip(found.id, found.time, strict=True)) == set(zip(timed.id, timed.time, strict=True))
