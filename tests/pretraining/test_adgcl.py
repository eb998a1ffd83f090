"""AD-GCL. Two workers, resuming and degenerate graphs are in test_every_objective.py."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.adgcl import AdGclBatch, neighbour_weights
from distgp.pretraining.objectives.base import Draw
from distgp.pretraining.spec import PretrainSpec
from tests.graphs import awkward_graph, make_graph, open_graph, sampler_of
from tests.trainers import loss_and_grads, make_trainer


def trainer_of(graph, **settings):
    return make_trainer("adgcl", [graph], {"hidden": 8, "layers": 2, "batch_size": 16, **settings})


@pytest.fixture(scope="module")
def collection(collection_store):
    return open_graph(collection_store)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return awkward_graph(tmp_path_factory.mktemp("graph"), weighted=True, edge_width=2)


def test_the_worked_example(tmp_path, monkeypatch):
    """The graph with three edges also has a self-loop, and two graphs without edges fill the batch."""
    graph = make_graph(tmp_path, [(0, 1), (1, 2), (2, 3), (3, 3)], 6, graph=[0, 0, 0, 0, 1, 2], directed=True)
    trainer = trainer_of(graph)
    objective, batch = trainer.objective, trainer.loader.samplers[0].graphs(torch.arange(3))
    z, view = torch.tensor([[1.0, 0], [0, 1], [1, 1]]), torch.tensor([[2.0, 1], [0, 1], [1, 2]])
    monkeypatch.setattr(objective.augmenter, "forward", lambda _: torch.tensor([0.0, 2, -1, -9]))
    monkeypatch.setattr(objective, "project", lambda graphs, p=None: z if p is None else view)
    noise = torch.tensor([0.5, 0.2, 0.9, 0.1])
    assert objective.keep_weights(batch, noise).tolist() == pytest.approx([0.5, 0.6488, 0.7680, 1], abs=1e-4)
    assert objective.augmenter_loss(AdGclBatch(batch, (noise, noise))).item() == pytest.approx(2.3978, abs=1e-4)
    assert objective.loss(AdGclBatch(batch, (noise, noise))).item() == pytest.approx(-0.5925, abs=1e-4)
    assert objective.logs["drop_ratio"].item() == pytest.approx(0.3611, abs=1e-4)


def test_a_larger_penalty_drops_fewer_edges(collection):
    ratios = []
    for penalty in (0.0, 1.0, 30.0):
        trainer = trainer_of(collection, penalty=penalty, lr=0.003, steps=50)
        for step in range(50):
            trainer.step(step, trainer.loader.batch(step))
        ratios.append(trainer.objective.logs["drop_ratio"].item())
    assert ratios[0] > 0.5 and ratios[0] > ratios[1] > ratios[2] and ratios[2] < 0.1


@pytest.mark.parametrize("encoder", ["gcn", "sage", "gin", "gat", "transformer"])
def test_the_augmenter_gets_a_gradient_through_every_encoder(collection, single, encoder):
    """Without the penalty, the only path to the augmenter leads through the encoder's edge weights."""
    for graph in (collection, single):
        trainer = trainer_of(graph, encoder=encoder, penalty=0.0)
        gradients = dict(
            zip(trainer.phases[0].parameters, loss_and_grads(trainer, 0, trainer.loader.batch(0))[1], strict=True)
        )
        augmenter = trainer.objective.augmenter
        assert all(gradient.isfinite().all() for gradient in gradients.values())
        assert gradients[augmenter.second.weight].abs().max() > 1e-6
        assert max(gradients[weight].abs().max() for weight in augmenter.gnn.layers[0].parameters()) > 1e-8


def test_each_phase_changes_its_own_player_alone(collection):
    """That includes batch statistics, which the other player, in eval mode, must not update."""
    trainer = trainer_of(collection, norm="batch")
    batch = trainer.loader.batch(0)
    assert not torch.equal(*batch.noise)
    for phase, players in enumerate([{"augmenter"}, {"encoder", "head"}]):
        before = {name: tensor.clone() for name, tensor in trainer.objective.state_dict().items()}
        trainer.backward(phase, batch)()
        trainer.optimisers[phase].step()
        changed = [name for name, now in trainer.objective.state_dict().items() if not torch.equal(now, before[name])]
        assert {name.split(".")[0] for name in changed} == players
        assert any(name.endswith("running_mean") for name in changed)


