"""The host cache: arrays that are decoded or derived once per host, and memory-mapped by all its workers.

An entry is the folder CACHE/VERSION/STORE/NAME, where VERSION is a hash of the code and STORE a fingerprint. Entries
appear atomically, and are rebuilt if they are damaged or removed. A process that has mapped an entry's arrays keeps
them when the entry is removed.
"""

import fcntl
import glob
import hashlib
import importlib.metadata
import json
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import psutil
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike
from pydantic import ByteSize, TypeAdapter, ValidationError
from xxhash import xxh3_64

from distgp.errors import InputError
from distgp.executor import pausing
from distgp.io.location import naming_write_errors

#: The packages whose versions can change what is computed.
PACKAGES = ("distgp", "numpy", "rdkit", "scipy", "torch", "torch-geometric")
#: A process measures the cache after its first entry, and again whenever it has added this share of the limit.
MEASURED_SHARE = 0.01
#: Random rows of an array this large miss the TLB so often that huge pages make gathering them a third faster.
HUGE_BYTES = 256 << 20
_mapped: WeakSet[mmap.mmap] = WeakSet()
#: The paths of the stores that this process has opened, by their fingerprints.
store_paths: dict[str, str] = {}
#: For each cache folder, the bytes that this process has added since it last measured the folder.
_added: dict[Path, float] = {}
CHECKSUMS = "checksums.json"
#: A failing disk changes a file without leaving a sign, so a check is trusted only for this long.
TRUSTED_SECONDS = 24 * 3600
DEFAULT_LIMIT = "20GB"
#: The prefix of the name of every version's folder.
LAYOUT = "v1"
#: The file in a store's folder that holds the store's path.
STORE_PATH = "store.txt"


def _code_version() -> str:
    checksum = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py"), key=str):
        checksum.update(file.read_bytes())
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            checksum.update(f"{name} {importlib.metadata.version(name)}".encode())
    return checksum.hexdigest()[:16]


#: A hash of distgp's source and of the versions of `PACKAGES`, so that results of other code are never reused. It is
#: taken on import, because an upgrade may come while a job runs.
CODE_VERSION = _code_version()


def cache_root() -> Path:
    """Return the folder, within the cache, that holds the entries which this version of the code has made."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DISTGP_CACHE") or _default_root(caches), f"{LAYOUT}-{CODE_VERSION}")


@cache
def _default_root(caches: str) -> Path:
    """Return the user's cache folder, or a private temporary one if that is read-only, as in many containers."""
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
    """Return the memory-mapped arrays of a cache entry, by the stems of their .npy files.

    If the entry is missing or damaged, one process calls `build` with a folder to fill, and the others wait.
    """
    if (arrays := existing_entry(fingerprint, name)) is not None:
        return arrays
    folder = cache_root() / fingerprint / name
    limit = size_limit()
    with naming_write_errors(cache_root().parent, "set DISTGP_CACHE"), locked(folder):
        if not is_intact(folder):
            _build(folder, build)
        if fingerprint in store_paths:
            (folder.parent / STORE_PATH).write_text(store_paths[fingerprint])
        arrays = _arrays_in(folder)
    _keep_within(limit, sum(array.nbytes for array in arrays.values()))
    return arrays


def existing_entry(fingerprint: str, name: str) -> dict[str, np.ndarray] | None:
    """Return the arrays of an `entry`, or None if it is missing or damaged."""
    folder = cache_root() / fingerprint / name
    with suppress(FileNotFoundError):  # Another process may remove it meanwhile.
        if is_intact(folder):
            return _arrays_in(folder)
    return None


def _arrays_in(folder: Path) -> dict[str, np.ndarray]:
    files = [folder / name for name in os.listdir(folder) if name != CHECKSUMS]
    arrays = {file.stem: load(file) for file in files}
    (folder / CHECKSUMS).stat()  # This fails if the entry was removed while it was listed.
    with suppress(OSError):  # A complete cache may be read-only.
        os.utime(folder)
    return arrays


def _keep_within(limit: int, added: int) -> None:
    root = cache_root().parent
    _added[root] = _added.get(root, limit) + added
    if _added[root] >= MEASURED_SHARE * limit:
        _added[root] = 0
        make_room(root, limit)


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    draft = Path(f"{folder}.draft")
    remove_files(folder)
    draft.mkdir()
    try:
        with pausing(None):  # Otherwise another request of a server might ask for this very entry.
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
    """Remove an entry. A process that asks for it later has to build it again."""
    remove_entry(cache_root() / fingerprint / name)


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
    """Map a cached array into memory. The map is copy-on-write, because torch refuses read-only memory."""
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # The mapping keeps a copy of the descriptor, and with that the lock.
        np.lib.format.read_magic(file)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        array: Any = np.memmap(file, dtype, "c", file.tell(), shape, "F" if is_fortran else "C")
    _mapped.add(array.base)
    if array.nbytes > HUGE_BYTES:
        with suppress(AttributeError, OSError):  # Only Linux has huge pages.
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
    """Return a cache entry of one array. If it is missing, `blocks()` must yield its rows in order."""
    return entry(fingerprint, name, lambda folder: write_array(folder / "array.npy", shape, dtype, blocks()))["array"]


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxh3_64).hexdigest()  # type: ignore[arg-type]


