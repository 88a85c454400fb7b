"""Exporting a model to run without pixkiln. The copy is kept only if it predicts the same."""

import json
import logging
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo._atomic import atomic_file, atomic_folder
from pixkiln.model_zoo._card import CARD_FILE, ModelCard, Preprocessing
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._inputs import Normalize, tta_logits
from pixkiln.model_zoo._networks.build import build_network
from pixkiln.model_zoo._weights import read_model

Predict = Callable[[NDArray[np.uint8]], Any]
"""From a batch of pixels to each class's probability."""

_TOLERANCE = 1e-3


class _EndToEndModel(nn.Module):
    """N x size x size x 3 bytes in, N x classes probabilities out."""

    def __init__(self, card: ModelCard, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.network = build_network(card)
        self.network.load_state_dict(weights)
        self.normalise = Normalize(card.preprocessing)
        self.views = card.preprocessing.views

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels).contiguous()
        return tta_logits(self.network, images, self.views).softmax(1)


def export(folder: Path, kind: str, target: Path) -> float:
    """Returns the largest difference between a probability of the copy and of the original."""
    card, weights = read_model(folder)
    original = Classifier.load(folder, device="cpu")._probabilities
    images = _test_images(card.preprocessing)
    atomic = atomic_folder if kind == "folder" else atomic_file
    with atomic(target) as draft:
        if kind == "folder":
            copy = _write_folder(folder, draft)
        else:
            write = _write_onnx if kind == "onnx" else _write_pt2
            model = _EndToEndModel(card, weights).eval()
            with warnings.catch_warnings(action="ignore"):  # The exporters warn about internals.
                copy = write(_trace(model, images[:2]), json.dumps(card.to_json()), draft)
        # Two batch sizes show that the batch dimension is dynamic.
        differences = [np.abs(copy(batch) - original(batch)) for batch in (images[:1], images)]
        difference = float(np.concatenate(differences).max())
        if np.isnan(difference) or difference > _TOLERANCE:
            raise PixkilnError(
                f"The {kind} copy differs from the original by {difference:.2g} in a probability, "
                "so it was not kept."
            )
    return difference


def _test_images(preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Noise at several scales, from a flat colour to single pixels."""
    size = preprocessing.size
    rng = np.random.default_rng(0)
    images = []
    for side in (4, 1, 2, 8, 12, 16, size):
        noise = rng.integers(0, 256, (side, side, 3), np.uint8)
        images.append(np.asarray(Image.fromarray(noise).resize((size, size))))
    return np.stack(images)


def _trace(model: nn.Module, example: NDArray[np.uint8]) -> torch.export.ExportedProgram:
    dynamic_batch = {0: torch.export.Dim.AUTO}
    return torch.export.export(model, (torch.from_numpy(example),), dynamic_shapes=(dynamic_batch,))


def _write_folder(source: Path, path: Path) -> Predict:
    shutil.copytree(source, path, dirs_exist_ok=True)
    return Classifier.load(path, device="cpu")._probabilities


def _write_pt2(program: torch.export.ExportedProgram, card_json: str, path: Path) -> Predict:
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={CARD_FILE: card_json})
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda pixels: loaded(torch.from_numpy(pixels)).detach().numpy()


def _write_onnx(program: torch.export.ExportedProgram, card_json: str, path: Path) -> Predict:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # Reads the variable above.

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    onnx = torch.onnx.export(
        program, dynamo=True, verbose=False, input_names=["pixels"], output_names=["probabilities"]
    )
    if onnx is None:
        raise PixkilnError("torch's ONNX exporter gave no model.")
    onnx.model.metadata_props[CARD_FILE] = card_json
    path.write_bytes(onnx.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})[0]
