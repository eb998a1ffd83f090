"""Keep freed memory for the next step. Only for processes that are distgp's own: the command, and Ray's workers."""

import ctypes
import platform

#: The parameters of glibc's mallopt.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
#: Blocks up to this size are reused, and this much free memory is kept: more than a default step allocates.
KEPT_BYTES = 256 << 20
#: Older versions of glibc refuse a higher threshold than this.
OLD_MMAP_LIMIT = 32 << 20
#: The size of the heaps of other threads than the main one, such as Ray Train's. Only this much padding keeps them.
THREAD_HEAP_BYTES = 64 << 20


def reuse_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and the next step pays to fault it in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if not libc.mallopt(M_MMAP_THRESHOLD, KEPT_BYTES):
        libc.mallopt(M_MMAP_THRESHOLD, OLD_MMAP_LIMIT)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    libc.mallopt(M_TOP_PAD, THREAD_HEAP_BYTES)
