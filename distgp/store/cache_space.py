"""The room that the host cache takes: what it holds, and removing entries while jobs run.

Each store has a folder, and each entry a folder in that. A process that has mapped an entry's arrays keeps them when
the entry is removed, and one that asks for it later builds it again.
"""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError

from distgp.errors import InputError

DEFAULT_LIMIT = "20GB"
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
    return list(root.glob("[0-9a-f]" * 32))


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


def remove_entry(path: Path) -> bool:
    """With its lock and what a killed job has left of it. Returns False if it is being built."""
    folder = path.with_suffix("")
    lock = folder.with_suffix(".lock")
    try:
        with FileLock(lock, blocking=False):
            for leftover in (".old", ".draft"):
                shutil.rmtree(folder.with_suffix(leftover), ignore_errors=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(folder.rename(folder.with_suffix(".old")))
            lock.unlink()
    except Timeout:
        return False
    return True


def _remove_if_empty(store: Path) -> None:
    with suppress(OSError):
        if set(os.listdir(store)) <= {STORE_PATH}:
            (store / STORE_PATH).unlink(missing_ok=True)
            store.rmdir()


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
