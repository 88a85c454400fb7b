"""Calls to the Prefect server that must cope with an outage, or with a run that was cancelled.

A cancel and a crash both reach a run as a signal, so this also tells them apart.
"""

import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound, TerminationSignal
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from pixkiln.model_zoo.errors import CancelledError
from pixkiln.tasks.runtime.retries import retry

log = logging.getLogger(__name__)
T = TypeVar("T")

_RATE_LIMIT_TIMEOUT_SECONDS = 90  # Prefect Cloud counts requests by the minute.

PAGE_SIZE = 200
"""The most records that Prefect returns for one request."""

CANCELLED_MESSAGE = "The run was cancelled."


@contextmanager
def client_without_retries() -> Iterator[SyncPrefectClient]:
    """For polling. Prefect's client would spend a minute on each call to a server that is down."""
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client(sync_client=True) as client,
    ):
        yield client


def call_prefect(call: Callable[[SyncPrefectClient], T]) -> T:
    """Fail at once if the server is down, but wait and try again if it answers 429."""
    with client_without_retries() as client:
        return retry(
            lambda: call(client),
            _is_rate_limit,
            seconds=_RATE_LIMIT_TIMEOUT_SECONDS,
            pause=_seconds_to_wait,
        )


def _is_rate_limit(error: BaseException) -> bool:
    if not isinstance(error, httpx.HTTPStatusError):
        return False
    return error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS


def _seconds_to_wait(failures: int, error: BaseException) -> float:
    if isinstance(error, httpx.HTTPStatusError):
        retry_after = error.response.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            return max(1, int(retry_after))
    return min(2.0 ** (failures - 1) + random.random(), 15)


def wait_for_prefect(timeout_seconds: float) -> None:
    """Return once the server answers, or after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    with client_without_retries() as client:
        if not _is_down(client):
            return
        log.warning(f"Prefect does not answer. Waiting up to {timeout_seconds:g} s.")
        while _is_down(client) and time.monotonic() < deadline:
            time.sleep(1)


def _is_down(client: SyncPrefectClient) -> bool:
    """A server that answers 401 or 429 is up, and asking it every second would not help."""
    error = client.api_healthcheck()
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code not in (
            HTTPStatus.UNAUTHORIZED,
            HTTPStatus.TOO_MANY_REQUESTS,
        )
    return error is not None


def is_cancellation(error: BaseException) -> bool:
    """Whether a user asked for the run to stop. A worker that shuts down is a crash."""
    run_id = _workers_run_id()
    if isinstance(error, KeyboardInterrupt):
        return run_id is None
    if isinstance(error, TerminationSignal):
        return run_id is not None and _is_being_cancelled(UUID(run_id))
    return isinstance(error, CancelledError)


def is_workers_run() -> bool:
    """Whether a worker started this process for the current run, and not for a parent of it."""
    return str(flow_run.id) == _workers_run_id()


def _workers_run_id() -> str | None:
    return os.environ.get("PREFECT__FLOW_RUN_ID")


def _is_being_cancelled(run_id: UUID) -> bool:
    try:
        state = call_prefect(lambda client: client.read_flow_run(run_id)).state
    except (httpx.HTTPError, ObjectNotFound):
        return False
    return state is not None and (state.is_cancelling() or state.is_cancelled())
