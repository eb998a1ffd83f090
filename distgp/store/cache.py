"""The host cache: arrays decoded or derived once per host, and memory-mapped by all of its workers.

Entries are named by content fingerprints, appear atomically, are rebuilt if damaged, and can be
deleted whenever no job runs.
"""

import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from weakref import WeakSet

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from distgp.errors import InputError
from distgp.io.location import naming_write_errors
from distgp.store.seals import is_intact, seal

#: Part of every entry's path, so that a release which changes what entries hold never reads older ones.
LAYOUT = "v1"
#: Past this size, entries that have been idle for `IDLE_SECONDS` are removed, the longest idle first.
LIMIT_BYTES = 20 << 30
IDLE_SECONDS = 24 * 3600
#: Random rows of an array this large miss the TLB so often that huge pages make gathering them a third faster.
HUGE_BYTES = 256 << 20

_mapped: WeakSet[mmap.mmap] = WeakSet()


def cache_root() -> Path:
    if named := os.environ.get("DISTGP_CACHE"):
        return Path(named) / LAYOUT
    return _default_root(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / LAYOUT


@cache
def _default_root(caches: str) -> Path:
    """Containers often have no HOME that can be written. Then it is a private folder among the temporary files."""
    with suppress(OSError):
        if os.path.isabs(caches):
            Path(caches, "distgp").mkdir(parents=True, exist_ok=True)
            if os.access(Path(caches, "distgp"), os.W_OK):
                return Path(caches, "distgp")
    root = Path(tempfile.gettempdir(), f"distgp-cache-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise InputError(f"{caches} cannot be written, and {root} is another user's. Set DISTGP_CACHE to a folder.")
    return root


def entry(fingerprint: str, name: str, build: Callable[[Path], None]) -> Path:
    """The folder `name` among a store's entries. If it is missing or damaged, one process runs `build`; others wait."""
    folder = cache_root() / fingerprint / name
    if not is_intact(folder):
        _prune(cache_root())
        with naming_write_errors(cache_root().parent, "set DISTGP_CACHE"):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not is_intact(folder):
                    _build(folder, build)
    with suppress(OSError):  # a cache that has all that is needed may be read-only
        os.utime(folder)
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    draft = Path(f"{folder}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        seal(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def has_entry(fingerprint: str, name: str) -> bool:
    return is_intact(cache_root() / fingerprint / name)


def remove(fingerprint: str, name: str) -> None:
    """Remove an entry that no other process will ask for."""
    folder = cache_root() / fingerprint / name
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(f"{folder}.old"))
    Path(f"{folder}.lock").unlink(missing_ok=True)


@cache
def _prune(root: Path) -> None:
    """Runs once per process."""
    entries = []
    for folder in root.glob("*/*/"):
        with suppress(OSError):  # another process may be pruning too
            entries.append((folder.stat().st_mtime, sum(file.stat().st_size for file in folder.iterdir()), folder))
    total = 0
    for used, size, folder in sorted(entries, reverse=True):
        total += size
        if total > LIMIT_BYTES and time.time() - used > IDLE_SECONDS:
            with suppress(OSError):
                shutil.rmtree(folder.rename(f"{folder}.old"))


@contextmanager
def array_writer(path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends rows to a .npy file.

    Plain writes report a full disk as an error, where a writable memory map would crash the process.
    """
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda rows: file.write(np.ascontiguousarray(rows, dtype=dtype).reshape(-1).data)
        if file.tell() > HUGE_BYTES and hasattr(os, "posix_fadvise"):  # so that `load` reads it back in huge pages
            file.flush()
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(path: Path) -> np.ndarray:
    """Map a cached array. Copy-on-write, because torch does not take read-only memory."""
    array = np.load(path, mmap_mode="c")
    _mapped.add(array.base)
    if array.nbytes > HUGE_BYTES:
        with suppress(AttributeError, OSError):  # only Linux has this
            array.base.madvise(mmap.MADV_HUGEPAGE)
    return np.asarray(array)


def release_pages() -> None:
    """Hand back the pages of cached arrays that this process has read. The host keeps them while it has room."""
    for mapping in list(_mapped) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def cached_array(
    fingerprint: str, name: str, shape: tuple[int, ...], dtype: DTypeLike, blocks: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """An entry of one array, made from its `blocks` of rows if it is missing."""

    def build(folder: Path) -> None:
        with array_writer(folder / "array.npy", shape, dtype) as append:
            for block in blocks():
                append(block)

    return load(entry(fingerprint, name, build) / "array.npy")
