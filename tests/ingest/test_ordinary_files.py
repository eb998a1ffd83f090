"""Files as other tools write them. Each gives the right store, or a message that names the cause and the flag."""

import io
import lzma

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import torch
from torch_geometric.data import Data

from distgp import InputError
from distgp.tables import files as text_file
from tests.ingest.helpers import features, given_pairs, ids, labels, notes, run_shard, shard_files

PATH = "src,dst\n0,1\n1,2\n2,3\n"
WEIGHTED = [(5, 7, 0.25), (7, 9, 4.0), (9, 5, 1.5)]


def weighted(store):
    weights = store.table("edges", ["weight", "given"]).to_pandas().query("given").weight
    pairs = store.table("edges", ["src", "dst", "given"]).to_pandas().query("given")
    names = np.array(ids(store))
    return sorted(zip(names[pairs.src].tolist(), names[pairs.dst].tolist(), weights, strict=True))


def written(write, *arguments, **options):
    buffer = io.BytesIO()
    write(*arguments, buffer, **options)
    return buffer.getvalue()


def networkx_list(number=float, **options):
    graph = nx.DiGraph((src, dst, {"colour": "red, dark", "weight": number(w)}) for src, dst, w in WEIGHTED)
    return written(nx.write_edgelist, graph, **options)


def rows(pattern):
    return "".join(pattern.format(*edge, n=n) + "\n" for n, edge in enumerate(WEIGHTED, 1))


@pytest.mark.parametrize(
    "content",
    [
        networkx_list(),
        networkx_list(np.float64),
        networkx_list(delimiter=","),
        "%MatrixMarket matrix coordinate real general\n% a note\n9 9 3\n" + rows("{} {} {}"),
        '"a" "b" "weight"\n' + rows('"{n}" {} {} {}'),
        "who:START_ID(User),role,:END_ID(User),weight:double\n" + rows("{},friend,{},{}"),
        "3\n" + rows("{} {} {}"),
        "9 3\n" + rows("{}\t{}\t{}"),
        "src dst weight\n" + rows("{}\t{}\t{}"),
        rows("{} {} {}").replace(".", ","),
        "src,dst,weight\n" + rows("{},{},€{}"),
        lzma.compress(rows("{},{},{}").encode()),
        pa.compress(rows("{},{},{}").encode(), "zstd", asbytes=True),
    ],
    ids=range(13),
)
def test_edge_lists_of_other_tools(tmp_path, content):
    assert weighted(shard_files(tmp_path, edges=content)) == WEIGHTED


def test_matrix_market_counts_from_one(tmp_path):
    def market(matrix):
        return written(lambda buffer: scipy.io.mmwrite(buffer, scipy.sparse.coo_array(matrix)))

    x = np.array([[1.0, 0], [0, 2], [3, 0], [0, 0]])
    store = shard_files(
        tmp_path, edges=market(np.eye(4, k=1) * [0, 1, 1, 0]), features=market(x), labels="a\nb\na\nb\n"
    )
    assert (ids(store), given_pairs(store)) == ([1, 2, 3, 4], [(1, 2), (2, 3)])
    assert (features(store).tolist(), labels(store)) == (x.tolist(), list("abab"))
    with pytest.raises(InputError, match=r"one triangle .* --directed"):
        shard_files(tmp_path, edges=market(np.ones((3, 3))), directed=True)


@pytest.mark.parametrize("top", ["% bip posweighted\n", "%%MatrixMarket matrix coordinate real general\n2 3 2\n"])
def test_a_file_that_says_it_has_two_kinds(tmp_path, top):
    with pytest.raises(InputError, match="--kinds"):
        shard_files(tmp_path, edges=top + "1 3 1\n2 1 5\n")
    store = shard_files(tmp_path, edges=top + "1 3 1\n2 1 5\n", kinds="a,b")
    assert store.table("nodes", ["kind", "id"]).to_pydict() == {"kind": list("aabb"), "id": [1, 2, 1, 3]}


