"""Write a run's metrics.jsonl and TensorBoard events."""

import json
import tempfile
import time

from distgp.io.location import Location, naming_full_disk
from distgp.store.metrics import METRICS, read_metrics


class MetricsLogger:
    def __init__(self, run: Location, step: int) -> None:
        """Go on after `step`, dropping what an interrupted run logged past it."""
        # Not SummaryWriter: on a full disk its thread dies, and training would wait for it for ever.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._run = run
        self.lines = [line for line in read_metrics(run) if line["step"] <= step]
        self._text = "".join(f"{json.dumps(line)}\n" for line in self.lines)
        self._staging = None if run.is_local else tempfile.TemporaryDirectory()
        self._folder = Location.of(self._staging.name) if self._staging else run / "tensorboard"
        with naming_full_disk(self._folder):
            self._folder.make_folder()
            self._events = EventsWriter((self._folder / "events").path)
        self._event(step + 1, session_log=SessionLog(status=SessionLog.START))  # hides earlier files' later steps
        self._written_at = 0.0

    def _event(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with naming_full_disk(self._folder):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            self._events.flush()

    def add(self, step: int, values: dict[str, float]) -> None:
        self.lines.append({"step": step, **values})
        self._text += f"{json.dumps(self.lines[-1])}\n"
        self._event(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})
        if time.monotonic() - self._written_at > (1 if self._run.is_local else 5):
            self.flush()

    def flush(self) -> None:
        (self._run / METRICS).write(self._text.encode())  # whole, because object storage cannot append
        self._written_at = time.monotonic()
        for name in self._folder.files() if self._staging else ():
            (self._folder / name).copy_to(self._run / "tensorboard" / name)

    def close(self) -> None:
        with naming_full_disk(self._folder):
            self._events.close()
        self.flush()
        if self._staging:
            self._staging.cleanup()
