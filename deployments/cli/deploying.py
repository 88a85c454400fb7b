"""The work of `pixkiln deploy`. Call `use_servers` before importing this module."""

import logging
import os
import shlex
from pathlib import Path

from prefect import get_client
from prefect.settings import get_current_settings

from pixkiln.deployments.cli.options import show
from pixkiln.deployments.model_sync import Change, ModelSync
from pixkiln.deployments.models_file import ModelsFile
from pixkiln.deployments.pools import Containers
from pixkiln.deployments.register import check_names, read_specs, register_all
from pixkiln.deployments.schedules import (
    check_cron,
    check_timezone,
    retrain_deployment,
    retraining_dataset,
    schedule_retraining,
)
from pixkiln.deployments.stack.connect import check_prefect
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats.fetch import absolute_dataset
from pixkiln.tasks.orchestration.name_prefix import prefixed, worker_command
from pixkiln.tasks.orchestration.servers.state import MLFLOW_VARIABLE, PREFECT_VARIABLE
from pixkiln.tasks.registry.address import without_credentials
from pixkiln.tasks.storage.base import redact_url

log = logging.getLogger(__name__)


def deploy_models(path: Path, containers: Containers | None, *, dry_run: bool, json: bool) -> None:
    file = ModelsFile(path)
    record = {"deployments": [each.name for each in file.deployments], "dry_run": dry_run}
    if dry_run and not get_current_settings().api.url:
        line = f"{path} is valid. No Prefect server is known to compare it with."
        show(json, record | {"changes": None}, line)
        return

    _prefect_url()
    with get_client(sync_client=True) as client:
        check_names(client, read_specs(), containers, starts_workers=False)
        sync = ModelSync(client, file)
        changes = [change for change in sync.changes if change.action != "keep"]
        if changes and not json:
            show(False, {}, *(line for change in changes for line in _describe(change)))
        for warning in sync.warnings:
            log.warning(warning)
        if not dry_run:
            register_all(worker_python=None, starts_workers=False, containers=containers)
            sync.apply()

    if not changes and not containers:
        outcome = f"Nothing to change: the server matches {path}."
    elif dry_run:
        outcome = "This was a dry run, so nothing was changed."
    else:
        outcome = f"The server now matches {path}."
    listed = [
        {"deployment": c.deployment, "action": c.action, "details": c.details} for c in changes
    ]
    show(json, record | {"changes": listed}, outcome)


def _describe(change: Change) -> list[str]:
    return [f"{change.action} {change.deployment}", *(f"  {detail}" for detail in change.details)]


def _prefect_url() -> str:
    """The address of a server that answers."""
    url = get_current_settings().api.url
    if not url:
        raise InputError(f"No Prefect server is known. Set {PREFECT_VARIABLE}, or run: pixkiln up")
    check_prefect()
    return url


def register_and_schedule(
    retrain_dataset: str | None,
    cron: str | None,
    timezone: str | None,
    containers: Containers | None,
    json: bool,
) -> None:
    cron = cron and check_cron(cron)
    timezone = timezone and check_timezone(timezone)
    prefect_url = _prefect_url()

    names = register_all(worker_python=None, starts_workers=False, containers=containers)
    lines = [f"Registered {', '.join(names)}."]
    if retrain_dataset or cron or timezone:
        dataset = absolute_dataset(retrain_dataset) if retrain_dataset else None
        earlier = retraining_dataset()
        active_schedule = schedule_retraining(dataset, cron, timezone)
        lines.append(f"{retrain_deployment()} runs at {active_schedule}.")
        lines.append(f"Its dataset is {redact_url(dataset or earlier)}.")
        if dataset and earlier and dataset != earlier:
            lines.append(
                f"It no longer retrains on {redact_url(earlier)}. To retrain on both, list them "
                "in a models.toml, and give that as --models."
            )

    command = _remote_worker_command(prefect_url)
    if "//127.0.0.1" in command or "//localhost" in command:
        lines.append("These servers are on localhost. For other machines, see docs/team.md.")
    else:
        lines += [
            "To add a GPU machine as a worker, install pixkiln there and run:",
            f"  {command}",
        ]
    show(json, {"deployments": names, "worker_command": command}, *lines)


def _remote_worker_command(prefect_url: str) -> str:
    """The shell line that starts a worker for the gpu pool on another machine."""
    mlflow_url = os.environ.get(MLFLOW_VARIABLE) or "http://YOUR-MLFLOW"
    return (
        f"{PREFECT_VARIABLE}={shlex.quote(without_credentials(prefect_url))} "
        f"{MLFLOW_VARIABLE}={shlex.quote(without_credentials(mlflow_url))} "
        f"{worker_command(prefixed('gpu'))}"
    )
