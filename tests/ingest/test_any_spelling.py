"""Random graphs written in random ordinary ways, and random damage to such files."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgp import InputError
from distgp.store.reader import Store
from distgp.tasks.label_table import LabelTable
from tests.ingest.helpers import features, given_pairs, ids, labels, run_shard, shard_files

IDS = st.sampled_from(["{}", "{:04}", "user {}", "Zoë-{}", 'a,"{}";', "#{}"])
AMOUNTS = st.integers(1, 10**5).map(lambda cents: cents / 4 + 0.125 * (cents % 4 == 0) / 8)


@st.composite
def graphs(draw):
    pattern = draw(IDS)
    names = [pattern.format(n) for n in draw(st.lists(st.integers(0, 999), min_size=3, max_size=8, unique=True))]
    pairs = st.tuples(st.sampled_from(names), st.sampled_from(names))
    edges = pd.DataFrame(draw(st.lists(pairs, min_size=1, max_size=9, unique_by=frozenset)), columns=["src", "dst"])
    edges["weight"] = [draw(AMOUNTS) for _ in edges.index]
    nodes = pd.DataFrame({"id": names, "size": [draw(AMOUNTS) for _ in names]})
    nodes["label"] = [draw(st.sampled_from(["né", "NA", "x y"])) for _ in names]
    return edges, nodes


@st.composite
def spellings(draw, frame):
    """The bytes of a file that holds `frame`."""
    usual = {"src": ["Source", "from", ":START_ID"], "dst": ["TO", "dst", ":END_ID"], "id": ["ID", "node_id"]}
    frame = frame[draw(st.permutations(list(frame)))]
    frame = frame.rename(columns={name: draw(st.sampled_from(usual.get(name, [name]))) for name in frame})
    separator = draw(st.sampled_from(",;\t| "))
    text = frame.to_csv(
        sep=separator,
        decimal=draw(st.sampled_from(".,")),
        float_format="%.6f",
        index=separator != " " and draw(st.booleans()),
        quoting=csv.QUOTE_ALL if "#" in frame.to_csv() else draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        lineterminator="\n",
    )
    text = (
        draw(st.sampled_from(["", "\n", "# exported today\n", "Members\n\n"]))
        + text
        + draw(st.sampled_from(["", "\n"]))
    )
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    return draw(st.sampled_from([bytes, bytes, gzip.compress, bz2.compress, lzma.compress]))(content)


@settings(max_examples=60)
@given(graphs(), st.data())
def test_any_ordinary_spelling_gives_the_same_store(tmp_path_factory, graph, data):
    edges, nodes = graph
    files = {"edges": data.draw(spellings(edges)), "nodes": data.draw(spellings(nodes))}
    store = shard_files(tmp_path_factory.mktemp("spelled"), **files)
    assert list(map(str, ids(store))) == nodes.id.tolist()
    assert sorted((str(src), str(dst)) for src, dst in given_pairs(store)) == sorted(
        zip(edges.src, edges.dst, strict=True)
    )
    assert features(store).tolist() == nodes[["size"]].to_numpy().tolist()
    assert labels(store) == nodes.label.tolist() or set(nodes.label) == {"NA"}
    assert sorted(store.table("edges", ["weight", "given"]).to_pandas().query("given").weight) == sorted(edges.weight)


def parquet():
    buffer = io.BytesIO()
    pd.DataFrame({"size": [1.5, 2, 3], "v": [[1, 2]] * 3}, pd.RangeIndex(3, name="id")).to_parquet(buffer)
    return buffer.getvalue()


EDGES = b"src,dst,weight\n0,1,1.5\n1,2,2\n"
SAMPLES = [
    ("edges", EDGES),
    ("edges", b"0 1 2\n1 2 0\n2 0 1\n"),
    ("edges", b"0 1 {'weight': 2, 'kind': 'a'}\n1 2 {}\n"),
    ("edges", b"%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 .5\n2 3 1\n"),
    ("edges", b'"a" "b"\n"1" 0 1\n"2" 1 2\n'),
    ("edges", gzip.compress(EDGES, mtime=0)),
    ("nodes", b'id;x;tags;label\n0;"[1, 2]";a|b;1\n1;"[3, 4]";a;NA\n2;"[5, 6]";b;0\n'),
    ("nodes", "id,x,y,price\n0,1,2,$1\n1,2,0,$2.5\n2,3,1,$4\n".encode("utf-16")),
    ("nodes", parquet()),
    ("labels", b"0\n1\n1\n"),
    ("features", json.dumps({0: [1], 1: [0, 2], 2: []}).encode()),
    ("features", b"3 2\n0 1 2\n1 3 4\n2 5 6\n"),
    ("tune", b"task,id,label,split\na,0,1,train\na,1,0,train\nb,0,.5,\nb,1,1.5,\nb,2,2,test\n"),
    ("tune", b",user_id,a,train_mask\n0,0,x;y,True\n1,1,y,True\n2,2,,False\n"),
]
SCRAPS = st.sampled_from(
    [*(bytes([c]) for c in b"\"',;\t \n\r#%{}[]-.0e\0\xff"), b"", b"nan", b"inf", b"9" * 25, b"1e999"]
)


@st.composite
def mangled(draw):
    what, content = draw(st.sampled_from(SAMPLES))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(SCRAPS) + content[at + draw(st.sampled_from([0, 0, 1, 1, 4, 1000])) :]
    return what, content


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    return shard_files(tmp_path_factory.mktemp("three"), edges=EDGES)


@settings(max_examples=300)
@given(mangled())
def test_a_mangled_file_gives_a_result_or_a_message(tmp_path_factory, three_nodes, sample):
    what, content = sample
    file = tmp_path_factory.mktemp("mangled") / ("input.json" if content.startswith(b"{") else "input")
    file.write_bytes(content)
    try:
        if what == "tune":
            assert LabelTable(file, three_nodes, None, False, None, None).tasks
        else:
            file.with_name("edges").write_bytes(EDGES)
            store = run_shard(file.parent, **{"edges": file.with_name("edges"), what: file})
            assert len(features(Store.open(store.location))) == store.manifest.nodes
    except InputError as error:
        assert "input" in str(error)
