"""The shuffle, against a plain dictionary, and its independence of memory."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distgp
from distgp import InputError
from distgp.ingest import builder
from distgp.ingest.steps import StepWorker
from distgp.store.decode import degree_features
from distgp.tables import limits
from tests.graphs import write_store
from tests.ingest.helpers import features, ids, labels, pairs

ROW = st.tuples(st.integers(0, 6), st.integers(0, 6), st.integers(0, 5), st.sampled_from([None, "a", "b"]))


def merged(rows, directed):
    """(src, dst) -> (given, weight, first row, label)."""
    edges = {}
    forward = sorted((a, b, weight) for a, b, weight, _ in rows if weight)
    is_mirrored = forward == sorted((b, a, weight) for a, b, weight in forward)
    for u, v in {pair for a, b, *_ in rows for pair in ([(a, b)] if directed else [(a, b), (b, a)])}:
        own = [n for n, row in enumerate(rows) if row[:2] == (u, v) or (not directed and row[:2] == (v, u))]
        weight = sum(rows[n][2] for n in own if rows[n][:2] == (u, v) or not is_mirrored)
        label = next((rows[n][3] for n in own if rows[n][3]), None)
        edges[u, v] = (rows[own[0]][:2] == (u, v), weight, own[0], label)
    return edges


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(ROW, min_size=1, max_size=25), st.booleans(), st.integers(1, 9))
def test_any_graph_is_stored_as_the_format_says(tmp_path_factory, rows, directed, count):
    src, dst, weight, label = zip(*rows, strict=True)
    store = write_store(
        tmp_path_factory.mktemp("s"),
        edge_index=np.array([src, dst]),
        x=np.arange(8) * 10,
        edge_weight=weight,
        edge_x=np.arange(len(rows)),
        edge_y=label,
        directed=directed,
        parts=count,
    )
    table = store.table("edges", ["src", "dst", "given", "weight"]).to_pydict()
    values = zip(table["given"], table["weight"], features(store, "edges")[:, 0], labels(store, "edge"), strict=True)
    assert dict(zip(pairs(store), values, strict=True)) == merged(rows, directed)
    keys = list(zip(table["dst"], table["src"], strict=True))
    assert keys == sorted(set(keys))
    assert sorted(ids(store)) == list(range(8))
    assert features(store)[:, 0].tolist() == [10 * node for node in ids(store)]
    owner = np.searchsorted(store.bounds, np.array(keys), side="right") - 1
    for index, part in enumerate(store.manifest.parts):
        own = owner[owner[:, 0] == index]
        assert part.nodes > 0
        assert (part.edges, part.cut) == (len(own), np.sum(own[:, 1] != index))


def test_little_memory_cuts_a_hub_into_buckets_and_changes_no_byte(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    edge_index = np.c_[[np.arange(20_000), np.zeros(20_000, int)], rng.integers(20_000, size=(2, 5000))]
    graph = {"edge_index": edge_index, "edge_weight": rng.random(25_000), "y": rng.integers(3, size=20_000)}
    monkeypatch.setattr(limits, "SLICE_ROWS", 7000)
    roomy = write_store(tmp_path / "roomy", **graph, parts=2, hold_out=0.1)

    sizes, merge = [], builder.merge_edges
    monkeypatch.setattr(builder, "merge_edges", lambda rows, *rest: sizes.append(len(rows)) or merge(rows, *rest))
    tight = write_store(tmp_path / "tight", **graph, parts=2, hold_out=0.1, memory=10**6)
    assert max(sizes) < 6000
    assert tight.manifest == roomy.manifest


@pytest.mark.parametrize("directed", [False, True])
def test_held_out_edges_leave_in_both_directions(tmp_path, directed):
    edge_index = np.random.default_rng(0).integers(40, size=(2, 900))
    full, store, again, other = (
        write_store(tmp_path / str(n), edge_index=edge_index, directed=directed, hold_out=fraction, seed=seed)
        for n, (fraction, seed) in enumerate([(0, 0), (0.25, 0), (0.25, 0), (0.25, 1)])
    )
    held = set(pairs(store, "held-out"))
    gone = held | {(v, u) for u, v in held}
    assert held <= set(map(tuple, edge_index.T))
    assert set(pairs(store)) == set(pairs(full)) - gone
    assert len(held) == store.manifest.held_out
    assert 0.18 < 1 - store.manifest.edges / full.manifest.edges < 0.32
    assert held == set(pairs(again, "held-out")) != set(pairs(other, "held-out"))
    # Degree features must not count the hidden edges.
    degrees = np.bincount([v for _, v in pairs(store)], minlength=40)
    np.testing.assert_array_equal(features(store), degree_features(degrees))


def test_degree_features():
    x = degree_features(np.array([0, 31, 32, 38, 39, 64, 10**9]))
    assert x[:, :63].argmax(axis=1).tolist() == [0, 31, 32, 32, 33, 36, 62]
    assert x[:, :63].sum(axis=1).tolist() == [1] * 7
    assert x[1, 63] == pytest.approx(np.log(32) / 4)


def test_a_collection_keeps_graphs_whole(tmp_path):
    graph = np.array(list("bacabcddd"))
    edge_index = np.array([[0, 1, 2, 6], [4, 3, 5, 8]])
    store = write_store(tmp_path / "s", edge_index=edge_index, graph=graph, graph_y=[0.5, 1.5, np.nan, 3], parts=3)
    assert store.table("graphs", ["graph", "size"]).to_pydict() == {"graph": list("abcd"), "size": [2, 2, 2, 3]}
    assert ids(store) == [1, 3, 0, 4, 2, 5, 6, 7, 8]
    assert labels(store, "graph") == [0.5, 1.5, None, 3]
    assert all(part.graphs and not part.cut for part in store.manifest.parts)


@pytest.mark.parametrize("partitioner", ["stream", "metis"])
def test_partitioners_balance_and_find_communities(tmp_path, partitioner):
    if partitioner == "metis":
        pytest.importorskip("pyg_lib")
    rng = np.random.default_rng(0)
    # Eight hidden communities with hubs; nine edges in ten stay inside one.
    community = rng.integers(8, size=30_000)
    ends = np.stack([community, np.where(rng.random(30_000) < 0.9, community, rng.integers(8, size=30_000))])
    edge_index = rng.permutation(4000)[ends * 500 + (500 * rng.random((2, 30_000)) ** 2).astype(int)]
    stores = [
        write_store(
            tmp_path / str(n), edge_index=edge_index, y=rng.integers(3, size=4000), parts=4, partitioner=partitioner
        )
        for n in range(2)
    ]
    made = stores[0].manifest
    assert max(part.nodes for part in made.parts) < 1.1 * made.nodes / 4
    assert max(part.edges for part in made.parts) < 1.1 * made.edges / 4
    assert sum(part.cut for part in made.parts) < 0.3 * made.edges  # At random it is 0.75.
    assert ids(stores[0]) == ids(stores[1])  # Labels have no say.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[1], [np.nan]]}, r"x\[1, 0\]: the feature value is missing"),
        ({"x": [[1], [1e6]], "dtype": "float16"}, "too large for float16"),
        ({"x": [[1]]}, "edge 0 joins nodes 0 and 1, but there are only 1 nodes"),
        ({"graph": [0, 1]}, "different graphs"),
        ({"ids": ["a", "a"]}, "all differ"),
        ({"nodes": 2, "y": [1]}, "y has 1 rows"),
        ({"edge_weight": [-1]}, "edge 0: the weight is -1"),
        ({"hold_out": 1e-9}, "chose none"),
    ],
)
def test_bad_arrays_leave_nothing_behind(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        write_store(tmp_path / "s", edge_index=np.array([[0], [1]]), **change)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("joined", [2, 5])
def test_joining_routed_files_opens_few_and_leaves_the_same_store(tmp_path, monkeypatch, joined):
    def shard(name):
        opened.clear()
        dataset = "synthetic:small,nodes=300,edges=4000"
        return distgp.info(distgp.shard(dataset=dataset, out=tmp_path / name, parts=20, workers=1))["fingerprint"]

    opened, get = [], StepWorker.get
    monkeypatch.setattr(
        StepWorker, "get", lambda self, name, batch=None: opened.append(batch) or get(self, name, batch)
    )
    monkeypatch.setattr("distgp.ingest.sources.datasets.SLICE_ROWS", 100)
    monkeypatch.setattr("distgp.ingest.sources.datasets.rows_per_slice", lambda width: 25)
    expected = shard("plain")
    assert opened.count(0) > 30
    monkeypatch.setattr("distgp.ingest.layout.MAX_FILES", 3)
    monkeypatch.setattr("distgp.ingest.layout.FILES_JOINED", joined)
    assert shard("joined") == expected
    assert opened.count(0) <= 6
