"""From the user's tables to a store."""

import io
import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from distgp import InputError
from distgp.ingest.sources import ids as id_index
from distgp.tables import files as text_file
from tests.ingest.helpers import features, given_pairs, ids, labels, notes, pairs, run_shard, shard_files

EDGES = "src,dst\n0,1\n1,2\n"
X = np.array([[1, 0, 0], [0, 0, 1], [0, 1, 1]], np.float32)


def test_csv_parquet_and_pandas_give_one_store(tmp_path, monkeypatch):
    edges = pd.DataFrame({"Source": ["007", "7", "x"], "Target": ["7", "x", "007"], "Weight": [0.5, 2, 3]})
    nodes = pd.DataFrame({"ID": ["x", "7", "007", "lone"], "age": [1, 2, 3, 4.5], "Label": [1, None, 0, 1]})
    store = run_shard(tmp_path, edges=edges, nodes=nodes)
    assert ids(store) == ["x", "7", "007", "lone"]
    assert given_pairs(store) == [("007", "7"), ("7", "x"), ("x", "007")]
    assert labels(store) == [1, None, 0, 1]
    assert features(store).tolist() == [[1], [2], [3], [4.5]]

    monkeypatch.setattr(text_file, "BLOCK_BYTES", 1)  # Some chunks then hold only integers.
    german = {"sep": ";", "decimal": ",", "index": False}
    forms = [(edges.to_parquet(), nodes.to_parquet()), (edges.to_csv(), nodes.to_csv())]
    for edge_file, node_file in [*forms, (edges.to_csv(**german).encode("utf-16"), nodes.to_csv(**german))]:
        assert (
            shard_files(tmp_path, edges=edge_file, nodes=node_file).manifest.fingerprint == store.manifest.fingerprint
        )


