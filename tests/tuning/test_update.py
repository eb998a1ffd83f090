"""`tune --update` refits the tasks that new labels touch, with the result of tuning afresh."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distgp
from distgp import InputError
from distgp.tuning.chunks import ChunkTuner
from tests import shop
from tests.communities import COMMUNITY, IDS, members, tag


def answers(prompts):
    found = distgp.predict(prompts, all_classes=True, workers=1)
    is_value = found.score.isna()
    found.loc[is_value, "score"] = found.label[is_value].astype("float32")
    found["label"] = found.label.astype(str).mask(is_value, "")
    return found.sort_values(["task", "id", "label"], ignore_index=True)


def check(tune, folder, first, second, whole, **flags):
    """Returns the updated prompts."""
    update = {"out": folder / "updated", "overwrite": False, "update": True}
    tune(labels=first, out=folder / "updated", **flags)
    scores = tune(labels=second, **update).sort_values("task", ignore_index=True)
    expected = tune(labels=whole, out=folder / "afresh", **flags).sort_values("task", ignore_index=True)
    pd.testing.assert_frame_equal(scores, expected, check_like=True, atol=1e-5)
    pd.testing.assert_frame_equal(answers(folder / "updated"), answers(folder / "afresh"), atol=1e-5)
    return folder / "updated"


def replaced(first, second, keys=("task", "id")):
    return pd.concat([first, second]).drop_duplicates(list(keys), keep="last").reset_index(drop=True)


ROWS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 39), st.integers(0, 2)), min_size=1, max_size=6)


@settings(max_examples=6)
@given(ROWS)
def test_new_rows_corrections_classes_and_tasks(tune_communities, tmp_path, rows):
    first = pd.concat([tag("a", 0, 4), pd.DataFrame({"task": "b", "id": members(1, 4), "label": 1})])
    second = pd.DataFrame([(task, IDS[node], label) for task, node, label in rows], columns=first.columns)
    second = second.drop_duplicates(["task", "id"], ignore_index=True)
    check(tune_communities, tmp_path, first, second, replaced(first, second), prevalence=0.2)


def test_values_words_test_rows_and_another_method(tune_communities, tmp_path):
    split = ["train"] * 16 + ["test"] * 24
    first = pd.DataFrame({"id": IDS[:40], "size": np.arange(40) % 4 + 0.5, "side": list("abcd") * 10, "split": split})
    first.to_csv(tmp_path / "first.csv", index=False)
    (tmp_path / "second.csv").write_text(f"task,id,label\nsize,{IDS[50]},3\nside,{IDS[51]},7\nside,{IDS[30]},a\n")
    whole = first.melt(["id", "split"], var_name="task", value_name="label")
    second = pd.read_csv(tmp_path / "second.csv").assign(split=["train", "train", "test"])
    replaced(whole, second).to_csv(tmp_path / "whole.csv", index=False)
    files = [tmp_path / f"{name}.csv" for name in ("first", "second", "whole")]
    check(tune_communities, tmp_path, *files, method="linear")


def test_several_labels_an_item(tune_communities, tmp_path):
    tags = np.array(["chess", "jazz;golf", "golf", "film"])
    first = pd.DataFrame({"id": IDS[:24], "label": tags[COMMUNITY.iloc[:24]]})
    second = pd.DataFrame({"id": [IDS[0], *IDS[30:33]], "label": ["film", "chess;opera", "opera", "golf"]})
    prompts = check(tune_communities, tmp_path, first, second, replaced(first, second, ["id"]), multi_label=True)
    asked = distgp.suggest(
        *tune_communities.args, model=tune_communities.keywords["model"], prompts=prompts, task="jazz", count=2
    )
    scores = tune_communities(labels=asked.assign(label=["yes", "0"]), out=prompts, overwrite=False, update=True)
    assert scores.set_index("task").labelled.to_dict() == {"chess": 27, "film": 27, "golf": 27, "jazz": 29, "opera": 27}


def test_timed_labels_of_linked_tables(typed_shop, tmp_path):
    def tune(**settings):
        return distgp.tune(typed_shop[0], model=typed_shop[1], **shop.ALONE | settings)

    first, second = (shop.churn(shop.tables(), days) for days in ([50, 100], [150]))
    check(tune, tmp_path, first, second, pd.concat([first, second]))
    with pytest.raises(InputError, match="labels had times"):
        tune(labels=second.drop(columns="time"), out=tmp_path / "updated", overwrite=False, update=True)


def test_a_task_about_a_further_table(typed_shop, tmp_path):
    def tune(**settings):
        return distgp.tune(typed_shop[0], model=typed_shop[1], **shop.ALONE | settings)

    tables = shop.tables()
    first = pd.DataFrame({"task": "plan", "id": tables["customers"].id, "label": tables["customers"].plan})[:20]
    second = pd.DataFrame({"task": "dear", "id": tables["products"].sku, "label": tables["products"].price > 25})
    both = [first.assign(kind="customers"), second.astype(str).assign(kind="products")]
    check(tune, tmp_path, *both, pd.concat(both))


@pytest.fixture(scope="module")
def three_tasks(tune_communities, tmp_path_factory):
    out = tmp_path_factory.mktemp("update") / "prompts"
    tune_communities(labels=pd.concat([tag(name, number) for number, name in enumerate("abc")]), out=out)
    return out


@pytest.fixture
def update(tune_communities, three_tasks, tmp_path):
    out = shutil.copytree(three_tasks, tmp_path / "prompts")
    return lambda labels, store=tune_communities.args[0], **more: distgp.tune(
        store, labels=labels, out=out, update=True, workers=1, **more
    )


def test_only_the_tasks_that_change_are_refitted(update, tmp_path, monkeypatch):
    fitted = []
    tune = ChunkTuner._tune
    monkeypatch.setattr(
        ChunkTuner, "_tune", lambda *given: fitted.extend(task.name for task in given[1]) or tune(*given)
    )
    labels = pd.concat([tag("a", 0), tag("b", 1, 11)])
    assert update(labels).labelled.tolist() == [20, 22, 20] and fitted == ["b"]
    assert update(labels).task.tolist() == list("abc") and fitted == ["b"]
    assert update(labels, prevalence=pd.DataFrame({"task": ["a"], "prevalence": [0.3]})).prevalence[0] == 0.3
    assert update(tag("a", 0, 12)).prevalence[0] == 0.3 and fitted == list("baa")
    assert len(list(Path(tmp_path, "prompts/chunks").iterdir())) == 2


def test_a_default_that_is_given_must_be_the_prompts_own_too(tune_communities, tmp_path):
    tune_communities(labels=tag("a", 0), method="floor", seed=5, out=tmp_path / "prompts")
    update = {"labels": tag("a", 0, 11), "out": tmp_path / "prompts", "update": True, "overwrite": False}
    for name, value in {"seed": 0, "method": "auto"}.items():
        with pytest.raises(InputError, match=f"another --{name}"):
            tune_communities(**update, **{name: value})
    assert tune_communities(**update).labelled[0] == 22


def test_a_new_prevalence_holds_for_all_tasks_and_for_later_ones(update):
    assert update(tag("a", 0), prevalence=0.1).prevalence.tolist() == [0.1] * 3
    assert update(tag("d", 3)).prevalence.tolist() == [0.1] * 4


def test_a_refused_update_changes_nothing(update, tmp_path, small_store, small_model):
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    labels = tag("a", 0, 11)
    for given_labels, more, message in [
        (labels, {"store": small_store}, "another store"),
        (labels, {"model": small_model}, "another --model"),
        (labels, {"method": "linear"}, "another --method"),
        (labels, {"seed": 3}, "another --seed"),
        (labels, {"unlabelled": False}, "another --set"),
        (labels.assign(id="nobody"), {}, '"nobody" is not in the store'),
        (labels.assign(split="test"), {}, 'task "a" trains on 0 classes'),
        (None, {}, "needs the new or corrected labels"),
    ]:
        with pytest.raises(InputError, match=message):
            update(given_labels, **more)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_prompts_without_labels_cannot_be_updated(small_store, tmp_path):
    labels = pd.DataFrame({"id": [0, 1], "label": [0, 1]})
    with pytest.raises(InputError, match="no prompts here to update"):
        distgp.tune(small_store, labels=labels, out=tmp_path / "prompts", update=True)
    distgp.tune(small_store, method="floor", shots=1, tasks=1, out=tmp_path / "prompts", workers=1)
    with pytest.raises(InputError, match="were not tuned on --labels"):
        distgp.tune(small_store, labels=labels, out=tmp_path / "prompts", update=True)
