"""What the speed benchmarks share: their stores, paired timing on one thread, and ratios with their spread."""

import argparse
import contextlib
import io
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

CHECKOUT = Path(__file__).parents[2]
#: One thread, and an allocator that keeps freed memory. distgp sets the second itself; here the peers get it too.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
}


#: With `--tiny` a benchmark only shows that it still runs, and its figures mean nothing.
TINY = "--tiny" in sys.argv
TINY_GRAPH = "synthetic:small,nodes=2000,edges=20000"
T = TypeVar("T")
#: What `show` has printed: the work, distgp's rate, the other contestant, and the ratio.
RATIOS: list[tuple[str, float, str, float]] = []


def sized(full: T, tiny: T) -> T:
    """Return the size at which a benchmark measures, or the one at which `--tiny` tries it."""
    return tiny if TINY else full


def arguments(description: str | None, pinned: bool = True) -> argparse.Namespace:
    """Parse the command line. A `pinned` benchmark first starts again under `ENVIRONMENT`."""
    if pinned and any(os.environ.get(name) != value for name, value in ENVIRONMENT.items()):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="where stores are kept between runs")
    parser.add_argument(
        "--rounds", type=int, default=sized(5, 1), help="timed rounds of each contestant, taken in turn"
    )
    parser.add_argument(
        "--dataset", default=sized("synthetic:reddit", TINY_GRAPH), help="a smaller generated graph makes a quick check"
    )
    parser.add_argument("--data", default=os.environ.get("DISTGP_DATA", "data"), help="the folder that holds Cora")
    parser.add_argument("--dgl-python", default=os.environ.get("DGL_PYTHON"), help="the python of DGL's environment")
    parser.add_argument("--only", default="", help="run only the comparisons whose title contains this")
    parser.add_argument(
        "--edges", type=int, default=sized(10**9, 50_000), help="of billion.py's larger graph; 0 leaves that out"
    )
    parser.add_argument("--commit", default=sized("d5b9b03", "HEAD"), help="what release.py compares with")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    return parser.parse_args()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def store_of(work: Path, dataset: str, **settings: object) -> str:
    import distgp

    folder = work / dataset.replace(":", "-")
    return str(folder) if (folder / "manifest.json").exists() else distgp.shard(dataset=dataset, out=folder, **settings)


def cost(folder: Path, line: str, source: Path = CHECKOUT, status: int = 0) -> tuple[float, float]:
    """CPU seconds and gigabytes."""
    shutil.rmtree(folder / line.split()[-1], ignore_errors=True)  # its output, unless it ends with a flag
    environment = os.environ | {"PYTHONPATH": str(source), "DISTGP_CACHE": f"{folder}/cache"}
    # A process inherits the peak of the one that starts it, so a small one stands between.
    measuring = (
        "import os, subprocess, sys; _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=2).pid, 0);"
        "print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)"
    )
    command = [sys.executable, "-c", measuring, sys.executable, "-m", "distgp", *line.split(), "--workers", "1"]
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    code, seconds, gigabytes = map(float, ended.stdout.split())
    assert code == status and (not status or "limit" in ended.stderr), ended.stderr
    return seconds, gigabytes


def check_out(commit: str, folder: Path) -> None:
    """The package as it was then."""
    archive = subprocess.run(["git", "archive", commit, "distgp"], cwd=CHECKOUT, capture_output=True, check=True)
    folder.mkdir()
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)


def timed(work: Callable[[], float], clock: Callable[[], float] = time.process_time) -> Callable[[], float]:
    """Turn a function that returns how many units it did into one that returns their rate."""

    def rate() -> float:
        start = clock()
        return work() / (clock() - start)

    return rate


def compare(title: str, unit: str, rates: Mapping[str, Callable[[], float]], rounds: int, warm: bool = True) -> None:
    """Run the contestants in turn, and `show` their rates."""
    for rate in rates.values() if warm else ():
        rate()
    found: dict[str, list[float]] = {name: [] for name in rates}
    for _ in range(rounds):
        for name, rate in rates.items():
            found[name].append(rate())
    show(title, unit, found)


def show(title: str, unit: str, found: Mapping[str, list[float]]) -> None:
    """Print each contestant's rate, and the ratios of distgp's to it, round by round. The first is always distgp's."""
    own = [name for number, name in enumerate(found) if number == 0 or name.startswith("distgp")]
    print(f"\n{title}")
    for name, theirs in found.items():
        print(f"  {name:<44}{statistics.median(theirs):>12,.1f} {unit}")
        for ours in own if name not in own else ():
            ratios = [a / b for a, b in zip(found[ours], theirs, strict=True)]
            spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"      {ours} against it: {spread}", flush=True)
            RATIOS.append(
                (f"{title}: {ours}, in {unit}", statistics.median(found[ours]), name, statistics.median(ratios))
            )
