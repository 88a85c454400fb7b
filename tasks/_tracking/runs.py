"""One MLflow run for each job, however often the job is resumed."""

import time
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._tracking.address import local_store, tracking_uri
from pixkiln.tasks._tracking.connection import (
    SHORT_TIMEOUT_SECONDS,
    or_none,
    unless_exists,
    with_retries,
)

Point = tuple[str, float, int, float]
"""A metric's name, value, step and time in seconds."""
_JOB_TAG = "pixkiln.job"
_BATCH = 1000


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
    """Find or make the job's run, in an experiment named after the model, and mark it running."""
    if artifact_root is None and tracking_uri().startswith("sqlite:"):
        artifact_root = (local_store() / "artifacts").as_uri()  # Not ./mlruns, which may vanish.

    def call(mlflow: MlflowClient) -> str:
        if mlflow.get_experiment_by_name(model) is None:
            unless_exists(lambda: mlflow.create_experiment(model, artifact_root))
        experiment = mlflow.get_experiment_by_name(model)
        if experiment is None or experiment.lifecycle_stage != "active":
            raise InputError(f'MLflow\'s experiment "{model}" is deleted. Restore it, or set name.')
        found = mlflow.search_runs([experiment.experiment_id], f"tags.`{_JOB_TAG}` = '{job_key}'")
        run = found[0] if found else None
        run = run or mlflow.create_run(experiment.experiment_id, None, {_JOB_TAG: job_key}, title)
        run_id: str = run.info.run_id
        new = [Param(k, str(v)) for k, v in parameters.items() if k not in run.data.params]
        mlflow.log_batch(run_id, params=new)
        for key, value in tags.items():
            mlflow.set_tag(run_id, key, value)
        mlflow.update_run(run_id, status="RUNNING")
        return run_id

    return with_retries(call, timeout_seconds)


def log_points(run_id: str, points: Iterable[Point], timeout_seconds: float = 0) -> None:
    """MLflow keeps one copy of a point that is sent twice."""
    metrics = (Metric(name, value, int(at * 1000), step) for name, value, step, at in points)
    while batch := list(islice(metrics, _BATCH)):
        with_retries(lambda mlflow: mlflow.log_batch(run_id, metrics=batch), timeout_seconds)


def log_results(
    run_id: str, values: Mapping[str, float], step: int, timeout_seconds: float
) -> None:
    def call(mlflow: MlflowClient) -> None:
        logged, now = mlflow.get_run(run_id).data.metrics, int(time.time() * 1000)
        new = [Metric(k, v, now, step) for k, v in values.items() if k not in logged]
        mlflow.log_batch(run_id, metrics=new)

    with_retries(call, timeout_seconds)


def log_file(run_id: str, path: str, timeout_seconds: float) -> None:
    with_retries(lambda mlflow: mlflow.log_artifact(run_id, path), timeout_seconds)


def close_run(run_id: str, status: str, timeout_seconds: float = SHORT_TIMEOUT_SECONDS) -> None:
    with_retries(
        lambda mlflow: or_none(lambda: mlflow.set_terminated(run_id, status)), timeout_seconds
    )
