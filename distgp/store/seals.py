"""Notice that a folder's files are no longer as they were written.

The seal holds a checksum of every file. Reading them all again is slow, so the seal's own modification time records
when that was last done. It is done again once a file has been touched, the host has restarted, or a day has passed.
"""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
from xxhash import xxh3_64

CHECKSUMS = "checksums.json"
#: A failing disk changes a file without leaving a sign, so a check is trusted only for this long.
TRUSTED_SECONDS = 24 * 3600


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxh3_64).hexdigest()  # type: ignore[arg-type]


def _files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.name != CHECKSUMS]


def write_checksums(folder: Path) -> None:
    (folder / CHECKSUMS).write_text(json.dumps({file.name: _checksum(file) for file in _files(folder)}))


def is_intact(folder: Path) -> bool:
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
    with suppress(OSError):  # the cache may be read-only
        os.utime(folder / CHECKSUMS)
    return True
