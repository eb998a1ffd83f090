"""Files as databases and their tools export them."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch_geometric.data import Data, HeteroData, TemporalData

import distgp
from distgp.errors import InputError
from tests.ingest.helpers import given_pairs, ids, labels, run_shard, shard_files


def shard_tables(folder, **tables):
    """Each table is an entry of a schema, whose `path` may be a file's content. Returns the store and its PyG data."""
    for name, table in tables.items():
        if isinstance(table["path"], str) and "\n" in table["path"]:
            (folder / f"{name}.csv").write_text(table["path"])
            table["path"] = str(folder / f"{name}.csv")
    store = run_shard(folder, schema={"tables": tables}).location.uri
    return store, distgp.to_pyg(store)


def by_id(rows, column=0):
    return dict(zip(np.asarray(rows.id).tolist(), rows.x[:, column].tolist(), strict=True))


def links(data, name):
    src, dst = data[name].edge_index.numpy()
    return sorted(
        zip(np.asarray(data[name[0]].id)[src].tolist(), np.asarray(data[name[2]].id)[dst].tolist(), strict=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        'id,cost,title\n1,10,"a 12\\" record, used"\n2,20,plain\n3,30,"\\"best\\", they say"\n',
        'id,cost,title\n1,10,"C:\\"\n2,20,"say ""so"", twice"\n3,30,"D:\\music\\"\n',
        'id\ttitle\tcost\n1\t"Heroes\t10\n2\tLow\t20\n3\ta single of 7"\t30\n',
        'id\ttitle\tcost\n1\t"two\nlines"\t10\n2\tLow\t20\n3\tLodger\t30\n',
        "id,cost,title\n--,----,-----\n1,10,a\n2,20,b\n3,30,c\n\n(3 rows affected)\n",
        " id | cost | title\n----+------+------\n  1 |   10 | a\n  2 |   20 | b\n  3 |   30 | c\n(3 rows)\n",
        'id::title::cost\n1::Alien: Covenant::10\n2::"Crocodile" Dundee, The::20\n3::Heat::30\n',
    ],
)
def test_quotes_rules_and_separators_lose_no_row(tmp_path, content):
    _, data = shard_tables(tmp_path, things={"path": content, "key": "id", "ignore": ["title"]})
    assert by_id(data["things"]) == {1: 10, 2: 20, 3: 30}


