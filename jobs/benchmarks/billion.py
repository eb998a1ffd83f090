"""The four commands with their defaults, on a generated graph of a billion edges and on one of a tenth of that.

    python jobs/benchmarks/billion.py [--edges N] [--work DIR]

Each command runs on one thread. Private memory is resident memory that no file backs, so it leaves out the mapped
cache. Disk is the most that the store, the outputs, their scratch space and the cache took together.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import harness
import pandas as pd
import psutil

#: About half of Reddit's mean degree.
EDGES_PER_NODE = harness.sized(250, 10)
FEATURES = 128
TASKS, SHOTS = harness.sized((10, 5), (1, 1))
DISK_BYTES_PER_EDGE = 45
POLL_SECONDS = 0.2
#: Walking the folders costs more than reading a process's memory.
POLLS_PER_WALK = 10


class Cost(NamedTuple):
    cpu_seconds: float
    seconds: float
    private_gb: float
    disk_gb: float


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(f"{parent}/{name}")
    return total


def unnamed_bytes(process: psutil.Process, folder: Path) -> int:
    """Return the size of the temporary arrays, which the process has mapped from files and then removed."""
    with suppress(psutil.Error):
        maps = process.memory_maps()
        return sum(one.size for one in maps if one.path.startswith(str(folder)) and not os.path.exists(one.path))
    return 0


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder: Path, arguments: str) -> Cost:
    environment = os.environ | {"DISTGP_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "distgp", *arguments.split(), "--workers", "1"]
    began = time.perf_counter()
    cpu_before = children_cpu_seconds()
    private = disk = polls = 0
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=sys.stderr)
    while process.poll() is None:
        memory = process.memory_info()
        private = max(private, memory.rss - memory.shared)
        if polls % POLLS_PER_WALK == 0:
            disk = max(disk, bytes_in(folder) + unnamed_bytes(process, folder))
        polls += 1
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    cost = Cost(children_cpu_seconds() - cpu_before, time.perf_counter() - began, private / 1e9, disk / 1e9)
    print(f"{arguments}: {cost}", file=sys.stderr, flush=True)
    return cost


def write_labels(folder: Path) -> pd.Series:
    """Draw each task's labels into a table, as a user would bring them. Returns every node's class, by id."""
    nodes = pd.read_parquet(folder / "store" / "nodes", columns=["id", "label_0"]).rename(columns={"label_0": "label"})
    tasks = [nodes.groupby("label").sample(SHOTS, random_state=task).assign(task=f"t{task}") for task in range(TASKS)]
    pd.concat(tasks).to_parquet(folder / "labels.parquet", index=False)
    return nodes.set_index("id").label


def run_job(folder: Path, edges: int) -> pd.DataFrame:
    nodes = edges // EDGES_PER_NODE
    dataset = f"synthetic:reddit,nodes={nodes},edges={edges},features={FEATURES}"
    costs = {"shard": measure(folder, f"shard --dataset {dataset} --memory 1GB --out store")}
    costs["pretrain"] = measure(folder, "pretrain store --out model")
    truth = write_labels(folder)
    costs["tune"] = measure(folder, "tune store --model model --labels labels.parquet --out prompts")
    costs["predict, every node"] = measure(folder, "predict prompts --out all.parquet")
    sizes = {name: bytes_in(folder / name) / 1e9 for name in ("store", "model", "prompts", "cache")}
    shutil.rmtree(folder / "cache")
    (folder / "one.csv").write_text("id\n7\n")
    costs["predict, one node, empty cache"] = measure(folder, "predict prompts --items one.csv --out one.parquet")
    table = pd.DataFrame(costs.values(), costs.keys())
    answers = pd.read_parquet(folder / "all.parquet", columns=["id", "label"], filters=[("task", "==", "t0")])
    accuracy = (answers.label.to_numpy() == truth[answers.id].to_numpy()).mean()
    print(f"\n{edges:,} edges, {nodes:,} nodes; accuracy {accuracy:.1%}\n{table.round(2)}")
    print(", ".join(f"{name} {size:.2f} GB" for name, size in sizes.items()))
    print(f"The cache holds {sizes['cache'] * 1e9 / (4 * nodes * FEATURES):.1f} times the features.", flush=True)
    return table


def main() -> None:
    options = harness.arguments(__doc__, pinned=False)
    if not options.edges or options.only not in "A billion edges":
        return
    options.work.mkdir(parents=True, exist_ok=True)
    needed = DISK_BYTES_PER_EDGE * options.edges
    if shutil.disk_usage(options.work).free < needed:
        raise SystemExit(f"{options.work} needs {needed / 1e9:.0f} GB free. Lower --edges, or name another --work.")
    tables = []
    for edges in (options.edges // 10, options.edges)[: harness.sized(None, 1)]:
        with tempfile.TemporaryDirectory(dir=options.work.resolve()) as folder:
            tables.append(run_job(Path(folder), edges))
    small, large = tables[0], tables[-1]
    print(f"\nGrowth at ten times the edges\n{(large / small).round(2)}")
    print(f"All commands together: {large.cpu_seconds.sum() / small.cpu_seconds.sum():.1f} times the CPU time.")


if __name__ == "__main__":
    main()
