"""Kills, SIGTERM, a damaged cache, and folders that cannot be written."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import distgp
from tests.io.killing import AMENDMENTS, COMMANDS
from tests.models import unsaved

ROOT = Path(__file__).parents[2]
NOBODY = 65534


@pytest.mark.cluster
def test_after_a_kill_at_any_point_the_same_command_gives_the_same_files(tmp_path):
    command = [sys.executable, "-m", "tests.io.killing", tmp_path, *COMMANDS, *AMENDMENTS]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.stdout.count(" survives") == len(COMMANDS | AMENDMENTS), ended.stderr[-2000:]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.cluster)])
def test_sigterm_ends_quietly_and_the_job_goes_on(tmp_path, small_store, workers):
    line = f"pretrain {small_store} --hidden 4 --steps 100000 --workers {workers} --out {tmp_path}/model"
    command = [sys.executable, "-m", "distgp", *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        while not (tmp_path / "model/metrics.jsonl").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(0.1)
        job.send_signal(signal.SIGTERM)
        said = job.stderr.read()
    assert job.returncode == 143
    assert said.partition("sampler.\n")[2] == "Stopped by SIGTERM. Repeat the command to go on.\n"
    assert [file.name for file in tmp_path.iterdir()] == ["model"]
    assert (tmp_path / "model/unfinished.json").exists()


def zero(file, start=0):
    """As a crash would, which leaves the file's time as it was."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(start)
        stream.write(bytes(max(before.st_size - start, 0)))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: os.truncate(file, 0),
    "zeroed": zero,
    "zeroed below the header": lambda file: zero(file, 128),
    "missing": Path.unlink,
}


def test_a_damaged_cache_gives_the_same_answers(tmp_path, monkeypatch, small_store, small_model):
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    # With this many labels the prompt propagates them, for which it reads the edges from the cache.
    distgp.tune(small_store, model=small_model, shots=32, tasks=1, out=tmp_path / "prompts", workers=1)
    expected = distgp.predict(tmp_path / "prompts", workers=1)
    for name, damage in DAMAGE.items():
        shutil.rmtree(tmp_path / "cache")
        distgp.predict(tmp_path / "prompts", workers=1)
        files = list((tmp_path / "cache").rglob("*.npy"))
        assert len(files) > 3
        for file in files:
            damage(file)
        pd.testing.assert_frame_equal(distgp.predict(tmp_path / "prompts", workers=1), expected, obj=name)


def test_a_place_that_cannot_be_written_is_named(tmp_path, monkeypatch, small_store, small_model):
    (tmp_path / "file").touch()
    with pytest.raises(distgp.InputError, match=f"{tmp_path}/file/z.csv: cannot be written .* --out"):
        distgp.embed(small_store, model=small_model, out=tmp_path / "file/z.csv", workers=1)
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(distgp.InputError, match=f"{tmp_path}/file/cache: cannot be written .* DISTGP_CACHE"):
        distgp.embed(small_store, model=unsaved(small_model, tmp_path), out=tmp_path / "z.csv", workers=1)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["file", "unsaved"]


@pytest.mark.cluster
def test_a_user_without_a_home_can_run_a_job():
    """The user takes the right to read with it, since the checkout may lie in root's home."""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        job = "shard: {dataset: synthetic:small, parts: 2}\npretrain: {steps: 2}\ntune: {shots: 2, tasks: 1}\n"
        Path(folder, "job.yaml").write_text(job)
        user = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups --inh-caps +dac_read_search"
        command = [*user.split(), "--ambient-caps", "+dac_read_search", sys.executable, "-m", "distgp"]
        environment = {"HOME": "/nonexistent", "TMPDIR": folder, "PATH": os.environ["PATH"]}
        subprocess.run([*command, "run", "job.yaml", "--out", "out"], cwd=folder, env=environment, check=True)
        assert Path(folder, "out/report.html").exists()
        assert list(Path(folder, f"distgp-cache-{NOBODY}").rglob("*.npy"))
