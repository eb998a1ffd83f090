"""What the stand-in has been asked to do."""

import traceback
from collections import Counter
from dataclasses import dataclass, field


def caller():
    """The innermost line of distgp on the stack."""
    for frame, line in traceback.walk_stack(None):
        if "/distgp/" in frame.f_code.co_filename:
            return f"{frame.f_code.co_filename.rpartition('/distgp/')[2]}:{line}"
    return "a test"


@dataclass
class Gpu:
    capacity: int = 80 << 30
    refuses_waits: bool = False
    bytes_held: int = 0
    peak_bytes: int = 0
    bytes_from_host: int = 0
    #: By place: the bytes that are copied to the host.
    bytes_to_host: Counter = field(default_factory=Counter)
    #: By name: operations that would launch a kernel, or several. Views and allocations are free.
    operations: Counter = field(default_factory=Counter)
    #: By place: where the host would wait for the GPU; and where CUDA would add values in no fixed order.
    waits: Counter = field(default_factory=Counter)
    unordered_sums: Counter = field(default_factory=Counter)
    #: The streams that have carried a copy from pinned memory.
    copy_streams: set = field(default_factory=set)

    def reset(self):
        self.__init__(self.capacity, bytes_held=self.bytes_held, peak_bytes=self.bytes_held)

    def hold(self, size):
        self.bytes_held += size
        self.peak_bytes = max(self.peak_bytes, self.bytes_held)


gpu = Gpu()
