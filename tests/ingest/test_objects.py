import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

from distgp import InputError
from tests.ingest.helpers import features, given_pairs, ids, labels, pairs, run_shard


def test_pyg_data(tmp_path):
    data = Data(torch.eye(3), torch.tensor([[0, 1], [1, 2]]), torch.tensor([5.0, 6]), torch.tensor([1, -1, 0]))
    store = run_shard(tmp_path, dataset=data)
    assert (pairs(store), labels(store)) == ([(0, 1), (1, 2)], [1, None, 0])
    assert features(store, "edges").tolist() == [[5], [6]]
    np.testing.assert_array_equal(features(store), np.eye(3))
    assert run_shard(tmp_path, edges=data, directed=False).manifest.edges == 4


def test_pyg_collections(tmp_path):
    edge_index = torch.tensor([[0, 1], [1, 0]])
    graphs = [Data(edge_index=edge_index, num_nodes=2 + n, y=torch.tensor([[n, n + 0.5]])) for n in range(2)]
    store = run_shard(tmp_path, dataset=graphs)
    assert given_pairs(store) == [(0, 1), (2, 3)]
    assert (labels(store, "graph"), labels(store, "graph", 1)) == ([0, 1], [0.5, 1.5])
    assert run_shard(tmp_path, dataset=Batch.from_data_list(graphs)).manifest.fingerprint == store.manifest.fingerprint


def test_networkx(tmp_path):
    graph = nx.karate_club_graph()
    store = run_shard(tmp_path, dataset=graph, label="club")
    weights = dict(zip(pairs(store), store.table("edges", ["weight"])["weight"].to_pylist(), strict=True))
    assert weights == nx.get_edge_attributes(graph.to_directed(), "weight")
    assert labels(store) == [graph.nodes[node]["club"] for node in ids(store)]

    mixed = nx.DiGraph([("a", 1), (1, (2, 3))])
    nx.set_node_attributes(mixed, {node: np.array([n, 1.0]) for n, node in enumerate(mixed)}, "x")
    store = run_shard(tmp_path, dataset=mixed)
    assert (pairs(store), features(store)[:, 0].tolist()) == ([("a", "1"), ("1", "(2, 3)")], [0, 1, 2])

    store = run_shard(tmp_path, dataset=[nx.Graph(nx.path_graph(size), label=size) for size in (2, 3)])
    assert labels(store, "graph") == store.table("graphs", ["size"])["size"].to_pylist() == [2, 3]


@pytest.mark.parametrize(("dataset", "message"), [(HeteroData(), "has 0 nodes"), (3.5, "is a float")])
def test_other_objects_are_refused(tmp_path, dataset, message):
    with pytest.raises(InputError, match=message):
        run_shard(tmp_path, dataset=dataset)
