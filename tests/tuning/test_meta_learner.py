"""The default tuner's batches and its meta-learner: what ships, how it is trained, and how `meta` adapts it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import distgp
from distgp.executor import Executor
from distgp.ops import stacking
from distgp.tasks.items import Items
from distgp.tasks.task import Task
from distgp.tuning.auto import learner
from distgp.tuning.auto.episodes import draw_episode, train
from distgp.tuning.auto.meta_learner import WEIGHTS, MetaLearner
from tests.examples import as_items, examples_of
from tests.graphs import open_graph, write_store
from tests.tuners import tuner_spec

NODES = 600
CLASSES = np.arange(NODES) % 3


def planted(folder, features):
    """Return a store of three faint communities whose degrees vary widely, its model, and the degrees."""
    random = np.random.default_rng(0)
    activity = np.exp(random.normal(size=NODES))
    src, dst = random.choice(NODES, (2, 4000), p=activity / activity.sum())
    dst = np.where(random.random(4000) < 0.5, dst // 3 * 3 + CLASSES[src], dst)
    x = {"x": random.normal(size=(NODES, 80)) + np.eye(80)[CLASSES]} if features else {}
    write_store(folder / "store", edge_index=np.stack([src, dst]), y=CLASSES, **x)
    model = distgp.pretrain(folder / "store", out=folder / "model", hidden=16, steps=5, structure=16, workers=1)
    return folder / "store", model, np.bincount(np.concatenate([src, dst]), minlength=NODES)


@pytest.fixture(scope="module")
def with_features(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("features"), True)


@pytest.fixture(scope="module")
def edges_only(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("edges"), False)


@pytest.fixture(scope="module")
def episodes(with_features):
    store, model, _ = with_features
    representation, views = tuner_spec("auto", model, open_graph(store)).tuner.views_of(Items.none("node"))
    known, random = examples_of(torch.arange(NODES), torch.from_numpy(CLASSES)), np.random.default_rng(0)
    sizes = ([1, 1, 1], [4, 4, 4], [2, 9, 1])
    return [draw_episode(known, np.array(own), views, representation.pool, True, random) for own in sizes]


@pytest.mark.parametrize(
    ("graph", "level"), [("with_features", "node"), ("edges_only", "node"), ("edges_only", "edge")]
)
@pytest.mark.parametrize("classes", [None, 2, 3])
def test_tasks_of_one_shape_are_one_batch_and_get_what_they_would_alone(graph, level, classes, request, monkeypatch):
    store, model, _ = request.getfixturevalue(graph)
    spec, generator = tuner_spec("auto", model, open_graph(store), level), torch.manual_seed(0)
    tasks = []
    for name in range(5):
        items = torch.randperm(NODES, generator=generator)[:28].view(-1, 2)
        items = items if level == "edge" else items[:, 0]
        labels = (torch.arange(14) + name * (torch.arange(14) > 7)) % classes if classes else items.flatten()[:14] / 7
        tasks.append(Task(name, classes and list(range(classes)), examples_of(items, labels)))
    batches, members_of = [], learner.members_of
    monkeypatch.setattr(learner, "members_of", lambda *given: batches.append(given[0]) or members_of(*given))
    together = spec.tuner.fit(tasks)
    assert [len(batch.labels) for batch in batches] == [5]
    asked = as_items(torch.arange(100).view(-1, 2) if level == "edge" else torch.arange(100))
    for task, prompt in zip(tasks, together, strict=True):
        (alone,) = spec.tuner.fit([task])
        assert_close(spec.predict([prompt.tensors], asked), spec.predict([alone.tensors], asked), atol=1e-3, rtol=1e-3)
        assert prompt.evidence.deviations == pytest.approx(alone.evidence.deviations, abs=1e-3)


def test_the_weights_that_ship_are_small_and_beat_the_plain_rules(episodes):
    assert len(WEIGHTS.read_bytes()) < 1e6
    with torch.no_grad():
        shipped, plain = (
            sum(one.losses(own).mean() for one in episodes) for own in (MetaLearner.load(), MetaLearner())
        )
    assert shipped < plain


def test_loading_it_leaves_the_users_random_numbers_alone():
    before = torch.get_rng_state()
    MetaLearner.load()
    assert torch.get_rng_state().equal(before)


@torch.no_grad()
def test_the_order_of_experts_and_of_classes_changes_nothing(episodes):
    network, order = MetaLearner.load(), torch.tensor([2, 0, 1])
    for episode in episodes:
        members = []
        for member in reversed(episode.members):
            expert = member.expert
            weight = {"weight": expert.tensors["weight"][..., order]}
            members.append(
                member._replace(expert=replace(expert, out_of_sample=expert.out_of_sample[..., order], tensors=weight))
            )
        folds = replace(episode.folds, labels=order.argsort()[episode.folds.labels])
        logits = replace(episode, folds=folds, members=members).logits(network)
        assert_close(logits.softmax(1), episode.logits(network)[:, order].softmax(1), atol=2e-3, rtol=0)


@torch.no_grad()
def test_views_that_it_does_not_know_get_the_plain_rules(episodes):
    episode = replace(episodes[1], members=[one._replace(view=f"{one.view}_plain") for one in episodes[1].members])
    assert episode.logits(MetaLearner.load()).equal(episode.logits(MetaLearner()))


def test_an_episode_is_not_scored_on_its_own_labels(episodes):
    for episode in episodes:
        assert ((episode.truth < 0).sum(1) == episode.folds.size).all()


def test_the_gradient_through_stacking_equals_finite_differences(monkeypatch):
    monkeypatch.setattr(stacking, "TOLERANCE", 1e-7)
    labels = torch.arange(12) % 3
    scores = torch.randn(12, 3, 4, generator=torch.manual_seed(0)) + torch.eye(3)[labels, :, None] * torch.arange(4) / 3

    def weights(settings):
        return stacking.weigh_classifiers(scores, labels, settings[:4], settings[4:])

    settings = torch.tensor([0.2, 0.4, 0.3, 0.5, 3.0])
    differences = [(weights(settings + step) - weights(settings - step)) / 0.04 for step in 0.02 * torch.eye(5)]
    assert_close(torch.autograd.functional.jacobian(weights, settings), torch.stack(differences, 1), atol=0.03, rtol=0)


@pytest.mark.cluster
def test_training_lowers_the_loss_alike_on_one_worker_and_on_two(episodes, ray_executor):
    trained = []
    for executor in (Executor(), ray_executor):
        torch.manual_seed(0)
        trained.append(network := MetaLearner())
        assert len(list(train(network, episodes, 5, 3e-3, 0, executor))) == 5
    with torch.no_grad():
        one, two, before = (sum(one.losses(own).mean() for one in episodes) for own in (*trained, MetaLearner()))
    assert one < before - 0.01 and two == pytest.approx(one, abs=2e-3)


def by_degree(degree, tasks, seed):
    """Return tasks that ask whether a node has many links, each with noise of its own."""
    noise = np.random.default_rng(seed).normal(size=(NODES, tasks)) / 4
    return pd.DataFrame((np.log1p(degree)[:, None] + noise > np.median(np.log1p(degree))) * 1).add_prefix("task")


def test_meta_adapts_it_to_tasks_that_rest_on_a_view_with_a_small_prior(with_features, tmp_path):
    """The earlier tasks label one half of the nodes, and the new ones the other, so only the weights can help."""
    store, model, degree = with_features
    earlier = by_degree(degree, 12, 0)[:300].rename_axis("id").reset_index()
    start = distgp.meta(store, model=model, method="auto", labels=earlier, steps=15, out=tmp_path / "start", workers=1)
    weights = {name: one for name, one in load_file(tmp_path / "start/start.safetensors").items() if "meta_l" in name}
    assert distgp.info(start)["schedule"]["adapted"] and len(weights) == len(MetaLearner().state_dict())
    new = by_degree(degree, 10, 1)[300:].rename_axis("id").reset_index().melt("id", var_name="task", value_name="label")
    shuffled = new.sample(frac=1, random_state=0)
    new = new.assign(task="new " + new.task, split=(shuffled.groupby(["task", "label"]).cumcount() < 2))
    new["split"] = new.split.map({True: "train", False: "test"})
    scores = [
        distgp.tune(store, model=model, labels=new, start=own, out=tmp_path / "prompts", overwrite=True, workers=1)
        for own in (None, start)
    ]
    assert scores[1].auroc.mean() > scores[0].auroc.mean() + 0.02


def test_meta_keeps_the_shipped_weights_if_there_are_too_few_tasks(with_features, tmp_path, capsys):
    store, model, degree = with_features
    earlier = by_degree(degree, 11, 0).rename_axis("id").reset_index()
    start = distgp.meta(store, model=model, method="auto", labels=earlier, out=tmp_path / "start", workers=1)
    assert not distgp.info(start)["schedule"]["adapted"] and "at least 12 classifications" in capsys.readouterr().err
