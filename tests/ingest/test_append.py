"""A store that was appended to holds the graph of one that was sharded whole."""

import shutil
from collections import Counter
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

import distgp
from distgp.errors import DistgpError, InputError
from distgp.ingest.append import segment
from distgp.store.decode import decode_features
from distgp.store.reader import NodeTypeIndex, Store
from tests import shop
from tests.ingest.helpers import labels, run_shard, shard_files
from tests.ingest.test_schema import FILES, hetero_data, shard_schema


def append(store, **tables):
    return shard_files(Path(store.location.uri).parent, out=store.location.uri, append=True, **tables)


def content(store):
    """All that readers get, under the user's ids, and what the manifest counts."""
    manifest = store.manifest
    nodes = store.table("nodes", store.schema("nodes").names).to_pandas()
    kinds = nodes.kind if manifest.kinds else NodeTypeIndex(manifest).type_of(np.arange(len(nodes)))
    names = np.array([f"{kind}:{name}" for kind, name in zip(kinds, nodes.id, strict=True)])
    if not manifest.tables:
        nodes["x"] = list(decode_features(store))
    tables = {"nodes": nodes.assign(id=names).sort_values("id")}
    for name in ("edges", "history")[: 1 + manifest.is_relational]:
        rows = store.table(name, store.schema(name).names).to_pandas()
        assert rows.dst.is_monotonic_increasing
        assert np.bincount(
            store.bounds[1:].searchsorted(rows.dst, "right"), minlength=len(manifest.parts)
        ).tolist() == (manifest.history if name == "history" else [part.edges for part in manifest.parts])
        order = ["dst"] if name == "history" else ["dst", "src"]
        tables[name] = rows.assign(src=names[rows.src], dst=names[rows.dst]).sort_values(order, kind="stable")
    if manifest.graphs:
        tables["graphs"] = store.table("graphs", store.schema("graphs").names).to_pandas()
        tables["graphs"] = tables["graphs"].drop(columns="group", errors="ignore")
    for level, columns in manifest.labels.items():
        for number, column in enumerate(columns):
            if column.classes is not None:
                table = tables[f"{level}s"]
                table[f"label_{number}"] = table[f"label_{number}"].map(dict(enumerate(column.classes)))
    counted = {level: [column.labelled for column in columns] for level, columns in manifest.labels.items()}
    return (
        {name: table.to_csv(index=False) for name, table in tables.items()},
        counted,
        manifest.relations,
        manifest.time,
    )


def files(store):
    folder = Path(store.location.uri)
    return {file: file.is_dir() or file.read_bytes() for file in folder.parent.rglob("*") if folder in file.parents}


#: Each row has a day, two small numbers that become its ids, and a value. So equal rows are common.
ROWS = st.lists(st.tuples(*(st.integers(0, top) for top in (3, 4, 4, 2))), min_size=6, max_size=24).map(
    lambda rows: pd.DataFrame(sorted(rows, key=lambda row: row[0]), columns=["day", "src", "dst", "value"])
)
OVERLAPS = st.sampled_from([None, "add", "replace"])


def cut_into_exports(rows, data, are_totals, overlap):
    """Return the rows of each export. Those of `--overlap add` are further events, and one of them may come twice.

    The others cover whole days, and reach back over earlier exports: to the first day if their weights are totals.
    """
    if overlap == "add" or (overlap is None and data.draw(st.booleans())):
        cuts = sorted(data.draw(st.sets(st.integers(1, len(rows) - 1), min_size=1, max_size=3)))
        exports = [rows[start:stop] for start, stop in pairwise([0, *cuts, len(rows)])]
    else:
        days = rows.day.unique()
        firsts = [0 if are_totals else data.draw(st.sampled_from(days[: n + 1])) for n in range(len(days))]
        exports = [rows[rows.day.between(first, last)] for first, last in zip(firsts, days, strict=True)]
    cells = [sorted(rows.drop(columns=["day"] * are_totals).to_numpy().tolist()) for rows in exports]
    assume(all(cells.count(one) == 1 for one in cells))  # an export with the rows of another is that file again
    return [*exports, data.draw(st.sampled_from(exports)).iloc[::-1]]


