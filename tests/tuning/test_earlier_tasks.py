"""`meta --method auto` and `tune --start`: what earlier tasks give, and what they must not."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import distgp
from distgp.tasks.items import Items
from distgp.tasks.task import make_task
from distgp.tuning.auto.earlier import LabelMatrix
from tests.graphs import write_store

COUNT = 500
KEYS = {"node": "id", "graph": "graph"}


def population(folder, level, seed=0):
    """A store, its model, and 13 tags that follow one hidden trait. The store shows it faintly, among much else."""
    random = np.random.default_rng(seed)
    trait = random.normal(size=COUNT)
    if level == "node":
        rank = trait.argsort()
        near = np.arange(COUNT).repeat(2)
        alike = rank[np.stack([near, (near + random.integers(1, 40, len(near))).clip(max=COUNT - 1)])]
        edges = np.hstack([alike, random.integers(0, COUNT, (2, 4 * COUNT))])
        write_store(folder / "store", edge_index=edges, x=random.normal(size=(COUNT, 40)))
    else:
        x = random.normal(size=(2 * COUNT, 40))
        x[:, 0] = trait.repeat(2)
        edges = np.arange(2 * COUNT).reshape(-1, 2).T
        write_store(folder / "store", edge_index=edges, x=x, graph=np.arange(2 * COUNT) // 2)
    distgp.pretrain(folder / "store", out=folder / "model", hidden=8, steps=0, structure=16, workers=1)
    tags = trait[:, None] + random.normal(size=(COUNT, 13)) / 2 > 0
    return pd.DataFrame(tags.astype(int)).add_prefix("tag").rename_axis(KEYS[level])


@pytest.fixture(scope="module", params=["node", "graph"])
def team(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, population(folder, request.param)


def learned(folder, earlier, out):
    labels = earlier.reset_index()
    return distgp.meta(folder / "store", model=folder / "model", method="auto", labels=labels, out=out, workers=1)


def new_tasks(labels, count=10):
    """Tasks of eight labels a class from the first half of the items. They are scored on the second half."""
    tasks = []
    for task in range(count):
        train = labels[: COUNT // 2].groupby(labels[: COUNT // 2]).sample(8, random_state=task)
        for split, rows in (("train", train), ("test", labels[COUNT // 2 :])):
            tasks.append(rows.rename("label").reset_index().assign(task=task, split=split))
    return pd.concat(tasks)


def tuned(folder, tasks, out, start=None):
    return distgp.tune(folder / "store", model=folder / "model", labels=tasks, start=start, out=out, workers=1)


def test_earlier_tasks_help_also_on_items_that_they_do_not_label(team, tmp_path):
    folder, tags = team
    earlier, tasks = tags.drop(columns="tag0"), new_tasks(tags.tag0)
    without = tuned(folder, tasks, tmp_path / "without").auroc.mean()
    scores = tuned(folder, tasks, tmp_path / "with", learned(folder, earlier, tmp_path / "start"))
    assert scores.auroc.mean() > max(0.85, without + 0.1) and json.loads(scores.notes[0])["weight_earlier"] > 0.3
    unseen = tuned(folder, tasks, tmp_path / "unseen", learned(folder, earlier[: COUNT // 2], tmp_path / "half"))
    assert unseen.auroc.mean() > without + 0.02


def test_shuffled_earlier_labels_cost_nothing_and_get_a_warning(team, tmp_path, capsys):
    folder, tags = team
    shuffled = tags.drop(columns="tag0").sample(frac=1, random_state=0).set_axis(tags.index)
    start = learned(folder, shuffled, tmp_path / "start")
    assert "can hardly be predicted from this store" in capsys.readouterr().err
    tasks = new_tasks(tags.tag0)
    without = tuned(folder, tasks, tmp_path / "without").auroc.mean()
    assert tuned(folder, tasks, tmp_path / "with", start).auroc.mean() > without - 0.015


def test_a_history_of_few_graphs_is_trusted_too(tmp_path):
    few = population(tmp_path, "graph")[:80]
    assert distgp.info(learned(tmp_path, few, tmp_path / "start"))["schedule"]["trust"] > 0.5


def test_test_rows_of_the_earlier_table_are_not_read(team, tmp_path):
    folder, tags = team
    rows = tags.melt(var_name="task", value_name="label", ignore_index=False)
    rows["split"] = np.where(rows.index < 300, "train", "test")
    flipped = rows.assign(label=np.where(rows.split == "test", 1 - rows.label, rows.label))
    for name, table in (("a", rows), ("b", flipped)):
        learned(folder, table, tmp_path / name)
    for file in ("start.safetensors", "seen.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_a_task_that_repeats_an_earlier_one_is_not_scored_on_the_labels_that_were_read(team, tmp_path, capsys):
    folder, tags = team
    tasks = new_tasks(tags.tag0, 1)
    start = learned(folder, tags[:400], tmp_path / "start")
    scores = tuned(folder, tasks, tmp_path / "prompts", start)
    assert json.loads(scores.notes[0])["test_items_read_by_start"] == 150
    assert "--start has read test labels of 1 task" in capsys.readouterr().err
    predictions = distgp.predict(tmp_path / "prompts", workers=1)
    assert scores.accuracy[0] == pytest.approx((predictions.label == tags.tag0.to_numpy())[400:].mean())


def test_a_start_serves_only_its_own_level_and_for_nodes_its_own_store(team, tmp_path, capsys):
    folder, tags = team
    level = "graph" if tags.index.name == "graph" else "node"
    start = learned(folder, tags.drop(columns="tag0"), tmp_path / "start")
    pairs = pd.DataFrame({"src": [0, 2], "dst": [1, 3], "label": [0, 1]})
    with pytest.raises(distgp.InputError, match=f"learned from {level} tasks, and these are edge tasks"):
        tuned(folder, pairs, tmp_path / "pairs", start)
    tasks = new_tasks(population(tmp_path, level, seed=1).tag0)
    settings = {"model": folder / "model", "labels": tasks, "workers": 1}
    if level == "node":
        with pytest.raises(distgp.InputError, match="another store's nodes"):
            distgp.tune(tmp_path / "store", start=start, out=tmp_path / "with", **settings)
        return
    without = distgp.tune(tmp_path / "store", out=tmp_path / "without", **settings).auroc.mean()
    assert distgp.tune(tmp_path / "store", start=start, out=tmp_path / "with", **settings).auroc.mean() > without + 0.05
    assert "learned on another store" in capsys.readouterr().err


def test_it_needs_labels(small_store, small_model, tmp_path):
    with pytest.raises(distgp.InputError, match="Give their table as --labels FILE"):
        distgp.meta(small_store, model=small_model, method="auto", out=tmp_path / "start", workers=1)


def test_a_very_rare_class_is_scaled_by_its_own_variance():
    count = 50_000
    labels = (np.arange(count) == 0).astype(np.int64)
    task = make_task("rare", [0, 1], Items("node", np.arange(count)), labels, np.ones(count, bool))
    centred, _ = LabelMatrix([task]).dense(torch.tensor([0]))
    assert float(centred) == pytest.approx(labels.var() ** -0.25, rel=1e-3)
