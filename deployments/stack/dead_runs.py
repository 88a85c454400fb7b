"""Ends the runs that died with the stack's workers, so that they can be retried at once.

Prefect would show such a run as Running, and keep its concurrency slots, until the automation has
missed its heartbeats.
"""

import time
from collections.abc import Callable, Collection
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import (
    FlowRunFilter,
    FlowRunFilterState,
    FlowRunFilterStateType,
)
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.states import Cancelled, Crashed

from pixkiln.tasks.orchestration.client import CANCELLED_MESSAGE, call_prefect
from pixkiln.tasks.orchestration.name_prefix import POOLS, prefixed

_MESSAGE = "The stack stopped during this run. Press Retry: it goes on from what it had saved."
_WORKER_LABEL = "prefect.worker.name"
_UNFINISHED = (StateType.PENDING, StateType.RUNNING, StateType.CANCELLING)
_LABELLING_SECONDS = 10


def end_dead_runs(
    worker_names: Collection[str], live_run_ids: Callable[[], Collection[str]]
) -> list[str]:
    """End the runs of these stopped workers that have no process. Returns the runs' names."""

    def call(client: SyncPrefectClient) -> list[str]:
        alive = live_run_ids()  # Read first: a run that ends meanwhile is not listed.
        unfinished = _unfinished_runs(client)
        if abandoned := _unlabelled_ids(unfinished):
            time.sleep(_LABELLING_SECONDS)  # Another worker may be taking such a run just now.
            alive, unfinished = live_run_ids(), _unfinished_runs(client)
            abandoned &= _unlabelled_ids(unfinished)
        dead = [
            run
            for run in unfinished
            if (_worker_of(run) in worker_names or run.id in abandoned) and str(run.id) not in alive
        ]
        for run in _with_subflows(client, dead, unfinished):
            if run.state_type == StateType.CANCELLING:
                client.set_flow_run_state(run.id, Cancelled(message=CANCELLED_MESSAGE))
            else:
                client.set_flow_run_state(run.id, Crashed(message=_MESSAGE))
        return [run.name for run in dead]

    return call_prefect(call)


def _worker_of(run: FlowRun) -> object:
    return (run.labels or {}).get(_WORKER_LABEL)


def _unlabelled_ids(runs: list[FlowRun]) -> set[UUID]:
    """A worker makes a run Pending, and labels it a moment later, unless it stops in between."""
    pools = set(map(prefixed, POOLS))
    pending = (run for run in runs if run.state_type == StateType.PENDING)
    return {run.id for run in pending if run.work_pool_name in pools and not _worker_of(run)}


def _unfinished_runs(client: SyncPrefectClient) -> list[FlowRun]:
    states = FlowRunFilterState(type=FlowRunFilterStateType(any_=list(_UNFINISHED)))
    runs: list[FlowRun] = []
    while page := client.read_flow_runs(
        flow_run_filter=FlowRunFilter(state=states), offset=len(runs)
    ):
        runs += page
    return runs


def _with_subflows(
    client: SyncPrefectClient, dead: list[FlowRun], unfinished: list[FlowRun]
) -> list[FlowRun]:
    """A subflow that is no deployment's run has died with the process of its parent."""
    if not dead:
        return []
    subflows = [
        (client.read_task_run(run.parent_task_run_id).flow_run_id, run)
        for run in unfinished
        if run.parent_task_run_id and not run.deployment_id
    ]
    runs = list(dead)
    for run in runs:  # This also visits the runs that it appends.
        runs.extend(subflow for parent_id, subflow in subflows if parent_id == run.id)
    return runs
