"""One change of a model's champion at a time. MLflow's aliases have no compare-and-set."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pixkiln.tasks._home import fingerprint, lock
from pixkiln.tasks._tracking.address import local_uri, tracking_uri

_LEASE_SECONDS = 60


@contextmanager
def promotion_lock(name: str, patience: float) -> Iterator[None]:
    """A file lock for this home, and for a shared registry a limit on the Prefect server too."""
    key = f"pixkiln-promote-{fingerprint(name)[:16]}"
    with lock(key):
        if tracking_uri() == local_uri() or not _has_prefect_server():
            yield
            return
        from prefect import get_client
        from prefect.concurrency.sync import concurrency
        from prefect.exceptions import ObjectAlreadyExists

        from pixkiln.tasks._steps import wait_for_prefect

        wait_for_prefect(patience)
        with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
            client.upsert_global_concurrency_limit_by_name(key, 1)
        with concurrency(key, strict=True, lease_duration=_LEASE_SECONDS, max_retries=10_000):
            yield


def _has_prefect_server() -> bool:
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)
