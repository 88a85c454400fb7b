"""The MLflow client, and the difference between "no" and "no answer"."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._system.home import lock
from pixkiln.tasks._tracking.address import (
    local_store,
    local_uri,
    tracking_uri,
    without_credentials,
)

log = logging.getLogger(__name__)
T = TypeVar("T")
SHORT_TIMEOUT_SECONDS = 3.0
_NO_ANSWER = {"INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED"}
_clients: dict[str, MlflowClient] = {}


class RegistryDownError(PixkilnError):
    """MLflow gave no answer."""


def client() -> MlflowClient:
    uri = tracking_uri()
    if uri not in _clients:
        if uri == local_uri():
            local_store().mkdir(parents=True, exist_ok=True)
        with lock("mlflow"):  # The first client makes a new database's tables.
            _clients[uri] = MlflowClient(uri, uri)
    return _clients[uri]


def with_retries(call: Callable[[MlflowClient], T], seconds: float = SHORT_TIMEOUT_SECONDS) -> T:
    """Repeat `call`, which must be safe to repeat, for as long as MLflow may be down."""
    deadline, pause = time.monotonic() + seconds, 0.5
    shown = without_credentials(tracking_uri())
    while True:
        try:
            return call(client())
        except (MlflowException, OSError) as error:
            cause = _root_cause(error)
            refused = isinstance(error, MlflowException) and error.error_code not in _NO_ANSWER
            if refused or (isinstance(error, OSError) and type(error).__module__ == "builtins"):
                raise PixkilnError(f"MLflow at {shown} failed: {error}") from None
            if time.monotonic() + pause > deadline:
                raise RegistryDownError(
                    f"MLflow at {shown} cannot be reached ({cause}). "
                    "Start it, or correct MLFLOW_TRACKING_URI."
                ) from None
            if pause == 0.5 and seconds > SHORT_TIMEOUT_SECONDS:
                log.warning(f"MLflow does not answer ({cause}). Waiting up to {seconds:g} s.")
        time.sleep(pause)
        pause = min(2 * pause, 4)


def or_none(call: Callable[[], T]) -> T | None:
    """None for a model, version, alias or run that does not exist."""
    try:
        return call()
    except MlflowException as error:
        no_alias = error.error_code == "INVALID_PARAMETER_VALUE" and "not found" in error.message
        if no_alias or error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def unless_exists(create: Callable[[], object]) -> None:
    try:
        create()
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def check_reachable() -> None:
    with_retries(lambda mlflow: mlflow.search_registered_models(max_results=1))


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error)[:200] or type(error).__name__
