"""Distributing a prediction run's shards over the work pool, as runs of the same deployment.

The parent run scores chunks too, and never waits for a run that has not started. It therefore
finishes even if it holds the pool's only slot, or if a shard fails. Parts are written atomically,
so scoring a chunk twice does no harm.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, cast
from uuid import UUID

import httpx
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun, State
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Cancelling, Crashed

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.parameters import PredictParameters
from pixkiln.tasks.config.settings import JobSettings
from pixkiln.tasks.orchestration.client import PAGE_SIZE, call_prefect, client_without_retries
from pixkiln.tasks.orchestration.deployments import MODEL_LABEL, read_own_deployment
from pixkiln.tasks.orchestration.runs import current_run
from pixkiln.tasks.orchestration.steps import log
from pixkiln.tasks.prediction.pending import PendingChunk, pending_by_shard
from pixkiln.tasks.prediction.planning import PredictionPlan

_POLL_SECONDS = 2.0
_API_ERRORS = (httpx.HTTPError, ObjectNotFound, PixkilnError)


@dataclass(kw_only=True)
class _ShardRun:
    """The flow run that scores one shard, as it was last seen."""

    id: UUID
    chunks_left: int
    last_active: float
    """When it last wrote a part, or was last seen waiting for a worker."""
    state: State[Any] | None

    def is_scheduled(self) -> bool:
        return self.state is not None and self.state.is_scheduled()

    def has_ended(self) -> bool:
        return self.state is not None and self.state.is_final()

    def request_state(self, state: State[Any]) -> None:
        with suppress(*_API_ERRORS):
            call_prefect(lambda client: client.set_flow_run_state(self.id, state))


def _refresh_states(runs: list[_ShardRun]) -> None:
    """Read many runs with each request, to stay within Prefect Cloud's 250 requests a minute."""
    for start in range(0, len(runs), PAGE_SIZE):
        by_id = {run.id: run for run in runs[start : start + PAGE_SIZE]}
        these_runs = FlowRunFilter(id=FlowRunFilterId(any_=list(by_id)))
        with suppress(*_API_ERRORS), client_without_retries() as client:
            for found in client.read_flow_runs(flow_run_filter=these_runs):
                by_id[found.id].state = found.state


def _shards_deployment() -> UUID:
    """The run's own, unless that is a model's, whose queue would hold the shards back."""
    run = current_run()
    if deployment.id and not (run and MODEL_LABEL in (run.labels or {})):
        return UUID(deployment.id)
    return read_own_deployment("predict", "folder").id


class ShardCoordinator:
    """Starts a run for each shard but the first on entry, and cancels those that remain on exit."""

    def __init__(
        self, plan: PredictionPlan, params: PredictParameters, policy: JobSettings
    ) -> None:
        self._plan = plan
        self._params = params
        self._timeout_seconds = policy.shard_wait_seconds
        self._runs: dict[int, _ShardRun] = {}
        self._pending = pending_by_shard(plan.output, plan.attempt)

    def __enter__(self) -> Self:
        for shard in list(self._pending)[1:]:
            self._submit(shard)
        if self._runs:
            log.info(f"Sent {len(self._runs)} of {len(self._pending)} shards to the work pool.")
        return self

    def __exit__(self, *_: object) -> None:
        for run in self._runs.values():
            if run.has_ended():
                continue
            if run.state is None or run.is_scheduled():
                run.request_state(Cancelled(message="Its parent run ended."))
            else:  # Its worker must stop it.
                run.request_state(Cancelling(message="Its parent run ended."))

    def chunks_to_score_here(self) -> Iterator[list[PendingChunk]]:
        """Yield the chunks that this process should score next, until every shard is done."""
        while self._pending:
            shard = self._next_shard()
            if shard is None:
                time.sleep(_POLL_SECONDS)
            else:
                yield self._pending[shard]
            self._poll()

    def _poll(self) -> None:
        """Find out which chunks are still pending, and what state each shard's run is in."""
        self._pending = pending_by_shard(self._plan.output, self._plan.attempt)
        were_scheduled = {shard for shard, run in self._runs.items() if run.is_scheduled()}
        _refresh_states(list(self._runs.values()))
        for shard, run in list(self._runs.items()):
            chunks_left = len(self._pending.get(shard, []))
            if chunks_left != run.chunks_left or shard in were_scheduled:
                run.chunks_left = chunks_left
                run.last_active = time.monotonic()
            if not chunks_left and not run.is_scheduled():
                del self._runs[shard]

    def _next_shard(self) -> int | None:
        """The first pending shard that no other run is working on, if there is one."""
        for shard in self._pending:
            if shard not in self._runs or self._try_to_take_over(shard):
                return shard
        return None

    def _try_to_take_over(self, shard: int) -> bool:
        """Take a shard from its run if that has ended, has not started, or has stalled."""
        run = self._runs[shard]
        if run.state and run.has_ended():
            reason = f"its run ended as {run.state.name}"
        elif run.is_scheduled():
            reason = "no worker was free for it"
            run.request_state(Cancelled(message="Its parent run did the work."))
        elif time.monotonic() - run.last_active > self._timeout_seconds:
            reason = f"it has written no results for {self._timeout_seconds:g} s"
            run.request_state(Crashed(message=f"Its parent run took over, because {reason}."))
        else:
            return False
        log.info(f"Taking over shard {shard}: {reason}.")
        del self._runs[shard]
        return True

    def _submit(self, shard: int) -> None:
        parameters = self._shard_parameters(shard)
        try:
            submitted = run_deployment(
                _shards_deployment(),
                parameters=parameters,
                flow_run_name=f"{flow_run.name}-shard-{shard}",
                timeout=0,
            )
        except _API_ERRORS as error:
            log.warning(
                f"Shard {shard} is scored by this run, because no flow run could be created for "
                f"it ({error!r})."
            )
            return
        run = cast(FlowRun, submitted)
        self._runs[shard] = _ShardRun(
            id=run.id,
            chunks_left=len(self._pending[shard]),
            last_active=time.monotonic(),
            state=run.state,
        )

    def _shard_parameters(self, shard: int) -> dict[str, Any]:
        """The parent run's parameters, with its pinned model and its resolved output."""
        output = self._plan.output
        return self._params.model_dump() | {
            "model": None if self._params.weights else self._plan.model.title,
            "output": output.location if output.suffix else f"{output.location}/",
            "shard": f"{self._plan.attempt}/{shard}",
        }
