"""`predict --label`, `--all-classes`, `--task` and `--top`, against sorting every answer."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import distgp
from distgp.cli import main
from distgp.prediction import top_lists
from distgp.store import cache
from tests.communities import COMMUNITY, IDS, NODES, members, tag

LABELS = pd.concat(
    [
        pd.DataFrame({"task": "group", "id": IDS[:12], "label": [f"g{n}" for n in COMMUNITY.iloc[:12]]}),
        tag("first", 0).astype({"label": str}),
        tag("second", 1).astype({"label": str}),
        pd.DataFrame({"task": "alike", "id": members(2, 8), "label": "wanted"}),
        pd.DataFrame({"task": "size", "id": IDS[:40], "label": (COMMUNITY.iloc[:40] - 1.5).astype(str).to_numpy()}),
    ]
)


@pytest.fixture(scope="module")
def prompts(tune_communities, tmp_path_factory):
    folder = tmp_path_factory.mktemp("top")
    LABELS.to_csv(folder / "labels.csv", index=False)
    shares = pd.DataFrame({"task": ["first"], "prevalence": [0.25]})
    tune_communities(labels=folder / "labels.csv", prevalence=shares, out=folder / "prompts")
    return folder / "prompts"


def test_all_classes_sum_to_one_and_hold_the_plain_answer(prompts):
    plain = distgp.predict(prompts)
    every = distgp.predict(prompts, all_classes=True)
    assert list(every.columns) == list(plain.columns) == ["task", "id", "label", "score", "value"]
    assert (every.groupby("task").size() / NODES).to_dict() == {
        "group": 4,
        "first": 2,
        "second": 2,
        "alike": 1,
        "size": 1,
    }
    np.testing.assert_allclose(every.query("task == 'group'").groupby("id").score.sum(), 1, atol=1e-5)
    best = every.sort_values("score", kind="stable").groupby(["task", "id"]).last()
    pd.testing.assert_frame_equal(best, plain.set_index(["task", "id"]).sort_index())


def test_one_label_is_in_every_row_of_the_tasks_that_have_it(prompts):
    found = distgp.predict(prompts, label=1)
    every = distgp.predict(prompts, all_classes=True)
    pd.testing.assert_frame_equal(found, every[every.label == "1"].drop(columns="value").reset_index(drop=True))
    assert distgp.predict(prompts, label=True, task="second").task.tolist() == ["second"] * NODES
    assert set(distgp.predict(prompts, task=["size", "alike"]).task) == {"size", "alike"}


@pytest.mark.parametrize("count", [1, 25, 10**9])
def test_top_lists_are_the_best_unlabelled_items_however_the_work_is_cut(prompts, count, monkeypatch):
    every = distgp.predict(prompts, all_classes=True).merge(LABELS[["task", "id"]], "left", indicator=True)
    every = every[every._merge == "left_only"]
    monkeypatch.setattr(top_lists, "BLOCK", 64)
    monkeypatch.setattr(top_lists, "COLUMNS", 4)
    monkeypatch.setattr("distgp.prediction.query.BLOCK", 128)
    monkeypatch.setattr(top_lists, "REQUEST_BLOCKS", 2)
    top = distgp.predict(prompts, top=count)
    for frame in (every, top):
        is_value = frame.score.isna()
        frame["key"] = frame.score.where(~is_value, frame.label.where(is_value).astype(float))
        frame["list"] = frame.task + frame.label.where(~is_value, "")
    assert set(top.list) == set(every.list)
    for name, found in top.groupby("list"):
        expected = every[every.list == name].set_index("id").key
        assert found["rank"].tolist() == list(range(1, min(count, len(expected)) + 1)) and found.id.is_unique
        np.testing.assert_allclose(found.key, expected.nlargest(len(found)), atol=1e-5)
        np.testing.assert_allclose(found.key, expected[found.id], atol=1e-5)


def test_two_workers_give_the_same_lists_and_items_narrow_them(prompts, ray_executor):
    pd.testing.assert_frame_equal(distgp.predict(prompts, top=7, workers=2), distgp.predict(prompts, top=7, workers=1))
    items = pd.DataFrame({"id": [members(0, 1)[0], members(1, 30)[-1], members(0, 30)[-1]]})
    assert distgp.predict(prompts, task="first", label=1, top=5, items=items).id.tolist() == [items.id[2], items.id[1]]


def test_probabilities_that_round_to_one_still_have_an_order():
    outputs = torch.tensor([[0.0, 20], [0, 30], [0, 1], [0, -1], [0, 25]]).softmax(1).T[None]
    keys = top_lists._entries(outputs.numpy(), np.arange(10), False).toarray()[1]
    assert np.argsort(-keys).tolist() == [1, 4, 0, 2, 3]
    np.testing.assert_allclose(top_lists._probabilities(keys), outputs[0, 1], atol=1e-7)


def test_released_pages_are_read_again(tmp_path):
    np.save(tmp_path / "array.npy", np.arange(1 << 16))
    array = cache.load(tmp_path / "array.npy")
    assert array.sum() == (cache.release_pages() or array.sum()) == np.arange(1 << 16).sum()


def test_lists_hold_only_nodes_of_the_labelled_kind(tmp_path):
    edges = pd.DataFrame({"src": np.arange(60) % 20, "dst": np.arange(60) % 15})
    store = distgp.shard(edges=edges, kinds="user,film", out=tmp_path / "store", workers=1)
    liked = pd.DataFrame({"id": [0, 5], "kind": "film"})
    distgp.tune(store, labels=liked, method="baseline", out=tmp_path / "prompts", workers=1)
    top = distgp.predict(tmp_path / "prompts", top=50)
    assert set(top.kind) == {"film"} and len(top) == 13 and top.id[0] == 10


def test_a_labelled_edge_is_left_out_in_either_direction(tmp_path):
    edges = pd.DataFrame({"src": range(8), "dst": range(1, 9)})
    store = distgp.shard(edges=edges, out=tmp_path / "store", workers=1)
    labels = pd.DataFrame({"src": [1, 4], "dst": [0, 5], "label": [1, 0]})
    distgp.tune(store, labels=labels, method="floor", out=tmp_path / "prompts", workers=1)
    assert sorted(distgp.predict(tmp_path / "prompts", top=50, label=1).src) == [1, 2, 3, 5, 6, 7]


def test_prompts_of_version_1_give_lists_with_a_warning(tmp_path, capsys):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v1.zip", tmp_path)
    top = distgp.predict(tmp_path / "prompts/auto", top=3)
    assert top["rank"].max() == 3 and "do not record their labelled items" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label g7", 'has the label "g7". Choose from: "g0", "g1", "g2", "g3", "0", "1", "wanted"'),
        ("--label 1 --task group", 'Choose from: "g0", "g1", "g2", "g3".'),
        ("--label 1 --task size", "leave out --label"),
        ("--task first --task frist", 'no task "frist". Choose from: "group", "first", "second", "size", "alike"'),
        ("--top 0", "should be greater than 0"),
        ("--top 2.5", "valid integer"),
        ("--label 1 --all-classes", "cannot be combined"),
    ],
)
def test_a_bad_question_exits_with_2_and_says_what_is_valid(prompts, tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit) as ended:
        main(["predict", str(prompts), "--out", str(tmp_path / "out.csv"), *flags.split()])
    assert ended.value.code == 2 and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
