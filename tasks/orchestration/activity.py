"""What Prefect knows of each model: its schedules, whether a worker serves them, and its runs.

The number of requests grows with the number of pages of 200 records, and not with each model.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from typing import Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, WorkerFilter
from prefect.client.schemas.objects import FlowRun, StateType, WorkQueue
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule, RRuleSchedule
from prefect.client.schemas.sorting import FlowRunSort

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.orchestration.client import PAGE_SIZE
from pixkiln.tasks.orchestration.deployments import every_deployment, flow_name, is_ours, model_of
from pixkiln.tasks.orchestration.last_prediction import LastPrediction, read_last_predictions
from pixkiln.tasks.orchestration.name_prefix import PREFIX_VARIABLE, name_prefix
from pixkiln.tasks.orchestration.servers.state import Stack
from pixkiln.tasks.planning.naming import dataset_place, dataset_subject
from pixkiln.tasks.registry.registry import parse_reference
from pixkiln.tasks.registry.version import PLACE_TAG, ModelSummary

Kind = Literal["training", "prediction"]

OVERDUE_AFTER = timedelta(minutes=5)
_FIRST_POLL = timedelta(seconds=60)
"""No worker may have asked a younger queue for runs yet."""
_KINDS: dict[str, Kind] = {"train": "training", "tune": "training", "predict": "prediction"}

_FINISHED = ("COMPLETED", "FAILED", "CRASHED")
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Service(Enum):
    """Whether a deployment's runs would start."""

    SERVED = auto()
    NO_WORKER = auto()
    QUEUE_PAUSED = auto()


@dataclass(frozen=True, kw_only=True)
class Schedule:
    deployment_id: UUID
    deployment: str
    """As FLOW/NAME."""
    pool: str
    is_active: bool
    next_run: datetime | None
    service: Service


@dataclass
class Activity:
    """One model's training, or its predictions."""

    schedules: list[Schedule] = field(default_factory=list)
    runs: list[FlowRun] = field(default_factory=list)
    """Recent ones that have begun, the newest first."""
    overdue: list[FlowRun] = field(default_factory=list)


@dataclass
class Overview:
    activities: defaultdict[tuple[str, Kind], Activity] = field(
        default_factory=lambda: defaultdict(Activity)
    )
    deployed: set[str] = field(default_factory=set)
    """The models that have a deployment of their own, or an active schedule of training."""
    last_predictions: dict[str, LastPrediction] = field(default_factory=dict)


def read_overview(client: SyncPrefectClient, models: Sequence[ModelSummary]) -> Overview:
    overview = Overview()
    deployments = {each.id: each for each in every_deployment(client) if _is_of_this_site(each)}
    owners = _Owners(models, deployments)
    services = _services(client, {each.work_pool_name for each in deployments.values()})
    for deployment in deployments.values():
        kind = _KINDS[flow_name(deployment)]
        if model := model_of(deployment):
            overview.deployed.add(model)
        for schedule in deployment.schedules:
            given = {k: v for k, v in (schedule.parameters or {}).items() if v is not None}
            model = owners.find(kind, deployment.parameters | given, deployment.id)
            if not model:
                continue
            is_active = schedule.active and not deployment.paused
            if is_active and kind == "training":
                overview.deployed.add(model)
            overview.activities[model, kind].schedules.append(
                Schedule(
                    deployment_id=deployment.id,
                    deployment=f"{flow_name(deployment)}/{deployment.name}",
                    pool=deployment.work_pool_name or "",
                    is_active=is_active,
                    next_run=_next_run(schedule.schedule) if is_active else None,
                    service=services.get(deployment.work_queue_id, Service.NO_WORKER),
                )
            )

    for kind in dict.fromkeys(_KINDS.values()):
        ours = [each for each in deployments.values() if _KINDS[flow_name(each)] == kind]
        for run, is_overdue in _runs(client, kind, ours):
            if model := owners.find(kind, run.parameters, run.deployment_id):
                activity = overview.activities[model, kind]
                (activity.overdue if is_overdue else activity.runs).append(run)
    for activity in overview.activities.values():
        activity.runs.sort(key=began, reverse=True)
    names = overview.deployed | {model.name for model in models}
    overview.last_predictions = read_last_predictions(client, sorted(names))
    return overview


def began(run: FlowRun) -> datetime:
    """A run that crashed on its way to a worker has no start."""
    return run.start_time or run.expected_start_time or datetime.now(UTC)


def has_failed(run: FlowRun) -> bool:
    return run.state_type in (StateType.FAILED, StateType.CRASHED)


def _is_of_this_site(deployment: DeploymentResponse) -> bool:
    environment = (deployment.job_variables or {}).get("env") or {}
    has_prefix = environment.get(PREFIX_VARIABLE, "") == name_prefix()
    return has_prefix and is_ours(deployment) and flow_name(deployment) in _KINDS


