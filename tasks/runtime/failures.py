"""The boundary at which an expected failure becomes one line, and passwords are masked.

Commands, flows and steps all run inside `expected_failures`. The code under them therefore needs no
`try` block for a full disk, a missing permission or a server that refuses.
"""

import errno
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from pixkiln.model_zoo.atomic import FULL_DISK_CODES, causes, describe_full_disk, is_nearly_full
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.stopping import resend_lost_signals
from pixkiln.tasks.runtime.home import home

if TYPE_CHECKING:
    import httpx

_FREE_SPACE = "Free some space, for example with: pixkiln jobs --prune --unused-days 0"
_FREE_SPACE_ELSEWHERE = "Free some space there, or choose another path."
_FREE_SPACE_ANYWHERE = (
    "Free some space for the output, or in PIXKILN_HOME with: pixkiln jobs --prune"
)
_MOVE_HOME = "Set PIXKILN_HOME to a folder that you can write in."
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE_ELSEWHERE,
    errno.EDQUOT: _FREE_SPACE_ELSEWHERE,
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EPERM: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose a path on a disk that can be written.",
    errno.ENOTDIR: "A part of that path is a file. Choose another path.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.EIO: "Check the disk, or its mount.",
    errno.ESTALE: "Check the disk, or its mount.",
}
_UNUSABLE_FOLDER = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)
_SQLITE_REMEDIES = {
    sqlite3.SQLITE_FULL: _FREE_SPACE,
    sqlite3.SQLITE_IOERR: f"The disk may be full. {_FREE_SPACE}",
    sqlite3.SQLITE_READONLY: _MOVE_HOME,
    sqlite3.SQLITE_CANTOPEN: _MOVE_HOME,
}

_PASSWORD = re.compile(
    r"(:/{1,2}[^\s/:\[]*:)"  # The user. A path that was normalized has only one slash.
    r"(?!\d+/)"  # This would be a host and its port.
    r"\S+@"  # Up to the last @, because people leave an @ or a slash in a password unescaped.
)
_SECRET_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:signature|\bsig|token|password)=)[^&\s\"']+", flags=re.IGNORECASE
)


def mask_passwords(text: str) -> str:
    """Mask the password, signature or token of each address in the text."""
    return _SECRET_IN_QUERY.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))


@contextmanager
def expected_failures() -> Iterator[None]:
    """Raise an expected failure as a `PixkilnError`. Any other error keeps its traceback."""
    try:
        with resend_lost_signals():
            yield
    except Exception as error:
        explanation = None if isinstance(error, PixkilnError) else _explain(error)
        for cause in causes(error):
            cause.args = tuple(mask_passwords(a) if isinstance(a, str) else a for a in cause.args)
        if explanation:
            raise PixkilnError(mask_passwords(explanation)) from error
        raise


def explain_full_home() -> str | None:
    """None if the home has space. If it has none, servers and libraries fail in many ways."""
    return _explain_file_error(errno.ENOSPC, home()) if is_nearly_full(home()) else None


def _explain(failure: BaseException) -> str | None:
    import httpx  # `--help` does not need it.

    for error in causes(failure):
        if isinstance(error, httpx.HTTPStatusError):
            full_home = explain_full_home() if error.response.is_server_error else None
            return full_home or _explain_refusal(error)
        if isinstance(error, httpx.TransportError):
            return _explain_no_answer(error)
        if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
            return _explain_failed_copy(error)
        if isinstance(error, OSError) and error.errno in _REMEDIES:
            return _explain_file_error(error.errno, error.filename2 or error.filename)
        if isinstance(error, sqlite3.OperationalError):
            return explain_full_home() or _explain_database_error(error)
    return explain_full_home()


def _explain_file_error(code: int, filename: object) -> str:
    """A failed write to an open file has no file name."""
    reason = os.strerror(code)
    remedy = _REMEDIES[code]
    is_full = code in FULL_DISK_CODES
    if is_full and not filename:
        filename = next(filter(is_nearly_full, (home(), Path(tempfile.gettempdir()))), None)
    if not isinstance(filename, str | Path):
        return f"{reason}. {_FREE_SPACE_ANYWHERE if is_full else remedy}"
    path = Path(filename)
    is_home = path.is_relative_to(home()) or home().is_relative_to(path)
    if is_full:
        return f"{describe_full_disk(path, code)} {_FREE_SPACE if is_home else remedy}"
    if is_home and code in _UNUSABLE_FOLDER:
        remedy = _MOVE_HOME
    return f"Cannot use {path}: {reason}. {remedy}"


def _explain_failed_copy(error: shutil.Error) -> str | None:
    """`copytree` keeps only the text of each file's error."""
    _, target, text = error.args[0][0]
    for code in _REMEDIES:
        if text.startswith(f"[Errno {code}]"):
            return _explain_file_error(code, target)
    return None


def _explain_database_error(error: sqlite3.OperationalError) -> str | None:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    remedy = _SQLITE_REMEDIES.get(primary_code)
    return f"A database cannot be used: {error}. {remedy}" if remedy else None


def _explain_refusal(error: "httpx.HTTPStatusError") -> str:
    request = error.request
    status = error.response.status_code
    finding = f"{_server(request)} answered {status} {error.response.reason_phrase}."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{finding} Check {_credentials(request)}."
    if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"{finding} Try again later."
    if status == HTTPStatus.NOT_FOUND and _is_prefect(request):
        return f"{finding} Check PREFECT_API_URL."
    detail = error.response.text[:300] if error.response.is_closed else ""
    return " ".join([finding, *detail.split()])


def _explain_no_answer(error: "httpx.TransportError") -> str:
    request = error.request
    setting = "PREFECT_API_URL" if _is_prefect(request) else "its address"
    reason = str(error) or type(error).__name__
    return f"{_server(request)} cannot be reached ({reason}). Start it, or correct {setting}."


def _is_prefect(request: "httpx.Request") -> bool:
    return str(request.headers.get("User-Agent")).startswith("prefect/")


def _server(request: "httpx.Request") -> str:
    name = "Prefect" if _is_prefect(request) else "The server"
    return f"{name} at {request.url.scheme}://{request.url.netloc.decode()}"


def _credentials(request: "httpx.Request") -> str:
    if not _is_prefect(request):
        return "your credentials"
    is_cloud = "/workspaces/" in request.url.path
    sent_key = str(request.headers.get("Authorization")).startswith("Bearer ")
    if is_cloud:
        return "PREFECT_API_KEY"
    if sent_key:
        return "PREFECT_API_KEY, or PREFECT_API_AUTH_STRING if the server has a login"
    return "PREFECT_API_AUTH_STRING"
