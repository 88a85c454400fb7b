"""What all of pixkiln's tasks share: no caching by Prefect, and one way into the run's log."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

from prefect import Task, get_client, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MissingContextError
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from pixkiln.model_zoo._errors import PixkilnError

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("pixkiln")
SILENT_RUN_MESSAGE = "No heartbeat came from this run: its worker or its machine is gone."


def step(function: Callable[P, R]) -> Task[P, R]:
    """Reuse follows content, in pixkiln's own cache. Prefect's would follow the arguments."""
    name = function.__name__.replace("_", "-")
    return Task(
        function, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False
    )


def without_retries() -> AbstractContextManager[object]:
    """Prefect's client would spend a minute on each call to a server that is down."""
    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0})


def wait_for_prefect(seconds: float) -> None:
    """Hold on through an outage, before something that needs the server."""
    deadline = time.monotonic() + seconds
    with without_retries(), get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            log.warning(f"Prefect does not answer. Waiting up to {seconds:g} s.")
            while client.api_healthcheck() is not None and time.monotonic() < deadline:
                time.sleep(1)


class _ToRunLog(logging.Handler):
    """The packages under the tasks use plain logging."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            get_run_logger().log(record.levelno, "%s", record.getMessage())
        except MissingContextError:
            if log.handlers == [self] and logging.lastResort and record.levelno >= logging.WARNING:
                logging.lastResort.handle(record)


def _without_needless_traceback(record: logging.LogRecord) -> bool:
    """An explained error is already in the state's message, which Prefect logs next."""
    return not (record.exc_info and isinstance(record.exc_info[1], PixkilnError))


log.addHandler(_ToRunLog())
log.setLevel(logging.INFO)
log.propagate = False
for _name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_without_needless_traceback)
