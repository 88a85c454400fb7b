"""Remote files, and cached downloads that resume, retry, use mirrors and verify checksums."""

import fcntl
import hashlib
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import parse_qsl

import httpx

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.runtime.home import (
    cache,
    cached_folder,
    fingerprint,
    is_cached,
    record_checksums,
)
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.runtime.retries import retry
from pixkiln.tasks.storage.base import UnreadableFileError, is_url, redact_url
from pixkiln.tasks.storage.store import describe_file, open_file, store_for

TIMEOUT = httpx.Timeout(30, connect=5)
_READ_BYTES = 2**20
_SIGNING_PARAMETERS = {
    "x-amz-signature": r"x-amz-.*",
    "x-goog-signature": r"x-goog-.*",
    # CloudFront, and the older signatures of S3 and Google Cloud Storage.
    "signature": r"signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|x-amz-.*",
    # Azure's shared access signatures.
    "sig": r"sig|s[eiprstv]|sip|spr|srt|sk(oid|tid|[estv])",
}
"""For the parameter that holds a link's signature, all those that change when it is renewed."""

log = logging.getLogger(__name__)
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
_BACKOFF_SECONDS = 1.0


class ChecksumError(InputError):
    """A file does not have the expected checksum."""


@dataclass(frozen=True)
class Remote:
    """One place from which a file can be downloaded."""

    location: str
    """An http(s) URL, an s3:// URI or a local path."""
    checksum: str | None
    """`md5:...` or `sha256:...`"""


def split_checksum(location: str) -> Remote:
    """Separate a location from the `#sha256=...` or `#md5=...` at its end, if it has one."""
    match = re.fullmatch(r"(?P<location>.*)#(?P<algorithm>md5|sha256)=(?P<digest>\w*)", location)
    if not match:
        return Remote(location, None)
    return Remote(match["location"], f"{match['algorithm']}:{match['digest']}")


def verify(copy: str, remote: Remote) -> None:
    """Raise `ChecksumError` if `remote` has a checksum and the file at `copy` does not match it."""
    if not remote.checksum:
        return
    algorithm, _, expected = remote.checksum.partition(":")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    try:
        with open_file(describe_file(copy, "")) as file:
            while block := file.read(_READ_BYTES):
                digest.update(block)
    except UnreadableFileError as error:
        raise PixkilnError(f"{copy} is {error}.") from None
    if digest.hexdigest() != expected.lower():
        raise ChecksumError(
            f"{redact_url(remote.location)} has the wrong checksum: {algorithm} "
            f"{digest.hexdigest()}, where {expected} was expected."
        )


def cache_key(remote: Remote) -> str:
    """A file is identified by its checksum, or else by its address and current stamp.

    A stamp alone is not enough, because many servers make their ETag from the file's time and size.
    """
    if remote.checksum:
        return fingerprint(remote.checksum)[:32]
    location = remote.location
    stamp = current_stamp(location, TIMEOUT)
    if not is_url(location):
        return fingerprint((location, stamp))[:32]
    url = httpx.URL(location)
    query = _without_signature(url.query.decode())
    return fingerprint((redact_url(location), stamp), url.username, query)[:32]


def _without_signature(query: str) -> list[tuple[str, str]]:
    """The parameters that may choose the file. Those that only grant access are left out."""
    # Latin-1 keeps any two different bytes apart.
    parameters = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
    names = {name.lower() for name, _ in parameters}
    for signature, pattern in _SIGNING_PARAMETERS.items():
        signing = {name for name in names if re.fullmatch(pattern, name)}
        # A signature comes with an expiry or a key. Alone, it may be what names the file.
        if signature in signing and len(signing) > 1:
            return [(name, value) for name, value in parameters if name.lower() not in signing]
    return parameters


def current_stamp(location: str, timeout: httpx.Timeout) -> str:
    """Text that changes whenever the remote file may have changed."""
    if not is_url(location):
        return describe_file(location, "").stamp
    # A presigned URL refuses HEAD, so this starts a GET and reads only the headers.
    with httpx.stream("GET", location, follow_redirects=True, timeout=timeout) as response:
        headers = response.raise_for_status().headers
    validators = [headers.get("ETag"), headers.get("Last-Modified")]
    if not any(validators):  # A change cannot be detected, so the file is never reused.
        return f"unknown at {time.time_ns()}"
    return f"{validators} {headers.get('Content-Length')}"


def already_fetched(remotes: Sequence[Remote]) -> Path | None:
    """The cached copy of any of `remotes` that has a checksum. This needs no network."""
    for remote in remotes:
        if remote.checksum:
            folder = cache() / "downloads" / cache_key(remote)
            if is_cached(folder) or _adopt(folder, remote):
                return folder / "file"
    return None


