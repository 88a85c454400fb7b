"""The calls into Prefect that are not part of its public API. Check them before raising its cap.

Prefect reads its settings when it is imported, and the callers set them first. So each function
imports what it needs.
"""

import threading

from starlette.types import ASGIApp

_FLUSH_TIMEOUT_SECONDS = 10


def server_app(*, temporary: bool) -> ASGIApp:
    from prefect.server.api.server import create_app

    return create_app(ephemeral=temporary, final=True)


def flush_logs_and_events() -> None:
    """Prefect sends them in the background, and would keep trying a server that has stopped."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    def drain() -> None:
        APILogWorker.drain_all(timeout=_FLUSH_TIMEOUT_SECONDS)
        EventsWorker.drain_all(timeout=_FLUSH_TIMEOUT_SECONDS)

    # In a thread with a running event loop, as in a notebook, `drain_all` would not wait.
    thread = threading.Thread(target=drain)
    thread.start()
    thread.join()
