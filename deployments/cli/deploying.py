"""The work of `pixkiln deploy`. Call `use_servers` before importing this module."""

import os
import shlex

from prefect.settings import get_current_settings

from pixkiln.deployments.cli.options import show
from pixkiln.deployments.register import (
    parse_cron,
    register_all,
    retrain_deployment,
    retraining_dataset,
    schedule_retraining,
)
from pixkiln.deployments.stack.connect import check_prefect
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats.fetch import absolute_dataset
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.orchestration.servers.state import MLFLOW_VARIABLE, PREFECT_VARIABLE
from pixkiln.tasks.registry.address import without_credentials
from pixkiln.tasks.storage.base import redact_url


def register_and_schedule(retrain_dataset: str | None, cron: str | None, json: bool) -> None:
    schedule = parse_cron(cron) if cron else None
    prefect_url = get_current_settings().api.url
    if not prefect_url:
        raise InputError(f"No Prefect server is known. Set {PREFECT_VARIABLE}, or run: pixkiln up")
    check_prefect()

    names = register_all(worker_python=None, starts_workers=False)
    lines = [f"Registered {', '.join(names)}."]
    if retrain_dataset or cron:
        dataset = absolute_dataset(retrain_dataset) if retrain_dataset else None
        earlier = retraining_dataset()
        active_schedule = schedule_retraining(dataset, schedule)
        lines.append(f'{retrain_deployment()} runs at "{active_schedule}".')
        lines.append(f"Its dataset is {redact_url(dataset or earlier)}.")
        if dataset and earlier and dataset != earlier:
            lines.append(
                f"It no longer retrains on {redact_url(earlier)}. To retrain on both, add a "
                "schedule to the deployment in Prefect's UI, and set that schedule's dataset."
            )

    worker_command = _worker_command(prefect_url)
    if "//127.0.0.1" in worker_command or "//localhost" in worker_command:
        lines.append("These servers are on localhost. For other machines, see docs/team.md.")
    else:
        lines += [
            "To add a GPU machine as a worker, install pixkiln there and run:",
            f"  {worker_command}",
        ]
    show(json, {"deployments": names, "worker_command": worker_command}, *lines)


def _worker_command(prefect_url: str) -> str:
    """The shell line that starts a worker for the gpu pool on another machine."""
    mlflow_url = os.environ.get(MLFLOW_VARIABLE) or "http://YOUR-MLFLOW"
    return (
        f"{PREFECT_VARIABLE}={shlex.quote(without_credentials(prefect_url))} "
        f"{MLFLOW_VARIABLE}={shlex.quote(without_credentials(mlflow_url))} "
        f"prefect worker start --pool {prefixed('gpu')} --type process"
    )
