import pytest
import torch
from torch_geometric.utils import k_hop_subgraph, subgraph

from distgp.sampling.trees import EdgeFilter
from tests.graphs import awkward_graph, edge_list, make_graph, sampler_of


def edges_of(batch, graph):
    pattern = batch.block.pattern
    inside = batch.graph[pattern.row] == graph
    assert (batch.graph[pattern.col[inside]] == graph).all()
    ends = (batch.nodes[pattern.col[inside]], batch.nodes[pattern.row[inside]], batch.block.weight[inside])
    return sorted(zip(*(end.tolist() for end in ends), strict=True))


@pytest.mark.parametrize("centres", [[0, 3, 39, 3], [[1, 2], [30, 39], [5, 5]]], ids=["nodes", "pairs"])
def test_full_egos_equal_pygs_k_hop_subgraphs(tmp_path, backend, centres):
    graph = awkward_graph(tmp_path, weighted=True)
    edge_index, weight, _ = edge_list(graph)
    batch = sampler_of(graph, [-1, -1], backend).egos(torch.tensor(centres), 0)
    assert batch.nodes[batch.roots].squeeze(1).tolist() == centres
    assert torch.equal(batch.x, graph.features.table[batch.nodes])
    for number, centre in enumerate(centres):
        nodes, edges, _, kept = k_hop_subgraph(centre, 2, edge_index, num_nodes=40)
        expected = zip(*edges.tolist(), weight[kept].tolist(), strict=True)
        assert batch.nodes[batch.graph == number].tolist() == nodes.tolist()
        own = [centre, centre[::-1]] if isinstance(centre, list) else []
        assert edges_of(batch, number) == sorted(edge for edge in expected if list(edge[:2]) not in own)


def test_sampled_egos_are_induced_also_beside_a_hub(tmp_path, backend):
    edges = [(0, n) for n in range(1, 900)] + [(n, n + 1) for n in range(1, 899)]
    graph = make_graph(tmp_path, edges, 900, edge_weight=[1.0 + n for n in range(len(edges))])
    edge_index, weight, _ = edge_list(graph)
    batch = sampler_of(graph, [2, 2], backend).egos(torch.tensor([0, 450, 899]), 3)
    for number in range(3):
        nodes = batch.nodes[batch.graph == number]
        edges, values = subgraph(nodes, edge_index, weight, num_nodes=900)
        assert 3 <= len(nodes) <= 7
        assert edges_of(batch, number) == sorted(zip(*edges.tolist(), values.tolist(), strict=True))


def test_whole_graphs_come_in_the_order_asked_for(tmp_path):
    graph = make_graph(tmp_path, [(0, 1), (3, 4), (4, 5)], 6, graph=[0, 0, 1, 2, 2, 2], edge_weight=[1.0, 2.0, 3.0])
    batch = sampler_of(graph, [1]).graphs(torch.tensor([2, 1, 0]))
    assert batch.nodes.tolist() == [3, 4, 5, 2, 0, 1] and batch.ptr.tolist() == [0, 3, 4, 6]
    assert [edges_of(batch, n) for n in range(3)] == [
        [(3, 4, 2.0), (4, 3, 2.0), (4, 5, 3.0), (5, 4, 3.0)],
        [],
        [(0, 1, 1.0), (1, 0, 1.0)],
    ]


def test_each_layer_of_a_tree_has_only_the_rows_needed_and_copies_no_features(tmp_path, backend):
    graph = awkward_graph(tmp_path)
    stored = set(zip(*edge_list(graph)[0].tolist(), strict=True))
    batch = sampler_of(graph, [3, 2], backend).trees(torch.tensor([9, 0, 9]), 1)
    first, last = batch.blocks
    assert batch.x is graph.features.table
    assert first.own[batch.roots].tolist() == [9, 0, 9] and last.pattern.targets == 2
    assert set(first.own.tolist()) == {0, 9, *first.own[last.pattern.col].tolist()}
    assert set(zip(first.pattern.col.tolist(), first.own[first.pattern.row].tolist(), strict=True)) <= stored
    assert torch.equal(first.own[last.pattern.col], first.pattern.col[: len(last.pattern.col)])


def test_hidden_pairs_leave_a_tree_in_both_directions(tmp_path):
    graph = make_graph(tmp_path, [(0, 1), (1, 2)], 3)
    block = sampler_of(graph, [-1]).tree(torch.arange(3), 0, EdgeFilter.hiding(torch.tensor([[1, 0]]), 3)).blocks[0]
    assert (block.pattern.col.tolist(), block.pattern.row.tolist()) == ([2, 1], [1, 2])
