"""The code of a registered model. MLflow copies this file, and runs it where pixkiln is absent."""

import importlib.util
import sys
import uuid
from pathlib import Path
from typing import Any

import pandas
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from mlflow.pyfunc.model import PythonModel

_COLUMNS = ["label", "confidence", "decision", "labels"]


class BadImageError(MlflowException, ValueError):
    """MLflow's server hides the message of any exception but its own."""


class ImageClassifier(PythonModel):
    """A column `image` of file contents in; `label`, `confidence`, `decision` and `labels` out."""

    def load_context(self, context: Any) -> None:
        # Import the model's own copy of model_zoo under a unique name, without changing sys.path.
        # It then shadows neither an installed pixkiln nor the copy of another version.
        name = f"_pixkiln_model_{uuid.uuid4().hex}"
        init_file = Path(context.artifacts["model_zoo"]) / "__init__.py"
        spec = importlib.util.spec_from_file_location(name, init_file)
        if spec is None or spec.loader is None:
            raise ImportError(f"cannot import {init_file}")
        model_zoo = importlib.util.module_from_spec(spec)
        sys.modules[name] = model_zoo
        spec.loader.exec_module(model_zoo)
        self._classifier = model_zoo.Classifier.load(context.artifacts["model"], trust_code=True)
        self._file_content = importlib.import_module(f"{name}.images.encoded").file_content

    def predict(
        self, context: Any, model_input: pandas.DataFrame, params: dict[str, Any] | None = None
    ) -> pandas.DataFrame:
        try:
            predictions = self._classifier.predict(map(self._file_content, model_input["image"]))
        except ValueError as error:
            raise BadImageError(str(error), error_code=BAD_REQUEST) from error
        rows = [[getattr(prediction, name) for name in _COLUMNS] for prediction in predictions]
        return pandas.DataFrame(rows, columns=_COLUMNS)


set_model(ImageClassifier())
