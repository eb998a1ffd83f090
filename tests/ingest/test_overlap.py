"""An append keeps every row and every value, and never guesses what a match with the store means."""

import datetime
import decimal
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch_geometric.data import Data

import distgp
from distgp import InputError
from tests.ingest.helpers import labels, notes, run_shard, shard_files
from tests.ingest.test_append import append
from tests.ingest.test_row_times import days

HEADER = "src,dst,weight\n"
CUSTOMERS = pd.DataFrame({"id": ["u1", "u2"]})


def weights(store):
    data = distgp.to_pyg(store.location.uri)
    return dict(zip(map("".join, data.id[data.edge_index.T]), data.edge_weight.tolist(), strict=True))


def orders(rows, customers=CUSTOMERS, **table):
    table = {"path": rows, "links": {"customer": "customers"}, **table}
    return {"tables": {"customers": {"path": customers, "key": "id"}, "orders": table}}


def count_orders(store):
    return distgp.info(store.location.uri)["tables"][1]["rows"]


@pytest.mark.parametrize(("overlap", "expected"), [("add", [2, 2, 502, 7]), ("replace", [1, 1, 2, 7])])
def test_weights_follow_the_choice_which_the_store_remembers(tmp_path, overlap, expected):
    first, second = HEADER + "a,b,1\nb,c,1\nc,d,500\nd,e,7\n", HEADER + "a,b,1\nb,c,1\nc,d,2\n"
    store = shard_files(tmp_path, edges=first, directed=True)
    with pytest.raises(InputError, match=r"--overlap add .* --overlap replace"):
        append(store, edges=second)
    assert list(weights(append(store, edges=second, overlap=overlap)).values()) == expected
    for again in (second, pd.read_csv(io.StringIO(first))):
        assert list(weights(append(store, edges=again)).values()) == expected
    assert weights(append(store, edges=HEADER + "d,e,1\n"))["de"] == (8 if overlap == "add" else 1)
    assert distgp.info(store.location.uri)["overlap"] == overlap


def test_a_folder_of_daily_files_adds_only_its_new_ones(tmp_path):
    (folder := tmp_path / "days").mkdir()
    (folder / "1.csv").write_text(HEADER + "a,b,1\n")
    store = run_shard(tmp_path, edges=folder, overlap="add")
    (folder / "2.csv").write_text(HEADER + "a,b,2\n")
    assert weights(append(store, edges=folder))["ab"] == 3


def test_a_newer_export_may_return_to_the_values_of_an_older_one(tmp_path):
    def export(name, weight):
        (tmp_path / name).write_text(HEADER + f"a,b,{weight}\n")
        return tmp_path / name

    store = run_shard(tmp_path, edges=export("1.csv", 5), overlap="replace")
    for name, weight in [("2.csv", 7), ("3.csv", 5), ("3.csv", 7)]:
        assert weights(append(store, edges=export(name, weight)))["ab"] == weight
    assert weights(append(store, edges=tmp_path / "1.csv", overlap="replace"))["ab"] == 7
    assert weights(append(store, edges=pd.read_csv(tmp_path / "1.csv"), overlap="replace"))["ab"] == 5


def test_a_file_that_has_grown_adds_only_its_new_lines(tmp_path):
    (folder := tmp_path / "days").mkdir()
    (folder / "1.csv").write_text(HEADER + "a,b,5\n")
    (today := folder / "2.csv").write_text(HEADER + "a,b,2\n")
    store = run_shard(tmp_path, edges=folder, overlap="add")
    for line, expected in [("c,d,3\n", 7), ("a,b,2\n", 9), ("", 9)]:
        today.write_text(today.read_text() + line)
        assert weights(append(store, edges=folder)) == {"ab": expected, "ba": expected, "cd": 3, "dc": 3}
    today.write_text(today.read_text().replace("c,d,3", "c,d,4"))
    with pytest.raises(InputError, match=r"2\.csv: .* its earlier rows have changed"):
        append(store, edges=folder)

    (log := tmp_path / "orders.csv").write_text("customer,amount\nu1,5\nu2,6\n")
    store = run_shard(tmp_path, schema=orders(str(log)), overlap="add")
    log.write_text(log.read_text() + "u1,5\n")
    assert count_orders(append(store, schema=orders(str(log)))) == 3


