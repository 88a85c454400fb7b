"""A file's status, the reason why a file is not scored, and what decoding a file gives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Status = Literal["ok", "error", "retry", "refused", "ignored"]
"""`retry` and `refused` are errors that may be temporary, so the next run tries the file again."""


@dataclass(frozen=True)
class SkipReason:
    """Why a file is not scored. The fields become the `status` and `error` of its row."""

    status: Status
    error: str


class Decoded(NamedTuple):
    pixels: bytes | SkipReason
    """RGB pixels at the model's input size, or the reason why there are none."""
    sha256: str | None = None
    """The digest of the very bytes that were decoded. None if the file was not read."""
