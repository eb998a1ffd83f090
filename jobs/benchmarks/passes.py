"""Default pretraining on two workers against one thread, and what starting Ray costs, by the wall clock.

It needs two idle cores. Every run is a whole command, from an empty cache. The start-up is how much later two workers
take their first step than one process does, on a small graph.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import workers

DATASET = harness.sized("synthetic:reddit,nodes=600000,edges=60000000", "synthetic:small,nodes=4000,edges=1200000")


def pretrain(store: str, count: int, threads: int, *flags: str) -> tuple[float, float, str]:
    """Return the seconds until the first step and until the end, and what the command has said."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "distgp", "pretrain", store, "--out", f"{folder}/model", *flags]
        cores = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        environment = os.environ | cores | {"DISTGP_CACHE": f"{folder}/cache"}
        start = time.time()
        ended = subprocess.run([*command, "--workers", str(count)], env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return workers.progress(Path(folder, "model"))[0][0] - start, time.time() - start, ended.stderr


def main() -> None:
    options = harness.arguments(__doc__)
    if options.only not in "Passes on two workers":
        return
    small = harness.store_of(options.work, harness.TINY_GRAPH)
    alone, together = (pretrain(small, count, 1, "--steps", "3")[0] for count in (1, 2))
    start_up = together - alone
    print(f"\nThe first step comes after {alone:.1f} s in one process, and {start_up:.1f} s later on two workers.")
    store = harness.store_of(options.work, DATASET, parts=harness.sized(None, 2))
    one_thread, two_threads = (pretrain(store, 1, threads)[1] for threads in (1, 2))
    _, seconds, said = pretrain(store, 2, 1)
    print(f"Default pretraining of {DATASET}")
    for name, own in {
        "one thread": one_thread,
        "one process with two threads": two_threads,
        "two workers": seconds,
        "two workers, start-up apart": seconds - start_up,
    }.items():
        print(f"  {name:<32}{own:>8.1f} s {one_thread / own:>6.2f}x")
    exchanged = sum(float(size.replace(",", "")) for size in re.findall(r"exchanged ([\d,.]+) MB", said))
    print(f"The workers exchanged {exchanged:,.0f} MB.")


if __name__ == "__main__":
    main()
