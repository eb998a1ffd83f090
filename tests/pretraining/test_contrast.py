"""The shared contrastive loss, GraphCL's augmentations and SimGRACE."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.contrast import row_loss, symmetric_loss
from distgp.pretraining.objectives.graphcl import AUGMENTATIONS, drop_nodes, mask_features, perturb_edges
from distgp.pretraining.objectives.simgrace import SimGrace
from tests.graphs import awkward_graph, sampler_of
from tests.models import make_encoder
from tests.trainers import first_draw, make_objective


def test_the_worked_example():
    z, other = torch.tensor([[1.0, 0], [0, 1], [1, 1]]), torch.tensor([[2.0, 1], [0, 1], [1, 2]])
    assert row_loss(World(), z, other, 0.2).item() == pytest.approx(-0.7665, abs=1e-4)
    assert row_loss(World(), other, z, 0.2).item() == pytest.approx(-0.4186, abs=1e-4)
    assert symmetric_loss(World(), z, other, 0.2).item() == pytest.approx(-0.5925, abs=1e-4)


def test_a_batch_of_one_teaches_nothing():
    z = torch.ones(1, 3, requires_grad=True)
    loss = symmetric_loss(World(), z, 2 * z, 0.2)
    assert loss == 0 and not torch.autograd.grad(loss, z)[0].any()


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    return sampler_of(awkward_graph(tmp_path_factory.mktemp("graph"), weighted=True, edge_width=2), [-1, -1])


def contents(batch):
    """Per graph: its nodes with their features, and its edges with their values, under the stored ids."""
    pattern, nodes = batch.block.pattern, batch.nodes.tolist()
    graphs = [({}, []) for _ in range(batch.graphs)]
    for node, graph, x in zip(nodes, batch.graph, batch.x.tolist(), strict=True):
        graphs[graph][0][node] = x
    for src, dst, weight, attr in zip(pattern.col, pattern.row, batch.block.weight, batch.block.attr, strict=True):
        assert batch.graph[src] == batch.graph[dst]
        graphs[batch.graph[dst]][1].append((nodes[src], nodes[dst], weight.item(), *attr.tolist()))
    return [(rows, sorted(edges)) for rows, edges in graphs]


@given(st.sampled_from(list(AUGMENTATIONS.values())), st.integers(0, 39), st.floats(0, 0.99), st.integers(0, 2**62))
def test_a_view_is_undirected_and_does_not_depend_on_its_batch(sampler, augment, centre, ratio, key):
    rows, edges = contents(augment(sampler.egos(torch.tensor([39, centre]), 0), ratio, key))[1]
    assert (rows, edges) == contents(augment(sampler.egos(torch.tensor([centre]), 0), ratio, key))[0]
    assert rows and edges == sorted((dst, src, *values) for src, dst, *values in edges)


def test_each_augmentation_changes_its_share(sampler):
    batch = sampler.egos(torch.arange(40), 0)
    before = contents(batch)
    dropped = drop_nodes(batch, 0.2, 1)
    assert len(dropped.x) / len(batch.x) == pytest.approx(0.8, abs=0.04)
    for (rows, edges), (left, between) in zip(before, contents(dropped), strict=True):
        assert left.items() <= rows.items() and between == [edge for edge in edges if {*edge[:2]} <= left.keys()]
    stayed = 0
    for (_, edges), (_, moved) in zip(before, contents(perturb_edges(batch, 0.2, 1)), strict=True):
        assert sorted(edge[2:] for edge in moved) == sorted(edge[2:] for edge in edges)
        stayed += len({*edges} & {*moved})
    assert stayed / len(batch.block.weight) == pytest.approx(0.8, abs=0.04)
    masked = mask_features(batch, 0.2, 1).x
    assert masked.any(1).float().mean() == pytest.approx(0.8, abs=0.04)
    assert torch.equal(masked[masked.any(1)], batch.x[masked.any(1)])


def test_simgrace_perturbs_a_copy_by_a_tenth_of_each_spread(sampler):
    settings = {"hidden": 64, "norm": "batch", "activation": "prelu"}
    encoder = make_encoder(5, **settings)
    objective = make_objective(SimGrace, encoder)
    noisy, weight = objective.noisy_state(1), encoder.layers[1].linear.weight
    assert ((noisy["layers.1.linear.weight"] - weight).std() / weight.std()).item() == pytest.approx(0.1, rel=0.05)
    assert all(tensor.isfinite().all() for tensor in noisy.values())
    batch = objective.sample(sampler, first_draw(8))
    twin = make_encoder(5, **settings)
    twin.load_state_dict(encoder.state_dict())
    twin(batch[0])
    objective.loss(batch)
    assert_close(encoder.state_dict(), twin.state_dict())  # one update of the batch statistics, and no noise
