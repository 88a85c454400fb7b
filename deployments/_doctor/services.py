"""Checks of what the worker needs: settings, Prefect, MLflow and storage."""

import shutil
import uuid

from pixkiln.deployments._doctor.check import Check, attempted
from pixkiln.deployments._stack import connect
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._config.settings import load_settings, settings_path
from pixkiln.tasks._storage import store
from pixkiln.tasks._system.home import home
from pixkiln.tasks._tracking.address import tracking_uri, without_credentials

LEAST_DISK_GB = 2


def check_services() -> list[Check]:
    has_prefect = connect.use_servers()
    return [
        attempted("settings", _settings),
        attempted("Prefect", _prefect) if has_prefect else Check("Prefect", True, _NO_PREFECT),
        attempted("MLflow", _mlflow),
        attempted("storage", _storage),
    ]


_NO_PREFECT = "no server is up, so each command starts its own. For deployments, run: pixkiln up"


def _settings() -> str:
    settings = load_settings()
    for name in settings.targets:
        settings.target(name)
    for name in settings.recipes:
        settings.recipe(name)
    return f"{settings_path()} is valid" if settings_path().exists() else "the defaults"


def _prefect() -> str:
    from prefect import get_client

    connect.check_prefect()
    with get_client(sync_client=True) as client:
        pools = {pool.name: pool.status for pool in client.read_work_pools()}
    for pool in ("gpu", "cpu"):
        if pool not in pools:
            raise PixkilnError(f"There is no work pool {pool}. Run: pixkiln deploy")
        if pools[pool] != "READY":
            raise PixkilnError(
                f"No worker serves the pool {pool}. Run: prefect worker start --pool {pool}"
            )
    return "it answers, and both pools have a worker"


def _mlflow() -> str:
    from pixkiln.tasks._tracking.connection import check_reachable

    check_reachable()
    return f"{without_credentials(tracking_uri())} answers"


def _storage() -> str:
    root = load_settings().artifact_root or ""
    folders = [str(home()), *([root.rstrip("/")] if root.startswith(("s3://", "/")) else [])]
    for folder in folders:
        name = f"doctor-{uuid.uuid4().hex}"
        store.write(f"{folder}/{name}", name.encode())
        found = store.read(f"{folder}/{name}")
        store.remove(folder, [name])
        if found != name.encode():
            raise PixkilnError(f"{folder} does not give back what was written. Choose another.")
    if (free := shutil.disk_usage(home()).free / 1e9) < LEAST_DISK_GB:
        raise PixkilnError(f"{home()} has {free:.1f} GB free. Run: pixkiln jobs --prune")
    return f"{' and '.join(folders)} can be written; {free:,.0f} GB free here"
