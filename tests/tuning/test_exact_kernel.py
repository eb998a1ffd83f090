"""The exact kernel of regressions on molecules, against scikit-learn and through the commands."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import r2_score, root_mean_squared_error

import distgp
from distgp.representation.graphs import molecule_kernel
from distgp.tasks.items import Items
from distgp.tuning.auto.kernel import PENALTY
from distgp.tuning.auto.view import Folds
from tests.examples import as_items
from tests.graphs import open_graph
from tests.tuners import tuner_spec

PARTS = np.random.default_rng(0).choice(["C", "N", "O", "C(C)", "C(F)", "C(=O)"], (120, 6))
SMILES = pd.Series(["C" + "".join(parts) for parts in PARTS])
VALUES = SMILES.str.count("N") - 2.0 * SMILES.str.count("F") + 0.25


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pytest.importorskip("rdkit")
    folder = tmp_path_factory.mktemp("molecules")
    store = distgp.shard(graphs=SMILES.to_frame("smiles"), out=folder / "store", workers=1)
    return store, distgp.pretrain(store, out=folder / "model", workers=1)


def test_its_fits_and_influences_equal_scikit_learn_refitted(saved):
    store, model = saved
    _, views = tuner_spec("auto", model, open_graph(store), "graph").tuner.views_of(Items.none("graph"))
    (view,) = (one for one in views if one.name == "kernel")
    items = Items("graph", np.arange(120))
    folds = Folds.of(items[:40], torch.tensor(VALUES[:40], dtype=torch.float32), 1)
    kernel = molecule_kernel(view.rows(items), view.rows(items)).double().numpy()

    def refitted(ids):
        reference = KernelRidge(PENALTY, kernel="precomputed").fit(kernel[np.ix_(ids, ids)], VALUES[ids])
        return reference.predict(kernel[:, ids])

    (expert,) = view.fit(Folds.stack([folds]), as_items(torch.arange(0)))
    for used in folds.used[:-1].numpy():
        expected = refitted(folds.items.ids[used])[folds.items.ids[~used]]
        np.testing.assert_allclose(expert.out_of_sample[0, ~used, 0], expected, atol=5e-3)
    tensors = {name: own[0] for name, own in expert.tensors.items()}
    view.bind([[(torch.tensor(2.0), tensors)]], 1)(total := torch.zeros(1, 1, 120), items)
    np.testing.assert_allclose(total[0, 0], 2 * refitted(folds.items.ids), atol=1e-2)
    likeness, effect = view.influence("exact", tensors, folds, items, items)
    without_first = refitted(folds.items.ids) - refitted(folds.items.ids[1:])
    np.testing.assert_allclose(likeness[:, 0] * effect[0], without_first, atol=5e-3)


def test_its_held_out_answers_to_noise_show_nothing_and_test_values_change_none(saved, tmp_path):
    store, model = saved
    noise = np.random.default_rng(1).normal(size=(2, 120))
    noise[1, :80] = noise[0, :80]
    labels = pd.concat(
        pd.DataFrame({"task": task, "graph": range(120), "label": own, "split": ["train"] * 80 + ["test"] * 40})
        for task, own in enumerate(noise)
    )
    scores = distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", workers=1)
    answers = distgp.predict(tmp_path / "prompts", workers=1).pivot(index="graph", columns="task", values="label")
    assert json.loads(scores.notes[0])["weight_kernel"] < 0.5 and scores.r2.max() < 0.1
    np.testing.assert_allclose(answers[0], answers[1], atol=1e-5)


def test_its_prompt_answers_alike_on_a_store_without_the_labelled_molecules(saved, tmp_path):
    store, model = saved
    labels = pd.DataFrame({"graph": range(120), "label": VALUES, "split": ["train"] * 80 + ["test"] * 40})
    scores = distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", workers=1)
    assert json.loads(scores.notes[0])["weight_kernel"] > 0.1
    other = distgp.shard(
        graphs=SMILES[80:].to_frame("smiles").reset_index(drop=True), out=tmp_path / "other", workers=1
    )
    answers = distgp.predict(tmp_path / "prompts", store=other, workers=1).sort_values("graph").label
    assert scores.rmse[0] == pytest.approx(root_mean_squared_error(VALUES[80:], answers), rel=1e-3)
    assert scores.r2[0] == pytest.approx(r2_score(VALUES[80:], answers), rel=1e-3) and scores.r2[0] > 0.9
