"""What a user sees while a job runs. All of it goes to stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def say(message: str) -> None:
    """Print one line of progress."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a progress bar, and yield `update(done, note="")`. In a log file it prints a line for each tenth."""
    if not sys.stderr.isatty():
        tenths = 0

        def log(done: int, note: str = "") -> None:
            nonlocal tenths
            if total > 1 and 10 * done // total > tenths:
                tenths = 10 * done // total
                say(f"{title}: {done:,}/{total:,} {note}".rstrip())

        yield log
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    note_column = TextColumn("{task.fields[note]}", markup=False)
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), note_column, console=Console(stderr=True)
    ) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda done, note="": bar.update(task, completed=done, note=note)
