"""The work pools `gpu` and `cpu`. Their runs are processes of the worker, or else containers."""

from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

import yaml
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker

from pixkiln.tasks.orchestration.name_prefix import POOLS, prefixed

_SHARED_MEMORY_GB = 8
_DEFAULT_GPUS = {"docker": -1, "kubernetes": 1}
"""To Docker, -1 is all of them."""


@dataclass(frozen=True, kw_only=True)
class Containers:
    """What a run's container gets. None leaves an existing pool's value as it is."""

    type: Literal["docker", "kubernetes"]
    image: str
    gpus: int | None = None
    shared_memory_gb: int | None = None


def read_pool(client: SyncPrefectClient, name: str) -> WorkPool | None:
    try:
        return client.read_work_pool(name)
    except ObjectNotFound:
        return None


def pool_clash(pool: WorkPool, wanted: Containers | None, *, starts_workers: bool) -> str | None:
    """Why the deployments cannot use this existing pool."""
    is_ours = pool.base_job_template.get("variables", {}).get("title") == "pixkiln"
    if pool.type != "process" and not is_ours:
        return f"The work pool {pool.name} has the type {pool.type}, and is someone else's."
    needed = wanted.type if wanted else "process" if starts_workers else pool.type
    if pool.type != needed:
        return (
            f"The work pool {pool.name} has the type {pool.type}. To change that to {needed}, "
            f"stop its workers, and run `prefect work-pool delete {pool.name}`."
        )
    return None


def register_pools(client: SyncPrefectClient, wanted: Containers | None) -> None:
    """Create the pools that are missing. In the others, users' edits of the template stay."""
    for role in POOLS:
        name = prefixed(role)
        existing = read_pool(client, name)
        if existing and wanted:
            template = job_template(role, wanted, existing.base_job_template)
            client.update_work_pool(name, WorkPoolUpdate(base_job_template=template))
        elif not existing:
            # Unlike `prefect work-pool create`, this does not fetch a template from the internet.
            process = ProcessWorker.get_default_base_job_template()
            pool = WorkPoolCreate(
                name=name,
                type=wanted.type if wanted else "process",
                base_job_template=job_template(role, wanted) if wanted else process,
            )
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(pool)


def job_template(
    role: str, wanted: Containers, existing: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The base job template of the pool `gpu` or `cpu`."""
    gpus, memory = wanted.gpus, wanted.shared_memory_gb
    if existing:
        template = existing
    else:
        text = files("pixkiln.deployments").joinpath("pools.yaml").read_text()
        template = yaml.safe_load(text)[wanted.type]
        gpus = _DEFAULT_GPUS[wanted.type] if gpus is None else gpus
        memory = memory or _SHARED_MEMORY_GB
    if role == "cpu":
        gpus = None if existing else 0

    is_docker = wanted.type == "docker"
    defaults: dict[str, Any] = {"image": wanted.image}
    if memory:
        defaults["shared_memory"] = f"{memory}g" if is_docker else f"{memory}Gi"
    if gpus is not None and is_docker:
        request = {"Count": gpus, "Capabilities": [["gpu"]]}  # As `docker run --gpus` sends it.
        defaults["device_requests"] = [request] if gpus else []
    elif gpus is not None:
        defaults["gpus"] = gpus
    for name, value in defaults.items():
        template["variables"]["properties"].setdefault(name, {})["default"] = value
    return template
