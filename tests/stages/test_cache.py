"""What the host cache holds, its limit, and emptying it under a running job."""

import os
import threading

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.cli import main
from distgp.errors import InputError
from distgp.store import cache

MEGABYTE = 10**6


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))


def test_it_names_each_store_and_clear_leaves_other_files(small_store, small_model, tmp_path, capsys):
    distgp.embed(small_store, model=small_model)
    (listed,) = distgp.cache()["stores"]
    sizes = [file.stat().st_size for file in (tmp_path / "cache").glob("*/*/*/*")]
    assert (listed["store"], listed["bytes"]) == (small_store, sum(sizes))
    with pytest.raises(SystemExit):
        main(["cache"])
    assert small_store in capsys.readouterr().out
    (tmp_path / "cache/v1/mine.txt").touch()
    assert distgp.cache(clear=True)["bytes"] == 0
    assert [file.name for file in (tmp_path / "cache").rglob("*")] == ["v1", "mine.txt"]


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
