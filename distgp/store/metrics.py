"""A run's metrics.jsonl, with one JSON object per logged step, and its TensorBoard events."""

import json
import tempfile
import time
from contextlib import suppress

from distgp.io.location import Location, naming_write_errors

METRICS = "metrics.jsonl"
#: The activities that a step's time is divided into. Each line has their totals as `seconds_sample` and so on.
ACTIVITIES = ("sample", "fetch", "compute", "synchronise")
#: The seconds between writes. The file is written whole each time, because object storage cannot append.
FLUSH_SECONDS_LOCAL, FLUSH_SECONDS_REMOTE = 1, 5


def read_metrics(run: Location) -> list[dict[str, float]]:
    """Return a run's logged steps up to the first damaged line. A run without the file has none."""
    lines = []
    with suppress(OSError, ValueError):
        for line in (run / METRICS).read().splitlines():
            lines.append(json.loads(line))
    return lines


class MetricsLogger:
    """Logs a run's metrics to metrics.jsonl and to TensorBoard."""

    def __init__(self, run: Location, step: int) -> None:
        """Continue the log after `step`, and drop what an interrupted run logged past that step."""
        # `SummaryWriter` is avoided: on a full disk its thread dies, and training would wait for it for ever.
        from tensorboardX.event_file_writer import EventsWriter

        self._run = run
        self.lines = [line for line in read_metrics(run) if line["step"] <= step]
        self._text = "".join(f"{json.dumps(line)}\n" for line in self.lines)
        self._staging = None if run.is_local else tempfile.TemporaryDirectory()
        self._folder = Location.of(self._staging.name) if self._staging else run / "tensorboard"
        with naming_write_errors(self._folder):
            self._folder.make_folder()
            self._events = EventsWriter((self._folder / "events").path)
        self._event(step + 1, session_log={"status": "START"})  # TensorBoard then hides earlier files' later steps.
        self._flush_at = 0.0

    def _event(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with naming_write_errors(self._folder):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            self._events.flush()

    def add(self, step: int, values: dict[str, float]) -> None:
        self.lines.append({"step": step, **values})
        self._text += f"{json.dumps(self.lines[-1])}\n"
        self._event(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})
        if time.monotonic() > self._flush_at:
            self.flush()

    def flush(self) -> None:
        (self._run / METRICS).write(self._text.encode())
        self._flush_at = time.monotonic() + (FLUSH_SECONDS_REMOTE if self._staging else FLUSH_SECONDS_LOCAL)
        if self._staging:
            for name in self._folder.files():
                (self._folder / name).copy_to(self._run / "tensorboard" / name)

    def close(self) -> None:
        with naming_write_errors(self._folder):
            self._events.close()
        self.flush()
        if self._staging:
            self._staging.cleanup()
