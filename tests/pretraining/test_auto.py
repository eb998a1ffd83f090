import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

import distgp
from distgp.pretraining.objectives.auto import Auto
from tests.graphs import make_graph, sampler_of
from tests.pretraining.test_graphprompt import identity_encoder
from tests.trainers import first_draw, make_objective


def sampled(graph, width, **options):
    objective = make_objective(Auto, identity_encoder(width), **options)
    return objective, objective.sample(sampler_of(graph, [-1]), first_draw(graph.nodes))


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
    roots, ends = map(objective.encoder, batch[:2])
    assert set(((ends - roots) % 60).flatten().tolist()) == distances


def test_each_view_masks_its_own_columns_and_keeps_the_mean(tmp_path):
    _, (one, other, _) = sampled(make_graph(tmp_path, [(0, 1)], 2, [[1] * 20] * 2), 20, mask_features=0.6)
    for x in (one, other.x):
        assert x.sort().values.tolist() == [[0] * 12 + [2.5] * 8] * 2
    assert not torch.equal(one, other.x)


def test_roots_compete_only_within_their_group(tmp_path):
    graph = make_graph(tmp_path, [(n, (n + 1) % 7) for n in range(7)], 7)
    for size in (1, 3, 7):
        objective, batch = sampled(graph, 5, group_size=size)
        pairs = (normalize(rows).split(size) for rows in (batch.roots, objective.encoder(batch.ends)))
        logits = [roots @ ends.T / 0.7 for roots, ends in zip(*pairs, strict=True)]
        losses = [cross_entropy(one, torch.arange(len(one)), reduction="sum") for M in logits for one in (M, M.T)]
        assert objective.loss(batch).item() == pytest.approx(sum(losses).item() / 14, abs=1e-5)


def test_sixteen_bits_keep_the_accuracy_within_half_a_point(cora_store, tmp_path, monkeypatch):
    monkeypatch.setattr("distgp.pretraining.trainer.multiplies_bfloat16", lambda _: True)
    accuracies = []
    for precision in ("fp32", "bf16"):
        settings = {"precision": precision, "steps": 60, "hidden": 64, "svd": 64, "structure": "off", "workers": 1}
        model = distgp.pretrain(cora_store, out=tmp_path / precision, **settings)
        scores = distgp.tune(cora_store, model=model, out=f"{model}-p", method="linear", shots=5, tasks=10, workers=1)
        accuracies.append(scores.accuracy.mean())
    assert accuracies[0] > 0.7 and accuracies[1] == pytest.approx(accuracies[0], abs=0.005)