class _Owners:
    """The model that a run or a schedule is for. Unlike a run, this reads no image to find out."""

    def __init__(
        self, models: Sequence[ModelSummary], deployments: Mapping[UUID, DeploymentResponse]
    ) -> None:
        self._deployments = deployments
        self._registered = {model.name for model in models}
        self._by_place = {
            version.tags[PLACE_TAG]: model.name
            for model in sorted(models, key=lambda model: model.newest.registered)
            for version in (model.champion, model.newest)
            if version and PLACE_TAG in version.tags
        }

    def find(self, kind: Kind, values: Mapping[str, Any], deployment_id: UUID | None) -> str | None:
        deployment = self._deployments.get(deployment_id) if deployment_id else None
        if values.get("shard") or values.get("dry_run"):
            return None
        model = model_of(deployment) if deployment else None
        if model and kind == "training":
            return str(values.get("name") or model)
        if kind == "prediction":
            reference = parse_reference(str(values.get("model") or ""))
            used = reference[0] if reference else None
            # With `weights` or a misspelt `model`, predict/NAME would otherwise fail unseen.
            return used if used in self._registered else model or used
        name, dataset = values.get("name"), values.get("dataset")
        stored = deployment.parameters if deployment else {}
        is_for_other_data = name == stored.get("name") and stored.get("dataset") not in (
            "",
            None,
            dataset,
        )
        if name and not is_for_other_data:
            return str(name)
        if not dataset:
            return None
        with suppress(InputError, TypeError):  # Prefect stores parameters that are not valid, too.
            place = dataset_place(str(dataset), values.get("include"))
            return self._by_place.get(place) or name or dataset_subject(str(dataset))
        return None


def _services(
    client: SyncPrefectClient, pools: Collection[str | None]
) -> dict[UUID | None, Service]:
    """By work queue. Prefect takes a minute to miss a worker, but the local stack knows at once."""
    stack = Stack.read()
    dead = {name for service, name in stack.worker_names.items() if not stack.is_running(service)}
    online = WorkerFilter.model_validate({"status": {"any_": ["ONLINE"]}})
    services: dict[UUID | None, Service] = {}
    for pool in client.read_work_pools():
        if pool.name not in pools:
            continue
        workers = {worker.name for worker in client.read_workers_for_work_pool(pool.name, online)}
        for queue in _queues(client, pool.name):
            is_new = queue.created is not None and datetime.now(UTC) - queue.created < _FIRST_POLL
            is_served = workers - dead and (queue.status == "READY" or is_new)
            services[queue.id] = Service.SERVED if is_served else Service.NO_WORKER
            if pool.is_paused or queue.is_paused:
                services[queue.id] = Service.QUEUE_PAUSED
    return services


def _queues(client: SyncPrefectClient, pool: str) -> Iterator[WorkQueue]:
    offset = 0
    while True:
        body = {"limit": PAGE_SIZE, "offset": offset}
        path = {"work_pool_name": pool}
        page = client.request(
            "POST", "/work_pools/{work_pool_name}/queues/filter", path_params=path, json=body
        ).json()
        yield from map(WorkQueue.model_validate, page)
        if len(page) < PAGE_SIZE:
            return
        offset += PAGE_SIZE


def _runs(
    client: SyncPrefectClient, kind: Kind, deployments: Sequence[DeploymentResponse]
) -> Iterator[tuple[FlowRun, bool]]:
    """Each deployment's last finished run, and a page of recent runs. Then the overdue runs."""
    flows = FlowFilter.model_validate(
        {"name": {"any_": [f for f, k in _KINDS.items() if k == kind]}}
    )

    def page(states: Sequence[str], **conditions: Any) -> list[FlowRun]:
        conditions["state"] = {"type": {"any_": states}}
        return client.read_flow_runs(
            flow_filter=flows,
            flow_run_filter=FlowRunFilter.model_validate(conditions),
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            limit=PAGE_SIZE,
        )

    def of_each_deployment(states: Sequence[str], **conditions: Any) -> Iterator[FlowRun]:
        unseen = {each.id for each in deployments}
        while unseen:
            runs = page(states, deployment_id={"any_": list(unseen)}, **conditions)
            yield from runs
            if len(runs) < PAGE_SIZE:
                return
            unseen -= {run.deployment_id for run in runs}

    begun = [*of_each_deployment(_FINISHED), *of_each_deployment(["RUNNING"])]
    begun += page([*_FINISHED, "RUNNING"], deployment_id={"is_null_": True})
    yield from ((run, False) for run in begun)
    due = {"before_": datetime.now(UTC) - OVERDUE_AFTER}
    for run in of_each_deployment(["SCHEDULED"], next_scheduled_start_time=due):
        yield run, True


def _next_run(schedule: object) -> datetime | None:
    """Prefect creates a schedule's runs only some seconds after `deploy`, and while it is up."""
    now = datetime.now(UTC)
    if isinstance(schedule, CronSchedule):
        local = now.astimezone(ZoneInfo(schedule.timezone or "UTC"))
        with suppress(CronSimError):  # Prefect accepts dates that never come.
            return next(CronSim(_NICKNAMES.get(schedule.cron, schedule.cron), local), None)
    if isinstance(schedule, IntervalSchedule):
        wait: timedelta = (schedule.anchor_date - now) % schedule.interval
        return now + wait
    if isinstance(schedule, RRuleSchedule):
        after: datetime | None = schedule.to_rrule().after(now)
        return after
    return None
