"""The representation that `pretrain` saves: what reads it, what an append does to it, and how it survives accidents."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression

import distgp
from distgp.representation import saving
from tests.graphs import open_graph
from tests.models import unsaved

NODES = 3000
#: The last hundredth of the nodes is appended later.
OLD = 2970
CLASSES = np.arange(NODES) % 5
LABELS = pd.DataFrame({"id": range(40), "label": CLASSES[:40]})
ALONE = {"workers": 1, "overwrite": True}
QUICK = {"steps": 5, "structure": 16, **ALONE}
TUNERS = ["auto", "graphprompt", "linear", "floor"]


def tables():
    random = np.random.default_rng(0)
    src, dst = random.integers(0, NODES, (2, 12 * NODES))
    dst = np.where(random.random(len(src)) < 0.4, dst // 5 * 5 + CLASSES[src], dst)
    x = random.normal(size=(NODES, 80)) + 0.25 * random.normal(size=(5, 80))[CLASSES]
    return pd.DataFrame({"src": src, "dst": dst}), pd.DataFrame({"id": range(NODES), "x": list(x.astype("f4"))})


EDGES, NODE_TABLE = tables()
IS_OLD = EDGES.max(axis=1) < OLD


@pytest.fixture(scope="module", autouse=True)
def as_on_a_large_graph():
    """On a large graph, propagating a few labels does not pay, and each step of propagation is a pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distgp.tuning.propagation.MAX_VALUES", 1)
        patch.setattr("distgp.ops.pagerank.IN_MEMORY_EDGES", 0)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory, as_on_a_large_graph):
    folder = tmp_path_factory.mktemp("representation")
    store = distgp.shard(edges=EDGES[IS_OLD], nodes=NODE_TABLE[:OLD], out=folder / "store", parts=3, **ALONE)
    model = distgp.pretrain(store, out=folder / "model", **QUICK)
    distgp.tune(store, model=model, labels=LABELS, out=folder / "prompts", **ALONE)
    return folder


@pytest.fixture
def copy(folder, tmp_path):
    """The store, the model and the prompts, moved together to another place and cut off from the first."""
    moved = Path(shutil.copytree(folder, tmp_path / "copy"))
    hidden = folder.rename(tmp_path / "hidden")
    yield moved
    hidden.rename(folder)


@pytest.fixture
def passes(folder, tmp_path, monkeypatch):
    """Empties the cache, and counts the edges that are read from then on, in passes over all of them."""
    graph = open_graph(folder / "store")
    kind, read = type(graph.topology), []

    def counting(method):
        def counted(*arguments):
            found = method(*arguments)
            read.append(len(found.col))
            return found

        return counted

    for name in ("span", "sample"):
        monkeypatch.setattr(kind, name, counting(getattr(kind, name)))
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    return lambda: sum(read) / graph.manifest.edges


def answers(prompts, **settings):
    return distgp.predict(prompts, **settings).sort_values("id", ignore_index=True)


def rows(store, model, **settings):
    return np.stack(distgp.embed(store, model=model, representation=True, **settings).sort_values("id").representation)


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def views_of(model):
    (views,) = model.glob("representation/*/views")
    return views


def test_it_is_saved_in_sixteen_bits_in_files_that_match_the_stores_parts(folder):
    record = json.loads((views_of(folder / "model") / "array.json").read_text())
    parts = [pq.read_table(views_of(folder / "model") / f"part-{part}.parquet") for part in range(3)]
    stored = [pq.read_metadata(file).num_rows for file in sorted((folder / "store/nodes").glob("*.parquet"))]
    assert [len(part) for part in parts] == stored
    assert np.frombuffer(parts[0]["row"][0].as_py(), np.float16).shape == (record["width"],)


def test_prompts_hold_no_copy_of_it(folder):
    assert not list((folder / "prompts").rglob("representation"))
    assert size(folder / "prompts") < size(folder / "model/representation") / 4


@pytest.mark.parametrize("method", TUNERS)
def test_no_command_after_pretraining_passes_over_the_edges(folder, tmp_path, passes, method):
    model = folder / "model"
    if method in ("graphprompt", "linear"):
        model = distgp.pretrain(folder / "store", out=tmp_path / "model", method="graphprompt", **QUICK)
        shutil.rmtree(tmp_path / "cache")
    before = passes()
    distgp.tune(folder / "store", model=model, labels=LABELS, method=method, out=tmp_path / "prompts", **ALONE)
    found = answers(tmp_path / "prompts", workers=1)
    served = distgp.Predictor(tmp_path / "prompts").predict([{"id": 7}])
    distgp.suggest(folder / "store", model=model, prompts=tmp_path / "prompts", count=5, workers=1)
    assert passes() == before
    assert (found.label == CLASSES[:OLD]).mean() > 0.8 and served.label[0] == found.label[7]


