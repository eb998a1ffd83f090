"""Keep freed memory for the next step."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


@cache
def reuse_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and the next step pays to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 256 << 20) or libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)
        # Other threads than the main one, such as Ray Train's, have heaps of 64 MB that only this padding keeps.
        libc.mallopt(_TOP_PAD, 64 << 20)
