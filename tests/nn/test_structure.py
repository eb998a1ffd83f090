"""Structure vectors against a dense eigendecomposition, and their way through the stages."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgp
from distgp.executor import Executor
from distgp.io.location import Location
from distgp.nn.model import Model
from distgp.ops.structure import MIN_EIGENVALUE, from_neighbours, structure_rows
from distgp.representation import structure as solver
from distgp.representation.structure import StructureSolver
from distgp.sampling.graph import Graph
from distgp.store import decode
from distgp.store.graph_store import Neighbours
from tests.graphs import edge_list, make_graph, small_graphs

Y = np.arange(600) % 4


def communities(seed=0):
    """Edges among 600 nodes, most of them inside one of four classes."""
    random = np.random.default_rng(seed)
    src, dst = random.integers(0, 600, (2, 4000))
    return np.column_stack([src, np.where(random.random(4000) < 0.85, dst // 4 * 4 + Y[src], dst)])


def solved(graph, folder, width):
    """Return the saved vectors' record, and their rows."""
    out, scratch = Location.of(folder / "out"), Location.of(folder / "scratch")
    structure = StructureSolver(graph, width, 0, out, scratch).run(Executor())
    return structure.record, structure_rows(graph, structure)


def dense_adjacency(graph):
    """With every edge in both directions."""
    index, weight, _ = edge_list(graph)
    matrix = np.zeros((graph.nodes, graph.nodes))
    np.add.at(matrix, tuple(index.flip(0).numpy()), 1 if weight is None else weight.numpy())
    if not graph.manifest.directed:
        return matrix
    both = matrix + matrix.T - np.diag(matrix.diagonal())
    return np.sign(both) if weight is None else both


def dense_eigenpairs(graph):
    adjacency = dense_adjacency(graph)
    degree = adjacency.sum(1)
    scale = (degree + (solver.REGULARISATION * degree.mean() or 1)) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * adjacency * scale)
    return values[::-1], vectors[:, ::-1]


def largest_angle(one, other):
    """Between two subspaces, in radians. A rotation within either changes nothing."""
    return scipy.linalg.subspace_angles(np.asarray(one, float), np.asarray(other, float)).max()


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_they_are_the_leading_eigenvectors(tmp_path, monkeypatch, weighted, directed):
    monkeypatch.setattr(Graph, "SPAN_EDGES", 3000)
    weights = np.random.default_rng(1).uniform(0.5, 2, 4000) if weighted else None
    graph = make_graph(tmp_path, communities(), 600, edge_weight=weights, directed=directed)
    record, structure = solved(graph, tmp_path, 4)
    values, vectors = dense_eigenpairs(graph)
    assert record.eigenvalues == pytest.approx(values[:4], abs=1e-4)
    assert largest_angle(structure.span(0, 600), vectors[:, :4]) < 0.01
    assert structure.span(0, 600).square().mean(0).tolist() == pytest.approx([1] * 4, abs=0.01)


@given(drawn=small_graphs(), directed=st.booleans())
def test_a_graph_smaller_than_the_width_gets_all_its_positive_ones(tmp_path_factory, drawn, directed):
    folder = tmp_path_factory.mktemp("tiny")
    graph = make_graph(folder, *drawn, directed=directed)
    ours = solved(graph, folder, 12)[1].span(0, graph.nodes).numpy()
    values, vectors = dense_eigenpairs(graph)
    positive = vectors[:, values > MIN_EIGENVALUE]
    np.testing.assert_allclose(ours @ ours.T / graph.nodes, positive @ positive.T, atol=0.01)


