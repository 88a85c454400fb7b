"""Registers the work pools, deployments and automation on a Prefect server.

Registering again keeps the changes that users have made, such as parameters and schedules.
"""

import os
import shlex
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import (
    DeploymentScheduleCreate,
    DeploymentUpdate,
    WorkPoolCreate,
)
from prefect.client.schemas.objects import DeploymentSchedule, StateType
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.utilities.importtools import import_object
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._launch.backends.clore.api import KEY_VARIABLE
from pixkiln.tasks._launch.backends.clore.ledger import rentals
from pixkiln.tasks._prefect.events import SILENT_RUN_MESSAGE
from pixkiln.tasks._prefect.schedules import enable_reaper_schedule

_POOLS = ("gpu", "cpu")
_RETRAIN_DEPLOYMENT = "train/retrain"
_AUTOMATION_NAME = "pixkiln: mark silent runs as crashed"


def register_all(worker_python: str | None) -> list[str]:
    """Register all that is in `prefect.yaml`. Returns the deployments' names, as FLOW/NAME.

    Give `worker_python` only if every worker has that interpreter. Runs then start sooner.
    """
    document = yaml.safe_load(files("pixkiln.deployments").joinpath("prefect.yaml").read_text())
    with get_client(sync_client=True) as client:
        for pool in _POOLS:
            _create_work_pool(client, pool)
        names = [_deploy(client, spec, worker_python) for spec in document["deployments"]]
        _limit_retraining_to_one_run(client)
        _register_crash_automation(client)

    has_clore_key = bool(os.environ.get(KEY_VARIABLE))
    if has_clore_key or any(not rental.ended for rental in rentals()):
        enable_reaper_schedule()
    return names


def _create_work_pool(client: SyncPrefectClient, name: str) -> None:
    # Unlike `prefect work-pool create`, this does not fetch the template from the internet.
    template = ProcessWorker.get_default_base_job_template()
    pool = WorkPoolCreate(name=name, type="process", base_job_template=template)
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(pool)


def _deploy(client: SyncPrefectClient, spec: dict[str, Any], worker_python: str | None) -> str:
    """Create or update one deployment. `spec` is its entry in `prefect.yaml`."""
    flow = import_object(spec["entrypoint"])
    name = f"{flow.name}/{spec['name']}"
    schema = flow.parameters.model_dump_for_openapi()
    # These must match the installed code, so they also replace an existing deployment's values.
    code_fields: dict[str, Any] = {
        "entrypoint": spec["entrypoint"],
        "version": version("pixkiln"),
        # Without this, the server would accept a misspelt parameter, and the run would crash.
        "parameter_openapi_schema": schema | {"additionalProperties": False},
        "pull_steps": [],
    }
    job_overrides = {}
    if worker_python:
        job_overrides["command"] = shlex.join([worker_python, "-m", "prefect.engine"])

    try:
        existing = client.read_deployment_by_name(name)
    except ObjectNotFound:
        pool = spec["work_pool"]
        client.create_deployment(
            client.create_flow(flow),
            spec["name"],
            description=spec["description"],
            tags=spec["tags"],
            parameters=spec["parameters"],
            schedules=[_parse_schedule(entry) for entry in spec.get("schedules", ())],
            work_pool_name=pool["name"],
            work_queue_name=pool.get("work_queue_name"),
            job_variables=pool["job_variables"] | job_overrides,
            enforce_parameter_schema=True,
            **code_fields,
        )
    else:
        job_variables = (existing.job_variables or {}) | job_overrides
        update = DeploymentUpdate(job_variables=job_variables, **code_fields)
        client.update_deployment(existing.id, update)
    return name


def _parse_schedule(entry: dict[str, Any]) -> DeploymentScheduleCreate:
    return DeploymentScheduleCreate(
        schedule=CronSchedule(cron=entry["cron"]), active=entry["active"], slug=entry["slug"]
    )


def _limit_retraining_to_one_run(client: SyncPrefectClient) -> None:
    """`prefect.yaml` says why the limit is on the work queue, and not on the deployment."""
    queue_id = client.read_deployment_by_name(_RETRAIN_DEPLOYMENT).work_queue_id
    client.request(
        "PATCH",
        "/work_queues/{id}",
        path_params={"id": str(queue_id)},
        json={"concurrency_limit": 1},
    )


def _register_crash_automation(client: SyncPrefectClient) -> None:
    timeout = timedelta(seconds=load_settings().jobs.crashed_after_seconds)
    automation = _crash_automation(timeout)
    matches = client.read_automations_by_name(_AUTOMATION_NAME)
    if not matches:
        client.create_automation(automation)
        return

    # An update makes the automation forget the runs that it is watching, so avoid a needless one.
    existing = matches[0]
    if getattr(existing.trigger, "within", None) != timeout:
        automation.enabled = existing.enabled
        client.update_automation(existing.id, automation)


def _crash_automation(timeout: timedelta) -> AutomationCore:
    """The automation that marks a run as Crashed if it sends no event within `timeout`.

    Without it, a run whose worker died would stay Running, and keep its concurrency slot for ever.
    """
    kinds = ("heartbeat", "Pending", "Submitting", "Running")
    trigger = EventTrigger(
        match={"prefect.resource.id": "prefect.flow-run.*"},
        match_related={"prefect.resource.id": "prefect.tag.pixkiln"},
        after={f"prefect.flow-run.{kind}" for kind in kinds},
        expect={"prefect.flow-run.*"},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        threshold=1,
        within=timeout,
    )
    action = ChangeFlowRunState(
        name=None, state=StateType.CRASHED, message=SILENT_RUN_MESSAGE, force=False
    )
    return AutomationCore(name=_AUTOMATION_NAME, trigger=trigger, actions=[action])


def parse_cron(cron: str) -> CronSchedule:
    try:
        return CronSchedule(cron=cron)
    except ValidationError:
        raise InputError(f'"{cron}" is not a cron expression, such as "0 3 * * 1".') from None


def schedule_retraining(dataset: str | None, cron: CronSchedule | None) -> str:
    """Set the dataset of train/retrain, its schedule or both, and switch the schedule on.

    Returns a description of the schedule that is now active.
    """
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(_RETRAIN_DEPLOYMENT)
        if dataset:
            parameters = deployment.parameters | {"dataset": dataset}
            client.update_deployment(deployment.id, DeploymentUpdate(parameters=parameters))
        elif not deployment.parameters.get("dataset"):
            raise InputError("train/retrain has no dataset yet: give --retrain-dataset too.")

        if not deployment.schedules:
            if cron is None:
                raise InputError("train/retrain has no schedule: give --cron too.")
            new_schedule = DeploymentScheduleCreate(schedule=cron)
            client.create_deployment_schedules(deployment.id, [new_schedule])
            return cron.cron

        existing = _retraining_schedule(deployment.schedules)
        schedule = existing.schedule
        if cron:
            cron.timezone = getattr(existing.schedule, "timezone", None)
            schedule = cron
        client.update_deployment_schedule(
            deployment.id, existing.id, active=True, schedule=schedule
        )
        # The user may have replaced the cron schedule with another kind in Prefect's UI.
        return schedule.cron if isinstance(schedule, CronSchedule) else str(schedule)


def _retraining_schedule(schedules: list[DeploymentSchedule]) -> DeploymentSchedule:
    """The schedule that pixkiln created, or the first one if the user has deleted that."""
    for schedule in schedules:
        if schedule.slug == "retrain":
            return schedule
    return schedules[0]
