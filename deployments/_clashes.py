"""Finding the names that pixkiln needs, and that others already use on a Prefect server."""

from collections.abc import Iterator, Mapping
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterWorkQueueName
from prefect.exceptions import ObjectNotFound

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._prefect.name_prefix import PREFIX_VARIABLE, name_prefix
from pixkiln.tasks._prefect.ownership import is_ours
from pixkiln.tasks._system.text import format_list

Specs = Mapping[str, Mapping[str, Any]]
"""The entries of `prefect.yaml`, by FLOW/NAME."""


def check_names(client: SyncPrefectClient, specs: Specs, *, starts_workers: bool) -> None:
    """Refuse, before anything is written, if registering would touch what is not pixkiln's."""
    clashes = list(_clashes(client, specs, starts_workers))
    if not clashes:
        return
    other = f"{name_prefix()}-2" if name_prefix() else "pixkiln"
    raise InputError(
        f"{' '.join(clashes)} Nothing was changed. To use other names, such as the pool "
        f"{other}-cpu and the deployment train/{other}-retrain, set {PREFIX_VARIABLE}={other}"
    )


def _clashes(client: SyncPrefectClient, specs: Specs, starts_workers: bool) -> Iterator[str]:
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
        if starts_workers or not (existing and is_ours(existing)):
            pools.add(pool)
        others = others_on_queue(client, pool, queue) if queue and not existing else []
        if others:
            yield f"The work queue {queue} of the pool {pool} is used by {format_list(others)}."

    for pool in sorted(pools):
        kind = _pool_type(client, pool)
        if kind not in (None, "process"):
            yield f"The work pool {pool} has the type {kind}, and pixkiln needs process."


def _pool_type(client: SyncPrefectClient, name: str) -> str | None:
    try:
        return client.read_work_pool(name).type
    except ObjectNotFound:
        return None


def others_on_queue(client: SyncPrefectClient, pool: str, queue: str) -> list[str]:
    """The names of the deployments on this work queue that are not pixkiln's."""
    on_queue = DeploymentFilter(work_queue_name=DeploymentFilterWorkQueueName(any_=[queue]))
    deployments = client.read_deployments(deployment_filter=on_queue)
    return [each.name for each in deployments if each.work_pool_name == pool and not is_ours(each)]
