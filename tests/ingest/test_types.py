"""One typing of columns: wherever a column stands, it gets the same type, which the store then keeps."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

import distgp
from distgp import InputError
from distgp.store.reader import Store
from tests.ingest.helpers import features, labels, notes, run_shard, shard_files

ROWS = 60
IDS = [f"n{row}" for row in range(ROWS)]
RING = pd.DataFrame({"src": IDS, "dst": np.roll(IDS, 1)})
DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(3 * row) for row in range(ROWS)]
#: Columns as people write them, each with its type.
COLUMNS = {
    "whole": ([str(row * row % 47) for row in range(ROWS)], "number"),
    "money": ([f"${row}.50" for row in range(ROWS)], "number"),
    "truth": (["true", "FALSE"] * 30, "number"),
    "pending": (["pending" if row % 9 == 0 else f"{row}.5" for row in range(ROWS)], "number"),
    "codes": (["1", "2", "retired"] * 20, "category"),
    "colour": (["red", "green", "blue"] * 20, "category"),
    "phone": (["555 123 4567", "555 987 6543"] * 30, "category"),
    "genres": (["drama|war", "war", "comedy|drama"] * 20, "tags"),
    "braces": (["{a,b}", "{b}", "{a,c}"] * 20, "tags"),
    "printed": (["['a', 'b']", "['b']", "[]"] * 20, "tags"),
    "position": ([f"[{row}.5, 0.25]" for row in range(ROWS)], "vector"),
    "bits": (["0 1 0 1 1 0 0 1", "1 1 0 0 0 0 1 0"] * 30, "vector"),
    "iso": ([day.isoformat() for day in DAYS], "date"),
    "worded": ([day.strftime("%d %b %Y") for day in DAYS], "date"),
    "compact": ([day.strftime("%Y%m%d") for day in DAYS], "date"),
    "unix": ([str(1_700_000_000 + 86_400 * (row // 2)) for row in range(ROWS)], "date"),
    "revenue": ([str(1_700_000_000 + 86_400 * (row // 2)) for row in range(ROWS)], "number"),
    "last_price": ([str(1_700_000_000 + 86_400 * (row // 2)) for row in range(ROWS)], "number"),
    "postal": (["01234", "94103", "60601"] * 20, "category"),
}


def saved_types(store, table):
    """The type of each column that a store has kept of one input table."""
    manifest = store.manifest
    columns = manifest.tables[0].columns if manifest.tables else manifest.reading.encoders[table].columns
    return {column.name: column.type for column in columns}


def test_a_column_has_one_type_in_a_schema_a_node_table_and_an_edge_table(tmp_path):
    cells = pd.DataFrame({name: values for name, (values, _) in COLUMNS.items()})
    cells.assign(id=IDS).to_csv(tmp_path / "nodes.csv", index=False)
    cells.join(RING).assign(time=range(ROWS)).to_csv(tmp_path / "edges.csv", index=False)
    expected = {name: holds for name, (_, holds) in COLUMNS.items() if holds != "date"}

    linked = run_shard(tmp_path, schema={"tables": {"things": {"path": str(tmp_path / "nodes.csv"), "key": "id"}}})
    plain = run_shard(tmp_path, edges=RING, nodes=tmp_path / "nodes.csv", missing="zero")
    timed = run_shard(tmp_path, edges=tmp_path / "edges.csv", time="time", missing="zero")
    assert saved_types(linked, "things") == saved_types(plain, "nodes") == saved_types(timed, "edges") == expected
    assert '"iso", "worded", "compact", "unix" (looks like a date)' in notes(plain)
    assert '"pending" count as blank' in notes(plain)


def test_labels_and_items_take_the_same_columns_for_dates(tmp_path):
    store = run_shard(tmp_path, edges=RING).location.uri
    for name in ("iso", "worded", "compact"):
        given = pd.DataFrame({"id": IDS, "label": ["a", "b"] * 30, name: COLUMNS[name][0]})
        given.to_csv(tmp_path / "labels.csv", index=False)
        with pytest.raises(InputError, match=f'"{name}" holds times, but the store has none'):
            distgp.tune(store, labels=tmp_path / "labels.csv", method="floor", out=tmp_path / name, workers=1)


def test_a_files_own_types_come_first(tmp_path):
    digits = [10001, 94103, 60601] * 20
    columns = {"id": IDS, "as_text": list(map(str, digits)), "as_integer": digits, "price": ["1.50", "2.25"] * 30}
    pq.write_table(pa.table(columns), tmp_path / "nodes.parquet")
    expected = {"as_text": "category", "as_integer": "number", "price": "number"}
    assert saved_types(run_shard(tmp_path, edges=RING, nodes=tmp_path / "nodes.parquet"), "nodes") == expected
    schema = {"tables": {"things": {"path": str(tmp_path / "nodes.parquet"), "key": "id"}}}
    assert saved_types(run_shard(tmp_path, schema=schema), "things") == expected


def test_numbers_that_pandas_calls_categorical_are_a_category(tmp_path):
    nodes = pd.DataFrame({"id": IDS, "grade": pd.Categorical([1, 2, 3] * 20)})
    assert saved_types(run_shard(tmp_path, edges=RING, nodes=nodes), "nodes") == {"grade": "category"}


def test_a_date_in_digits_is_no_task(tmp_path):
    store = run_shard(tmp_path, edges=RING).location.uri
    given = pd.DataFrame({"id": IDS, "churn": ["a", "b"] * 30, "labelled_on": map(int, COLUMNS["compact"][0])})
    scores = distgp.tune(store, labels=given.assign(fraud=[0, 0, 1] * 20), method="floor", out=tmp_path / "prompts")
    assert sorted(scores.task) == ["churn", "fraud"]


@pytest.mark.parametrize("declared", ["tags", "vector"])
@pytest.mark.parametrize("cell", [{"a": 1}, b"\xff"])
def test_a_declared_type_does_not_make_any_column_readable(tmp_path, declared, cell):
    with pytest.raises(InputError, match=r'column "odd" holds .* cannot be read'):
        run_shard(tmp_path, edges=RING, nodes=pa.table({"id": IDS, "odd": [cell] * ROWS}), types={"odd": declared})


EDGES = "src,dst\na,b\nb,c\n"
NODES = "id,zip,born,skills,size\na,10,1970-01-11,x;y,1\nb,20,1970-01-21,y,2\nc,10,1970-02-01,z;x,soon\n"
TYPES = "zip=category,born=date,skills=tags,size=number"


def test_types_overrule_the_guesses_and_an_append_keeps_them(tmp_path):
    store = shard_files(tmp_path, edges=EDGES, nodes=NODES, types=TYPES, missing="zero")
    assert store.manifest.node_features.names == [
        *("zip=10", "zip=20", "born", "skills=x", "skills=y", "skills=z", "size")
    ]
    assert features(store).tolist() == [[1, 0, 10, 1, 1, 0, 1], [0, 1, 20, 0, 1, 0, 2], [1, 0, 31, 1, 0, 1, 0]]
    more = "id,zip,born,skills,size\nd,20,1970-01-06,z,later\n"
    grown = shard_files(tmp_path, edges="src,dst\nc,d\n", nodes=more, out=store.location.uri, append=True)
    assert features(grown)[-1].tolist() == [0, 1, 5, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ("zpi=category", 'has no column "zpi" for --types. Did you mean "zip"'),
        ("zip=word", "should be 'number', 'category', 'tags', 'date' or 'vector'"),
        ("zip", "write each as COLUMN=TYPE"),
        ("id=category", '--types is for features, and "id" is not a feature'),
        ("skills=vector", 'line 3, column "skills": "y" does not have 2 values'),
    ],
)
def test_wrong_types_are_refused_with_the_cause(tmp_path, types, message):
    with pytest.raises(InputError, match=message):
        shard_files(tmp_path, edges=EDGES, nodes=NODES, types=types, ignore="size")


@pytest.mark.parametrize(("first", "later"), [("", ".0"), (".0", "")])
def test_a_category_reads_whole_numbers_and_blanks_in_any_spelling(tmp_path, first, later):
    nodes = f"id,code,size\na,1{first},5\nb,2{first},6\nc,NULL,7\n"
    store = shard_files(tmp_path, edges=EDGES, nodes=nodes, types="2=category")
    assert store.manifest.node_features.names == ["code=1", "code=2", "size"]
    more = f"id,size,code\nd,8,2{later}\ne,9,1{later}\nf,9,\\N\n"  # The store remembers the column, not its number.
    grown = shard_files(tmp_path, nodes=more, out=store.location.uri, append=True)
    assert features(grown)[2:].tolist() == [[0, 0, 7], [0, 1, 8], [1, 0, 9], [0, 0, 9]]


def test_a_declared_category_is_not_split(tmp_path):
    store = shard_files(tmp_path, edges=EDGES, nodes="id,style\na,A|B\nb,A\nc,B\n", types="style=category")
    assert store.manifest.node_features.names == ["style=A", "style=A|B", "style=B"]
    grown = shard_files(tmp_path, nodes="id,style\nd,A|B\n", out=store.location.uri, append=True)
    assert features(grown)[-1].tolist() == [0, 1, 0]


def test_one_appended_row_may_have_only_new_tags(tmp_path):
    store = shard_files(tmp_path, edges=EDGES, nodes="id,style\na,A|B\nb,A\nc,B\n")
    grown = shard_files(tmp_path, nodes="id,style\nd,noir|western\n", out=store.location.uri, append=True)
    assert features(grown)[-1].tolist() == [0, 0]


def test_an_append_cannot_change_a_type(tmp_path):
    store = shard_files(tmp_path, edges=EDGES, nodes=NODES, ignore="size")
    with pytest.raises(InputError, match='the earlier store has no category column "zip"'):
        shard_files(tmp_path, nodes=NODES, types="zip=category", out=store.location.uri, append=True)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    later=st.lists(st.lists(st.sampled_from(["pop", "rock", "folk, old", "jazz"]), min_size=1, unique=True), min_size=1)
)
def test_appended_tags_are_split_as_the_first_export_was(tmp_path_factory, later):
    """A few appended cells do not show whether a comma separates tags, but the store's own tags do."""
    folder = tmp_path_factory.mktemp("tags")
    tags = ["folk, old", "jazz", "pop", "rock"]
    first = pd.DataFrame({"id": IDS, "style": ["pop|rock", "folk, old|jazz", "jazz|pop"] * 20})
    store = run_shard(folder, edges=RING, nodes=first)
    more = pd.DataFrame({"id": [f"m{row}" for row in range(len(later))], "style": list(map("|".join, later))})
    grown = run_shard(folder, nodes=more, out=store.location.uri, append=True)
    assert features(grown)[ROWS:].tolist() == [[tag in own for tag in tags] for own in later]