def check_appends(folder, first, later, whole, overlap):
    store = run_shard(folder, **first, parts=2)
    expected = content(run_shard(folder, **whole, like=store.location.uri, parts=3))
    for number, tables in enumerate(later):
        before = files(store)
        try:
            store = append(store, **tables, overlap=None if number else overlap)
        except InputError as error:
            assert overlap is None and "--overlap" in str(error) and files(store) == before
            return
    assert content(store) == expected


def is_mirrored(rows, columns):
    rows = rows[rows.src != rows.dst]
    forward, backward = (sorted(rows[[*ends, *columns]].to_numpy().tolist()) for ends in permutations(["src", "dst"]))
    return bool(forward) and forward == backward


@settings(max_examples=30, derandomize=True)
@given(
    ROWS, st.sets(st.sampled_from(["directed", "time", "nodes", "label", "kinds", "unweighted"])), OVERLAPS, st.data()
)
def test_appended_edges_give_what_sharding_the_whole_does(tmp_path_factory, monkeypatch, rows, traits, overlap, data):
    monkeypatch.setattr(segment, "MAX_SEGMENTS", 2)
    exports = cut_into_exports(rows, data, "time" not in traits, overlap)
    if "unweighted" in traits:
        assume(
            len({str(sorted(one[["day", "src", "dst"]].to_numpy().tolist())) for one in exports}) == len(exports) - 1
        )
    assume(not any(is_mirrored(one, ["value", *["day"] * ("time" in traits)]) for one in (rows, *exports)))

    def tables(rows):
        edges = rows[["src", "dst"]].reset_index(drop=True)
        if "unweighted" not in traits:
            edges["weight"] = rows.value.to_numpy() + 0.5
        if "time" in traits:
            edges["when"] = shop.START + rows.day.to_numpy() * shop.DAY
        if "label" in traits:
            edges["label"] = (edges.src + edges.dst).astype(str).radd("c")
        ids = np.unique(edges.dst if "kinds" in traits else edges[["src", "dst"]])
        nodes = pd.DataFrame({"id": ids, "size": ids / 4} | ({"kind": "film"} if "kinds" in traits else {}))
        return {"edges": edges} | ({"nodes": nodes} if "nodes" in traits else {})

    named = {"kinds": "user,film", "time": "when", "label": "edges:label", "directed": True}
    flags = {name: named[name] for name in traits & named.keys()}
    flags |= {"feature_columns": "nodes:size"} if "nodes" in traits else {}
    first, *later = map(tables, exports)
    check_appends(tmp_path_factory.mktemp("append"), first | flags, later, tables(rows), overlap)


@settings(max_examples=12, derandomize=True)
@given(ROWS, OVERLAPS, st.data())
def test_appended_tables_give_what_sharding_the_whole_does(tmp_path_factory, rows, overlap, data):
    def tables(rows):
        customers = pd.DataFrame({"id": np.unique(rows.src)}).assign(age=lambda frame: 20 + frame.id)
        placed = shop.START + rows.day * shop.DAY
        orders = pd.DataFrame({"customer": rows.src, "placed": placed, "receipt": 9e9 + rows.dst, "note": rows.value})
        events = {"time": "placed", "links": {"customer": "customers"}, "ignore": "note"}
        listed = {"customers": {"path": customers, "key": "id"}, "orders": {"path": orders, **events}}
        return {"schema": {"tables": listed}}

    first, *later = map(tables, cut_into_exports(rows, data, False, overlap))
    check_appends(tmp_path_factory.mktemp("append"), first, later, tables(rows), overlap)


def shop_until(day, since=-1):
    """A row's number is its id, so the orders stand as they came."""
    tables = shop.tables(60)
    tables["orders"] = tables["orders"].sort_values("placed", kind="stable")
    times = {"customers": "joined", "orders": "placed"}
    span = (shop.START + (since + 1) * shop.DAY, shop.START + day * shop.DAY)
    return tables | {name: tables[name][tables[name][column].between(*span)] for name, column in times.items()}


def paths_only(tables):
    return {"tables": {name: {"path": rows.reset_index(drop=True)} for name, rows in tables.items()}}


