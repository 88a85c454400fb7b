"""Pools, deployments and automations on a Prefect server. Doing it again keeps users' edits."""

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
from prefect.client.schemas.objects import StateType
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

POOLS = ("gpu", "cpu")
_AUTOMATION = "pixkiln: mark silent runs as crashed"


def register_all(python: str | None) -> list[str]:
    """`python` is given where every worker has that interpreter; runs then start sooner."""
    document = yaml.safe_load(files("pixkiln.deployments").joinpath("prefect.yaml").read_text())
    with get_client(sync_client=True) as client:
        for pool in POOLS:
            # Unlike `prefect work-pool create`, this looks nothing up online.
            template = ProcessWorker.get_default_base_job_template()
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(
                    WorkPoolCreate(name=pool, type="process", base_job_template=template)
                )
        names = [_deploy(client, spec, python) for spec in document["deployments"]]
        queue = client.read_deployment_by_name("train/retrain").work_queue_id
        client.request(
            "PATCH",
            "/work_queues/{id}",
            path_params={"id": str(queue)},
            json={"concurrency_limit": 1},
        )
        timeout_seconds = load_settings().jobs.crashed_after_seconds
        automation = _crash_silent_runs(timeout_seconds)
        if not (existing := client.read_automations_by_name(_AUTOMATION)):
            client.create_automation(automation)
        elif getattr(existing[0].trigger, "within", None) != timedelta(seconds=timeout_seconds):
            # Only then, for an update makes it forget the runs that it is watching.
            automation.enabled = existing[0].enabled
            client.update_automation(existing[0].id, automation)
    if os.environ.get(KEY_VARIABLE) or any(not rental.ended for rental in rentals()):
        enable_reaper_schedule()
    return names


def _deploy(client: SyncPrefectClient, spec: dict[str, Any], python: str | None) -> str:
    flow, pool = import_object(spec["entrypoint"]), spec["work_pool"]
    name = f"{flow.name}/{spec['name']}"
    schema = flow.parameters.model_dump_for_openapi()
    ours: dict[str, Any] = {
        "entrypoint": spec["entrypoint"],
        "version": version("pixkiln"),
        # Otherwise the server accepts a misspelt parameter, and the run crashes.
        "parameter_openapi_schema": schema | {"additionalProperties": False},
        "pull_steps": [],
    }
    command = {"command": shlex.join([python, "-m", "prefect.engine"])} if python else {}
    try:
        existing = client.read_deployment_by_name(name)
    except ObjectNotFound:
        client.create_deployment(
            client.create_flow(flow),
            spec["name"],
            description=spec["description"],
            tags=spec["tags"],
            parameters=spec["parameters"],
            schedules=[
                DeploymentScheduleCreate(
                    schedule=CronSchedule(cron=s["cron"]), active=s["active"], slug=s["slug"]
                )
                for s in spec.get("schedules", ())
            ],
            work_pool_name=pool["name"],
            work_queue_name=pool.get("work_queue_name"),
            job_variables=pool["job_variables"] | command,
            enforce_parameter_schema=True,
            **ours,
        )
    else:
        variables = (existing.job_variables or {}) | command
        client.update_deployment(existing.id, DeploymentUpdate(job_variables=variables, **ours))
    return name


def _crash_silent_runs(seconds: float) -> AutomationCore:
    """Without it, a run whose worker died stays Running, and keeps its slot, for ever."""
    alive = {f"prefect.flow-run.{e}" for e in ("heartbeat", "Pending", "Submitting", "Running")}
    return AutomationCore(
        name=_AUTOMATION,
        trigger=EventTrigger(
            match={"prefect.resource.id": "prefect.flow-run.*"},
            match_related={"prefect.resource.id": "prefect.tag.pixkiln"},
            after=alive,
            expect={"prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=timedelta(seconds=seconds),
        ),
        actions=[
            ChangeFlowRunState(
                name=None, state=StateType.CRASHED, message=SILENT_RUN_MESSAGE, force=False
            )
        ],
    )


def parse_cron(cron: str) -> CronSchedule:
    try:
        return CronSchedule(cron=cron)
    except ValidationError:
        raise InputError(f'"{cron}" is not a cron expression, such as "0 3 * * 1".') from None


def schedule_retraining(dataset: str | None, cron: CronSchedule | None) -> str:
    """Set either or both, and switch the schedule on. Returns the schedule in force."""
    with get_client(sync_client=True) as client:
        retrain = client.read_deployment_by_name("train/retrain")
        if not (dataset or retrain.parameters.get("dataset")):
            raise InputError("train/retrain has no dataset yet: give --retrain-dataset too.")
        if dataset:
            parameters = retrain.parameters | {"dataset": dataset}
            client.update_deployment(retrain.id, DeploymentUpdate(parameters=parameters))
        if not retrain.schedules:
            if cron is None:
                raise InputError("train/retrain has no schedule: give --cron too.")
            client.create_deployment_schedules(
                retrain.id, [DeploymentScheduleCreate(schedule=cron)]
            )
            return cron.cron
        first = next((s for s in retrain.schedules if s.slug == "retrain"), retrain.schedules[0])
        if cron:
            cron.timezone = getattr(first.schedule, "timezone", None)
        schedule = cron or first.schedule
        client.update_deployment_schedule(retrain.id, first.id, active=True, schedule=schedule)
        return str(getattr(schedule, "cron", schedule))
