"""The host cache: arrays decoded or derived once per host, and memory-mapped by all of its workers.

Entries are named by the version of the code and by content fingerprints. They appear atomically, and are rebuilt if
they are damaged or removed.
"""

import fcntl
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from distgp.errors import InputError
from distgp.executor import pausing
from distgp.io.location import naming_write_errors
from distgp.store import cache_space
from distgp.store.code_version import CODE_VERSION
from distgp.store.seals import CHECKSUMS, is_intact, write_checksums

#: A process measures the cache after its first entry, and again whenever it has added this share of the limit.
MEASURED_SHARE = 0.01
#: Random rows of an array this large miss the TLB so often that huge pages make gathering them a third faster.
HUGE_BYTES = 256 << 20

_mapped: WeakSet[mmap.mmap] = WeakSet()
#: By fingerprint, the paths of the stores that this process has opened.
store_paths: dict[str, str] = {}
#: By cache, the bytes that this process has added since it last measured that.
_added: dict[Path, float] = {}


def cache_root() -> Path:
    """Return the folder, within the cache, that holds the entries which this version of the code has made."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DISTGP_CACHE") or _default_root(caches), f"{cache_space.LAYOUT}-{CODE_VERSION}")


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


def entry(fingerprint: str, name: str, build: Callable[[Path], None]) -> dict[str, np.ndarray]:
    """The .npy files of a store's entry, mapped. If it is missing or damaged, one process runs `build`; others wait."""
    folder = cache_root() / fingerprint / name
    with suppress(FileNotFoundError):  # it may be removed meanwhile
        if is_intact(folder):
            return _arrays_in(folder)
    limit = cache_space.size_limit()
    with naming_write_errors(cache_root().parent, "set DISTGP_CACHE"), cache_space.locked(folder):
        if not is_intact(folder):
            _build(folder, build)
        if fingerprint in store_paths:
            (folder.parent / cache_space.STORE_PATH).write_text(store_paths[fingerprint])
        arrays = _arrays_in(folder)
    _keep_within(limit, sum(array.nbytes for array in arrays.values()))
    return arrays


def _arrays_in(folder: Path) -> dict[str, np.ndarray]:
    files = [folder / name for name in os.listdir(folder) if name != CHECKSUMS]
    arrays = {file.stem: load(file) for file in files}
    (folder / CHECKSUMS).stat()  # it has not been removed while it was listed
    with suppress(OSError):  # a cache that has all that is needed may be read-only
        os.utime(folder)
    return arrays


def _keep_within(limit: int, added: int) -> None:
    root = cache_root().parent
    _added[root] = _added.get(root, limit) + added
    if _added[root] >= MEASURED_SHARE * limit:
        _added[root] = 0
        cache_space.make_room(root, limit)


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    draft = Path(f"{folder}.draft")
    cache_space.remove_files(folder)
    draft.mkdir()
    try:
        with pausing(None):  # another request of a server might ask for this very entry
            build(draft)
        write_checksums(draft)
        _drop_small_pages(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _drop_small_pages(folder: Path) -> None:
    """Take large files out of the page cache, so that `load` reads them back in huge pages."""
    for path in folder.iterdir():
        if path.stat().st_size > HUGE_BYTES and hasattr(os, "posix_fadvise"):
            with path.open("r+b") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def has_entry(fingerprint: str, name: str) -> bool:
    return is_intact(cache_root() / fingerprint / name)


def remove(fingerprint: str, name: str) -> None:
    """Remove an entry that no other process will ask for."""
    cache_space.remove_entry(cache_root() / fingerprint / name)


@contextmanager
def array_writer(path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends rows to a .npy file.

    Plain writes report a full disk as an error, where a writable memory map would crash the process.
    """
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda rows: file.write(np.ascontiguousarray(rows, dtype=dtype).reshape(-1).data)


def load(path: Path) -> np.ndarray:
    """Map a cached array. Copy-on-write, because torch does not take read-only memory."""
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # The mapping keeps a copy of the descriptor, and with that the lock.
        np.lib.format.read_magic(file)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        array: Any = np.memmap(file, dtype, "c", file.tell(), shape, "F" if is_fortran else "C")
    _mapped.add(array.base)
    if array.nbytes > HUGE_BYTES:
        with suppress(AttributeError, OSError):  # only Linux has this
            array.base.madvise(mmap.MADV_HUGEPAGE)
    return np.asarray(array)


def release_pages() -> None:
    """Hand back the pages of cached arrays that this process has read. The host keeps them while it has room."""
    for mapping in list(_mapped) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def write_array(path: Path, shape: tuple[int, ...], dtype: DTypeLike, blocks: Iterable[np.ndarray]) -> None:
    with array_writer(path, shape, dtype) as append:
        for block in blocks:
            append(block)


def cached_array(
    fingerprint: str, name: str, shape: tuple[int, ...], dtype: DTypeLike, blocks: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """An entry of one array, made from its `blocks` of rows if it is missing."""
    return entry(fingerprint, name, lambda folder: write_array(folder / "array.npy", shape, dtype, blocks()))["array"]
