import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distgp.sampling.trees import item_trees
from tests.graphs import awkward_graph, edge_list
from tests.models import ENCODER_NAMES, make_encoder


def embedded(encoder, graph, items, fanout):
    return encoder(item_trees(graph, items, fanout, 7).attach(graph.features))


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    kinds = [{}, {"weighted": True, "edge_width": 2}, {"weighted": True, "directed": True}]
    return [awkward_graph(tmp_path_factory.mktemp("graph"), **kind) for kind in kinds]


@pytest.mark.parametrize("name", ENCODER_NAMES)
def test_each_pair_sees_the_whole_graph_but_for_its_own_edge(graphs, name):
    pairs = torch.tensor([[0, 5], [5, 0], [1, 2], [3, 3], [4, 4], [3, 0], [38, 39], [0, 39], [30, 31]])
    for graph in graphs:
        (edges, *values), x = edge_list(graph), graph.features.span(0, 40)
        encoder = make_encoder(5, 2 * (values[1] is not None), encoder=name, hidden=8, layers=3, concat=True)
        for pair, ends in zip(pairs, embedded(encoder, graph, pairs, [-1] * 3).unflatten(0, (-1, 2)), strict=True):
            keep = (edges.T.sort(1).values != pair.sort().values).any(1)
            expected = encoder.on_edges(x, edges[:, keep], *(None if v is None else v[keep] for v in values))
            assert_close(ends, expected[pair], atol=1e-4, rtol=1e-4)
        nodes = torch.tensor([9, 0, 39, 3, 9])
        whole = encoder.on_edges(x, edges, *values)
        assert_close(embedded(encoder, graph, nodes, [-1] * 3), whole[nodes], atol=1e-4, rtol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 39), st.integers(0, 6)), min_size=2, max_size=8), st.booleans())
def test_a_sampled_item_does_not_depend_on_its_batch(graphs, pairs, as_nodes):
    items = torch.tensor(pairs).flatten() if as_nodes else torch.tensor(pairs)
    encoder = make_encoder(5, hidden=4)
    alone = torch.cat([embedded(encoder, graphs[1], item, [3, 2]) for item in items.split(1)])
    assert_close(embedded(encoder, graphs[1], items, [3, 2]), alone)
