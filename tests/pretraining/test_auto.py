import pytest
import torch

from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.auto import Auto, AutoConfig
from distgp.pretraining.schedule import Draw, Schedule
from tests.graphs import make_graph, sampler_of
from tests.pretraining.test_graphprompt import identity_encoder


def sampled(graph, width, **options):
    objective = Auto(AutoConfig(**options), identity_encoder(width), World(), Schedule())
    return objective, objective.sample(sampler_of(graph, [-1]), Draw(0, 0, graph.nodes, World(), 0))


@pytest.mark.parametrize("root_alone", [False, True])
def test_a_worked_example(tmp_path, root_alone):
    """Nodes 0 and 1 walk to each other and the isolated node 2 stays. With M = 2 · cos, the rows are (0, 2, √2),
    (2, 0, √2) and (√2, √2, 2), so the losses are ln(1 + e² + e^√2) = 2.5259 twice, and ln(2e^√2 + e²) − 2 = 0.7483."""
    graph = make_graph(tmp_path, [(0, 1)], 3, [[1, 0], [0, 3], [2, 2]])
    objective, batch = sampled(graph, 2, walk=3, mask_features=0, temperature=0.5, root_alone=root_alone)
    assert objective.loss(batch).item() == pytest.approx((2 * 2.5259 + 0.7483) / 3, abs=1e-4)


@pytest.mark.parametrize(("walk", "distances"), [(0, {0}), (1, {1, 59}), (3, {1, 3, 57, 59})])
def test_walks_on_a_ring_end_where_they_can(tmp_path, walk, distances):
    graph = make_graph(tmp_path, [(n, (n + 1) % 60) for n in range(60)], 60, [[n] for n in range(60)])
    objective, batch = sampled(graph, 1, walk=walk, mask_features=0, root_alone=False)
    roots, ends = map(objective.encoder, batch)
    assert set(((ends - roots) % 60).flatten().tolist()) == distances


def test_each_view_masks_its_own_columns_and_keeps_the_mean(tmp_path):
    _, (one, other) = sampled(make_graph(tmp_path, [(0, 1)], 2, [[1] * 20] * 2), 20, mask_features=0.6)
    for x in (one, other.x):
        assert x.sort().values.tolist() == [[0] * 12 + [2.5] * 8] * 2
    assert not torch.equal(one, other.x)
