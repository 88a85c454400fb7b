"""The task decorator, and the handler that sends pixkiln's log to the run's log in Prefect."""

import functools
import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, cast

from prefect import State, Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.exceptions import CancelledRun, MissingContextError
from prefect.states import Cancelled

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.orchestration.client import CANCELLED_MESSAGE, is_cancellation
from pixkiln.tasks.runtime.failures import expected_failures, mask_passwords

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger("pixkiln")

for_the_reader: ContextVar[Callable[[str], str]] = ContextVar("for_the_reader", default=str)
"""Rewords the advice in a warning or an error, for the way in which this run was started."""

_explained_task_runs: set[str] = set()
"""The task runs that have ended, and whose end needs no further line from Prefect."""


class _Step(Task[P, R]):
    """A task that ends as Cancelled when its run is cancelled, and then stops its caller.

    Prefect marks a task that raises as Failed or Crashed, so the function returns the state.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if isinstance(result, State) and result.is_cancelled():
            raise cast(Any, result.data).result  # Prefect has wrapped the error in a record.
        return result


def step(function: Callable[P, R]) -> Task[P, R]:
    """Make a Prefect task that Prefect never caches.

    Prefect's cache is keyed by the arguments. pixkiln's own is keyed by the files' content.
    """

    checked = expected_failures()(function)

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        context = TaskRunContext.get()
        if not context or context.task is not task:  # It was called by `fn`, or is a copy.
            return checked(*args, **kwargs)
        return _run_and_explain(str(context.task_run.id), lambda: checked(*args, **kwargs))

    name = function.__name__.replace("_", "-")
    task: Task[P, R] = _Step(
        run, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False
    )
    return task


def _run_and_explain(task_run_id: str, body: Callable[[], object]) -> object:
    """Log an expected end in one line or none. Prefect still logs a bug, with its traceback."""
    try:
        result = body()
    except BaseException as error:
        if is_cancellation(error):
            _explained_task_runs.add(task_run_id)
            return Cancelled(message=CANCELLED_MESSAGE, data=error)
        if isinstance(error, PixkilnError):
            get_run_logger().error("%s", for_the_reader.get()(str(error)))
            _explained_task_runs.add(task_run_id)
        raise
    _explained_task_runs.add(task_run_id)
    return result


class _RunLogHandler(logging.Handler):
    """Lets the packages under the tasks use plain `logging`, without importing Prefect."""

    def emit(self, record: logging.LogRecord) -> None:
        reword = for_the_reader.get() if record.levelno >= logging.WARNING else str
        try:
            get_run_logger().log(record.levelno, "%s", reword(record.getMessage()))
        except MissingContextError:
            # Outside a run, a warning that no other handler shows goes to stderr.
            is_only_handler = log.handlers == [self]
            if is_only_handler and logging.lastResort and record.levelno >= logging.WARNING:
                _mask(record)
                logging.lastResort.handle(record)


def _adds_something(record: logging.LogRecord) -> bool:
    """An expected failure or a cancel needs no traceback, and a step needs no closing line."""
    if record.exc_info and isinstance(record.exc_info[1], PixkilnError | CancelledRun):
        return False
    return getattr(record, "task_run_id", None) not in _explained_task_runs


def _mask(record: logging.LogRecord) -> bool:
    """Mask passwords in the record's message and traceback. As a filter, it keeps every record."""
    try:
        text = record.getMessage()
    except (TypeError, ValueError):  # `logging` itself reports a wrong format, without raising.
        return True
    error = record.exc_info[1] if record.exc_info else None
    if error:
        text += "\n" + "".join(traceback.format_exception(error))
    masked = mask_passwords(text)
    if masked != text:
        record.msg = masked
        record.args = None
        record.exc_info = None
    return True


log.addHandler(_RunLogHandler())
log.setLevel(logging.INFO)
log.propagate = False
for _name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_adds_something)
    logging.getLogger(_name).addFilter(_mask)
