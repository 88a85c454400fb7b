"""A model folder, wrapped as an MLflow model that takes image bytes."""

import io
import shutil
import warnings
from importlib.metadata import version
from pathlib import Path

import pandas
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from PIL import Image

from pixkiln.model_zoo._card import BUILT_IN_NETWORKS, TIMM_PREFIX, read_card
from pixkiln.tasks._system.code import model_zoo_files

_TRAINING_ONLY = ("_trainer/", "_node/")


def save_mlflow_model(model_folder: Path, scratch: Path) -> Path:
    card = read_card(model_folder)
    packages = ["mlflow", "numpy", "pandas", "pillow", "pillow-heif", "torch"]
    packages += [] if card.network in BUILT_IN_NETWORKS else ["torchvision"]
    packages += ["timm"] if card.network.startswith(TIMM_PREFIX) else []
    for name, content in model_zoo_files().items():
        if not name.startswith(_TRAINING_ONLY):
            path = scratch / "model_zoo" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    shutil.copytree(model_folder, scratch / "model")
    example = io.BytesIO()
    Image.linear_gradient("L").resize((32, 32)).save(example, "PNG")
    with warnings.catch_warnings(action="ignore"):  # MLflow warns about its own classes.
        from mlflow.pyfunc import save_model

        save_model(
            str(scratch / "mlflow"),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={name: str(scratch / name) for name in ("model", "model_zoo")},
            signature=ModelSignature(
                Schema([ColSpec("binary", "image")]),
                Schema([ColSpec("string", "label"), ColSpec("double", "confidence")]),
            ),
            input_example=pandas.DataFrame({"image": [example.getvalue()] * 2}),
            # A suffix such as +cu130 names a build that the package index does not have.
            pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in packages],
            metadata={"pixkiln": card.to_json()},
        )
    return scratch / "mlflow"
