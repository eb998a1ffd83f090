"""`python -m tests.io.killing FOLDER VERB...` kills each verb before many of its changes to files, and repeats it.

It runs apart from pytest, whose threads could not be forked.
"""

import itertools
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

import distgp
from distgp.cli import main
from distgp.ingest.append.segment import MAX_SEGMENTS
from distgp.io.location import Location
from distgp.store.cache import cache_root
from distgp.store.reader import Store

TRAINING = "--hidden 4 --fanout 2 --steps 2 --batch-size 4 --set structure=4"
COMMANDS = {
    "shard": "shard --edges ../edges.csv --nodes ../nodes.csv --parts 2 --out out",
    "pretrain": f"pretrain ../store {TRAINING} --out out",
    "meta": "meta ../store --model ../model --method auto --labels ../labels.csv --out out",
    "tune": "tune ../store --model ../model --method linear --set steps=2 --labels ../labels.csv --out out",
    "predict": "predict ../prompts --out out.csv",
    "embed": "embed ../store --model ../model --out out.parquet",
    "suggest": "suggest ../store --model ../model --count 3 --out out.csv",
    "report": "report ../store --out out.html",
    "run": "run ../job.yaml --out out",
}
#: These change a result, each with the one that it starts from.
AMENDMENTS = {
    "append": ("shard --edges ../day-1.csv --nodes ../new-nodes.csv --out out --append", "store"),
    "merge": ("shard --edges ../day-2.csv --out out --append", "grown"),
    "update": ("tune ../store --labels ../more-labels.csv --out out --update", "prompts"),
}
JOB = "shard: {edges: edges.csv, nodes: nodes.csv}\ntune: {method: floor, labels: labels.csv}\npredict: {}\n"
#: Every one of the first and of the last changes is tried, and so many between them.
FIRST, BETWEEN, LAST = 4, 5, 14


def command(line):
    try:
        main(line.split() + ["--workers", "1"] * (not line.startswith("report")))
    except SystemExit as ended:
        return ended.code


def prepare():
    nodes = np.arange(24)
    pd.DataFrame({"src": nodes, "dst": (nodes + 2) % 24}).to_csv("edges.csv", index=False)
    pd.DataFrame({"id": nodes, "a": np.sin(nodes), "b": nodes % 2}).to_csv("nodes.csv", index=False)
    pd.DataFrame({"id": nodes, "odd": nodes % 2, "low": nodes < 9}).to_csv("labels.csv", index=False)
    Path("job.yaml").write_text(JOB)
    for verb, out in (("shard", "store"), ("pretrain", "model"), ("tune", "prompts")):
        assert command(COMMANDS[verb].replace("../", "").replace("--out out", f"--out {out}")) == 0
    pd.DataFrame({"src": [24, 25, 0], "dst": [0, 24, 5]}).to_csv("day-1.csv", index=False)
    pd.DataFrame({"src": [1, 2], "dst": [8, 9]}).to_csv("day-2.csv", index=False)
    pd.DataFrame({"id": [24, 25], "a": 0.5, "b": 1}).to_csv("new-nodes.csv", index=False)
    pd.DataFrame({"id": [0, 1, 2, 3], "odd": 1, "even": [1, 0, 1, 0]}).to_csv("more-labels.csv", index=False)
    shutil.copytree("store", "grown")
    for node in range(MAX_SEGMENTS):
        distgp.shard(edges=pd.DataFrame({"src": [node], "dst": [node + 3]}), out="grown", append=True, workers=1)


def watch_changes(before_change):
    """Folders are deleted file by file, as the system does it."""

    def watched(change):
        def call(*arguments):
            if not str(arguments[0]).startswith(str(cache_root())):
                before_change()
            return change(*arguments)

        return call

    delete = Location.delete

    def delete_by_file(place):
        for name in place.files() if place.is_folder() else ():
            watched(delete)(place / name)
        if place.exists():
            watched(delete)(place)

    Location.delete = delete_by_file
    Location._move_to = watched(Location._move_to)
    os.rename = watched(os.rename)


def forked(line, fatal):
    """Run until change number `fatal`. Returns the number of changes that were made."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        numbers = itertools.count()
        watch_changes(
            lambda: os.kill(os.getpid(), signal.SIGKILL) if next(numbers) == fatal else os.write(writing, b".")
        )
        os._exit(command(line))
    os.close(writing)
    with open(reading, "rb") as pipe:
        changes = len(pipe.read())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (0 if fatal is None else -signal.SIGKILL)
    return changes


def content(file):
    """Without what tells the time."""
    if file.suffix == ".parquet":
        return pd.read_parquet(file).to_csv()
    if file.suffix == ".safetensors":
        return {name: values.tobytes() for name, values in load_file(file).items()}
    return file.read_bytes() if file.suffix == ".csv" else file.is_dir() or file.stat().st_size > 0


def contents():
    return {str(file): content(file) for file in Path().rglob("*") if "tensorboard" not in file.parts}


def start_from(folder):
    os.chdir("..")
    shutil.rmtree("work")
    shutil.copytree(folder, "work")
    os.chdir("work")


def graph():
    store = Store.open("out")
    return [store.table(name, store.schema(name).names).to_pydict() for name in ("nodes", "edges")]


def answers():
    return distgp.predict("out", workers=1).to_csv()


def check_amendment(line, earlier):
    """At every point, readers get the earlier result or the later one."""
    read = graph if line.startswith("shard") else answers
    shutil.copytree(earlier, "earlier/out")
    os.chdir("work")
    start_from("earlier")
    before = read()
    changes = forked(line, None)
    after, expected = read(), contents()
    assert before != after
    for fatal in range(changes):
        start_from("earlier")
        forked(line, fatal)
        assert read() in (before, after), (line, fatal)
        assert command(line) == 0
        assert contents() == expected, (line, fatal, contents().keys() ^ expected.keys())
    os.chdir("..")


def check(line, start, expected):
    start_from(start)
    changes = forked(line, None)
    points = {*range(FIRST), *range(0, changes, changes // BETWEEN + 1), *range(changes - LAST, changes)}
    for fatal in sorted(points & set(range(changes))):
        start_from(start)
        forked(line, fatal)
        is_whole = fatal == changes - 1 and "--overwrite" not in line and not line.startswith("run")  # only unlocking
        assert command(line) == (2 if is_whole else 0), (line, fatal, changes)
        found = contents()
        assert found == expected, (
            line,
            fatal,
            [name for name in found | expected if found.get(name) != expected.get(name)],
        )


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    logging.getLogger("distgp").setLevel(logging.ERROR)
    prepare()
    for verb in sys.argv[2:]:
        for folder in ("work", "empty", "earlier"):
            shutil.rmtree(folder, ignore_errors=True)
            os.mkdir(folder)
        if verb in AMENDMENTS:
            check_amendment(*AMENDMENTS[verb])
            print(verb, "survives", flush=True)
            continue
        os.chdir("earlier")
        assert command(COMMANDS[verb] + " --seed 1" * (verb != "report")) == 0
        os.chdir("../work")
        assert command(COMMANDS[verb]) == 0
        expected = contents()
        check(COMMANDS[verb], "empty", expected)
        check(COMMANDS[verb] + " --overwrite", "earlier", expected)
        os.chdir("..")
        print(verb, "survives", flush=True)
