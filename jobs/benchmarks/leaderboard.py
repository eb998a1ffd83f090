"""The leaderboard of docs/results.md: the defaults beside the floor, the baseline and an untrained encoder.

python jobs/benchmarks/leaderboard.py --root DATA [--write] [--only Cora MUTAG] [--tasks 30] [--seed 0]
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
from leaderboard_costs import measure_costs
from leaderboard_jobs import SETS
from leaderboard_markdown import leaderboard
from leaderboard_runs import SetRun

RESULTS = Path(__file__).parents[2] / "docs/results.md"
#: The part of that file which `--write` replaces.
GENERATED = re.compile(r"(?<=<!-- leaderboard -->\n).*(?=<!-- end of leaderboard -->)", re.DOTALL)


def kept(file: Path, measure: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    if not file.exists():
        measure().to_parquet(file)
        print(f"Measured {file.stem}.", file=sys.stderr, flush=True)
    return pd.read_parquet(file)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    root = os.environ.get("DISTGP_DATA")
    parser.add_argument("--root", type=Path, default=root, required=not root, help="default: $DISTGP_DATA")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--only", nargs="+", choices=SETS, metavar="SET")
    extent.add_argument("--write", action="store_true", help="put the tables into docs/results.md")
    parser.add_argument("--tasks", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="sets that are measured at once")
    parser.add_argument("--work", type=Path, help="keeps each set's results, so that a stopped run can go on")
    return parser.parse_args()


def main() -> None:
    given = arguments()
    with tempfile.TemporaryDirectory() as folder:
        work = given.work or Path(folder)
        work.mkdir(parents=True, exist_ok=True)
        os.environ |= {"OMP_NUM_THREADS": "1", "DISTGP_CACHE": str(Path(folder, "cache"))}
        runs = [SetRun(name, given.root, work, given.tasks, given.seed) for name in given.only or SETS]
        files = [work / f"{run.name}, {run.tasks} tasks, seed {run.seed}.parquet" for run in runs]
        with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            results = pd.concat(pool.map(kept, files, [run.measure for run in runs]), ignore_index=True)
        costs = None if given.only else kept(work / "costs.parquet", partial(measure_costs, given.root, work))
    tables = leaderboard(results, costs)
    print(tables)
    if given.write:
        RESULTS.write_text(GENERATED.sub(lambda _: f"\n{tables}\n\n", RESULTS.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
