"""One Cora task at All in One's paper preset: this checkout against an earlier commit, by the CPU time of `tune`.

python jobs/benchmarks/all_in_one_paper.py --root DATA [--commit 86c3838] [--rounds 3]

Both tune on the same store and model, and score all other nodes. Each round is a new process, warmed by a short run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import ENVIRONMENT, compare

CHECKOUT = Path(__file__).resolve().parents[2]
PREPARE = """
import sys, distgp
distgp.shard(dataset="planetoid:Cora", root=sys.argv[1], out="store", workers=1)
distgp.pretrain("store", out="model", method="graphcl", preset="paper", steps=200, workers=1)
"""
TIME = """
import sys, time, distgp
settings = dict(model="model", method="all-in-one", preset="paper", tasks=1, workers=1, overwrite=True)
distgp.tune("store", out=sys.argv[2], shots=1, steps=2, **settings)
began = time.process_time()
scores = distgp.tune("store", out=sys.argv[2], shots=int(sys.argv[1]), **settings)
print(time.process_time() - began, scores.accuracy[0])
"""


def run(source: Path, work: Path, program: str, *arguments: object) -> str:
    """The program's output, with distgp imported from `source`."""
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(source), "DISTGP_CACHE": str(work / "cache")}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, cwd=work, env=environment, check=True, capture_output=True, text=True).stdout


def tasks_a_minute(source: Path, work: Path, shots: int) -> float:
    seconds, accuracy = map(float, run(source, work, TIME, shots, f"prompts-{source.name}").split()[-2:])
    print(f"  {source.name}: {seconds:.2f} s, accuracy {accuracy:.1%}", flush=True)
    return 60 / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--commit", default="86c3838")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        earlier = work / "earlier"
        archive = subprocess.check_output(["git", "archive", "--prefix=earlier/", given.commit, "distgp"], cwd=CHECKOUT)
        subprocess.run(["tar", "-x"], input=archive, cwd=work, check=True)
        run(earlier, work, PREPARE, given.root.resolve())
        for shots in (5, 100):
            sources = {"this checkout": CHECKOUT, given.commit: earlier}
            rates = {name: partial(tasks_a_minute, source, work, shots) for name, source in sources.items()}
            compare(f"{shots} labels a class", "tasks/min", rates, given.rounds, warm=False)


if __name__ == "__main__":
    main()
