"""Reading from any S3-compatible store. Nothing here writes to one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._storage.files import StoredFile, UnreadableFileError

_GONE = {"NoSuchKey", "404", "PreconditionFailed", "InvalidObjectState"}


def _client() -> Any:
    return _client_for(frozenset(item for item in os.environ.items() if item[0][:4] == "AWS_"))


@cache
def _client_for(_environment: object) -> Any:
    config = Config(
        retries={"mode": "standard", "max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 6))},
        max_pool_connections=64,
        connect_timeout=10,
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)


@contextmanager
def _explained(uri: str) -> Iterator[tuple[str, str]]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    try:
        yield bucket, key
    except ClientError as error:
        code = error.response["Error"].get("Code", "")
        if code in _GONE:
            raise UnreadableFileError(f"gone or changed since it was listed ({code})") from None
        if code == "NoSuchBucket":
            raise InputError(f'Cannot read {uri}: there is no bucket "{bucket}".') from None
        raise PixkilnError(f"Cannot read {uri}: {error}. Check the AWS_* variables.") from None
    except BotoCoreError as error:
        raise PixkilnError(f"Cannot read {uri}: {error}. Check the AWS_* variables.") from None


def list_objects(uri: str) -> list[StoredFile]:
    with _explained(uri) as (bucket, key):
        prefix = key.rstrip("/") + "/" if key else ""  # So that cats does not match cats2.
        pages = _client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        files = [
            StoredFile(o["Key"][len(prefix) :], f"s3://{bucket}/{o['Key']}", o["Size"], o["ETag"])
            for page in pages
            for o in page.get("Contents", ())
            if not o["Key"].endswith("/")
        ]
    return sorted(files, key=lambda file: file.name)


def describe_object(uri: str, name: str) -> StoredFile:
    try:
        with _explained(uri) as (bucket, key):
            head = _client().head_object(Bucket=bucket, Key=key)
    except UnreadableFileError:
        return StoredFile(name, uri, 0, "")
    return StoredFile(name, uri, head["ContentLength"], head["ETag"])


def read_object(file: StoredFile, most: int | None) -> bytes:
    if not file.size:
        return b""
    with _explained(file.location) as (bucket, key):
        part = {"Range": f"bytes=0-{most - 1}"} if most else {}
        reply = _client().get_object(Bucket=bucket, Key=key, IfMatch=file.stamp, **part)
        content: bytes = reply["Body"].read()
        return content


def download_object(uri: str, path: Path) -> None:
    with _explained(uri) as (bucket, key):
        _client().download_file(bucket, key, str(path))
