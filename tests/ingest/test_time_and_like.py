"""Edge lists with --time, --hold-out-after and --like."""

import pytest

import distgp
from distgp import InputError
from tests.ingest.helpers import features, given_pairs, pairs, shard_files

EDGES = "src,dst,when\na,b,2024-01-01\nb,c,2024-01-02\nb,a,2024-01-03\nc,d,2024-01-04\nb,c,2024-01-05\n"
NODES = "id,age,city\n0,10,oslo\n1,,rome\n2,30,oslo\n3,20,rome\n"


def test_every_link_keeps_its_time(tmp_path):
    data = distgp.to_pyg(shard_files(tmp_path, edges=EDGES, time="when", directed=True, parts=2).location.uri)
    found = sorted(zip(data.time.tolist(), *data.id[data.edge_index], strict=True))
    assert found == [(1704067200 + 86400 * day, *pair) for day, pair in enumerate(["ab", "bc", "ba", "cd", "bc"])]


def test_only_new_pairs_are_held_out(tmp_path):
    store = shard_files(tmp_path, edges=EDGES, time="when", hold_out_after="2024-01-02")
    assert given_pairs(store) == [("a", "b"), ("b", "c")] and pairs(store, "held-out") == [("c", "d")]
    assert distgp.info(store.location.uri)["time_range"]["last"] == "2024-01-02"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hold_out_after": "2024-01-02"}, "--time COLUMN"),
        ({"time": "when", "hold_out": 0.5}, "use --hold-out-after"),
        ({"time": "when", "hold_out_after": "2025-01-01"}, "run from 2024-01-01 to 2024-01-05"),
        ({"time": "when", "hold_out_after": "01/02/2024"}, "--hold-out-after: .*ambiguous"),
        ({"time": "when", "hold_out_after": "2024-01-02", "edges": EDGES + "d,e,\n"}, 'line 7.*"when".*no real time'),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        shard_files(tmp_path, **{"edges": EDGES} | settings)


def test_like_takes_over_flags_categories_and_means(tmp_path):
    first = shard_files(tmp_path, edges="src,dst\n0,1\n2,3\n", nodes=NODES, missing="mean", directed=True)
    later = {"edges": "src,dst\n5,6\n", "nodes": "id,City,Age,new\n5,rome,,1\n6,lima,50,2\n"}
    store = shard_files(tmp_path, **later, like=first.location.uri)
    assert store.manifest.directed and store.manifest.node_features == first.manifest.node_features
    assert first.manifest.node_features.names == ["age", "city=oslo", "city=rome"]
    assert features(store).tolist() == [[20, 0, 1], [50, 0, 0]]
    with pytest.raises(InputError, match='no column "city" as in the earlier store'):
        shard_files(tmp_path, edges="src,dst\n5,6\n", nodes="id,age\n5,1\n6,2\n", like=first.location.uri)
    with pytest.raises(InputError, match="Give the same tables"):
        shard_files(tmp_path, edges="src,dst\n5,6\n", like=first.location.uri)


def test_like_a_store_that_has_only_its_features_names(tmp_path):
    """As those of format version 1."""
    first = shard_files(tmp_path, edges="src,dst\n0,1\n2,3\n", nodes=NODES.replace(",,", ",5,"))
    first.manifest.model_copy(update={"reading": None}).write(first.location)
    store = shard_files(tmp_path, edges="5 6\n", nodes="id,city,age\n5,rome,1\n6,rome,2\n", like=first.location.uri)
    assert features(store).tolist() == [[1, 0, 1], [2, 0, 1]]
