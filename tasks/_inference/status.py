"""A file's status, and the reason why a file is not scored.

These are not in `decoder`, because its helper process runs that module as `__main__`. A class that
was defined there could not be unpickled by the main process.
"""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "error", "retry", "refused", "ignored"]
"""`retry` and `refused` are errors that may be temporary, so the next run tries the file again."""


@dataclass(frozen=True)
class SkipReason:
    """Why a file is not scored. The fields become the `status` and `error` of its row."""

    status: Status
    error: str
