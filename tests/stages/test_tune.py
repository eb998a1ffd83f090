"""Labels in, predictions out, under the user's own ids."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distgp
from distgp.tuning.methods.graphprompt import GraphPrompt


def two_cliques(folder, ids, width=2):
    """The first half of `ids` is one clique and the second another, with features to match."""
    half = len(ids) // 2
    pairs = [(a, b) for side in (ids[:half], ids[half:]) for a in side for b in side if a < b]
    nodes = pa.table({"id": ids, "x": [np.eye(width)[int(n >= half)].tolist() for n in range(len(ids))]})
    edges = pa.table({"src": [a for a, _ in pairs], "dst": [b for _, b in pairs]})
    return distgp.shard(edges=edges, nodes=nodes, out=folder, parts=2, workers=1)


@pytest.fixture(scope="module")
def cliques(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cliques")
    two_cliques(folder / "store", ["007", "7", "=a", "b", "c d", "é"])
    distgp.pretrain(folder / "store", out=folder / "model", method="graphprompt", steps=2, hidden=8, workers=1)
    return folder


def tune(cliques, tmp_path, text, **more):
    (tmp_path / "labels.csv").write_text(text)
    more = {"method": "graphprompt", "workers": 1, "steps": 3, **more}
    return distgp.tune(
        cliques / "store", model=cliques / "model", labels=tmp_path / "labels.csv", out=tmp_path / "prompts", **more
    )


names = st.text(min_size=1, max_size=12).filter(lambda text: text.strip())


@settings(max_examples=10)
@given(
    ids=st.lists(names, min_size=4, max_size=7, unique=True)
    | st.lists(st.integers(-(2**63), 2**63 - 1), min_size=4, max_size=7, unique=True),
    classes=st.lists(names, min_size=2, max_size=2, unique=True) | st.just([-1, 2**40]),
    task=names,
)
def test_any_ids_labels_and_task_names_come_back_as_written(tmp_path_factory, ids, classes, task):
    folder = tmp_path_factory.mktemp("ids")
    store = two_cliques(folder / "store", ids)
    labels = pa.table({"task": [task] * 2, "id": [ids[0], ids[-1]], "label": classes})
    distgp.tune(store, labels=labels, method="floor", out=folder / "prompts", workers=1)
    found = distgp.predict(folder / "prompts", workers=1)
    assert set(found.task) == {task}
    assert dict(zip(found.id, found.label, strict=True)) == {
        id: classes[n >= len(ids) // 2] for n, id in enumerate(ids)
    }


def test_tasks_differ_in_classes_and_csv_output_runs_no_formula(cliques, tmp_path):
    scores = tune(
        cliques, tmp_path, "Task;ID;Label\n../x;007;no\n../x;é;yes\n=cmd;7;-1\n=cmd;b;+b\n=cmd;é;+b\n=cmd;b;+b\n"
    )
    assert scores[["task", "labelled"]].values.tolist() == [["../x", 2], ["=cmd", 3]]
    (tmp_path / "items.csv").write_text("id\nb\n=a\nb\n")
    distgp.predict(tmp_path / "prompts", items=tmp_path / "items.csv", out=tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv", dtype=str).iloc[:, :3].values.tolist() == [
        ["../x", "b", "yes"],
        ["../x", "'=a", "no"],
        ["'=cmd", "b", "'+b"],
        ["'=cmd", "'=a", "-1"],
    ]


def test_labels_may_come_one_column_per_task_with_blanks(cliques, tmp_path):
    tune(cliques, tmp_path, "id;fraud;spend\n007;1;1,5\n7;;1,5\nb;0;\né;;9,5\n", method="linear", penalty=1e-6)
    found = distgp.predict(tmp_path / "prompts").set_index(["task", "id"]).label
    assert [found["fraud", "7"], found["fraud", "é"]] == [1, 0]
    assert [found["spend", "=a"], found["spend", "b"]] == pytest.approx([1.5, 9.5], abs=0.01)


def test_a_bad_value_is_blamed_on_its_own_file(cliques, tmp_path):
    (tmp_path / "labels-1.csv").write_text("task,id,label\nage,007,1.5\nage,b,2.5\nspend,007,3.5\n")
    (tmp_path / "labels-2.csv").write_text("task,id,label\nspend,b,1e99\nspend,7,0.5\n")
    with pytest.raises(distgp.InputError, match=r'labels-2.csv line 2, column "label": "1e99" is not a finite number'):
        distgp.tune(cliques / "store", labels=tmp_path / "labels-*.csv", method="floor", out=tmp_path / "prompts")


def test_edge_tasks_predict_each_edge_once_as_written(cliques, tmp_path):
    tune(cliques, tmp_path, "source,target,label\n7,007,left\nb,é,right\n")
    assert sorted(distgp.predict(tmp_path / "prompts")[["src", "dst", "label"]].values.tolist()) == [
        *([a, b, "left"] for a, b in [("007", "7"), ("007", "=a"), ("7", "=a")]),
        *([a, b, "right"] for a, b in [("b", "c d"), ("b", "é"), ("c d", "é")]),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "labels.csv.*empty"),
        ("id,label\n", "labels.csv: is empty, it has no rows"),
        ("id,label\n007,a\nu981,b\nu982,b\n", r'labels.csv line 3: node "u981" is not in the store \(2 such rows\)'),
        ("id,label\n007,a\nb,b\n007,b\n", "line 4: .* has this item at .*line 2 too"),
        ("id,label,split\n007,a,train\nb,b,train\nb,b,test\n", "line 4: .* another label or split"),
        ("id,label,split\n007,a,test\nb,b,test\n", 'line 2: task "label" trains on 0 classes'),
        ("id\n007\n7\n=a\nb\nc d\né\n", "gives every item the one class"),
        ("src,dst\n007,b\n7,b\n", "its pairs are no edges.*--links"),
        ("id,label\n007,\nb, \n", 'the column "label" has no label'),
        ("id,label,split\n007,a,train\nb,b,train\n7,c,test\n", 'line 4: class "c" .* has no training item'),
        ("id,label,split\n007,a,train\nb,b,tset\n", 'line 3, column "split": "tset" is not a split'),
        ("task,id,label\nt,007,a\n,b,b\n", 'line 3, column "task": a blank names no task'),
        ("who,label\nu981,a\nu982,b\n", "needs a header with id, or src and dst, or graph"),
        ("graph,label\n1,a\n2,b\n", "is a single graph"),
        ("id,label\n007,0.5\nb,1.5\n", "graphprompt compares classes"),
    ],
)
def test_bad_labels_are_refused_with_their_place_and_leave_nothing(cliques, tmp_path, text, message):
    with pytest.raises(distgp.InputError, match=message):
        tune(cliques, tmp_path, text)
    assert [file.name for file in tmp_path.iterdir()] == ["labels.csv"]


def test_unknown_ids_can_be_skipped(cliques, tmp_path, capsys):
    assert tune(cliques, tmp_path, "id,label\n007,a\nnobody,b\nb,b\n", skip_unknown=True).labelled[0] == 2
    assert "Skipped 1 rows" in capsys.readouterr().err


def test_prompts_predict_on_another_store_only_if_it_has_the_same_features(cliques, tmp_path):
    tune(cliques, tmp_path, "id,label\n007,a\nb,b\n")
    found = distgp.predict(tmp_path / "prompts", store=two_cliques(tmp_path / "other", list(range(10, 18))))
    assert found.sort_values("id").label.tolist() == list("aaaabbbb")
    wider = two_cliques(tmp_path / "wider", list(range(4)), width=3)
    with pytest.raises(distgp.InputError, match=r"wider: it has 3 features, but the prompts .* take 2"):
        distgp.predict(tmp_path / "prompts", store=wider)
    with pytest.raises(distgp.InputError, match="wider: it has 3 features, but the model takes 2"):
        distgp.embed(wider, model=cliques / "model")


def test_a_model_with_svd_transfers_to_other_features(cliques, tmp_path, capsys):
    model = distgp.pretrain(cliques / "store", out=tmp_path / "model", svd=4, steps=2, workers=1)
    wider = two_cliques(tmp_path / "wider", list(range(6)), width=9)
    distgp.tune(
        wider,
        model=model,
        labels=pd.DataFrame({"id": [0, 5], "label": [1, 2]}),
        out=tmp_path / "prompts",
        method="linear",
    )
    assert "Transferring" in capsys.readouterr().err
    assert distgp.predict(tmp_path / "prompts").sort_values("id").label.tolist() == [1, 1, 1, 2, 2, 2]


def test_prompts_follow_a_moved_folder_and_notice_a_changed_store(cliques, tmp_path):
    shutil.copytree(cliques, tmp_path / "here")
    tune(tmp_path / "here", tmp_path / "here", "id,label\n007,a\nb,b\n")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    shutil.rmtree(moved / "model")
    assert len(distgp.predict(moved / "prompts")) == 6
    shutil.rmtree(moved / "store")
    two_cliques(moved / "store", list(range(4)))
    with pytest.raises(distgp.InputError, match=r"has moved or changed. Name one with --store"):
        distgp.predict(moved / "prompts")


def test_a_failing_task_does_not_sink_the_rest(cliques, tmp_path, monkeypatch, capsys):
    fit = GraphPrompt.fit

    def fussy(tuner, tasks):
        if any(task.name == "bad" for task in tasks):
            raise distgp.TaskError("no luck")
        return fit(tuner, tasks)

    monkeypatch.setattr(GraphPrompt, "fit", fussy)
    scores = tune(cliques, tmp_path, "id,one,bad,two\n007,a,a,a\nb,b,b,b\n")
    assert scores.error.fillna("").tolist() == ["", "no luck", ""]
    assert 'task "bad" failed' in capsys.readouterr().err
    assert set(distgp.predict(tmp_path / "prompts").task) == {"one", "two"}


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        (lambda: bytearray(1 << 60), MemoryError),
        (lambda: torch.empty(1 << 50), RuntimeError),
        (out_of_memory, RuntimeError),
        (lambda: torch.ones(2) @ torch.ones(3), RuntimeError),
        (lambda: int("seven"), ValueError),
        (lambda: pd.concat([]), ValueError),
        (lambda: torch.linalg.cholesky(-torch.eye(2)), torch.linalg.LinAlgError),
        (lambda: None.weight, AttributeError),
        (lambda: {}["weight"], KeyError),
    ],
)
def test_a_bug_or_a_lack_of_memory_stops_the_run_and_commits_nothing(cliques, tmp_path, monkeypatch, bug, kind):
    fit = GraphPrompt.fit

    def buggy(tuner, tasks):
        if any(task.name == "bad" for task in tasks):
            bug()
        return fit(tuner, tasks)

    monkeypatch.setattr(GraphPrompt, "fit", buggy)
    with pytest.raises(kind) as raised:
        tune(cliques, tmp_path, "id,one,bad,two\n007,a,a,a\nb,b,b,b\n")
    assert "buggy" in [entry.name for entry in raised.traceback]
    assert not list(tmp_path.glob("prompts/**/*.safetensors"))


def test_finished_chunks_survive_an_interruption(small_store, small_model, tmp_path, monkeypatch):
    fit, calls = GraphPrompt.fit, []

    def counted(tuner, tasks):
        calls.append(tasks[0].name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return fit(tuner, tasks)

    monkeypatch.setattr(GraphPrompt, "CHUNK", 50)
    monkeypatch.setattr(GraphPrompt, "fit", counted)
    given = {
        "model": small_model,
        "out": tmp_path / "prompts",
        "method": "graphprompt",
        "shots": 5,
        "tasks": 8,
        "steps": 2,
    }
    with pytest.raises(KeyboardInterrupt):
        distgp.tune(small_store, **given)
    with pytest.raises(distgp.InputError, match="unfinished job with other settings"):
        distgp.tune(small_store, **given | {"shots": 4})
    assert distgp.tune(small_store, **given).task.tolist() == list(range(8))
    assert calls == [0, 2, 4, 4, 6]


def test_another_model_or_label_column_never_hits_an_old_cache(tmp_path):
    """The same paths each time, so a cache keyed by name would be caught."""
    side = np.arange(40) % 2
    nodes = pd.DataFrame({"id": range(40), "x": np.eye(2)[side].tolist(), "easy": side, "hard": np.arange(40) // 2 % 2})
    edges = pd.DataFrame({"src": range(38), "dst": range(2, 40)})
    store = distgp.shard(edges=edges, nodes=nodes, label=["easy", "hard"], out=tmp_path / "store", workers=1)
    embeddings = []
    for seed in (0, 1):
        model = distgp.pretrain(store, out=tmp_path / "model", method="dgi", steps=1, seed=seed, overwrite=True)
        embeddings.append(np.stack(distgp.embed(store, model=model).z))
    assert not np.allclose(*embeddings)
    given = {"model": model, "out": tmp_path / "prompts", "method": "graphprompt", "shots": 3, "overwrite": True}
    easy, hard = (distgp.tune(store, target=target, **given).accuracy.mean() for target in ("easy", "hard"))
    assert easy == 1 and hard < 0.6
