import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.tuning.prompt_set import PromptSet
from tests.graphs import write_store

Y = np.arange(900) % 3


def planted(folder, homophily, signal=0.25, seed=0, **pretraining):
    """A store of three classes, and a briefly trained model."""
    random = np.random.default_rng(seed)
    src, dst = random.integers(0, 900, (2, 4000))
    dst = np.where(random.random(4000) < homophily, dst // 3 * 3 + Y[src], dst)
    x = np.random.default_rng(9).normal(size=(3, 32))[Y] * signal + random.normal(size=(900, 32))
    write_store(folder / "store", edge_index=np.stack([src, dst]), x=x, y=Y)
    settings = {"hidden": 32, "steps": 20, "workers": 1} | pretraining
    return folder / "store", distgp.pretrain(folder / "store", out=folder / "model", **settings)


def features(store):
    return np.stack(pd.read_parquet(store / "nodes").x)


def tuned(store, model, out, **settings):
    scores = distgp.tune(store, model=model, out=out, workers=1, **settings)
    assert scores.error.isna().all()
    return scores, pd.DataFrame([task.notes for task in PromptSet.open(str(out)).chunks[0].tasks])


@pytest.fixture(scope="module")
def communities(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("communities"), 0.7)


def test_it_uses_neighbours_that_help_and_says_so(communities, tmp_path, capsys):
    scores, notes = tuned(*communities, tmp_path / "prompts", shots=1, tasks=20)
    assert scores.accuracy.mean() > scores.floor_accuracy.mean() + 0.03
    assert (notes.weight_own < 0.1).all() and (notes.unlabelled_items == 900).all()
    assert "starts from the neighbourhood" in capsys.readouterr().err


def test_it_ignores_neighbours_that_do_not_even_at_one_shot(tmp_path, capsys):
    store, model = planted(tmp_path, 0, signal=0.5)
    scores, notes = tuned(store, model, tmp_path / "prompts", shots=1, tasks=20)
    write_store(tmp_path / "bare", edge_index=np.zeros((2, 0), int), x=features(store), y=Y)
    without_edges, _ = tuned(tmp_path / "bare", model, tmp_path / "bare-prompts", shots=1, tasks=20)
    assert scores.accuracy.mean() > scores.floor_accuracy.mean() + 0.1
    assert scores.accuracy.mean() > without_edges.accuracy.mean() - 0.02
    assert (notes.weight_own > 10 * notes.weight_neighbourhood).all()
    assert "starts from each node's own features" in capsys.readouterr().err


def test_many_sorted_labels_overrule_the_graph(communities, tmp_path):
    """The target is one node's own column, which its neighbours know nothing of."""
    store, model = communities
    column = features(store)[:, 0]
    labels = pd.DataFrame({"id": range(900), "label": np.where(column > 0, "high", "low")})
    labels["split"] = np.where(labels.id < 700, "train", "test")
    scores, notes = tuned(store, model, tmp_path / "prompts", labels=labels.sort_values("label"))
    assert notes.weight_own[0] + notes.weight_trees[0] > 0.5 and scores.accuracy[0] > 0.97


def test_unlabelled_items_can_be_refused(communities, tmp_path):
    with_them, _ = tuned(*communities, tmp_path / "with", shots=1, tasks=20)
    without, notes = tuned(*communities, tmp_path / "without", shots=1, tasks=20, unlabelled=False)
    assert (notes.unlabelled_items == 0).all() and without.accuracy.mean() < with_them.accuracy.mean()


def test_pairs_learn_whether_their_ends_are_alike(communities, tmp_path):
    src, dst = np.arange(400), np.random.default_rng(0).integers(400, 900, 400)
    labels = pd.DataFrame({"src": src, "dst": dst, "label": np.where(Y[src] == Y[dst], "same", "other")})
    labels["split"] = np.where(src < 30, "train", "test")
    scores, notes = tuned(*communities, tmp_path / "prompts", labels=labels)
    assert scores.auroc[0] > max(0.9, scores.floor_auroc[0] + 0.1) and notes.unlabelled_items[0] == 0


@pytest.mark.parametrize("inputs", ["scaled", "raw"])
def test_prompts_carry_over_to_another_graph(tmp_path, inputs):
    tuned(*planted(tmp_path / "a", 0.7, inputs=inputs), tmp_path / "prompts", shots=5, tasks=1)
    other, _ = planted(tmp_path / "b", 0.7, seed=1, steps=0)
    predictions = distgp.predict(tmp_path / "prompts", store=other, workers=1)
    assert (predictions.label == Y[predictions.id]).mean() > 0.9


@pytest.mark.parametrize("width", [1, 20])
def test_equal_items_get_even_odds(tmp_path, width):
    write_store(tmp_path / "store", edge_index=np.zeros((2, 0), int), x=np.ones((12, width)), y=Y[:12])
    model = distgp.pretrain(tmp_path / "store", out=tmp_path / "model", hidden=4, steps=2, workers=1)
    tuned(tmp_path / "store", model, tmp_path / "prompts", shots=2, tasks=1)
    assert distgp.predict(tmp_path / "prompts", workers=1).score.to_numpy() == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize("method", ["auto", "floor"])
@pytest.mark.parametrize("width", [1, 20, 200])
def test_a_difference_of_rounding_is_no_signal(tmp_path, width, method):
    """Equal rows can leave a matrix product a last bit apart. Here they start so, on every CPU."""
    x = np.full((12, width), 3, np.float32)
    x[Y[:12] == 0, ::2] = np.nextafter(x[0, 0], np.float32(4))
    write_store(tmp_path / "store", edge_index=np.zeros((2, 0), int), x=x, y=Y[:12])
    model = distgp.pretrain(tmp_path / "store", out=tmp_path / "model", hidden=4, steps=2, workers=1)
    tuned(tmp_path / "store", model, tmp_path / "prompts", method=method, shots=2, tasks=1)
    assert distgp.predict(tmp_path / "prompts", workers=1).score.to_numpy() == pytest.approx(1 / 3, abs=0.03)


def test_one_column_keeps_its_size(tmp_path):
    x = np.random.default_rng(0).uniform(0, 9, (300, 1))
    write_store(tmp_path / "store", edge_index=np.zeros((2, 0), int), x=x, y=np.sin(x[:, 0] / 2))
    model = distgp.pretrain(tmp_path / "store", out=tmp_path / "model", hidden=4, steps=0, workers=1)
    scores, _ = tuned(tmp_path / "store", model, tmp_path / "prompts", shots=40, tasks=3)
    assert (scores.mae < scores.mean_mae / 4).all()


def test_the_defaults_reach_their_marks_on_cora(cora_store, tmp_path):
    model = distgp.pretrain(cora_store, out=tmp_path / "model", workers=1)
    one, five = (tuned(cora_store, model, tmp_path / str(k), shots=k, tasks=100)[0] for k in (1, 5))
    assert one.accuracy.mean() > 0.64 and five.accuracy.mean() > 0.76 and five.calibration_error.mean() < 0.1


@pytest.mark.parametrize("width", [4, 32, 200])
def test_the_units_of_the_features_do_not_matter(tmp_path, width):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, width))[Y[:300]] * 3 / width**0.5 + random.normal(size=(300, width))
    accuracies = []
    for size in (1, 1e-30, 1e4, 1e30):
        folder = tmp_path / str(size)
        write_store(folder / "store", edge_index=np.zeros((2, 0), int), x=x * size, y=Y[:300])
        model = distgp.pretrain(folder / "store", out=folder / "model", hidden=4, steps=2, structure="off", workers=1)
        scores, _ = tuned(folder / "store", model, folder / "prompts", shots=10, tasks=3)
        accuracies.append([scores.accuracy.mean(), scores.floor_accuracy.mean()])
    assert np.min(accuracies) > 0.6 and np.ptp(accuracies, axis=0).max() < 0.04


def test_half_of_a_graph_in_uneven_classes_does_as_well_as_label_propagation(tmp_path):
    random = np.random.default_rng(0)
    y = np.sort(random.geometric(0.3, 3000).clip(max=12))
    src = random.integers(0, 3000, 9000)
    inside = random.integers(np.searchsorted(y, y[src]), np.searchsorted(y, y[src], "right"))
    dst = np.where(random.random(9000) < 0.7, inside, random.integers(0, 3000, 9000))
    write_store(tmp_path / "store", edge_index=np.stack([src, dst]), nodes=3000)
    model = distgp.pretrain(tmp_path / "store", out=tmp_path / "model", workers=1)
    labels = pd.DataFrame({"id": range(3000), "label": y, "split": ["train", "test"] * 1500})
    scores, _ = tuned(tmp_path / "store", model, tmp_path / "prompts", labels=labels)
    assert scores.accuracy[0] > scores.baseline_accuracy[0] - 0.015 > 0.8
