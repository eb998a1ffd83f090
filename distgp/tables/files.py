"""Find the files that a path, folder or glob stands for."""

import glob
import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

from distgp.errors import InputError
from distgp.io.location import Location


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
            names = [name for name in place.files() if not re.search("(^|/)[._]", name)]
            found = [f"{place.uri}/{name}" for name in names]
        elif place.exists():
            return [place]
        elif not (magic := re.search(r"[*?\[]", place.uri)):
            raise InputError(f"{place}: the {what} file was not found. Check the path.")
        elif place.is_local:
            matched = glob.glob(place.uri, recursive=True)
            found = list({file.uri for name in matched if name[-8:] != "_SUCCESS" for file in find_files(name, what)})
        else:
            folder = Location(place.uri[: magic.start()].rpartition("/")[0])
            pattern = place.uri[len(folder.uri) + 1 :]
            names = [name for name in folder.files() if _matches(name, pattern) and not re.search("(^|/)[._]", name)]
            found = [f"{folder.uri}/{name}" for name in names]
    except OSError as error:
        raise InputError(f"{place}: cannot be read ({error}).") from None
    if not found:
        raise InputError(f"{place}: no {what} files were found there. Check the path.")
    return [Location(uri) for uri in sorted(found, key=_natural_order)]


def partition_values(file: Location, path: str) -> dict[str, str | None]:
    """The columns that Spark and Hive keep in folder names (`year=2020/`) below `path`."""
    root = re.split(r"[*?\[]", Location.of(path).uri)[0]
    folders = file.uri[root.rfind("/") + 1 if root != Location.of(path).uri else len(root) :].split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def starts_with(file: Location, count: int = 8) -> bytes:
    """A file's first bytes, which tell its format."""
    try:
        with file.open() as stream:
            return stream.read(count)
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error}).") from None
