"""Paths on a local disk or in object storage.

`pyarrow.fs` reads and writes the files. On S3, boto3 makes the conditional requests that Arrow cannot.
"""

import contextlib
import errno
import hashlib
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any
from urllib.parse import parse_qsl, urlsplit

import pyarrow as pa
from pyarrow import fs as arrow_fs

from distgp.errors import DistgpError, InputError

#: The waits between Arrow's attempts double from 50 ms, so this many outlast an outage of about 100 seconds.
ATTEMPTS = 12
#: How long the server may be silent within a request, as it is while it copies a large file.
SILENT_SECONDS = 300
CONNECT_SECONDS = 10
#: The options that the query of an s3:// URI may set.
OPTIONS = ("region", "scheme", "endpoint_override")
#: The HTTP statuses which say that another request has changed or removed the object, or is doing so.
_CONDITION_FAILED = (404, 409, 412)
#: Files are copied and hashed in blocks of this size.
BLOCK_BYTES = 1 << 22
#: Object storage moves a file by copying it, and Amazon S3 copies at most 5 GB in one request.
MAX_COPY_BYTES = 5 * 10**9
#: The ending of a file's hidden name while it is being written.
DRAFT = ".draft"
#: The options at the end of a URI, as in `?region=eu-west-1`. Any other question mark belongs to a name or a pattern.
_QUERY = re.compile(r"\?\w+=[^?]*$")
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)
#: For each output that this process has leased, a check that raises if the lease is lost.
_guards: dict["Location", Callable[[], None]] = {}


def _options(bucket_uri: str) -> tuple[str | None, str | None]:
    """Return the region that the URI names, and the URL of the server if that is not Amazon's."""
    query = dict(parse_qsl(urlsplit(bucket_uri).query))
    if unknown := sorted(query.keys() - OPTIONS):
        raise InputError(f'{bucket_uri}: "{unknown[0]}" is no option of an s3:// URI. Use {", ".join(OPTIONS)}.')
    named = (query.get("endpoint_override"), os.environ.get("AWS_ENDPOINT_URL_S3"), os.environ.get("AWS_ENDPOINT_URL"))
    endpoint = next(filter(None, named), None)
    if endpoint and "://" not in endpoint:
        endpoint = f"{query.get('scheme', 'https')}://{endpoint}"
    return query.get("region"), endpoint


@cache
def file_system(bucket_uri: str) -> arrow_fs.S3FileSystem:
    """Open a bucket as `FileSystem.from_uri` does, but with more retries and longer timeouts."""
    region, endpoint = _options(bucket_uri)
    if not (region or endpoint):
        region = arrow_fs.resolve_s3_region(urlsplit(bucket_uri).netloc)
    return arrow_fs.S3FileSystem(
        region=region,
        endpoint_override=endpoint,
        request_timeout=SILENT_SECONDS,
        connect_timeout=CONNECT_SECONDS,
        retry_strategy=arrow_fs.AwsDefaultS3RetryStrategy(ATTEMPTS),
    )


@cache
def _client(bucket_uri: str) -> Any:
    """Return a boto3 client for the server and the region that `file_system` uses."""
    import boto3  # It is slow to import, and only jobs that write to S3 need it.
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        read_timeout=SILENT_SECONDS,
        connect_timeout=CONNECT_SECONDS,
        ignore_configured_endpoint_urls=True,
        request_checksum_calculation="when_required",  # Many servers other than Amazon's reject the newer checksums.
    )
    region = file_system(bucket_uri).region or None
    return boto3.Session().client("s3", region, endpoint_url=_options(bucket_uri)[1], config=config)


class _ConditionFailed(OSError):
    """The error for an object that was not as a conditional request expected."""


class S3Object:
    """An object on S3 that can be changed on the condition that nobody has changed it since it was read."""

    def __init__(self, bucket_uri: str, path: str) -> None:
        self._bucket_uri = bucket_uri
        bucket, _, key = path.partition("/")
        self._name = {"Bucket": bucket, "Key": key}

    @contextmanager
    def _requesting(self) -> Iterator[Any]:
        """Yield the boto3 client, and turn its errors into `OSError`, as Arrow does."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield _client(self._bucket_uri)
        except ClientError as error:
            is_condition = error.response["ResponseMetadata"]["HTTPStatusCode"] in _CONDITION_FAILED
            has_bucket = error.response["Error"]["Code"] != "NoSuchBucket"
            raise (_ConditionFailed if is_condition and has_bucket else OSError)(str(error)) from None
        except BotoCoreError as error:
            raise OSError(str(error)) from None

    def read(self) -> tuple[bytes, str | None]:
        """Return the object's content and its version, which is None if the object does not exist."""
        with suppress(_ConditionFailed), self._requesting() as client:
            response = client.get_object(**self._name)
            return response["Body"].read(), response["ETag"]
        return b"", None

    def replace(self, version: str | None, content: bytes) -> None:
        """Write the object if it still has this version, and otherwise do nothing."""
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        with suppress(_ConditionFailed), self._requesting() as client:
            client.put_object(**self._name, Body=content, **condition)

    def delete(self, version: str | None) -> None:
        """Remove the object if it still has this version, and otherwise do nothing."""
        with suppress(_ConditionFailed), self._requesting() as client:
            client.delete_object(**self._name, IfMatch=version)

    def upload(self, stream: IO[bytes]) -> None:
        """Upload a stream in parts. An earlier object of this name stays until all parts have arrived."""
        with self._requesting() as client:
            client.upload_fileobj(stream, **self._name)


