"""No worker can make a job wait for ever."""

import ctypes
import os
import re
import signal
import sys
import time

import psutil
import pytest
import ray
import torch

import distgp
from distgp.cluster.session import Session
from distgp.io.location import Location
from distgp.pretraining.collectives import World
from distgp.settings import GraphSettings
from distgp.store.reader import Store
from tests.cluster.helpers import first_time, interrupted_at, weights

TIMEOUT = 3


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.fixture
def session(ray_executor):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with Session(GraphSettings(workers=2, placement="sharded", stall_timeout=TIMEOUT)) as session:
        yield session


@pytest.mark.cluster
def test_a_stopped_task_is_named_and_runs_again_but_one_that_computes_is_left_alone(session, tmp_path, capsys):
    def work(folder, item):
        if item == "stop" and first_time(folder / "stopped"):
            time.sleep(TIMEOUT / 2)
            stop()
        if item == "compute":
            assert first_time(folder / "computed")
            began = time.monotonic()
            while time.monotonic() - began < 4 * TIMEOUT:
                re.match("(a+)+b", "a" * 27)  # holds the GIL for seconds, so no heartbeat gets out
        return item

    assert list(session.executor.map(work, tmp_path, ["stop", "compute"])) == ["stop", "compute"]
    killed = re.findall(
        r"Warning: A task worker \(process \d+ on 127.0.0.1\) was silent for 3", capsys.readouterr().err
    )
    assert len(killed) == 1


@pytest.mark.cluster
def test_a_shard_actor_that_is_deadlocked_is_named_and_started_again(session, small_store, tmp_path, capsys):
    graph = session.open_graph(Store.open(small_store), Location.of(tmp_path))
    expected = graph.topology.neighbours(torch.arange(400)).col
    run_in_actor = graph.shards.actors[1].__ray_call__

    def deadlock(_):
        if first_time(tmp_path / "deadlocked"):
            ctypes.PyDLL(None).sleep(1000)  # waits while it holds the GIL

    victim = ray.get(run_in_actor.remote(lambda _: os.getpid()))
    run_in_actor.remote(deadlock)
    assert torch.equal(graph.topology.neighbours(torch.arange(400)).col, expected)
    assert f"Shard actor 1 (process {victim} " in capsys.readouterr().err


@pytest.mark.cluster
def test_a_group_ends_while_gloo_still_waits_for_the_gil(session, tmp_path, capsys):
    """With this switch interval, destroying the process group deadlocks nearly every time."""

    def work(rank):
        sys.setswitchinterval(1)
        World.of(rank).reduce_(torch.ones(1000))
        (tmp_path / str(os.getpid())).touch()

    session.executor.run_ranks(work)
    session.executor.close()
    assert "lost a worker" not in capsys.readouterr().err
    ranks = [int(file.name) for file in tmp_path.iterdir() if file.name.isdigit()]
    assert len(ranks) == 2
    assert not psutil.wait_procs([psutil.Process(pid) for pid in ranks if psutil.pid_exists(pid)], timeout=30)[1]


@pytest.mark.cluster
def test_training_outlives_a_stopped_trainer_and_a_stuck_one(ray_executor, small_store, tmp_path, capsys):
    def misbehave(world):
        if world.rank == 1 and first_time(tmp_path / "stopped"):
            stop()
        if world.rank == 0 and (tmp_path / "again").exists() and first_time(tmp_path / "stuck"):
            time.sleep(1000)
        if world.rank == 0:
            (tmp_path / "again").touch()

    settings = {"hidden": 16, "steps": 20, "batch_size": 32, "fanout": [3, 3], "dropout": 0.2, "workers": 2}
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    distgp.register_objective("unruly", interrupted_at(11, misbehave))
    model = distgp.pretrain(small_store, out=tmp_path / "model", method="unruly", stall_timeout=TIMEOUT, **settings)
    silent = re.findall(r"Warning: (.*) \(process", capsys.readouterr().err)
    assert silent == ["Worker 1", "Worker 0"]
    unbroken = distgp.pretrain(small_store, out=tmp_path / "unbroken", method="graphprompt", **settings)
    torch.testing.assert_close(weights(model), weights(unbroken), atol=0, rtol=0)
