"""Streams, events and graphs. Work runs at once, but reading what another stream may not have written yet fails."""

import threading
from collections import Counter
from contextlib import contextmanager

import torch

from tests.standin.counters import caller, gpu


class Stream:
    def __init__(self):
        #: For each stream, this one included: how many of its operations are sure to have run before this one's next.
        self.clock = Counter()
        #: The graph that it is capturing.
        self.graph = None

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    """An event that times a wait. Every wait takes a millisecond."""

    def __init__(self, enable_timing=False, blocking=False):
        self.is_recorded = False

    def record(self):
        self.is_recorded = True

    def synchronize(self):
        wait("an event")

    def elapsed_time(self, end):
        assert self.is_recorded and end.is_recorded
        return 1.0


default = Stream()
_thread = threading.local()
#: What the host has waited for, which is then finished for every stream.
_finished = Counter()


def current():
    return getattr(_thread, "stream", default)


def set_current(stream):
    _thread.stream = stream


@contextmanager
def using(stream):
    before = current()
    set_current(stream)
    try:
        yield
    finally:
        set_current(before)


def note_write(storage):
    stream = current()
    stream.clock[stream] += 1
    storage.written_at = (stream, stream.clock[stream])


def check_read(storage):
    writer, tick = getattr(storage, "written_at", (default, 0))
    if max(current().clock[writer], _finished[writer]) < tick:
        raise RuntimeError(f"{caller()} reads a tensor that another stream writes, and has not waited for it")


def wait(reason):
    """The host waits for the current stream."""
    if gpu.refuses_waits or current().graph:
        raise RuntimeError(f"{caller()} makes the host wait for the GPU ({reason})")
    gpu.waits[f"{caller()} ({reason})"] += 1
    _finished.update(current().clock - _finished)


class Graph:
    """Replays operations on the very tensors that they were captured with, and with the same numbers from Python."""

    def __init__(self):
        #: Each operation, its arguments and its new tensors; and the earlier values of what was changed in place.
        self.calls = []
        self.overwritten = []

    def replay(self):
        gpu.operations["graph"] += 1
        with torch.no_grad():
            for operation, args, kwargs, results in self.calls:
                found = torch.utils._pytree.tree_leaves(operation(*args, **kwargs))
                for result, values in zip(results, found, strict=False):
                    if result is not None:
                        result.copy_(values)


@contextmanager
def capturing(graph, stream, capture_error_mode):
    """A real capture computes nothing. This one has to, for the shapes, so it undoes that afterwards."""
    wait("capture")
    stream.graph = graph
    try:
        with using(stream), torch.random.fork_rng([]):
            yield
    finally:
        stream.graph = None
    current().wait_stream(stream)
    for tensor, values in reversed(graph.overwritten):
        tensor.copy_(values)
    for *_, results in graph.calls:
        for result in results:
            if result is not None and result.is_floating_point():
                result.fill_(torch.nan)