@pytest.mark.parametrize(
    ("flag", "content", "expected"),
    [
        ("labels", pd.Series([3, 0, 3, 1]).to_csv(index=False), [3, 0, 3, 1]),
        ("labels", "topic\nx\ny\nx\nx\n", list("xyxx")),
        ("features", pd.DataFrame(np.eye(4, 2, dtype=int)).to_csv(index=False), np.eye(4, 2).tolist()),
    ],
)
def test_a_header_does_not_shift_the_nodes(tmp_path, flag, content, expected):
    with pytest.raises(InputError, match=f"line 1: .* 5 rows for 4 nodes. Pass --header.*header=edges,{flag}"):
        shard_files(tmp_path, edges=PATH, **{flag: content})
    for edges, header in [(PATH, True), (PATH, f"edges,{flag}"), (PATH.removeprefix("src,dst\n"), [flag])]:
        store = shard_files(tmp_path, edges=edges, header=header, **{flag: content})
        assert (labels(store) if flag == "labels" else features(store).tolist()) == expected
        assert given_pairs(store) == [(0, 1), (1, 2), (2, 3)]
    assert ids(shard_files(tmp_path, edges=PATH, header=False, **{flag: content})) == [0, 1, 2, 3, 4]


def test_a_first_label_of_zero_stays_where_the_rows_fit(tmp_path):
    assert labels(shard_files(tmp_path, edges=PATH, labels="0\n1\n1\n0\n", header=True)) == [0, 1, 1, 0]


def test_pandas_numbers_above_fractions_are_a_header(tmp_path):
    x = np.arange(8).reshape(4, 2) + 0.5
    assert (
        features(shard_files(tmp_path, edges=PATH, features=pd.DataFrame(x).to_csv(index=False))).tolist() == x.tolist()
    )


@pytest.mark.parametrize("top", ["0,1\n", "30,2\n"], ids=["pandas", "counts"])
def test_a_first_row_that_may_be_no_edge(tmp_path, top):
    with pytest.raises(InputError, match=r"line 1: .* --header"):
        shard_files(tmp_path, edges=top + "10,20\n20,30\n")
    assert given_pairs(shard_files(tmp_path, edges=top + "10,20\n20,30\n", header=True)) == [(10, 20), (20, 30)]
    assert len(given_pairs(shard_files(tmp_path, edges=top + "10,20\n20,30\n", header=False))) == 3


@pytest.mark.parametrize("index", [pd.RangeIndex(1, 4), pd.RangeIndex(3, 0, -1, name="user"), pd.Index([2, 3, 1])])
def test_a_pandas_index_in_parquet_names_the_nodes(tmp_path, index):
    nodes = pd.DataFrame({"size": [0.5, 1.5, 2.5]}, index)
    store = shard_files(tmp_path, edges="src,dst\n1,2\n", nodes=nodes.to_parquet(row_group_size=2))
    assert dict(zip(ids(store), features(store)[:, 0], strict=True)) == nodes["size"].to_dict()


def spark_table():
    vectors = [{"type": 1, "values": [2, 0]}, {"type": 0, "size": 2, "indices": [1], "values": [7]}]
    kind = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    return written(pq.write_table, pa.table({"id": [0, 1], "scaled": pa.array(vectors, pa.struct(kind))}))


@pytest.mark.parametrize(
    "nodes",
    [
        "id,v\n0,2;0\n1,0;7\n",
        'id,feat\n0,"2,0"\n1,"0,7"\n',
        'id,v\n0,"[np.float32(2.0), np.float32(0.0)]"\n1,"[np.int64(0), np.int64(7)]"\n',
        'id,v\n0,"tensor([2., 0.])"\n1,"array([0., 7.], dtype=float32)"\n',
        "id;price;share\n0;2,00 €;0%\n1;0,00 €;700%\n",
        "id,x,y\n0,2,0\n1,0,7\n".replace("y", "Y") + "2,5,3\n",
        "id,a,seen,b\n0,2,03.04.2021,0\n1,0,03.04.2021,7\n",
        "id,a,seen,b\n0,2,3 Apr 2021,0\n1,0,2021-04-03T10:00,7\n2,1,3 Apr 2021,1\n",
        "2 2\n0 2.0 0.0\n1 0.0 7.0\n",
        spark_table(),
    ],
    ids=range(10),
)
def test_features_as_other_tools_write_them(tmp_path, nodes):
    store = shard_files(tmp_path, edges="src,dst\n0,1\n", nodes=nodes)
    assert features(store)[:2].tolist() == [[2, 0], [0, 7]]
    assert not store.manifest.labels.get("node")


