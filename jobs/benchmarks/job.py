"""The default job from end to end, against the latest release and against a script, in CPU seconds on one thread.

Each command is a process of its own, and its cost includes its start. The graph's communities are faint, so that a
loss of accuracy would show.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import daily
import harness
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import distgp
from distgp.tuning.chunks import Scorer

TASKS, SHOTS = harness.sized((100, 5), (2, 5))
FEW_ITEMS = 200
JOB = {
    "pretrain": "pretrain store --out model",
    "tune": f"tune store --model model --shots {SHOTS} --tasks {TASKS} --out prompts",
    "predict": "predict prompts --out answers.parquet",
}
FEW = "predict prompts --items few.csv --out few.parquet"
APPEND = "shard --edges edges.parquet --nodes nodes.parquet --out store --append"
#: This answers as a server does, and prints its private memory. After a line of input it refreshes, and does so again.
SERVER = """
import distgp, psutil
predictor = distgp.Predictor("prompts")
for wait in (input, str):
    predictor.refresh()
    predictor.predict("labels.csv")
    memory = psutil.Process().memory_info()
    print((memory.rss - memory.shared) / 1e6, flush=True)
    wait()
"""


def whole_job(folder: Path, dataset: str, source: Path) -> dict[str, float]:
    """Run the job with the package in `source`, from an empty cache."""
    folder.mkdir()
    harness.cost(folder, f"shard --dataset {dataset} --out store", source)
    found = {verb: harness.cost(folder, line, source)[0] for verb, line in JOB.items()}
    found["all three"] = sum(found.values())
    ids = pd.read_parquet(folder / "store/nodes", columns=["id"])
    ids.sample(FEW_ITEMS, random_state=0).to_csv(folder / "few.csv", index=False)
    shutil.rmtree(folder / "cache")
    found[f"{FEW_ITEMS} items, empty cache"] = harness.cost(folder, FEW, source)[0]
    return found | {"accuracy, %": 100 * pd.read_parquet(folder / "prompts/scores.parquet").accuracy.mean()}


def plain_job(folder: Path) -> dict[str, float]:
    """Run plain_job.py on the store in `folder`."""
    command = [
        sys.executable,
        Path(__file__).with_name("plain_job.py"),
        "store",
        str(TASKS),
        str(SHOTS),
        "plain.parquet",
    ]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    accuracy = float(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"all three": seconds, "accuracy, %": 100 * accuracy}


def share_of_references(folder: Path) -> float:
    """Return the share of `tune`, without its start, that goes into fitting and scoring the floor and the baseline."""
    spent, score = [], Scorer._fit_and_score

    def timed(*arguments: object) -> object:
        start = time.process_time()
        result = score(*arguments)
        spent.append(time.process_time() - start)
        return result

    settings = {"model": folder / "model", "out": folder / "again", "shots": SHOTS, "tasks": TASKS, "workers": 1}
    with mock.patch.object(Scorer, "_fit_and_score", timed):
        seconds = daily.cpu_seconds(lambda: distgp.tune(folder / "store", **settings))
    return sum(spent) / seconds


def after_an_append(folder: Path, store: Path) -> dict[str, float]:
    """Pretrain and tune without 1% of the nodes. Then append them, and ask about some of them."""
    folder.mkdir()
    with harness.quietly():
        nodes, edges, classes = daily.as_tables(str(store))
        earlier, later, is_new = daily.divide(nodes, edges, daily.APPENDED_SHARE)
        distgp.shard(**earlier, out=folder / "store", workers=1)
    pq.write_table(later["nodes"], folder / "nodes.parquet")
    later["edges"].to_parquet(folder / "edges.parquet", index=False)
    labelled = pd.DataFrame({"id": np.flatnonzero(~is_new), "label": classes[~is_new]})
    labelled.groupby("label").sample(SHOTS, random_state=0).to_csv(folder / "labels.csv", index=False)
    pd.DataFrame({"id": np.flatnonzero(is_new)[:FEW_ITEMS]}).to_csv(folder / "few.csv", index=False)
    found = {"pretrain": harness.cost(folder, JOB["pretrain"])[0]}
    harness.cost(folder, "tune store --model model --labels labels.csv --out prompts")
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=folder, stdin=PIPE, stdout=PIPE, text=True) as server:
        found["a server's private MB before"] = float(server.stdout.readline())
        found["append"] = harness.cost(folder, APPEND)[0]
        found["first answer"] = harness.cost(folder, FEW)[0]
        found["a server's private MB after"] = float(server.communicate("\n")[0])
    answers = pd.read_parquet(folder / "few.parquet")
    return found | {"accuracy on new nodes, %": 100 * (answers.label == classes[answers.id]).mean()}


def measure(folder: Path, options: argparse.Namespace) -> None:
    dataset = f"{options.dataset},homophily=0.17"
    harness.check_out(options.commit, folder / "source")
    found = {"distgp": whole_job(folder / "now", dataset, harness.CHECKOUT)}
    found[options.commit] = whole_job(folder / "before", dataset, folder / "source")
    found["script"] = plain_job(folder / "now")
    table = pd.DataFrame(found)
    ratios = table.iloc[:-1, 1:].div(table.distgp.iloc[:-1], axis=0).add_suffix(" / distgp")
    print(f"\nThe default job on {dataset}, with {TASKS} tasks\n{table.join(ratios).round(2).to_string(na_rep='')}")
    print(f"The floor and the baseline take {share_of_references(folder / 'now'):.0%} of tune.", flush=True)
    appended = after_an_append(folder / "appended", folder / "now/store")
    share = (appended["append"] + appended["first answer"]) / appended["pretrain"]
    print(f"\nAppending 1% and answering takes {share:.0%} of pretraining\n{pd.Series(appended).round(1).to_string()}")


def main() -> None:
    options = harness.arguments(__doc__)
    if options.only in "The default job":
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DISTGP_CACHE"] = f"{scratch}/cache"
            measure(Path(scratch), options)


if __name__ == "__main__":
    main()