def test_undirected_weights_add_up_over_both_directions(tmp_path):
    assert weights(shard_files(tmp_path, edges=HEADER + "a,b,5\nb,a,3\nb,a,4\n")) == {"ab": 12, "ba": 12}
    store = shard_files(tmp_path, edges=HEADER + "a,b,5\n", overlap="add")
    assert weights(append(append(store, edges=HEADER + "b,a,3\n"), edges=HEADER + "b,a,4\n"))["ab"] == 12
    with pytest.raises(InputError, match="unclear whether such an edge counts once or twice"):
        append(store, edges=HEADER + "a,b,1\nb,a,1\n")


def test_only_a_list_with_every_edge_in_both_directions_counts_each_once(tmp_path):
    both = HEADER + "a,b,5\nb,a,5\nc,c,2\n"
    assert weights(shard_files(tmp_path, edges=both + "b,c,1\n"))["ab"] == 10
    store = shard_files(tmp_path, edges=both)
    assert weights(store) == {"ab": 5, "ba": 5, "cc": 2}
    assert weights(append(store, edges=HEADER + "a,b,1\nb,a,1\n", overlap="add"))["ab"] == 6


def test_a_changed_edge_is_applied_or_refused(tmp_path):
    store = shard_files(tmp_path, edges="src,dst,label\na,b,good\nb,c,good\nc,d,bad\n", directed=True)
    with pytest.raises(InputError, match=r'edge from node "b" to node "c" with other values .* --overlap replace'):
        append(store, edges="src,dst,label\nb,c,bad\n", overlap="add")
    store = append(store, edges="src,dst,label\nb,c,bad\n", overlap="replace")
    assert labels(store, "edge") == ["good", "bad", "bad"]

    store = run_shard(tmp_path, edges=pd.DataFrame({"src": [0, 1], "dst": [1, 2], "x": [[1.0], [2.0]]}), directed=True)
    changed = pd.DataFrame({"src": [1], "dst": [2], "x": [[3.0]]})
    with pytest.raises(InputError, match="with other features"):
        append(store, edges=changed)
    assert distgp.to_pyg(append(store, edges=changed, overlap="replace").location.uri).edge_attr.tolist() == [[1], [3]]


def test_rows_that_differ_in_any_cell_are_new(tmp_path):
    vector = np.zeros(40)
    row = {"customer": "u1", "receipt": 9000000001, "note": "first", "x": vector}
    store = run_shard(tmp_path, schema=orders(pd.DataFrame([row]), ignore="note"))
    others = [row | {"receipt": 9000000003}, row | {"note": "second"}, row | {"x": np.r_[vector[1:], 1]}]
    assert count_orders(append(store, schema=orders(pd.DataFrame(others)))) == 4

    again = orders(pd.DataFrame([row, row | {"customer": "u2"}]))
    with pytest.raises(InputError, match=r'table "orders", which has no key.*--overlap'):
        append(store, schema=again)
    assert count_orders(append(store, schema=again, overlap="add")) == count_orders(append(store, schema=again)) == 6


def test_a_corrected_row_without_a_key_does_not_count_twice(tmp_path):
    rows = pd.DataFrame({"customer": "u1", "src": 0, "dst": 1, "when": [1, 2, 3], "weight": [5, 6, 7]})
    for tables in (lambda rows: {"schema": orders(rows, time="when")}, lambda rows: {"edges": rows, "time": "when"}):
        store = run_shard(tmp_path, **tables(rows), overlap="replace")
        with pytest.raises(InputError, match="seem to be corrections of stored ones"):
            append(store, **tables(rows.assign(weight=[4, 6, 7])))


