import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from distgp.pretraining.objectives import edgepred, graphprompt
from distgp.pretraining.objectives.base import Draw
from distgp.pretraining.objectives.dgi import Dgi
from tests.graphs import awkward_graph, make_graph, sampler_of
from tests.models import make_encoder
from tests.trainers import first_draw, make_objective


def identity_encoder(width):
    """One GraphSAGE layer that returns each node's own features."""
    encoder = make_encoder(width, encoder="sage", hidden=width, layers=1)
    encoder.layers[0].linear.weight.data.zero_()
    encoder.layers[0].root.weight.data.copy_(torch.eye(width))
    return encoder


def test_the_worked_example(tmp_path, monkeypatch):
    graph = make_graph(tmp_path, [(0, 1), (1, 2), (2, 3)], 4, [[1, 0], [2, 1], [0, 1], [0, 3]])
    monkeypatch.setattr(Draw, "items", lambda *_: torch.tensor([0]))
    monkeypatch.setattr(edgepred, "draw_unlinked", lambda *_: torch.tensor([3]))
    objective = make_objective(graphprompt.GraphPrompt, identity_encoder(2), temperature=1)
    batch = objective.sample(sampler_of(graph, [-1]), first_draw(1))
    assert objective.loss(batch).item() == pytest.approx(0.4206, abs=1e-4)


def test_dgi_equals_pygs_loss_on_a_true_shuffle(tmp_path):
    graph = awkward_graph(tmp_path)
    objective = make_objective(Dgi, identity_encoder(5))
    batch = objective.sample(sampler_of(graph, [-1]), first_draw(40))
    real, shuffled = map(objective.encoder, batch)
    assert sorted(real.tolist()) == sorted(shuffled.tolist()) and not torch.equal(real, shuffled)
    theirs = pyg.DeepGraphInfomax(5, torch.nn.Identity(), None, None)
    theirs.weight.data.copy_(objective.bilinear.weight)
    assert_close(objective.loss(batch), theirs.loss(real, shuffled, real.mean(0).sigmoid()))
