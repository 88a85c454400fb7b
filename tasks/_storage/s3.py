"""Any S3-compatible store."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import S3UploadFailedError
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
)

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._storage.base import RefusedError, StoredFile, UnreadableFileError

_GONE = {"NoSuchKey", "404", "PreconditionFailed", "InvalidObjectState"}
_REFUSED = {"AccessDenied", "SlowDown", "SlowDownRead", "ServiceUnavailable", "InternalError"}
_CUTS_RETRIED = 3
_LINK_SECONDS = 7 * 86400  # The most that S3 allows.
_WINDOW_BYTES = 2**23


def _client(endpoint: str | None = None) -> Any:
    variables = frozenset(item for item in os.environ.items() if item[0][:4] == "AWS_")
    return _client_for(variables, endpoint)


@cache
def _client_for(_environment: object, endpoint: str | None) -> Any:
    config = Config(
        retries={"mode": "standard", "max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 6))},
        max_pool_connections=64,
        connect_timeout=10,
        signature_version="s3v4",
        # Many S3-compatible stores refuse the checksum headers that boto3 sends unasked.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", endpoint_url=endpoint, config=config)


@contextmanager
def _explained(uri: str, verb: str = "read") -> Iterator[tuple[str, str]]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    try:
        yield bucket, key
    except ClientError as error:
        code = error.response["Error"].get("Code", "")
        if code in _GONE:
            raise UnreadableFileError(f"gone or changed since it was listed ({code})") from None
        if code == "NoSuchBucket":
            raise InputError(f'Cannot {verb} {uri}: there is no bucket "{bucket}".') from None
        kind = RefusedError if code in _REFUSED else PixkilnError
        raise kind(f"Cannot {verb} {uri}: {error}. Check the AWS_* variables.") from None
    except (BotoCoreError, S3UploadFailedError) as error:
        raise PixkilnError(f"Cannot {verb} {uri}: {error}. Check the AWS_* variables.") from None


def walk_objects(uri: str, *, deep: bool = True) -> Iterator[StoredFile]:
    with _explained(uri) as (bucket, key):
        prefix = key.rstrip("/") + "/" if key else ""  # So that cats does not match cats2.
        pages = _client().get_paginator("list_objects_v2")
        only = {} if deep else {"Delimiter": "/"}
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, **only):
            for o in page.get("Contents", ()):
                if not o["Key"].endswith("/"):
                    location = f"s3://{bucket}/{o['Key']}"
                    yield StoredFile(o["Key"][len(prefix) :], location, o["Size"], o["ETag"])


def describe_object(uri: str, name: str) -> StoredFile:
    with suppress(UnreadableFileError), _explained(uri) as (bucket, key):
        if key and not key.endswith("/"):
            head = _client().head_object(Bucket=bucket, Key=key)
            return StoredFile(name, uri, head["ContentLength"], head["ETag"])
    return StoredFile(name, uri, 0, "")


def read_object(file: StoredFile, most: int | None, start: int = 0) -> bytes:
    if start >= file.size:
        return b""
    part = {"Range": f"bytes={start}-{start + most - 1}"} if most else {}
    return get_object(file.location, IfMatch=file.stamp, **part)


def get_object(uri: str, **conditions: str) -> bytes:
    with _explained(uri) as (bucket, key):

        def get() -> bytes:
            return bytes(_client().get_object(Bucket=bucket, Key=key, **conditions)["Body"].read())

        for _ in range(_CUTS_RETRIED):  # boto3 retries a request, but not the reading of its body.
            with suppress(IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                return get()
        return get()


class _Ranges(io.RawIOBase):
    def __init__(self, file: StoredFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._file.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = read_object(self._file, len(buffer), self._at)
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


def open_object(file: StoredFile) -> io.BufferedReader:
    """A seekable stream that holds a few megabytes at a time."""
    return io.BufferedReader(_Ranges(file), _WINDOW_BYTES)


def download_object(uri: str, path: Path) -> None:
    with _explained(uri) as (bucket, key):
        _client().download_file(bucket, key, str(path))


def upload_object(path: Path, uri: str) -> None:
    with _explained(uri, "write") as (bucket, key):
        _client().upload_file(str(path), bucket, key)


def presign(uri: str, *, put: bool, endpoint: str | None) -> str:
    with _explained(uri, "share") as (bucket, key):
        method, where = "put_object" if put else "get_object", {"Bucket": bucket, "Key": key}
        return str(_client(endpoint).generate_presigned_url(method, where, _LINK_SECONDS))


def delete_object(uri: str) -> None:
    with suppress(UnreadableFileError), _explained(uri, "delete") as (bucket, key):
        _client().delete_object(Bucket=bucket, Key=key)
