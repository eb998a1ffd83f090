"""Notice cheaply that a folder's files are no longer as they were written."""

import json
import zlib
from pathlib import Path

SEAL = "seal.json"
#: A write changes a file's time. A crash or a failing disk does not, so blocks from all over the file are read too.
SAMPLED_BLOCKS = 64
BLOCK_BYTES = 4096


def _marks(file: Path) -> list[int]:
    """Its size, its time, and a checksum of evenly spread blocks, the first and the last among them."""
    about = file.stat()
    last = max(about.st_size - BLOCK_BYTES, 0)
    blocks = min(SAMPLED_BLOCKS, about.st_size // BLOCK_BYTES + 2)
    checksum = 0
    with file.open("rb", buffering=0) as stream:
        for block in range(blocks):
            stream.seek(last * block // (blocks - 1))
            checksum = zlib.crc32(stream.read(BLOCK_BYTES), checksum)
    return [about.st_size, about.st_mtime_ns, checksum]


def _contents(folder: Path) -> dict[str, list[int]]:
    return {file.name: _marks(file) for file in folder.iterdir() if file.name != SEAL}


def seal(folder: Path) -> None:
    (folder / SEAL).write_text(json.dumps(_contents(folder)))


def is_intact(folder: Path) -> bool:
    try:
        return json.loads((folder / SEAL).read_bytes()) == _contents(folder)
    except (OSError, ValueError):
        return False