@pytest.mark.parametrize(
    ("log", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/1.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_with_its_own_log_is_refused_by_name(tmp_path, log, name):
    for file in (tmp_path / "table" / log, tmp_path / "table/data/day=1/a.parquet"):
        file.parent.mkdir(parents=True)
        file.write_text("{}")
    pd.DataFrame({"src": [1], "dst": [2]}).to_parquet(file)
    with pytest.raises(InputError, match=f"{name} format"):
        run_shard(tmp_path, edges=tmp_path / "table")


def test_sparks_timestamps_do_not_wrap_round(tmp_path):
    times = pa.array(np.array(["2024-05-01", "9999-12-31", "2024-05-03"], "M8[us]"))
    rows = pa.table({"src": [1, 2, 3], "dst": [2, 3, 1], "when": times})
    pq.write_table(rows, tmp_path / "e.parquet", use_deprecated_int96_timestamps=True)
    store = run_shard(tmp_path, edges=tmp_path / "e.parquet", time="when")
    assert distgp.info(store.location.uri)["time_range"] == {"first": "2024-05-01", "last": "2024-05-03"}


@pytest.mark.parametrize(
    "times",
    [
        ["Mar  5 2021  2:00PM", "Mar 25 2021 11:00PM"],
        ["05-MAR-2021 02.00.00.000000 PM", "25-MAR-2021 11.00.00.000000 PM"],
        ["2021-03-05T09:00:00-05:00[America/New_York]", "2021-03-25T19:00:00-04:00[America/New_York]"],
        ["2021030514", "2021032523"],
        ["202103051400", "000000000000", "202103252300"],
        ["2021-03-05 14:00:00", "0000-00-00 00:00:00.000", "-infinity", "2021-03-25 23:00:00"],
    ],
)
def test_times_as_databases_print_them(tmp_path, times):
    store = shard_files(tmp_path, edges="src,dst,at\n" + "".join(f"1,2,{one}\n" for one in times), time="at")
    span = distgp.info(store.location.uri)["time_range"]
    assert span == {"first": "2021-03-05 14:00:00", "last": "2021-03-25 23:00:00"}


@pytest.mark.parametrize("written", ["annotated", "bytes", "objects"])
def test_uuids_meet_their_usual_spelling(tmp_path, written):
    keys = [uuid.UUID(int=number << 100) for number in (1, 2)]
    raw = pa.array([key.bytes for key in keys], pa.binary(16))
    pq.write_table(pa.table({"id": raw.cast(pa.uuid()) if written == "annotated" else raw}), tmp_path / "u.parquet")
    users = pd.DataFrame({"id": keys}) if written == "objects" else str(tmp_path / "u.parquet")
    visits = {"path": f"user,pages\n{keys[1]},4\n", "links": {"user": "users"}}
    _, data = shard_tables(tmp_path, users={"path": users, "key": "id"}, visits=visits)
    assert links(data, ("visits", "user", "users")) == [(0, str(keys[1]))]


def test_keys_and_links_of_several_columns(tmp_path):
    (tmp_path / "rooms.csv").write_text("wing,no,seats\na|b,c,10\na,b|c,20\neast,7,30\n")
    (tmp_path / "talks.csv").write_text("on,side,room\nx,east,7.0\ny,a,b|c\nz,east,\n")
    (tmp_path / "schema.yaml").write_text(
        "tables:\n  rooms: {path: rooms.csv, key: [wing, no]}\n"
        "  talks:\n    path: talks.csv\n    key: on\n    links:\n      [side, room]: rooms\n"
    )
    data = distgp.to_pyg(run_shard(tmp_path, schema=tmp_path / "schema.yaml").location.uri)
    seats = by_id(data["rooms"])
    assert len(seats) == 3 and seats["east|7"] == 30
    assert [(talk, seats[room]) for talk, room in links(data, ("talks", "side,room", "rooms"))] == [
        ("x", 30),
        ("y", 20),
    ]


@pytest.mark.parametrize("genres", [["pop|rock", "rock|pop", "jazz"], [["pop", "rock"], ["rock", "pop"], ["jazz"]]])
def test_each_tag_is_a_feature(tmp_path, genres):
    _, data = shard_tables(tmp_path, songs={"path": pd.DataFrame({"id": range(9), "genres": genres * 3}), "key": "id"})
    x = data["songs"].x[np.asarray(data["songs"].id).argsort()]
    assert x.sum(1).tolist() == [2, 2, 1] * 3 and torch.equal(x[0], x[1]) and x[0] @ x[2] == 0


def test_cells_that_only_look_like_vectors_are_read(tmp_path):
    content = 'id,age,phone,teams\n1,30,020 7946 0000,"{4,9}"\n2,40,0161 4960000,{4}\n3,50,020 7946 0002,{}\n'
    _, data = shard_tables(tmp_path, people={"path": content, "key": "id"})
    assert by_id(data["people"]) == {1: 30, 2: 40, 3: 50}


def test_types_overrule_the_guess(tmp_path):
    content = "id,cost\n1,2.5\n2,#REF!\n3,#DIV/0!\n"
    _, data = shard_tables(tmp_path, things={"path": content, "key": "id", "types": {"cost": "number"}})
    assert data["things"].x.shape == (3, 1) and by_id(data["things"])[1] == 2.5
    _, data = shard_tables(tmp_path, things={"path": "zip\n1011\n1011\n2511\n2511\n", "types": {"zip": "category"}})
    assert data["things"].x.sum(0).tolist() == [2, 2]


def test_a_store_remembers_its_decimal_mark(tmp_path):
    with pytest.raises(InputError, match="decimal mark or a thousands separator"):
        shard_tables(tmp_path, bills={"path": "id;total\n3;12.000\n4;75\n", "key": "id"})
    (tmp_path / "bills.csv").rename(tmp_path / "new.csv")
    store, _ = shard_tables(tmp_path, bills={"path": "id;total\n1;2.000,25\n2;0,5\n", "key": "id"})
    distgp.shard(schema={"tables": {"bills": {"path": tmp_path / "new.csv"}}}, out=store, append=True, workers=1)
    assert by_id(distgp.to_pyg(store)["bills"]) == {1: 2000.25, 2: 0.5, 3: 12000, 4: 75}


def test_a_quiet_day_and_a_single_partition_are_appended(tmp_path):
    for day in (1, 2, 3):
        folder = tmp_path / ("sales" if day < 3 else "new") / f"day=2024-06-0{day}"
        folder.mkdir(parents=True)
        pd.DataFrame({"id": [day], "total": [10 * day]}).to_parquet(folder / "part-0.parquet")
    (tmp_path / "none.csv").write_text("id,total,day\n")
    store, _ = shard_tables(tmp_path, sales={"path": str(tmp_path / "sales"), "key": "id", "time": "day"})
    for path in (tmp_path / "none.csv", folder):
        distgp.shard(schema={"tables": {"sales": {"path": path}}}, out=store, append=True, workers=1)
    assert by_id(distgp.to_pyg(store)["sales"]) == {1: 10, 2: 20, 3: 30}
    assert distgp.info(store)["time_range"]["last"] == "2024-06-03"


@pytest.mark.parametrize("header", ["book_id,loan,reader_id", "bookId,day,readerId"])
def test_kinds_find_their_columns_by_name(tmp_path, header):
    store = shard_files(tmp_path, edges=f"{header}\n10,500,1\n11,501,1\n10,502,2\n", kinds="reader,book")
    assert given_pairs(store) == [(1, 10), (1, 11), (2, 10)]


def test_the_sources_of_links_may_keep_their_columns_name(tmp_path):
    rows = "".join(f"{reader},{(reader + step) % 9}\n" for reader in range(12) for step in range(3))
    store = shard_files(tmp_path, edges=f"reader_id,book_id\n{rows}", kinds="reader,book").location.uri
    distgp.tune(store, links=True, out=tmp_path / "prompts", workers=1)
    own, usual = (
        distgp.predict(tmp_path / "prompts", items=pd.DataFrame({name: [1, 2]}), top=2) for name in ("reader_id", "src")
    )
    assert len(own) == 4 and own.equals(usual)


def test_two_id_spaces_are_not_merged(tmp_path):
    edges = ":START_ID(Person),:END_ID(City)\n1,1\n1,2\n2,1\n"
    with pytest.raises(InputError, match="--kinds"):
        shard_files(tmp_path, edges=edges)
    assert len(ids(shard_files(tmp_path, edges=edges, kinds="person,city"))) == 4


def test_a_databases_null_is_no_class(tmp_path):
    store = shard_files(tmp_path, edges="src,dst\n1,2\n3,4\n", nodes="id,label\n1,t\n2,\\N\n3,f\n4,NULL\n")
    assert dict(zip(ids(store), labels(store), strict=True)) == {1: "t", 2: None, 3: "f", 4: None}


def test_a_header_that_lacks_names_is_the_named_cause(tmp_path):
    edges = "user_id,item_id,timestamp,features\n1,2,5,0.1,0.2\n2,3,6,0.3,0.4\n3,1,7,0.5,0.6\n"
    with pytest.raises(InputError, match="line 1: has 4 names, but line 2 has 5 cells"):
        shard_files(tmp_path, edges=edges, time="timestamp", kinds="user,item")


@pytest.mark.parametrize("is_temporal", [False, True])
def test_pygs_times_survive_the_way_in_and_out(tmp_path, is_temporal):
    ends, times, values = torch.tensor([[0, 0, 1, 2], [1, 1, 2, 3]]), torch.tensor([5, 9, 7, 8]), torch.eye(4)
    data = TemporalData(*ends, times, values) if is_temporal else Data(None, ends, values, time=times, num_nodes=4)
    for _ in range(2):
        data = distgp.to_pyg(run_shard(tmp_path, dataset=data).location.uri)
        order = data.edge_attr.argmax(1).argsort()
        assert data.time[order].tolist() == times.tolist()
        assert np.asarray(data.id)[data.edge_index[:, order]].tolist() == ends.tolist()


@pytest.mark.parametrize("attribute", ["edge_type", "edge_label", "y"])
def test_timed_edges_keep_their_labels(tmp_path, attribute):
    ends, times, classes = torch.tensor([[0, 0, 1, 2], [1, 2, 2, 3]]), torch.tensor([5, 9, 7, 8]), [1, 0, 2, 1]
    data = TemporalData(*ends, times) if attribute == "y" else Data(torch.eye(5), ends, time=times)
    data[attribute] = torch.tensor(classes)
    store = run_shard(tmp_path, dataset=data)
    assert store.manifest.time
    back = distgp.to_pyg(store.location.uri)
    assert sorted(torch.vstack([back.id[back.edge_index], back.edge_y]).T.tolist()) == [
        list(edge) for edge in zip(*ends.tolist(), classes, strict=True)
    ]


def timed_nodes(**changes):
    given = {"x": torch.eye(5), "y": torch.tensor([0, 1, 0, 1, 1]), "time": torch.arange(5) * 10}
    return Data(**given | {"edge_index": torch.tensor([[0, 1, 2], [1, 2, 3]])} | changes)


def test_timed_nodes_may_be_numpy_arrays(tmp_path):
    data = timed_nodes()
    arrays = Data(**{name: values.numpy() for name, values in data}, num_nodes=5)
    back = distgp.to_pyg(run_shard(tmp_path, dataset=arrays, directed=True).location.uri)["nodes"]
    assert all(torch.equal(back[name][back.id.argsort()], data[name]) for name in ("x", "y", "time"))


def test_the_edge_types_of_timed_nodes_keep_their_meaning(tmp_path):
    first = run_shard(tmp_path, dataset=timed_nodes(edge_type=torch.tensor([3, 9, 9]))).location.uri
    later = run_shard(tmp_path, dataset=timed_nodes(edge_type=torch.tensor([9, 9, 9])), like=first)
    assert [(one.name, one.links) for one in later.manifest.relations] == [("3", 0), ("9", 3)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": torch.tensor([[0, -1], [1, 2]])}, "ends at -1"),
        ({"edge_weight": torch.ones(2)}, "edge_weight of the edges has 2 rows, but needs 3"),
    ],
)
def test_the_edges_of_timed_nodes_are_checked(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        run_shard(tmp_path, dataset=timed_nodes(**change))


def test_the_times_of_nodes_do_not_cost_the_labels_of_edges(tmp_path):
    ends = torch.tensor([[0, 1, 2], [1, 2, 3]])
    data = Data(torch.eye(5), ends, time=torch.arange(5), edge_label=torch.tensor([0, 1, 0]))
    manifest = run_shard(tmp_path, dataset=data).manifest
    assert manifest.labels["edge"][0].labelled == 3
    assert any("the times are left out" in note for note in manifest.notes)


def test_timed_edges_can_be_appended_to_a_store_without_times(tmp_path):
    store = run_shard(tmp_path, dataset=Data(torch.eye(4), torch.tensor([[0, 1], [1, 2]]))).location.uri
    later = Data(torch.eye(4), torch.tensor([[2], [3]]), edge_time=torch.tensor([9]))
    assert distgp.to_pyg(distgp.shard(dataset=later, out=store, append=True)).num_edges == 3


@pytest.mark.parametrize("edge_time", [None, [50, 60, 70]])
def test_the_times_of_a_datas_nodes_survive(tmp_path, edge_time):
    ends, times = torch.tensor([[0, 1, 2], [1, 2, 3]]), [10, 40, 20, 30, 45]
    data = Data(torch.eye(5), ends, y=torch.tensor([0, 1, 0, 1, 1]), time=torch.tensor(times))
    data.edge_type = torch.tensor([7, 7, 3])
    data.edge_time = edge_time and torch.tensor(edge_time)
    back = distgp.to_pyg(run_shard(tmp_path, dataset=data).location.uri)
    own = back["nodes"].id
    assert back["nodes"].time[own.argsort()].tolist() == times
    assert back["nodes"].y[own.argsort()].tolist() == data.y.tolist()
    found = [torch.vstack([own[one.edge_index], one.time]).T.tolist() for one in back.edge_stores]
    first, second, third = edge_time or (40, 40, 30)  # An edge exists once both of its ends do.
    assert list(map(sorted, found)) == [[[2, 3, third]], [[0, 1, first], [1, 2, second]]]


def test_the_weights_of_hetero_data_survive(tmp_path):
    data = HeteroData(user={"num_nodes": 2}, song={"num_nodes": 2})
    data["user", "plays", "song"].update(
        {"edge_index": torch.tensor([[0, 1], [1, 0]]), "edge_weight": torch.tensor([3.0, 8.0])}
    )
    back = distgp.to_pyg(run_shard(tmp_path, dataset=data).location.uri)
    plays = back["user", "plays", "song"]
    users = np.asarray(back["user"].id)[plays.edge_index[0]]
    assert dict(zip(users.tolist(), plays.edge_weight.tolist(), strict=True)) == {0: 3, 1: 8}