def test_what_only_resembles_those_stays_as_it_was(tmp_path):
    store = shard_files(tmp_path, edges=PATH, nodes="id;feature;y\n0;1,5;1\n1;2,5;0\n2;0,5;1\n3;3,5;0\n")
    assert (features(store)[:, 0].tolist(), labels(store)) == ([1.5, 2.5, 0.5, 3.5], [1, 0, 1, 0])
    assert labels(shard_files(tmp_path, edges=PATH, nodes="id,x,y\n0,.5,0\n1,1,2\n2,3,1\n3,2,1\n")) == [0, 2, 1, 1]
    assert labels(shard_files(tmp_path, edges=PATH, labels="5%\n10%\n5%\n5%\n")) == ["5%", "10%", "5%", "5%"]
    assert ids(shard_files(tmp_path, edges='src\tdst\n"Weird Al" Y\t5" disk\n')) == ['"Weird Al" Y', '5" disk']
    counted = "u,i,idx\n" + "".join(f"{n % 9},{100 + n % 7},{n}\n" for n in range(30))
    assert len(given_pairs(shard_files(tmp_path, edges=counted))) == 30
    assert given_pairs(shard_files(tmp_path, edges="hub a 1\nhub b 2\n")) == [("hub", "a"), ("hub", "b")]


def test_columns_that_are_only_called_label(tmp_path):
    edges = "Source,Target,Label,relation\n" + "".join(f"{n},{n + 1},,knows\n" for n in range(11))
    nodes = "Id,Label,task_vip\n" + "".join(f"{n},Member {n},{n % 2}\n" for n in range(12))
    store = shard_files(tmp_path, edges=edges, nodes=nodes, ignore="relation")
    assert {level: [own.name for own in found] for level, found in store.manifest.labels.items()} == {
        "node": ["task_vip"]
    }
    assert labels(store) == [0, 1] * 6
    assert '"Label" of' in notes(store)
    assert not shard_files(tmp_path, edges=edges, ignore="Label").manifest.labels
    assert labels(shard_files(tmp_path, edges=edges, nodes=nodes, label="nodes:Label"))[0] == "Member 0"
    indexed = pd.DataFrame({"id": range(4), "paid": list("nyyn")}).to_csv()
    assert [own.name for own in shard_files(tmp_path, edges=PATH, labels=indexed).manifest.labels["node"]] == ["paid"]


RING = np.roll(np.eye(5, dtype=int), 1, axis=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("70,1,71\n71,2,72\n72,1,70\n", "--src and --dst"),
        ("a\t0.9\tb\nb\t0.1\tc\n", "--src and --dst"),
        ("kind,left,name,right\nppi,1,x,2\nppi,2,y,3\nppi,3,z,1\n", "--src and --dst"),
        ("SUID,interaction,name\n8,pp,a (pp) b\n9,pd,b (pd) c\n", "--src and --dst"),
        (pd.DataFrame(RING, list("abcde"), list("abcde")).to_csv(), "adjacency matrix"),
        (pd.DataFrame(RING).to_csv(index=False, header=False), "adjacency matrix"),
        (pd.DataFrame(RING * 0.3 + RING.T * 0.3 + np.eye(5)).to_csv(index=False), "adjacency matrix"),
        ("4 5 6 7 8\n5 6 7 8 9\n", "2 x E array"),
        ("1 2 3\n2 3 4\n3 4 5\n4\n", "adjacency list"),
        (written(nx.write_gexf, nx.path_graph(3)), "GEXF"),
        (written(nx.write_gml, nx.path_graph(3)), "GML"),
        (written(nx.write_pajek, nx.path_graph(3)), "Pajek"),
        (written(torch.save, torch.ones(2)), "torch file"),
        (written(pq.write_table, pa.table({"src": [2**60 + 1], "dst": [float(2**60 + 3)]})), "lost digits"),
        (written(pq.write_table, pa.table({"src": [1], "dst": np.float32([2**24 + 3])})), "lost digits"),
    ],
    ids=range(15),
)
def test_what_is_no_edge_list_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=f"edges.csv.*{message}"):
        shard_files(tmp_path, edges=content)