def test_without_it_they_would(folder, tmp_path, passes):
    distgp.tune(folder / "store", model=unsaved(folder / "model", tmp_path), labels=LABELS, out=tmp_path / "p", **ALONE)
    assert passes() > 5


def test_a_few_predictions_leave_no_array_in_the_cache(folder, tmp_path, passes):
    items = pd.DataFrame({"id": [5, 2000]})
    few = answers(folder / "prompts", items=items, workers=1)
    assert size(tmp_path / "cache") < 20 * NODES
    assert_frame_equal(few, answers(folder / "prompts", workers=1).merge(items), atol=1e-5)


def test_the_export_is_enough_for_a_classifier_of_ones_own(folder):
    exported = rows(folder / "store", folder / "model", workers=1)
    features = np.stack(NODE_TABLE.x[:OLD])
    scores = [LogisticRegression().fit(x[:40], CLASSES[:40]).score(x, CLASSES[:OLD]) for x in (exported, features)]
    assert scores[0] > 0.9 > 0.75 > scores[1]
    assert "representation" not in distgp.embed(folder / "store", model=folder / "model", workers=1)


def test_a_collection_exports_its_graphs_vectors(collection_store, collection_model):
    found = distgp.embed(collection_store, model=collection_model, representation=True, workers=1)
    assert len(found) == distgp.info(collection_store)["graphs"] and np.stack(found.representation).std(0).max() > 0


def test_shards_on_two_workers_save_and_read_what_one_does(folder, tmp_path, ray_executor):
    sharded = {"workers": 2, "placement": "sharded"}
    settings = QUICK | {"steps": 0}
    one = distgp.pretrain(folder / "store", out=tmp_path / "one", **settings)
    two = distgp.pretrain(folder / "store", out=tmp_path / "two", **settings | sharded)
    ours, theirs = rows(folder / "store", one, workers=1)[:200], rows(folder / "store", two, **sharded)[:200]
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=0.03)


def test_after_an_append_only_nearby_rows_are_computed_and_they_agree_with_the_whole_graphs(passes, copy, tmp_path):
    saved = {file: file.read_bytes() for file in (copy / "model").rglob("*") if file.is_file()}
    server = distgp.Predictor(copy / "prompts")
    distgp.shard(edges=EDGES[~IS_OLD], nodes=NODE_TABLE[OLD:], out=copy / "store", append=True, workers=1)
    updated = answers(copy / "prompts", workers=1)
    near = passes()
    assert server.refresh()
    assert server.predict([{"id": NODES - 1}]).score[0] == pytest.approx(updated.score[NODES - 1], abs=1e-4)
    assert saved == {file: file.read_bytes() for file in saved}

    (copy / "model").rename(tmp_path / "gone")
    whole = answers(copy / "prompts", workers=1)
    assert near < (passes() - near) / 8
    for nodes in (slice(OLD), slice(OLD, None)):
        assert (updated.label == whole.label)[nodes].mean() > 0.99
        assert (updated.score - whole.score)[nodes].abs().mean() < 0.01
    assert (updated.label == CLASSES)[OLD:].mean() > 0.9


