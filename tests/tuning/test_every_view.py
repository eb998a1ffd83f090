"""No view of the default tuner finds signal in noise, or reads a test label. Each is tried alone, with a start."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import distgp
from distgp.tasks.items import Items
from distgp.tasks.task import Task
from distgp.tuning.auto import forest, learner
from distgp.tuning.auto import labels as labels_view
from distgp.tuning.auto.prompt import bind_scores
from distgp.tuning.auto.view import Folds
from tests.examples import as_items, examples_of
from tests.graphs import open_graph, write_store
from tests.tuners import tuner_spec

COUNT = 800
LABELLED = 400
FAMILIES = {
    "nodes": {"own", "neighbours", "neighbourhood", "embedding", "structure", "labels", "degree", "trees", "earlier"}
    | {"network"},
    "pairs": {"own", "neighbours", "neighbourhood", "embedding", "structure", "degree", "affinity", "overlap"},
    "graphs": {"counts", "composition", "embedding", "trees", "earlier"},
    "molecules": {"fingerprint", "descriptors", "embedding", "forest", "kernel", "earlier"},
}
#: These are for rankings, for regressions, or for larger tasks. test_network.py tries the last on noise.
NOT_FOR_CLASSES = ("labels_nearby", "earlier_classes", "kernel", "network")
Y = np.random.default_rng(0).permutation(np.arange(COUNT) % 2)
#: The same training labels, and other test labels.
SHUFFLED = np.concatenate([Y[:LABELLED], np.random.default_rng(1).permutation(Y[LABELLED:])])


def chance(items):
    """Within four standard errors of the AUROC."""
    return pytest.approx(0.5, abs=4 / (3 * items) ** 0.5)


def write_noise(store, kind, y):
    random = np.random.default_rng(2)
    if kind == "molecules":
        pytest.importorskip("rdkit")
        smiles = ["C" + "".join(random.choice(["C", "N", "O", "C(C)", "C(F)", "C(=O)"], 7)) for _ in y]
        distgp.shard(graphs=pd.DataFrame({"smiles": smiles, "label": y}), out=store, workers=1)
    elif kind == "graphs":
        src = random.integers(0, 4 * COUNT, 4 * COUNT)
        edges = np.stack([src, src // 4 * 4 + random.integers(0, 4, len(src))])
        x = random.normal(size=(4 * COUNT, 4))
        write_store(store, edge_index=edges, x=x, graph=np.arange(4 * COUNT) // 4, graph_y=y)
    else:
        write_store(store, edge_index=random.integers(0, COUNT, (2, 2000)), x=random.normal(size=(COUNT, 8)), y=y)


@pytest.fixture(scope="module")
def views_of(tmp_path_factory):
    """The views of a store of noise that holds the labels `Y`, or `SHUFFLED`; and its unlabelled sample."""

    @cache
    def build(kind, shuffled):
        folder = tmp_path_factory.mktemp(kind)
        store, level = folder / "store", {"nodes": "node", "pairs": "edge"}.get(kind, "graph")
        write_noise(store, kind, SHUFFLED if shuffled else Y)
        model = distgp.pretrain(store, out=folder / "model", hidden=8, steps=3, structure=16, workers=1)
        start = None
        if kind != "pairs":
            earlier = pd.DataFrame(np.random.default_rng(3).integers(0, 2, (COUNT, 4))).add_prefix("tag")
            labels = earlier.rename_axis("id" if level == "node" else "graph").reset_index()
            distgp.meta(store, model=model, method="auto", labels=labels, steps=20, out=folder / "start")
            start = load_file(folder / "start/start.safetensors")
            start |= {"trust": torch.tensor(1.0)}  # for all its views
        spec = tuner_spec("auto", model, open_graph(store), level, start)
        representation, views = spec.tuner.views_of(Items.none(level))
        return views, representation.pool

    return build


def task_and_test_items(kind):
    items = torch.arange(COUNT)
    if kind == "pairs":
        items = torch.stack([items, (7 * items + 1) % COUNT], 1)
    count = forest.MAX_LABELS if kind == "molecules" else LABELLED
    return Task("noise", [0, 1], examples_of(items[:count], torch.from_numpy(Y[:count]))), as_items(items[LABELLED:])


def scores_alone(view, sample, kind):
    task, items = task_and_test_items(kind)
    view = replace(view, portable=True)  # a task needs one that is
    (prompt,) = learner.fit_tasks([task], [view], sample, True, torch.device("cpu"))
    return bind_scores([prompt.tensors], [view], True)(items)[0].diff(dim=0)[0]


@pytest.mark.parametrize("kind", FAMILIES)
def test_on_noise_every_view_scores_chance_and_knows_it(views_of, kind):
    views, sample = views_of(kind, False)
    assert {view.family for view in views} == FAMILIES[kind]
    task, _ = task_and_test_items(kind)
    folds = Folds.stack([Folds.of(task.train.about, task.train.labels, 2)])
    for view in views:
        if not view.fit(folds, sample):
            assert view.name in NOT_FOR_CLASSES
            continue
        assert roc_auc_score(Y[LABELLED:], scores_alone(view, sample, kind)) == chance(COUNT - LABELLED), view.name
        for expert in view.fit(folds, sample):
            auroc = roc_auc_score(folds.labels[0], expert.out_of_sample[0].diff(dim=1))
            assert auroc == chance(folds.held_out), view.name


@pytest.mark.parametrize("kind", FAMILIES)
def test_shuffling_test_labels_changes_no_view(views_of, kind):
    (views, sample), (others, other_sample) = views_of(kind, False), views_of(kind, True)
    for view, other in zip(views, others, strict=True):
        if view.name in NOT_FOR_CLASSES:
            continue
        scores = scores_alone(view, sample, kind)
        assert scores.std() > 0 and scores.equal(scores_alone(other, other_sample, kind)), view.name


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_from_random_positives_every_ranker_scores_chance_and_its_prompt_agrees(views_of, kind, large, monkeypatch):
    """Cross-validated scores are not independent, so one draw varies more than `chance` allows. Four are averaged."""
    monkeypatch.setattr(labels_view, "RANKING_WORK", 0 if large else 1e12)
    views, _ = views_of(kind, False)
    zeros = torch.zeros(100, dtype=torch.long)
    aurocs = defaultdict(list)
    for draw in range(4):
        items = task_and_test_items(kind)[1][np.roll(np.arange(400), 100 * draw)]
        folds = Folds.of(items[:100], zeros, 1)
        rankers = [(view, ranker) for view in views for ranker in view.rank(folds, items[100:])]
        assert ("labels_nearby" in {view.name for view, _ in rankers}) == (large and kind == "nodes")
        for view, ranker in rankers:
            fits = torch.cat([folds.fold, torch.arange(300) % folds.count])
            out_of_sample = ranker.scores[fits, torch.arange(400)]
            aurocs[view.name, ranker.name].append(roc_auc_score(np.arange(400) < 100, out_of_sample))
            total = torch.zeros(1, 1, 300)
            view.bind([[(torch.tensor(1.0), ranker.tensors)]], 1)(total, items[100:])
            torch.testing.assert_close(total[0, 0], ranker.scores[-1, 100:], atol=1e-2, rtol=1e-3, msg=view.name)
    for name, found in aurocs.items():
        assert np.mean(found) == chance(600), name
