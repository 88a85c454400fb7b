"""The outcome of a check, and the checks of what the worker needs."""

import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pixkiln.deployments.stack import connect
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.settings import load_settings, settings_path
from pixkiln.tasks.orchestration.name_prefix import POOLS, prefixed, worker_command
from pixkiln.tasks.registry.address import tracking_uri, without_credentials
from pixkiln.tasks.registry.connection import check_reachable
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import WEIGHTS_TAG, ModelVersion
from pixkiln.tasks.runtime.failures import expected_failures
from pixkiln.tasks.runtime.home import home
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage import store

MIN_DISK_GB = 2

_NO_PREFECT = "no server is up, so each command starts its own. For deployments, run: pixkiln up"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found and, on a failure, what to do."""


def make_check(name: str, finding: str, *, ok: bool, advice: str) -> Check:
    """The advice is shown only if the check has failed."""
    return Check(name, ok, finding if ok else f"{finding}. {advice}")


def run_check(name: str, probe: Callable[[], str]) -> Check:
    """`probe` returns what it found, or raises PixkilnError if the check fails."""
    try:
        with expected_failures():
            return Check(name, True, probe())
    except PixkilnError as error:
        return Check(name, False, str(error))


def failed_job_check(name: str, error: PixkilnError) -> Check:
    """The error names the job's log. That part is left out, because the log has been removed."""
    message, _, _ = str(error).partition("The full log is")
    return Check(name, False, message.rstrip())


def check_services() -> list[Check]:
    has_prefect = connect.use_servers()
    settings = run_check("settings", _probe_settings)
    prefect = run_check("Prefect", _probe_prefect if has_prefect else lambda: _NO_PREFECT)
    mlflow = run_check("MLflow", _probe_mlflow)
    champions = _check_champions() if mlflow.ok and settings.ok else []
    return [settings, prefect, mlflow, *champions, run_check("storage", _probe_storage)]


def _probe_settings() -> str:
    settings = load_settings()
    # Targets and recipes are validated only when they are looked up.
    for name in settings.targets:
        settings.any_target(name)
    for name in settings.recipes:
        settings.recipe(name)
    path = settings_path()
    return f"{path} is valid" if path.exists() else "the defaults"


def _probe_prefect() -> str:
    from prefect import get_client  # Slow to import, and not needed without a server.

    from pixkiln.tasks.orchestration.deployments import outdated_sweeps

    connect.check_prefect()
    with get_client(sync_client=True) as client:
        statuses = {pool.name: pool.status for pool in client.read_work_pools()}
        outdated = [f"sweep/{sweep.name}" for sweep in outdated_sweeps(client)]
    if outdated:
        raise PixkilnError(
            f"The entry point of {format_list(outdated)} is from an older release and cannot run, "
            "so an abandoned rental would keep billing. Run: pixkiln deploy"
        )
    for pool in map(prefixed, POOLS):
        if pool not in statuses:
            raise PixkilnError(f"There is no work pool {pool}. Run: pixkiln deploy")
        if statuses[pool] != "READY":
            raise PixkilnError(f"No worker serves the pool {pool}. Run: {worker_command(pool)}")
    return "it answers, and both pools have a worker"


def _probe_mlflow() -> str:
    check_reachable()
    return f"{without_credentials(tracking_uri())} answers"


def _check_champions() -> list[Check]:
    registry = Registry()
    try:
        champions = [registry.find(name, "champion") for name in registry.model_names()]
    except PixkilnError as error:
        return [Check("models", False, str(error))]
    return [
        run_check(f"model {champion.name}", partial(_probe_champion, champion))
        for champion in champions
        if champion and WEIGHTS_TAG in champion.tags  # A shared registry has other models too.
    ]


def _probe_champion(champion: ModelVersion) -> str:
    """Read the model from the registry's own files. A copy in the cache would hide their loss."""
    from PIL import Image

    from pixkiln.model_zoo import Classifier  # Imports torch.

    try:
        load_settings().trust_networks()
        with expected_failures(), tempfile.TemporaryDirectory() as scratch:
            folder = Registry().fetch_model_folder(champion, Path(scratch))
            Classifier.load(folder, device="cpu").predict(Image.linear_gradient("L"))
    except Exception as error:  # A custom network's code may raise anything.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise PixkilnError(
            f"Its champion, version {champion.number}, does not load: {reason} "
            f"To use another version: pixkiln promote {champion.name} VERSION"
        ) from None
    return f"its champion, version {champion.number}, loads and predicts"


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
