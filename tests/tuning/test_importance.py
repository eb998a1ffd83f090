"""What answers rest on, in a shop where that is known: a late delivery drives a customer off."""

import re

import pandas as pd
import pytest

import distgp
from tests import shop


def tuned(folder, tables, labels):
    store = distgp.shard(schema=shop.schema(tables), out=folder / "store", workers=1)
    model = distgp.pretrain(store, out=folder / "model", until=shop.START + 100 * shop.DAY, workers=1, **shop.QUICK)
    distgp.tune(store, model=model, labels=labels, out=folder / "prompts", workers=1)
    return pd.read_parquet(folder / "prompts/importance.parquet")


def test_the_cause_comes_first_and_unrelated_tasks_are_not_averaged(tmp_path, capsys):
    tables = shop.tables()
    labels = shop.labels(tables).query("task != 'gone'").astype({"label": float})
    weights = tuned(tmp_path, tables, labels)
    assert weights.groupby("task").weight.sum().tolist() == pytest.approx([1, 1], abs=1e-3)
    printed = capsys.readouterr().out
    assert re.search(r"^churn +AUROC +100\.0% ", printed, re.MULTILINE) and re.search(
        "^age +MAE ", printed, re.MULTILINE
    )
    first = weights.sort_values("weight").groupby("task").last()
    assert (first.table + "." + first.column).to_dict() == {"age": "customers.age", "churn": "orders.delivery"}
    assert weights.query("suspicious and task == 'age'").column.tolist() == ["age"]

    answers = distgp.predict(tmp_path / "prompts", task="churn", label=1, top=3, explain=True)
    assert all(own[0]["column"] == "delivery" and own[0]["weight"] > 0 for own in answers["columns"])

    distgp.report(tmp_path / "prompts", out=tmp_path / "report.html")
    assert "orders.delivery" in (tmp_path / "report.html").read_text()


def test_a_column_that_was_overwritten_later_is_named(tmp_path, caplog):
    tables = shop.tables()
    customers = tables["customers"]
    customers["days_kept"] = (customers.id.map(tables["orders"].groupby("customer").placed.max()) - shop.START).dt.days
    tables["orders"] = tables["orders"].drop(columns="delivery")
    weights = tuned(tmp_path, tables, shop.churn(tables, range(25, 176, 25)))
    assert weights[weights.suspicious].column.tolist() == ["days_kept"]
    assert '"days_kept" of table "customers" alone predicts' in caplog.text


@pytest.mark.parametrize("method", ["floor", "baseline"])
def test_a_yardstick_that_is_right_on_later_labels_is_reliable(tmp_path, method):
    tables = shop.tables(60)
    store = distgp.shard(schema=shop.schema(tables), out=tmp_path / "store", workers=1)
    rows = pd.concat(tables["customers"].assign(time=shop.START + day * shop.DAY) for day in (270, 299))
    counts = tables["orders"].customer.value_counts()
    labels = rows[["id", "time"]].assign(
        label=1 * (rows.id.map(counts) > 5 if method == "baseline" else rows.plan == "plus")
    )
    scores = distgp.tune(store, method=method, labels=labels, out=tmp_path / "prompts", workers=1)
    assert scores.auroc.item() > 0.9 and scores.reliable.item()
