"""What the defaults ask of a GPU: operations, waits, all-reduces and memory."""

import gc
import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

import distgp
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.spec import PretrainSpec
from distgp.pretraining.trainer import WINDOW_STEPS
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from tests.standin import streams
from tests.standin.counters import gpu

pytestmark = pytest.mark.standin
NODES, WIDTH = 2000, 128


@pytest.fixture(scope="module")
def store(tmp_path_factory, private_cache):
    dataset = f"synthetic:small,nodes={NODES},features={WIDTH}"
    return distgp.shard(dataset=dataset, out=tmp_path_factory.mktemp("costs") / "store", workers=1)


def measured_steps(store, gpus=1, graph_on="cuda", steps=WINDOW_STEPS, **settings):
    """The first of `gpus` workers takes some steps, and then `steps` more that `gpu` counts."""
    graph = LocalGraph(Store.open(store), graph_on)
    spec = PretrainSpec.resolve("auto", settings, graphs=[graph])
    spec = spec.grown(spec.growth(gpus, [graph]))
    trainer = spec.trainer(spec.untrained([graph]), [graph], World(0, gpus), "cuda")
    with closing(trainer.loader.batches(0)) as batches:
        for step, batch in enumerate(itertools.islice(batches, 2 * steps)):
            trainer.step(step, batch)
            if step + 1 == steps:
                gpu.reset()
    return trainer


@pytest.mark.parametrize(("settings", "limit"), [({}, 300), ({"cuda_graph": True}, 60)], ids=["plain", "captured"])
def test_a_default_step_on_several_gpus(store, monkeypatch, capsys, settings, limit):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: SimpleNamespace(wait=lambda: None))
    trainer = measured_steps(store, gpus=4, **settings)
    operations = gpu.operations.total() / WINDOW_STEPS
    with capsys.disabled():
        print(f"\n{settings or 'Defaults'}: {operations:.0f} device operations a step, sampling included")
    assert operations <= limit
    assert not gpu.waits
    assert trainer.world.calls == 2 * WINDOW_STEPS


def test_a_graph_too_large_for_the_gpu_is_fed_from_a_side_stream_and_hot_rows(store, monkeypatch):
    sent = []
    for share_on_gpu in (0, 0.25):
        monkeypatch.setattr(gpu, "capacity", int(2 * share_on_gpu * NODES * WIDTH * 4))
        trainer = measured_steps(store, steps=8)
        assert trainer.loader.samplers[0].graph.device.type == "cpu"
        assert gpu.copy_streams and streams.default not in gpu.copy_streams and not gpu.waits
        # A thread makes batches ahead of the steps, so only a whole run sends the same ones each time.
        gpu.reset()
        assert len(list(trainer.loader.batches(trainer.schedule.steps - 8))) == 8
        sent.append(gpu.bytes_from_host)
    assert sent[1] < 0.8 * sent[0]  # the edges travel too


@pytest.mark.parametrize("method", OBJECTIVES.names())
def test_training_sums_in_a_fixed_order(small_store, tmp_path, monkeypatch, method):
    def run_ranks(self, work):
        gpu.reset()
        work(distgp.executor.Rank())
        assert gpu.operations and not gpu.unordered_sums

    monkeypatch.setattr(distgp.executor.Executor, "run_ranks", run_ranks)
    settings = {"encoder": "gat", "hidden": 8, "steps": 2, "batch_size": 16, "structure": "off"}
    distgp.pretrain(small_store, out=tmp_path / "model", method=method, device="cuda", workers=1, **settings)
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_default_tuner_holds_a_few_times_the_features(tmp_path, monkeypatch, capsys):
    nodes = 20_000
    # As on a graph thirty times this size, beside which spans and samples are small.
    monkeypatch.setattr("distgp.ops.pagerank.IN_MEMORY_EDGES", 0)
    monkeypatch.setattr("distgp.sampling.graph.Graph.SPAN_VALUES", 1 << 19)
    monkeypatch.setattr("distgp.representation.statistics.SAMPLE", 1024)
    store = distgp.shard(dataset=f"synthetic:small,nodes={nodes},features={WIDTH}", out=tmp_path / "store", workers=1)
    model = distgp.pretrain(store, out=tmp_path / "model", steps=1, device="cpu", workers=1)
    gc.collect()
    gpu.reset()
    before = gpu.bytes_held
    distgp.tune(store, model=model, shots=5, tasks=2, out=tmp_path / "prompts", device="cuda", workers=1)
    ratio = (gpu.peak_bytes - before) / (nodes * WIDTH * 4)
    with capsys.disabled():
        print(f"\nThe default tuner's peak on the GPU: {ratio:.1f} times the features")
    assert 1 < ratio <= 8
