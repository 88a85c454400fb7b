"""Sharing a prediction run's shards out as runs of the same deployment.

The run that shares them out works too, and never waits for a run that has not started. So it
ends even when it holds the pool's only slot. Parts are atomic, so work done twice does no harm.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Cancelling, Crashed

from pixkiln.tasks._config.parameters import PredictParameters
from pixkiln.tasks._config.settings import JobSettings
from pixkiln.tasks._inference.pending import PendingChunk, pending_by_shard
from pixkiln.tasks._inference.planning import PredictionPlan
from pixkiln.tasks._prefect.client import without_retries
from pixkiln.tasks._prefect.steps import log

_RETRIES, _LOOK_SECONDS = 2, 2.0
_NO_ANSWER = (httpx.HTTPError, ObjectNotFound)


@dataclass
class _Run:
    id: UUID
    retries: int
    left: int
    heard: float
    """When it last wrote a part, or was last seen waiting for a worker."""
    state: State[Any] | None = None


class Shards:
    def __init__(
        self, work: PredictionPlan, params: PredictParameters, policy: JobSettings
    ) -> None:
        self._work, self._given, self._patience = work, params, policy.shard_wait_seconds
        self._runs: dict[int, _Run] = {}
        self._left = pending_by_shard(work.output, work.attempt)
        self._looked = time.monotonic()

    def __enter__(self) -> Self:
        for shard in list(self._left)[1:]:
            self._submit(shard, retries=0)
        if self._runs:
            log.info(f"Sent {len(self._runs)} of {len(self._left)} shards to the work pool.")
        return self

    def __exit__(self, *_: object) -> None:
        for run in self._runs.values():
            if not (run.state and run.state.is_final()):
                started = run.state and not run.state.is_scheduled()
                _set_state(run, (Cancelling if started else Cancelled)(message="Its run ended."))

    def own_work(self) -> Iterator[list[PendingChunk]]:
        """What this process should score next, until every shard is done."""
        while self._left:
            shard = next((s for s in self._left if s not in self._runs or self._take_over(s)), None)
            if shard is None:
                time.sleep(_LOOK_SECONDS)
            else:
                yield self._left[shard]
            self._look()

    def retry_failed(self) -> None:
        """While this process is busy: start again the shards whose runs have ended too soon."""
        if not self._runs or time.monotonic() - self._looked < _LOOK_SECONDS:
            return
        self._look()
        for shard, run in list(self._runs.items()):
            broke = run.state and (run.state.is_failed() or run.state.is_crashed())
            if broke and run.retries < _RETRIES:
                log.warning(f"Shard {shard} broke off. Retry {run.retries + 1} of {_RETRIES}.")
                self._submit(shard, run.retries + 1)

    def _look(self) -> None:
        self._left = pending_by_shard(self._work.output, self._work.attempt)
        self._looked = time.monotonic()
        for shard, run in list(self._runs.items()):
            with suppress(*_NO_ANSWER), without_retries(), get_client(sync_client=True) as client:
                run.state = client.read_flow_run(run.id).state
            left, waits = len(self._left.get(shard, ())), run.state and run.state.is_scheduled()
            if left != run.left or waits:
                run.left, run.heard = left, self._looked
            if not left and not waits:
                del self._runs[shard]

    def _take_over(self, shard: int) -> bool:
        run = self._runs[shard]
        if run.state and run.state.is_final():
            reason = f"its run ended as {run.state.name}"
        elif run.state and run.state.is_scheduled():
            reason = "no worker was free for it"
            _set_state(run, Cancelled(message="Its parent run did the work."))
        elif time.monotonic() - run.heard > self._patience:
            reason = f"it has written no part for {self._patience:g} s"
            _set_state(run, Crashed(message=f"Its parent run took over, because {reason}."))
        else:
            return False
        log.info(f"Taking over shard {shard}: {reason}.")
        del self._runs[shard]
        return True

    def _submit(self, shard: int, retries: int) -> None:
        work = self._work
        parameters = self._given.model_dump() | {
            "model": None if self._given.weights else work.model.title,
            "output": work.output.location + ("" if work.output.suffix else "/"),
            "shard": f"{work.attempt}/{shard}",
        }
        self._runs.pop(shard, None)
        try:
            started = run_deployment(
                deployment.id or "predict/folder",
                parameters=parameters,
                flow_run_name=f"{flow_run.name}-shard-{shard}",
                timeout=0,
            )
        except _NO_ANSWER as error:
            log.warning(f"Shard {shard} stays here: no run could be made for it ({error!r}).")
            return
        run = cast(FlowRun, started)
        left = len(self._left[shard])
        self._runs[shard] = _Run(run.id, retries, left, time.monotonic(), run.state)


def _set_state(run: _Run, state: State[Any]) -> None:
    with suppress(*_NO_ANSWER), without_retries(), get_client(sync_client=True) as client:
        client.set_flow_run_state(run.id, state)
