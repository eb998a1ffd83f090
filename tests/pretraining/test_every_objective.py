"""What must hold for every registered pretraining method."""

import sys
from contextlib import closing

import pytest
import torch
from torch.testing import assert_close

import distgp
from distgp.io.location import Location
from distgp.io.tensors import load_tensors, save_tensors
from distgp.nn import optim
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.graph import LocalGraph
from distgp.store.metrics import read_metrics
from distgp.store.reader import Store
from tests.graphs import make_graph
from tests.trainers import loss_and_grads, stopped_after

METHODS = OBJECTIVES.names()
ENCODERS = ["gcn", "sage", "gin", "gat", "transformer"]
#: Each method with a plain encoder; and those that can, with one wide enough to start as the floor.
WIDTHS = [(method, 8) for method in METHODS] + [(method, 32) for method in ("graphprompt", "graphcl", "adgcl", "gft")]


def trainer_of(method, graph, world, **settings):
    recipe = PretrainSpec.resolve(method, {"hidden": 8, "steps": 3, **settings}, 1, [graph])
    return recipe.trainer(recipe.untrained([graph]), [graph], world)


def gradients_of(cases, world):
    """Each phase's loss and gradient at step 1, at full fan-out and without dropout."""
    found = {}
    for number, (method, store, batch_size, hidden, more) in enumerate(cases):
        settings = {"fanout": [-1, -1], "dropout": 0, "norm": "batch", "batch_size": batch_size, "hidden": hidden}
        trainer = trainer_of(method, LocalGraph(Store.open(store)), world, **settings | more)
        if trainer.objective.encoder.config.residual:  # at zero, no gradient would reach the layers
            trainer.objective.encoder.correction.weight.data.copy_(torch.eye(hidden))
        batch = trainer.loader.batch(1)
        for phase in range(len(trainer.phases)):
            loss, gradients = loss_and_grads(trainer, phase, batch)
            found[f"{number}.{phase}"] = torch.cat([loss[None], *(gradient.flatten() for gradient in gradients)])
    return found


def test_two_workers_give_one_workers_gradient(ray_executor, small_store, collection_store, tmp_path):
    """Batches of 7 do not divide evenly, and batches of 1 leave one worker with nothing."""
    import ray.cloudpickle

    from distgp.formats.records import CheckpointRecord

    cases = [
        (method, store, size, hidden, {})
        for method, hidden in WIDTHS
        for store in (small_store, collection_store)
        for size in (7, 1)
    ]
    # With whole groups and no norm, a worker's buckets leave during its backward pass.
    cases += [("auto", small_store, size, 8, {"group_size": 4, "norm": "none"}) for size in (16, 12, 7)]
    folder = Location.of(tmp_path)

    def work(rank):
        from distgp.pretraining import collectives

        collectives.BUCKET_BYTES = 200
        world = World.of(rank)
        assert world.size == 2
        own = folder / str(world.rank)
        CheckpointRecord(step=0, files=save_tensors(own, "g", gradients_of(cases, world))).write(own)

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with closing(ray_executor):
        ray_executor.run_ranks(work)
    first, second = (load_tensors(folder / rank, CheckpointRecord.read(folder / rank), "g") for rank in "01")
    for name, expected in gradients_of(cases, World()).items():
        case = cases[int(name.split(".")[0])]
        assert torch.equal(first[name], second[name]), case
        assert case[2] == 1 or expected[1:].abs().max() > 0, case
        assert (first[name] - expected).norm() <= 2e-4 * expected.norm() + 1e-5, case


@pytest.mark.parametrize(("method", "sampler"), [*((method, "auto") for method in METHODS), ("gft", "keyed")])
def test_an_interrupted_run_resumes_to_the_same_bits(small_store, tmp_path, capsys, method, sampler):
    settings = {
        "sampler": sampler,
        "method": method,
        "hidden": 8,
        "fanout": [3, 3],
        "steps": 20,
        "batch_size": 16,
        "dropout": 0.2,
        "workers": 1,
    }
    unbroken = Model.load(distgp.pretrain(small_store, out=tmp_path / "unbroken", **settings))
    with stopped_after(13):
        distgp.pretrain(small_store, out=tmp_path / "resumed", **settings)
    resumed = Model.load(distgp.pretrain(small_store, out=tmp_path / "resumed", **settings))
    assert "resuming after step 12" in capsys.readouterr().err
    assert_close(resumed.tensors, unbroken.tensors, atol=0, rtol=0)
    logs = [
        [(line["step"], line["loss"]) for line in read_metrics(Location.of(tmp_path / run))]
        for run in ("resumed", "unbroken")
    ]
    assert logs[0] == logs[1] and len(logs[0]) == 20


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("method", METHODS)
def test_every_encoder_lowers_every_methods_loss(small_store, collection_store, method, encoder):
    for store in (small_store, collection_store):
        settings = {"encoder": encoder, "fanout": [3, 3], "batch_size": 32}
        trainer = trainer_of(method, LocalGraph(Store.open(store)), World(), **settings)
        objective = trainer.objective
        objective.requires_grad_(False).encoder.requires_grad_(True)  # so that no head can do the learning
        batch = trainer.loader.batch(0)
        optimiser = optim.adamw(objective.encoder.parameters(), 0.01)
        losses = []
        for _ in range(8):
            losses.append(objective.loss(batch))
            optim.minimise(optimiser, losses[-1])
        assert losses[-1] < losses[0] - 0.005, losses


@pytest.mark.parametrize(
    ("edges", "nodes", "graph"),
    [
        ([], 1, None),
        ([], 4, None),
        ([(0, 0), (0, 1), (1, 2), (0, 2)], 3, None),
        ([], 3, [0, 1, 2]),
        ([(0, 1)], 3, [0, 0, 1]),
    ],
    ids=["one node", "edgeless", "complete", "one-node graphs", "a graph without edges"],
)
@pytest.mark.parametrize(("method", "hidden"), WIDTHS)
def test_degenerate_graphs_and_a_batch_of_one_give_finite_losses(tmp_path, method, hidden, edges, nodes, graph):
    opened = make_graph(tmp_path, edges, nodes, graph=graph)
    for batch_size in (1, 8):
        trainer = trainer_of(method, opened, World(), batch_size=batch_size, norm="batch", hidden=hidden)
        assert all(trainer.step(step, trainer.loader.batch(step)).isfinite().all() for step in range(3))
        assert all(tensor.isfinite().all() for tensor in trainer.state().values())


@pytest.mark.parametrize("products", [False, True], ids=["features alone", "products too"])
@pytest.mark.parametrize("method", METHODS)
def test_bf16_stays_near_full_precision(small_store, monkeypatch, method, products):
    monkeypatch.setattr("distgp.pretraining.trainer.multiplies_bfloat16", lambda _: products)
    graph = LocalGraph(Store.open(small_store))
    trainers = [
        trainer_of(method, graph, World(), precision=precision, batch_size=16) for precision in ("fp32", "bf16")
    ]
    full, half = (trainer.step(0, trainer.loader.batch(0)) for trainer in trainers)
    assert not torch.equal(half, full)
    assert_close(half, full, atol=0.1, rtol=0.05)
