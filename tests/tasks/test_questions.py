"""Labels that are built from a store's own history, against pandas."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import distgp
from distgp.errors import InputError
from tests import shop

CHURN = {
    "for": "customers",
    "where": {"count": "orders", "last": "25d", "above": 0},
    "predict": {"count": "orders", "next": "25d", "equals": 0},
}


@pytest.fixture(scope="module")
def tables():
    found = shop.tables(40)
    orders = found["orders"]
    orders["amount"] = orders.amount.mask(orders.index % 7 == 0)
    found["products"]["brand"] = ["Acme", "Bolt", "Core"] * 4
    return found


@pytest.fixture(scope="module")
def store(tables, tmp_path_factory):
    return distgp.shard(schema=shop.schema(tables), out=tmp_path_factory.mktemp("shop") / "store", parts=2, workers=1)


def labels_of(store, question, out=None):
    out = out or f"{store}-prompts"
    distgp.tune(store, method="floor", questions={"q": question}, out=out, **shop.ALONE)
    return pd.read_parquet(f"{out}/labels.parquet")


def as_dict(labels):
    return {(row.task, row.id, pd.Timestamp(row.time).tz_localize(None)): row.label for row in labels.itertuples()}


def measured(rows, measure, time, customers):
    """One measure for each customer, with NaN where it is undefined."""
    length = pd.Timedelta((measure.get("next") or measure["last"]).upper())
    start = time if "next" in measure else time - length
    amounts = rows[(rows.placed > start) & (rows.placed <= start + length)].groupby("customer").amount
    (function,) = measure.keys() & {"count", "sum", "mean", "min", "max"}
    found = amounts.agg("size" if measure[function] == "orders" else function).reindex(customers).astype(float)
    found = found.fillna(0) if function in ("count", "sum") else found
    for key, compare in {"above": found.gt, "below": found.lt, "equals": found.eq}.items():
        if key in measure:
            return compare(measure[key]).astype(float).mask(found.isna())
    return np.log1p(found) if measure.get("log") else found


def reference(tables, question):
    orders, customers = tables["orders"].merge(tables["products"]), tables["customers"]
    each = question.get("each")
    groups = {f"q/{value}": rows for value, rows in orders.groupby(each.split(".")[1])} if each else {"q": orders}
    window = pd.Timedelta(question["predict"]["next"].upper())
    found = {task: {} for task in groups}
    for time in pd.date_range(orders.placed.max() - window, orders.placed.min(), freq=-window):
        asked = customers.id[customers.joined <= time]
        if "where" in question:
            asked = asked[(measured(orders, question["where"], time, asked) == 1).to_numpy()]
        for task, rows in groups.items():
            labels = measured(rows, question["predict"], time, asked).dropna()
            found[task] |= {(task, name, time): label for name, label in labels.items()}
    return {key: label for own in found.values() if len(set(own.values())) > 1 for key, label in own.items()}


def measures(window, endings):
    functions = [{"count": "orders"}, *({name: "orders.amount"} for name in ("count", "sum", "mean", "min", "max"))]
    parts = st.tuples(st.sampled_from(functions), st.integers(15, 70), endings)
    return parts.map(lambda part: part[0] | {window: f"{part[1]}d"} | part[2])


COMPARISONS = st.builds(
    lambda key, bound: {key: bound}, st.sampled_from(["above", "below", "equals"]), st.integers(1, 4)
)
QUESTIONS = st.fixed_dictionaries(
    {"for": st.just("customers"), "predict": measures("next", COMPARISONS | st.sampled_from([{}, {"log": True}]))},
    optional={
        "where": measures("last", COMPARISONS),
        "each": st.sampled_from(["orders.delivery", "orders.sku", "products.brand"]),
    },
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(QUESTIONS)
def test_labels_equal_those_of_pandas(tables, store, question):
    expected = reference(tables, question)
    assume(expected)
    assert as_dict(labels_of(store, question)) == pytest.approx(expected)


def test_the_latest_labels_are_scored_and_can_be_given_back(store, tmp_path):
    labels = labels_of(store, CHURN, tmp_path / "asked")
    assert labels.time[labels.split == "train"].max() < labels.time[labels.split == "test"].min()
    again = distgp.tune(store, method="floor", labels=labels, out=tmp_path / "given", workers=1)
    assert again.auroc.item() == pd.read_parquet(tmp_path / "asked/scores.parquet").auroc.item()


def test_a_stray_late_row_does_not_make_everybody_leave(tables, store, tmp_path):
    stray = tables["orders"].tail(1).assign(placed=shop.START + (shop.DAYS + 100) * shop.DAY)
    later = shop.schema(tables | {"orders": pd.concat([tables["orders"], stray], ignore_index=True)})
    other = distgp.shard(schema=later, out=tmp_path / "store", workers=1)
    assert as_dict(labels_of(other, CHURN)) == as_dict(labels_of(store, CHURN))


def test_an_edge_list_gives_the_same_labels(tables, store, tmp_path):
    edges = distgp.shard(edges=shop.edges(tables), time="placed", directed=True, out=tmp_path / "store", workers=1)
    question = {"for": "nodes"} | {key: CHURN[key] | {"count": "edges"} for key in ("where", "predict")}
    assert as_dict(labels_of(edges, question)) == as_dict(labels_of(store, CHURN))


def ledger(folder, bills, **more):
    """A store of steps with the users 0 and 1, and these rows of bills."""
    users = {"path": pd.DataFrame({"id": [0, 1]}), "key": "id"}
    bills = {"path": bills, "key": "id", "time": "at", "links": {"user": "users"}}
    return distgp.shard(schema={"tables": {"users": users, "bills": bills, **more}}, out=folder / "store", workers=1)


def test_where_does_not_follow_links_that_are_made_later(tmp_path):
    """Work at each step is billed at the next, so it belongs to nobody until then."""
    bills = pd.DataFrame({"id": range(40), "at": range(1, 41), "user": [0, 1] * 20})
    work = {"path": pd.DataFrame({"at": range(40), "bill": range(40)}), "time": "at", "links": {"bill": "bills"}}
    store = ledger(tmp_path, bills, work=work)
    asked = {"for": "users", "predict": {"count": "bills", "next": 1, "above": 0}}
    labels = labels_of(store, asked | {"where": {"count": "work", "last": 1, "equals": 0}})
    assert labels.groupby("time").id.agg(sorted).tolist() == [[0, 1]] * 39


def test_refunds_cancel_blank_tags_do_not_count_and_zero_is_a_time(tmp_path):
    rows = [(at, user, one) for at in range(-20, 20) for user in (0, 1) for one in (19.99, 0.07, -20.06 + user / 100)]
    bills = pd.DataFrame(rows, columns=["at", "user", "total"]).round(2).rename_axis("id").reset_index()
    bills["tags"] = np.where(bills.user, np.resize(["a|b", "b", "c|a"], len(bills)), None)
    store = ledger(tmp_path, bills)
    for measure in ({"sum": "bills.total"}, {"count": "bills.tags"}):
        labels = labels_of(store, {"for": "users", "predict": measure | {"next": 1, "above": 0}, "until": 0})
        assert labels.label.tolist() == labels.id.tolist() and labels.time.max() == 0


def test_rare_tags_are_counted_and_share_one_task(tmp_path):
    common = [f"t{number}" for number in range(256)]
    rows = [(at, user, "|".join(common) if user else f"a{at}|a{at + 1}") for at in range(1, 9) for user in (0, 1)]
    store = ledger(tmp_path, pd.DataFrame(rows, columns=["at", "user", "tags"]).rename_axis("id").reset_index())
    counts = {"count": "bills.tags", "next": 1, "above": 0}
    with pytest.raises(InputError, match="no negatives"):
        labels_of(store, {"for": "users", "predict": counts})
    labels = labels_of(store, {"for": "users", "predict": counts, "each": "bills.tags"})
    assert set(labels.task) == {f"q/{tag}" for tag in [*common, "(other tags)"]}
    assert (labels.label == (labels.id != (labels.task == "q/(other tags)"))).all()


def test_answers_are_for_those_who_are_active_after_an_append(tables, tmp_path):
    orders = tables["orders"]
    is_new = orders.placed > shop.START + 260 * shop.DAY
    early = tables | {"orders": orders[~is_new]}
    store = distgp.shard(schema=shop.schema(early), out=tmp_path / "store", workers=1)
    labels_of(store, CHURN, tmp_path / "prompts")
    distgp.shard(schema={"tables": {"orders": {"path": orders[is_new]}}}, out=store, append=True, workers=1)
    active = orders.customer[orders.placed > orders.placed.max() - 25 * shop.DAY]
    assert sorted(distgp.predict(tmp_path / "prompts").id) == sorted(active.unique())


@pytest.mark.parametrize(
    ("predict", "cause"),
    [
        ("{count: order, next: 30d}", 'no table "order". Did you mean "orders"'),
        ("{sum: orders.amont, next: 30d}", 'no column "amont" of table "orders". Did you mean "amount"'),
        ("{sum: orders.delivery, next: 30d}", "type category, so it has no sum"),
        ("{count: orders, next: 30d, above: 99}", "has no positives"),
        ("{count: orders, next: 2y}", "too long for the history"),
        ("{count: orders, next: 3m}", "no length of time"),
        ("{count: orders, last: 30d}", 'needs "next"'),
        ("{sum: amount, next: 30d}", "needs a table and a column"),
        ("{max: customers.age, next: 30d}", "not that table's own columns"),
        ("{count: products, next: 30d}", 'no link leads from a row of "products"'),
    ],
)
def test_a_wrong_question_is_refused_with_its_line(store, tmp_path, predict, cause):
    (tmp_path / "q.yaml").write_text(f"# What sales asked for.\nwrong:\n  for: customers\n  predict: {predict}\n")
    with pytest.raises(InputError, match=f'q.yaml line 2, question "wrong": .*{cause}'):
        distgp.tune(store, method="floor", questions=tmp_path / "q.yaml", out=tmp_path / "prompts", workers=1)
    assert not (tmp_path / "prompts").exists()
