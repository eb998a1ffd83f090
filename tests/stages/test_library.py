"""The Python API beyond the verbs."""

import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import distgp
from distgp.config import Registry
from tests.graphs import awkward_graph, edge_list


def test_a_loaded_encoder_is_a_plain_module_that_equals_embed(tmp_path):
    graph = awkward_graph(tmp_path, weighted=True)
    model = distgp.pretrain(graph.store.location.uri, out=tmp_path / "model", svd=3, steps=2, workers=1)
    encoder, (edge_index, weight, _) = distgp.load_encoder(model), edge_list(graph)
    z = encoder(graph.features.table, edge_index, weight)
    assert_close(z, torch.tensor(np.stack(distgp.embed(graph.store.location.uri, model=model).z)))
    z.sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())
    with pytest.raises(distgp.InputError, match=r"takes \[nodes, 5\]"):
        encoder(torch.ones(3, 4), edge_index)


def test_a_users_own_encoder_objective_and_tuner_run_on_ray(ray_executor, small_store, tmp_path, monkeypatch):
    monkeypatch.setattr(Registry, "ADDED", {})

    class Summing(distgp.Layer):
        def __init__(self, width_in, width_out, edge_width, config):
            super().__init__()
            self.linear = torch.nn.Linear(width_in, width_out)

        def combine(self, own, messages, block):
            return self.linear(own + distgp.aggregate(messages, block.weight, block.pattern))

    class Shrink(distgp.Objective):
        class Config(distgp.ObjectiveConfig):
            target: float = 0.0

        def sample(self, sampler, draw):
            return sampler.trees(draw.items(sampler.graph.nodes, sampler.graph.device), draw.key())

        def loss(self, batch):
            return self.world.mean((self.encoder(batch) - self.config.target).square())

    class FirstClass(distgp.Tuner):
        def fit(self, tasks):
            level = float(self.context.vectors(self.context.embeddings, torch.arange(400)).mean())
            return [distgp.Prompt({"answer": torch.eye(task.outputs)[0]}, {"level": level}) for task in tasks]

        def predict(self, prompts, items):
            return torch.stack([prompt["answer"].expand(len(items), -1) for prompt in prompts])

    distgp.register_encoder("summing", Summing)
    distgp.register_objective("shrink", Shrink)
    distgp.register_tuner("first", FirstClass)
    settings = {"method": "shrink", "encoder": "summing", "hidden": 4, "fanout": [-1], "target": 3, "lr": 0.1}
    model = distgp.pretrain(small_store, out=tmp_path / "model", steps=200, workers=2, **settings)
    scores = distgp.tune(
        small_store, model=model, out=tmp_path / "prompts", method="first", shots=1, tasks=2, workers=2
    )
    assert json.loads(scores.notes[0])["level"] == pytest.approx(3, abs=0.3)
    assert set(distgp.predict(tmp_path / "prompts", workers=2).label) == {0}
    with pytest.raises(distgp.InputError, match="built-in"):
        distgp.register_tuner("floor", FirstClass)
    with pytest.raises(distgp.InputError, match=r"subclass of distgp\.Tuner"):
        distgp.register_tuner("other", Shrink)


def test_a_tuner_cannot_take_the_name_of_link_prompts_or_claim_to_know_time():
    class Plain(distgp.Tuner):
        pass

    class Timed(distgp.Tuner):
        KNOWS_TIME = True

    with pytest.raises(distgp.InputError, match="built-in"):
        distgp.register_tuner("links", Plain)
    with pytest.raises(distgp.InputError, match="after a label's time"):
        distgp.register_tuner("timed", Timed)
