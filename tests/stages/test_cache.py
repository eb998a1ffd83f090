"""What the host cache holds, its limit, and emptying it under a running job."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import distgp
from distgp.cli import main
from distgp.errors import InputError
from distgp.store import cache
from tests.models import unsaved

MEGABYTE = 10**6


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))


def test_it_names_each_store_and_clear_leaves_other_files(small_store, small_model, tmp_path, capsys):
    distgp.embed(small_store, model=unsaved(small_model, tmp_path))
    (listed,) = distgp.cache()["stores"]
    sizes = [file.stat().st_size for file in (tmp_path / "cache").glob("*/*/*/*")]
    assert (listed["store"], listed["bytes"]) == (small_store, sum(sizes))
    with pytest.raises(SystemExit):
        main(["cache"])
    assert small_store in capsys.readouterr().out
    (cache.cache_root() / "mine.txt").touch()
    assert distgp.cache(clear=True)["bytes"] == 0
    assert [file.name for file in (tmp_path / "cache").rglob("*")] == [cache.cache_root().name, "mine.txt"]


def ask(name):
    return cache.cached_array("0" * 32, name, (MEGABYTE,), np.uint8, lambda: [np.ones(MEGABYTE)])


def test_the_least_recently_used_go_first_unless_they_are_in_use(monkeypatch):
    monkeypatch.setenv("DISTGP_CACHE_LIMIT", "3.5MB")
    in_use = ask("a")
    for age, name in enumerate("cba"):
        ask(name)
        os.utime(cache.cache_root() / ("0" * 32) / name, (100 - age, 100 - age))
    ask("b")
    ask("d")
    assert [name for name in "abcd" if cache.has_entry("0" * 32, name)] == list("abd")
    assert distgp.cache()["stores"][0]["in_use"]
    del in_use
    ask("e")
    assert [name for name in "abcde" if cache.has_entry("0" * 32, name)] == list("bde")
    monkeypatch.setenv("DISTGP_CACHE_LIMIT", "plenty")
    with pytest.raises(InputError, match="DISTGP_CACHE_LIMIT"):
        ask("f")


def test_a_job_gives_the_same_while_the_cache_is_cleared_again_and_again(small_store, tmp_path, monkeypatch):
    def job(name):
        model = distgp.pretrain(small_store, out=tmp_path / f"model-{name}", steps=2, structure=4, workers=1)
        distgp.tune(small_store, model=model, shots=2, tasks=1, out=tmp_path / name, workers=1)
        return distgp.predict(tmp_path / name, workers=1)

    expected = job("calm")
    done = threading.Event()
    removed = []

    def clear():
        while not done.wait(0.005):
            removed.append(distgp.cache()["bytes"] - distgp.cache(clear=True)["bytes"])

    thread = threading.Thread(target=clear)
    thread.start()
    try:
        found = job("cleared")
    finally:
        done.set()
        thread.join()
    pd.testing.assert_frame_equal(found, expected)
    assert sum(size > 0 for size in removed) > 10
    monkeypatch.setenv("DISTGP_CACHE_LIMIT", "1kB")
    pd.testing.assert_frame_equal(job("cramped"), expected)


def test_entries_are_built_and_removed_while_their_folders_are_cleared():
    def work():
        for number in range(400):
            assert cache.cached_array("0" * 32, f"n{number}", (1,), np.uint8, lambda: [np.ones(1)]) == 1
            cache.remove("0" * 32, f"n{number}")

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        while not job.done():
            distgp.cache(clear=True)
        job.result()


def test_arrays_of_other_code_are_not_reused_but_are_counted_and_cleared(tmp_path):
    package = shutil.copytree(Path(distgp.__file__).parent, tmp_path / "distgp", ignore=shutil.ignore_patterns("*.pyc"))

    def cached(value):
        code = f"from distgp.store.cache import *; print(cached_array('0' * 32, 'a', (1,), int, lambda: [{value}])[0])"
        return int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))

    assert [cached(1), cached(2)] == [1, 1]
    with (package / "nn/features.py").open("a") as file:
        file.write("# another formula\n")
    assert cached(3) == 3
    assert [store["entries"] for store in distgp.cache()["stores"]] == [2]
    distgp.cache(clear=True)
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("silently", [False, True])
def test_one_changed_byte_is_noticed_though_the_file_keeps_its_time(silently, monkeypatch):
    ask("a")
    (file,) = cache.cache_root().rglob("*.npy")
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(10_000)
        stream.write(b"\7")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    if silently:  # as a failing disk does it, since the last check
        checked = file.stat().st_ctime + 1
        os.utime(file.with_name(cache.CHECKSUMS), (checked, checked))
        monkeypatch.setattr(cache.time, "time", lambda: checked + cache.TRUSTED_SECONDS)
    assert (ask("a") == 1).all()


def test_sparse_features_stay_sparse_and_give_the_same_answers(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x = scipy.sparse.random(300, 1000, 0.01, "lil", np.float32, rng)
    x[:2] = 1
    edges = pd.DataFrame({"src": range(300), "dst": np.roll(range(300), 1)})
    scipy.sparse.save_npz(tmp_path / "x.npz", x.tocsr())
    store = distgp.shard(edges=edges, features=tmp_path / "x.npz", out=tmp_path / "store", parts=2, workers=1)

    def embeddings(name):
        monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / f"cache-{name}"))
        model = distgp.pretrain(store, out=tmp_path / name, method="dgi", svd="off", hidden=8, steps=2, workers=1)
        table = distgp.embed(store, model=model, workers=1)
        return table, sum(file.stat().st_size for file in cache.cache_root().glob("*/nodes-x-*/*"))

    found, size = embeddings("sparse")
    data = distgp.to_pyg(store)
    torch.testing.assert_close(data.x, torch.tensor(x.toarray())[data.id])
    monkeypatch.setattr("distgp.store.decode.SPARSE_WIDTH", 1000)
    expected, dense_size = embeddings("dense")
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)
    assert size < dense_size / 20
