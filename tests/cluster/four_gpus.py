"""The checks of test_gpus.py that need a Ray instance with 8 CPUs and 4 logical GPUs."""

import os
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil

import distgp
from distgp.cluster import runtime
from distgp.cluster.session import Session
from distgp.pretraining.runner import PretrainingRunner
from distgp.settings import PretrainSettings, StageSettings


def place(*_):
    return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]


def die_once(marker, item):
    if item == 5 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return item


def fan_out(executor):
    return place(), set(executor.map(place, None, range(12)))


def on_gpus(workers):
    return Session(StageSettings(address="auto", device="cuda", workers=workers), gpus=0.25)


def check_workers_spread_and_stay(folder):
    with on_gpus(8) as session:
        places = {one for _ in range(3) for one in session.executor.map(place, None, range(24))}
        assert len(dict(places)) == len(places) == 8, places
        assert sorted(Counter(gpu for _, gpu in places).items()) == [(gpu, 2) for gpu in "0123"], places
        assert session.executor.gpu_share == 0.5
    processes = [psutil.Process(pid) for pid, _ in places if psutil.pid_exists(pid)]
    assert not psutil.wait_procs(processes, timeout=30)[1]

    with on_gpus(6) as session:
        executor = session.executor
        own, others = executor.once(fan_out, executor)
        assert sorted(gpu for _, gpu in {own, *others}) == list("0123")
        assert list(executor.map(die_once, folder / "died", range(20))) == list(range(20))


def check_auto_takes_the_cluster(folder):
    store = distgp.shard(dataset="synthetic:small", out=folder / "store", workers=1)
    for steps, device, expected in (
        (100_000, "cuda", (4, "cuda")),
        (100_000, "cpu", (8, "cpu")),
        (100_000, "auto", (8, "cpu")),
        (300, "cuda", (1, "cuda")),
        (300, "cpu", (1, "cpu")),
    ):
        given = {"steps": steps, "address": "auto", "device": device, "hidden": 1024}
        runner = PretrainingRunner(PretrainSettings(stores=[store], out=f"{folder}/model", **given))
        with Session(runner.settings, runner.large, runner.gpus, runner.useful_workers) as session:
            assert (session.executor.workers, session.executor.device) == expected


if __name__ == "__main__":
    with runtime.connect(None):
        check_workers_spread_and_stay(Path(sys.argv[1]))
        check_auto_takes_the_cluster(Path(sys.argv[1]))