IDS = st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=6, unique=True) | st.lists(
    st.text(st.characters(codec="utf-8"), max_size=5), min_size=2, max_size=6, unique=True
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(IDS)
def test_any_ids_come_back(tmp_path_factory, names):
    store = run_shard(tmp_path_factory.mktemp("s"), edges=pa.table({"src": names[:-1], "dst": names[1:]}), parts=2)
    assert given_pairs(store) == sorted(itertools.pairwise(names))


def test_colliding_keys_are_drawn_again(tmp_path, monkeypatch):
    keys = id_index._keys
    monkeypatch.setattr(id_index, "_keys", lambda mentions, salt: keys(mentions, salt) * (salt > 0))
    assert given_pairs(shard_files(tmp_path, edges="src,dst\na,b\nc,a\n")) == [("a", "b"), ("c", "a")]


def saved(save, matrix):
    buffer = io.BytesIO()
    save(buffer, matrix)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npy", saved(np.save, X)),
        ("x.npz", saved(np.savez_compressed, X)),
        ("x.npz", saved(scipy.sparse.save_npz, scipy.sparse.csr_matrix(X))),
        ("x.npz", saved(scipy.sparse.save_npz, scipy.sparse.coo_matrix(X))),
        ("x.json", json.dumps({2: [1, 2], 0: [0], 1: [2]})),
        ("x.json", json.dumps(dict(enumerate(X.astype(int).tolist())))),
        ("x.csv", "id,a,b,c\n2,0,1,1\n0,1,0,0\n1,0,0,1\n"),
        ("x.csv", 'id,x\n0,"[1, 0, 0]"\n1,0 0 1\n2,"0,1.0,1e0"\n'),
        ("x.csv", "id,tags\n0,a\n1,c\n2,c|b\n"),
        ("x.csv", "a,b,c\n1,0,0\n0,0,1\n0,1,1\n"),
        ("x.parquet", pd.DataFrame({"id": range(3), "x": X.tolist()}).to_parquet()),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
@pytest.mark.parametrize("nodes", [None, "id,label\n0,a\n1,b\n2,a\n"])
def test_feature_formats(tmp_path, name, content, nodes):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    store = shard_files(tmp_path, edges=EDGES, nodes=nodes, features=tmp_path / name)
    np.testing.assert_array_equal(features(store), X[ids(store)])


@pytest.mark.parametrize(("missing", "filled"), [("mean", 2), ("zero", 0)])
def test_missing_values(tmp_path, missing, filled):
    store = shard_files(tmp_path, edges=EDGES, nodes="id,a,b,c\n0,1,3,x\n1,,1,\n2,3,n/a,x\n", missing=missing)
    assert features(store).tolist() == [[1, 3, 1], [filled, 1, 0], [3, filled, 1]]
    assert store.manifest.node_features.names == ["a", "b", "c=x"]


def test_label_columns(tmp_path):
    table = "id,churn,region,code,score\n2,1.0,NA,01,0.5\n0,,EU,02,NA\n1,0.0,,02,2\n"
    store = shard_files(tmp_path, edges=EDGES, labels=table)
    assert [labels(store, index=index) for index in range(4)] == [
        [None, 0, 1],
        ["EU", None, "NA"],
        ["02", "02", "01"],
        [None, 2.0, 0.5],
    ]
    assert [(column.name, column.labelled) for column in store.manifest.labels["node"]][:2] == [
        ("churn", 2),
        ("region", 2),
    ]
    numbers = shard_files(tmp_path, edges=EDGES, nodes=table, label="ch*", label_type="number", missing="zero")
    assert [column.classes for column in numbers.manifest.labels["node"]] == [None]
    assert labels(shard_files(tmp_path, edges=EDGES, labels="\n5\n6\n")) == [None, 5, 6]


def test_ids_and_leaks_do_not_become_features(tmp_path):
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1], 100)
    nodes = pd.DataFrame(
        {
            "account": [f"u{n}" for n in range(200)],
            "serial": rng.permutation(200) + 5000,
            "customerId": rng.integers(50, size=200),
            "name": [f"name {n}" for n in range(200)],
            "recoded": 7 - 2 * y,
            "subtype": np.array(list("abcd"))[2 * y + rng.integers(2, size=200)],
            "split": rng.choice(["train", "test"], 200),
            "useful": y + rng.normal(size=200),
            "rare": np.arange(200) == 3,
            "potency": y + rng.random(200),
            "label": y,
        }
    )
    files = {"edges": "src,dst\nu0,u1\n", "nodes": nodes.to_csv(index=False)}
    store = shard_files(tmp_path, **files)
    assert store.manifest.node_features.names == ["useful", "rare", "potency"]
    assert '"recoded", "subtype" (gives the label "label" away)' in notes(store)
    assert 'Warning: the feature "potency" alone tells the classes' in notes(store)
    apart = {**files, "nodes": nodes.drop(columns="label"), "labels": nodes[["account", "label"]][::-1]}
    assert shard_files(tmp_path, **apart).manifest.fingerprint == store.manifest.fingerprint
    asked = shard_files(tmp_path, **files, feature_columns="recoded")
    assert features(asked)[:, 0].tolist() == nodes["recoded"].tolist()
    assert 'Warning: the feature "recoded" gives' in notes(asked)


def test_a_copy_of_a_regression_target_is_no_feature(tmp_path):
    target, other = np.random.default_rng(0).normal(size=(2, 30))
    store = shard_files(tmp_path, edges=EDGES, nodes=pd.DataFrame({"label": target, "cents": 100 * target, "a": other}))
    assert store.manifest.node_features.names == ["a"]


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"edges": "src,dst\n1,2.0\n2,3.0\n"}, "line 2, column \"dst\": the id '2.0' is no plain integer"),
        ({"edges": "src,dst\nAnn,bob\nann,bob\n"}, "the ids 'Ann' and 'ann' look alike"),
    ],
)
def test_likely_slips_are_pointed_out(tmp_path, files, warning):
    assert warning in notes(shard_files(tmp_path, **files))


