"""Reading tables: its speed in each format, its growth at ten times the size, and input past a limit.

Each command is a process of its own. Its cost is its CPU time and its peak of resident memory, start-up included.
"""

import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from harness import cost

#: Under `--tiny` every input is this many times smaller.
SHRINK = harness.sized(1, 100)
RING = "src,dst\n0,1\n1,2\n2,0\n"
SHARD = "shard --edges edges.csv --out store"
FLOOR = "tune store --method floor --labels labels.csv --out prompts"


def random_edges(count: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(0).integers(count // 20, size=(count, 2)), columns=["src", "dst"])


def each_format(folder: Path, rounds: int) -> None:
    count = 5_000_000 // SHRINK
    edges = random_edges(count)
    names = '"né ' + edges.astype(str).src + '", "né ' + edges.astype(str).dst + '"\n'
    forms = {
        "CSV": edges.to_csv(index=False).encode(),
        "gzip": gzip.compress(edges.to_csv(index=False, sep="\t").encode(), 1),
        "aligned columns": edges.to_csv(index=False).replace(",", "   ").encode(),
        "quoted names with padding": names.str.cat().encode(),
        "Parquet": edges.to_parquet(),
    }
    for form, content in list(forms.items())[: harness.sized(None, 1)]:
        (folder / "edges.csv").write_bytes(content)
        rates = {"distgp": lambda: count / cost(folder, SHARD)[0]}
        harness.compare(f"Reading {form}", "rows/s", rates, rounds, warm=False)


def many_edges(folder: Path, scale: int) -> str:
    random_edges(2_000_000 * scale // SHRINK).to_csv(folder / "edges.csv", index=False)
    return SHARD


def many_columns(folder: Path, scale: int) -> str:
    (folder / "edges.csv").write_text(RING)
    pd.DataFrame(np.random.default_rng(0).random((100, 2000 * scale // SHRINK))).add_prefix("f").to_csv(
        folder / "x.csv", index=False
    )
    return f"shard --features x.csv {SHARD.removeprefix('shard')}"


def many_files(folder: Path, scale: int) -> str:
    (folder / "parts").mkdir(exist_ok=True)
    for number in range(100 * scale // SHRINK):
        random_edges(1000).to_csv(folder / f"parts/{number}.csv", index=False)
    return "shard --edges parts --out store"


def many_tasks(folder: Path, scale: int) -> str:
    cost(folder, "shard --dataset synthetic:small --out store")
    labels = pd.DataFrame(np.random.default_rng(0).integers(2, size=(40, 500 * scale // SHRINK))).add_prefix("t")
    labels.to_csv(folder / "labels.csv", index_label="id")
    return FLOOR


def growth(folder: Path) -> None:
    print("\nReading at ten times the size")
    jobs: dict[str, Callable[[Path, int], str]] = {
        "2 million edges": many_edges,
        "2,000 feature columns": many_columns,
        "100 files": many_files,
        "500 label columns, in tune": many_tasks,
    }
    for name, write in list(jobs.items())[: harness.sized(None, 2)]:
        small, large = (np.array(cost(folder, write(folder, scale))) for scale in (1, 10))
        time, memory = large / small
        print(
            f"  {name:<30}{small[0]:6.1f} s, {small[1]:.2f} GB; then {time:.1f}x the time and {memory:.1f}x the memory"
        )


def past_the_limits(folder: Path) -> None:
    print("\nReading past a limit")

    def endless(start: str, piece: str) -> bytes:
        """Ten gigabytes, compressed."""
        return gzip.compress(start.encode()) + gzip.compress((piece * (10**7 // len(piece))).encode()) * 1000

    (folder / "edges.csv").write_text(RING)
    classes = "".join(f"{n},c{n}\n" for n in range(100_000))
    for name, file, content, line in (
        ("a row", "long", endless("", "1"), "shard --edges long --out store"),
        ("columns", "wide", endless("", "1," * 200_000 + "\n"), "shard --edges wide --out store"),
        ("classes", "y", endless("id,label\n", classes), "shard --edges edges.csv --labels y --out store"),
        ("a JSON map", "x.json", endless('{"0": [', "1,"), "shard --edges edges.csv --features x.json --out store"),
        ("labels, in tune", "labels.csv", endless("id,label\n", "1,a\n"), FLOOR),
    ):
        if line == FLOOR:
            cost(folder, SHARD)
        (folder / file).write_bytes(content)
        seconds, gigabytes = cost(folder, line, status=2)
        print(f"  {name:<30}{seconds:6.1f} s, {gigabytes:.2f} GB", flush=True)


def main() -> None:
    options = harness.arguments(__doc__, pinned=False)
    for title, run in (
        ("Reading each format", lambda folder: each_format(folder, min(options.rounds, 3))),
        ("Reading at ten times the size", growth),
        ("Reading past a limit", past_the_limits),
    ):
        if options.only in title:
            with tempfile.TemporaryDirectory() as folder:
                run(Path(folder))


if __name__ == "__main__":
    main()
