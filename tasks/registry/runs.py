"""One MLflow run for each job, however often it is resumed, and a check of its storage."""

import time
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.registry.address import (
    REGISTRY_VARIABLE,
    TRACKING_VARIABLE,
    has_separate_registry,
    is_server,
    local_artifacts,
    registry_uri,
    tracking_uri,
    without_credentials,
)
from pixkiln.tasks.registry.connection import (
    SHORT_TIMEOUT_SECONDS,
    RegistryDownError,
    create_if_missing,
    none_if_missing,
    with_retries,
)

Point = tuple[str, float, int, float]
"""A metric's name, value, step and time in seconds."""

_JOB_TAG = "pixkiln.job"
_MAX_METRICS_PER_REQUEST = 1000

_SETTINGS_FILE = "settings.json"
_SERVER_SIDE_PREFIXES = ("/", "file:", "mlflow-artifacts:")


def open_run(
    *,
    model: str,
    job_key: str,
    title: str,
    parameters: Mapping[str, Any],
    tags: Mapping[str, str],
    artifact_root: str | None,
    timeout_seconds: float,
) -> str:
    """Find or create the job's run, in an experiment named after the model, and mark it running."""
    if artifact_root is None and tracking_uri().startswith("sqlite:"):
        # MLflow's default is ./mlruns, and a deployment's working folder is temporary.
        artifact_root = local_artifacts().as_uri()

    def call(mlflow: MlflowClient) -> str:
        experiment_id = _open_experiment(mlflow, model, artifact_root)
        run = _find_or_create_run(mlflow, experiment_id, job_key, title)
        run_id: str = run.info.run_id
        new_params = [
            Param(key, str(value))
            for key, value in parameters.items()
            if key not in run.data.params
        ]
        mlflow.log_batch(run_id, params=new_params)
        for key, value in tags.items():
            mlflow.set_tag(run_id, key, value)
        mlflow.update_run(run_id, status="RUNNING")
        return run_id

    return with_retries(call, timeout_seconds)


def log_points(run_id: str, points: Iterable[Point], timeout_seconds: float = 0) -> None:
    """MLflow keeps one copy of a point that is sent twice."""
    metrics = (
        Metric(name, value, int(seconds * 1000), step) for name, value, step, seconds in points
    )
    while batch := list(islice(metrics, _MAX_METRICS_PER_REQUEST)):
        with_retries(lambda mlflow: mlflow.log_batch(run_id, metrics=batch), timeout_seconds)


def log_results(
    run_id: str, values: Mapping[str, float], step: int, timeout_seconds: float
) -> None:
    """Log each final metric once, even if the flow is retried."""

    def call(mlflow: MlflowClient) -> None:
        logged = mlflow.get_run(run_id).data.metrics
        now = int(time.time() * 1000)
        new = [Metric(key, value, now, step) for key, value in values.items() if key not in logged]
        mlflow.log_batch(run_id, metrics=new)

    with_retries(call, timeout_seconds)


def log_file(run_id: str, path: str, timeout_seconds: float) -> None:
    with_retries(lambda mlflow: mlflow.log_artifact(run_id, path), timeout_seconds)


def close_run(run_id: str, status: str, timeout_seconds: float = SHORT_TIMEOUT_SECONDS) -> None:
    def call(mlflow: MlflowClient) -> None:
        none_if_missing(lambda: mlflow.set_terminated(run_id, status))

    with_retries(call, timeout_seconds)


def _open_experiment(mlflow: MlflowClient, name: str, artifact_root: str | None) -> str:
    if mlflow.get_experiment_by_name(name) is None:
        create_if_missing(lambda: mlflow.create_experiment(name, artifact_root))
    experiment = mlflow.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise InputError(
            f'MLflow\'s experiment "{name}" is deleted. Restore it, or choose another name.'
        )
    return str(experiment.experiment_id)


def _find_or_create_run(mlflow: MlflowClient, experiment_id: str, job_key: str, title: str) -> Run:
    existing = mlflow.search_runs([experiment_id], f"tags.`{_JOB_TAG}` = '{job_key}'")
    if existing:
        return existing[0]
    return mlflow.create_run(experiment_id, tags={_JOB_TAG: job_key}, run_name=title)


def check_artifact_store(run_id: str, settings: Mapping[str, Any], timeout_seconds: float) -> None:
    """Store the job's settings as the run's first artifact. Only a write proves the right to it."""
    location = with_retries(
        lambda mlflow: mlflow.get_run(run_id), timeout_seconds
    ).info.artifact_uri
    try:
        with_retries(
            lambda mlflow: mlflow.log_dict(run_id, dict(settings), _SETTINGS_FILE), timeout_seconds
        )
    except RegistryDownError:
        raise
    except Exception as error:  # Each kind of store raises its own types, or lacks its package.
        raise PixkilnError(
            f"Training has not started, because the model could not be stored in "
            f"{without_credentials(location)}. {error}"
        ) from None
    _check_registry_accepts(run_id, location, timeout_seconds)


def _check_registry_accepts(run_id: str, location: str, timeout_seconds: float) -> None:
    """An MLflow server registers files outside a bucket only if they belong to a run of its own."""
    is_other_server = has_separate_registry() and is_server(registry_uri())
    if not is_other_server or not location.startswith(_SERVER_SIDE_PREFIXES):
        return
    server = MlflowClient(registry_uri(), registry_uri())
    if not with_retries(lambda _: none_if_missing(lambda: server.get_run(run_id)), timeout_seconds):
        raise InputError(
            f"The server in {REGISTRY_VARIABLE} would refuse a model in {location}, because its "
            f"run is in another store. Set {TRACKING_VARIABLE} to that server too, or keep the "
            "artifacts in a bucket."
        )
