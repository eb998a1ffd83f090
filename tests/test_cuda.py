"""The GPU path. The first tests need no GPU; some use torch's "meta" device, which has shapes but no values."""

import dataclasses

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import distgp
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling import negatives
from distgp.sampling.batches import to_device
from distgp.sampling.graph import LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.reader import Store
from distgp.tuning.methods import TUNERS
from tests.communities import members, tag
from tests.graphs import awkward_graph
from tests.trainers import loss_and_grads

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
METHODS = OBJECTIVES.names()


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    value = list(value.values()) if isinstance(value, dict) else value
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def trainer_of(method, store, graph_on, device, world=None, **settings):
    graph = LocalGraph(Store.open(store), graph_on)
    given = {
        "hidden": 8,
        "fanout": [-1, -1],
        "dropout": 0,
        "batch_size": 16,
        "steps": 4,
        "sampler": "keyed",
        **settings,
    }
    recipe = PretrainSpec.resolve(method, given, 0, [graph])
    return recipe.trainer(recipe.untrained([LocalGraph(graph.store)]), [graph], world or World(), device)


@pytest.mark.parametrize("method", METHODS)
def test_every_tensor_of_a_batch_can_be_moved(small_store, collection_store, method):
    for store in (small_store, collection_store):
        found = tensors_in(to_device(trainer_of(method, store, "cpu", "cpu").loader.batch(0), torch.device("meta")))
        assert found and all(tensor.is_meta for tensor in found)


@pytest.mark.parametrize("method", ["auto", "dgi"])
def test_sampling_on_a_device_reads_no_value_on_the_host(small_store, method):
    """Reading a meta tensor's value, or asking for a shape that depends on one, raises an error."""
    trainer, graph = trainer_of(method, small_store, "cpu", "cpu"), LocalGraph(Store.open(small_store))
    graph.device = torch.device("meta")
    trainer.loader.samplers = [Sampler(graph, graph.features, [3, 2], graph.device)]
    views = trainer.loader.batch(0)
    if method == "auto":
        roots, *views = views
        assert roots.is_meta and len(roots) == 16
    for view in views:
        assert [(block.pattern.targets, len(block.pattern.col)) for block in view.blocks] == [(64, 144), (16, 48)]


def test_a_device_draws_the_neighbours_that_a_cpu_does(tmp_path, monkeypatch):
    graph, nodes = awkward_graph(tmp_path), torch.arange(40)
    expected = [negatives.draw_linked(graph, nodes, key).tolist() for key in range(20)]
    monkeypatch.setattr(graph.topology, "max_padded_fanout", 2)
    assert [negatives.draw_linked(graph, nodes, key).tolist() for key in range(20)] == expected


@pytest.mark.parametrize("encoder", ["gcn", "sage", "gin"])
@pytest.mark.parametrize("method", ["auto", "dgi", "graphprompt"])
def test_a_step_uses_no_operation_that_makes_a_gpu_wait(small_store, method, encoder):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
            if operation is torch.ops.aten.index.Tensor:
                waits = any(index is not None and index.dtype == torch.bool for index in args[1])
            assert not waits or (kwargs or {}).get("output_size") is not None, operation
            return operation(*args, **(kwargs or {}))

    trainer = trainer_of(method, small_store, "cpu", "cpu", encoder=encoder, fanout=[3, 3], norm="batch", clip=1)
    batch = trainer.loader.batch(0)
    with Watch():
        losses = trainer.step(0, batch)
    assert losses.isfinite().all()


@gpu
@pytest.mark.parametrize("graph_on", ["cuda", "cpu"], ids=["resident", "copied"])
@pytest.mark.parametrize("encoder", ["gcn", "sage", "gin", "gat", "transformer"])
@pytest.mark.parametrize("method", METHODS)
def test_cpu_and_gpu_give_the_same_gradients(small_store, collection_store, method, encoder, graph_on):
    for store in (small_store, collection_store):
        cpu, cuda = (
            trainer_of(method, store, *where, encoder=encoder) for where in (("cpu", "cpu"), (graph_on, "cuda"))
        )
        batch = next(cuda.loader.batches(0))
        assert all(tensor.is_cuda for tensor in tensors_in(batch))
        assert_close(
            loss_and_grads(cuda, 0, batch),
            loss_and_grads(cpu, 0, cpu.loader.batch(0)),
            check_device=False,
            atol=1e-3,
            rtol=1e-2,
        )


@gpu
@pytest.mark.parametrize("method", ["auto", "dgi"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resident_step_never_waits_for_the_gpu(small_store, precision, method):
    trainer = trainer_of(method, small_store, "cuda", "cuda", fanout=[5, 5], precision=precision)
    trainer.step(0, trainer.loader.batch(0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.step(1, trainer.loader.batch(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@gpu
def test_a_one_rank_nccl_run_equals_a_plain_one(small_store, tmp_path):
    class OverNccl(World):
        """Takes the path of several workers. With one rank in the group, every sum is that rank's value."""

        def part(self, count):
            return slice(0, count)

    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "group"), 1), rank=0, world_size=1)
    try:
        trainers = [
            trainer_of("auto", small_store, "cuda", "cuda", world, norm="batch") for world in (OverNccl(0, 2), World())
        ]
        over_nccl, plain = (loss_and_grads(trainer, 0, trainer.loader.batch(0)) for trainer in trainers)
    finally:
        dist.destroy_process_group()
    assert trainers[0].world.seconds > 0
    assert_close(over_nccl, plain, atol=1e-4, rtol=1e-3)


@gpu
@pytest.mark.parametrize("method", TUNERS.names())
def test_the_stages_agree_on_cpu_and_gpu(small_store, tmp_path, method):
    model = distgp.pretrain(small_store, out=tmp_path / "model", steps=5, hidden=16, device="cuda", workers=1)
    short = {"steps": 3} if "steps" in TUNERS[method].Config.model_fields else {}
    labels = []
    for device in ("cpu", "cuda"):
        common = {"device": device, "workers": 1}
        distgp.tune(small_store, model=model, out=tmp_path / device, method=method, shots=5, tasks=2, **short, **common)
        labels.append(distgp.predict(tmp_path / device, **common).label)
    assert (labels[0] == labels[1]).mean() > 0.95


@gpu
def test_rankings_top_lists_and_suggestions_agree_with_the_cpu(tune_communities, tmp_path):
    labels = pd.concat([tag("tag", 0), pd.DataFrame({"task": "alike", "id": members(1, 20), "label": 1})])
    lists = []
    for device in ("cpu", "cuda"):
        prompts = tmp_path / device
        tune_communities(labels=labels, prevalence=0.25, device=device, out=prompts)
        lists.append(distgp.predict(prompts, label=1, top=20, device=device))
        model = tune_communities.keywords["model"]
        assert (
            distgp.suggest(*tune_communities.args, model=model, prompts=prompts, count=6, device=device)
            .id.notna()
            .sum()
            == 6
        )
    assert len(lists[0].merge(lists[1], on=["task", "id"])) >= 36
