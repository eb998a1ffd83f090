"""`python jobs/benchmarks` runs every speed comparison, each in a process of its own, and passes its flags on."""

import subprocess
import sys
from pathlib import Path

import harness
import torch

folder = Path(__file__).parent
options = harness.arguments(__doc__, pinned=False)
if options.only in "The stand-in's counts" and not torch.cuda.is_available():
    costs = ["--standin", "-m", "standin", "tests/standin/test_costs.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *costs], cwd=folder.parent.parent, check=True)
names = "job pretrain methods inference tuning workers passes batches reading embedding tables daily served release"
names += " many_tasks gpu billion"
for name in names.split():
    subprocess.run([sys.executable, str(folder / f"{name}.py"), *sys.argv[1:]], check=True)