def test_a_schemas_new_rows_some_tables_and_a_fuller_export(tmp_path, monkeypatch):
    monkeypatch.setattr(segment, "MAX_SEGMENTS", 2)
    store = run_shard(tmp_path, schema=shop.schema(shop_until(100)), parts=2)
    whole = run_shard(tmp_path, schema=paths_only(shop_until(300)), like=store.location.uri)
    store = append(store, schema=paths_only(shop_until(150, 100)))
    store = append(store, schema=paths_only({"customers": shop_until(200, 150)["customers"]}))
    store = append(store, schema=paths_only({"orders": shop_until(200, 150)["orders"]}))
    store = append(store, schema=shop.schema(shop_until(300)), overlap="replace")
    assert content(store) == content(whole) and store.manifest.layout == whole.manifest.layout
    assert append(store, schema=shop.schema(shop_until(300))).manifest == store.manifest


def test_two_workers_append_what_one_does(tmp_path, ray_executor):
    stores = [run_shard(tmp_path, schema=shop.schema(shop_until(100)), parts=2, overlap="replace") for _ in range(2)]
    one, two = (append(store, schema=shop.schema(shop_until(300)), workers=n) for n, store in enumerate(stores, 1))
    assert one.manifest.segments and one.manifest.fingerprint == two.manifest.fingerprint


def test_hetero_data_that_has_grown(tmp_path):
    data = hetero_data()
    store = run_shard(tmp_path, dataset=data.subgraph({"paper": torch.arange(20)}))
    assert content(append(store, dataset=data, overlap="replace")) == content(run_shard(tmp_path, dataset=data))


SMILES = ["CCO", "c1ccccc1", "CC(=O)O", "CCN", "C1CC1", "OCCO"]


@pytest.mark.parametrize("named", [True, False])
def test_molecules(tmp_path, named):
    pytest.importorskip("rdkit")
    table = pd.DataFrame({"smiles": SMILES, "label": [0, 1, 0, 1, 1, 2]})
    table = table.assign(id=list("abcdef")) if named else table
    store = run_shard(tmp_path, graphs=table[:3], parts=2)
    for rows in (table[:3], table[3:5], table[3:5]):
        store = append(store, graphs=rows.reset_index(drop=True))
    store = append(store, graphs=table[[True, False, False, True, True, True]], overlap="replace")
    assert content(store) == content(run_shard(tmp_path, graphs=table))
    with pytest.raises(InputError, match=r'graph ".*" is in the store already, with other values for the label'):
        append(store, graphs=table.assign(label=7))


def test_graphs_from_tables_and_from_pyg(tmp_path):
    edges = pd.DataFrame({"graph": list("aabbcc"), "src": [0, 1, 0, 0, 0, 2], "dst": [1, 2, 1, 2, 1, 1]})
    store = append(run_shard(tmp_path, edges=edges[:4]), edges=edges[4:].reset_index(drop=True))
    assert content(store) == content(run_shard(tmp_path, edges=edges))
    with pytest.raises(InputError, match='the graph of node "a/0" is in the store already, with other edges'):
        append(store, edges=edges.assign(dst=[2, 2, 1, 2, 1, 1]))

    graphs = [
        Data(torch.full((2, 1), float(n)), torch.tensor([[0, 1], [1, 0]]), y=torch.tensor([n % 2])) for n in range(5)
    ]
    store = append(append(run_shard(tmp_path, dataset=graphs[:3]), dataset=graphs[3:]), dataset=graphs[3:])
    assert content(store) == content(run_shard(tmp_path, dataset=graphs))