@pytest.mark.parametrize("change", ["weights moved", "edges returned"])
def test_rows_are_updated_even_if_an_append_leaves_the_sum_of_their_edges_alone(tmp_path, change):
    """Ten nodes first hear from class 0 or from nobody, and then from class 1."""
    links = [(5 * j + of, v, of) for v in range(OLD, OLD + 10) for j in range(v % 99, 500, 99) for of in (0, 1)]
    moved = pd.DataFrame(links, columns=["src", "dst", "of"])
    edges = EDGES[IS_OLD].assign(weight=1.0)
    if change == "weights moved":
        before, after = (moved[["src", "dst"]].assign(weight=np.where(moved.of == c, 1, 0.01)) for c in (0, 1))
    else:
        after = moved.query("of == 1")[["src", "dst"]].assign(weight=0.01)
        before = after.rename(columns={"src": "dst", "dst": "src"}).assign(weight=1.0)
    nodes = NODE_TABLE[: OLD + 10]
    settings = {"directed": change == "edges returned", "overlap": "replace", "out": tmp_path / "store"}
    store = distgp.shard(edges=pd.concat([edges, before]), nodes=nodes, **settings, **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphprompt", **QUICK)
    earlier = np.stack(distgp.embed(store, model=model).z)[OLD:]
    distgp.shard(edges=after, out=store, append=True, workers=1)
    updated, whole = (np.stack(distgp.embed(store, model=one).z)[OLD:] for one in (model, unsaved(model, tmp_path)))
    assert np.linalg.norm(updated - whole) < 0.25 * np.linalg.norm(earlier - whole)


def test_new_structure_vectors_are_never_mixed_with_rows_from_the_old_ones(passes, copy, tmp_path, monkeypatch):
    distgp.tune(copy / "store", model=copy / "model", labels=LABELS, method="linear", out=copy / "linear", **ALONE)
    distgp.shard(edges=EDGES[~IS_OLD], nodes=NODE_TABLE[OLD:], out=copy / "store", append=True, workers=1)
    distgp.tune(copy / "store", model=copy / "linear/model", labels=LABELS, out=copy / "second", **ALONE)
    assert list((copy / "second").rglob("representation.json"))
    found = answers(copy / "prompts", workers=1)
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "other cache"))
    assert_frame_equal(found, answers(copy / "prompts", workers=1))


@pytest.mark.parametrize("columns", [4, 40])
@pytest.mark.parametrize("method", ["floor", "graphprompt"])
def test_a_large_column_that_all_nodes_share_is_not_lost_to_rounding(tmp_path, columns, method):
    x = np.column_stack([np.stack(NODE_TABLE.x)[:, :columns] + 2 * np.eye(5, columns)[CLASSES], np.full(NODES, 2020)])
    store = distgp.shard(edges=EDGES, nodes=NODE_TABLE.assign(x=list(x)), out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphprompt", **QUICK)
    distgp.tune(store, model=model, labels=LABELS, method=method, out=tmp_path / "prompts", **ALONE)
    assert (answers(tmp_path / "prompts", workers=1).label == CLASSES).mean() > 0.85


def test_prompts_answer_alike_once_their_model_is_replaced_or_gone(copy, capsys):
    expected = answers(copy / "prompts", workers=1)
    assert "derives its rows again" not in capsys.readouterr().err
    distgp.pretrain(copy / "store", out=copy / "model", seed=1, **QUICK)
    assert_frame_equal(answers(copy / "prompts", workers=1), expected, atol=0.01)
    assert "derives its rows again" in capsys.readouterr().err
    shutil.rmtree(copy / "model")
    assert_frame_equal(answers(copy / "prompts", workers=1), expected, atol=0.01)


def test_updated_prompts_still_read_it(passes, copy):
    more = pd.DataFrame({"id": range(60), "label": CLASSES[:60]})
    distgp.tune(copy / "store", model=copy / "model", labels=more, out=copy / "prompts", update=True, workers=1)
    assert (answers(copy / "prompts", workers=1).label == CLASSES[:OLD]).mean() > 0.9
    assert passes() == 0 and not list((copy / "prompts").rglob("representation"))


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped", "deleted"])
def test_a_damaged_file_is_named_and_never_answered_from(passes, copy, damage):
    file = views_of(copy / "model") / "part-1.parquet"
    content = file.read_bytes()
    file.unlink()
    if damage != "deleted":
        other = (file.parent / "part-0.parquet").read_bytes()
        flipped = content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]
        file.write_bytes({"flipped": flipped, "cut": content[:-100], "swapped": other}[damage])
    with pytest.raises(distgp.InputError, match=r"part-1\.parquet"):
        distgp.predict(copy / "prompts", workers=1)


def test_an_interrupted_run_keeps_the_arrays_that_it_has_saved(folder, tmp_path, monkeypatch):
    written, write = [], saving.save_array

    def interrupted(graph, target, *arguments):
        written.append(target.name)
        if written.count("views") == 1 and target.name == "views":
            raise KeyboardInterrupt
        return write(graph, target, *arguments)

    monkeypatch.setattr(saving, "save_array", interrupted)
    settings = QUICK | {"out": tmp_path / "model", "overwrite": False}
    with pytest.raises(KeyboardInterrupt):
        distgp.pretrain(folder / "store", **settings)
    first = len(written)
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    resumed = distgp.pretrain(folder / "store", **settings)
    assert "neighbourhood" in written[:first] and written[first] == "views"
    np.testing.assert_allclose(rows(folder / "store", resumed), rows(folder / "store", folder / "model"), atol=1e-3)
