"""Map NumPy files from disk, wherever they lie and however they are packed. Nothing is unpickled."""

import shutil
import tempfile
import zipfile
import zlib
from typing import IO

import numpy as np

from distgp.errors import InputError
from distgp.io.location import Location

_DAMAGE = (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error)


def _damaged(file: Location, error: Exception) -> InputError:
    return InputError(
        f"{file}: is not a whole NumPy file of plain numbers ({error}). Save it again with NumPy or SciPy."
    )


def _mapped(stream: IO[bytes]) -> np.ndarray:
    """The mapping outlives its temporary file's name."""
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, 1 << 24)
        copy.flush()
        return np.load(copy.name, mmap_mode="r", allow_pickle=False)


def map_npy(file: Location) -> np.ndarray:
    try:
        if file.is_local:
            return np.load(file.path, mmap_mode="r", allow_pickle=False)
        with file.open() as stream:
            return _mapped(stream)
    except _DAMAGE as error:
        raise _damaged(file, error) from None


def map_npz(file: Location, required: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """An archive's arrays by name."""
    arrays = {}
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = _mapped(member)
    except _DAMAGE as error:
        raise _damaged(file, error) from None
    if absent := [name for name in required if name not in arrays]:
        raise InputError(f'{file}: has no array "{absent[0]}". Check that it is the right file.')
    return arrays
