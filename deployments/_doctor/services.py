"""Checks of what the worker needs: settings, Prefect, MLflow and storage."""

import shutil
import uuid

from pixkiln.deployments._doctor.check import MIN_DISK_GB, Check, run_check
from pixkiln.deployments._stack import connect
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._config.settings import load_settings, settings_path
from pixkiln.tasks._prefect.name_prefix import prefixed
from pixkiln.tasks._storage import store
from pixkiln.tasks._system.home import home
from pixkiln.tasks._tracking.address import tracking_uri, without_credentials

_NO_PREFECT = "no server is up, so each command starts its own. For deployments, run: pixkiln up"


def check_services() -> list[Check]:
    has_prefect = connect.use_servers()
    return [
        run_check("settings", _probe_settings),
        run_check("Prefect", _probe_prefect if has_prefect else lambda: _NO_PREFECT),
        run_check("MLflow", _probe_mlflow),
        run_check("storage", _probe_storage),
    ]


def _probe_settings() -> str:
    settings = load_settings()
    # Targets and recipes are validated only when they are looked up.
    for name in settings.targets:
        settings.target(name)
    for name in settings.recipes:
        settings.recipe(name)
    path = settings_path()
    return f"{path} is valid" if path.exists() else "the defaults"


def _probe_prefect() -> str:
    from prefect import get_client  # Slow to import, and not needed without a server.

    connect.check_prefect()
    with get_client(sync_client=True) as client:
        statuses = {pool.name: pool.status for pool in client.read_work_pools()}
    for pool in (prefixed("gpu"), prefixed("cpu")):
        if pool not in statuses:
            raise PixkilnError(f"There is no work pool {pool}. Run: pixkiln deploy")
        if statuses[pool] != "READY":
            raise PixkilnError(
                f"No worker serves the pool {pool}. Run: prefect worker start --pool {pool}"
            )
    return "it answers, and both pools have a worker"


def _probe_mlflow() -> str:
    from pixkiln.tasks._tracking.connection import check_reachable  # Imports mlflow.

    check_reachable()
    return f"{without_credentials(tracking_uri())} answers"


def _probe_storage() -> str:
    folders = [str(home())]
    artifact_root = load_settings().artifact_root
    if artifact_root and artifact_root.startswith(("s3://", "/")):
        folders.append(artifact_root.rstrip("/"))
    for folder in folders:
        _write_and_read_back(folder)

    free_gb = shutil.disk_usage(home()).free / 1e9
    if free_gb < MIN_DISK_GB:
        raise PixkilnError(f"{home()} has {free_gb:.1f} GB free. Run: pixkiln jobs --prune")
    return f"{' and '.join(folders)} can be written; {free_gb:,.0f} GB free here"


def _write_and_read_back(folder: str) -> None:
    name = f"doctor-{uuid.uuid4().hex}"
    store.write(f"{folder}/{name}", name.encode())
    content = store.read(f"{folder}/{name}")
    store.remove(folder, [name])
    if content != name.encode():
        raise PixkilnError(
            f"{folder} returned other data than was written to it. Choose another location."
        )
