"""The default tuner fits tasks in batches, and `meta` adapts its priors to earlier tasks."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import distgp
from distgp.io.tensors import under
from distgp.prediction import answers, selection
from distgp.tasks.task import Task
from distgp.tuning.auto import learner
from distgp.tuning.auto.adapting import adapted
from distgp.tuning.auto.linear import LinearView
from distgp.tuning.calibration import cross_validate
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


def test_a_rare_class_is_refined_although_the_other_task_of_its_batch_is_not(with_features):
    store, model, _ = with_features
    tuner = tuner_spec("auto", model, open_graph(store)).tuner
    plain = tuner_spec("auto", model, open_graph(store), unlabelled=False).tuner
    tasks = [Task(size, [0, 1], examples_of(torch.arange(500), (torch.arange(500) < size).long())) for size in (5, 250)]
    for moves, one, other in zip((True, False), tuner.fit(tasks), plain.fit(tasks), strict=True):
        names = [name for name in other.tensors if name.endswith("prototypes.weight")]
        assert names and moves == any((one.tensors[name] - other.tensors[name]).norm() > 1e-3 for name in names)


def test_cross_validating_together_equals_doing_so_alone(with_features):
    store, model, _ = with_features
    spec, generator = tuner_spec("graphprompt", model, open_graph(store), steps=3).prepared()[0], torch.manual_seed(0)
    drawn = [torch.randperm(NODES, generator=generator)[:size] for size in (12, 20, 12, 12)]
    tasks = [Task(n, [0, 1], examples_of(items, (items % 3 == n % 3).long())) for n, items in enumerate(drawn)]
    for task, together in zip(tasks, cross_validate(spec, tasks), strict=True):
        (alone,) = cross_validate(spec, [task])
        assert (together.slope, together.evidence.deviations) == pytest.approx(
            (alone.slope, alone.evidence.deviations), abs=1e-3
        )


def test_tasks_that_are_answered_in_many_small_groups_get_the_same_answers(with_features, tmp_path, monkeypatch):
    store, model, _ = with_features
    distgp.tune(store, model=model, shots=2, tasks=70, out=tmp_path / "prompts", workers=1)
    at_once = distgp.predict(tmp_path / "prompts", workers=1)
    for module in (answers, selection):
        monkeypatch.setattr(module, "GROUP_VALUES", 20_000)
    pd.testing.assert_frame_equal(distgp.predict(tmp_path / "prompts", workers=1), at_once, atol=1e-5)


def test_adapted_priors_keep_their_sum_and_leave_unused_views_alone():
    views = [LinearView(name, prior, True, None) for name, prior in {"a": 0.6, "a_b": 0.2, "c": 0.2, "d": 1.0}.items()]
    found = adapted(views, {"a": torch.tensor(0.1), "c": torch.tensor(0.4)})
    assert [view.prior for view in found] == pytest.approx([0.375, 0.125, 0.5, 1.0])


def by_degree(degree, tasks, seed):
    """Return tasks that ask whether a node has many links, each with noise of its own."""
    noise = np.random.default_rng(seed).normal(size=(NODES, tasks)) / 4
    return pd.DataFrame((np.log1p(degree)[:, None] + noise > np.median(np.log1p(degree))) * 1).add_prefix("task")


def test_meta_adapts_the_priors_to_tasks_that_rest_on_a_view_with_a_small_prior(with_features, tmp_path):
    """The earlier tasks label one half of the nodes, and the new ones the other, so only the weights can help."""
    store, model, degree = with_features
    earlier = by_degree(degree, 12, 0)[:300].rename_axis("id").reset_index()
    start = distgp.meta(store, model=model, method="auto", labels=earlier, out=tmp_path / "start", workers=1)
    new = by_degree(degree, 10, 1)[300:].rename_axis("id").reset_index().melt("id", var_name="task", value_name="label")
    shuffled = new.sample(frac=1, random_state=0)
    new = new.assign(task="new " + new.task, split=(shuffled.groupby(["task", "label"]).cumcount() < 2))
    new["split"] = new.split.map({True: "train", False: "test"})
    scores = [
        distgp.tune(store, model=model, labels=new, start=own, out=tmp_path / "prompts", overwrite=True, workers=1)
        for own in (None, start)
    ]
    assert scores[1].auroc.mean() > scores[0].auroc.mean() + 0.02


def test_earlier_tasks_of_noise_hardly_move_the_priors(with_features, tmp_path):
    """If all 32 counted, their weights would add up to 2/3. By chance about two do, which gives 1/9."""
    store, model, _ = with_features
    earlier = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (NODES, 32))).add_prefix("task")
    labels = earlier.rename_axis("id").reset_index()
    distgp.meta(store, model=model, method="auto", labels=labels, out=tmp_path / "start", workers=1)
    assert sum(under("weights", load_file(tmp_path / "start/start.safetensors")).values()) < 0.3
