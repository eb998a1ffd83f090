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
            {"Job": "`pretrain` on arxiv"} | _cost("pretrain", arxiv),
            {"Job": assays} | _cost("tune", toxcast, "--model", model, "--labels", work / "ToxCast/labels.parquet"),
        ]
    )


def _cost(*arguments: object) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        command = [sys.executable, "-m", "distgp", *map(str, arguments), "--workers", "1", "--out", str(out)]
        environment = os.environ | {"DISTGP_CACHE": str(Path(folder, "cache"))}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    return {
        "CPU seconds": round(usage.ru_utime + usage.ru_stime),
        "Peak memory, MB": round(usage.ru_maxrss * 1024 / 1e6),
        "Output, MB": round(size / 1e6),
    }
