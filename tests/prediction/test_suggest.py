"""`suggest`, and the way of its file through a spreadsheet into `tune`."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgp
from distgp.nn.features import unit
from distgp.prediction import suggester
from distgp.prediction.suggester import cover
from tests.communities import ALONE, COMMUNITY, IDS, NODES, members, tag


@pytest.fixture
def suggest(tune_communities):
    return lambda **given: distgp.suggest(*tune_communities.args, model=tune_communities.keywords["model"], **given)


@given(st.integers(0, 1000), st.integers(0, 3))
def test_lazy_picks_are_those_of_the_plain_greedy_rule(seed, known):
    generator = torch.manual_seed(seed)
    vectors, covered = unit(torch.randn(30 + known, 4, generator=generator).double()).split([30, known])
    weights = torch.rand(30, generator=generator).double()

    def value(picks):
        return weights @ (vectors @ torch.cat([covered, vectors[picks]]).T).amax(1).relu()

    picks = []
    for _ in range(5):
        picks.append(max(set(range(30)) - set(picks), key=lambda row: value([*picks, row])))
    assert cover(vectors, weights, covered, 5) == picks


def test_without_labels_the_first_items_cover_every_community(suggest):
    table = suggest(count=12)
    assert list(table.columns) == ["id", "label"] and table.label.isna().all()
    assert sorted(COMMUNITY[table.id[:4]]) == [0, 1, 2, 3]
    assert suggest(count=5).id.tolist() == table.id[:5].tolist()


def test_more_than_the_store_has_gives_each_item_once(suggest, monkeypatch):
    monkeypatch.setattr(suggester, "PAGE", 256)
    monkeypatch.setattr(suggester, "PICKS_PER_PAGE", 100)
    table = suggest(count=NODES + 5, task="new")
    assert sorted(table.id) == sorted(IDS) and set(table.task) == {"new"}


def test_with_prompts_it_goes_where_a_task_knows_least(suggest, tune_communities, tmp_path, ray_executor):
    blind = pd.DataFrame({"task": "blind", "id": [*members(0, 10), *members(1, 10)], "label": [1] * 10 + [0] * 10})
    labels = pd.concat([blind, tag("other", 3), pd.DataFrame({"task": "alike", "id": members(2, 6), "label": 1})])
    tune_communities(labels=labels, out=tmp_path / "prompts")
    table = suggest(count=10, prompts=tmp_path / "prompts")
    assert sorted(table.task.value_counts()) == [3, 3, 4] and table.merge(labels, on=["task", "id"]).empty
    assert sorted(COMMUNITY[table[table.task == "blind"].id[:2]]) == [2, 3]
    pd.testing.assert_frame_equal(suggest(count=10, prompts=tmp_path / "prompts", workers=2), table)
    assert suggest(count=2, prompts=tmp_path / "prompts", task="other").task.tolist() == ["other"] * 2
    with pytest.raises(distgp.InputError, match=r'no task "x". Choose from: "blind", "other", "alike"'):
        suggest(count=2, prompts=tmp_path / "prompts", task="x")


def test_a_collection_gets_graphs(collection_store, collection_model, tmp_path):
    path = distgp.suggest(collection_store, model=collection_model, count=6, out=tmp_path / "todo.parquet")
    table = pd.read_parquet(path).assign(label=[0, 1, None] * 2)
    assert distgp.tune(collection_store, labels=table, method="floor", out=tmp_path / "prompts").labelled[0] == 4


def as_a_spreadsheet_saves(cell):
    if cell.upper() in ("MARCH1", "1-2", "TRUE"):
        return {"MARCH1": "01-Mar", "1-2": "02-Jan", "TRUE": "WAHR"}[cell.upper()]
    try:
        return f"{float(cell):.11G}".replace(".", ",")
    except ValueError:
        return cell


@pytest.mark.parametrize(
    "ids",
    [["007", "7", "1e5", "1.50", "MARCH1", "1-2", "true", "=sum", "@me", "é"], list(range(10**17, 10**17 + 10))],
    ids=["text", "long"],
)
def test_the_file_goes_into_tune_after_a_spreadsheet_has_saved_it(ids, tmp_path):
    store = distgp.shard(edges=pd.DataFrame({"src": ids[1:], "dst": ids[:-1]}), out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", structure=4, **ALONE)
    order = distgp.suggest(store, model=model, count=10).id
    with open(distgp.suggest(store, model=model, count=10, task="01", out=tmp_path / "todo.csv")) as file:
        header, *rows = ([as_a_spreadsheet_saves(cell) for cell in row] for row in csv.reader(file))
    for number, row in enumerate(rows[:-1]):
        row[header.index("label")] = "yes" if number % 2 else "no"
    with open(tmp_path / "done.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows, [""] * len(header)])
    scores = distgp.tune(store, labels=tmp_path / "done.csv", method="floor", out=tmp_path / "prompts", **ALONE)
    assert scores[["task", "labelled"]].values.tolist() == [["01", 9]]
    assert np.all(distgp.predict(tmp_path / "prompts", top=5).id == order.iloc[-1])
