"""A name for the code that is running, so that arrays which other code has computed are never reused."""

import hashlib
import importlib.metadata
from contextlib import suppress
from pathlib import Path

#: The packages whose versions can change what is computed.
PACKAGES = ("distgp", "numpy", "rdkit", "scipy", "torch", "torch-geometric")


def _code_version() -> str:
    checksum = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py"), key=str):
        checksum.update(file.read_bytes())
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            checksum.update(f"{name} {importlib.metadata.version(name)}".encode())
    return checksum.hexdigest()[:16]


#: A hash of distgp's source and of those versions. It is taken on import, because an upgrade may come while a job runs.
CODE_VERSION = _code_version()
