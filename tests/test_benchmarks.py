"""Every benchmark still runs. Each is tried once at a tiny size, at which its figures mean nothing."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.benchmark
FOLDER = Path(__file__).parents[1] / "jobs/benchmarks"
#: gpu.py needs a GPU, and dgl_peer.py an environment with DGL. The others here are no programs.
NOT_RUN = {"__main__", "harness", "peers", "peer_methods", "plain_job", "gpu", "dgl_peer"}
#: The arguments of the benchmarks that need others than `--tiny` alone.
ARGUMENTS = {
    "all_in_one": ["--root", "{data}", "--tasks", "2", "--shots", "1", "--dataset", "synthetic:small"],
    "leaderboard": ["--only", "Wisconsin", "--tasks", "2"],
    "scale": ["--tiny", "size", "labels", "--times", "2"],
    "workers": ["--tiny", "--only", "Two workers, tune"],
}


@pytest.mark.parametrize("name", sorted({file.stem for file in FOLDER.glob("*.py")} - NOT_RUN))
def test_it_prints_figures(name, data_dir, tmp_path):
    arguments = [one.format(data=data_dir) for one in ARGUMENTS.get(name, ["--tiny"])]
    command = [sys.executable, FOLDER / f"{name}.py", *arguments]
    environment = os.environ | {"DISTGP_DATA": str(data_dir)}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    assert re.search(r"\d\.\d", ended.stdout)
