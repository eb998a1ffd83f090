import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from distgp.errors import InputError
from distgp.settings import ShardSettings
from tests.ingest.helpers import features, run_shard, shard_files

KILLED_AT_THE_THIRD_PART = """
import os, signal, sys
from distgp.ingest import builder
import distgp

gather, calls = builder.gather_nodes, []
def gather_or_die(*arguments):
    calls.append(1)
    return gather(*arguments) if len(calls) < 3 else os.kill(os.getpid(), signal.SIGKILL)
builder.gather_nodes = gather_or_die
distgp.shard(edges=sys.argv[1], out=sys.argv[2], parts=4, workers=1)
"""


@pytest.fixture
def edges(tmp_path):
    """Five files of edges with string ids."""
    (tmp_path / "edges").mkdir()
    for index, ends in enumerate(np.random.default_rng(0).integers(300, size=(5, 400, 2))):
        pd.DataFrame(ends, columns=["src", "dst"]).map("n{}".format).to_csv(
            tmp_path / f"edges/{index}.csv", index=False
        )
    return tmp_path / "edges"


def test_two_workers_write_the_store_that_one_does(tmp_path, edges, ray_executor):
    nodes = pd.DataFrame({"id": [f"n{n}" for n in range(300)], "a": np.arange(300) / 7, "label": np.arange(300) % 3})
    for settings in ({"edges": edges, "nodes": nodes, "hold_out": 0.1}, {"dataset": "synthetic:small"}):
        one = run_shard(tmp_path, **settings, parts=3)
        assert run_shard(tmp_path, **settings, parts=3, workers=2, memory="200MB").manifest == one.manifest
    with pytest.raises(InputError, match=r'\.csv line \d+, column "...": node "n0" is not in the nodes table'):
        run_shard(tmp_path, edges=edges, nodes=nodes[1:], workers=2, out=tmp_path / "bad")
    assert not (tmp_path / "bad").exists()


def test_a_killed_run_keeps_its_finished_parts(tmp_path, edges):
    out = tmp_path / "killed"
    assert subprocess.run([sys.executable, "-c", KILLED_AT_THE_THIRD_PART, edges, out]).returncode == -signal.SIGKILL
    assert not (out / "manifest.json").exists()
    finished = {path: path.stat().st_mtime_ns for path in out.glob("*/part-*")}
    assert len(finished) == 4
    with pytest.raises(InputError, match="parts was 4, now 3"):
        run_shard(tmp_path, edges=edges, out=out, parts=3)
    before = (edges / "0.csv").stat()
    os.utime(edges / "0.csv", ns=(0, 0))
    with pytest.raises(InputError, match="other settings or data"):
        run_shard(tmp_path, edges=edges, out=out, parts=4)
    os.utime(edges / "0.csv", ns=(before.st_atime_ns, before.st_mtime_ns))

    store = run_shard(tmp_path, edges=edges, out=out, parts=4, memory="500MB")
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert store.manifest == run_shard(tmp_path, edges=edges, parts=4).manifest
    assert set(store.location.files()) == {*store.manifest.files, "manifest.json"}


def test_a_store_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path, capsys):
    out = tmp_path / "store"
    first = shard_files(tmp_path, edges="src,dst\n1,2\n2,1\n", out=out)
    printed = capsys.readouterr().err
    assert all(line in printed for line in ('src = "src"; dst = "dst"', "Merged 1 of 2", "2 nodes, 2 edges"))
    with pytest.raises(InputError, match="--overwrite"):
        run_shard(tmp_path, dataset="synthetic:small", out=out)
    with pytest.raises(InputError, match="the weight is -1"):
        shard_files(tmp_path, edges="src,dst,weight\n1,2,-1\n", out=out, overwrite=True)
    assert type(first).open(out).manifest == first.manifest
    assert run_shard(tmp_path, dataset="synthetic:small", out=out, overwrite=True).manifest.nodes == 3000


def test_float16(tmp_path):
    full, half = (features(run_shard(tmp_path, dataset="synthetic:small", dtype=d)) for d in ("float32", "float16"))
    assert half.dtype == np.float16
    np.testing.assert_array_equal(half, full.astype(np.float16))


def test_metis_refuses_a_graph_beyond_the_memory(tmp_path):
    graph = "synthetic:reddit,nodes=50000,edges=1500000,features=0"
    with pytest.raises(InputError, match="METIS holds the whole graph"):
        run_shard(tmp_path, dataset=graph, parts=2, partitioner="metis", memory="128MB")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give the graph as --edges"),
        ({"dataset": "reddit", "edges": "e.csv"}, "cannot be combined"),
        ({"edges": "e.csv", "root": "data"}, "--root goes with --dataset"),
        ({"edges": "e.csv", "memory": "2"}, "with a unit"),
        ({"edges": "e.csv", "hold_out": "10"}, "between 0 and 1"),
        ({"edges": "e.csv", "kinds": "user,user"}, "two different names"),
        ({"edges": "e.csv", "encoding": "klingon"}, "unknown --encoding"),
        ({"edges": "http://127.0.0.1/e.csv"}, "Download the edges file first"),
        ({"dataset": "synthetic:small", "label": "y"}, "--label does not apply"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run_shard(tmp_path, **settings)


def test_hold_out_is_a_fraction_or_files():
    values = [
        ShardSettings(out="s", edges="e", hold_out=value).hold_out for value in ("0.1", 0.1, "a.txt,b.txt", ["a.txt"])
    ]
    assert values == [0.1, 0.1, ["a.txt", "b.txt"], ["a.txt"]]