@contextlib.contextmanager
def guarding_writes(output: "Location", check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each change to `output`, to the files in it, or to its draft."""
    _guards[output] = check
    try:
        yield
    finally:
        del _guards[output]


@cache
def _bucket(root: str) -> arrow_fs.FileSystem:
    try:
        return file_system(root) if root.startswith("s3://") else arrow_fs.FileSystem.from_uri(root)[0]
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{root}: cannot be opened ({error}).") from None


@contextlib.contextmanager
def naming_write_errors(place: object, elsewhere: str = "choose another --out") -> Iterator[None]:
    """Turn a full disk or missing rights into an error that names `place` and the way out.

    The system's own messages name no path, or only that of a hidden draft.
    """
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
        """Return the location of a path, which may be relative, or of a URI."""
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
        """Return another location with the same query as this one."""
        return Location(plain + self.uri.removeprefix(self.plain))

    def with_ending(self, ending: str) -> "Location":
        return self._at(self.plain + ending)

    def __str__(self) -> str:
        """Return the form for messages, which is relative if the location lies below the working folder."""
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
        if root.scheme in ("abfs", "abfss") and re.search("[.:]", host):  # The host is an account, not a container.
            return user + below if user and host.endswith(".dfs.core.windows.net") else below.removeprefix("/")
        return host + below

    @property
    def _root(self) -> str:
        """The URI of the bucket or the server, with the query."""
        return self._at("/".join(self.plain.split("/")[:3])).uri

    @property
    def s3_object(self) -> S3Object | None:
        return S3Object(self._root, self.path) if self.uri.startswith("s3://") else None

    @property
    def fs(self) -> arrow_fs.FileSystem:
        return arrow_fs.LocalFileSystem() if self.is_local else _bucket(self._root)

    def beside(self, ending: str) -> "Location":
        """Return the hidden neighbour `.NAME` + `ending`."""
        return self.parent / f".{self.name}{ending}"

    def info(self) -> arrow_fs.FileInfo:
        return self.fs.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != arrow_fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == arrow_fs.FileType.Directory

    def files(self) -> list[str]:
        """Return the sorted relative names of all files below this folder. A missing folder has none."""
        found = self.fs.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True, recursive=True))
        return sorted(info.path[len(self.path) + 1 :] for info in found if info.is_file)

    def children(self) -> list["Location"]:
        """Return the files and folders directly in this folder. A missing folder has none."""
        found = self.fs.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True))
        return [self / info.base_name for info in found]

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.uri, exist_ok=True)

    def open(self) -> pa.NativeFile:
        """Open the file for random-access reading."""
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
        """Yield a stream whose bytes appear at this location only if the block ends without an error."""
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
        # An upload is atomic by itself, and moving an object into place would copy it.
        with self.writer() if self.is_local else self.fs.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)

    def copy_to(self, target: "Location") -> None:
        with self.open() as source, target.writer() as stream:
            while block := source.read(BLOCK_BYTES):
                stream.write(block)

    def link_or_copy_to(self, target: "Location") -> None:
        """Copy a file that never changes. Within one local file system the copy is a hard link, and takes no room."""
        if self.is_local and target.is_local:
            target.delete()
            with contextlib.suppress(OSError):
                target.parent.make_folder()
                return os.link(self.path, target.path)
        return self.copy_to(target)

    def relative_to(self, folder: "Location") -> str | None:
        """Return the path from a folder to this location, if both are local."""
        return os.path.relpath(self.uri, folder.uri) if self.is_local and folder.is_local else None

    def places(self, path: str, relative: str | None) -> list["Location"]:
        """Return where to look for what a record in this folder refers to: beside the folder, and then at its path."""
        moved = [os.path.join(self.uri, relative)] if relative and self.is_local else []
        return [Location.of(place) for place in (*moved, path)]

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        """Yield a local path of this file, or of a temporary copy if it is remote. A memory map outlives the copy."""
        if self.is_local:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Location.of(folder) / self.name
            self.copy_to(copy)
            yield copy.path

    def delete(self) -> None:
        """Remove this file or folder, if it exists."""
        self._check_guards()
        file_type = self.info().type
        # Object storage may drop an empty folder by itself.
        with naming_write_errors(self), contextlib.suppress(FileNotFoundError):
            if file_type == arrow_fs.FileType.Directory:
                self.fs.delete_dir(self.path)
            elif file_type != arrow_fs.FileType.NotFound:
                self.fs.delete_file(self.path)

    def sha256(self) -> str:
        checksum = hashlib.sha256()
        with self.open() as stream:
            while block := stream.read(BLOCK_BYTES):
                checksum.update(block)
        return checksum.hexdigest()
