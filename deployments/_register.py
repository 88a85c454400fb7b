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
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.utilities.importtools import import_object
from prefect.workers.process import ProcessWorker

from pixkiln.deployments._clashes import check_names, others_on_queue
from pixkiln.deployments._retraining import retrain_deployment
from pixkiln.deployments._short_form import SHORT_FORMS, short_form
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._launch.backends.clore.api import KEY_VARIABLE
from pixkiln.tasks._launch.backends.clore.ledger import rentals
from pixkiln.tasks._prefect.events import SILENT_RUN_MESSAGE
from pixkiln.tasks._prefect.name_prefix import PREFIX_VARIABLE, name_prefix, prefixed
from pixkiln.tasks._prefect.schedules import enable_reaper_schedule

_POOLS = ("gpu", "cpu")
_DEFAULT_QUEUE = "default"
_AUTOMATION_NAME = "pixkiln: mark silent runs as crashed"


def register_all(worker_python: str | None, *, starts_workers: bool) -> list[str]:
    """Register all that is in `prefect.yaml`. Returns the deployments' names, as FLOW/NAME.

    Give `worker_python` only if every worker has that interpreter. Runs then start sooner.
    """
    specs = _read_specs()
    with get_client(sync_client=True) as client:
        check_names(client, specs, starts_workers=starts_workers)
        for pool in _POOLS:
            _create_work_pool(client, prefixed(pool))
        for name, spec in specs.items():
            _deploy(client, name, spec, worker_python)
        _limit_retraining_to_one_run(client)
        _put_promotions_first(client)
        _register_crash_automation(client)

    has_clore_key = bool(os.environ.get(KEY_VARIABLE))
    if has_clore_key or any(not rental.ended for rental in rentals()):
        enable_reaper_schedule()
    return list(specs)


def _read_specs() -> dict[str, dict[str, Any]]:
    """The entries of `prefect.yaml` by FLOW/NAME, with the names that they have on the server."""
    document = yaml.safe_load(files("pixkiln.deployments").joinpath("prefect.yaml").read_text())
    specs = {}
    for spec in document["deployments"]:
        spec["name"] = prefixed(spec["name"])
        pool = spec["work_pool"]
        for key in pool.keys() & {"name", "work_queue_name"}:
            pool[key] = prefixed(pool[key])
        if name_prefix():  # A run looks up other deployments, and its worker may lack the prefix.
            pool["job_variables"]["env"][PREFIX_VARIABLE] = name_prefix()
        flow = import_object(spec["entrypoint"])
        specs[f"{flow.name}/{spec['name']}"] = spec
    return specs


def _create_work_pool(client: SyncPrefectClient, name: str) -> None:
    # Unlike `prefect work-pool create`, this does not fetch the template from the internet.
    template = ProcessWorker.get_default_base_job_template()
    pool = WorkPoolCreate(name=name, type="process", base_job_template=template)
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(pool)


def _deploy(
    client: SyncPrefectClient, name: str, spec: dict[str, Any], worker_python: str | None
) -> None:
    """Create or update one deployment. `spec` is its entry in `prefect.yaml`."""
    flow = import_object(spec["entrypoint"])
    schema = flow.parameters.model_dump_for_openapi()
    for (flow_name, deployment), shown in SHORT_FORMS.items():
        if name == f"{flow_name}/{prefixed(deployment)}":
            schema = short_form(schema, shown)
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


def _parse_schedule(entry: dict[str, Any]) -> DeploymentScheduleCreate:
    return DeploymentScheduleCreate(
        schedule=CronSchedule(cron=entry["cron"]), active=entry["active"], slug=entry["slug"]
    )


def _limit_retraining_to_one_run(client: SyncPrefectClient) -> None:
    """`prefect.yaml` says why the limit is on the work queue, and not on the deployment."""
    deployment = client.read_deployment_by_name(retrain_deployment())
    pool = deployment.work_pool_name
    queue = prefixed("retrain")
    # The user may have moved the deployment to a queue that others use.
    if not pool or deployment.work_queue_name != queue or others_on_queue(client, pool, queue):
        return
    _update_queue(client, pool, queue, concurrency_limit=1)


def _put_promotions_first(client: SyncPrefectClient) -> None:
    """Releases 0.1 and 0.2 left promote/version in the default queue, among the predictions."""
    deployment = client.read_deployment_by_name(f"promote/{prefixed('version')}")
    pool = prefixed("cpu")
    queue = prefixed("promote")
    is_moved = deployment.work_queue_name not in (queue, _DEFAULT_QUEUE)
    if deployment.work_pool_name != pool or is_moved or others_on_queue(client, pool, queue):
        return
    if deployment.work_queue_name != queue:
        update = DeploymentUpdate(work_pool_name=pool, work_queue_name=queue)
        client.update_deployment(deployment.id, update)
    _update_queue(client, pool, queue, priority=1)


def _update_queue(client: SyncPrefectClient, pool: str, queue: str, **fields: int) -> None:
    client.request(
        "PATCH",
        "/work_pools/{work_pool_name}/queues/{name}",
        path_params={"work_pool_name": pool, "name": queue},
        json=fields,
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
