"""Calls to the Prefect server that must cope with an outage."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

log = logging.getLogger(__name__)


def without_retries() -> AbstractContextManager[object]:
    """Prefect's client would otherwise spend a minute on each call to a server that is down."""
    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0})


@contextmanager
def client_without_retries() -> Iterator[SyncPrefectClient]:
    with without_retries(), get_client(sync_client=True) as client:
        yield client


def wait_for_prefect(timeout_seconds: float) -> None:
    """Return once the server answers, or after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    with client_without_retries() as client:
        if client.api_healthcheck() is None:
            return
        log.warning(f"Prefect does not answer. Waiting up to {timeout_seconds:g} s.")
        while client.api_healthcheck() is not None and time.monotonic() < deadline:
            time.sleep(1)
