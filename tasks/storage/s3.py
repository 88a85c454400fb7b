"""The store for s3:// URIs, on AWS or on any S3-compatible service."""

import io
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from botocore.exceptions import (
    ClientError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
)

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.runtime.retries import retry
from pixkiln.tasks.storage.base import FolderFilter, Store, StoredFile, UnreadableFileError
from pixkiln.tasks.storage.s3_client import (
    BusyError,
    DeniedError,
    client,
    split_uri,
    translate_errors,
)

_BODY_ERRORS = (IncompleteReadError, ReadTimeoutError, ResponseStreamingError)
_MAX_BODY_ATTEMPTS = 4
_MAX_BUSY_IN_A_ROW = 32
_DELETE_THREADS = 16
_WINDOW_BYTES = 2**23  # How much of a streamed object one request reads.
_MIN_PART_BYTES = 5 * 2**20  # S3's limit for each part of a multipart upload but the last.
_MAX_PART_BYTES = 2**32
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")


class S3Store(Store):
    def __init__(self) -> None:
        self._busy_in_a_row = 0

    def describe(self, location: str, name: str) -> StoredFile:
        bucket, key = split_uri(location)
        if key and not key.endswith("/"):
            with self._unless_missing(location), translate_errors(location):
                head = client().head_object(Bucket=bucket, Key=key)
                return StoredFile(name, location, head["ContentLength"], head["ETag"])
        return StoredFile(name, location, 0, "")

    def modified_at(self, location: str) -> float:
        bucket, key = split_uri(location)
        with self._unless_missing(location), translate_errors(location):
            time = client().head_object(Bucket=bucket, Key=key).get("LastModified")
            return float(time.timestamp()) if time else 0.0
        return 0.0

    def walk(self, folder: str, enter: FolderFilter) -> Iterator[StoredFile]:
        # S3 lists all keys under a prefix at once, so `enter` has no subfolders to skip.
        return _list_objects(folder, recursive=True)

    def names_in(self, folder: str) -> list[str]:
        return [file.name for file in _list_objects(folder, recursive=False)]

    def read_file(self, file: StoredFile, max_bytes: int | None) -> bytes:
        with self._stopping_in_an_outage():
            return _read_range(file, 0, max_bytes)

    def open_file(self, file: StoredFile) -> IO[bytes]:
        return io.BufferedReader(_RangeReader(file), _WINDOW_BYTES)

    def read(self, location: str) -> bytes | None:
        with self._unless_missing(location):
            return _get_object(location)
        return None

    def download(self, location: str, path: Path) -> None:
        bucket, key = split_uri(location)
        with translate_errors(location):
            client().download_file(bucket, key, str(path))

    def upload(self, path: Path, location: str) -> None:
        bucket, key = split_uri(location)
        with translate_errors(location, "write"):
            client().upload_file(str(path), bucket, key)

    def upload_new(self, path: Path, location: str) -> bool:
        bucket, key = split_uri(location)
        with suppress(UnreadableFileError), translate_errors(location, "write"):
            with path.open("rb") as body:
                client().put_object(Bucket=bucket, Key=key, Body=body, IfNoneMatch="*")
            return True
        if not self.describe(location, "").stamp:
            raise PixkilnError(f"Cannot write {location}: the store refuses a conditional write.")
        return False

    def extend(self, location: str, tail: IO[bytes]) -> None:
        file = self.describe(location, "")
        try:
            if file.size >= _MIN_PART_BYTES:
                _extend_in_store(file, tail)
                return
            with self.writing(location) as draft, draft.open("wb") as content:
                content.write(self.read_file(file, None))
                shutil.copyfileobj(tail, content)
        except UnreadableFileError:
            raise PixkilnError(f"{location} changed while it was extended. Run it again.") from None

    def remove(self, folder: str, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_DELETE_THREADS) as pool:
            list(pool.map(_delete_object, (f"{folder}/{name}" for name in names)))

    @contextmanager
    def _draft(self, location: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch) / "draft"
            yield draft
            self.upload(draft, location)

    @contextmanager
    def _unless_missing(self, location: str) -> Iterator[None]:
        """Leave the block without an error if there is no such object."""
        try:
            with suppress(UnreadableFileError), self._stopping_in_an_outage():
                yield
        except DeniedError:
            if not _listing_lacks(location):
                raise

    @contextmanager
    def _stopping_in_an_outage(self) -> Iterator[None]:
        """Callers skip a refused object. In an outage they would retry every one, for hours."""
        busy = False
        try:
            yield
        except BusyError as error:
            busy = True
            if self._busy_in_a_row >= _MAX_BUSY_IN_A_ROW:
                raise PixkilnError(str(error)) from None
            raise
        finally:
            self._busy_in_a_row = self._busy_in_a_row + 1 if busy else 0


