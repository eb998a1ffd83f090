"""The room that the host cache takes: what it holds, and removing entries while jobs run.

An entry is the folder CACHE/VERSION/STORE/NAME. A process that has mapped an entry's arrays keeps them when the entry
is removed, and one that asks for it later builds it again.
"""

import fcntl
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError

from distgp.errors import InputError

DEFAULT_LIMIT = "20GB"
#: How the name of every version's folder begins.
LAYOUT = "v1"
#: In a store's folder: the path that the store had.
STORE_PATH = "store.txt"


class Entry(NamedTuple):
    #: When a job last asked for it.
    used: float
    bytes: int
    folder: Path


def size_limit() -> int:
    given = os.environ.get("DISTGP_CACHE_LIMIT") or DEFAULT_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(given))
    except ValidationError:
        raise InputError(f'DISTGP_CACHE_LIMIT is "{given}". Write it as a size, such as 50GB.') from None


def _store_folders(root: Path) -> list[Path]:
    """Return those of all versions. Unlike `Path.glob`, this passes over a folder that is removed meanwhile."""
    return [root / name for name in glob.glob(f"{LAYOUT}*/" + "[0-9a-f]" * 32, root_dir=root)]


def entries(root: Path) -> list[Entry]:
    """From the least recently used. Unfinished ones count too."""
    found = []
    for store in _store_folders(root):
        with suppress(OSError):  # another process may be removing it
            for folder in filter(Path.is_dir, list(store.iterdir())):
                size = sum(file.stat().st_size for file in folder.iterdir())
                found.append(Entry(folder.stat().st_mtime, size, folder))
    return sorted(found)


def is_mapped(folder: Path) -> bool:
    """A process holds a shared lock on an array for as long as it has that mapped."""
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
    """Remove a `locked` entry, and what a killed job has left of it. Readers see all of its files or none."""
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


def _remove_if_empty(store: Path) -> None:
    """Remove a store's folder, and then its version's, unless any process is building an entry."""
    with suppress(OSError), _flocked(store.parents[1], fcntl.LOCK_EX | fcntl.LOCK_NB):
        if set(os.listdir(store)) <= {STORE_PATH}:
            (store / STORE_PATH).unlink(missing_ok=True)
            store.rmdir()
            store.parent.rmdir()


def make_room(root: Path, limit: int) -> None:
    """Remove the least recently used entries, down to the limit. Removing a mapped one would free nothing."""
    found = entries(root)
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
