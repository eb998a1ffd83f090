"""Control of glibc's allocator. Its settings change only in distgp's own processes: the command, and Ray's workers."""

import ctypes
import mmap
import platform
from contextlib import suppress

#: The parameters of glibc's mallopt.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
#: Blocks up to this size are reused, and this much free memory is kept. A default training step allocates less.
KEPT_BYTES = 256 << 20
#: The highest mmap threshold that older versions of glibc accept.
OLD_MMAP_LIMIT = 32 << 20
#: The heap size of threads other than the main one. With less padding, glibc frees those heaps.
THREAD_HEAP_BYTES = 64 << 20


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory, so that each step need not fault the pages of its large tensors in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if not libc.mallopt(M_MMAP_THRESHOLD, KEPT_BYTES):
        libc.mallopt(M_MMAP_THRESHOLD, OLD_MMAP_LIMIT)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    libc.mallopt(M_TOP_PAD, THREAD_HEAP_BYTES)


def release_freed_memory() -> None:
    """Give freed memory back to the system. It changes no setting, so it is safe in a user's own process too."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def large_buffer(size: int) -> mmap.mmap:
    """Return memory outside the heap, which therefore goes back to the system whole.

    It is in huge pages where the system has them, which are quicker both to fill and to read at random.
    """
    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer
