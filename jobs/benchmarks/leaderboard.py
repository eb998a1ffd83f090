"""The few-shot leaderboard of docs/results.md: the defaults beside the floor and an untrained encoder.

python jobs/benchmarks/leaderboard.py --root DATA [--only Cora MUTAG] [--tasks 100] [--seed 0]
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import distgp

FACEBOOK = {"edges": "facebook_edges.csv", "nodes": "facebook_target.csv", "features": "facebook.json"}
NODES = {
    **{name: f"planetoid:{name}" for name in ("Cora", "CiteSeer", "PubMed")},
    **{name: f"amazon:{name}" for name in ("Photo", "Computers")},
    "Facebook": None,
    "Wisconsin": "webkb:Wisconsin",
}
GRAPHS = {name: f"tu:{name}" for name in ("MUTAG", "PROTEINS", "ENZYMES", "NCI1", "IMDB-BINARY")}
#: Further sets for `--only`.
OTHERS = {"Texas": "webkb:Texas", **{name: f"tu:{name}" for name in ("COX2", "BZR", "DD")}}
#: Propagation harms the floor on these, so they are held to the stronger floor without it. `auto` is not told.
UNPROPAGATED = ("Wisconsin", "Texas")
RUN = {"workers": 1, "overwrite": True}


def timed(stage: Callable[..., Any], *inputs: Any, **settings: Any) -> tuple[Any, float]:
    """The stage's result and its CPU seconds."""
    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        return stage(*inputs, **RUN, **settings), time.process_time() - start


def measure(name: str, root: Path, work: Path, tasks: int, seed: int) -> pd.DataFrame:
    """One row per number of shots and task; all columns of a row are scores on the same task."""
    source: dict[str, Any] = {"dataset": (NODES | GRAPHS | OTHERS)[name], "root": root}
    if name == "Facebook":
        source = {role: root / "csv/facebook" / file for role, file in FACEBOOK.items()} | {"label": "page_type"}
    store, _ = timed(distgp.shard, out=work / name, **source)
    model, seconds = timed(distgp.pretrain, store, out=work / f"{name}-model", seed=seed)
    untrained, _ = timed(distgp.pretrain, store, out=work / "untrained", seed=seed, steps=0)
    frames = []
    for shots in (1, 5):
        drawing = {"out": work / "prompts", "shots": shots, "tasks": tasks, "seed": seed}
        drawing |= {"ways": 4} if name == "Texas" else {}  # its fifth class has one node
        scores, _ = timed(distgp.tune, store, model=model, **drawing)
        floor = scores.floor_accuracy
        if name in UNPROPAGATED:
            floor = timed(distgp.tune, store, method="floor", propagation=0, **drawing)[0].accuracy
        columns = {
            "Default": scores.accuracy,
            "Floor": floor,
            "Untrained": timed(distgp.tune, store, model=untrained, **drawing)[0].accuracy,
            "Majority": scores.majority,
            "Calibration": scores.calibration_error,
        }
        frames.append(pd.DataFrame(columns).assign(data=name, shots=shots, task=range(tasks), seconds=seconds))
    return pd.concat(frames)


def interval(values: pd.Series, sign: str = "") -> str:
    return f"{100 * values.mean():{sign}.1f} ± {196 * values.sem():.1f}"


def table(results: pd.DataFrame) -> str:
    """Markdown. The mean's interval comes from averaging each task number over the datasets."""
    lines = [
        "| Data | Shots | Default | Floor | Untrained | Over floor | Over untrained | Majority | Calibration error |",
        "|---" * 9 + "|",
    ]
    for shots, rows in results.groupby("shots"):
        mean = rows.groupby("task").mean(numeric_only=True)
        for name, row in [*rows.groupby("data", sort=False), ("**Mean**", mean)]:
            scores = [interval(row[column]) for column in ("Default", "Floor", "Untrained")]
            gains = [interval(row.Default - row[column], "+") for column in ("Floor", "Untrained")]
            cells = [name, shots, *scores, *gains, f"{100 * row.Majority.mean():.1f}", f"{row.Calibration.mean():.3f}"]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def cost_ratio(work: Path, name: str) -> float:
    """What one more 5-shot task costs `auto`, over what it costs GraphPrompt. Scoring is cut to one item."""

    def seconds(method: str, tasks: int) -> float:
        settings = {"model": work / f"{name}-model", "out": work / "prompts", "shots": 5, "test_items": 1}
        return timed(distgp.tune, work / name, method=method, tasks=tasks, **settings)[1]

    def marginal(method: str) -> float:
        seconds(method, 1)  # fills the caches
        return seconds(method, 600) - seconds(method, 100)

    return marginal("auto") / marginal("graphprompt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    root = os.environ.get("DISTGP_DATA")
    parser.add_argument("--root", type=Path, default=root, required=not root, help="default: $DISTGP_DATA")
    parser.add_argument("--only", nargs="+", choices=[*NODES, *GRAPHS, *OTHERS], default=[*NODES, *GRAPHS])
    parser.add_argument("--tasks", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = pd.concat([measure(name, given.root, Path(folder), given.tasks, given.seed) for name in given.only])
        for group in (NODES, GRAPHS, OTHERS):
            if len(rows := results[results.data.isin(list(group))]):
                print(table(rows), end="\n\n", flush=True)
        seconds = results.groupby("data", sort=False).seconds.first()
        print("CPU seconds of pretraining:", ", ".join(f"{name} {value:.0f}" for name, value in seconds.items()))
        for name in ("Cora", "MUTAG"):
            if name in given.only:
                print(f"Cost of a task on {name}, auto over GraphPrompt: {cost_ratio(Path(folder), name):.1f}")


if __name__ == "__main__":
    main()
