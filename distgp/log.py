"""What a user sees while a job runs: the "distgp" logger and progress bars. Both go to stderr."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

WARNING_PREFIX = "Warning: "


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for each message, because notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = WARNING_PREFIX if record.levelno == logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("distgp")
logger.addHandler(_StderrHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False  # Otherwise a program that has set up logging would see each line twice.

_is_muted: ContextVar[bool] = ContextVar("is_muted", default=False)
logger.addFilter(lambda _: not _is_muted.get())


@contextmanager
def muted() -> Iterator[None]:
    """Suppress distgp's messages inside the block, in the current thread only."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def log_notes(notes: Iterable[str]) -> None:
    """Log the notes of a result. Those that begin with "Warning: " are logged as warnings."""
    for note in notes:
        level = logging.WARNING if note.startswith(WARNING_PREFIX) else logging.INFO
        logger.log(level, note.removeprefix(WARNING_PREFIX))


def counted(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or plural, such as "1 edge" or "2,000 edges"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('s') else 's'}"


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a progress bar, and yield `update(done, note="")`. Without a terminal, log a line at every 10%."""
    if not sys.stderr.isatty() or not logger.isEnabledFor(logging.INFO):
        tenths = 0

        def log(done: int, note: str = "") -> None:
            nonlocal tenths
            if total > 1 and 10 * done // total > tenths:
                tenths = 10 * done // total
                logger.info(f"{title}: {done:,}/{total:,} {note}".rstrip())

        yield log
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[note]}", markup=False))
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda done, note="": bar.update(task, completed=done, note=note)
