"""An answer at a time rests on the rows up to then, and on nothing later."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import distgp
from distgp.errors import InputError
from distgp.nn.model import Model
from tests import shop
from tests.shop import ALONE, CUTOFF, DAY, START

TABLES = shop.tables()


def with_other_future(time, seed, deletes):
    """Every row after that time is deleted or changed, further ones join them, and all are in another order."""
    rng = np.random.default_rng(seed)
    customers = TABLES["customers"]
    orders = TABLES["orders"]
    if deletes:
        customers = customers[customers.joined <= time]
        orders = orders[orders.placed <= time]
    else:
        later = customers[customers.joined > time].assign(age=999, plan="gold")
        customers = pd.concat([customers[customers.joined <= time], later, later.assign(id=later.id + "b")])
        count = 2 * (orders.placed > time).sum()
        made_up = {
            "customer": rng.choice(customers.id, count),
            "sku": rng.choice(TABLES["products"].sku[:3], count),
            "placed": time + pd.to_timedelta(rng.integers(1, 10**7, count), "s"),
            "amount": rng.integers(100, 10_000, count),
            "delivery": rng.choice(["lost", "late"], count),
        }
        orders = pd.concat([orders[orders.placed <= time], pd.DataFrame(made_up)])
    changed = {**TABLES, "customers": customers, "orders": orders}
    return {name: table.sample(frac=1, random_state=rng, ignore_index=True) for name, table in changed.items()}


def source(form, tables):
    return {"schema": shop.schema(tables)} if form == "typed" else {"edges": shop.edges(tables), "time": "placed"}


def answers(prompts, items, **settings):
    found = distgp.predict(prompts, items=items, all_classes=True, **{"workers": 1} | settings)
    return found.sort_values(["task", "id", "time"], kind="stable", ignore_index=True)


@pytest.mark.parametrize("form", ["typed", "timed"])
@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_no_answer_moves_with_what_comes_after_it(request, tmp_path, form, placement):
    store, _, prompts = request.getfixturevalue(f"{form}_shop")
    if placement == "sharded":
        request.getfixturevalue("ray_executor")

    @settings(max_examples=6 if placement == "local" else 2)
    @given(st.integers(30, shop.DAYS - 40), st.integers(0, 99))
    def check(day, seed):
        time = START + day * DAY
        items = shop.churn(TABLES, [day - 20, day])[["id", "time"]]
        tables = with_other_future(time, seed, deletes=seed % 2)
        other = distgp.shard(out=tmp_path / "other", like=store, parts=3, **source(form, tables), **ALONE)
        expected = answers(prompts, items)
        pd.testing.assert_frame_equal(answers(prompts, items, store=other, placement=placement), expected)
        later = items.assign(time=time + 30 * DAY).drop_duplicates()
        assert not answers(prompts, later, store=other).equals(answers(prompts, later))

    check()


@pytest.mark.parametrize("form", ["typed", "timed"])
def test_nor_does_a_model_or_a_prompt_learn_from_it(request, tmp_path, form):
    _, model, prompts = request.getfixturevalue(f"{form}_shop")
    _, other_model, other_prompts = shop.build(tmp_path, TABLES, **source(form, with_other_future(CUTOFF, 1, False)))
    assert Model.load(other_model).record.fingerprint == Model.load(model).record.fingerprint
    items = shop.churn(TABLES, [200])[["id", "time"]]
    pd.testing.assert_frame_equal(answers(other_prompts, items), answers(prompts, items))


def test_later_churn_is_foreseen_from_the_orders_columns(typed_shop, timed_shop):
    later = shop.churn(TABLES, [200, 225, 250])
    found = {}
    for name, (_, _, prompts) in {"typed": typed_shop, "timed": timed_shop}.items():
        scores = later.merge(
            distgp.predict(prompts, items=later[["id", "time"]], task="churn", label=1), on=["id", "time"]
        )
        found[name] = roc_auc_score(scores.label_x, scores.score)
    assert found["typed"] > 0.97 > found["timed"] > 0.6


def test_scores_come_from_the_later_labels(typed_shop, tmp_path):
    """Those say the opposite of the earlier ones, so a fair score is below chance."""
    store, model, _ = typed_shop
    labels = shop.churn(TABLES, range(25, 251, 25))
    labels["label"] = labels.label.where(labels.time <= CUTOFF, 1 - labels.label)
    assert distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", workers=1).auroc[0] < 0.1


def test_items_without_times_are_answered_as_of_now(typed_shop):
    found = distgp.predict(typed_shop[2], task="churn", label=1)
    assert set(shop.churn(TABLES, [shop.DAYS]).id) <= set(found.id)
    assert set(found.time) == {TABLES["orders"].placed.max()} and set(found.kind) == {"customers"}
    best = distgp.predict(typed_shop[2], task="churn", label=1, top=5)
    assert best.score.tolist() == pytest.approx(found.score.nlargest(5).tolist(), abs=1e-6)


def test_timed_pairs(timed_shop, tmp_path):
    """Whether the pair has been linked by then."""
    store, model, _ = timed_shop
    first = shop.edges(TABLES).groupby(["src", "dst"]).placed.min().reset_index().sample(150, random_state=0)
    shifted = [first.assign(time=first.placed + days * DAY, label=int(days > 0)) for days in (-2, 2)]
    labels = pd.concat(shifted).drop(columns="placed")
    assert distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", workers=1).accuracy[0] > 0.95
    found = distgp.predict(tmp_path / "prompts", items=labels.drop(columns="label"))
    assert (found.label.to_numpy() == labels.label.to_numpy()).mean() > 0.95


def test_a_prevalence_holds_for_timed_labels(typed_shop, tmp_path):
    """All customers who were active at those times are labelled, so they are the population."""
    store, model, _ = typed_shop
    labels = shop.churn(TABLES, [100, 150])
    means = []
    for share in (0.05, 0.6):
        distgp.tune(store, model=model, labels=labels, prevalence=share, out=tmp_path / "prompts", **ALONE)
        means.append(distgp.predict(tmp_path / "prompts", items=labels[["id", "time"]], label=1).score.mean())
    assert means == pytest.approx([0.05, 0.6], abs=0.01)


def test_later_links_are_scored(tmp_path):
    edges = shop.edges(TABLES)
    timing = {"time": "placed", "hold_out_after": CUTOFF, "kinds": "customer,product"}
    store = distgp.shard(edges=edges, out=tmp_path / "store", **timing, **ALONE)
    assert distgp.tune(store, links=True, out=tmp_path / "prompts", workers=1).recall_10[0] > 0.5
    found = distgp.predict(tmp_path / "prompts", top=2)
    assert len(found) > 200 and found.merge(edges[edges.placed <= CUTOFF]).empty


def test_what_knows_no_time_refuses_it(timed_shop, tmp_path):
    store, model, _ = timed_shop
    labels = shop.churn(TABLES, [100, 150])
    plain = distgp.pretrain(store, out=tmp_path / "plain", method="dgi", steps=0, structure="off", workers=1)
    out = {"out": tmp_path / "out", "workers": 1}
    for method in ("graphprompt", "all-in-one", "gft", "gpf", "gppt", "linear", "finetune", "auto"):
        with pytest.raises(InputError, match="cannot use times"):
            distgp.tune(store, model=plain, labels=labels, method=method, **out)
    for method in ("auto", "all-in-one"):
        with pytest.raises(InputError, match="cannot use times"):
            distgp.meta(store, model=plain, labels=labels, method=method, **out)
    with pytest.raises(InputError, match="cannot use times"):
        distgp.suggest(store, model=model, prompts=timed_shop[2], count=5)
    with pytest.raises(InputError, match="only the default method knows time"):
        distgp.pretrain(store, method="dgi", until=CUTOFF, **out)
    with pytest.raises(InputError, match="needs an encoder of plain graphs"):
        distgp.tune(store, model=model, labels=labels.drop(columns="time").drop_duplicates("id"), method="gft", **out)
    distgp.tune(store, model=plain, labels=labels.drop(columns="time").drop_duplicates("id"), method="linear", **out)
    with pytest.raises(InputError, match="cannot use times"):
        distgp.predict(out["out"], items=labels[["id", "time"]])


def test_a_label_from_before_its_item_is_named(typed_shop, tmp_path):
    store, model, _ = typed_shop
    labels = shop.churn(TABLES, [150])
    labels.loc[3, "time"] = START - DAY
    labels.to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(
        InputError, match=f'labels.csv line 5.*"time".* before row "{labels.id[3]}" of table "customers"'
    ):
        distgp.tune(store, model=model, labels=tmp_path / "labels.csv", out=tmp_path / "prompts")


def test_scores_are_those_of_a_model_that_knows_nothing_later(typed_shop, tmp_path):
    """The first scored time is day 150. Pretraining on all rows, or on others after it, gives the same scores."""
    labels = shop.churn(TABLES, range(50, 151, 25))
    time = START + 150 * DAY
    other = distgp.shard(out=tmp_path / "other", **source("typed", with_other_future(time, 1, False)), **ALONE)
    found = []
    for store, until in ((typed_shop[0], time), (typed_shop[0], None), (other, None)):
        model = distgp.pretrain(store, out=tmp_path / "model", until=until, **shop.QUICK, **ALONE)
        scores = distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", **ALONE)
        found.append((scores, answers(tmp_path / "prompts", labels[["id", "time"]])))
    for scores, answered in found[1:]:
        pd.testing.assert_frame_equal(scores, found[0][0])
        pd.testing.assert_frame_equal(answered, found[0][1])


def test_a_split_that_mixes_the_times_is_scored_on_its_latest_rows(typed_shop, tmp_path):
    """The latest labels say the opposite of the earlier ones. A trial that had learned from them would score high."""
    labels = shop.churn(TABLES, range(25, 251, 25))
    labels["label"] = labels.label.where(labels.time < labels.time.max(), 1 - labels.label)
    labels["split"] = np.resize(["train", "test"], len(labels))
    assert distgp.tune(typed_shop[0], model=typed_shop[1], labels=labels, out=tmp_path / "p", workers=1).auroc[0] < 0.1


def test_only_another_method_or_encoder_makes_a_model_ignore_time(typed_shop, tmp_path):
    settings = {"out": tmp_path / "model", "examples": 256, "batch_size": 128, **ALONE}
    described = distgp.info(distgp.pretrain(typed_shop[0], epochs=2, keep="last", **settings))
    assert described["encoder"]["encoder"] == "relational" and described["schedule"]["steps"] == 4
    for name, value in {"keep": "best", "layers": 3, "svd": 8, "inputs": "raw", "preset": "walks"}.items():
        with pytest.raises(InputError, match=f'"{name}" does not apply.*--encoder gcn'):
            distgp.pretrain(typed_shop[0], out=tmp_path / "other", workers=1, **{name: value})
