"""Find the files that a path, folder or glob stands for."""

import glob
import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables.text import open_bytes, read_bytes

START_BYTES = 512
_WILDCARD = re.compile(r"[*?\[]")
_HIDDEN = re.compile("(^|/)[._]")


def _natural_order(name: str) -> list[str | int]:
    """Sort part-2 before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split("([0-9]{1,30})", name))]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and ("**" in pattern or name.count("/") == pattern.count("/"))


def find_files(path: str, what: str) -> list[Location]:
    """Data files in natural order. Names that start with "." or "_", such as Spark's _SUCCESS, are passed over."""
    if "://" in path and not path.startswith(("file://", "s3://", "gs://", "hdfs://", "abfs://", "abfss://")):
        raise InputError(f"{path}: only local paths and object storage can be read. Download the {what} file first.")
    place = Location.of(path)
    try:
        if place.is_folder():
            found = {place / name for name in place.files() if not _HIDDEN.search(name)}
        elif place.exists():
            return [place]
        elif not _WILDCARD.search(place.plain):
            raise InputError(f"{place}: the {what} file was not found. Check the path.")
        elif place.is_local:
            matched = [name for name in glob.glob(place.uri, recursive=True) if not name.endswith("_SUCCESS")]
            found = {file for name in matched for file in find_files(name, what)}
        else:
            folder = Location(_WILDCARD.split(place.plain)[0].rpartition("/")[0] + place.uri.removeprefix(place.plain))
            pattern = place.plain.removeprefix(f"{folder.plain}/")
            found = {folder / name for name in folder.files() if _matches(name, pattern) and not _HIDDEN.search(name)}
    except OSError as error:
        raise InputError(f"{place}: cannot be read ({error}).") from None
    if not found:
        raise InputError(f"{place}: no {what} files were found there. Check the path.")
    return sorted(found, key=lambda file: (_natural_order(file.uri), file.uri))


def partition_values(file: Location, path: str) -> dict[str, str | None]:
    """The columns that Spark and Hive keep in folder names (`year=2020/`) below `path`."""
    root, *after_wildcard = _WILDCARD.split(Location.of(path).plain)
    start = root.rfind("/") + 1 if after_wildcard else len(root)
    folders = file.plain[start:].split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def starts_with(file: Location) -> bytes:
    """A file's first bytes, once decompressed, which tell its format."""
    with open_bytes(file) as stream:
        return read_bytes(stream, str(file), START_BYTES)
