import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distgp import InputError
from distgp.sampling import induced
from distgp.sampling.induced import ItemGraphs, SubgraphConfig, induced_nodes
from distgp.tasks.drawn import StoredLabels, majority_labels
from tests.graphs import awkward_graph, edge_list, make_graph, sampler_of


@pytest.fixture(scope="module", params=[False, True], ids=["undirected", "directed"])
def graph(tmp_path_factory, request):
    return awkward_graph(tmp_path_factory.mktemp("awkward"), weighted=True, edge_width=2, directed=request.param)


def groups(graph, centres, config, seed=0):
    nodes, ptr = induced_nodes(graph.topology, centres, config, seed)
    return [group.tolist() for group in nodes.split(ptr.diff().tolist())]


@given(
    distance=st.sampled_from(["hops", "weight"]),
    radius=st.sampled_from([0, 1, 1.5, 2]),
    min_nodes=st.integers(0, 30),
    max_nodes=st.integers(2, 45),
    pairs=st.booleans(),
)
def test_graphs_hold_the_nodes_that_dijkstra_finds_nearest(graph, distance, radius, min_nodes, max_nodes, pairs):
    edges, weight, _ = edge_list(graph)
    towards = nx.DiGraph()
    towards.add_nodes_from(range(40))
    lengths = weight.tolist() if distance == "weight" else [1] * len(weight)
    towards.add_weighted_edges_from(zip(edges[1].tolist(), edges[0].tolist(), lengths, strict=True))
    limits = {"radius": radius, "pair_radius": radius, "max_radius": 4, "max_pair_radius": 3}
    config = SubgraphConfig(distance=distance, min_nodes=min_nodes, max_nodes=max_nodes, **limits)
    centres = torch.arange(40).view(-1, 2) if pairs else torch.arange(40)
    for centre, found in zip(centres, groups(graph, centres, config), strict=True):
        ends = set(centre.flatten().tolist())
        far, limit = nx.multi_source_dijkstra_path_length(towards, ends), radius
        while sum(d <= limit for d in far.values()) < min_nodes and limit < 4 - pairs:
            limit = min(limit + 1, 4 - pairs)
        nearest = sorted(d for d in far.values() if d <= limit)[:max_nodes]
        assert ends <= set(found) and found == sorted(set(found))
        assert sorted(far[node] for node in found) == pytest.approx(nearest)


def test_a_subsample_depends_on_the_seed_and_not_on_the_batch(graph):
    config, centres = SubgraphConfig(max_nodes=6), torch.arange(40)
    together = groups(graph, centres, config)
    assert together == [groups(graph, centre[None], config)[0] for centre in centres]
    assert together != groups(graph, centres, config, seed=1)


def test_items_are_sampled_once_and_come_back_as_the_sampler_gives_them(graph, monkeypatch):
    sampled, config = [], SubgraphConfig(max_nodes=12)
    counting = lambda topology, centres, *more: sampled.append(len(centres)) or induced_nodes(topology, centres, *more)  # noqa: E731
    monkeypatch.setattr(induced, "induced_nodes", counting)
    kept, pairs = ItemGraphs(graph, "edge", config, 0), torch.tensor([[0, 1], [5, 9], [38, 39], [1, 2]])

    def check(items):
        (found,) = kept.batches(items, 1000)
        wanted = sampler_of(graph, []).subgraphs(*induced_nodes(graph.topology, items, config, 0), items)
        for part in (lambda b: b.nodes, lambda b: b.roots, lambda b: b.block.pattern.col, lambda b: b.block.attr):
            assert torch.equal(part(found), part(wanted))

    for chosen in ([1, 3], [3, 0, 1, 3], [2, 1, 0]):
        check(pairs[chosen])
    assert sampled == [2, 1, 1]
    monkeypatch.setattr(induced, "CACHE_VALUES", 5)
    check(pairs)
    assert sampled[3:] == [4]
    assert [piece.graphs for piece in kept.batches(pairs, 1)] == [1] * 4


def test_a_subgraph_takes_its_majority_class_and_the_lowest_of_a_tie(tmp_path):
    path = make_graph(tmp_path, [(n, n + 1) for n in range(5)], 6)
    nodes = StoredLabels("y", ["a", "b", "c"], np.array([5, 0, 1, 2, 4]), np.array([0, 2, 1, 1, 0]))  # 3 has none
    found = majority_labels(path, nodes, 0)
    assert dict(zip(found.items.tolist(), found.labels.tolist(), strict=True)) == {0: 1, 1: 1, 2: 1, 4: 0, 5: 0}
    tied = StoredLabels("y", ["a", "b", "c"], np.array([0, 1]), np.array([2, 1]))
    assert majority_labels(path, tied, 0).labels.tolist() == [1, 1]
    with pytest.raises(InputError, match="no weights"):
        ItemGraphs(path, "node", SubgraphConfig(distance="weight"), 0)
