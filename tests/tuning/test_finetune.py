import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from tests.examples import as_items, task_of
from tests.graphs import awkward_graph, edge_list, make_graph
from tests.trainers import untrained_model
from tests.tuners import tuner_spec


def spec(graph, method="finetune", level="node", model=None, **options):
    settings = {"hidden": 8, "fanout": [-1, -1], "inputs": "raw", "seed": 0} | (model or {})
    seed = settings.pop("seed")
    return tuner_spec(method, untrained_model("edgepred", graph, settings, seed), graph, level, **options)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return awkward_graph(tmp_path_factory.mktemp("graph"))


TASK = task_of([0, 1, 2], torch.arange(12), torch.arange(12) % 3)
TRAIN = TASK.train


def test_it_equals_a_plain_pyg_loop(graph):
    ours = spec(graph, steps=10, lr=0.01)
    x, edges, weights = graph.features.span(0, 40), edge_list(graph)[0], ours.model.tensors
    layers, head = torch.nn.ModuleList([pyg.GCNConv(5, 8), pyg.GCNConv(8, 8)]), torch.nn.Linear(8, 3)
    for depth, layer in enumerate(layers):
        layer.lin.weight.data.copy_(weights[f"encoder.layers.{depth}.linear.weight"])
    for parameter in head.parameters():
        parameter.data.zero_()

    def embed():
        return layers[1](layers[0](x, edges).relu(), edges)

    length = embed()[:12].square().mean().sqrt().detach()
    optimiser = torch.optim.Adam([*layers.parameters(), *head.parameters()], 0.01)
    for _ in range(10):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(head(embed() / length)[:12], TRAIN.labels).backward()
        optimiser.step()
    (prompt,) = ours.tuner.fit([TASK])
    assert_close(
        ours.predict([prompt.tensors], as_items(torch.arange(40)))[0],
        head(embed() / length).softmax(1),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(("method", "same"), [("supervised", True), ("finetune", False)])
def test_only_finetune_uses_the_models_weights(graph, method, same):
    settings = {"dropout": 0.5, "norm": "batch"}
    specs = [spec(graph, method, model=settings | {"seed": seed}, steps=3, batch_size=5) for seed in (0, 1)]
    one, other = (b.predict([b.tuner.fit([TASK])[0].tensors], as_items(torch.arange(40))) for b in specs)
    assert torch.equal(one, other) == same


def test_validation_labels_choose_the_step(graph):
    def fitted(labels, **options):
        task = task_of(TASK.classes, TRAIN.items, TRAIN.labels, (TRAIN.items, labels))
        return spec(graph, lr=0.03, **{"steps": 40} | options).tuner.fit([task])[0]

    assert fitted(TRAIN.labels).notes == {"step": 40}
    contrary = fitted((TRAIN.labels + 1) % 3)
    assert contrary.notes["step"] < 10
    assert_close(contrary.tensors, fitted((TRAIN.labels + 1) % 3, steps=contrary.notes["step"]).tensors)


def test_patience_ends_a_run_that_gets_no_better(graph):
    task = task_of(None, TRAIN.items, torch.ones(12), (torch.tensor([20]), torch.zeros(1)))
    assert spec(graph, steps=10_000, patience=10).tuner.fit([task])[0].notes == {"step": 10}


def test_regression_learns_values_of_any_scale(tmp_path):
    random, member = np.random.default_rng(0), np.arange(300) // 3
    x = 5 + random.normal(size=(300, 2))
    graph = make_graph(tmp_path, [(n, n + 1) for n in range(0, 300, 3)], 300, x, graph=member)
    values = torch.tensor(5e4 + 1e3 * np.bincount(member, x[:, 0]), dtype=torch.float32)
    ours = spec(graph, "supervised", "graph", steps=60, lr=0.03, batch_size=32)
    (prompt,) = ours.tuner.fit([task_of(None, torch.arange(70), values[:70])])
    errors = ours.predict([prompt.tensors], as_items(torch.arange(70, 100)))[0, :, 0] - values[70:]
    assert errors.abs().mean() < 0.2 * values.std()
