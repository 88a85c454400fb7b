"""Registering the work pools, deployments, forms and automations on a Prefect server.

Registering again keeps the changes that users have made, such as parameters and schedules.
"""

import os
import shlex
from collections.abc import Iterator, Mapping
from datetime import timedelta
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterWorkQueueName
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectNotFound
from prefect.utilities.importtools import import_object

from pixkiln.deployments.forms import SHORT_FORMS, form_schema
from pixkiln.deployments.pools import Containers, pool_clash, read_pool, register_pools
from pixkiln.deployments.schedules import retrain_deployment
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.jobs.backends.clore.api import KEY_VARIABLE
from pixkiln.tasks.jobs.backends.clore.ledger import rentals
from pixkiln.tasks.orchestration.deployments import (
    enable_reaper_schedule,
    is_ours,
    model_deployments,
    outdated_sweeps,
)
from pixkiln.tasks.orchestration.name_prefix import PREFIX_VARIABLE, name_prefix, prefixed
from pixkiln.tasks.orchestration.runs import SILENT_RUN_MESSAGE
from pixkiln.tasks.runtime.text import format_list

Specs = Mapping[str, Mapping[str, Any]]
"""The entries of `prefect.yaml`, by FLOW/NAME."""

_DEFAULT_QUEUE = "default"
_AUTOMATION_NAME = "pixkiln: mark silent runs as crashed"


def check_names(
    client: SyncPrefectClient, specs: Specs, containers: Containers | None, *, starts_workers: bool
) -> None:
    """Refuse, before anything is written, if registering would touch what is not pixkiln's."""
    clashes = list(_clashes(client, specs, containers, starts_workers))
    if not clashes:
        return
    other = f"{name_prefix()}-2" if name_prefix() else "pixkiln"
    raise InputError(
        f"{' '.join(clashes)} Nothing was changed. To use other names, such as the pool "
        f"{other}-cpu and the deployment train/{other}-retrain, set {PREFIX_VARIABLE}={other}"
    )


def _clashes(
    client: SyncPrefectClient, specs: Specs, containers: Containers | None, starts_workers: bool
) -> Iterator[str]:
    pools = set()
    for name, spec in specs.items():
        try:
            existing = client.read_deployment_by_name(name)
        except ObjectNotFound:
            existing = None
        if existing and not is_ours(existing):
            yield f"The deployment {name} is someone else's: it runs {existing.entrypoint}."

        # An existing deployment stays in the pool and the queue that the user has given it.
        pool = spec["work_pool"]["name"]
        queue = spec["work_pool"].get("work_queue_name")
        if starts_workers or containers or not (existing and existing.work_pool_name):
            pools.add(pool)
        others = others_on_queue(client, pool, queue) if queue and not existing else []
        if others:
            yield f"The work queue {queue} of the pool {pool} is used by {format_list(others)}."

    for name in sorted(pools):
        stored = read_pool(client, name)
        if stored and (clash := pool_clash(stored, containers, starts_workers=starts_workers)):
            yield clash


def others_on_queue(client: SyncPrefectClient, pool: str, queue: str) -> list[str]:
    """The names of the deployments on this work queue that are not pixkiln's."""
    on_queue = DeploymentFilter(work_queue_name=DeploymentFilterWorkQueueName(any_=[queue]))
    deployments = client.read_deployments(deployment_filter=on_queue)
    return [each.name for each in deployments if each.work_pool_name == pool and not is_ours(each)]


