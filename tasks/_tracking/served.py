"""The code of a registered model. MLflow copies this file, and runs it where pixkiln is absent."""

import base64
import importlib.util
import sys
import uuid
from pathlib import Path
from typing import Any

import pandas
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


class ImageClassifier(PythonModel):
    """A column `image` of file contents in; columns `label` and `confidence` out."""

    def load_context(self, context: Any) -> None:
        # The model's own copy of model_zoo, under a name of its own and off sys.path, so that it
        # hides neither an installed pixkiln nor the copy of another version.
        name = f"_pixkiln_model_{uuid.uuid4().hex}"
        start = Path(context.artifacts["model_zoo"]) / "__init__.py"
        spec = importlib.util.spec_from_file_location(name, start)
        if spec is None or spec.loader is None:
            raise ImportError(f"cannot import {start}")
        sys.modules[name] = model_zoo = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(model_zoo)
        self._classifier = model_zoo.Classifier.load(context.artifacts["model"], trust_code=True)

    def predict(
        self, context: Any, model_input: pandas.DataFrame, params: dict[str, Any] | None = None
    ) -> pandas.DataFrame:
        images = (base64.b64decode(i) if isinstance(i, str) else i for i in model_input["image"])
        rows = [(p.label, p.confidence) for p in self._classifier.predict(map(bytes, images))]
        return pandas.DataFrame(rows, columns=["label", "confidence"])


set_model(ImageClassifier())
