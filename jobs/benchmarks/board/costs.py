"""What two large jobs cost, each as a command of its own with an empty cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from harness import quietly

import distgp
from board import tasks as tables
from board.sets import make_store

#: A child's peak memory starts at its parent's, so a small process in between runs the command and reports on it.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def measure_costs(root: Path, work: Path) -> pd.DataFrame:
    with quietly():
        arxiv = make_store("arxiv", root, work)
        toxcast = make_store("ToxCast", root, work)
        model = distgp.pretrain(toxcast, out=work / "ToxCast/costs-model", workers=1, overwrite=True)
    labels = tables.as_table(tables.stored_labels(toxcast))
    labels.to_parquet(work / "ToxCast/labels.parquet")
    assays = f"`tune` on all {labels.iloc[:, 1:].count().sum():,} labels of ToxCast's {labels.shape[1] - 1} assays"
    return pd.DataFrame(
        [
            {"Job": "`pretrain` on arxiv"} | cost("pretrain", arxiv),
            {"Job": assays} | cost("tune", toxcast, "--model", model, "--labels", work / "ToxCast/labels.parquet"),
        ]
    )


def cost(*arguments: object, out: Path | str = "out", empty_cache: bool = True) -> dict[str, int]:
    """Of a command with one worker. Its output is deleted, unless `out` is an absolute path."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, out)
        command = [sys.executable, "-m", "distgp", *map(str, arguments), "--workers", "1", "--out", str(out)]
        environment = os.environ | ({"DISTGP_CACHE": str(Path(folder, "cache"))} if empty_cache else {})
        measured = subprocess.run(
            [sys.executable, "-c", MEASURE, *command], env=environment, capture_output=True, check=True
        )
        seconds, kilobytes = map(float, measured.stdout.split())
        size = sum(file.stat().st_size for file in [out, *out.rglob("*")] if file.is_file())
    return {
        "CPU seconds": round(seconds),
        "Peak memory, MB": round(kilobytes * 1024 / 1e6),
        "Output, MB": round(size / 1e6),
    }
