"""Which MLflow store to use. Nothing here imports mlflow."""

import os
import re
from pathlib import Path

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._system.home import home


def local_store() -> Path:
    return home() / "mlflow"


def local_database() -> Path:
    return local_store() / "mlflow.db"


def local_uri() -> str:
    return f"sqlite:///{local_database()}"


def tracking_uri() -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI") or local_uri()
    is_plain_path = "://" not in uri and uri != "databricks"
    if is_plain_path or uri.startswith("file:"):
        raise InputError(
            f'MLFLOW_TRACKING_URI is "{uri}", a plain folder, which cannot hold a model registry. '
            f"Use a server's http:// address or sqlite:////path/mlflow.db, or unset it."
        )
    return uri


def without_credentials(uri: str) -> str:
    return re.sub(r"//[^/]*@", "//", uri)
