"""Write a run's metrics.jsonl and TensorBoard events."""

import json
import tempfile
import time

from distgp.store.location import Location
from distgp.store.metrics import METRICS, read_metrics


class Journal:
    def __init__(self, run: Location, step: int) -> None:
        """Go on after `step`, dropping what an interrupted run logged past it."""
        from tensorboardX import SummaryWriter

        self._run = run
        self.lines = [line for line in read_metrics(run) if line["step"] <= step]
        self._text = "".join(f"{json.dumps(line)}\n" for line in self.lines)
        self._staging = None if run.is_local else tempfile.TemporaryDirectory()
        self._folder = Location.of(self._staging.name) if self._staging else run / "tensorboard"
        self._events = SummaryWriter(self._folder.path, purge_step=step + 1 if step else None, flush_secs=10)
        self._written_at = 0.0

    def add(self, step: int, values: dict[str, float]) -> None:
        self.lines.append({"step": step, **values})
        self._text += f"{json.dumps(self.lines[-1])}\n"
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        if time.monotonic() - self._written_at > (1 if self._run.is_local else 5):
            self.flush()

    def flush(self) -> None:
        (self._run / METRICS).write(self._text.encode())  # whole, because object storage cannot append
        self._written_at = time.monotonic()
        for name in self._folder.files() if self._staging else ():
            (self._folder / name).copy_to(self._run / "tensorboard" / name)

    def close(self) -> None:
        self._events.close()
        self.flush()
        if self._staging:
            self._staging.cleanup()