EDGES = "src,dst\n1,2\n2,3\n"
NODES = "id,age,label\n1,10,a\n2,20,b\n3,35,a\n"


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"nodes": "id,age,city\n4,5,oslo\n"}, 'nodes.csv: has the column "city", which the store lacks'),
        ({"nodes": "id,label\n4,a\n"}, 'nodes.csv: has no column "age"'),
        ({"nodes": "id,age\n4,5\n2,21\n"}, 'nodes.csv: node "2" is in the store already, with other values'),
        ({"nodes": "id,age,label\n2,20,a\n"}, 'node "2" .* with other values for the label "label"'),
        ({"nodes": "id,age,label\n2,20,\n4,5,a\n"}, 'node "2" .* with other values for the label "label"'),
        ({"nodes": "id,age\nfour,5\n"}, 'ids are integers, and "four" is not'),
        ({"nodes": "id,age\n4,\n"}, 'nodes.csv line 2, column "age"'),
        ({"edges": "src,dst\n1,3\n1,9\n"}, 'edges.csv line 3, column "dst": node "9" is not in the store'),
        ({"edges": "src,dst,weight\n1,3,2\n"}, "only one has weighted edges"),
        ({"edges": "src,dst\n1,3\n", "directed": True}, "only one has directed edges"),
        ({"edges": "src,dst,label\n1,3,x\n3,3,y\n"}, '"label", which the store lacks'),
        ({"edges": "src,dst\n1,3\n", "overwrite": True}, "--append and --overwrite cannot be combined"),
    ],
)
def test_a_refused_append_changes_nothing(tmp_path, tables, message):
    store = shard_files(tmp_path, edges=EDGES, nodes=NODES)
    before = files(store)
    with pytest.raises(InputError, match=message):
        append(store, **tables)
    assert files(store) == before


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"customers": "id,joined,age\n7,2024-01-05,31\n"}, 'row "7" of table "customers" .* in its columns'),
        ({"customers": "id,joined,age\n7,2024-01-04,30\n"}, 'row "7" of table "customers" .* for its time'),
        ({"orders": "no,customer,placed\na,8,2024-01-06\n"}, 'row "a" of table "orders" .* column "customer"'),
        ({"orders": "no,customer,placed\na,,2024-01-06\n"}, 'row "a" of table "orders" .* column "customer"'),
        ({"customers": "id,joined,age\n9,2024-01-05,31 years\n"}, 'line 2, column "age": "31 years" is not a number'),
        ({"orders": "no,customer,placed\nd,9,2024-03-01\n"}, 'line 2, column "customer": "9" is not a key'),
        ({"notes": "order,length,mood\na,3,ok\n"}, 'notes.csv: has the column "mood"'),
    ],
)
def test_a_refused_append_of_linked_rows(tmp_path, changed, message):
    store = shard_schema(tmp_path)
    before = files(store)
    with pytest.raises(InputError, match=message):
        shard_schema(tmp_path, FILES | changed, out=store.location.uri, append=True)
    assert files(store) == before


def test_nodes_alone_with_a_new_class_and_unknown_ids(tmp_path):
    store = append(shard_files(tmp_path, edges=EDGES, nodes=NODES), nodes="id,Age,label\n4,5,A+\n")
    store = append(store, edges="src,dst\n4,5\n", unknown="add")
    assert decode_features(store)[:, 0].tolist() == [10, 20, 35, 5, 0]
    assert labels(store) == ["a", "b", "a", "A+", None]


def test_held_out_pairs_stay_out(tmp_path):
    store = shard_files(tmp_path, edges=EDGES, hold_out="src,dst\n1,3\n")
    assert append(store, edges="src,dst\n3,1\n3,4\n").manifest.edges == store.manifest.edges + 2


def test_segments_are_merged_and_a_reader_keeps_the_store_that_it_opened(tmp_path):
    opened = [shard_files(tmp_path, edges=EDGES)]
    for node in range(4, 30):
        opened.append(append(opened[0], edges=f"src,dst\n{node},{node // 2}\n"))
        for age, store in enumerate(opened[-4:][::-1]):
            assert len(Store(store.location, store.manifest).table("edges", ["src"])) == 2 * (node - age - 1)
    assert len(opened[-1].manifest.segments) <= segment.MAX_SEGMENTS and len(opened[-1].manifest.parts) == 2
    assert len(list(Path(opened[0].location.uri, "segments").iterdir())) <= 2 * segment.MAX_SEGMENTS
    with pytest.raises(DistgpError, match="merged or replaced while this job read them"):
        Store(opened[1].location, opened[1].manifest).table("edges", ["src"])


def test_an_append_reads_no_features_and_no_edges_that_it_does_not_name(tmp_path, small_store, monkeypatch):
    from distgp.store import reader

    store = Store.open(shutil.copytree(small_store, tmp_path / "store"))
    read = Counter()
    original = reader._read
    monkeypatch.setattr(reader, "_read", lambda *given: read.update(given[2] or ["all"]) or original(*given))
    nodes = pd.DataFrame({"id": [400], "x": [np.ones(32, np.float32)]})
    assert append(store, nodes=nodes, edges=pd.DataFrame({"src": [400], "dst": [7]})).manifest.nodes == 401
    assert set(read) == {"id"}


def test_there_must_be_a_store(tmp_path):
    with pytest.raises(InputError, match="no store here to append to"):
        distgp.shard(edges=pd.DataFrame({"src": [0], "dst": [1]}), out=tmp_path / "store", append=True)
    assert not list(tmp_path.iterdir())
