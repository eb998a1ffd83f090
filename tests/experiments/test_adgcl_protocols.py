"""AD-GCL's protocols, whole, on collections whose label an encoder can read off."""

import dataclasses

import numpy as np
import pytest
import torch

import distgp
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.experiments import EXPERIMENTS, adgcl
from distgp.experiments.context import ExperimentContext
from distgp.io.location import Location
from distgp.store.reader import Store
from tests.graphs import write_store

SMALL = {"layers": 2, "hidden": 8, "batch_size": 30, "steps": 4}


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """90 paths of four nodes. The first feature gives the label away, and each three graphs share a group."""
    folder, random = tmp_path_factory.mktemp("context"), np.random.default_rng(0)
    y, graph, src = np.arange(90) % 2, np.arange(360) // 4, np.flatnonzero(np.arange(360) % 4 < 3)
    x = np.stack([y[graph], random.random(360) < 0.5], 1).astype(np.float32)
    shared = {"edge_index": np.stack([src, src + 1]), "x": x, "graph": graph}
    stores = {
        "classes": write_store(folder / "classes", **shared, graph_y=y, group=np.arange(90) // 3),
        "values": write_store(folder / "values", **shared, graph_y=10 * y + random.normal(0, 0.1, 90)),
    }
    model = distgp.pretrain(folder / "values", out=folder / "model", method="adgcl", workers=1, **SMALL)
    return ExperimentContext(stores, {"pretrain": Location.of(model)}, Executor(), 0)


def run(name, context, **settings):
    return EXPERIMENTS[name].parse({"seeds": 1, "stores": ["classes"], **settings}, "experiment").run(context)


def by_variant(rows, **only):
    return {row["variant"]: row for row in rows if only.items() <= row.items()}


def test_unsupervised_scores_every_variant_beside_the_controls(context):
    rows = run(
        "unsupervised",
        context,
        **{"stores": ["classes", "values"], "pretrain": SMALL, "folds": 2, "supervised": {"steps": 20, "lr": 0.03}},
        **{"variants": ["fix", "opt", "nad-fix", "nad-opt"], "penalties": [0.1, 5], "ratios": [0.7], "kernel": False},
    )
    classes, values = by_variant(rows, store="classes"), by_variant(rows, store="values")
    names = ["fix", "opt", "nad-fix", "nad-opt", "untrained", "supervised", "floor", "constant answer"]
    assert list(classes) == list(values) == names
    assert all(classes[name]["mean"] > 80 and values[name]["mean"] < 4 for name in names[:5])
    assert classes["constant answer"]["mean"] == pytest.approx(50, abs=2)
    assert values["constant answer"]["mean"] == pytest.approx(5, abs=0.3)
    assert classes["nad-fix"]["drop_ratio"] == pytest.approx(classes["fix"]["drop_ratio"], abs=0.06)
    assert classes["nad-opt"]["drop_ratio"] == pytest.approx(0.7, abs=0.06)


def test_the_search_gives_the_same_rows_on_ray(context, ray_executor):
    settings = {"pretrain": SMALL, "folds": 2, "variants": ["opt"], "penalties": [0.1, 10], "kernel": False}
    alone, spread = (
        run("unsupervised", one, **settings) for one in (context, dataclasses.replace(context, executor=ray_executor))
    )
    assert spread == [pytest.approx(row, abs=1e-4) for row in alone]


@pytest.mark.parametrize(
    ("name", "settings", "metric"),
    [("transfer", {}, "auroc"), ("semi-supervised", {"folds": 2, "share": 0.3}, "accuracy")],
)
def test_fine_tuning_stands_beside_the_untrained_encoder_and_the_floor(context, name, settings, metric):
    rows = by_variant(run(name, context, tune={"steps": 30, "lr": 0.01}, **settings), metric=metric)
    assert list(rows) == ["pretrained", "untrained", "floor", "constant answer"]
    assert [row["mean"] > 80 for row in rows.values()] == [True, True, True, False]


def test_the_drop_ratio_falls_with_the_penalty(context):
    rows = run("drop-ratio", context, pretrain=SMALL | {"steps": 20, "lr": 0.01}, penalties=[0, 100])
    assert [row["penalty"] for row in rows] == [0, 100] and rows[0]["mean"] > rows[1]["mean"] + 0.2


def test_only_training_labels_join_the_contrast_and_random_ones_are_those_shuffled(context, monkeypatch):
    shown, joined = [], adgcl.SupervisedAdGcl

    def watched(plain, labels, classes):
        shown.append(labels[::4])
        return joined(plain, labels, classes)

    monkeypatch.setattr(adgcl, "SupervisedAdGcl", watched)
    rows = run("random-labels", context, pretrain=SMALL, variants=["fix"])
    assert [(row["labels"], "contrastive_loss" in row) for row in rows[:3]] == [("true", 1), ("random", 1), ("none", 0)]
    true, random = shown
    test = adgcl.RandomLabels().collections(context)["classes"].folds(5, 0)[0].test
    assert (true < 0).nonzero()[:, 0].tolist() == (random < 0).nonzero()[:, 0].tolist() == test.tolist()
    assert torch.equal(true[true >= 0], (torch.arange(90) % 2)[true >= 0])
    assert true.sum() == random.sum() and (true != random).sum() > 20


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("unsupervised", {"stores": ["clases"]}, 'Did you mean "classes"'),
        ("unsupervised", {"pretrain": {"penality": 1}}, 'Did you mean "penalty"'),
        ("unsupervised", {"folds": 60}, "too few labelled graphs"),
        ("unsupervised", {"stores": ["single"]}, "has no graph labels"),
        ("drop-ratio", {"pretrain": {"steps": 0}}, "steps is 0"),
        ("transfer", {"stores": ["values"]}, "no groups to split by"),
        ("transfer", {"tune": {"step": 1}}, 'Did you mean "steps"'),
        ("random-labels", {"stores": ["values"]}, "its label is a number"),
    ],
)
def test_bad_settings_are_refused(context, small_store, name, settings, message):
    with pytest.raises(InputError, match=message):
        run(name, dataclasses.replace(context, stores=context.stores | {"single": Store.open(small_store)}), **settings)


def test_fine_tuning_needs_the_jobs_model(context):
    with pytest.raises(InputError, match='needs a "pretrain" section'):
        run("transfer", dataclasses.replace(context, outputs={}))
