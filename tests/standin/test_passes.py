"""Where the arrays of the passes over the edges lie, on one GPU and on a worker of several."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import distgp
from distgp.cluster.divided_graph import run_divided
from distgp.executor import Executor, Rank
from distgp.sampling.graph import gpu_bytes_needed
from distgp.store.reader import Store
from tests.representations import assert_equal_products, saved_arrays, treat_every_graph_as_large
from tests.standin.counters import gpu

pytestmark = pytest.mark.standin
NODES = 20_000
SETTINGS = {"steps": 0, "structure": 16, "workers": 1}


@pytest.fixture(autouse=True)
def every_graph_is_large(monkeypatch):
    treat_every_graph_as_large(monkeypatch)
    monkeypatch.setattr("distgp.ops.products.MIN_CSR_EDGES", 1)


@pytest.fixture(scope="module")
def store(tmp_path_factory, private_cache):
    dataset = f"synthetic:small,nodes={NODES},edges=600000,features=48"
    return distgp.shard(dataset=dataset, out=tmp_path_factory.mktemp("passes") / "store", parts=3, workers=1)


def assert_equal_to_a_cpus(store, model, folder):
    on_cpu = distgp.pretrain(store, out=folder / "on-cpu", device="cpu", **SETTINGS)
    assert_equal_products(saved_arrays(model), saved_arrays(on_cpu), 0.03)  # A CPU rounds its steps to bfloat16.


def test_only_the_saved_result_is_copied_to_the_host(store, tmp_path, capsys):
    gpu.reset()
    model = distgp.pretrain(store, out=tmp_path / "model", device="cuda", **SETTINGS)
    saved = sum(size for place, size in gpu.bytes_to_host.items() if place.startswith("store/saved.py"))
    share = gpu.bytes_to_host.total() / saved - 1
    with capsys.disabled():
        print(f"\nBeside the saved arrays, {share:.0%} as many bytes of ids and statistics were copied to the host")
    assert gpu.operations["csr product"] > 20 and not gpu.operations["_embedding_bag"]
    assert share < 0.2
    assert_equal_to_a_cpus(store, model, tmp_path)


def test_edges_that_do_not_fit_are_streamed_from_pinned_memory(store, tmp_path, monkeypatch, capsys):
    manifest = Store.open(store).manifest
    edge_bytes = manifest.decoded_bytes - manifest.feature_bytes
    monkeypatch.setattr(gpu, "capacity", int(gpu_bytes_needed(manifest) - edge_bytes))
    gpu.reset()
    model = distgp.pretrain(store, out=tmp_path / "model", device="cuda", **SETTINGS)
    assert "too large for a GPU" in capsys.readouterr().err
    assert gpu.operations["csr product"] > 20 and gpu.copy_streams and gpu.bytes_from_host > 20 * edge_bytes
    assert_equal_to_a_cpus(store, model, tmp_path)


def test_a_member_of_a_group_computes_on_its_gpu_what_a_driver_without_one_describes(store, tmp_path, monkeypatch):
    member = SimpleNamespace(rank=Rank(), device="cuda", part=None)
    group = SimpleNamespace(size=1, call=lambda function: [function(member)])
    monkeypatch.setattr(Executor, "passes", lambda _, work, graph: run_divided(work, graph.store, 1, group))
    gpu.reset()
    model = distgp.pretrain(store, out=tmp_path / "model", device="cpu", **SETTINGS)
    assert member.part.device.type == "cuda" and gpu.operations["csr product"] > 20
    monkeypatch.setattr(Executor, "passes", lambda _, work, graph: work(graph))
    assert_equal_to_a_cpus(store, model, tmp_path)


def test_the_gpu_benchmark_prints_its_table_without_ray(tmp_path):
    program = (
        "import runpy, sys; from tests import standin; standin.install(); "
        "sys.path.insert(0, 'jobs/benchmarks'); runpy.run_path('jobs/benchmarks/gpu.py', run_name='__main__'); "
        "assert 'ray' not in sys.modules"
    )
    command = [sys.executable, "-c", program, "--tiny", "--work", tmp_path]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    for work in ("All three", "graphprompt step", "graphcl step", "adgcl step", "gft step", "SAGE step"):
        assert f"\n| {work}" in ended.stdout