def test_a_large_graph_gets_more_faint_communities_than_a_block_holds_in_16_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(solver, "IN_MEMORY_EDGES", 0)
    random = np.random.default_rng(0)
    src, dst = random.integers(0, 2000, (2, 60_000))
    dst = np.where(random.random(len(src)) < 0.3, dst // 50 * 50 + src % 50, dst)
    graph = make_graph(tmp_path, np.column_stack([src, dst]), 2000)
    record, structure = solved(graph, tmp_path, 64)
    values, vectors = dense_eigenpairs(graph)
    assert record.eigenvalues[:50] == pytest.approx(values[:50], abs=2e-3)
    assert largest_angle(structure.span(0, 2000)[:, :50], vectors[:, :50]) < 0.25  # A missing one gives π/2.


def test_small_pieces_do_not_crowd_out_the_communities_and_isolated_nodes_get_zero(tmp_path):
    pairs = np.arange(600, 1000).reshape(-1, 2)
    graph = make_graph(tmp_path, np.concatenate([communities(), pairs]), 1050)
    vectors = solved(graph, tmp_path, 4)[1].span(0, 1050)
    assert largest_angle(vectors[:600], np.eye(4)[Y]) < 0.35
    assert vectors[600:1000].abs().max() < 0.01 and not vectors[1000:].any()


def test_a_new_node_gets_the_vector_that_it_would_have_had(tmp_path):
    edges = communities()
    is_new = (edges == 599).any(1)
    whole = solved(make_graph(tmp_path / "whole", edges, 600), tmp_path / "whole", 4)[1].span(0, 600)
    graph = make_graph(tmp_path, edges[~is_new], 599)
    record, structure = solved(graph, tmp_path, 4)
    linked = torch.from_numpy(np.setdiff1d(edges[is_new], 599))
    its_edges = Neighbours(torch.tensor([0, len(linked)]), linked)
    vector = from_neighbours(graph, structure, record, its_edges)
    rotation = torch.linalg.lstsq(structure.span(0, 599), whole[:599]).solution
    assert (vector @ rotation - whole[599]).norm() < 0.05 * whole[599].norm()


@given(drawn=small_graphs(), weighted=st.booleans())
def test_a_directed_store_gets_its_edges_both_ways_in_any_number_of_passes(tmp_path_factory, drawn, weighted):
    edges, nodes = drawn
    weights = np.arange(len(edges)) + 1.0 if weighted and edges else None
    graph = make_graph(tmp_path_factory.mktemp("directed"), edges, nodes, edge_weight=weights, directed=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "EDGES_PER_PASS", 7)
        found = graph.undirected.neighbours(torch.arange(nodes))
    matrix = np.zeros((nodes, nodes))
    np.add.at(matrix, (found.rows().numpy(), found.col.numpy()), 1 if weights is None else found.weight.numpy())
    assert np.array_equal(matrix, dense_adjacency(graph))
    assert np.array_equal(graph.undirected.strength, matrix.sum(1))


def edges_only(folder, seed=0, parts=1):
    edges = pd.DataFrame(communities(seed), columns=["src", "dst"])
    nodes = pd.DataFrame({"id": range(600), "label": Y})
    return distgp.shard(edges=edges, nodes=nodes, out=folder / f"store-{seed}", parts=parts, workers=1)


def column(store, model):
    return np.stack(distgp.embed(store, model=model, workers=1).sort_values("id").structure)


@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_two_workers_give_what_one_does_up_to_rotation(tmp_path, ray_executor, placement):
    store = edges_only(tmp_path, parts=3)
    one = distgp.pretrain(store, out=tmp_path / "one", structure=24, workers=1)
    two = distgp.pretrain(store, out=tmp_path / "two", structure=24, workers=2, placement=placement)
    assert column(store, one).shape == (600, 24) and largest_angle(column(store, one), column(store, two)) < 1e-3


def test_an_interrupted_run_resumes_after_its_last_round(tmp_path, monkeypatch):
    store, rounds, real = edges_only(tmp_path), [], StructureSolver._round

    def counted(self, number, graph):
        rounds.append(number)
        if rounds == [1, 2, 3]:
            raise KeyboardInterrupt
        real(self, number, graph)

    monkeypatch.setattr(solver, "STEPS", 2)
    unbroken = distgp.pretrain(store, out=tmp_path / "unbroken", structure=8, workers=1)
    monkeypatch.setattr(StructureSolver, "_round", counted)
    with pytest.raises(KeyboardInterrupt):
        distgp.pretrain(store, out=tmp_path / "model", structure=8, workers=1)
    resumed = distgp.pretrain(store, out=tmp_path / "model", structure=8, workers=1)
    assert rounds == [1, 2, 3, 3, 4, 5] and np.array_equal(column(store, resumed), column(store, unbroken))


def test_they_can_be_turned_off_and_collections_have_none(tmp_path, collection_store):
    store = edges_only(tmp_path)
    model = distgp.pretrain(store, out=tmp_path / "off", structure="off", workers=1)
    assert list(distgp.embed(store, model=model, workers=1)) == ["id", "z"]
    assert not Model.load(distgp.pretrain(collection_store, out=tmp_path / "graphs", workers=1)).structures
    with pytest.raises(distgp.InputError, match='"structure"'):
        distgp.pretrain(store, out=tmp_path / "none", structure=0, workers=1)


def test_another_graph_gets_its_own_or_none_and_never_the_first_ones_rows(tmp_path, capsys):
    first = edges_only(tmp_path)
    model = distgp.pretrain(first, out=tmp_path / "model", structure=8, workers=1)
    renamed = np.random.default_rng(0).permutation(600)
    edges = pd.DataFrame(renamed[communities(1)], columns=["src", "dst"])
    nodes = pd.DataFrame({"id": renamed, "label": Y}).sort_values("id")
    other = distgp.shard(edges=edges, nodes=nodes, out=tmp_path / "other", workers=1)
    capsys.readouterr()

    scores = distgp.tune(other, model=model, shots=2, tasks=3, out=tmp_path / "on-other", workers=1)
    assert scores.accuracy.min() > 0.98 and "Computing 8 structure vectors" in capsys.readouterr().err
    assert "structure" not in distgp.embed(other, model=model, workers=1)
    assert "belong to another graph" in capsys.readouterr().err

    distgp.tune(first, model=model, shots=2, tasks=1, out=tmp_path / "on-first", workers=1)
    assert (distgp.predict(tmp_path / "on-first", workers=1).sort_values("id").label == Y).mean() > 0.98
    with pytest.raises(distgp.InputError, match="would answer at chance on this store"):
        distgp.predict(tmp_path / "on-first", store=other, workers=1)
