"""One change of a model's champion at a time. MLflow's aliases have no compare-and-set."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from pixkiln.tasks._system.home import fingerprint, lock
from pixkiln.tasks._tracking.address import local_uri, tracking_uri

_LEASE_SECONDS = 60


@contextmanager
def promotion_lock(name: str, timeout_seconds: float) -> Iterator[None]:
    """Take a file lock in this home. For a shared registry, take a limit in Prefect as well."""
    key = f"pixkiln-promote-{fingerprint(name)[:16]}"
    is_shared = tracking_uri() != local_uri()
    server_lock = _concurrency_slot(key, timeout_seconds) if is_shared else nullcontext()
    with lock(key), server_lock:
        yield


@contextmanager
def _concurrency_slot(key: str, timeout_seconds: float) -> Iterator[None]:
    """Hold the only slot of a concurrency limit on the Prefect server, if there is a server."""
    # Prefect is slow to import, and `pixkiln promote` on the local registry does not need it.
    from prefect import get_client
    from prefect.concurrency.sync import concurrency
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.settings import get_current_settings

    from pixkiln.tasks._prefect.client import wait_for_prefect

    if not get_current_settings().api.url:
        yield
        return
    wait_for_prefect(timeout_seconds)
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.upsert_global_concurrency_limit_by_name(key, 1)
    with concurrency(key, strict=True, lease_duration=_LEASE_SECONDS, max_retries=10_000):
        yield