def test_each_appended_label_keeps_its_own_type(tmp_path):
    """Alone, the appended codes would look like amounts, and the appended amounts could be either."""
    first = pd.DataFrame({"id": IDS, "label_code": [7, 300] * 30, "label_amount": np.arange(ROWS) + 0.5})
    store = run_shard(tmp_path, edges=RING, nodes=first)
    codes, amounts = [row**3 + 1000 for row in range(12)], [100, 250, 900, 40, 7000, 100] * 2
    more = pd.DataFrame({"id": [f"m{row}" for row in range(12)], "label_code": codes, "label_amount": amounts})
    grown = run_shard(tmp_path, nodes=more, out=store.location.uri, append=True)
    assert labels(grown, index=0)[ROWS:] == codes
    assert labels(grown, index=1)[ROWS:] == amounts


def test_a_labelled_pyg_graph_is_recognised_when_it_is_appended_again(tmp_path):
    data = Data(edge_index=torch.tensor([[0, 1], [1, 2]]), edge_weight=torch.ones(2), y=torch.tensor([0, 1, 0]))
    data.num_nodes = 3
    store = run_shard(tmp_path, dataset=data, overlap="add")
    again = Store.open(distgp.shard(dataset=data, out=store.location.uri, append=True, workers=1))
    assert again.table("edges", ["weight"])["weight"].to_pylist() == [1, 1]


@pytest.mark.parametrize("header", ["id,status,active", "node,status,active,age"])
def test_a_header_may_repeat_a_value_from_further_down(tmp_path, header):
    rows = ["a,active,yes,3", "b,gone,no,4", "c,active,no,5"]
    width = header.count(",") + 1
    nodes = "\n".join([header, *(",".join(row.split(",")[:width]) for row in rows)])
    store = shard_files(tmp_path, edges=EDGES, nodes=nodes)
    assert store.manifest.nodes == 3
    assert store.manifest.node_features.names[:2] == ["status=active", "status=gone"]
