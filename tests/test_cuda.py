"""The GPU path: on a real GPU, or on the stand-in (make test-standin). The first tests need neither."""

import itertools
import json
import shutil

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import distgp
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.batches import tensors_in, to_device
from distgp.sampling.graph import LocalGraph
from distgp.sampling.sampler import draw_linked
from distgp.store.reader import Store
from distgp.tuning.auto import network
from distgp.tuning.methods import TUNERS
from distgp.tuning.start import Start
from tests import shop
from tests.communities import members, tag
from tests.graphs import awkward_graph
from tests.text import articles
from tests.trainers import loss_and_grads, stopped_after

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
METHODS = OBJECTIVES.names()
ON_GPU = {"device": "cuda", "workers": 1}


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


def test_a_device_draws_the_neighbours_that_a_cpu_does(tmp_path, monkeypatch):
    graph, nodes = awkward_graph(tmp_path), torch.arange(40)
    expected = [draw_linked(graph, nodes, key).tolist() for key in range(20)]
    monkeypatch.setattr(graph.topology, "max_padded_fanout", 2)
    assert [draw_linked(graph, nodes, key).tolist() for key in range(20)] == expected


@gpu
@pytest.mark.parametrize("fanout", [[3, 3], [4, 2], [2, 5], [3, 1, 2], [2]], ids=str)
@pytest.mark.parametrize(("method", "settings"), [("auto", {}), ("auto", {"preset": "walks"}), ("dgi", {})], ids=str)
def test_a_gpu_that_samples_many_steps_at_once_draws_a_cpus_trees(tmp_path, method, settings, fanout):
    store = awkward_graph(tmp_path, weighted=True, edge_width=2).store.location
    cpu, cuda = (trainer_of(method, store, device, device, fanout=fanout, **settings) for device in ("cpu", "cuda"))
    for step, batch in enumerate(cuda.loader.batches(1), 1):
        expected = loss_and_grads(cpu, 0, cpu.loader.batch(step))
        assert_close(loss_and_grads(cuda, 0, batch), expected, check_device=False, atol=1e-4, rtol=1e-3)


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
@pytest.mark.parametrize("encoder", ["gcn", "sage", "gin"])
@pytest.mark.parametrize("method", ["auto", "dgi", "graphprompt"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resident_step_never_waits_for_the_gpu(small_store, precision, method, encoder):
    settings = {"fanout": [5, 3], "precision": precision, "encoder": encoder, "norm": "batch", "clip": 1}
    trainer = trainer_of(method, small_store, "cuda", "cuda", **settings)
    trainer.step(0, trainer.loader.batch(0))
    waits_to_sample = trainer.loader.batch(1) if method == "graphprompt" else None
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.step(1, waits_to_sample or trainer.loader.batch(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@gpu
@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "dgi", "encoder": "sage"}, {"fanout": [4, 2], "norm": "batch", "decay": "cosine", "dropout": 0.2}],
    ids=str,
)
def test_a_run_is_the_same_as_a_cuda_graph_and_after_a_break(small_store, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("distgp.pretraining.trainer.WINDOW_STEPS", 4)
    settings = {"steps": 10, "hidden": 8, "batch_size": 16, "structure": "off", **settings, **ON_GPU}
    plain = Model.load(distgp.pretrain(small_store, out=tmp_path / "plain", **settings))
    with stopped_after(5):
        distgp.pretrain(small_store, out=tmp_path / "resumed", **settings)
    resumed = Model.load(distgp.pretrain(small_store, out=tmp_path / "resumed", **settings))
    assert_close(resumed.tensors, plain.tensors, atol=0, rtol=0)
    captured = Model.load(distgp.pretrain(small_store, out=tmp_path / "captured", cuda_graph=True, **settings))
    assert_close(captured.tensors, plain.tensors, atol=1e-5, rtol=1e-4)


@gpu
@pytest.mark.parametrize("settings", [{"method": "graphcl"}, {"fanout": [-1, 5]}], ids=str)
def test_batches_that_change_shape_are_refused_a_cuda_graph(small_store, tmp_path, settings):
    with pytest.raises(distgp.InputError, match="cuda_graph needs batches of one shape"):
        distgp.pretrain(small_store, out=tmp_path / "model", steps=5, cuda_graph=True, **settings, **ON_GPU)


@gpu
@pytest.mark.parametrize("method", METHODS)
def test_hot_rows_on_the_gpu_change_no_result(small_store, monkeypatch, method):
    monkeypatch.setattr(LocalGraph, "gpu_bytes", 100 * 32 * 4)
    cpu, cuda = (trainer_of(method, small_store, device, device) for device in ("cpu", "cuda"))
    assert cuda.loader.samplers[0].hot_rows
    for step, batch in enumerate(itertools.islice(cuda.loader.batches(0), 2)):
        expected = loss_and_grads(cpu, 0, cpu.loader.batch(step))
        assert_close(loss_and_grads(cuda, 0, batch), expected, check_device=False, atol=1e-3, rtol=1e-2)


@gpu
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_with_its_defaults(small_store, collection_store, tmp_path, method):
    for name, store in (("nodes", small_store), ("graphs", collection_store)):
        short = {"steps": 3, "batch_size": 16, "structure": 8}
        model = Model.load(distgp.pretrain(store, out=tmp_path / name, method=method, **short, **ON_GPU))
        assert model.record.device == "cuda" and all(tensor.isfinite().all() for tensor in model.tensors.values())


@pytest.mark.skipif(not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a CUDA GPU, with NCCL")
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
@pytest.mark.parametrize(("method", "level"), [(name, one) for name in TUNERS.names() for one in TUNERS[name].LEVELS])
def test_the_stages_agree_on_cpu_and_gpu(small_store, collection_store, tmp_path, method, level):
    store = collection_store if level == "graph" else small_store
    model = distgp.pretrain(store, out=tmp_path / "model", steps=5, hidden=16, device="cuda", workers=1)
    settings = {"model": model, "method": method, "level": level, "shots": 5, "tasks": 2}
    settings |= {"steps": 3} if "steps" in TUNERS[method].Config.model_fields else {}
    labels = []
    for device in ("cpu", "cuda"):
        common = {"device": device, "workers": 1}
        distgp.tune(store, out=tmp_path / device, **settings, **common)
        labels.append(distgp.predict(tmp_path / device, **common).label)
    assert (labels[0] == labels[1]).mean() > 0.95


@gpu
@pytest.mark.parametrize("level", ["node", "edge", "graph"])
def test_a_few_items_from_an_empty_cache_agree_with_the_cpu(
    small_store, collection_store, tmp_path, monkeypatch, level
):
    store = collection_store if level == "graph" else small_store
    items = pd.DataFrame({"node": {"id": [3, 9]}, "edge": {"src": [3], "dst": [9]}, "graph": {"graph": [3, 9]}}[level])
    model = distgp.pretrain(store, out=tmp_path / "model", steps=2, hidden=16, **ON_GPU)
    distgp.tune(store, model=model, out=tmp_path / "prompts", level=level, shots=5, tasks=1, **ON_GPU)
    expected = distgp.predict(tmp_path / "prompts", items=items, device="cpu")
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    pd.testing.assert_frame_equal(distgp.predict(tmp_path / "prompts", items=items, **ON_GPU), expected, atol=0.01)


@gpu
def test_meta_learning_agrees_with_the_cpu(small_store, small_model, tmp_path):
    quick = {"steps": 2, "episodes": 2, "test_episodes": 1, "max_nodes": 8, "tokens": 3, "shots": 2, "queries": 3}
    starts = []
    for device in ("cpu", "cuda"):
        out = distgp.meta(small_store, model=small_model, out=tmp_path / device, device=device, workers=1, **quick)
        starts.append(Start.load(out, Model.load(small_model).description).tensors)
    assert_close(*starts, atol=1e-2, rtol=1e-2)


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


@gpu
@pytest.mark.parametrize("whole_nodes", [10**6, 10], ids=["whole graph", "subgraphs"])
def test_a_network_that_a_gpu_has_trained_answers_alike_on_a_cpu(tune_communities, tmp_path, monkeypatch, whole_nodes):
    limits = {"MIN_LABELS": 10, "MIN_MINORITY": 2, "MIN_STEPS": 0, "MAX_STEPS": 2, "WHOLE_NODES": whole_nodes}
    for name, value in limits.items():
        monkeypatch.setattr(network, name, value)
    scores = tune_communities(labels=tag("a", 0), out=tmp_path, device="cuda")
    assert json.loads(scores.notes.item())["weight_network"] > 0
    on_gpu, on_cpu = (distgp.predict(tmp_path, label=1, device=device, workers=1) for device in ("cuda", "cpu"))
    pd.testing.assert_frame_equal(on_gpu, on_cpu, atol=1e-3)


@gpu
def test_appended_nodes_updates_and_explanations_agree_with_the_cpu(tune_communities, tmp_path):
    store = shutil.copytree(tune_communities.args[0], tmp_path / "store")
    for device in ("cpu", "cuda"):
        distgp.tune(store, labels=tag("tag", 0), out=tmp_path / device, device=device, **tune_communities.keywords)
    distgp.shard(edges=pd.DataFrame({"src": "newcomer", "dst": members(1, 3)}), out=store, append=True, workers=1)
    found = []
    for device in ("cpu", "cuda"):
        where = {"device": device, "workers": 1}
        distgp.tune(store, labels=tag("later", 1), out=tmp_path / device, update=True, **where)
        found.append(distgp.predict(tmp_path / device, items=pd.DataFrame({"id": ["newcomer"]}), explain=True, **where))
    assert found[1].label.tolist() == [0, 1]
    assert_close(*(table.score.to_numpy() for table in found), atol=0.02, rtol=0)
    assert len({table.views[1][0]["view"] for table in found}) == 1


@gpu
def test_a_typed_graph_gives_on_a_gpu_what_it_gives_on_a_cpu(tmp_path):
    tables = shop.tables(80)
    store = distgp.shard(schema=shop.schema(tables), out=tmp_path / "store", workers=1)
    found = []
    for device in ("cpu", "cuda"):
        where = {"device": device, **shop.ALONE}
        model = distgp.pretrain(store, out=tmp_path / "model", **shop.QUICK, **where)
        distgp.tune(store, model=model, labels=shop.labels(tables), out=tmp_path / "prompts", **where)
        found.append(distgp.predict(tmp_path / "prompts", all_classes=True, **where).score.dropna().to_numpy())
    assert_close(*found, atol=0.02, rtol=0)


@gpu
def test_answers_from_names_agree_with_the_cpu(tmp_path):
    pytest.importorskip("sentence_transformers")
    inputs = {"edges": articles.FOLDER / "links.csv", "nodes": articles.ARTICLES, "text_model": articles.MODEL}
    store = distgp.shard(**inputs, out=tmp_path / "store", device="cpu")
    model = distgp.pretrain(store, out=tmp_path / "model", steps=2, structure=8, hidden=32, device="cuda", workers=1)
    classes = pd.DataFrame({"task": ["all"] * 3 + ["one"], "label": [*articles.TOPICS, "football"]})
    found = []
    for device in ("cpu", "cuda"):
        settings = {"classes": classes, "labels": articles.labels(2).assign(task="all"), "device": device, "workers": 1}
        scores = distgp.tune(store, model=model, out=tmp_path / device, **settings)
        assert scores.baseline_accuracy[0] > 0.8
        found.append(distgp.predict(tmp_path / device, all_classes=True, explain=True, device=device, workers=1).score)
    assert (found[0] - found[1]).abs().max() < 0.02
