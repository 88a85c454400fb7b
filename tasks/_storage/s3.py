"""The store for s3:// URIs, on AWS or on any S3-compatible service."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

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
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._storage.base import (
    FolderFilter,
    RefusedError,
    Store,
    StoredFile,
    UnreadableFileError,
)

_GONE_CODES = {"NoSuchKey", "404", "PreconditionFailed", "InvalidObjectState"}
_REFUSED_CODES = {"AccessDenied", "SlowDown", "SlowDownRead", "ServiceUnavailable", "InternalError"}
_BODY_ERRORS = (IncompleteReadError, ReadTimeoutError, ResponseStreamingError)
_MAX_BODY_ATTEMPTS = 4
_DELETE_THREADS = 16
_PRESIGNED_URL_SECONDS = 7 * 86400  # The longest that S3 allows.
_WINDOW_BYTES = 2**23  # How much of a streamed object one request reads.


class S3Store(Store):
    def describe(self, location: str, name: str) -> StoredFile:
        bucket, key = _split_uri(location)
        if key and not key.endswith("/"):
            with suppress(UnreadableFileError), _translate_errors(location):
                head = _client().head_object(Bucket=bucket, Key=key)
                return StoredFile(name, location, head["ContentLength"], head["ETag"])
        return StoredFile(name, location, 0, "")

    def walk(self, folder: str, enter: FolderFilter) -> Iterator[StoredFile]:
        # S3 lists all keys under a prefix at once, so `enter` has no subfolders to skip.
        return _list_objects(folder, recursive=True)

    def names_in(self, folder: str) -> list[str]:
        return sorted(file.name for file in _list_objects(folder, recursive=False))

    def read_file(self, file: StoredFile, max_bytes: int | None) -> bytes:
        return _read_range(file, 0, max_bytes)

    def open_file(self, file: StoredFile) -> IO[bytes]:
        return io.BufferedReader(_RangeReader(file), _WINDOW_BYTES)

    def read(self, location: str) -> bytes | None:
        try:
            return _get_object(location)
        except UnreadableFileError:
            return None

    def download(self, location: str, path: Path) -> None:
        bucket, key = _split_uri(location)
        with _translate_errors(location):
            _client().download_file(bucket, key, str(path))

    def upload(self, path: Path, location: str) -> None:
        bucket, key = _split_uri(location)
        with _translate_errors(location, "write"):
            _client().upload_file(str(path), bucket, key)

    def remove(self, folder: str, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_DELETE_THREADS) as pool:
            list(pool.map(_delete_object, (f"{folder}/{name}" for name in names)))

    @contextmanager
    def _draft(self, location: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch) / "draft"
            yield draft
            self.upload(draft, location)


def presign(uri: str, *, put: bool, endpoint: str | None) -> str:
    """A URL with which anyone can download the object, or upload it if `put` is set."""
    bucket, key = _split_uri(uri)
    method = "put_object" if put else "get_object"
    arguments = {"Bucket": bucket, "Key": key}
    with _translate_errors(uri, "share"):
        url = _client(endpoint).generate_presigned_url(method, arguments, _PRESIGNED_URL_SECONDS)
    return str(url)


def _client(endpoint: str | None = None) -> Any:
    aws_variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _cached_client(aws_variables, endpoint)


@cache
def _cached_client(_aws_variables: object, endpoint: str | None) -> Any:
    """The variables are part of the cache key, so that changing one gives a new client."""
    config = Config(
        retries={"mode": "standard", "max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 6))},
        max_pool_connections=64,
        connect_timeout=10,
        signature_version="s3v4",
        # Many S3-compatible stores refuse the checksum headers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", endpoint_url=endpoint, config=config)


def _split_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


@contextmanager
def _translate_errors(uri: str, verb: str = "read") -> Iterator[None]:
    """Turn boto3's exceptions into pixkiln's, with a message that names the object."""
    try:
        yield
    except ClientError as error:
        code = error.response["Error"].get("Code", "")
        if code in _GONE_CODES:
            raise UnreadableFileError(f"gone or changed since it was listed ({code})") from None
        if code == "NoSuchBucket":
            bucket, _ = _split_uri(uri)
            raise InputError(f'Cannot {verb} {uri}: there is no bucket "{bucket}".') from None
        error_type = RefusedError if code in _REFUSED_CODES else PixkilnError
        raise error_type(f"Cannot {verb} {uri}: {error}. Check the AWS_* variables.") from None
    except (BotoCoreError, S3UploadFailedError) as error:
        raise PixkilnError(f"Cannot {verb} {uri}: {error}. Check the AWS_* variables.") from None


def _list_objects(uri: str, *, recursive: bool) -> Iterator[StoredFile]:
    bucket, folder = _split_uri(uri)
    prefix = folder.rstrip("/") + "/" if folder else ""  # So that "cats" does not match "cats2".
    options = {} if recursive else {"Delimiter": "/"}
    with _translate_errors(uri):
        paginator = _client().get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **options):
            for item in page.get("Contents", ()):
                key = item["Key"]
                if not key.endswith("/"):  # Such a key only marks a folder.
                    name = key[len(prefix) :]
                    yield StoredFile(name, f"s3://{bucket}/{key}", item["Size"], item["ETag"])


def _read_range(file: StoredFile, start: int, max_bytes: int | None) -> bytes:
    """Fails if the object has changed since it was listed."""
    if start >= file.size:
        return b""
    options = {"Range": f"bytes={start}-{start + max_bytes - 1}"} if max_bytes else {}
    return _get_object(file.location, IfMatch=file.stamp, **options)


def _get_object(uri: str, **options: str) -> bytes:
    bucket, key = _split_uri(uri)
    with _translate_errors(uri):
        return _get_body(bucket, key, options)


# boto3 retries a request that fails, but not a response whose body is cut off.
@retry(
    retry=retry_if_exception_type(_BODY_ERRORS),
    stop=stop_after_attempt(_MAX_BODY_ATTEMPTS),
    reraise=True,
)
def _get_body(bucket: str, key: str, options: dict[str, str]) -> bytes:
    response = _client().get_object(Bucket=bucket, Key=key, **options)
    return bytes(response["Body"].read())


def _delete_object(uri: str) -> None:
    bucket, key = _split_uri(uri)
    with suppress(UnreadableFileError), _translate_errors(uri, "delete"):
        _client().delete_object(Bucket=bucket, Key=key)


class _RangeReader(io.RawIOBase):
    """An object as a seekable stream. Each read is one range request."""

    def __init__(self, file: StoredFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._file.size
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = _read_range(self._file, self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
