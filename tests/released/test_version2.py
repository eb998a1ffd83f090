"""What release d5b9b03 saved opens today, gives the answers that it gave then, and can be carried on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distgp
from tests.released.version2 import ALONE, PROMPTS, STORES


@pytest.fixture(autouse=True)
def archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("v2.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_same_answers(now, then):
    """Beside text classes, that release wrote a regression's values as text, whose last digit depends on the CPU."""
    is_value = then.score.isna()
    others = [name for name in then if name != "label"]
    pd.testing.assert_frame_equal(now[others], then[others], atol=1e-3)
    assert now.label[~is_value].tolist() == then.label[~is_value].tolist()
    np.testing.assert_allclose(now.label[is_value].astype(float), then.label[is_value].astype(float), atol=1e-3)


@pytest.mark.parametrize("name", STORES)
def test_a_model_gives_the_same_embeddings(name):
    then = pd.read_parquet(f"answers/model-{name}.parquet")
    now = distgp.embed(f"stores/{name}", model=f"models/{name}", **ALONE)
    assert list(now) == list(then)
    for column in then:
        if column in ("z", "structure"):
            np.testing.assert_allclose(np.stack(now[column]), np.stack(then[column]), atol=1e-4)
        else:
            assert now[column].tolist() == then[column].tolist()


@pytest.mark.parametrize("name", PROMPTS)
def test_prompts_give_the_same_answers_and_top_lists(name):
    for file, question in ((name, {}), (f"{name}-top", {"top": 3})):
        now = distgp.predict(f"prompts/{name}", **question, **ALONE)
        assert_same_answers(now, pd.read_parquet(f"answers/{file}.parquet"))


@pytest.mark.parametrize(
    ("name", "store", "row"),
    [
        ("plain", "plain", {"task": "side", "id": "u30", "label": "left"}),
        ("typed", "typed", {"task": "side", "id": "u30", "label": "left"}),
        ("timed", "timed", {"task": "side", "id": "u30", "time": "2024-03-31", "label": "left"}),
        ("pairs", "plain", {"task": "label", "src": "u30", "dst": "u31", "label": 0}),
    ],
)
def test_prompts_take_an_update(name, store, row):
    before = distgp.Predictor(f"prompts/{name}").tasks.set_index("task").labelled
    after = distgp.tune(f"stores/{store}", labels=pd.DataFrame([row]), out=f"prompts/{name}", update=True, **ALONE)
    added = after.set_index("task").labelled - before
    assert added[row["task"]] == added.sum() == 1
    assert set(distgp.predict(f"prompts/{name}", **ALONE).task) == set(before.index)


def test_the_starts_tune():
    on_plain = {"store": "stores/plain", "model": "models/plain", "labels": "labels.csv", **ALONE}
    assert distgp.tune(start="starts/auto", out="auto", **on_plain).notes.str.contains("weight_earlier").all()
    assert distgp.tune(start="starts/gpf", out="gpf", steps=2, **on_plain).error.isna().all()


def test_an_append_reads_columns_by_the_types_that_release_saved():
    """The archive's own columns are numbers. These entries are what that release wrote for the other kinds."""
    file = Path("stores/plain/manifest.json")
    manifest = json.loads(file.read_text())
    manifest["reading"]["encoders"]["nodes"]["features"] = [
        {"column": "age", "kind": "category", "width": 1, "categories": ["a, b"]},
        {"column": "spend", "kind": "active", "width": 1, "categories": []},
    ]
    manifest["node_features"]["names"] = None
    file.write_text(json.dumps(manifest))
    nodes = pd.DataFrame({"id": ["new", "newer"], "age": ["a, b|c", None], "spend": [[], [0]], "label": 0})
    distgp.shard(nodes=nodes, out="stores/plain", append=True, **ALONE)
    assert distgp.to_pyg("stores/plain").x[-2:].tolist() == [[1, 0], [0, 1]]
