"""Two workers against two independent one-worker runs side by side, in steady state, by the wall clock.

It needs two idle cores. Start-up is left out: pretrain and meta are timed by their own metrics.jsonl after the first
third of the run, and tune by the times at which its chunks were written. The independent runs have different seeds, or
each would find the other's rows in the processor's cache, and no Ray instance is up beside them.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import harness

import distgp


def steps_per_second(out: Path) -> float:
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return statistics.harmonic_mean([line["steps_per_second"] for line in lines[len(lines) // 3 :]])


def chunks_per_second(out: Path) -> float:
    times = sorted(file.stat().st_mtime for file in out.glob("chunks/*/chunk.json"))[4:]
    return (len(times) - 1) / (times[-1] - times[0])


def compare(verb: str, store: str, settings: dict, doubled: str, rate: Callable[[Path], float], rounds: int) -> None:
    """Two workers get twice as much of `doubled` as each independent run."""
    share = 1 if doubled == "tasks" else 2  # a step of the pair is worth two

    def together() -> float:
        with tempfile.TemporaryDirectory() as folder, harness.quietly():
            getattr(distgp, verb)(store, out=f"{folder}/out", workers=2, **settings | {doubled: 2 * settings[doubled]})
            return share * rate(Path(folder, "out"))

    def apart() -> float:
        flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        flags += ["--model", settings["model"]] if "model" in settings else []
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "distgp", verb, store, "--workers", "1", *flags, "--out"]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            runs = [subprocess.Popen([*command, f"{folder}/{n}", "--seed", n], **quiet) for n in "01"]
            assert not any([run.wait() for run in runs]), command  # noqa: C419 - wait for both
            return sum(rate(Path(folder, n)) for n in "01")

    rates = {"two workers": together, "two independent runs": apart}
    harness.compare(f"Two workers, {verb}", "chunks/s" if share == 1 else "steps/s", rates, rounds, warm=False)


def main() -> None:
    options = harness.arguments(__doc__)
    large = harness.store_of(options.work, options.dataset)
    cora = harness.store_of(options.work, "planetoid:Cora", root=options.data)
    with tempfile.TemporaryDirectory() as folder:
        with harness.quietly():
            model = distgp.pretrain(cora, out=f"{folder}/model", steps=20, workers=1)
        training = {"method": "dgi", "encoder": "sage", "svd": "off", "steps": 60, "batch_size": 512}
        tuning = {"model": model, "method": "graphprompt", "shots": 5, "tasks": 2000}
        for verb, *case in (
            ("pretrain", large, training, "batch_size", steps_per_second),
            ("tune", cora, tuning, "tasks", chunks_per_second),
            ("meta", cora, {"model": model, "steps": 24, "episodes": 12}, "episodes", steps_per_second),
        ):
            if options.only in f"Two workers, {verb}":
                compare(verb, *case, options.rounds)


if __name__ == "__main__":
    main()
