"""What must hold for every registered tuning method."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import distgp
from distgp.tasks.task import Task
from distgp.tuning.methods import TUNERS
from tests.examples import as_items, examples_of
from tests.graphs import open_graph, write_store
from tests.tuners import tuner_spec

METHODS = TUNERS.names()
CASES = [(method, level) for method in METHODS for level in TUNERS[method].LEVELS]


def short(method):
    """Few steps and small subgraphs, for the tuners that have such settings."""
    wanted = {"steps": 4, "max_nodes": 20, "min_nodes": 10}
    return {key: value for key, value in wanted.items() if key in TUNERS[method].Config.model_fields}


def random_tasks(level, size, regression):
    """Tasks that differ in their numbers of classes and examples; one has validation labels."""
    generator, tasks = torch.Generator().manual_seed(0), []
    for name, (classes, count) in enumerate([(2, 5), (4, 13), (3, 8)]):
        drawn = torch.randperm(size, generator=generator)
        items = drawn[: 2 * count + 8].view(-1, 2) if level == "edge" else drawn[: count + 4]
        labels = torch.randn(count + 4, generator=generator) if regression else torch.arange(count + 4) % classes
        validation = examples_of(items[count:], labels[count:]) if name == 1 else None
        tasks.append(
            Task(
                name,
                None if regression else list(range(classes)),
                examples_of(items[:count], labels[:count]),
                validation,
            )
        )
    return tasks


@pytest.mark.parametrize(
    ("method", "level", "as_floor"),
    [(*case, False) for case in CASES] + [(*case, True) for case in CASES if TUNERS[case[0]].PLAIN],
)
def test_a_chunk_gives_each_task_its_result_alone(
    small_store, small_model, collection_store, collection_model, method, level, as_floor
):
    store, model = (collection_store, collection_model) if level == "graph" else (small_store, small_model)
    graph, kind = open_graph(store), TUNERS[method]
    options = {**({} if as_floor else kind.PLAIN), **short(method)}
    spec = tuner_spec(method, model, graph, level, **options).prepared()[0]
    items = torch.arange(24).view(-1, 2) if level == "edge" else torch.arange(12)
    for regression in (False, True)[: 1 + kind.REGRESSION]:
        tasks = random_tasks(level, graph.graphs or graph.nodes, regression)
        together = spec.predict([prompt.tensors for prompt in spec.tuner.fit(tasks)], as_items(items))
        for task, outputs in zip(tasks, together, strict=True):
            prompt = [spec.tuner.fit([task])[0].tensors]
            alone = torch.cat([spec.predict(prompt, as_items(part))[0] for part in items.split(7)])
            assert_close(outputs[:, : task.outputs], alone, atol=2e-3, rtol=2e-3)
            assert not outputs[:, task.outputs :].any()
            assert regression or torch.allclose(alone.sum(1), torch.ones(()), atol=1e-4)


@pytest.fixture(scope="module")
def shuffled_pair(tmp_path_factory):
    """Two stores, each with its own model, that differ only in the labels outside the first 12 nodes and graphs."""
    random = np.random.default_rng(0)
    graph, y, graph_y = np.arange(120) // 4, np.arange(120) % 3, np.arange(30) % 3
    src = random.integers(0, 120, 200)
    arrays = {"edge_index": np.stack([src, src // 4 * 4 + random.integers(0, 4, 200)]), "graph": graph}
    x, pair = random.normal(size=(120, 6)) + np.eye(6)[y], []
    for _ in range(2):
        folder = tmp_path_factory.mktemp("shuffled")
        write_store(folder / "store", x=x, y=y, graph_y=graph_y, **arrays)
        distgp.pretrain(folder / "store", out=folder / "model", hidden=8, steps=3, workers=1)
        pair.append((folder, y, graph_y))
        y, graph_y = (np.concatenate([labels[:12], random.permutation(labels[12:])]) for labels in (y, graph_y))
    return pair


@pytest.mark.parametrize(("method", "level"), CASES)
def test_shuffling_test_labels_changes_no_prediction(shuffled_pair, tmp_path, method, level):
    predictions, scores = [], []
    for number, (folder, y, graph_y) in enumerate(shuffled_pair):
        ids = np.arange(30)
        item = {"node": {"id": ids}, "graph": {"graph": ids}, "edge": {"src": ids, "dst": ids + 1}}[level]
        split = np.where(ids < 12, "train", "test")
        labels = pd.DataFrame({**item, "label": graph_y if level == "graph" else y[:30], "split": split})
        out = tmp_path / str(number)
        settings = {"model": folder / "model", "method": method, "labels": labels, "workers": 1, **short(method)}
        scores.append(distgp.tune(folder / "store", out=out, **settings))
        predictions.append(distgp.predict(out, items=labels[list(item)], workers=1))
    pd.testing.assert_frame_equal(*predictions, check_exact=True)
    assert not scores[0].equals(scores[1])  # the test labels did differ
    # The saved prompts predict what tuning scored.
    assert (predictions[1].label == labels.label)[12:].mean() == pytest.approx(scores[1].accuracy[0])


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    y = random.permutation(np.arange(400) % 2)
    write_store(folder / "store", edge_index=random.integers(0, 400, (2, 600)), x=random.normal(size=(400, 8)), y=y)
    distgp.pretrain(folder / "store", out=folder / "model", hidden=16, steps=5, workers=1)
    return folder


@pytest.mark.parametrize("method", METHODS)
def test_a_noise_graph_scores_chance(noise, tmp_path, method):
    settings = {"method": method, "shots": 40, "tasks": 3, "workers": 1, **short(method)}
    scores = distgp.tune(noise / "store", model=noise / "model", out=tmp_path / "prompts", **settings)
    assert scores.error.isna().all()
    assert scores.accuracy.mean() == pytest.approx(0.5, abs=0.07) and scores.auroc.mean() == pytest.approx(
        0.5, abs=0.07
    )
