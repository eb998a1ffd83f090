"""Paths on a local disk or in object storage, behind `pyarrow.fs`."""

import contextlib
import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import pyarrow as pa
from pyarrow import fs as arrow_fs

from distgp.errors import DistgpError, InputError

#: Files are copied and hashed in blocks of this size.
BLOCK_BYTES = 1 << 22
#: Object storage moves a file by copying it, and Amazon S3 copies at most 5 GB in one request.
MAX_COPY_BYTES = 5 * 10**9
#: How the names of files end while they are being written. They start with a point.
DRAFT = ".draft"
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)

#: For each output that this process has leased: a check that raises if it may no longer write there.
_guards: dict[str, Callable[[], None]] = {}


@contextlib.contextmanager
def guarding_writes(output: "Location", check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each change to `output`, to what is in it, and to its replacement."""
    _guards[output.uri] = check
    try:
        yield
    finally:
        del _guards[output.uri]


@cache
def _bucket(root: str) -> arrow_fs.FileSystem:
    try:
        return arrow_fs.FileSystem.from_uri(root)[0]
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
        return Location(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        """The form for messages: relative to the working folder where it lies below it."""
        return self.uri.removeprefix(os.getcwd() + os.sep)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def path(self) -> str:
        """The path that `fs` understands."""
        return self.uri if self.is_local else self.uri.partition("://")[2]

    @property
    def fs(self) -> arrow_fs.FileSystem:
        return arrow_fs.LocalFileSystem() if self.is_local else _bucket("/".join(self.uri.split("/")[:3]))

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
            own = (output, f"{output}.partial", *(Location(output).beside(end).uri for end in (DRAFT, ".scratch")))
            if any(f"{self.uri}/".startswith(f"{uri}/") for uri in own):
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
        if self.is_local or self.info().size <= MAX_COPY_BYTES:
            self.fs.move(self.path, target.path)
            return
        # An upload in parts appears only when it is closed. Arrow cannot abort one, so a broken one is deleted.
        try:
            with self.open() as source, target.fs.open_output_stream(target.path, compression=None) as stream:
                shutil.copyfileobj(source, stream, BLOCK_BYTES)
        except BaseException:
            with contextlib.suppress(OSError):
                target.fs.delete_file(target.path)
            raise
        self.fs.delete_file(self.path)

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
