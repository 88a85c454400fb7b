"""One MLflow run for each job, however often it is resumed, and a check of its storage."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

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
    transferring,
    with_retries,
)
from pixkiln.tasks.registry.version import JOB_KEY_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

T = TypeVar("T")
Point = tuple[str, float, int, float]
"""A metric's name, value, step and time in seconds."""

_MAX_METRICS_PER_REQUEST = 1000
_SETTINGS_FILE = "settings.json"
_SERVER_SIDE_PREFIXES = ("/", "file:", "mlflow-artifacts:")


@dataclass(frozen=True)
class Runs:
    """The runs in MLflow's tracking store. The first request to it imports mlflow."""

    timeout_seconds: float = SHORT_TIMEOUT_SECONDS
    """How long a request waits for an outage to end."""

    def open(
        self,
        *,
        model: str,
        job_key: str,
        title: str,
        parameters: Mapping[str, Any],
        tags: Mapping[str, str],
        artifact_root: str | None,
    ) -> str:
        """Find or create the job's run, in the model's experiment, and mark it running."""
        from mlflow.entities import Param

        if artifact_root is None and tracking_uri().startswith("sqlite:"):
            # MLflow's default is ./mlruns, and a deployment's working folder is temporary.
            artifact_root = local_artifacts().as_uri()

        def call(mlflow: "MlflowClient") -> str:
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

        return self._request(call)

    def log_points(self, run_id: str, points: Iterable[Point]) -> None:
        """MLflow keeps one copy of a point that is sent twice."""
        from mlflow.entities import Metric

        metrics = (
            Metric(name, value, int(seconds * 1000), step) for name, value, step, seconds in points
        )
        while batch := list(islice(metrics, _MAX_METRICS_PER_REQUEST)):
            self._request(lambda mlflow: mlflow.log_batch(run_id, metrics=batch))

    def log_results(self, run_id: str, values: Mapping[str, float], step: int) -> None:
        """Log each final metric once, even if the flow is retried."""
        from mlflow.entities import Metric

        def call(mlflow: "MlflowClient") -> None:
            logged = mlflow.get_run(run_id).data.metrics
            now = int(time.time() * 1000)
            new = [
                Metric(key, value, now, step) for key, value in values.items() if key not in logged
            ]
            mlflow.log_batch(run_id, metrics=new)

        self._request(call)

    def log_file(self, run_id: str, path: str) -> None:
        with transferring():
            self._request(lambda mlflow: mlflow.log_artifact(run_id, path))

    def close(self, run_id: str, status: str) -> None:
        def call(mlflow: "MlflowClient") -> None:
            none_if_missing(lambda: mlflow.set_terminated(run_id, status))

        self._request(call)

    def check_artifact_store(self, run_id: str, settings: Mapping[str, Any]) -> None:
        """Store the job's settings in the run. Only a write proves the right to store a model."""
        location = self._request(lambda mlflow: mlflow.get_run(run_id)).info.artifact_uri
        try:
            self._request(lambda mlflow: mlflow.log_dict(run_id, dict(settings), _SETTINGS_FILE))
        except RegistryDownError:
            raise
        except Exception as error:  # Each kind of store raises its own types, or lacks its package.
            raise PixkilnError(
                f"Training has not started, because the model could not be stored in "
                f"{without_credentials(location)}. {error}"
            ) from None
        self._check_registry_accepts(run_id, location)

    def _check_registry_accepts(self, run_id: str, location: str) -> None:
        """A server registers files outside a bucket only if they belong to a run of its own."""
        from mlflow import MlflowClient

        is_other_server = has_separate_registry() and is_server(registry_uri())
        if not is_other_server or not location.startswith(_SERVER_SIDE_PREFIXES):
            return
        server = MlflowClient(registry_uri(), registry_uri())
        if not self._request(lambda _: none_if_missing(lambda: server.get_run(run_id))):
            raise InputError(
                f"The server in {REGISTRY_VARIABLE} would refuse a model in {location}, because "
                f"its run is in another store. Set {TRACKING_VARIABLE} to that server too, or keep "
                "the artifacts in a bucket."
            )

    def _request(self, call: Callable[["MlflowClient"], T]) -> T:
        return with_retries(call, self.timeout_seconds)


def _open_experiment(mlflow: "MlflowClient", name: str, artifact_root: str | None) -> str:
    if mlflow.get_experiment_by_name(name) is None:
        create_if_missing(lambda: mlflow.create_experiment(name, artifact_root))
    experiment = mlflow.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise InputError(
            f'MLflow\'s experiment "{name}" is deleted. Restore it, or choose another name.'
        )
    return str(experiment.experiment_id)


def _find_or_create_run(
    mlflow: "MlflowClient", experiment_id: str, job_key: str, title: str
) -> "Run":
    existing = mlflow.search_runs([experiment_id], f"tags.`{JOB_KEY_TAG}` = '{job_key}'")
    if existing:
        return existing[0]
    return mlflow.create_run(experiment_id, tags={JOB_KEY_TAG: job_key}, run_name=title)