def _adopt(folder: Path, remote: Remote) -> bool:
    """Keep a download whose record is lost or damaged, if the file itself is right."""
    try:
        verify(str(folder / "file"), remote)
    except (ChecksumError, OSError):
        return False
    record_checksums(folder)
    return True


def fetch(remotes: Sequence[Remote]) -> Path:
    """The path of a cached copy, from the first of `remotes` that can be downloaded."""
    cached = already_fetched(remotes)
    if cached:
        return cached
    messages = []
    error_type: type[Exception] = PixkilnError
    for remote in remotes:
        try:
            return _fetch_one(remote)
        except (PixkilnError, UnreadableFileError, httpx.HTTPError, httpx.InvalidURL) as error:
            messages.append(_describe_failure(remote, error))
            if isinstance(error, InputError):
                error_type = InputError
            if remote is not remotes[-1]:
                log.warning(f"{messages[-1]} Trying the next source.")
    raise error_type("The download failed. " + " ".join(messages))


def is_reachable(remote: Remote, seconds: float) -> bool:
    """Whether the file can be reached, with a timeout of `seconds`."""
    try:
        return bool(current_stamp(remote.location, httpx.Timeout(seconds)))
    except (PixkilnError, httpx.HTTPError):
        return False


def _describe_failure(remote: Remote, error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"{redact_url(remote.location)} answered HTTP {error.response.status_code}."
    if isinstance(error, PixkilnError):
        return str(error)
    return f"{redact_url(remote.location)}: {str(error) or type(error).__name__}."


def _fetch_one(remote: Remote) -> Path:
    key = cache_key(remote)
    # This file is kept after a failure, so that a later process can resume the download.
    partial = cache() / "downloads" / f"{key}.part"

    def fill(folder: Path) -> None:
        log.info(f"Downloading {redact_url(remote.location)}")
        is_resumed = _file_size(partial) > 0
        try:
            _download_and_verify(remote, partial, folder / "file")
        except ChecksumError:
            if not is_resumed:
                raise
            # The damage may have been in the older part.
            _download_and_verify(remote, partial, folder / "file")

    return cached_folder("downloads", key, fill) / "file"


def _download_and_verify(remote: Remote, partial: Path, complete: Path) -> None:
    """A file with the wrong checksum is deleted."""
    with partial.open("ab") as in_use:
        fcntl.flock(in_use, fcntl.LOCK_SH)  # Pruning skips a file that is locked.
        try:
            _download(remote.location, partial)
            verify(str(partial), remote)
        except BaseException as error:
            if isinstance(error, ChecksumError) or not _file_size(partial):
                partial.unlink(missing_ok=True)
            raise
        partial.rename(complete)


def _download(location: str, path: Path) -> None:
    if is_url(location):
        _download_url(location, path)
    elif describe_file(location, "").stamp:
        store_for(location).download(location, path)
    else:
        raise UnreadableFileError("no such file")


def _download_url(url: str, path: Path) -> None:
    """Retry transient errors. The count of attempts starts again whenever the file grows."""
    is_complete = False
    while not is_complete:
        is_complete = retry(
            partial(_download_beyond, url, path, _file_size(path)),
            _is_transient,
            attempts=_MAX_ATTEMPTS_WITHOUT_PROGRESS,
            pause=lambda failures, error: failures * _BACKOFF_SECONDS,
        )


def _download_beyond(url: str, path: Path, size: int) -> bool:
    """True if the file is complete. False if it was interrupted after growing beyond `size`."""
    try:
        _resume_download(url, path)
    except httpx.HTTPError as error:
        if _is_transient(error) and _file_size(path) > size:
            return False
        raise
    return True


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        return status >= 500 or status == httpx.codes.TOO_MANY_REQUESTS
    return isinstance(error, httpx.TransportError)


def _file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _resume_download(url: str, path: Path) -> None:
    """Make one request for the bytes that `path` does not have yet."""
    size = _file_size(path)
    headers = {"Accept-Encoding": "identity"}  # Ranges and checksums refer to the stored bytes.
    if size:
        headers["Range"] = f"bytes={size}-"
    with httpx.stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT
    ) as response:
        if size and response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is left to download.
        response.raise_for_status()
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            size = 0  # The server sends the whole file.
        remaining = response.headers.get("Content-Length")
        total_kib = (size + int(remaining)) // 1024 if remaining else None
        title = redact_url(url).rpartition("/")[2]
        with path.open("ab" if size else "wb") as file, progress(title, total_kib, "KiB") as report:
            for chunk in response.iter_raw():
                size += file.write(chunk)
                report(size // 1024)