def _files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.name != CHECKSUMS]


def write_checksums(folder: Path) -> None:
    """Save the checksum of every file in an entry's folder."""
    (folder / CHECKSUMS).write_text(json.dumps({file.name: _checksum(file) for file in _files(folder)}))


def is_intact(folder: Path) -> bool:
    """Return whether an entry's files still match their checksums.

    Reading all files is slow, so the modification time of `CHECKSUMS` records when that was last done. It is done again
    once a file has been touched, the host has restarted, or a day has passed.
    """
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes())
        files = _files(folder)
        if set(checksums) != {file.name for file in files}:
            return False
        # Unlike the time of modification, that of the last change cannot be set back by a program.
        changes = [file.stat().st_ctime for file in files]
        if (folder / CHECKSUMS).stat().st_mtime > max(psutil.boot_time(), time.time() - TRUSTED_SECONDS, *changes):
            return True
        if any(_checksum(file) != checksums[file.name] for file in files):
            return False
    except (OSError, ValueError, TypeError):
        return False
    with suppress(OSError):  # The cache may be read-only.
        os.utime(folder / CHECKSUMS)
    return True


class Entry(NamedTuple):
    """The folder, the size and the last use of a cache entry."""

    #: The time at which a job last asked for the entry.
    used: float
    bytes: int
    folder: Path


def size_limit() -> int:
    """Return the cache's size limit in bytes."""
    given = os.environ.get("DISTGP_CACHE_LIMIT") or DEFAULT_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(given))
    except ValidationError:
        raise InputError(f'DISTGP_CACHE_LIMIT is "{given}". Write it as a size, such as 50GB.') from None


def _store_folders(root: Path) -> list[Path]:
    """Return the stores' folders in all versions. Unlike `Path.glob`, this tolerates their removal meanwhile."""
    return [root / name for name in glob.glob(f"{LAYOUT}*/" + "[0-9a-f]" * 32, root_dir=root)]


def list_entries(root: Path) -> list[Entry]:
    """Return all entries, finished or not, with the least recently used first."""
    found = []
    for store in _store_folders(root):
        with suppress(OSError):  # Another process may be removing it.
            for folder in filter(Path.is_dir, list(store.iterdir())):
                size = sum(file.stat().st_size for file in folder.iterdir())
                found.append(Entry(folder.stat().st_mtime, size, folder))
    return sorted(found)


def is_mapped(folder: Path) -> bool:
    """Return whether any process has mapped the entry. A mapping holds a shared lock on its file."""
    try:
        for file in folder.glob("*.npy"):
            with file.open("rb") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


@contextmanager
def _flocked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def locked(entry: Path, blocking: bool = True) -> Iterator[None]:
    """Hold the right to build or remove an entry.

    The shared lock on the whole cache keeps other processes from removing the folders in which the entry's lock lies.
    """
    root = entry.parents[2]
    root.mkdir(parents=True, exist_ok=True)
    with _flocked(root, fcntl.LOCK_SH), FileLock(entry.with_suffix(".lock"), blocking=blocking):
        yield


def remove_files(entry: Path) -> None:
    """Remove an entry, whose lock the caller holds, with any leftovers. Readers see all its files or none."""
    for leftover in (".old", ".draft"):
        shutil.rmtree(entry.with_suffix(leftover), ignore_errors=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(entry.rename(entry.with_suffix(".old")))


def remove_entry(path: Path) -> bool:
    """Remove an entry with its lock. Return False if it is being built."""
    entry = path.with_suffix("")
    try:
        with locked(entry, blocking=False):
            remove_files(entry)
            entry.with_suffix(".lock").unlink(missing_ok=True)
    except Timeout:
        return False
    return True


def remove_unmapped(fingerprint: str, pattern: str) -> None:
    """Remove those of a store's entries that match a glob pattern, and that no process has mapped."""
    for name in glob.glob(pattern, root_dir=cache_root() / fingerprint):
        if not is_mapped(folder := (cache_root() / fingerprint / name).with_suffix("")):
            remove_entry(folder)


def _remove_if_empty(store: Path) -> None:
    """Remove a store's folder, and then its version's, unless any process is building an entry."""
    with suppress(OSError), _flocked(store.parents[1], fcntl.LOCK_EX | fcntl.LOCK_NB):
        if set(os.listdir(store)) <= {STORE_PATH}:
            (store / STORE_PATH).unlink(missing_ok=True)
            store.rmdir()
            store.parent.rmdir()


def make_room(root: Path, limit: int) -> None:
    """Remove the least recently used entries down to `limit` bytes, except mapped ones, which free nothing."""
    found = list_entries(root)
    excess = sum(entry.bytes for entry in found) - limit
    for entry in found:
        with suppress(OSError):
            if excess > 0 and not is_mapped(entry.folder) and remove_entry(entry.folder):
                excess -= entry.bytes
                _remove_if_empty(entry.folder.parent)


def clear(root: Path) -> None:
    """Remove all entries but those that are being built."""
    for store in _store_folders(root):
        with suppress(FileNotFoundError):
            for name in {Path(name).stem for name in os.listdir(store) if name != STORE_PATH}:
                remove_entry(store / name)
        _remove_if_empty(store)
