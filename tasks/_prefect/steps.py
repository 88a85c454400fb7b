"""The task decorator, and the handler that sends pixkiln's log to the run's log in Prefect."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MissingContextError

from pixkiln.model_zoo._errors import PixkilnError

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger("pixkiln")


def step(function: Callable[P, R]) -> Task[P, R]:
    """Make a Prefect task that Prefect never caches.

    Prefect's cache is keyed by the arguments. pixkiln's own is keyed by the files' content.
    """
    name = function.__name__.replace("_", "-")
    return Task(
        function, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False
    )


class _RunLogHandler(logging.Handler):
    """Lets the packages under the tasks use plain `logging`, without importing Prefect."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            get_run_logger().log(record.levelno, "%s", record.getMessage())
        except MissingContextError:
            # Outside a run, a warning that no other handler shows goes to stderr.
            is_only_handler = log.handlers == [self]
            if is_only_handler and logging.lastResort and record.levelno >= logging.WARNING:
                logging.lastResort.handle(record)


def _is_not_an_expected_error(record: logging.LogRecord) -> bool:
    """A PixkilnError needs no traceback: Prefect logs its message next, with the failed state."""
    return not (record.exc_info and isinstance(record.exc_info[1], PixkilnError))


log.addHandler(_RunLogHandler())
log.setLevel(logging.INFO)
log.propagate = False
for _name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_is_not_an_expected_error)
