"""The MLflow client, and retries that tell an outage from a refused request.

Predicting with a cached model makes no request, so the libraries are imported by the first one.
"""

import logging
import os
import shlex
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from pixkiln.model_zoo.atomic import causes, full_disk_error
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.registry import DEFAULT_ENVIRONMENT
from pixkiln.tasks.registry.address import (
    REGISTRY_VARIABLE,
    TRACKING_VARIABLE,
    has_separate_registry,
    local_store,
    local_uri,
    registry_uri,
    tracking_uri,
    without_credentials,
)
from pixkiln.tasks.registry.relocation import follow_moved_home
from pixkiln.tasks.runtime.failures import explain_full_home
from pixkiln.tasks.runtime.home import lock
from pixkiln.tasks.runtime.retries import retry

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)
T = TypeVar("T")

SHORT_TIMEOUT_SECONDS = 3.0
_OUTAGE_CODES = {
    "INTERNAL_ERROR",  # Also a broken connection, and HTTP 408 and 502.
    "TEMPORARILY_UNAVAILABLE",
    "DEADLINE_EXCEEDED",  # HTTP 504.
    "REQUEST_LIMIT_EXCEEDED",
    "RESOURCE_EXHAUSTED",  # HTTP 429.
}
_OUTAGE_STATUSES = {408, 429, 500, 502, 503, 504}
_BUCKET_PACKAGES = ("boto3", "botocore", "s3transfer")
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_TRANSFER_TIMEOUT_SECONDS = 900
_clients: dict[tuple[str, str], "MlflowClient"] = {}
_timeouts_before_transfers: list[str] = []
_transfers_lock = threading.Lock()


class RegistryDownError(PixkilnError):
    """MLflow did not answer."""


def client() -> "MlflowClient":
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    from pixkiln.tasks.storage.s3_config import checksum_defaults  # Imports botocore.

    uris = tracking_uri(), registry_uri()
    if uris not in _clients:
        # MLflow makes its own boto3 client, which only variables can configure.
        for name, value in checksum_defaults(os.environ.get("MLFLOW_S3_ENDPOINT_URL")).items():
            os.environ[f"AWS_{name.upper()}"] = value
        if local_uri() in uris:
            local_store().mkdir(parents=True, exist_ok=True)
        with lock("mlflow"):  # The first client creates a new database's tables.
            follow_moved_home()
            try:
                _clients[uris] = MlflowClient(*uris)
            except MlflowException as error:
                # It has the error code of an outage, so only its text tells it apart.
                if "out-of-date database schema" not in error.message:
                    raise
                raise PixkilnError(_other_schema(without_credentials(uris[0]))) from None
    return _clients[uris]


def _other_schema(address: str) -> str:
    return (
        f"MLflow's database at {address} is for another release of MLflow. If a newer one made it, "
        "upgrade mlflow here. Otherwise stop all that uses the database, copy it, and run: "
        f"mlflow db upgrade {shlex.quote(address)}"
    )


@contextmanager
def transferring() -> Iterator[None]:
    """Give requests minutes, since a server copies a whole file to or from its bucket to answer.

    MLflow takes the timeout only from a variable, so it is raised while any thread is in here.
    """
    with _transfers_lock:
        before = os.environ.get(_TIMEOUT_VARIABLE, DEFAULT_ENVIRONMENT[_TIMEOUT_VARIABLE])
        os.environ[_TIMEOUT_VARIABLE] = str(max(int(before), _TRANSFER_TIMEOUT_SECONDS))
        _timeouts_before_transfers.append(before)
    try:
        yield
    finally:
        with _transfers_lock:
            os.environ[_TIMEOUT_VARIABLE] = _timeouts_before_transfers.pop()


def with_retries(
    call: Callable[["MlflowClient"], T], timeout_seconds: float = SHORT_TIMEOUT_SECONDS
) -> T:
    """Repeat `call`, which must be idempotent, while MLflow is down and the timeout lasts."""
    from mlflow.exceptions import MlflowException

    address = without_credentials(tracking_uri())
    variables = TRACKING_VARIABLE
    if has_separate_registry():
        address += f" or its registry at {without_credentials(registry_uri())}"
        variables += f" or {REGISTRY_VARIABLE}"

    def warn(error: BaseException) -> None:
        if timeout_seconds > SHORT_TIMEOUT_SECONDS:
            cause = _root_cause(error)
            log.warning(f"MLflow does not answer ({cause}). Waiting up to {timeout_seconds:g} s.")

    try:
        return retry(
            lambda: call(client()),
            _is_outage,
            seconds=timeout_seconds,
            pause=lambda failures, error: 2.0 ** min(failures - 2, 2),  # From 0.5 s up to 4 s.
            warn=warn,
        )
    except Exception as error:
        if _is_local_failure(error):
            raise
        if _is_bucket_error(error):
            raise PixkilnError(
                f"The bucket with MLflow's artifacts cannot be used ({error}). "
                "Check this worker's credentials for it, such as AWS_ACCESS_KEY_ID."
            ) from None
        if not isinstance(error, MlflowException | OSError):
            raise
        if "Invalid Host header" in str(error):
            raise PixkilnError(
                f"MLflow at {address} refuses this host name. Add it, with its port, to the "
                "server's --allowed-hosts."
            ) from None
        if not _is_outage(error):
            raise PixkilnError(f"MLflow at {address} failed: {error}") from None
        advice = explain_full_home() or f"Start it, or correct {variables}."
        raise RegistryDownError(
            f"MLflow at {address} cannot be reached ({_root_cause(error)}). {advice}"
        ) from None


def none_if_missing(call: Callable[[], T]) -> T | None:
    """None for a model, version, alias or run that does not exist."""
    from mlflow.exceptions import MlflowException

    try:
        return call()
    except MlflowException as error:
        no_alias = error.error_code == "INVALID_PARAMETER_VALUE" and "not found" in error.message
        if no_alias or error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def create_if_missing(create: Callable[[], object]) -> None:
    from mlflow.exceptions import MlflowException

    try:
        create()
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def check_reachable() -> None:
    with_retries(lambda mlflow: mlflow.search_registered_models(max_results=1))
    if has_separate_registry():
        with_retries(lambda mlflow: mlflow.search_experiments(max_results=1))


def _is_local_failure(error: BaseException) -> bool:
    """A full disk here. MLflow calls that an outage, and `expected_failures` explains it."""
    for cause in causes(error):
        if isinstance(cause, shutil.Error):
            return True
        if getattr(cause, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
            return True
    return full_disk_error(error) is not None


def _is_outage(error: BaseException) -> bool:
    from mlflow.exceptions import MlflowException

    if _is_local_failure(error):
        return False
    if isinstance(error, MlflowException):
        return error.error_code in _OUTAGE_CODES
    # A transfer of artifacts through the server raises the HTTPError of `requests`.
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is not None:
        return status in _OUTAGE_STATUSES
    # The errors of `requests` are OSErrors too. A built-in one, such as a full disk, is local.
    return isinstance(error, OSError) and type(error).__module__ != "builtins"


def _is_bucket_error(error: BaseException) -> bool:
    """MLflow passes on the errors of boto3, which has made its own retries by then."""
    return type(error).__module__.partition(".")[0] in _BUCKET_PACKAGES


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error)[:200] or type(error).__name__
