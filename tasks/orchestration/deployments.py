"""pixkiln's deployments on a Prefect server: their parameters and schedules.

The schedule dialog of Prefect's V2 UI stores a null for each optional parameter that the user
leaves alone, and a schedule's values override the deployment's. So a null in a scheduled run is
read as "not overridden".
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import DeploymentSort
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment, flow_run
from pydantic import BaseModel, ValidationError

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.orchestration.runs import current_run, update_run

_OLD_SWEEP_ENTRY_POINT = "pixkiln.flows._sweep.sweep"

MODEL_LABEL = "pixkiln.model"
"""Marks a deployment that `deploy --models` made, and its runs. Prefect's UI cannot edit labels."""

log = logging.getLogger(__name__)


def is_ours(deployment: DeploymentResponse) -> bool:
    """Users may edit a deployment's tags and description, but it keeps running pixkiln's flow."""
    return (deployment.entrypoint or "").startswith("pixkiln.flows.")


def flow_name(deployment: DeploymentResponse) -> str:
    """For a deployment that is ours."""
    return (deployment.entrypoint or "").rpartition(".")[2]


def every_deployment(client: SyncPrefectClient) -> list[DeploymentResponse]:
    found: list[DeploymentResponse] = []
    while page := client.read_deployments(offset=len(found), sort=DeploymentSort.CREATED_DESC):
        found += page
    return found


def model_of(deployment: DeploymentResponse) -> str | None:
    """The model for which `deploy --models` made this. None for a copy, or for another prefix."""
    model = (deployment.labels or {}).get(MODEL_LABEL)
    if isinstance(model, str) and is_ours(deployment) and deployment.name == prefixed(model):
        return model
    return None


def model_deployments(client: SyncPrefectClient) -> dict[str, dict[str, DeploymentResponse]]:
    """The deployments from all files of models, by model and then by flow: train or predict."""
    found: dict[str, dict[str, DeploymentResponse]] = {}
    for each in every_deployment(client):
        if model := model_of(each):
            found.setdefault(model, {})[flow_name(each)] = each
    return found


def read_own_deployment(flow: str, name: str) -> DeploymentResponse:
    """`name` is the deployment's name in `prefect.yaml`."""
    full_name = f"{flow}/{prefixed(name)}"
    deployment = call_prefect(lambda client: client.read_deployment_by_name(full_name))
    if not is_ours(deployment):
        raise PixkilnError(f"The deployment {full_name} is not pixkiln's.")
    return deployment


def stored_deployment() -> tuple[str, dict[str, Any]] | None:
    """The deployment's name and default parameters, or None if the run has no deployment.

    A run's own parameters have these merged in, so they do not show what the user has set.
    """
    if deployment.id is None:
        return None
    try:
        with get_client(sync_client=True) as client:
            stored = client.read_deployment(deployment.id)
    except ObjectNotFound:
        return None
    return stored.name, stored.parameters


def scheduled_day() -> date:
    """The day on which this run was due, so a late start or a retry after midnight keeps it.

    The time zone is that of the run's schedule, or else of its deployment's first, or else this
    machine's.
    """
    run_id = flow_run.root_flow_run_id or flow_run.id
    if run_id is None:
        return date.today()
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(UUID(str(run_id)))
        schedules = []
        with suppress(ObjectNotFound):
            if run.deployment_id:
                schedules = client.read_deployment(run.deployment_id).schedules
    creator = run.created_by.id if run.created_by else None
    schedule = min(schedules, key=lambda each: each.id != creator, default=None)
    zone = ZoneInfo(getattr(schedule.schedule, "timezone", None) or "UTC") if schedule else None
    return (run.expected_start_time or datetime.now()).astimezone(zone).date()


def outdated_sweeps(client: SyncPrefectClient) -> list[DeploymentResponse]:
    """sweep/rentals and users' copies of it, if they name the entry point of releases 0.1 and 0.2.

    Those of another name prefix are left out, because their workers may run an older release.
    """
    sweeps = client.read_deployments(flow_filter=FlowFilter(name=FlowFilterName(any_=["sweep"])))
    pools = prefixed("gpu"), prefixed("cpu")
    return [
        sweep
        for sweep in sweeps
        if sweep.entrypoint == _OLD_SWEEP_ENTRY_POINT
        and (sweep.name == prefixed("rentals") or sweep.work_pool_name in pools)
    ]


def enable_reaper_schedule() -> None:
    """The schedule is off until the first rental, so that it clutters no other site's run list."""
    try:
        deployment = read_own_deployment("sweep", "rentals")
        call_prefect(lambda client: _activate_schedules(client, deployment))
    except Exception:
        log.warning(
            "sweep/rentals is not scheduled, so nothing ends the rental if this machine restarts. "
            "In that case, run: pixkiln jobs"
        )


def _activate_schedules(client: SyncPrefectClient, deployment: DeploymentResponse) -> None:
    for schedule in deployment.schedules:
        if not schedule.active:
            client.update_deployment_schedule(deployment.id, schedule.id, active=True)


def with_deployment_values(model: type[BaseModel], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The flow's arguments, without a schedule's nulls. The run's page shows the result too."""
    run = current_run()
    if not (run and run.auto_scheduled and run.deployment_id):
        return dict(arguments)
    if None not in run.parameters.values():
        return dict(arguments)

    # This may not fail in silence, or the run would train another model.
    with get_client(sync_client=True) as client:
        deployed = client.read_deployment(run.deployment_id).parameters
    parameters = fill_nulls(model, run.parameters, deployed)
    update_run(run, parameters=parameters)
    return parameters


def fill_nulls(
    model: type[BaseModel], scheduled: Mapping[str, Any], deployed: Mapping[str, Any]
) -> dict[str, Any]:
    """Replace each null with the deployment's value, or else leave it to the default.

    A null stays if the deployment's value conflicts with one of the schedule's own. So a schedule
    can give `weights` where the deployment has `model`.
    """
    parameters = {name: value for name, value in scheduled.items() if value is not None}
    nulls = [name for name in scheduled if name not in parameters]
    inherited = {name: deployed[name] for name in nulls if deployed.get(name) is not None}
    parameters |= inherited
    if not _has_conflict(model, parameters):
        return parameters
    for name in inherited:
        cleared = parameters | {name: None}
        if not _errors(model, cleared):
            return cleared
    return parameters


def _has_conflict(model: type[BaseModel], values: Mapping[str, Any]) -> bool:
    """Whether each value is valid alone, but not together. Such an error names no field."""
    return () in _errors(model, values)


def _errors(model: type[BaseModel], values: Mapping[str, Any]) -> list[tuple[int | str, ...]]:
    """The location of each error."""
    try:
        model.model_validate(values)
    except ValidationError as error:
        return [detail["loc"] for detail in error.errors()]
    return []