def _listing_lacks(uri: str) -> bool:
    """Whether a listing shows that the object does not exist. False if it may not be listed."""
    bucket, key = split_uri(uri)
    with translate_errors(uri), suppress(ClientError):
        page = client().list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
        return all(item["Key"] != key for item in page.get("Contents", ()))
    return False


def _list_objects(uri: str, *, recursive: bool) -> Iterator[StoredFile]:
    """Sorted by name. A listing that arrives in another order has to be held in memory."""
    bucket, _ = split_uri(uri)
    pages = _list_pages(uri, recursive=recursive)
    first_page = next(pages, [])
    files = chain(first_page, chain.from_iterable(pages))
    names = [file.name for file in first_page]
    if bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES) or names != sorted(names):
        yield from sorted(files, key=attrgetter("name"))
    else:
        yield from files


def _list_pages(uri: str, *, recursive: bool) -> Iterator[list[StoredFile]]:
    bucket, folder = split_uri(uri)
    prefix = folder.rstrip("/") + "/" if folder else ""  # So that "cats" does not match "cats2".
    options = {} if recursive else {"Delimiter": "/"}
    with translate_errors(uri, "list"):
        paginator = client().get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **options):
            files = []
            for item in page.get("Contents", ()):
                key = item["Key"]
                if not key.endswith("/"):  # Such a key only marks a folder.
                    location = f"s3://{bucket}/{key}"
                    name = key[len(prefix) :]
                    files.append(StoredFile(name, location, item["Size"], item["ETag"]))
            yield files


def _read_range(file: StoredFile, start: int, max_bytes: int | None) -> bytes:
    """Fails if the object has changed since it was listed."""
    if start >= file.size:
        return b""
    options = {"Range": f"bytes={start}-{start + max_bytes - 1}"} if max_bytes else {}
    return _get_object(file.location, IfMatch=file.stamp, **options)


def _get_object(uri: str, **options: str) -> bytes:
    bucket, key = split_uri(uri)

    def get_body() -> bytes:
        return bytes(client().get_object(Bucket=bucket, Key=key, **options)["Body"].read())

    # boto3 retries a request that fails, but not a response whose body is cut off.
    with translate_errors(uri):
        return retry(
            get_body, lambda error: isinstance(error, _BODY_ERRORS), attempts=_MAX_BODY_ATTEMPTS
        )


def _extend_in_store(file: StoredFile, tail: IO[bytes]) -> None:
    """A multipart upload whose first parts the store copies from the object itself."""
    bucket, key = split_uri(file.location)
    source = {"Bucket": bucket, "Key": key}
    count = math.ceil(file.size / _MAX_PART_BYTES)
    with translate_errors(file.location, "write"):
        upload = source | {"UploadId": client().create_multipart_upload(**source)["UploadId"]}
        try:
            tags = []
            for part in range(count):
                start, end = (file.size * edge // count for edge in (part, part + 1))
                copied = client().upload_part_copy(
                    **upload,
                    PartNumber=part + 1,
                    CopySource=source,
                    CopySourceIfMatch=file.stamp,
                    CopySourceRange=f"bytes={start}-{end - 1}",
                )
                tags.append(copied["CopyPartResult"]["ETag"])
            with tempfile.TemporaryFile() as body:  # boto3 rewinds a stream to its very start.
                shutil.copyfileobj(tail, body)
                body.seek(0)
                tags.append(client().upload_part(**upload, PartNumber=count + 1, Body=body)["ETag"])
            parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
            client().complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(ClientError):  # Otherwise the parts are billed.
                client().abort_multipart_upload(**upload)
            raise


def _delete_object(uri: str) -> None:
    bucket, key = split_uri(uri)
    with suppress(UnreadableFileError), translate_errors(uri, "delete"):
        client().delete_object(Bucket=bucket, Key=key)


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
