"""Stores, checkpoints and outputs in object storage. Several workers on S3 are in test_hosts.py."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd
import pytest
import torch

import distgp
from distgp.io import lock
from distgp.io.location import Location
from distgp.store.reader import Store
from tests.cluster import s3
from tests.cluster.helpers import QUICK, interrupted_at, weights

pytestmark = pytest.mark.skipif(not s3.WEED, reason="needs seaweedfs: micromamba install -c conda-forge seaweedfs")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(8)]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name, value in s3.client_environment("127.0.0.1", ports[0]).items():
            patch.setenv(name, value)
        server = subprocess.Popen(s3.server_command(folder, "127.0.0.1", ports), stdout=log, stderr=log, cwd=folder)
        try:
            s3.make_bucket()
            yield Location(s3.BUCKET)
        finally:
            server.kill()
            server.wait()


@pytest.fixture(scope="module")
def store(bucket):
    return distgp.shard(dataset="synthetic:small,nodes=400,edges=3000", out=f"{bucket}/store", parts=2, workers=1)


def test_every_stage_gives_what_it_gives_on_disk(bucket, store, small_store, tmp_path, monkeypatch):
    assert Store.open(store).manifest.fingerprint == Store.open(small_store).manifest.fingerprint
    tables = []
    for source, folder in [(store, bucket / "s3"), (small_store, Location.of(tmp_path / "disk"))]:
        monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / f"cache-{folder.name}"))
        model = distgp.pretrain(source, out=f"{folder.uri}/model", workers=1, **QUICK)
        distgp.tune(source, model=model, out=f"{folder.uri}/prompts", method="graphprompt", shots=3, workers=1)
        written = distgp.predict(f"{folder.uri}/prompts", out=f"{folder.uri}/predictions.parquet", workers=1)
        with Location(written).open() as stream:
            tables.append(pd.read_parquet(stream))
        assert not [name for name in folder.files() if name.endswith((".lock", ".draft")) or "scratch/" in name]
    pd.testing.assert_frame_equal(*tables)


def test_appends_merges_and_updates_give_what_they_give_on_disk(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("distgp.ingest.append.segment.MAX_SEGMENTS", 2)
    edges = pd.DataFrame({"src": range(2, 62), "dst": range(60)})
    labels = pd.DataFrame({"id": [0, 1, 2, 3, 58, 59], "label": [0, 1] * 3})
    tables = []
    for folder in (bucket / "days", Location.of(tmp_path)):
        store, prompts = f"{folder.uri}/store", f"{folder.uri}/prompts"
        distgp.shard(edges=edges[:40], out=store, workers=1)
        model = distgp.pretrain(store, out=f"{folder.uri}/model", structure=4, workers=1)
        distgp.tune(store, model=model, labels=labels[:4], out=prompts, workers=1)
        predictor = distgp.Predictor(prompts)
        for first in (40, 45, 50, 55, 55):
            distgp.shard(edges=edges[first : first + 5], out=store, append=True, workers=1)
        distgp.tune(store, labels=labels[4:], out=prompts, update=True, workers=1)
        assert predictor.refresh() and predictor.tasks.labelled.tolist() == [6]
        tables.append(predictor.predict())
        assert len(tables[-1]) == 62
        assert not [name for name in folder.files() if name.endswith((".lock", ".draft")) or "scratch/" in name]
    pd.testing.assert_frame_equal(*tables)


def test_an_interrupted_run_resumes_from_its_checkpoint(bucket, store, tmp_path, capsys):
    pending = [KeyboardInterrupt()]

    def interrupt(_):
        if pending:
            raise pending.pop()

    distgp.register_objective("interrupted", interrupted_at(11, interrupt))
    settings = {"method": "interrupted", "workers": 1, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        distgp.pretrain(store, out=f"{bucket}/resumed", **settings)
    resumed = distgp.pretrain(store, out=f"{bucket}/resumed", **settings)
    assert "resuming after step 10" in capsys.readouterr().err
    unbroken = distgp.pretrain(store, out=tmp_path / "unbroken", **settings)
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)


def test_a_result_is_replaced_only_with_overwrite_and_then_wholly(bucket):
    settings = {"dataset": "synthetic:small,nodes=50,edges=200", "out": f"{bucket}/replaced", "workers": 1}
    distgp.shard(parts=3, **settings)
    with pytest.raises(distgp.InputError, match="already exists"):
        distgp.shard(parts=1, **settings)
    distgp.shard(parts=1, overwrite=True, **settings)
    found = [name for name in bucket.files() if "replaced" in name]
    assert found == ["replaced/edges/part-0.parquet", "replaced/manifest.json", "replaced/nodes/part-0.parquet"]


def test_a_second_job_is_refused_while_the_first_lives(bucket, store, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 6)
    with lock.exclusive(bucket / "busy"), pytest.raises(distgp.InputError, match="another job is writing here"):
        distgp.pretrain(store, out=f"{bucket}/busy", workers=1, **QUICK)
    assert not (bucket / "busy").files()


def test_the_lease_of_a_dead_job_is_taken_over(bucket, store, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    (bucket / ".orphan.lock").write(b"a job that was killed")
    assert weights(distgp.pretrain(store, out=f"{bucket}/orphan", workers=1, steps=0))
    assert not (bucket / ".orphan.lock").exists()


@pytest.mark.cluster
def test_a_job_that_lost_its_lease_stops_and_changes_nothing(bucket, store, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.2)
    lease, found = bucket / ".stalled.lock", []

    def be_taken_over(_):
        found.extend((bucket / "stalled").files())
        # The other job renews in a thread of its own, because this one is interrupted, perhaps in mid-write.
        with ThreadPoolExecutor(1) as other_job:
            for _ in range(600):
                other_job.submit(lease.write, b"another job").result()
                time.sleep(0.05)

    distgp.register_objective("stalling", interrupted_at(11, be_taken_over))
    with pytest.raises(distgp.DistgpError, match="another took over its output"):
        distgp.pretrain(store, out=f"{bucket}/stalled", method="stalling", workers=1, **QUICK)
    assert lease.read() == b"another job"
    assert (bucket / "stalled").files() == found


def test_a_stalled_job_checks_its_lease_before_it_writes(bucket, monkeypatch):
    output = bucket / "asleep"
    with lock.exclusive(output):
        (output / "early").write(b"")
        (bucket / ".asleep.lock").write(b"another job")
        now = time.time()
        monkeypatch.setattr(lock.time, "time", lambda: now + lock.LEASE_SECONDS)
        for change in (lambda: (output / "late").write(b""), output.delete):
            with pytest.raises(distgp.DistgpError, match="another took over"):
                change()
        monkeypatch.undo()
    assert output.files() == ["early"]


def test_a_missing_store_or_bucket_is_bad_input(bucket, store):
    with pytest.raises(distgp.InputError, match="s3://bucket/nothing: no store here"):
        distgp.pretrain(f"{bucket}/nothing", out=f"{bucket}/unused", workers=1)
    with pytest.raises(distgp.InputError, match="s3://x/model: cannot be written"):
        distgp.pretrain(store, out="s3://x/model", workers=1, steps=0)  # seaweedfs makes any validly named bucket


def test_a_file_beyond_the_limit_for_a_copy_replaces_an_earlier_one_wholly_or_not_at_all(bucket, monkeypatch):
    def write(content):
        with (bucket / "large/file").writer() as stream:
            stream.write(content)

    def refuse(*_, **__):
        raise OSError("connection lost")

    content = bytes(range(256)) * 50_000
    monkeypatch.setattr("distgp.io.location.MAX_COPY_BYTES", len(content) - 1)
    write(content)
    monkeypatch.setattr("s3transfer.tasks.CompleteMultipartUploadTask._main", refuse)
    with pytest.raises(OSError, match="connection lost"):
        write(content[::-1])
    assert (bucket / "large").files() == ["file"] and (bucket / "large/file").read() == content


@pytest.mark.cluster
@pytest.mark.parametrize("has_dead_job", [False, True])
def test_a_claim_that_is_delayed_loses_to_one_made_meanwhile(bucket, monkeypatch, has_dead_job):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    monkeypatch.setattr(lock, "RENEWALS_PER_LEASE", 0.001)
    delayed, overtaken = threading.Event(), threading.Event()
    if has_dead_job:
        (bucket / ".contested.lock").write(b"a job that was killed")

    def delay(request):
        if request.startswith(b"PUT"):
            delayed.set()
            overtaken.wait(60)

    def claim(query):
        with lock.exclusive(Location.of(f"{bucket}/contested{query}")):
            pass

    with s3.unreliable(delay) as query, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(claim, query)
        assert delayed.wait(60)
        with lock.exclusive(bucket / "contested"):
            overtaken.set()
            with pytest.raises(distgp.InputError, match="another job is writing here"):
                slow.result()
            assert (bucket / ".contested.lock").exists()
    assert not (bucket / ".contested.lock").exists()


def test_a_server_that_ignores_conditions_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(lock.S3Object, "replace", lambda _, version, content: (bucket / ".lax.lock").write(content))
    with pytest.raises(distgp.InputError, match="ignores conditional writes"):
        distgp.shard(dataset="synthetic:small,nodes=50,edges=200", out=f"{bucket}/lax", workers=1)
    assert not [name for name in bucket.files() if "lax" in name]


@pytest.mark.cluster
def test_a_job_rides_out_an_outage_and_a_silent_copy_at_a_uri_with_options(bucket):
    outage, copies = [], []

    def trouble(request):
        if b"x-amz-copy-source" in request.lower() and b"part-0" in request.partition(b"\r\n")[0]:
            copies.append(request.partition(b"\r\n")[0])
            if len(copies) == 1:
                time.sleep(5)
        if b"unfinished.json" in request and not outage:
            outage.append(time.monotonic())
        return bool(outage) and time.monotonic() < outage[0] + 8

    with s3.unreliable(trouble) as query:
        store = distgp.shard(dataset="synthetic:small,nodes=50,edges=200", out=f"{bucket}/rough{query}", workers=1)
        assert distgp.info(store)["nodes"] == 50
    assert outage and len(copies) == len(set(copies)) > 0  # The silent one was waited for, and not sent again.
    assert (bucket / "rough").files() == ["edges/part-0.parquet", "manifest.json", "nodes/part-0.parquet"]


@pytest.mark.cluster
def test_a_glob_with_options_reads_the_files_that_match_it(bucket, tmp_path):
    for name, text in {"day-1.csv": "a,b\n", "day-2.csv": "b,c\n", "other.csv": "x,y\n"}.items():
        (bucket / "export" / name).write(f"source,target\n{text}".encode())
    store = distgp.shard(edges=f"{bucket}/export/day-*.csv?region=us-east-1", out=tmp_path / "store", workers=1)
    assert distgp.info(store)["nodes"] == 3


@pytest.mark.cluster
def test_several_workers_find_the_keys_in_the_home_folder(bucket, store, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "_ACCESS_KEY" not in name}
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text("[default]\naws_access_key_id=test\naws_secret_access_key=test-secret\n")
    command = f"-m distgp pretrain {store} --out {bucket}/at-home --method graphprompt --steps 2 --workers 2"
    subprocess.run([sys.executable, *command.split()], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert weights(f"{bucket}/at-home")
