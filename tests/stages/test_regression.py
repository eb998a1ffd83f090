"""Regression from the published files to predictions."""

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.tuning.methods import TUNERS

METHODS = [name for name in TUNERS.names() if TUNERS[name].REGRESSION and "edge" in TUNERS[name].LEVELS]


def prepared(folder, **inputs):
    distgp.shard(**inputs, out=folder / "store", workers=1)
    distgp.pretrain(folder / "store", out=folder / "model", method="graphmae", hidden=32, steps=5, workers=1)
    return {"store": folder / "store", "model": folder / "model", "workers": 1}


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    """Two stores of the same edges, whose ratings agree in the first 40 only. Users and films share their ids."""
    random = np.random.default_rng(0)
    ratings = pd.DataFrame(random.integers(0, 25, (200, 2)), columns=["user", "film"]).drop_duplicates()
    ratings["rating"] = random.integers(1, 11, len(ratings)) / 2
    other = ratings.assign(rating=np.where(np.arange(len(ratings)) < 40, ratings.rating, 5.5 - ratings.rating))
    settings = {"src": "user", "dst": "film", "kinds": ["user", "film"]}
    stores = [prepared(tmp_path_factory.mktemp("rated"), edges=table, **settings) for table in (ratings, other)]
    return stores, ratings.set_axis(["src", "dst", "label"], axis=1)


@pytest.mark.parametrize("method", METHODS)
def test_a_stored_rating_is_never_an_input(rated, tmp_path, method):
    (stores, ratings), predictions = rated, []
    short = {"steps": 2} if "steps" in TUNERS[method].Config.model_fields else {}
    for number, inputs in enumerate(stores):
        distgp.tune(**inputs, out=tmp_path / str(number), method=method, labels=ratings[:40], **short)
        predictions.append(distgp.predict(tmp_path / str(number), workers=1))
    pd.testing.assert_frame_equal(*predictions, check_exact=True)
    assert len(predictions[0].merge(ratings, on=["src", "dst"])) == len(ratings) and predictions[0].label.std() > 0


def test_movielens_ratings_for_films_that_a_user_has_not_seen(data_dir, tmp_path):
    raw = data_dir / "movielens/raw/ml-latest-small"
    files = {"edges": raw / "ratings.csv", "nodes": raw / "movies.csv"}
    inputs = prepared(tmp_path, **files, kinds=["user", "movie"], hold_out=0.1)
    scores = distgp.tune(**inputs, out=tmp_path / "p", method="linear", shots=1000, tasks=1)
    assert scores.mae[0] < scores.mean_mae[0] and scores.mse[0] < scores.mean_mse[0]
    ratings = pd.read_csv(files["edges"])
    unseen = pd.DataFrame({"src": 1, "dst": sorted({*ratings.movieId} - {*ratings.movieId[ratings.userId == 1]})})
    said = distgp.predict(tmp_path / "p", items=unseen, workers=1)
    assert said[["src", "dst"]].equals(unseen) and said.label.std() > 0.02
    assert said.label.between(0.5, 5).mean() > 0.99  # a linear head is not clipped to the scale


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("qm9_subset/qm9_subset.csv", "cv"),
        ("moleculenet/esol/raw/delaney-processed.csv", "measured log solubility in mols per litre"),
    ],
)
def test_molecules(data_dir, tmp_path, file, target):
    pytest.importorskip("rdkit")
    table = pd.read_csv(data_dir / file)[["smiles", target]][:400].rename_axis("graph").reset_index()
    inputs = prepared(tmp_path, graphs=table, label=[target])
    labels = table[["graph"]].assign(label=table[target], split=np.where(table.graph % 4, "test", "train"))
    scores = distgp.tune(**inputs, out=tmp_path / "p", method="finetune", labels=labels, steps=40, lr=0.01)
    assert scores.mae[0] < 0.8 * scores.mean_mae[0]
    said = distgp.predict(tmp_path / "p", workers=1).merge(labels[labels.split == "test"], on="graph")
    errors = said.label_x - said.label_y
    assert [errors.abs().mean(), errors.pow(2).mean()] == pytest.approx([scores.mae[0], scores.mse[0]], rel=1e-3)


@pytest.mark.parametrize("stored", [False, True], ids=["table", "store"])
def test_values_whose_differences_float32_would_lose_are_refused(tmp_path, stored):
    random = np.random.default_rng(0)
    noise = random.normal(size=60)
    columns = {"close": 1e9 + noise, "wide": 1e9 + 1e5 * noise + 0.5, "equal": np.resize([0.3, 0.1 + 0.2], 60)}
    nodes = pd.DataFrame({"id": range(60), "x": list(random.normal(size=(60, 4)).astype("f"))} | columns)
    edges = pd.DataFrame({"src": range(59), "dst": range(1, 60)})
    store = distgp.shard(edges=edges, nodes=nodes, label=list(columns), out=tmp_path / "store", workers=1)

    def tune(name):
        tasks = {"target": name, "shots": 10, "tasks": 1} if stored else {"labels": nodes[["id", name]]}
        return distgp.tune(store, method="floor", out=tmp_path / name, workers=1, **tasks)

    with pytest.raises(distgp.InputError, match=r'"close": the values lie near 1e\+09 .* Subtract a constant'):
        tune("close")
    assert tune("wide").error.isna().all() and tune("equal").error.isna().all()


def test_very_many_labels_on_few_distinct_vectors(tmp_path):
    """Their Gram matrix is singular, and its rounding in float32 would be larger than the penalty."""
    rng = np.random.default_rng(0)
    group = rng.integers(0, 2, 40_000)
    nodes = pd.DataFrame({"id": range(40_000), "x": list(rng.normal(size=(2, 30)).astype("f")[group])})
    alone = {"workers": 1}
    store = distgp.shard(edges=pd.DataFrame({"src": [0], "dst": [1]}), nodes=nodes, out=tmp_path / "store", **alone)
    model = distgp.pretrain(store, out=tmp_path / "model", steps=0, hidden=4, structure="off", **alone)
    labels = pd.DataFrame({"id": nodes.id, "label": group + 0.5})
    distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", **alone)
    found = distgp.predict(tmp_path / "prompts", items=nodes[["id"]][:50], **alone)
    np.testing.assert_allclose(found.label, labels.label[:50], atol=0.05)
