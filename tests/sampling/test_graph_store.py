from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from distgp.sampling import backends
from distgp.sampling.sampler import draw_linked, draw_unlinked, sample_egos
from distgp.sampling.trees import NodeSamplerInput
from distgp.store.graph_store import HopInput
from tests.graphs import awkward_graph, make_graph, small_graphs


def both_ways(edges):
    return {pair for u, v in edges for pair in ((u, v), (v, u))}


@given(graph=small_graphs(), fanout=st.sampled_from([-1, 1, 2, 5, 1000]), key=st.integers(0, 2**63 - 1))
def test_every_sampled_edge_exists_once_and_none_is_missing(tmp_path_factory, backend, graph, fanout, key):
    edges, size = graph
    topology = make_graph(tmp_path_factory.mktemp("g"), edges, size).topology
    nodes = [*range(size), 0, 0]  # repeated seeds are a known trap of pyg-lib
    found = topology.sample(HopInput(torch.tensor(nodes), fanout, key, backend))
    for node, drawn in zip(nodes, found.col.split(found.ptr.diff().tolist()), strict=True):
        true = {u for u, v in both_ways(edges) if v == node}
        assert set(drawn.tolist()) <= true
        assert len(set(drawn.tolist())) == len(drawn) == (len(true) if fanout < 0 else min(fanout, len(true)))


def test_every_subset_of_neighbours_is_equally_likely(tmp_path, backend):
    hubs = 2000
    edges = [(hubs + leaf, hub) for hub in range(hubs) for leaf in range(6)]
    topology = make_graph(tmp_path, edges, hubs + 6, directed=True).topology
    drawn = topology.sample(HopInput(torch.arange(hubs), 3, 7, backend)).col.view(hubs, 3)
    counts = Counter(map(frozenset, drawn.tolist()))
    assert len(counts) == 20 and chisquare(list(counts.values())).pvalue > 0.001


def test_samples_follow_the_key_and_leave_the_global_generator_alone(tmp_path, backend):
    topology, state = awkward_graph(tmp_path).topology, torch.get_rng_state()
    first, again, other = (topology.sample(HopInput(torch.arange(40), 2, key, backend)).col for key in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_kernel_and_torch_draw_the_same_sample_in_any_batch(tmp_path, monkeypatch):
    topology = awkward_graph(tmp_path).topology
    compiled = topology.neighbours(torch.arange(40), 3, 5).col
    monkeypatch.setattr(backends, "kernels", lambda tensor: None)
    assert torch.equal(compiled, torch.cat([topology.neighbours(torch.tensor([n]), 3, 5).col for n in range(40)]))


@pytest.mark.parametrize("node", [-1, 40, 2**32])
def test_ids_out_of_range_never_reach_native_code(tmp_path, backend, node):
    topology, nodes = awkward_graph(tmp_path).topology, torch.tensor([node])
    for call in (
        lambda: topology.sample(HopInput(nodes, 2, 0, backend)),
        lambda: topology.induce(nodes, torch.tensor([0, 1])),
        lambda: sample_egos(topology, NodeSamplerInput(nodes, [2], 0, backend)),
    ):
        with pytest.raises(IndexError, match="node ids must lie in"):
            call()


@given(graph=small_graphs(), key=st.integers(0, 1000))
def test_linked_and_unlinked_nodes_are_found_exactly_where_they_exist(tmp_path_factory, graph, key):
    edges, size = graph
    opened, nodes, linked = make_graph(tmp_path_factory.mktemp("g"), edges, size), torch.arange(size), both_ways(edges)
    pairs = torch.cartesian_prod(nodes, nodes)
    assert opened.topology.has_edges(*pairs.T).tolist() == [tuple(pair) in linked for pair in pairs.tolist()]
    for draw, adjacent in ((draw_linked, True), (draw_unlinked, False)):
        for node, drawn in enumerate(draw(opened, nodes, key).tolist()):
            allowed = {u for u in range(size) if u != node and ((u, node) in linked) == adjacent}
            assert drawn in (allowed or {-1})


def test_negatives_are_uniform_and_stay_in_their_graph(tmp_path):
    edges = [(4, n) for n in (3, 5, 6, 8)]
    graph = make_graph(tmp_path, edges, 13, graph=[0] * 2 + [1] * 8 + [2] * 3)
    counts = Counter(draw_unlinked(graph, torch.full((3000,), 4), 0, torch.arange(3000)).tolist())
    assert set(counts) == {2, 7, 9} and chisquare(list(counts.values())).pvalue > 0.001