@pytest.mark.parametrize("kind", ["rows", "edges"])
def test_a_rolling_export_with_a_correction_or_a_new_stamp_does_not_count_twice(tmp_path, kind):
    def tables(rows, stamp="monday"):
        rows = rows.assign(stamp=stamp)
        if kind == "edges":
            return {"edges": rows.drop(columns="customer"), "time": "when", "ignore": "stamp"}
        return {"schema": orders(rows, time="when", ignore="stamp")}

    rows = pd.DataFrame({"customer": "u1", "src": 0, "dst": 1, "when": np.arange(60) // 2, "weight": np.arange(60.0)})
    store = run_shard(tmp_path, **tables(rows[:20]))
    for overlap in (None, "replace"):
        with pytest.raises(InputError, match=r"none in every cell.*--overlap add.*time of the export"):
            append(store, **tables(rows, "tuesday"), overlap=overlap)
    for corrected in (rows.replace({"weight": {19: 99}})[16:], rows.assign(weight=rows.weight + 0.5)):
        with pytest.raises(InputError, match=r"count twice|seem to be corrections"):
            append(store, **tables(corrected), overlap="replace")
    store = append(store, **tables(rows[15:]), overlap="replace")
    assert distgp.info(store.location.uri)["relations"][0]["links"] == 60


def test_timed_edges_that_differ_in_an_ignored_column_are_new(tmp_path):
    store = shard_files(tmp_path, edges="src,dst,when,ref\na,b,2024-01-01,1\n", time="when", ignore="ref")
    store = append(store, edges="src,dst,when,ref\na,b,2024-01-01,2\nb,a,2024-01-01,1\n")
    assert distgp.info(store.location.uri)["relations"][0]["links"] == 3


def test_a_row_is_the_same_in_any_format_and_order_of_columns(tmp_path):
    typed = {
        "customer": ["u1", "u2"],
        "placed": [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1)],
        "paid": [datetime.datetime(2024, 2, 3, 10, 30), None],
        "count": [3.0, None],
        "price": pa.array([0.1, 2.5], pa.float32()),
        "tax": [decimal.Decimal("1.50"), decimal.Decimal("2.00")],
        "gift": [True, False],
        "code": ["007", "12"],
        "x": pa.array([[0.1, 2], [3, 4]], pa.list_(pa.float32())),
    }
    store = run_shard(tmp_path, schema=orders(pa.table(typed), time="placed"))
    (tmp_path / "orders.csv").write_text(
        "x,Code,gift,tax,price,count,paid,placed,customer\n"
        '"[0.1, 2]",007,t,1.5,0.10,3,2024-02-03T10:30:00,31/01/2024,u1\n'
        '"[3, 4]",12,f,2,2.5,\\N,,01/02/2024,u2\n'
        '"[3, 4]",012,f,2,2.5,\\N,,01/02/2024,u2\n'
    )
    assert count_orders(append(store, schema=orders(str(tmp_path / "orders.csv")), overlap="replace")) == 3


def test_any_type_of_column_has_an_identity(tmp_path):
    odd = {
        "half": np.array([1.5], np.float16),
        "hour": [datetime.time(1, 2)],
        "struct": [{"a": 1}],
        "bytes": [b"\xff"],
        "nested": [[["a"], []]],
        "huge": ["[1e999]"],
    }
    rows = pa.table({"customer": ["u1"], **odd})
    store = run_shard(tmp_path, schema=orders(rows, ignore="huge"))
    more = pa.concat_tables([rows, rows.set_column(3, "struct", pa.array([{"a": 2}]))])
    assert count_orders(append(store, schema=orders(more), overlap="replace")) == 2


@pytest.mark.parametrize("overlap", [None, "add", "replace"])
def test_a_row_gets_its_link_once_its_parent_arrives(tmp_path, overlap):
    rows = pd.DataFrame({"customer": ["u1", "u3"], "placed": ["2024-02-01", "2024-03-02"]})
    store = run_shard(tmp_path, schema=orders(rows, time="placed"), unknown="skip", overlap=overlap)
    assert "append this table's file again" in notes(store)
    append(store, schema={"tables": {"customers": {"path": pd.DataFrame({"id": ["u3"]})}}})
    store = append(store, schema={"tables": {"orders": {"path": rows}}})
    links = distgp.to_pyg(store.location.uri)["orders", "customer", "customers"]
    assert count_orders(store) == 2 and days(links.time) == ["2024-02-01", "2024-03-02"]


def test_a_column_that_began_blank_takes_its_type_from_its_first_values(tmp_path):
    def customers(**columns):
        return {"tables": {"customers": {"path": pd.DataFrame(columns), "key": "id"}}}

    first = run_shard(tmp_path, schema=customers(id=[1], vip=[True], bonus=[None], reason=[None], left=[None]))
    later = customers(id=[2, 3], vip=["t", "f"], bonus=["2.5", None], reason=["price"] * 2, left=["2024-03-05", None])
    store = append(first, schema=later)
    assert distgp.to_pyg(store.location.uri)["customers"].x.tolist() == [[1, 0, 0, 0], [1, 2.5, 1, 0], [0, 0, 1, 0]]
    assert store.manifest.layout == first.manifest.layout


def test_a_word_among_appended_numbers_is_blank_only_if_it_is_known_or_declared(tmp_path):
    def incomes(*cells, **table):
        return {"tables": {"people": {"path": pd.DataFrame({"income": cells}), **table}}}

    store = append(run_shard(tmp_path, schema=incomes("1.5", "2.5", "3.5", "pending")), schema=incomes("Pending"))
    with pytest.raises(InputError, match=r'"secret" is not a number.*types: \{income: number\}'):
        append(store, schema=incomes("7", "secret"))
    with pytest.raises(InputError, match='"7 EUR" is not a number'):
        append(store, schema=incomes("7 EUR", types={"income": "number"}))
    store = append(store, schema=incomes("7", "secret", types={"income": "number"}))
    assert distgp.to_pyg(store.location.uri)["people"].x[:, 0].tolist() == [1.5, 2.5, 3.5, 0, 0, 7, 0]


def test_graphs_without_ids_are_known_by_their_content(tmp_path):
    graphs = [Data(torch.full((2, 1), float(n)), torch.tensor([[0, 1], [1, 0]])) for n in range(4)]
    store = run_shard(tmp_path, dataset=graphs[:2])
    with pytest.raises(InputError, match="--overlap"):
        append(store, dataset=[graphs[2], graphs[1]])
    store = append(store, dataset=[graphs[0], graphs[3], graphs[2]], overlap="replace")
    data = distgp.to_pyg(store.location.uri)
    assert data.x[::2, 0].tolist() == [0, 1, 3, 2] and data.graph_id.tolist() == [0, 1, 2, 3]


def test_categories_in_another_spelling_are_refused(tmp_path):
    store = shard_files(tmp_path, edges="src,dst\n0,1\n", nodes="id,city\n0,oslo\n1,rome\n2,oslo\n")
    for cities in (["Oslo", "rome"], ["OSL", "ROM"]):
        with pytest.raises(InputError, match="Spell them alike"):
            append(store, nodes=pd.DataFrame({"id": [3, 4], "city": cities}))


@pytest.mark.parametrize(
    ("name", "again", "more"),
    [
        ("appended", "new-edges.csv", {"src": "new", "dst": "u0", "weight": 2}),
        ("timed-edges", "events.csv", {"src": "u0", "dst": "u1", "when": "2024-06-01"}),
        ("timed-appended", "orders.csv", {"customer": "u0", "placed": "2024-06-01", "amount": 1}),
    ],
)
def test_a_store_of_version_2_asks_before_it_takes_rows_twice(tmp_path, name, again, more):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v2.zip", tmp_path)
    store = tmp_path / "stores" / name
    before = distgp.info(store)

    def add(rows, **settings):
        tables = {"schema": {"tables": {"orders": {"path": rows}}}} if "customer" in more else {"edges": rows}
        return run_shard(tmp_path, **tables, out=store, append=True, **settings).manifest

    rows = pd.read_csv(tmp_path / again)
    with pytest.raises(InputError, match="--overlap"):
        add(rows)
    repeated = add(rows, overlap="replace")
    assert repeated.fingerprint == before["fingerprint"]
    grown = add(pd.DataFrame([more]))
    assert grown.continues(before["fingerprint"]) and len(grown.segments) == len(repeated.segments) + 1
    assert sum(grown.history) == sum(repeated.history) + 2 * grown.is_relational
