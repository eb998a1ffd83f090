"""A head and two worker hosts, with nothing in common but S3. Run by `make test-cluster`."""

import re
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file

import distgp
from distgp.tuning.start import START
from tests.cluster import s3
from tests.cluster.helpers import weights
from tests.cluster.machines import DISTGP, HEAD, fetched, started_cluster

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

JOB = {
    "shard": {"dataset": "synthetic:small,nodes=2000,edges=20000", "parts": 4},
    # At full fan-out a step's gradient does not depend on the number of workers.
    "pretrain": {"hidden": 32, "steps": 200, "batch_size": 64, "fanout": [-1, -1]},
    "tune": {"shots": 5, "tasks": 4},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started_cluster(tmp_path_factory.mktemp("cluster"), 2) as cluster:
        yield cluster


def test_paths_that_only_the_head_sees_are_refused_before_any_work(cluster, small_store):
    head, private, there = cluster.head, cluster.private, ("--address", HEAD, "--workers", 2)
    head.run("cp", "-r", small_store, private / "store")
    head.run("sh", "-c", f"printf 'src,dst\\n1,2\\n' > {private}/edges.csv")
    for hidden, command in {
        "model": ("pretrain", small_store, "--out", private / "model"),
        "store": ("pretrain", private / "store", "--out", f"{s3.BUCKET}/refused"),
        "edges.csv": ("shard", "--edges", private / "edges.csv", "--out", f"{s3.BUCKET}/refused"),
    }.items():
        said = head.run(*DISTGP, *command, *there, status=2)
        assert re.search(rf"{private.name}/{hidden}\S*: the host 10\.87\.0\.[23] cannot see this", said), said
        assert "Pretraining" not in said
    assert "model" not in head.run("ls", private)


def feature_runs(cluster):
    """The runs of parts whose features each worker host has decoded."""
    listing = "ls $DISTGP_CACHE/*/* 2>/dev/null | sed -n '/^nodes-x-[-0-9]*$/p'"
    return [set(host.run("sh", "-c", listing).split()) for host in cluster.workers]


def test_meta_learning_over_the_hosts_gives_one_workers_start(cluster, small_store, small_model, tmp_path):
    out, flags = f"{s3.BUCKET}/start", ("--address", HEAD, "--workers", 2, "--placement", "sharded")
    short = ("--steps", 3, "--set", "test_episodes=4")
    cluster.head.run(*DISTGP, "meta", small_store, "--model", small_model, "--out", out, *short, *flags)
    distgp.meta(small_store, model=small_model, out=tmp_path / "alone", steps=3, test_episodes=4, workers=1)
    starts = (fetched(cluster.head, out, tmp_path / "spread"), tmp_path / "alone")
    torch.testing.assert_close(*(load_file(folder / START) for folder in starts))


def test_the_whole_job_outlives_a_host(cluster, tmp_path):
    head, lost, out = cluster.head, cluster.workers[0], f"{s3.BUCKET}/run"
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB))
    flags, earlier = ("--address", HEAD, "--workers", 2, "--placement", "sharded"), feature_runs(cluster)
    job, lines, killed = head.start(*DISTGP, "run", tmp_path / "job.yaml", "--out", out, *flags), [], False
    for line in job.stdout:
        print(line, end="")
        lines.append(line)
        if not killed and line.startswith("pretrain: "):  # the first tenth is done
            decoded = [held - before for held, before in zip(feature_runs(cluster), earlier, strict=True)]
            lost.kill()
            killed = True
    said = "".join(lines)
    assert job.wait() == 0, said
    assert sorted(map(sorted, decoded)) == [["nodes-x-0-2"], ["nodes-x-2-4"]]
    assert "Resuming from the last checkpoint, on 1 of 2 workers" in said
    assert "Going on with 1 of 2 workers" in said

    broken = fetched(head, out, tmp_path / "broken")
    unbroken = Path(distgp.run(tmp_path / "job.yaml", out=tmp_path / "whole", workers=1))
    assert (broken / "report.html").exists()
    # The sums of two workers' gradients round differently from one worker's.
    torch.testing.assert_close(weights(broken / "model"), weights(unbroken / "model"), atol=1e-4, rtol=0)
    predictions = (pd.read_parquet(folder / "predictions.parquet") for folder in (broken, unbroken))
    pd.testing.assert_frame_equal(*predictions, atol=1e-3)


def test_a_job_that_loses_its_last_host_says_so_and_stops(cluster, small_store, small_model):
    """This leaves the cluster without workers, so it stands last."""
    impatient = (
        "import runpy; from distgp.cluster import executors, hosts; "
        "executors.NOTICE_SECONDS = hosts.PATIENCE_SECONDS = 2; "
        "runpy.run_module('distgp', run_name='__main__')"
    )
    flags = ("--model", small_model, "--out", f"{s3.BUCKET}/stranded", "--steps", 100_000, "--address", HEAD)
    job = cluster.head.start(sys.executable, "-c", impatient, "meta", small_store, *flags, "--workers", 1)
    assert any(line.startswith("Meta-learning") for line in job.stdout)
    for worker in cluster.workers:
        worker.kill()
    said = job.communicate(timeout=180)[0]
    assert job.returncode == 1, said
    assert "No host that can run this job is left" in said
    assert "No host that can run this job came back. Repeat the command" in said
