"""A pod's downloads and uploads. A URL is presigned, or is a `file:` URL on a shared volume."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib import request
from urllib.parse import urlsplit

from .._atomic import atomic_file

TRANSFER_ERRORS = (OSError, HTTPException)
_MAX_ATTEMPTS = 5
_TIMEOUT_SECONDS = 30


def read_url(url: str) -> bytes:
    """Read a small file, without retries."""
    with request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        return bytes(response.read())


def download(url: str, path: Path) -> None:
    """Download with retries. A file on a shared volume is linked to, and not copied."""
    _with_retries(lambda: _download_once(url, path))


def upload(url: str, path: Path) -> None:
    """Upload with retries."""
    _with_retries(lambda: _upload_once(url, path))


def _with_retries(transfer: Callable[[], None]) -> None:
    for pause_seconds in range(_MAX_ATTEMPTS - 1):
        with suppress(*TRANSFER_ERRORS):
            transfer()
            return
        time.sleep(pause_seconds)
    transfer()


def _local_path(url: str) -> Path | None:
    if not url.startswith("file:"):
        return None
    return Path(request.url2pathname(urlsplit(url).path))


def _download_once(url: str, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    source = _local_path(url)
    if source is not None:
        path.symlink_to(source.resolve(strict=True))
        return
    with request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file, 2**20)
        if response.length:  # The number of promised bytes that did not arrive.
            raise HTTPException("the download was cut short")


def _upload_once(url: str, path: Path) -> None:
    destination = _local_path(url)
    if destination is not None:
        with atomic_file(destination) as temporary:
            shutil.copyfile(path, temporary)
        return
    headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "binary/octet-stream"}
    with path.open("rb") as file:
        put = request.Request(url, file, headers, method="PUT")
        request.urlopen(put, timeout=_TIMEOUT_SECONDS).close()