def test_columns_without_a_header_and_by_flag(tmp_path):
    assert shard_files(tmp_path, edges="1 2 0.5\n2 3 4\n").table("edges", ["weight"])["weight"][0].as_py() == 0.5
    triples = shard_files(tmp_path, edges="01\tis_a\t02\n02\thas\t03\n", directed=True)
    assert (pairs(triples), labels(triples, "edge")) == ([("01", "02"), ("02", "03")], ["is_a", "has"])
    flagged = shard_files(tmp_path, edges="5,1,2\n6,2,3\n", src=3, dst=2, label=1, directed=True)
    assert (pairs(flagged), labels(flagged, "edge")) == ([(2, 1), (3, 2)], [5, 6])
    unclear = "buyer,seller\nann,bob\n"
    assert ids(shard_files(tmp_path, edges=unclear, header=True)) == ["ann", "bob"]
    assert ids(shard_files(tmp_path, edges=unclear, src="Seller", dst="buyer")) == ["ann", "bob"]
    assert len(ids(shard_files(tmp_path, edges=unclear, header=False))) == 4
    assert ids(shard_files(tmp_path, edges="src,dst\nя,ю\n".encode("cp1251"), encoding="cp1251")) == ["ю", "я"]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("to_account,from_account", "2,1"),
        ("user,target", "1,2"),
        ("date,payer,payee", "2024-01-01,1,2"),
        ("edge_id,a,b", "9,1,2"),
        ("author,reader,subject", "1,2,hello"),
        ("a,b,start,end", "1,2,1990,1995"),
    ],
)
def test_ends_under_other_names(tmp_path, header, row):
    assert pairs(shard_files(tmp_path, edges=f"{header}\n{row}\n", directed=True)) == [(1, 2)]


def test_unknown_ids_can_be_skipped_or_added(tmp_path):
    files = {"edges": EDGES, "nodes": "id,a\n1,5\n0,6\n"}
    skipped, added = (shard_files(tmp_path, **files, unknown=rule) for rule in ("skip", "add"))
    assert (ids(skipped), given_pairs(skipped)) == ([1, 0], [(0, 1)])
    assert (ids(added), features(added).tolist()) == ([1, 0, 2], [[5], [6], [0]])


def test_kinds_keep_equal_ids_apart(tmp_path):
    files = {"edges": "userId,movieId,rating\n1,1,4.5\n2,1,3\n", "nodes": "movieId,year\n1,1999\n9,2001\n"}
    store = shard_files(tmp_path, **files, kinds="user,movie")
    assert store.table("nodes", ["kind", "id"]).to_pydict() == {
        "kind": ["movie"] * 2 + ["user"] * 2,
        "id": [1, 9, 1, 2],
    }
    assert store.table("edges", ["src", "dst"]).to_pydict() == {"src": [2, 3, 0, 0], "dst": [0, 0, 2, 3]}
    assert features(store).tolist() == [[1999, 0, 1], [2001, 0, 1], [0, 1, 0], [0, 1, 0]]
    assert labels(store, "edge") == [4.5, 3, 4.5, 3]
    with pytest.raises(InputError, match="--kinds user,movie"):
        shard_files(tmp_path, **files)


@pytest.mark.parametrize("directed", [False, True])
def test_hold_out_files(tmp_path, directed):
    edges, test = "src,dst,weight,label\na,b,1,x\nb,c,2,y\n", "src,dst,label\nb,a,z\nc,new,x\n"
    store = shard_files(tmp_path, edges=edges, hold_out=test, directed=directed)
    assert given_pairs(store) == [("b", "c")]
    assert pairs(store, "held-out") == [("b", "a"), ("c", "new")]
    assert labels(store, "edge", table="held-out") == ["z", "x"]
    assert "Dropped 1 edge row " in notes(store)


