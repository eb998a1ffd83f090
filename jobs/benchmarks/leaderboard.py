"""The tables of docs/results-*.md: the defaults and the papers' methods, beside the floor and the baseline.

python jobs/benchmarks/leaderboard.py --root DATA [--write] [--part defaults|answers|...] [--only Cora MUTAG]
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
from board import answers_runs, published, text
from board.answers_costs import measure_answer_costs
from board.answers_markdown import answers_leaderboard
from board.costs import measure_costs
from board.jobs import SETS
from board.markdown import leaderboard
from board.methods_jobs import SETS_BY_JOB
from board.methods_markdown import methods_leaderboard
from board.methods_runs import MethodRun
from board.runs import Run, SetRun

DOCS = Path(__file__).parents[2] / "docs"
SETS_OF_PART = {
    "defaults": set(SETS),
    "published": set(published.SETS),
    "answers": {name for _, names in answers_runs.JOBS.values() for name in names},
    "methods": {name for names in SETS_BY_JOB.values() for name in names},
    "text": set(text.SETS),
}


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
    extent.add_argument("--only", nargs="+", choices=sorted({*SETS, *answers_runs.SETS, *text.SETS}), metavar="SET")
    extent.add_argument("--write", action="store_true", help="put the tables into docs/results-PART.md")
    parser.add_argument("--part", choices=list(SETS_OF_PART), help="default: all")
    parser.add_argument(
        "--tasks", type=int, help="in each row; default: 30, for the methods and text 20, for published 3"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="sets that are measured at once")
    parser.add_argument("--work", type=Path, help="keeps each set's results, so that a stopped run can go on")
    return parser.parse_args()


def measured(runs: Sequence[Run], given: argparse.Namespace) -> pd.DataFrame:
    """Each set in a process of its own."""
    files = [run.work / f"{run.job}, {run.name}, {run.tasks} tasks, seed {run.seed}.parquet" for run in runs]
    with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return pd.concat(pool.map(kept, files, [run.measure for run in runs]), ignore_index=True)


def defaults(given: argparse.Namespace, work: Path) -> str:
    names = [name for name in SETS if name in (given.only or SETS)]
    runs = [SetRun("defaults", name, given.root, work, given.tasks or 30, given.seed) for name in names]
    results = measured(runs, given)
    costs = None if given.only else kept(work / "costs.parquet", partial(measure_costs, given.root, work / "defaults"))
    return leaderboard(results, costs)


def beside_published(given: argparse.Namespace, work: Path) -> str:
    names = [name for name in published.SETS if name in (given.only or published.SETS)]
    runs = [published.PublishedRun("published", name, given.root, work, given.tasks or 3, given.seed) for name in names]
    return published.published_leaderboard(measured(runs, given))


def answers(given: argparse.Namespace, work: Path) -> str:
    runs = [
        run(job, name, given.root, work, given.tasks or 30, given.seed)
        for job, (run, names) in answers_runs.JOBS.items()
        for name in names
        if name in (given.only or names)
    ]
    results = measured(runs, given)
    costs = None if given.only else kept(work / "answer costs.parquet", partial(measure_answer_costs, work / "costs"))
    return answers_leaderboard(results, costs)


def methods(given: argparse.Namespace, work: Path) -> str:
    runs = [
        MethodRun(job, name, given.root, work, given.tasks or 20, given.seed)
        for job, names in SETS_BY_JOB.items()
        for name in names
        if name in (given.only or names)
    ]
    return methods_leaderboard(measured(runs, given))


def texts(given: argparse.Namespace, work: Path) -> str:
    """GFT's runs come second, because each needs the stores of all sets."""
    runs = (
        [
            text.TextRun(job, name, given.root, work, given.tasks or 20, given.seed)
            for name in names
            if name in (given.only or names)
        ]
        for job, names in {"names": text.SETS, "gft": text.GFT_SETS}.items()
    )
    return text.text_leaderboard(*(measured(own, given) if own else pd.DataFrame() for own in runs))


def write(part: str, tables: str) -> None:
    """Replace what stands between the part's two comments."""
    generated = re.compile(rf"(?<=<!-- {part} -->\n).*(?=<!-- end of {part} -->)", re.DOTALL)
    page = DOCS / f"results-{part}.md"
    page.write_text(generated.sub(lambda _: f"\n{tables}\n\n", page.read_text("utf-8")), "utf-8")


def main() -> None:
    given = arguments()
    with tempfile.TemporaryDirectory() as folder:
        work = given.work or Path(folder)
        work.mkdir(parents=True, exist_ok=True)
        os.environ |= {"OMP_NUM_THREADS": "1", "DISTGP_CACHE": str(Path(folder, "cache"))}
        for part, measure in zip(SETS_OF_PART, (defaults, beside_published, answers, methods, texts), strict=True):
            if given.part in (None, part) and (not given.only or set(given.only) & SETS_OF_PART[part]):
                tables = measure(given, work)
                print(tables)
                if given.write:
                    write(part, tables)


if __name__ == "__main__":
    main()