def test_the_flags_that_such_a_message_names_settle_it(tmp_path):
    assert given_pairs(shard_files(tmp_path, edges="70,1,71\n71,2,72\n", src=1, dst=3)) == [(70, 71), (71, 72)]
    assert given_pairs(shard_files(tmp_path, edges="4 5 6 7 8\n5 6 7 8 9\n", src=1, dst=2)) == [(4, 5), (5, 6)]
    assert ids(shard_files(tmp_path, edges="1,a:2,b\n2,b:1,a\n", separator=":")) == ["1,a", "2,b"]


@pytest.mark.parametrize(("listed", "typed"), [("7.0", "7"), ("007", "7"), ("Ann", "ann")])
def test_an_unknown_id_is_shown_its_near_match(tmp_path, listed, typed):
    with pytest.raises(InputError, match=f'node "{typed}" is not in .* There is "{listed}"'):
        shard_files(tmp_path, edges=f"src,dst\n{typed},{typed}\n", nodes=f"id,a\n{listed},1\n")


def test_a_transposed_edge_index(tmp_path):
    with pytest.raises(InputError, match=r"\[2, edges\], but has \[4, 2\]"):
        run_shard(tmp_path, dataset=Data(edge_index=torch.zeros(4, 2, dtype=torch.long), num_nodes=1))


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "Éloïse"), ("cp1251", "Ольга"), ("cp1250", "Dvořák"), ("shift_jis", "さくら")]
)
def test_an_encoding_is_recognised_wherever_it_first_shows(tmp_path, monkeypatch, encoding, name):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 200)
    late = "src,dst\n" + "a,b\n" * 2000 + "b,{}\n"
    assert name in ids(shard_files(tmp_path, edges=late.format(name).encode(encoding)))
    with pytest.raises(InputError, match="line 2002: is not text in ascii"):
        shard_files(tmp_path, edges=late.format("Éloïse"), encoding="ascii")


@pytest.mark.parametrize(
    "edges", ["src,dst\n", pd.DataFrame({"src": [], "dst": []}).to_parquet()], ids=["csv", "parquet"]
)
def test_nodes_without_edges(tmp_path, edges):
    store = shard_files(tmp_path, edges=edges, nodes="id,a\n4,1\n5,2\n")
    assert (ids(store), store.manifest.edges) == ([4, 5], 0)


def test_several_files_add_up_and_each_is_blamed_for_its_own(tmp_path):
    files = {
        "e1": "src,dst\n0,1\n",
        "e2": "dst;src\n2;1\n",
        "l1": "id,label\n0,.5\n1,1.5\n2,2.5\n3,.1\n",
        "l2": "id,label\n4,x\n",
    }
    for name, content in files.items():
        (tmp_path / f"{name}.csv").write_text(content)
    edges = [tmp_path / "e1.csv", str(tmp_path / "e2.csv")]
    assert given_pairs(run_shard(tmp_path, edges=edges)) == [(0, 1), (1, 2)]
    assert labels(run_shard(tmp_path, edges=edges, labels=["e1.csv", "b", "b"])) == ["e1.csv", "b", "b"]
    with pytest.raises(InputError, match=r'l2\.csv line 2, column "label": "x"'):
        run_shard(tmp_path, edges=edges, labels=tmp_path / "l*.csv")
