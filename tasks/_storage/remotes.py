"""A remote file: its address, its checksum, and what identifies its content in the cache."""

import hashlib
import re
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl

import httpx

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._storage.base import UnreadableFileError
from pixkiln.tasks._storage.paths import is_url, redact_url
from pixkiln.tasks._storage.store import describe_file, open_file
from pixkiln.tasks._system.home import fingerprint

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
