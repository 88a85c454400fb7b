"""Downloads that resume, retry, try mirrors and check what arrived."""

import hashlib
import logging
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._storage.base import UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3, is_url
from pixkiln.tasks._storage.store import describe_file
from pixkiln.tasks._system.home import cache, cached_folder, fingerprint, protect_from_pruning
from pixkiln.tasks._system.progress import progress

log = logging.getLogger(__name__)
_TRIES_WITHOUT_PROGRESS = 3
_PAUSE_SECONDS = 1.0
_TIMEOUT = httpx.Timeout(30, connect=5)
_AS_STORED = {"Accept-Encoding": "identity"}


class ChecksumError(InputError):
    """A file is not the one that was asked for."""


@dataclass(frozen=True)
class Remote:
    location: str
    checksum: str | None
    """`md5:...` or `sha256:...`"""


def redact_url(location: str) -> str:
    """Without the password and the query, either of which may be a secret."""
    if not is_url(location):
        return location
    parts = urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def split_checksum(location: str) -> Remote:
    """Take `#sha256=...` or `#md5=...` off the end."""
    if found := re.fullmatch(r"(.*)#(md5|sha256)=(\w*)", location):
        return Remote(found[1], f"{found[2]}:{found[3]}")
    return Remote(location, None)


def verify(path: Path, remote: Remote) -> None:
    if remote.checksum:
        kind, _, expected = remote.checksum.partition(":")
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.new(kind, usedforsecurity=False))
        if found.hexdigest() != expected.lower():
            raise ChecksumError(
                f"{redact_url(remote.location)} has the wrong checksum: {kind} "
                f"{found.hexdigest()}, where {expected} was expected."
            )


def already_fetched(remotes: Sequence[Remote]) -> Path | None:
    entries = (cache() / "downloads" / _key(remote) for remote in remotes if remote.checksum)
    return next((entry / "file" for entry in entries if protect_from_pruning(entry)), None)


def fetch(remotes: Sequence[Remote]) -> Path:
    """A cached copy from the first of `remotes` that delivers."""
    if path := already_fetched(remotes):
        return path
    failures: list[Exception] = []
    for remote in remotes:
        try:
            return _fetch_one(remote)
        except (PixkilnError, UnreadableFileError, httpx.HTTPError, httpx.InvalidURL) as error:
            failures.append(error)
            if remote is not remotes[-1]:
                log.warning(f"{_reason(remote, error)} Trying the next source.")
    kind = InputError if any(isinstance(f, InputError) for f in failures) else PixkilnError
    raise kind("The download failed. " + " ".join(map(_reason, remotes, failures)))


def answers(remote: Remote, seconds: float) -> bool:
    try:
        return bool(_stamp(remote.location, httpx.Timeout(seconds)))
    except (PixkilnError, httpx.HTTPError):
        return False


def _reason(remote: Remote, error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"{redact_url(remote.location)} answered HTTP {error.response.status_code}."
    if isinstance(error, PixkilnError):
        return str(error)
    return f"{redact_url(remote.location)}: {str(error) or type(error).__name__}."


def _key(remote: Remote) -> str:
    known_by = remote.checksum or (redact_url(remote.location), _stamp(remote.location, _TIMEOUT))
    return fingerprint(known_by)[:32]


def _stamp(location: str, timeout: httpx.Timeout) -> str:
    if not is_url(location):
        return describe_file(location, "").stamp
    # Not HEAD, which a presigned link refuses.
    with httpx.stream("GET", location, follow_redirects=True, timeout=timeout) as reply:
        marks = [reply.raise_for_status().headers.get(h) for h in ("ETag", "Last-Modified")]
        size = reply.headers.get("Content-Length")
    return f"{marks} {size}" if any(marks) else f"unknown at {time.time_ns()}"


def _fetch_one(remote: Remote) -> Path:
    key = _key(remote)
    partial = cache() / "downloads" / f"{key}.part"  # Outlives this process, for resuming.

    def fill(folder: Path) -> None:
        log.info(f"Downloading {redact_url(remote.location)}")
        while True:
            resumed = partial.exists()
            _transfer(remote.location, partial)
            try:
                verify(partial, remote)
                break
            except ChecksumError:
                partial.unlink()
                if not resumed:  # Otherwise the fault may lie in the older part.
                    raise
        partial.rename(folder / "file")

    return cached_folder("downloads", key, fill) / "file"


def _transfer(location: str, path: Path) -> None:
    if is_s3(location):
        from pixkiln.tasks._storage.s3 import download_object

        download_object(location, path)
    elif not is_url(location):
        if not Path(location).is_file():
            raise UnreadableFileError("no such file")
        shutil.copyfile(location, path)
    else:
        tries, most = 0, _size(path)
        while True:
            try:
                return _continue_download(location, path)
            except (httpx.TransportError, httpx.HTTPStatusError) as error:
                status = error.response.status_code if hasattr(error, "response") else 500
                tries, most = (0, _size(path)) if _size(path) > most else (tries + 1, most)
                if tries >= _TRIES_WITHOUT_PROGRESS or (status < 500 and status != 429):
                    raise
                time.sleep(_PAUSE_SECONDS * tries)
    return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _continue_download(url: str, path: Path) -> None:
    have = _size(path)
    headers = _AS_STORED | ({"Range": f"bytes={have}-"} if have else {})
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as got:
        if have and got.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        if got.raise_for_status().status_code != httpx.codes.PARTIAL_CONTENT:
            have = 0
        length = got.headers.get("Content-Length")
        total = (have + int(length)) >> 10 if length else None
        title = redact_url(url).rpartition("/")[2]
        with path.open("ab" if have else "wb") as file, progress(title, total, "KiB") as report:
            for piece in got.iter_raw():
                have += file.write(piece)
                report(have >> 10)
