"""Shard actors answer exactly as the host cache does."""

import dataclasses
import os
import signal

import numpy as np
import pytest
import ray
import torch
from hypothesis import given
from hypothesis import strategies as st

from distgp.cluster.session import Session
from distgp.cluster.shard import divide
from distgp.cluster.sharded_graph import STEPS_PER_CALL, ShardedGraph
from distgp.errors import DistgpError
from distgp.io.location import Location
from distgp.ops.derived import MappedRows
from distgp.ops.pagerank import PropagatedRows
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.settings import GraphSettings
from distgp.store.graph_store import HopInput
from tests.graphs import write_store

NODES = 300
node_lists = st.lists(st.integers(0, NODES - 1), max_size=40).map(lambda ids: torch.tensor(ids, dtype=torch.long))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Directed, with hubs, self-loops, nodes without edges, weights, edge features and float16."""
    rng = np.random.default_rng(0)
    edges = np.unique((rng.random((2, 3000)) ** 3 * (NODES - 20)).astype(int), axis=1)
    count = edges.shape[1]
    store = write_store(
        tmp_path_factory.mktemp("remote") / "store",
        edge_index=edges,
        x=rng.normal(size=(NODES, 5)),
        edge_weight=rng.random(count),
        edge_x=rng.normal(size=(count, 2)),
        directed=True,
        dtype="float16",
        parts=5,
    )
    return LocalGraph(store)


@pytest.fixture(scope="module")
def sharded(local, ray_executor, tmp_path_factory):
    with Session(GraphSettings(workers=2, placement="sharded")) as session:
        graph = session.open_graph(local.store, Location.of(tmp_path_factory.mktemp("scratch")))
        assert len(graph.shards.actors) > 1
        yield graph


def afresh(graph):
    return ShardedGraph(graph.store, graph.shards, graph.executor, graph.local_edges)


def plain(value):
    """Nested lists, which compare exactly."""
    if dataclasses.is_dataclass(value):
        return [plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


@given(nodes=node_lists, fanout=st.sampled_from([-1, 1, 3]), key=st.integers(0, 99))
def test_both_seams_equal_the_local_ones(local, sharded, nodes, fanout, key):
    for ask in (
        lambda graph: graph.topology.neighbours(nodes, fanout, key),
        lambda graph: graph.topology.has_edges(nodes.flip(0) // 9, nodes),
        lambda graph: graph.features.take(nodes),
    ):
        assert plain(ask(sharded)) == plain(ask(local))


@given(roots=node_lists, fanout=st.sampled_from([[-1, -1], [3, 2]]))
def test_batches_equal_the_local_ones(local, sharded, roots, fanout):
    near, far = (Sampler(graph, graph.features, fanout, torch.device("cpu")) for graph in (local, sharded))
    assert plain(far.trees(roots, 7, compact=True)) == plain(near.trees(roots, 7, compact=True))
    assert plain(far.egos(roots, 7)) == plain(near.egos(roots, 7))


def test_pyg_libs_samples_are_distinct_edges_of_the_graph(local, sharded):
    nodes = torch.arange(NODES)
    found = sharded.topology.sample(HopInput(nodes, 4, 1, "pyg-lib"))
    assert found.ptr.diff().tolist() == local.topology.degree.clamp(max=4).tolist()
    assert local.topology.has_edges(found.col, found.rows()).all()
    assert len((found.rows() * NODES + found.col).unique()) == len(found.col)


def test_a_request_is_one_call_per_shard_and_hot_rows_cross_once(local, sharded):
    graph, shards, everyone = afresh(sharded), sharded.shards, torch.arange(NODES)
    graph.row_cache(graph.features)

    def traffic(ids):
        calls, received = shards.calls, shards.received
        assert torch.equal(graph.features.take(ids), local.features.take(ids))
        return shards.calls - calls, (shards.received - received) // (5 * 2)

    assert traffic(everyone.repeat(3)) == (len(shards.actors), NODES)
    assert traffic(everyone) == (len(shards.actors), NODES * 4 // 5)
    assert traffic(local.topology.degree.topk(10).indices) == (0, 0)


def loader_of(graph, method, sampler):
    settings = {"hidden": 4, "fanout": [3, 2], "batch_size": 8, "steps": 1 + 2 * STEPS_PER_CALL, "inputs": "raw"}
    spec = PretrainSpec.resolve(method, settings | {"sampler": sampler}, graphs=[graph])
    return spec.trainer(spec.untrained([graph]), [graph], World()).loader


@pytest.mark.parametrize("method", OBJECTIVES.names())
def test_steps_that_share_calls_get_the_batches_that_each_would_get_alone(sharded, method):
    pytest.importorskip("pyg_lib")
    loader = loader_of(sharded, method, "pyg-lib")
    together = list(loader.batches())
    for step in (0, 1, 7, 2 * STEPS_PER_CALL):
        assert plain(together[step]) == plain(loader.batch(step))


def test_one_call_carries_the_requests_of_sixteen_steps_and_is_made_ahead(sharded):
    loader = loader_of(sharded, "auto", "keyed")
    shards = sharded.shards
    loader.batch(0)
    most = 9 * len(shards.actors)  # three steps of the walk; and for each of two views, two hops and the rows
    before = shards.calls
    batches = loader.batches()
    next(batches)
    batches.close()  # which waits for what is on its way
    assert most < shards.calls - before <= 2 * most
    before = shards.calls
    assert len(list(loader.batches())) == 33 and shards.calls - before <= 3 * most


def test_an_error_in_one_steps_sampling_reaches_the_caller(sharded):
    calls = [lambda node=node: sharded.topology.neighbours(torch.tensor([node])) for node in (0, 1, NODES, 2)]
    with pytest.raises(IndexError):
        list(sharded.stream(iter(calls), torch.device("cpu")))


def test_ids_outside_the_graph_never_reach_a_shard(sharded):
    for ask in (sharded.features.take, sharded.topology.neighbours):
        with pytest.raises(IndexError):
            ask(torch.tensor([0, NODES]))


def test_derived_arrays_are_computed_by_other_processes(local, sharded, monkeypatch):
    monkeypatch.setattr(Graph, "SPAN_EDGES", 64)
    monkeypatch.setattr("distgp.ops.pagerank.IN_MEMORY_EDGES", 0)
    far, near = (PropagatedRows(graph, graph.features, 2, 0.1).stored() for graph in (sharded, local))
    assert far.table is None
    assert torch.allclose(far.span(0, NODES), near.span(0, NODES), atol=1e-6)
    pids = MappedRows(
        sharded, "pid", 1, lambda x: torch.full((len(x), 1), float(os.getpid())), sharded.features
    ).stored()
    assert os.getpid() not in pids.span(0, NODES)


def test_a_killed_shard_comes_back_with_its_derived_rows(local, sharded):
    doubled = MappedRows(sharded, "double", 5, lambda x: 2 * x, sharded.features).stored()
    process = sharded.shards.actors[0].__ray_call__
    victim = ray.get(process.remote(lambda _: os.getpid()))
    os.kill(victim, signal.SIGKILL)
    assert torch.equal(doubled.span(0, NODES), 2 * local.features.span(0, NODES))
    assert ray.get(process.remote(lambda _: os.getpid())) != victim


def test_a_shard_that_stays_dead_is_an_error_and_not_a_hang(local, ray_executor, tmp_path):
    with Session(GraphSettings(placement="sharded-features")) as session:
        graph = session.open_graph(local.store, Location.of(tmp_path))
        ray.kill(graph.shards.actors[0], no_restart=True)
        with pytest.raises(DistgpError, match="lost too many times"):
            graph.features.span(0, NODES)


@given(sizes=st.lists(st.integers(0, 50), min_size=1, max_size=12).filter(any), count=st.integers(1, 6))
def test_parts_are_divided_into_balanced_runs(sizes, count):
    runs = divide(sizes, count)
    assert [part for run in runs for part in run] == list(range(len(sizes)))
    assert len(runs) <= count
    assert all(0 < sum(sizes[run.start : run.stop]) <= sum(sizes) / count + max(sizes) for run in runs)
