"""Checking before training that the model can be stored and registered afterwards."""

from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._tracking.address import (
    REGISTRY_VARIABLE,
    TRACKING_VARIABLE,
    has_separate_registry,
    is_server,
    registry_uri,
    without_credentials,
)
from pixkiln.tasks._tracking.connection import RegistryDownError, none_if_missing, with_retries

_SETTINGS_FILE = "settings.json"
_SERVER_SIDE_PREFIXES = ("/", "file:", "mlflow-artifacts:")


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
