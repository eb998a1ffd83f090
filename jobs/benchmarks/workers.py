"""Two workers against two independent one-worker runs side by side, in steady state, by the wall clock.

It needs two idle cores. A shared machine's speed drifts by more than the difference in question, so both sides are
started and warmed up, and then take turns of two seconds while the other's processes are suspended. Progress is read
from the times of a run's TensorBoard events or finished chunks. The independent runs have different seeds, or each
would find the other's rows in the processor's cache.
"""

import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import harness
import numpy as np
import psutil
from tensorboardX.proto.event_pb2 import Event

import distgp

TURN_SECONDS, TURNS_PER_ROUND = harness.sized((2, 5), (1, 1))
#: The steps or chunks that each run has done before timing starts.
WARM_UP = harness.sized(8, 2)


def progress(out: Path) -> list[tuple[float, int]]:
    """When each logged step or each chunk was done, and its number."""
    if chunks := sorted(file.stat().st_mtime for file in out.glob("chunks/*/chunk.json")):
        return [(at, number) for number, at in enumerate(chunks, 1)]
    records, found = b"".join(file.read_bytes() for file in out.glob("tensorboard/events*")), []
    while len(records) >= 8 and len(records) >= 16 + (size := struct.unpack_from("<Q", records)[0]):
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        found += [(event.wall_time, event.step)] if event.HasField("summary") else []
    return found


class Side:
    """Runs that are timed together."""

    def __init__(self) -> None:
        self.runs: dict[Path, subprocess.Popen] = {}
        #: The start and the end of each turn.
        self.turns: list[float] = []

    def processes(self) -> list[psutil.Process]:
        if any(run.poll() is not None for run in self.runs.values()):
            raise SystemExit(f"A run ended before it was timed:\n{next(iter(self.runs)).with_name('log').read_text()}")
        drivers = [psutil.Process(run.pid) for run in self.runs.values()]
        return [process for driver in drivers for process in (driver, *driver.children(recursive=True))]

    def warm_up(self) -> None:
        while self.processes() and min((progress(out) or [(0, 0)])[-1][1] for out in self.runs) < WARM_UP:
            time.sleep(0.5)
        send(self.processes(), signal.SIGSTOP)
        self.turns = [0, time.time()]

    def take_turn(self) -> None:
        send(processes := self.processes(), signal.SIGCONT)
        self.turns.append(time.time())
        time.sleep(TURN_SECONDS)
        self.turns.append(time.time())
        send(processes, signal.SIGSTOP)

    def rates(self, rounds: int) -> np.ndarray:
        """In each round, on a clock that stands still between turns."""
        clock = np.repeat(np.r_[0, np.cumsum(np.diff(self.turns)[::2])], 2)[1:-1]
        ends, done = clock[1 :: 2 * TURNS_PER_ROUND][: rounds + 1], 0
        for out in self.runs:
            times, numbers = zip(*progress(out), strict=True)
            done += np.interp(ends, np.interp(times, self.turns, clock), numbers)
        return np.diff(done) / np.diff(ends)


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def started(command: list[str], settings: dict, workers: int, runs: int) -> Iterator[Side]:
    """Once the runs are warm and suspended. They are interrupted at the end, so that Ray clears up after itself."""
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        side = Side()
        try:
            for seed in range(runs):
                own = ["--workers", str(workers), "--seed", str(seed), "--out", f"{folder}/{seed}"]
                arguments = [sys.executable, "-m", "distgp", *command, *flags, *own]
                side.runs[Path(own[-1])] = subprocess.Popen(arguments, stdout=log, stderr=log)
            side.warm_up()
            yield side
        finally:
            for run in (run for run in side.runs.values() if run.poll() is None):
                driver = psutil.Process(run.pid)
                send([driver, *driver.children(recursive=True)], signal.SIGCONT)
                run.send_signal(signal.SIGINT)
                run.wait()


def compare(command: list[str], settings: dict, doubled: str, rounds: int) -> None:
    """Two workers get twice as much of `doubled` as each independent run."""
    unit, worth = ("chunks/s", 1) if doubled == "tasks" else ("steps/s", 2)
    with (
        started(command, settings, workers=1, runs=2) as apart,
        started(command, settings | {doubled: 2 * settings[doubled]}, workers=2, runs=1) as together,
    ):
        for _ in range(rounds * TURNS_PER_ROUND + 1):  # one more, so that the last round's end lies between records
            together.take_turn()
            apart.take_turn()
        rates = {"two workers": worth * together.rates(rounds), "two independent runs": apart.rates(rounds)}
    harness.show(f"Two workers, {command[0]}", unit, {name: list(values) for name, values in rates.items()})


def main() -> None:
    options = harness.arguments(__doc__)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job, the runs would inherit "ignore"
    large = harness.store_of(options.work, options.dataset)
    cora = harness.store_of(options.work, "planetoid:Cora", root=options.data)
    with tempfile.TemporaryDirectory() as folder:
        with harness.quietly():
            model = distgp.pretrain(cora, out=f"{folder}/model", steps=20, workers=1)
        steps = 200 * options.rounds + 100  # more than there is time for
        training = {"method": "dgi", "encoder": "sage", "svd": "off", "steps": steps, "batch_size": 512}
        tuning = {"method": "graphprompt", "shots": 5, "tasks": 20 * steps}
        for command, settings, doubled in (
            (["pretrain", large], training, "batch_size"),
            (["tune", cora, "--model", model], tuning, "tasks"),
            (["meta", cora, "--model", model], {"steps": steps, "episodes": 12}, "episodes"),
        ):
            if options.only in f"Two workers, {command[0]}":
                compare(command, settings, doubled, options.rounds)


if __name__ == "__main__":
    main()
