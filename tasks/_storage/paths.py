"""Telling local paths from remote addresses, and checking local ones."""

import os
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import urlsplit

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._system.home import expand_home

in_deployment: ContextVar[bool] = ContextVar("in_deployment", default=False)
"""Whether a deployment started this run, in which case relative paths are refused."""
RELATIVE_PATH_REASON = (
    "A deployment's run starts in an empty temporary folder, so a path must be absolute."
)


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def redact_url(location: str) -> str:
    """The URL without its password and its query, either of which may be a secret."""
    if not is_url(location):
        return location
    parts = urlsplit(location)
    host = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{host}{parts.path}"


def local_path(text: str) -> Path:
    """The absolute, normalized form of a path that the user gave."""
    if "://" in text:
        raise InputError(f'"{text}" is not a local path, and one is needed here.')
    path = expand_home(text)
    if not path.is_absolute() and in_deployment.get():
        raise InputError(f'"{text}" is a relative path. {RELATIVE_PATH_REASON}')
    return Path(os.path.normpath(path.absolute()))


def check_writable(folder: Path) -> None:
    """Raise `InputError` unless `folder` is writable, or can be created."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {folder}: {nearest} is not a writable folder.")
