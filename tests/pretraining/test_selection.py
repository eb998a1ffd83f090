"""The choice of a checkpoint without labels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import distgp
from distgp.io.location import Location
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.selection import ClusterTasks, Selection, check_steps
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.graph import LocalGraph
from distgp.store.metrics import read_metrics
from distgp.store.reader import Store
from tests.trainers import stopped_after

#: So fast that the run soon loses its clusters.
HASTY = {"method": "graphcl", "hidden": 32, "lr": 0.02, "temperature": 0.1, "batch_size": 32, "sampler": "keyed"}


def trainer_of(store):
    graph = LocalGraph(Store.open(store))
    spec = PretrainSpec.resolve("graphprompt", {"hidden": 32}, 0, [graph])
    return spec.trainer(spec.untrained([graph]), [graph], World())


@given(st.integers(1, 10**7))
def test_checks_are_few_and_include_the_last_step(steps):
    checks = sorted(check_steps(steps))
    assert checks[0] == min(2, steps) and checks[-1] == steps and len(checks) < 64


@pytest.mark.parametrize(
    ("accuracies", "kept"),
    [([0.5, 0.6, 0.7, 0.695, 0.6], 3), ([0.5, 0.4, 0.3, 0.2, 0.1], 1), ([0.5, 0.4, 0.3, 0.495, 0.48], 3)],
    ids=["a peak", "never as good as the start", "a recovery"],
)
def test_the_latest_step_near_the_best_is_kept(small_store, monkeypatch, accuracies, kept):
    scripted = iter(accuracies)
    monkeypatch.setattr(ClusterTasks, "accuracy", lambda *_: next(scripted))
    trainer = trainer_of(small_store)
    selection = Selection(trainer.objective, trainer.loader.samplers)
    for step in range(1, 5):
        trainer.objective.encoder.correction.bias.data.fill_(step)
        selection.check(step)
    assert selection.state["step"] == selection.state["objective.encoder.correction.bias"][0] == kept


def test_cluster_accuracy_falls_as_noise_replaces_the_start(small_store, collection_store):
    for store in (small_store, collection_store):
        trainer = trainer_of(store)
        encoder = trainer.objective.encoder
        tasks = ClusterTasks(encoder, trainer.loader.samplers[0])
        start = tasks.accuracy(encoder)
        encoder.correction.weight.data.fill_(1e4)  # one direction drowns all others
        assert start > 0.5 and tasks.accuracy(encoder) < 0.75 * start and encoder.training


@pytest.fixture(scope="module")
def hasty(small_store, tmp_path_factory):
    return distgp.pretrain(small_store, out=tmp_path_factory.mktemp("hasty") / "model", steps=30, workers=1, **HASTY)


def test_the_model_is_that_of_a_run_which_ended_at_the_kept_step(small_store, hasty, tmp_path):
    kept = distgp.info(hasty)["schedule"]["kept_step"]
    checks = [line["step"] for line in read_metrics(Location.of(hasty)) if "cluster_accuracy" in line]
    assert kept < 13 and kept in checks and set(checks) == check_steps(30)
    short = distgp.pretrain(small_store, out=tmp_path / "short", steps=kept, keep="last", workers=1, **HASTY)
    assert_close(Model.load(hasty).tensors, Model.load(short).tensors, atol=0, rtol=0)


def test_the_choice_survives_an_interruption(small_store, hasty, tmp_path, capsys):
    with stopped_after(20):
        distgp.pretrain(small_store, out=tmp_path / "model", steps=30, workers=1, **HASTY)
    resumed = distgp.pretrain(small_store, out=tmp_path / "model", steps=30, workers=1, **HASTY)
    assert "Keeping step" in capsys.readouterr().err
    assert_close(Model.load(resumed).tensors, Model.load(hasty).tensors, atol=0, rtol=0)


@pytest.mark.cluster
@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_two_workers_keep_the_step_that_one_does(small_store, hasty, ray_executor, tmp_path, placement):
    shared = distgp.pretrain(small_store, out=tmp_path / "model", steps=30, workers=2, placement=placement, **HASTY)
    assert distgp.info(shared)["schedule"]["kept_step"] == distgp.info(hasty)["schedule"]["kept_step"]
    one, other = (Model.load(path).tensors["encoder.correction.weight"] for path in (shared, hasty))
    assert torch.cosine_similarity(one.flatten(), other.flatten(), 0) > 0.99
