"""A model folder, wrapped as an MLflow model that takes image bytes."""

import base64
import io
import shutil
import warnings
from importlib.metadata import version
from pathlib import Path

import pandas
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, Schema
from mlflow.types.schema import Array
from PIL import Image

from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, TIMM_PREFIX, ModelCard, read_card
from pixkiln.tasks.runtime.code import model_zoo_files

_TRAINING_ONLY_PACKAGES = ("trainer/", "probe/", "node/")


def save_mlflow_model(model_folder: Path, scratch: Path) -> Path:
    """Write the MLflow model inside `scratch`, and return its folder."""
    card = read_card(model_folder)
    shutil.copytree(model_folder, scratch / "model")
    _copy_inference_code(scratch / "model_zoo")
    with warnings.catch_warnings(action="ignore"):  # MLflow warns about its own classes.
        from mlflow.pyfunc import save_model

        # MLflow would decode a binary column itself, and garble a data URI. Bytes still pass.
        inputs = Schema([ColSpec("string", "image")])
        outputs = Schema(
            [
                ColSpec("string", "label"),
                ColSpec("double", "confidence"),
                ColSpec("string", "decision", required=False),
                ColSpec(Array(DataType.string), "labels"),
            ]
        )
        save_model(
            str(scratch / "mlflow"),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={name: str(scratch / name) for name in ("model", "model_zoo")},
            signature=ModelSignature(inputs, outputs),
            input_example=_input_example(),
            pip_requirements=_requirements(card),
            metadata={"pixkiln": card.to_json()},
        )
    return scratch / "mlflow"


def _copy_inference_code(folder: Path) -> None:
    for name, content in model_zoo_files().items():
        if not name.startswith(_TRAINING_ONLY_PACKAGES):
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _input_example() -> pandas.DataFrame:
    png = io.BytesIO()
    Image.linear_gradient("L").resize((32, 32)).save(png, "PNG")
    return pandas.DataFrame({"image": [base64.b64encode(png.getvalue()).decode()] * 2})


def _requirements(card: ModelCard) -> list[str]:
    packages = ["mlflow", "numpy", "pandas", "pillow", "pillow-heif", "torch"]
    packages += ["imagecodecs", "tifffile"]  # For deep and multi-band TIFF files.
    if card.network not in BUILT_IN_NETWORKS:
        packages.append("torchvision")
    if card.network.startswith(TIMM_PREFIX):
        packages.append("timm")
    # A suffix such as +cu130 names a build that the package index does not have.
    return [f"{name}=={version(name).partition('+')[0]}" for name in packages]