def test_collections(tmp_path):
    graphs = "graph,label\ng2,no\ng1,yes\n"
    store = shard_files(tmp_path, edges="src,dst\n1,3\n", nodes="id,graph\n1,g1\n2,g2\n3,g1\n", graphs=graphs)
    assert store.table("graphs", ["graph", "size"]).to_pydict() == {"graph": ["g2", "g1"], "size": [1, 2]}
    assert (ids(store), labels(store, "graph")) == ([2, 1, 3], ["no", "yes"])
    local = shard_files(tmp_path, edges="graph,src,dst\ng1,0,1\ng2,1,0\n", graphs=graphs)
    assert given_pairs(local) == [("g1/0", "g1/1"), ("g2/1", "g2/0")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges": "nowhere.csv"}, "nowhere.csv: the edges file was not found"),
        ({"edges": "src\n1\n"}, "needs a source and a target"),
        ({"edges": "src,dst\n1,2\n3,\n"}, 'edges.csv line 3, column "dst": the id is missing'),
        ({"edges": "buyer,seller\nann,bob\n"}, "line 1: it is unclear .* --header"),
        ({"edges": "src,dst,weight\n1,2,-1\n"}, "line 2: the weight is -1"),
        ({"edges": "amount,a,b\n50,1,2\n70,2,1\n"}, "unclear which of .* are an edge's ends"),
        ({"src": "scr"}, 'no column "scr" for --src. Did you mean "src"'),
        (
            {"nodes": "id,a\n0,1\n1,2\n"},
            r'edges.csv line 3, column "dst": node "2" is not in .*nodes.csv \(1 such id\)',
        ),
        ({"nodes": "id,a\n0,1\n1,2\n1,3\n2,4\n"}, 'nodes.csv line 4, column "id": node "1" is listed a second time'),
        ({"nodes": "id,a,b\n0,1,1\n1,2,NaN\n2,3,1\n"}, 'nodes.csv line 3, column "b": .* NaN.* --missing'),
        ({"nodes": "id,a\n0,1\n1,2\n2,oops\n"}, 'line 4, column "a": "oops" is not a number'),
        ({"nodes": "id,x\n0,1 2\n1,3 4\n2,5 6 7\n"}, "line 4.* does not have 2 values"),
        ({"nodes": "id\n0\n1\n2\n", "features": "id,a\n0,1\n"}, "has no row for 2 of the nodes"),
        ({"nodes": "id\n0\n1\n2\n", "features": X[:2]}, "has 2 rows, but .* has 3"),
        ({"nodes": "id\n0\n1\n2\n", "labels": "a\nb\n"}, "has no ids and 2 rows"),
        ({"features": saved(np.save, np.array([{}] * 3))}, "not a whole NumPy file"),
        ({"features": scipy.sparse.csr_matrix((3, 10**9))}, "the limit"),
        ({"nodes": "id,graph\n0,a\n1,a\n2,b\n"}, "edges.csv line 3.* joins two graphs"),
        ({"nodes": "id,graph\n0,a\n1,a\n2,a\n", "graphs": "graph,label\nb,1\n"}, 'line 2.* graph "a" is not in'),
        ({"nodes": "id,graph\n0,a\n1,a\n2,a\n", "graphs": "graph,label\na,1\nb,1\n"}, 'graph "b" has no nodes'),
        ({"graphs": "graph,label\na,1\n"}, 'both need a column "graph"'),
    ],
)
def test_bad_input_names_place_and_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        shard_files(tmp_path, **{"edges": EDGES, **files}, out=tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"0": [10000000000]}', "the limit"), ("[" * 100_000, "must map ids"), ('{"0": "a"}', "must map ids")],
    ids=["huge index", "deep", "no list"],
)
def test_bad_json_features(tmp_path, content, message):
    (tmp_path / "x.json").write_text(content)
    with pytest.raises(InputError, match=message):
        shard_files(tmp_path, edges="src,dst\n0,0\n", features=tmp_path / "x.json")


def test_a_weight_that_gives_the_label_away_must_be_asked_for(tmp_path):
    edges = "src,dst,weight,label\n" + "1,2,1,no\n2,3,5,yes\n" * 20
    with pytest.raises(InputError, match=r'the weight gives the label "label" away. Pass --ignore weight'):
        shard_files(tmp_path, edges=edges)
    assert shard_files(tmp_path, edges=edges, weight="weight").manifest.weighted


def test_a_row_of_totals_is_no_node(tmp_path):
    with pytest.raises(InputError, match='line 4: "Total" looks like a row of totals'):
        shard_files(tmp_path, edges="src,dst\na,b\n", nodes="id,n\na,1\nb,2\nTotal,3\n")
    assert ids(shard_files(tmp_path, edges="src,dst\na,b\n", nodes="id,n\na,1\nb,2\nsum,7\n")) == ["a", "b", "sum"]