def register_all(
    worker_python: str | None, *, starts_workers: bool, containers: Containers | None = None
) -> list[str]:
    """Register all that is in `prefect.yaml`. Returns the deployments' names, as FLOW/NAME.

    Give `worker_python` only if every worker has that interpreter. Runs then start sooner.
    """
    specs = read_specs()
    with get_client(sync_client=True) as client:
        check_names(client, specs, containers, starts_workers=starts_workers)
        register_pools(client, containers)
        for name, spec in specs.items():
            _deploy(client, name, spec, worker_python)
        if containers and containers.type == "kubernetes":
            _sweep_without_gpus(client)
        for of_one_model in model_deployments(client).values():
            for flow, existing in of_one_model.items():
                _follow_code(client, existing, code_fields(f"pixkiln.flows.{flow}"), worker_python)
        for sweep in outdated_sweeps(client):
            client.update_deployment(sweep.id, DeploymentUpdate(entrypoint="pixkiln.flows.sweep"))
        _limit_retraining_to_one_run(client)
        _put_promotions_first(client)
        _register_crash_automation(client)

    has_clore_key = bool(os.environ.get(KEY_VARIABLE))
    if has_clore_key or any(not rental.ended for rental in rentals()):
        enable_reaper_schedule()
    return list(specs)


def read_specs() -> dict[str, dict[str, Any]]:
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


def _deploy(
    client: SyncPrefectClient, name: str, spec: dict[str, Any], worker_python: str | None
) -> None:
    """Create or update one deployment. `spec` is its entry in `prefect.yaml`."""
    shown = None
    for (flow_name, deployment), names in SHORT_FORMS.items():
        if name == f"{flow_name}/{prefixed(deployment)}":
            shown = names
    fields = code_fields(spec["entrypoint"], shown)
    pool = spec["work_pool"]
    try:
        existing = client.read_deployment_by_name(name)
        if not existing.work_pool_name:  # Its pool was deleted, as for a change of type.
            queue = pool.get("work_queue_name", _DEFAULT_QUEUE)
            fields |= {"work_pool_name": pool["name"], "work_queue_name": queue}
        _follow_code(client, existing, fields, worker_python)
    except ObjectNotFound:
        client.create_deployment(
            client.create_flow(import_object(spec["entrypoint"])),
            spec["name"],
            description=spec["description"],
            tags=spec["tags"],
            parameters=spec["parameters"],
            schedules=[_parse_schedule(entry) for entry in spec.get("schedules", ())],
            work_pool_name=pool["name"],
            work_queue_name=pool.get("work_queue_name"),
            job_variables=pool["job_variables"] | _command(worker_python),
            enforce_parameter_schema=True,
            **fields,
        )


def code_fields(entrypoint: str, shown: tuple[str, ...] | None = None) -> dict[str, Any]:
    """A deployment's fields that must match the installed code. `shown` makes a short form."""
    schema = import_object(entrypoint).parameters.model_dump_for_openapi()
    return {
        "entrypoint": entrypoint,
        "version": version("pixkiln"),
        "parameter_openapi_schema": form_schema(schema, shown),
        "pull_steps": [],
    }


def _command(worker_python: str | None) -> dict[str, str]:
    return {"command": shlex.join([worker_python, "-m", "prefect.engine"])} if worker_python else {}


def _follow_code(
    client: SyncPrefectClient,
    existing: DeploymentResponse,
    fields: dict[str, Any],
    worker_python: str | None,
) -> None:
    """An update makes Prefect schedule the deployment's runs anew, so avoid a needless one."""
    fields = {"job_variables": (existing.job_variables or {}) | _command(worker_python)} | fields
    if any(getattr(existing, name) != value for name, value in fields.items()):
        client.update_deployment(existing.id, DeploymentUpdate(**fields))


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
    update_queue(client, pool, queue, concurrency_limit=1)


def _sweep_without_gpus(client: SyncPrefectClient) -> None:
    """A sweep that waited for a free GPU would let an abandoned rental go on billing."""
    sweep = client.read_deployment_by_name(f"sweep/{prefixed('rentals')}")
    _follow_code(client, sweep, {"job_variables": (sweep.job_variables or {}) | {"gpus": 0}}, None)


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
    update_queue(client, pool, queue, priority=1)


def update_queue(client: SyncPrefectClient, pool: str, queue: str, **fields: int) -> None:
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
