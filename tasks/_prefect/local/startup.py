"""A service's log, and waiting for a service to start."""

import time
from collections.abc import Callable
from pathlib import Path

import httpx

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._system.failures import explain_full_home
from pixkiln.tasks._system.home import home

PREFECT_SERVER_MODULE = "pixkiln.tasks._prefect.local.prefect_server"
_START_TIMEOUT_SECONDS = 240
_POLL_SECONDS = 0.2
_LOG_TAIL_CHARACTERS = 1500


def log_path(service: str) -> Path:
    folder = home() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{service}.log"


def is_healthy(url: str) -> bool:
    """Whether a GET request to `url` succeeds. It uses no proxy."""
    try:
        return httpx.get(url, timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def wait_until_ready(
    service: str, *, is_ready: Callable[[], bool], is_alive: Callable[[], bool]
) -> None:
    """Fail with the end of the service's log if it dies, or takes too long to start."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not is_ready():
        if not is_alive() or time.monotonic() > deadline:
            path = log_path(service)
            tail = path.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
            reason = explain_full_home() or f"The end of {path}:\n{tail}"
            raise PixkilnError(f"{service} did not start. {reason}")
        time.sleep(_POLL_SECONDS)
