"""`python jobs/benchmarks` runs every speed comparison, each in a process of its own, and passes its flags on."""

import subprocess
import sys
from pathlib import Path

for name in ("pretrain", "inference", "tuning", "workers", "gpu"):
    subprocess.run([sys.executable, str(Path(__file__).with_name(f"{name}.py")), *sys.argv[1:]], check=True)
