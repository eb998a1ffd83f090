"""A store never drops or invents a time, and keeps no date that may have been overwritten."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import HeteroData

import distgp
from distgp import InputError
from tests.ingest.helpers import notes, run_shard, shard_files

DAYS = pd.date_range("2024-01-01", periods=4)
#: How `days` shows the time of what no answer sees.
HIDDEN = "9999-12-31"
SPELLINGS = {
    "typed": lambda days: days,
    "text": lambda days: days.strftime("%d %b %Y"),
    "compact": lambda days: days.strftime("%Y%m%d").astype(int),
    "seconds": lambda days: days.as_unit("s").astype("int64"),
    "milliseconds": lambda days: days.as_unit("ms").astype("int64"),
}


def days(seconds):
    return np.datetime_as_string(seconds.numpy().astype("datetime64[s]"), "D").tolist()


def shop(customers=(), orders=(), time="placed", **more):
    """Four customers with one order each. `customers` and `orders` add or replace columns."""
    people = pd.DataFrame({"id": range(4), "age": [30, 41, 25, 60]} | dict(customers))
    bought = pd.DataFrame({"customer": range(4), "placed": DAYS} | dict(orders))
    tables = {
        "customers": {"path": people, "key": "id", "time": "joined" if "joined" in people else None},
        "orders": {"path": bought, "time": time, "links": {"customer": "customers"}},
    }
    return {"tables": tables | {name: tables.get(name, {}) | table for name, table in more.get("tables", {}).items()}}


def graph_of(folder, schema, **settings):
    return distgp.to_pyg(run_shard(folder, schema=schema, **settings).location.uri)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_date_is_a_feature_only_if_the_schema_says_so(tmp_path, spelling):
    columns = {"finalGame": SPELLINGS[spelling](DAYS)}
    store = run_shard(tmp_path, schema=shop(columns))
    assert distgp.to_pyg(store.location.uri)["customers"].x.tolist() == [[30], [41], [25], [60]]
    assert "types: {finalGame: date}" in notes(store)
    kept = graph_of(tmp_path, shop(columns, tables={"customers": {"types": {"finalGame": "date"}}}))
    assert kept["customers"].x[:, 1].tolist() == [19723, 19724, 19725, 19726]


@pytest.mark.parametrize(
    "column",
    [{"cancelled": ["no", "no", "2024-05-01", "2024-06-01"]}, {"last_season": [2019, 2024, 2024, 2021]}],
)
def test_dates_among_words_and_a_last_year_are_left_out_too(tmp_path, column):
    assert graph_of(tmp_path, shop(column))["customers"].x.shape == (4, 1)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("churn_year", [None, 2024, None, 2025]),
        ("exit", [0, 2024, 0, 2024]),
        ("cancel_yyyymm", [None, 202403, 202411, None]),
        ("cancel_excel_date", [None, 45400, 45410.5, None]),
        ("cancelled", ["no", "no", "no", "Aug 2024"]),
        ("lapsed", ["2024Q1", "2024Q3", None, None]),
    ],
)
def test_years_months_and_numbered_days_are_dates_too(tmp_path, name, cells):
    store = run_shard(tmp_path, schema=shop({name: cells}))
    assert distgp.to_pyg(store.location.uri)["customers"].x.shape == (4, 1)
    kept_as = re.search(rf"types: \{{{name}: (\w+)", notes(store))[1]
    kept = run_shard(tmp_path, schema=shop({name: cells}, tables={"customers": {"types": {name: kept_as}}}))
    assert [column.name for column in kept.manifest.tables[0].columns] == ["age", name]


def test_past_years_and_numbers_that_resemble_dates_stay_features(tmp_path):
    columns = {
        "birth_year": [1990, 2024, 1975, 2001],
        "graduation_year": [2010, 2023, 1999, 2020],
        "rent": [1990, 2024, 2050, 2001],
        "last_price": [2024, 2024, 2024, 2025],
        "rent_per_month": [1990, 2024, 2050, 2001],
        "zip": [45300, 45310, 45402, 45300],
        "income_last_year": [45300, 38000, 52000, 41000],
    }
    data = graph_of(tmp_path, shop(columns, {"year": 2024}))
    assert data["customers"].x[:, 1:].T.tolist() == list(columns.values()) and data["orders"].x.shape == (4, 1)


def test_a_year_of_a_node_beside_timed_edges_is_no_feature(tmp_path):
    nodes = pd.DataFrame({"id": range(4), "birth_year": [1990, 1990, 1975, 2001], "exit_year": [2024, 2025] * 2})
    edges = pd.DataFrame({"src": range(4), "dst": 0, "when": DAYS})
    assert run_shard(tmp_path, edges=edges, nodes=nodes, time="when").manifest.node_features.names == ["birth_year"]


@pytest.mark.parametrize("key", [None, "no"])
@pytest.mark.parametrize(
    "column",
    [
        {"yearID": 2024},
        {"period": [202401, 202402, 202402, 202403, 202403]},
        {"opened": [45300, 45301, 45310, 45340, 45341]},
        {"month": ["2024-01", "2024-02", "2024-02", "2024-03", "2024-03"]},
        {"month": "Jan 2024"},
        {"week": pd.date_range("2024-01-01", periods=5, freq="7D")},
    ],
)
def test_events_that_only_a_period_or_a_number_dates_are_refused(tmp_path, column, key):
    tickets = {"path": pd.DataFrame({"no": range(5), "customer": 0} | column), "links": {"customer": "customers"}}
    with pytest.raises(InputError, match=r'table "tickets": has .* but no "time".*write its last day'):
        run_shard(tmp_path, schema=shop(tables={"tickets": tickets | {"key": key}}))


def test_a_month_that_is_named_as_the_time_counts_from_its_first_day(tmp_path):
    data = graph_of(tmp_path, shop(orders={"placed": ["2024-01", "2024-02"] * 2}))
    assert days(data["orders"].time) == ["2024-01-01", "2024-02-01"] * 2


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_date_of_a_node_beside_timed_edges_is_no_feature(tmp_path, spelling):
    nodes = pd.DataFrame(
        {"id": range(4), "age": [30, 41, 25, 60], "last_seen": SPELLINGS[spelling](DAYS[[0, 0, 2, 3]])}
    )
    edges = pd.DataFrame({"src": range(4), "dst": 0, "when": DAYS})
    assert run_shard(tmp_path, edges=edges, nodes=nodes, time="when").manifest.node_features.names == ["age"]


def test_types_overrule_a_guess(tmp_path):
    columns = {"zone": [1, 2, 1, 2], "size": ["1", "big", "3", "big"]}
    data = graph_of(tmp_path, shop(columns, tables={"customers": {"types": {"zone": "category", "size": "number"}}}))
    assert data["customers"].x[:, 1:].tolist() == [[1, 0, 1], [0, 1, 0], [1, 0, 3], [0, 1, 0]]


def test_a_row_with_a_blank_time_is_kept_and_hidden_and_so_are_its_lines(tmp_path):
    lines = {"path": pd.DataFrame({"order": [0, 1, None]}), "links": {"order": "orders"}}
    orders = {"no": range(4), "placed": DAYS.where([True, False, True, True])}
    data = graph_of(tmp_path, shop({"joined": DAYS[0]}, orders, tables={"orders": {"key": "no"}, "lines": lines}))
    assert days(data["orders"].time) == ["2024-01-01", HIDDEN, "2024-01-03", "2024-01-04"]
    assert days(data["orders", "customer", "customers"].time) == days(data["orders"].time)
    assert days(data["lines"].time) == ["2024-01-01", HIDDEN, HIDDEN]


def test_a_parent_with_a_blank_time_exists_from_its_first_child(tmp_path):
    schema = shop({"joined": DAYS.where([True, False, False, False])}, {"customer": [0, 1, 1, 0]})
    store = run_shard(tmp_path, schema=schema).location.uri
    data = distgp.to_pyg(store)
    assert days(data["customers"].time) == ["2024-01-01", "2024-01-02", HIDDEN, HIDDEN]
    assert sorted(days(data["orders", "customer", "customers"].time)) == DAYS.strftime("%F").tolist()

    later = {"orders": {"path": pd.DataFrame({"customer": [2, 1], "placed": ["2024-02-01", "2024-02-02"]})}}
    data = graph_of(tmp_path, {"tables": later}, out=store, append=True)
    assert days(data["customers"].time) == ["2024-01-01", "2024-01-02", "2024-02-01", HIDDEN]


def test_an_append_cannot_date_a_blank_row_whose_own_links_are_stored(tmp_path):
    customers = {"joined": DAYS.where([True, True, True, False]), "friend": 0}
    schema = shop(customers, {"customer": 0}, tables={"customers": {"links": {"friend": "customers"}}})
    store = run_shard(tmp_path, schema=schema).location.uri
    later = {"orders": {"path": pd.DataFrame({"customer": [3], "placed": ["2024-02-01"]})}}
    with pytest.raises(InputError, match=r'row "3" of table "customers" has a blank time.*--like'):
        run_shard(tmp_path, schema={"tables": later}, out=store, append=True)


def test_blank_times_of_edges_and_of_hetero_data(tmp_path):
    store = shard_files(tmp_path, edges="src,dst,when\na,b,2024-01-01\nb,c,\n", time="when", directed=True)
    assert days(distgp.to_pyg(store.location.uri).time) == ["2024-01-01", HIDDEN]

    data = HeteroData()
    data["order"].time = torch.tensor([5, torch.nan, 7])
    data["customer"].time = torch.tensor([1, torch.nan])
    data["order"].num_nodes, data["customer"].num_nodes = 3, 2
    data["order", "by", "customer"].edge_index = torch.tensor([[0, 1, 2], [0, 0, 1]])
    found = distgp.to_pyg(run_shard(tmp_path, dataset=data).location.uri)
    assert found["customer"].time.tolist() == [1, 7] and found["order", "by", "customer"].time[1] > 10**11
    again = distgp.to_pyg(run_shard(tmp_path, dataset=found).location.uri)
    assert again["order"].time.equal(found["order"].time)


@pytest.mark.parametrize("customers", [{}, {"joined": DAYS[0]}, {"last_seen": DAYS[3], "signup": DAYS[0]}])
def test_the_one_column_of_dates_of_an_event_table_is_its_time(tmp_path, customers):
    store = run_shard(tmp_path, schema=shop(customers, time=None))
    assert days(distgp.to_pyg(store.location.uri)["orders"].time) == DAYS.strftime("%F").tolist()
    assert '"placed", its one column of dates, is taken' in notes(store)
    assert distgp.info(store.location.uri)["tables"][0]["time"] == ("joined" if "joined" in customers else None)


def test_steps_are_times_and_dates_too(tmp_path):
    schema = shop({"joined": 0, "last_active": [5, 6, 7, 9]}, {"placed": 1.5, "day": [1, 2, 3, 9999]}, time=None)
    data = graph_of(tmp_path, schema)
    assert data["customers"].x.shape == (4, 1) and data["orders"].time[:3].tolist() == [1, 2, 3]
    assert data["orders"].time[3] > 10**11


def test_a_table_that_dates_the_events_of_another_gets_its_time(tmp_path):
    matches = {"path": pd.DataFrame({"id": range(4), "played": DAYS}), "key": "id"}
    results = {"path": pd.DataFrame({"match": [3, 1], "who": 0}), "links": {"match": "matches", "who": "customers"}}
    data = graph_of(tmp_path, shop(tables={"matches": matches, "results": results}))
    assert days(data["results"].time) == ["2024-01-04", "2024-01-02"]


@pytest.mark.parametrize(
    "schema",
    [
        shop(orders={"shipped": DAYS}, time=None),
        shop(orders={"last_seen": DAYS}, time=None, tables={"orders": {"ignore": "placed"}}),
        shop({"friend": [1, 0, 3, 2], "visit": DAYS[3]}, tables={"customers": {"links": {"friend": "customers"}}}),
    ],
)
def test_dates_that_do_not_settle_the_time_are_refused(tmp_path, schema):
    with pytest.raises(InputError, match=r'no "time".*as in "time: .*"ignore"'):
        run_shard(tmp_path, schema=schema)


@pytest.mark.parametrize(
    ("spelling", "stray"),
    [
        *(("iso", day) for day in ("9999-12-31", "2204-01-05", "2042-01-05", "0001-01-01", "1900-01-01", "1970-01-01")),
        ("text", "31/12/9999"),
        ("seconds", 0),
        ("seconds", 253402300799),
        ("compact", 99991231),
        ("compact", 0),
    ],
)
def test_a_placeholder_or_a_typo_counts_as_blank(tmp_path, spelling, stray):
    written = SPELLINGS.get(spelling, lambda days: days.strftime("%F"))(DAYS).tolist()
    placed = [*written[:3], stray]
    store = run_shard(tmp_path, schema=shop(orders={"placed": placed})).location.uri
    assert days(distgp.to_pyg(store)["orders"].time) == ["2024-01-01", "2024-01-02", "2024-01-03", HIDDEN]

    edges = pd.DataFrame({"src": range(4), "dst": 9, "when": placed})
    store = run_shard(tmp_path, edges=edges, time="when").location.uri
    assert distgp.info(store)["time_range"] == {"first": "2024-01-01", "last": "2024-01-03"}
    run_shard(tmp_path, edges=edges[2:].assign(dst=8, when=[written[3], stray]), out=store, append=True)
    assert distgp.info(store)["time_range"] == {"first": "2024-01-01", "last": "2024-01-04"}


def test_many_rows_on_one_lone_day_count_as_blank_unless_such_days_are_a_series(tmp_path):
    def edges(*times):
        return pd.DataFrame({"src": range(10), "dst": 99}).merge(pd.DataFrame({"when": times}), how="cross")

    def first_time(rows, **settings):
        store = run_shard(tmp_path, edges=rows, time="when", overlap="add", **settings)
        return distgp.info(store.location.uri)["time_range"]["first"]

    rows = edges("2001-01-01", *DAYS.strftime("%F"))
    assert first_time(rows, out=tmp_path / "store") == "2024-01-01"
    assert first_time(edges("2015-06-01", "2024-01-05"), out=tmp_path / "store", append=True) == "2024-01-01"
    assert first_time(rows, time_range="2000-01-01,2030-01-01") == first_time(rows[:20]) == "2001-01-01"
    assert first_time(edges("2000-01-01", "2010-01-01", "2020-01-01")) == "2000-01-01"
    years = [f"{year}-01-01" for year in range(2010, 2015)]
    assert first_time(edges(*years, *pd.date_range("2024-01-01", periods=30).strftime("%F"))) == "2010-01-01"


def test_a_range_overrules_which_times_are_real(tmp_path):
    store = run_shard(tmp_path, schema=shop()).location.uri
    later = {"tables": {"orders": {"path": pd.DataFrame({"customer": [0], "placed": ["2204-01-05"]})}}}
    with pytest.raises(InputError, match=r"2204-01-05 lie far from the store's times.*--time-range"):
        run_shard(tmp_path, schema=later, out=store, append=True)
    run_shard(tmp_path, schema=later, out=store, append=True, time_range="2024-01-01,2300-01-01")
    assert distgp.info(store)["time_range"]["last"] == "2204-01-05"

    edges = pd.DataFrame({"src": range(4), "dst": 9, "when": DAYS})
    store = run_shard(tmp_path, edges=edges, time="when", time_range="2024-01-02,2024-01-03").location.uri
    assert distgp.info(store)["time_range"] == {"first": "2024-01-02", "last": "2024-01-03"}


def test_a_few_words_among_numbers_are_blanks_but_codes_stay_categories(tmp_path):
    income = np.random.default_rng(0).gamma(3, 100, 100).round(2).astype(str)
    income[::10] = "pending"
    rows = pd.DataFrame({"income": income, "grade": ["1", "2", "3", "retired"] * 25})
    x = graph_of(tmp_path, {"tables": {"people": {"path": rows}}})["people"].x
    np.testing.assert_allclose(x[:, 0], np.nan_to_num(pd.to_numeric(income, "coerce")), rtol=1e-6)
    assert x.shape[1] == 5