def test_the_edge_scorer_is_an_mlp_on_both_ends(single):
    trainer = trainer_of(single)
    augmenter, batch = trainer.objective.augmenter, trainer.loader.batch(0).graphs
    g, edges = augmenter.gnn(batch), batch.block.pattern
    expected = augmenter.second(augmenter.first(torch.cat([g[edges.col], g[edges.row]], 1)).relu())
    assert_close(augmenter(batch), expected[:, 0])


@pytest.mark.parametrize("uniform_drop", [None, 0.5])
@pytest.mark.parametrize("symmetric", [False, True])
def test_directions_share_a_weight_only_if_symmetric(single, symmetric, uniform_drop):
    trainer = trainer_of(single, symmetric=symmetric, uniform_drop=uniform_drop)
    batch = trainer.loader.batch(0)
    edges, size = batch.graphs.block.pattern, len(batch.graphs.x)
    dense = torch.zeros(size, size).index_put(
        (edges.row, edges.col), trainer.objective.keep_weights(batch.graphs, batch.noise[0])
    )
    assert torch.allclose(dense, dense.T, atol=1e-6) == symmetric


@pytest.mark.parametrize("ratio", [0.0, 0.3, 0.9])
def test_nad_drops_its_share_and_has_no_augmenter(collection, ratio):
    trainer = trainer_of(collection, uniform_drop=ratio, batch_size=64)
    assert len(trainer.step(0, trainer.loader.batch(0))) == 1
    assert trainer.objective.logs["drop_ratio"].item() == pytest.approx(ratio, abs=0.03)
    assert not any("augmenter" in name for name in trainer.state())


def test_edge_features_reach_the_encoder_and_the_augmenter(single):
    trainer = trainer_of(single, encoder="gin")
    objective = trainer.objective
    weights = [gnn.layers[0].edge.weight for gnn in (objective.encoder, objective.augmenter.gnn)]
    before = [weight.clone() for weight in weights]
    trainer.step(0, trainer.loader.batch(0))
    assert not any(map(torch.equal, before, weights))


def test_egos_stop_at_hops_however_deep_the_encoder(tmp_path):
    ring = make_graph(tmp_path, [(n, (n + 1) % 30) for n in range(30)], 30)
    assert np.unique(trainer_of(ring, layers=5, hops=3).loader.batch(0).graphs.ptr.diff()).tolist() == [7]


@given(st.integers(0, 2**62), st.integers(2, 5))
def test_an_edges_noise_does_not_depend_on_the_number_of_workers(single, seed, workers):
    trainer = trainer_of(single, sampler="keyed")

    def noise(world):
        return torch.stack(trainer.objective.sample(trainer.loader.samplers[0], Draw(seed, 0, 4, world, 0)).noise)

    whole = noise(World())
    assert torch.equal(whole, torch.cat([noise(World(rank, workers)) for rank in range(workers)], 1))
    assert whole.logit().isfinite().all()


@pytest.mark.parametrize("target", [0.2, 0.7])
def test_starting_as_the_floor_the_augmenter_keeps_to_its_target(small_store, target):
    trainer = trainer_of(open_graph(small_store), hidden=32, layers=1, drop_target=target, steps=100)
    ratios = []
    for step in range(100):
        trainer.step(step, trainer.loader.batch(step))
        ratios.append(trainer.objective.logs["drop_ratio"].item())
    assert np.mean(ratios[-30:]) == pytest.approx(target, abs=0.05)  # it swings about the target


def test_a_given_penalty_is_the_price_of_all_dropping():
    assert PretrainSpec.resolve("adgcl", {"penalty": 1}).options.drop_target == 0
    assert PretrainSpec.resolve("adgcl", {"penalty": 1, "drop_target": 0.3}).options.drop_target == 0.3


def test_a_neighbour_counts_as_far_as_its_edge_to_the_centre_is_kept(tmp_path):
    """Around node 1 of the path 0 - 1 - 2 - 3, the edges are 1→0, 0→1, 2→1, 1→2, 3→2 and 2→3."""
    ego = sampler_of(make_graph(tmp_path, [(0, 1), (1, 2), (2, 3)], 4), [-1, -1]).egos(torch.tensor([1]), 0)
    assert neighbour_weights(ego, torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])).tolist() == pytest.approx(
        [0.2, 1, 0.3, 1]
    )
