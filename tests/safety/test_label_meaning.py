"""A label's time is never dropped or invented, and amounts are not taken for classes."""

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp import InputError
from tests import shop
from tests.communities import COMMUNITY, IDS, tag
from tests.ingest.helpers import run_shard

TABLES = shop.tables()
CHURN = shop.churn(TABLES, [100, 150])


@pytest.fixture
def tune_shop(typed_shop, tmp_path):
    def tune(labels):
        labels.to_csv(tmp_path / "labels.csv", index=False)
        settings = {"labels": tmp_path / "labels.csv", "method": "baseline", "out": tmp_path / "prompts"}
        return distgp.tune(typed_shop[0], **settings, **shop.ALONE)

    return tune


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("snapshot_date", CHURN.time.dt.strftime("%Y%m%d")),
        ("cutoff_time", (CHURN.time - pd.Timestamp(0)) // pd.Timedelta(seconds=1)),
        ("event_ts", (CHURN.time - pd.Timestamp(0)) // pd.Timedelta(milliseconds=1)),
        ("month", CHURN.time),
        ("ds", CHURN.time.dt.strftime("%Y%m%d")),
        ("t", (CHURN.time - pd.Timestamp(0)) // pd.Timedelta(seconds=1)),
    ],
)
def test_a_time_is_found_under_other_names_and_as_a_number(tune_shop, name, written):
    pd.testing.assert_frame_equal(tune_shop(CHURN.drop(columns="time").assign(**{name: written})), tune_shop(CHURN))


@pytest.mark.parametrize("label", ["label", "churn"])
@pytest.mark.parametrize("written", ["%Y%m", "%b %Y", "%YQ2", "%Y-W%W", "%m/%Y", "Q2 %Y", "%Y"])
def test_labels_with_periods_in_place_of_times_are_refused(tune_shop, written, label):
    labels = CHURN.assign(period=CHURN.time.dt.strftime(written)).drop_duplicates("id")
    with pytest.raises(InputError, match='"period" may say when each label holds'):
        tune_shop(labels.drop(columns="time").rename(columns={"label": label}))


def test_so_are_labels_with_a_stores_steps_under_another_name(tmp_path):
    rows = pd.DataFrame({"src": range(40), "dst": np.arange(40) % 7, "step": np.arange(40) // 2})
    store = distgp.shard(edges=rows, time="step", out=tmp_path / "store", workers=1)
    labels = pd.DataFrame({"id": range(10), "round": 12, "label": np.arange(10) % 2})
    with pytest.raises(InputError, match='"round" may say when each label holds'):
        distgp.tune(store, labels=labels, method="baseline", out=tmp_path / "prompts", workers=1)


def test_the_time_from_which_a_row_exists_is_not_the_time_to_answer_at(typed_shop, tune_shop):
    customers = TABLES["customers"]
    expected = distgp.predict(typed_shop[2], items=customers[["id"]], task="churn")
    for items in (customers, customers.assign(renewed=customers.joined + 5 * shop.DAY)):
        pd.testing.assert_frame_equal(distgp.predict(typed_shop[2], items=items, task="churn"), expected)
    labels = customers[["id", "joined"]].assign(label=customers.age % 2)
    for name in ("joined", "start", "time", "last_seen"):
        with pytest.raises(InputError, match=f'"{name}".*"time"'):
            tune_shop(labels.rename(columns={"joined": name}))
    pd.testing.assert_frame_equal(tune_shop(CHURN.merge(customers[["id", "joined"]])), tune_shop(CHURN))


@pytest.mark.parametrize("time", ["9999-12-31", "2204-04-10"])
def test_a_label_with_a_placeholder_time_is_refused(tune_shop, time):
    labels = CHURN.astype({"time": str})
    labels.loc[2, "time"] = time
    with pytest.raises(InputError, match=f'line 4, column "time": "{time}" is so long after'):
        tune_shop(labels)


@pytest.mark.parametrize(("name", "cell"), [("time", "2024-03-01"), ("when", "2024-03-01"), ("cutoff", 17)])
def test_a_store_without_times_refuses_timed_labels(tune_communities, tmp_path, name, cell):
    with pytest.raises(InputError, match=f'"{name}" holds times, but the store has none.*--time'):
        tune_communities(labels=tag("a", 0).assign(**{name: cell}), out=tmp_path / "prompts")


def test_nor_does_it_answer_at_a_time(tune_communities, tmp_path):
    tune_communities(labels=tag("a", 0).assign(labelled_on="2024-03-01"), method="floor", out=tmp_path / "prompts")
    with pytest.raises(InputError, match="the store has none"):
        distgp.predict(tmp_path / "prompts", items=pd.DataFrame({"id": IDS[:3], "time": "2024-03-01"}))


def shard_labels(folder, labels, first_id=0, **settings):
    ids = first_id + np.arange(len(labels))
    tables = {
        "nodes": pd.DataFrame({"id": ids, "label": labels}),
        "edges": pd.DataFrame({"src": ids, "dst": ids[::-1]}),
    }
    return run_shard(folder, **tables, out=folder / "store", **settings).manifest.labels["node"][0]


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (RANDOM.normal(350, 100, 100).round(), None),
        (RANDOM.poisson(50, 500), None),
        (RANDOM.geometric(0.1, 400), None),
        (RANDOM.integers(-500, 500, 30), None),
        (RANDOM.integers(18, 70, 100), None),
        (np.arange(41), 41),
        (np.arange(1, 6).repeat([2, 5, 30, 60, 9]), 5),
        (RANDOM.choice(9000, 30, replace=False).repeat(5), 30),
        (np.array([200, 404, 500]), 3),
        (RANDOM.permutation(47)[:40].repeat(1 + 60 // np.arange(1, 41) ** 2), 40),
    ],
    ids=["visits", "counts", "tail", "signed", "ages", "numbered", "stars", "codes", "few codes", "rare classes"],
)
def test_whole_numbers_are_amounts_or_classes(tune_communities, tmp_path, labels, classes):
    table = pd.DataFrame({"id": IDS[: len(labels)], "label": labels.astype(int)})
    found = tune_communities(labels=table, method="floor", out=tmp_path / "prompts").classes[0]
    assert pd.isna(found) if classes is None else found == classes
    stored = shard_labels(tmp_path, labels.astype(int)).classes
    assert stored is None if classes is None else len(stored) == classes


def test_whole_numbers_that_could_be_either_need_the_flag(tune_communities, tmp_path):
    table = pd.DataFrame({"id": IDS[:6], "label": [110, 250, 320, 470, 580, 690]})
    settings = {"labels": table, "method": "floor", "out": tmp_path / "prompts"}
    with pytest.raises(InputError, match="--regression or --no-regression"):
        tune_communities(**settings)
    assert tune_communities(**settings, regression=False).classes[0] == 6
    with pytest.raises(InputError, match="--label-type number or --label-type class"):
        shard_labels(tmp_path, table.label)
    assert len(shard_labels(tmp_path, table.label, label_type="class").classes) == 6


@pytest.mark.parametrize(("label_type", "classes"), [("class", [1, 2, 110, 250, 320, 470, 580, 690]), ("number", None)])
def test_the_labels_of_an_append_have_the_type_of_the_stored_ones(tmp_path, label_type, classes):
    shard_labels(tmp_path, [1, 2], label_type=label_type)
    assert shard_labels(tmp_path, [110, 250, 320, 470, 580, 690], first_id=2, append=True).classes == classes


def test_a_store_gets_no_class_in_a_second_spelling_unasked(tmp_path):
    with pytest.raises(InputError, match='the classes "Gold" and "gold" differ only in case'):
        shard_labels(tmp_path, ["gold", "Gold"])
    shard_labels(tmp_path, ["gold", "tin"])
    with pytest.raises(InputError, match='the classes "gold" and "Gold" differ only in case'):
        shard_labels(tmp_path, ["Gold", "tin"], first_id=2, append=True)
    appended = shard_labels(tmp_path, ["Gold", "tin"], first_id=2, append=True, label_type="class")
    assert appended.classes == ["gold", "tin", "Gold"]


def test_values_stay_numbers_beside_text_classes(tune_communities, tmp_path):
    side = COMMUNITY.iloc[:40].to_numpy()
    labels = pd.DataFrame({"id": IDS[:40], "topic": np.array(list("wxyz"))[side], "change": side - 1.5})
    tune_communities(labels=labels, out=tmp_path / "prompts")
    alone = distgp.predict(tmp_path / "prompts", task="change")
    assert alone.label.dtype == float and np.abs(alone.label - (COMMUNITY[alone.id].to_numpy() - 1.5)).mean() < 0.5
    both = distgp.predict(tmp_path / "prompts")
    assert both.value[both.task == "change"].tolist() == alone.label.tolist()
    assert both.value[both.task == "topic"].isna().all()


def test_classes_that_are_spelled_in_two_ways_never_become_two_classes_unasked(tune_communities, tmp_path):
    def classes(labels, **settings):
        table = pd.DataFrame({"id": IDS[:4], "label": labels})
        return tune_communities(labels=table, method="floor", out=tmp_path / "prompts", **settings).classes[0]

    assert classes(["yes", "No", "Yes", "no"]) == 2
    with pytest.raises(InputError, match=r'row 3: the classes "gold" and "Gold" differ only in case'):
        classes(["gold", "tin", "Gold", "tin"])
    assert classes(["gold", "tin", "Gold", "tin"], regression=False) == 3


def test_events_that_are_dated_by_their_year_alone_are_not_visible_from_the_start(tmp_path):
    schema = shop.schema(TABLES)
    awards = pd.DataFrame({"customer": TABLES["customers"].id[:20], "season": [2024, 2025] * 10})
    schema["tables"]["awards"] = {"path": awards, "links": {"customer": "customers"}}
    with pytest.raises(InputError, match='table "awards": has years in "season", but no "time"'):
        distgp.shard(schema=schema, out=tmp_path / "store", workers=1)
    schema["tables"]["awards"]["types"] = {"season": "number"}
    assert distgp.info(distgp.shard(schema=schema, out=tmp_path / "store", workers=1))["nodes"] > 20
