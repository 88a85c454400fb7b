"""Which MLflow store to use. Nothing here imports mlflow."""

import os
import re
from pathlib import Path

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.home import home

TRACKING_VARIABLE = "MLFLOW_TRACKING_URI"
REGISTRY_VARIABLE = "MLFLOW_REGISTRY_URI"
_DATABRICKS_URI = re.compile(
    r"databricks(-uc)?($|:)|uc:|https://[^/]*\.(databricks\.com|azuredatabricks\.net)($|[:/])"
)


def local_store() -> Path:
    return home() / "mlflow"


def local_database() -> Path:
    return local_store() / "mlflow.db"


def local_artifacts() -> Path:
    return local_store() / "artifacts"


def local_uri() -> str:
    return f"sqlite:///{local_database()}"


def tracking_uri() -> str:
    """The store of runs, with their metrics and artifacts."""
    return _read_uri(TRACKING_VARIABLE) or local_uri()


def registry_uri() -> str:
    """The store of registered versions and aliases. As in MLflow, it defaults to that of runs."""
    return _read_uri(REGISTRY_VARIABLE) or tracking_uri()


def browser_address() -> str:
    """Where people open MLflow. A worker in a container knows it by another name."""
    address = os.environ.get("PIXKILN_MLFLOW_UI_URL") or tracking_uri()
    return without_credentials(address).rstrip("/")


def has_separate_registry() -> bool:
    return registry_uri().rstrip("/") != tracking_uri().rstrip("/")


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def _read_uri(variable: str) -> str | None:
    uri = os.environ.get(variable)
    if not uri:
        return None
    if _DATABRICKS_URI.match(uri):
        # Its experiments need absolute paths, and its registry refuses the searches used here.
        problem = "but pixkiln supports neither Databricks nor Unity Catalog"
    elif "://" not in uri or uri.startswith("file:"):
        problem = "a plain folder, which cannot hold a model registry"
    else:
        return uri
    raise InputError(
        f'{variable} is "{without_credentials(uri)}", {problem}. '
        "Use a server's http:// address or sqlite:////path/mlflow.db, or unset it."
    )


def without_credentials(uri: str) -> str:
    return re.sub(r"//[^/]*@", "//", uri)
