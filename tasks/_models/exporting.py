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
from pixkiln.model_zoo._card import CARD_FILE, Preprocessing, read_card
from pixkiln.model_zoo._end_to_end import EndToEndModel
from pixkiln.model_zoo._errors import InputError, PixkilnError

Predict = Callable[[NDArray[np.uint8]], list[Any]]
"""From a batch of pixels to a list of outputs, of which the first is each class's probability."""

_TOLERANCE = 1e-3
_OUTPUT_NAMES = ("probabilities", "decision")


class _ExportedModel(nn.Module):
    """N x size x size x 3 bytes in; N x classes probabilities out, and perhaps N decisions."""

    def __init__(self, folder: Path, *, with_decision: bool) -> None:
        super().__init__()
        self.model = EndToEndModel(folder)
        self.with_decision = with_decision

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        images = self.model.normalize(pixels).contiguous()
        outputs = self.model.outputs(*self.model.logits_and_embedding(images))
        if self.with_decision:
            return outputs.probabilities, outputs.decision
        return outputs.probabilities


def export(folder: Path, kind: str, target: Path, *, with_decision: bool = False) -> float:
    """Returns the largest difference between a probability of the copy and of the original."""
    card = read_card(folder)
    if with_decision and not card.calibration:
        raise InputError("This model was stored without thresholds, so it has no decision to give.")
    original = _predict_with(folder)
    images = _test_images(card.preprocessing)
    atomic = atomic_folder if kind == "folder" else atomic_file
    with atomic(target) as draft:
        if kind == "folder":
            shutil.copytree(folder, draft, dirs_exist_ok=True)
            copy = _predict_with(draft)
        else:
            write = _write_onnx if kind == "onnx" else _write_pt2
            model = _ExportedModel(folder, with_decision=with_decision).eval()
            with warnings.catch_warnings(action="ignore"):  # The exporters warn about internals.
                copy = write(_trace(model, images[:2]), json.dumps(card.to_json()), draft)
        # Two batch sizes show that the batch dimension is dynamic.
        return max(_compare(copy(batch), original(batch), kind) for batch in (images[:1], images))


def _compare(copy: list[Any], original: list[Any], kind: str) -> float:
    """Returns the largest difference in a probability, unless the outputs are too different."""
    difference = float(np.abs(copy[0] - original[0]).max())
    if np.isnan(difference) or difference > _TOLERANCE:
        problem = f"by {difference:.2g} in a probability"
    elif len(copy) > 1 and (copy[1] != original[1]).any():
        problem = "in a decision"
    else:
        return difference
    raise PixkilnError(f"The {kind} copy differs from the original {problem}, so it was not kept.")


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


def _predict_with(folder: Path) -> Predict:
    classifier = Classifier.load(folder, device="cpu")

    def predict(pixels: NDArray[np.uint8]) -> list[Any]:
        probabilities, _, _, decisions = classifier._outputs(pixels)
        return [probabilities, decisions]

    return predict


def _write_pt2(program: torch.export.ExportedProgram, card_json: str, path: Path) -> Predict:
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={CARD_FILE: card_json})
    with path.open("rb") as saved:
        loaded = torch.export.load(saved).module()

    def predict(pixels: NDArray[np.uint8]) -> list[Any]:
        outputs = loaded(torch.from_numpy(pixels))
        tensors = [outputs] if isinstance(outputs, Tensor) else outputs
        return [tensor.detach().numpy() for tensor in tensors]

    return predict


def _write_onnx(program: torch.export.ExportedProgram, card_json: str, path: Path) -> Predict:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # Reads the variable above.

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    output_names = _OUTPUT_NAMES[: len(program.graph_signature.user_outputs)]
    onnx = torch.onnx.export(
        program, dynamo=True, verbose=False, input_names=["pixels"], output_names=output_names
    )
    if onnx is None:
        raise PixkilnError("torch's ONNX exporter gave no model.")
    onnx.model.metadata_props[CARD_FILE] = card_json
    path.write_bytes(onnx.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda pixels: list(session.run(None, {"pixels": pixels}))
