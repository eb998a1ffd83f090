"""Workers on GPUs, with Ray's logical ones: it hands out GPUs that it is told of, whether they exist or not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distgp.cluster import member, runtime
from distgp.cluster.executors import even_share
from distgp.cluster.session import Session
from distgp.errors import DistgpError, InputError
from distgp.settings import StageSettings


@pytest.mark.parametrize(
    ("workers", "gpus", "smallest", "expected"),
    [(2, 4, 0.25, (2, 1)), (4, 4, 0.25, (4, 1)), (6, 4, 0.25, (4, 1)), (8, 4, 0.25, (8, 0.5)), (4, 1, 0.25, (4, 0.25))],
)
def test_every_gpu_gets_as_many_workers(workers, gpus, smallest, expected):
    assert even_share(workers, gpus, smallest) == expected


def test_gpus_whose_driver_is_too_old_do_not_count(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert runtime.local_gpus("auto") == 0
    with pytest.raises(InputError, match="torch can use no GPU"):
        runtime.local_gpus("cuda")


def test_a_containers_quota_bounds_the_cores_and_the_threads(monkeypatch):
    import torch

    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes this as it takes a cgroup's quota
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with Session(StageSettings(device="cpu"), large=True) as session:
            assert (runtime.cores(), session.executor.workers, torch.get_num_threads()) == (1, 1, 1)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_an_error_in_setting_up_nccl_is_final_and_names_the_interface(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("ncclSystemError")

    monkeypatch.setattr("torch.zeros", refuse)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=eth1")
    with pytest.raises(DistgpError, match="over the interface eth1: ncclSystemError"):
        member.connect_gpus()


@pytest.mark.cluster
def test_four_gpus(tmp_path):
    """In a process of its own, because the other tests share a Ray instance without GPUs."""
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 8, "GPU": 4}'}
    command = [sys.executable, str(Path(__file__).with_name("four_gpus.py")), str(tmp_path)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "cannot use its GPU. Using CPUs" in result.stderr
    assert "Using 4 of 6 workers" in result.stderr and "A worker was lost" in result.stderr
