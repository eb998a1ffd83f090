"""The batch that grows with the GPUs, and the gradients' buckets. tests/standin counts what a step asks of a GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import distgp
from distgp.nn import optim
from distgp.pretraining import collectives
from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from tests.graphs import open_graph
from tests.models import saved_weights
from tests.trainers import stopped_after


@pytest.mark.parametrize(
    ("given", "gpus", "nodes", "expected"),
    [
        ({}, 1, 10**6, (256, 300, 0.002, None)),
        ({}, 4, 10**6, (1024, 75, 0.004, 256)),
        ({}, 16, 1100, (1024, 75, 0.004, 256)),
        ({"steps": 50, "lr": 0.01}, 4, 10**6, (1024, 50, 0.01, 256)),
        ({"epochs": 1}, 4, 10240, (1024, 10, 0.004, 256)),
        ({"batch_size": 256}, 4, 10**6, (256, 300, 0.002, None)),
    ],
)
def test_what_is_not_named_follows_the_gpus(small_store, given, gpus, nodes, expected):
    graph = open_graph(small_store)
    graph.nodes = nodes
    spec = PretrainSpec.resolve("auto", given, graphs=[graph])
    grown = spec.grown(spec.growth(gpus, [graph])).flat()
    assert tuple(grown[name] for name in ("batch_size", "steps", "lr", "group_size")) == expected


def test_a_run_resumed_on_fewer_gpus_keeps_its_batch(small_store, tmp_path):
    def pretrain(name):
        return distgp.pretrain(small_store, out=tmp_path / name, steps=4, hidden=8, structure="off")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PretrainSpec, "growth", lambda *_: 2)
        unbroken = pretrain("unbroken")
        with stopped_after(2):
            pretrain("resumed")
    resumed = pretrain("resumed")
    assert distgp.info(resumed)["schedule"]["batch_size"] == 512
    assert_close(saved_weights(resumed), saved_weights(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("overlap", "unused", "early"), [(True, None, 2), (True, 1, 1), (True, 2, 0), (False, None, 0)]
)
def test_buckets_leave_in_one_order_and_as_early_as_they_can(monkeypatch, overlap, unused, early):
    def all_reduce(values, async_op):
        sent.append(len(values))
        return SimpleNamespace(wait=lambda: values.mul_(2))

    sent = []
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(collectives, "BUCKET_BYTES", 1)
    weights = [torch.ones(size, requires_grad=True) for size in (1, 3, 4)]
    loss = torch.tensor(1.0)
    for number, weight in enumerate(weights):
        loss = loss if number == unused else loss * weight.mean()
    total = collectives.GradientSum(World(0, 2), optim.adamw(weights, 1))
    total.backward(loss, overlap)
    assert len(sent) == early
    assert total.send(loss)() == 2 and sent == [4, 3, 1 + 1]
    for number, weight in enumerate(weights):
        assert_close(weight.grad, torch.full_like(weight, 0 if number == unused else 2 / len(weight)))
