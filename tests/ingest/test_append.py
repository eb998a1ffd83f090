"""A store that was appended to holds the graph of one that was sharded whole."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

import distgp
from distgp.errors import DistgpError, InputError
from distgp.ingest.append import compaction
from distgp.sampling.graph import LocalGraph
from distgp.store.decode import decode_features
from distgp.store.kinds import KindIndex
from distgp.store.reader import Store
from tests import shop
from tests.ingest.helpers import labels, run_shard, shard_files
from tests.ingest.test_schema import FILES, hetero_data, shard_schema


def append(store, **tables):
    return shard_files(Path(store.location.uri).parent, out=store.location.uri, append=True, **tables)


def content(store):
    """All that readers get, under the user's ids, and what the manifest counts."""
    manifest = store.manifest
    nodes = store.table("nodes", store.schema("nodes").names).to_pandas()
    kinds = nodes.kind if manifest.kinds else KindIndex(manifest).kind_of(np.arange(len(nodes)))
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


ROWS = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), min_size=1, max_size=12)


@settings(max_examples=30)
@given(
    st.lists(ROWS, min_size=2, max_size=4),
    st.sets(st.sampled_from(["directed", "weight", "time", "nodes", "label", "kinds"])),
)
def test_appends_give_what_sharding_all_rows_does(tmp_path_factory, monkeypatch, days, traits):
    monkeypatch.setattr(compaction, "MAX_SEGMENTS", 2)
    folder = tmp_path_factory.mktemp("append")
    edges = pd.DataFrame(
        [(day, *pair) for day, rows in enumerate(days) for pair in rows], columns=["day", "src", "dst"]
    )
    flags = {"directed": "directed" in traits}
    if "kinds" in traits:
        flags["kinds"] = "user,film"
    if "weight" in traits:
        edges["weight"] = 64.0**edges.day * (1 + edges.index % 3)  # no day repeats a stored weight
        if "kinds" not in traits:  # a store keeps only the larger of an undirected pair's two sums
            edges[["src", "dst"]] = np.sort(edges[["src", "dst"]])
    if "time" in traits:
        edges["when"] = 10 * edges.index // 25 + 1000 * (edges.day % 2) + 100 * edges.day
        flags["time"] = "when"
    if "label" in traits:
        edges["label"] = (edges.src + edges.day).astype(str).radd("c").where(edges.index % 3 != 1)
        flags["label"] = "edges:label"
    first_day = edges.melt("day", ["src", "dst"][1 * ("kinds" in traits) :]).groupby("value").day.min()
    nodes = pd.DataFrame({"id": first_day.index, "day": first_day.to_numpy(), "size": first_day.index / 4})
    if "kinds" in traits:
        nodes["kind"] = "film"

    def tables(chosen):
        rows = {"edges": edges, "nodes": nodes} if "nodes" in traits else {"edges": edges}
        rows = {name: table[table.day.isin(chosen)].drop(columns="day") for name, table in rows.items()}
        return {name: table.reset_index(drop=True) for name, table in rows.items() if len(table)}

    named = {"feature_columns": "nodes:size"} if "nodes" in traits else {}
    store = first = run_shard(folder, **tables([0]), **flags, **named, src="src", dst="dst", parts=2)
    whole = run_shard(folder, **tables(range(len(days))), like=first.location.uri, parts=3)
    for day in range(1, len(days)):
        store = append(store, **tables([day]))
    assert content(store) == content(whole)
    assert append(store, **tables([len(days) - 1])).manifest == store.manifest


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
    monkeypatch.setattr(compaction, "MAX_SEGMENTS", 2)
    store = run_shard(tmp_path, schema=shop.schema(shop_until(100)), parts=2)
    whole = run_shard(tmp_path, schema=paths_only(shop_until(300)), like=store.location.uri)
    store = append(store, schema=paths_only(shop_until(150, 100)))
    store = append(store, schema=paths_only({"customers": shop_until(200, 150)["customers"]}))
    store = append(store, schema=paths_only({"orders": shop_until(200, 150)["orders"]}))
    store = append(store, schema=shop.schema(shop_until(300)))
    assert content(store) == content(whole) and store.manifest.layout == whole.manifest.layout
    assert append(store, schema=shop.schema(shop_until(300))).manifest == store.manifest


def test_two_workers_append_what_one_does(tmp_path, ray_executor):
    stores = [run_shard(tmp_path, schema=shop.schema(shop_until(100)), parts=2) for _ in range(2)]
    one, two = (append(store, schema=shop.schema(shop_until(300)), workers=n) for n, store in enumerate(stores, 1))
    assert one.manifest.segments and one.manifest.fingerprint == two.manifest.fingerprint


def test_hetero_data_that_has_grown(tmp_path):
    data = hetero_data()
    store = run_shard(tmp_path, dataset=data.subgraph({"paper": torch.arange(20)}))
    assert content(append(store, dataset=data)) == content(run_shard(tmp_path, dataset=data))


SMILES = ["CCO", "c1ccccc1", "CC(=O)O", "CCN", "C1CC1", "OCCO"]


@pytest.mark.parametrize("named", [True, False])
def test_molecules(tmp_path, named):
    pytest.importorskip("rdkit")
    table = pd.DataFrame({"smiles": SMILES, "label": [0, 1, 0, 1, 1, 2]})
    table = table.assign(id=list("abcdef")) if named else table
    store = run_shard(tmp_path, graphs=table[:3], parts=2)
    for rows in (table[:3], table[3:5], table[3:5], table):
        store = append(store, graphs=rows.reset_index(drop=True))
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
        ({"orders": "no,customer,placed\nc,8,2024-03-01\n"}, 'row "c" of table "orders" .* column "customer"'),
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


def test_weights_add_up_unless_the_rows_repeat_the_stores(tmp_path):
    def weights(store):
        return LocalGraph(store).topology.strength.tolist()

    first = "src,dst,weight\n0,1,1\n1,2,1\n2,3,1\n"
    store = shard_files(tmp_path, edges=first, directed=True)
    assert weights(append(store, edges=first)) == [0, 1, 1, 1]
    assert weights(append(store, edges=first.replace("2,3,1", "2,3,5\n3,0,2"))) == [2, 1, 1, 5]
    assert weights(append(store, edges="src,dst,weight\n0,1,3\n")) == [2, 4, 1, 5]


def test_held_out_pairs_stay_out(tmp_path):
    store = shard_files(tmp_path, edges=EDGES, hold_out="src,dst\n1,3\n")
    assert append(store, edges="src,dst\n3,1\n3,4\n").manifest.edges == store.manifest.edges + 2


def test_segments_are_merged_and_a_reader_keeps_the_store_that_it_opened(tmp_path):
    opened = [shard_files(tmp_path, edges=EDGES)]
    for node in range(4, 30):
        opened.append(append(opened[0], edges=f"src,dst\n{node},{node // 2}\n"))
        for age, store in enumerate(opened[-4:][::-1]):
            assert len(Store(store.location, store.manifest).table("edges", ["src"])) == 2 * (node - age - 1)
    assert len(opened[-1].manifest.segments) <= compaction.MAX_SEGMENTS and len(opened[-1].manifest.parts) == 2
    assert len(list(Path(opened[0].location.uri, "segments").iterdir())) <= 2 * compaction.MAX_SEGMENTS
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
