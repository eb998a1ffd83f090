"""Each verb's CPU time and memory, over those of an earlier commit. By default that is the latest release.

Each command is a process of its own, and its cost includes its start.
"""

import tempfile
from pathlib import Path

import harness
import numpy as np
import pandas as pd

NODES = harness.sized(50_000, 500)
COMMANDS = (
    "shard --edges ../edges.csv --out listed",
    f"shard --dataset synthetic:small,nodes={NODES},edges={20 * NODES},features=64 --out store",
    "pretrain store --out model",
    "tune store --model model --shots 5 --tasks 20 --out prompts",
    "predict prompts --out answers.parquet",
    "predict prompts --top 10 --out top.parquet",
)[: harness.sized(None, 2)]


def main() -> None:
    options = harness.arguments(__doc__)
    if options.only not in "Against the release":
        return
    found: dict[tuple[str, str], list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        harness.check_out(options.commit, folder / "before")
        edges = np.random.default_rng(0).integers(2 * NODES, size=(40 * NODES, 2))
        pd.DataFrame(edges, columns=["src", "dst"]).to_csv(folder / "edges.csv", index=False)
        for number in range(options.rounds + harness.sized(1, 0)):  # The first round compiles, and is not counted.
            for name, source in {"now": harness.CHECKOUT, "before": folder / "before"}.items():
                own = folder / f"{name}-{number}"
                own.mkdir()
                for line in COMMANDS:
                    found.setdefault((line, name), []).append(harness.cost(own, line, source))
    print(f"\nCPU time and memory, over those of {options.commit}")
    for line in COMMANDS:
        ratios = np.divide(found[line, "now"], found[line, "before"])[-options.rounds :]
        seconds, gigabytes = np.median(ratios, axis=0)
        print(f"  {line.split()[0]:<10}{line.split()[-1]:<34}{seconds:>6.2f}x {gigabytes:>6.2f}x", flush=True)


if __name__ == "__main__":
    main()
