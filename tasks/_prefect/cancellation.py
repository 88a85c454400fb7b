"""Telling a cancel from a crash. Both reach a run as a signal."""

import os
from uuid import UUID

import httpx
from prefect.exceptions import ObjectNotFound, TerminationSignal
from prefect.runtime import flow_run

from pixkiln.model_zoo._errors import CancelledError
from pixkiln.tasks._prefect.client import call_prefect

CANCELLED_MESSAGE = "The run was cancelled."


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
