"""Paths on a local disk or in object storage, behind `pyarrow.fs`."""

import contextlib
import errno
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs as arrow_fs

from distgp.errors import DistgpError, InputError
from distgp.io import s3

#: Files are copied and hashed in blocks of this size.
BLOCK_BYTES = 1 << 22
#: Object storage moves a file by copying it, and Amazon S3 copies at most 5 GB in one request.
MAX_COPY_BYTES = 5 * 10**9
#: How the names of files end while they are being written. They start with a point.
DRAFT = ".draft"
#: The options at the end of a URI, as in `?region=eu-west-1`. Any other question mark belongs to a name or a pattern.
_QUERY = re.compile(r"\?\w+=[^?]*$")
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)

#: For each output that this process has leased: a check that raises if it may no longer write there.
_guards: dict["Location", Callable[[], None]] = {}


@contextlib.contextmanager
def guarding_writes(output: "Location", check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each change to `output`, to what is in it, and to its replacement."""
    _guards[output] = check
    try:
        yield
    finally:
        del _guards[output]


@cache
def _bucket(root: str) -> arrow_fs.FileSystem:
    try:
        return s3.file_system(root) if root.startswith("s3://") else arrow_fs.FileSystem.from_uri(root)[0]
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{root}: cannot be opened ({error}).") from None


@contextlib.contextmanager
def naming_write_errors(place: object, elsewhere: str = "choose another --out") -> Iterator[None]:
    """The system's own messages name no path, or that of a hidden draft."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = f"the disk is full. Make room or {elsewhere}, and repeat the command: finished work is kept"
            raise DistgpError(f"{place}: cannot be written, {problem}.") from None
        if error.errno in _UNWRITABLE:
            cause = os.strerror(error.errno)
            raise InputError(
                f"{place}: cannot be written ({cause}). Check its folder's rights, or {elsewhere}."
            ) from None
        raise


@dataclass(frozen=True)
class Location:
    """An absolute path or a URI such as `s3://bucket/key`. It pickles as its text, and so carries no credentials."""

    uri: str

    @staticmethod
    def of(path: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(path, Location):
            return path
        text = os.fspath(path).removeprefix("file://")
        if "://" not in text:
            return Location(os.path.abspath(os.path.expanduser(text)))
        if re.match("s3://[^/]*@", text):
            raise InputError("An s3:// URI must not hold keys, because it is saved. Set AWS_ACCESS_KEY_ID instead.")
        given = Location(text)
        return given._at(given.plain.rstrip("/"))

    @property
    def plain(self) -> str:
        """The URI without its query."""
        return self.uri if self.is_local else _QUERY.sub("", self.uri)

    def _at(self, plain: str) -> "Location":
        """Return another place with this one's query."""
        return Location(plain + self.uri.removeprefix(self.plain))

    def with_ending(self, ending: str) -> "Location":
        return self._at(self.plain + ending)

    def __str__(self) -> str:
        """The form for messages: relative to the working folder where it lies below it."""
        return self.uri.removeprefix(os.getcwd() + os.sep)

    def __truediv__(self, name: str) -> "Location":
        return self.with_ending(f"/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def name(self) -> str:
        return self.plain.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return self._at(self.plain.rpartition("/")[0] or "/")

    @property
    def path(self) -> str:
        """The path that `fs` understands."""
        if self.is_local:
            return self.uri
        root = urlsplit(self._root)
        below = self.plain.removeprefix(f"{root.scheme}://{root.netloc}")
        user, _, host = root.netloc.rpartition("@")
        if root.scheme in ("hdfs", "viewfs"):
            return below or "/"
        if root.scheme in ("abfs", "abfss") and re.search("[.:]", host):  # It names an account, and not a container.
            return user + below if user and host.endswith(".dfs.core.windows.net") else below.removeprefix("/")
        return host + below

    @property
    def _root(self) -> str:
        """The URI of its bucket or its server, with the query."""
        return self._at("/".join(self.plain.split("/")[:3])).uri

    @property
    def s3_object(self) -> s3.S3Object | None:
        return s3.S3Object(self._root, self.path) if self.uri.startswith("s3://") else None

    @property
    def fs(self) -> arrow_fs.FileSystem:
        return arrow_fs.LocalFileSystem() if self.is_local else _bucket(self._root)

    def beside(self, ending: str) -> "Location":
        """A hidden neighbour, named after this."""
        return self.parent / f".{self.name}{ending}"

    def info(self) -> arrow_fs.FileInfo:
        return self.fs.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != arrow_fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == arrow_fs.FileType.Directory

    def files(self) -> list[str]:
        """The relative names of all files below this folder, sorted; none if it does not exist."""
        found = self.fs.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True, recursive=True))
        return sorted(info.path[len(self.path) + 1 :] for info in found if info.is_file)

    def children(self) -> list["Location"]:
        """The files and folders directly in this folder; none if it does not exist."""
        found = self.fs.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True))
        return [self / info.base_name for info in found]

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.uri, exist_ok=True)

    def open(self) -> pa.NativeFile:
        """Open for random-access reading."""
        return self.fs.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def _check_guards(self) -> None:
        for output, check in list(_guards.items()):
            own = (output, output.with_ending(".partial"), output.beside(DRAFT), output.beside(".scratch"))
            if any(f"{self.plain}/".startswith(f"{place.plain}/") for place in own):
                check()

    @contextlib.contextmanager
    def writer(self, draft: "Location | None" = None) -> Iterator[pa.NativeFile]:
        """A stream whose bytes appear here only if the block ends without an error."""
        draft = draft or self.parent / f".{uuid.uuid4().hex}{DRAFT}"
        try:
            with naming_write_errors(self):
                self.parent.make_folder()
                with self.fs.open_output_stream(draft.path, compression=None) as stream:
                    yield stream
                self._check_guards()
                draft._move_to(self)
        except BaseException:
            with contextlib.suppress(OSError, DistgpError):
                draft.delete()
            raise

    def _move_to(self, target: "Location") -> None:
        if self.s3_object:
            self.copy_within_storage(target)
            self.fs.delete_file(self.path)
        else:
            self.fs.move(self.path, target.path)

    def copy_within_storage(self, target: "Location") -> None:
        """Copy this file to another place in the same object storage, wholly or not at all."""
        target._check_guards()
        if target.s3_object and self.info().size > MAX_COPY_BYTES:
            with self.open() as stream:  # Arrow cannot abort a broken upload, so boto3 makes this one.
                target.s3_object.upload(stream)
        else:
            self.fs.copy_file(self.path, target.path)

    def write(self, content: bytes) -> None:
        self._check_guards()
        # One upload is whole or absent by itself, and moving an object would copy it.
        with self.writer() if self.is_local else self.fs.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)

    def copy_to(self, target: "Location") -> None:
        with self.open() as source, target.writer() as stream:
            while block := source.read(BLOCK_BYTES):
                stream.write(block)

    def delete(self) -> None:
        """Remove this file or folder, if it exists."""
        self._check_guards()
        kind = self.info().type
        # Object storage may drop an empty folder by itself.
        with naming_write_errors(self), contextlib.suppress(FileNotFoundError):
            if kind == arrow_fs.FileType.Directory:
                self.fs.delete_dir(self.path)
            elif kind != arrow_fs.FileType.NotFound:
                self.fs.delete_file(self.path)

    def sha256(self) -> str:
        checksum = hashlib.sha256()
        with self.open() as stream:
            while block := stream.read(BLOCK_BYTES):
                checksum.update(block)
        return checksum.hexdigest()
