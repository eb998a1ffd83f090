"""Ask every host something: whether it is there, and whether it sees a job's files."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distgp.cluster import runtime
from distgp.cluster.worker import Broadcast, run_task
from distgp.errors import InputError
from distgp.io.location import Location

#: Longer than Ray takes to declare a silent host dead.
ANSWER_SECONDS = 120


def ask_all(function: Callable[[Any, None], Any], shared: Any) -> list[tuple[str, Any]]:
    """Each host's address and its `function(shared, None)`. A host that turns out to be lost is left out."""
    job, task = Broadcast.of((function, shared)), ray.remote(num_cpus=0, max_retries=0)(run_task)
    asked = {}
    for host in runtime.hosts():
        there = NodeAffinitySchedulingStrategy(host["NodeID"], soft=False)
        asked[task.options(scheduling_strategy=there).remote(job, None)] = host["NodeManagerAddress"]
    answers = []
    for reference in ray.wait(list(asked), num_returns=len(asked), timeout=ANSWER_SECONDS)[0]:
        try:
            answers.append((asked[reference], ray.get(reference)))
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError:
            continue
    return answers


def roll_call() -> None:
    """Return once Ray knows which hosts are left. It takes some seconds to notice that one has gone."""
    ask_all(lambda *_: None, None)


def _look(path: Location, _: None) -> int | str:
    """A file's size, 0 for a folder, or why there is neither."""
    try:
        return (path.info().size or 0) if path.exists() else "it is not there"
    except (OSError, InputError) as error:
        return str(error)


def check_readable(path: Location, shown: Location | None = None) -> None:
    """Refuse a file or folder that some host does not see as this one does."""
    if len(runtime.hosts()) == 1:
        return
    here = _look(path, None)
    for address, there in ask_all(_look, path):
        if there != here:
            way_out = (
                "Use an s3:// URI, or a file system that all hosts mount at the same path"
                if path.is_local
                else "Give every host the storage's credentials and endpoint"
            )
            cause = there if isinstance(there, str) else "it has another file of that name"
            raise InputError(f"{shown or path}: the host {address} cannot see this ({cause}). {way_out}.")


def check_shared(folder: Location) -> None:
    """Refuse a folder unless what is written to it here shows on every host."""
    if len(runtime.hosts()) == 1:
        return
    marker = folder / f"marker-{uuid.uuid4().hex}"
    marker.write(b"distgp")
    try:
        check_readable(marker, shown=folder.parent)
    finally:
        with suppress(OSError):
            marker.delete()
