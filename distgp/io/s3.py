"""Clients for S3. Arrow reads and writes the files, and boto3 makes the conditional requests that Arrow cannot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any
from urllib.parse import parse_qsl, urlsplit

from pyarrow import fs as arrow_fs

from distgp.errors import InputError

#: The waits between Arrow's attempts double from 50 ms, so this rides out an outage of about 100 seconds.
ATTEMPTS = 12
#: How long the server may be silent within a request, as it is while it copies a large file.
SILENT_SECONDS = 300
CONNECT_SECONDS = 10
#: What a URI's query may set.
OPTIONS = ("region", "scheme", "endpoint_override")
#: Another request has changed or removed the object, or is doing so.
_CONDITION_FAILED = (404, 409, 412)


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
    """Open a bucket as `FileSystem.from_uri` does, but with more patience than that allows."""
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
    """Return a client for the same server and region as `file_system`'s."""
    import boto3  # which takes a while, and only a job that writes to S3 needs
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
    """The object was not as a conditional request expected it."""


class S3Object:
    """One object, which can be changed on the condition that it is still as it was read."""

    def __init__(self, bucket_uri: str, path: str) -> None:
        self._bucket_uri = bucket_uri
        bucket, _, key = path.partition("/")
        self._name = {"Bucket": bucket, "Key": key}

    @contextmanager
    def _requesting(self) -> Iterator[Any]:
        """Yield the client, and raise its errors as the `OSError`s that Arrow's are."""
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
        """Return its content and its version, which is None if it does not exist."""
        with suppress(_ConditionFailed), self._requesting() as client:
            response = client.get_object(**self._name)
            return response["Body"].read(), response["ETag"]
        return b"", None

    def replace(self, version: str | None, content: bytes) -> None:
        """Write it if it still has this version, and otherwise do nothing."""
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        with suppress(_ConditionFailed), self._requesting() as client:
            client.put_object(**self._name, Body=content, **condition)

    def delete(self, version: str | None) -> None:
        """Remove it if it still has this version, and otherwise do nothing."""
        with suppress(_ConditionFailed), self._requesting() as client:
            client.delete_object(**self._name, IfMatch=version)

    def upload(self, stream: IO[bytes]) -> None:
        """Upload in parts. Until all of them are there, an earlier object of this name stays as it is."""
        with self._requesting() as client:
            client.upload_fileobj(stream, **self._name)
