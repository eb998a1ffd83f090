"""Lazy arrays: a few rows equal those of the whole array, and building one leaves nothing else behind."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch_geometric.nn import APPNP

from distgp.nn.inference import embedded_rows
from distgp.ops import pagerank
from distgp.ops.derived import MappedRows, neighbour_means
from distgp.ops.pagerank import PropagatedRows
from tests.graphs import awkward_graph, edge_list, limit_spans, make_graph
from tests.models import make_encoder

NODES = torch.tensor([7, 0, 39, 7, 12])


@pytest.fixture(autouse=True)
def derived(tmp_path, monkeypatch):
    """Counts the derived arrays in the cache."""
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    limit_spans(monkeypatch, 64)
    monkeypatch.setattr(pagerank, "IN_MEMORY_EDGES", 0)
    return lambda: len(list((tmp_path / "cache").glob("*/*/*-cpu")))


@pytest.mark.parametrize("weighted", [False, True])
def test_propagated_rows_are_appnps_and_only_the_result_is_stored(tmp_path, derived, weighted):
    graph = awkward_graph(tmp_path, weighted)
    rows = PropagatedRows(graph, MappedRows(graph, "tanh", 5, torch.tanh, graph.features), 4, 0.2)
    expected = APPNP(4, 0.2)(graph.features.table.tanh(), *edge_list(graph)[:2])
    assert_close(rows.take(NODES), expected[NODES])
    assert_close(rows.take(torch.tensor([3, 7])), expected[[3, 7]])
    assert_close(rows.stored().table, expected)
    assert derived() == 1


@pytest.mark.parametrize("undirected", [False, True])
def test_a_few_rows_of_a_directed_graph_are_those_of_the_whole_array(tmp_path, undirected):
    graph = awkward_graph(tmp_path, weighted=True, directed=True)
    for rows in (PropagatedRows(graph, graph.features, 3, 0.1, undirected), neighbour_means(graph, graph.features)):
        assert_close(rows.take(NODES), rows.stored().table[NODES])


@pytest.mark.parametrize("settings", [{}, {"concat": True, "residual": True}], ids=["plain", "concat"])
@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
def test_embedding_a_few_nodes_stores_nothing_and_all_only_the_result(tmp_path, derived, name, settings):
    graph = awkward_graph(tmp_path, weighted=True)
    encoder = make_encoder(5, encoder=name, hidden=4, layers=3, **settings).requires_grad_(False)
    if settings:
        torch.nn.init.normal_(encoder.correction.weight)
    rows = embedded_rows(graph, encoder, graph.features)
    expected = encoder.on_edges(graph.features.table, *edge_list(graph))
    assert_close(rows.take(NODES[2:4]), expected[NODES[2:4]])
    assert derived() == 0
    assert_close(rows.stored().table, expected)
    assert derived() == 1


def test_an_array_that_edges_keep_reading_is_stored_after_all(tmp_path, derived):
    graph = awkward_graph(tmp_path)
    rows = MappedRows(graph, "tanh", 5, torch.tanh, graph.features)
    counts = []
    for _ in range(4):
        table, index = rows.source(torch.arange(40).flip(0))
        assert_close(table[index], graph.features.table.tanh().flip(0))
        counts.append(derived())
    assert counts == [0, 0, 0, 1]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_rough_propagation_is_appnp_after_fewer_steps_and_near_its_end(tmp_path, derived, weighted):
    graph = awkward_graph(tmp_path, weighted)
    rows = PropagatedRows(graph, MappedRows(graph, "unit", 5, normalize, graph.features), 10, 0.1, rough=True)
    exact = [APPNP(steps, 0.1)(normalize(graph.features.table), *edge_list(graph)[:2]) for steps in range(1, 11)]
    errors = [(rows.stored().table - expected).norm() / expected.norm() for expected in exact]
    assert min(errors[:-1]) < 2**-8 and errors[-1] < 0.15
    assert derived() == 1


def test_a_rough_propagation_takes_every_step_where_values_spread_slowly(tmp_path):
    path = [(node, node + 1) for node in range(299)]
    graph = make_graph(tmp_path, path, 300, torch.eye(300)[:, ::10].tolist())
    rows = PropagatedRows(graph, graph.features, 3, 0.1, rough=True).stored().table
    assert_close(rows, APPNP(3, 0.1)(graph.features.table, edge_list(graph)[0]), atol=1e-3, rtol=0)


def test_a_hub_does_not_overflow_sixteen_bits(tmp_path):
    leaves = 150_000  # its plain sum would pass float16's 65,504
    graph = make_graph(tmp_path, [(0, leaf) for leaf in range(1, leaves + 1)], leaves + 1, [[1]] * (leaves + 1))
    graph.SPAN_EDGES = 1 << 19
    half, full = (PropagatedRows(graph, graph.features, 3, 0.1, rough=rough).stored().table for rough in (True, False))
    assert_close(half, full, rtol=5e-3, atol=0)
