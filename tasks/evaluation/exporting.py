"""Exporting a model to run without pixkiln. The copy is kept only if it predicts the same."""

import json
import logging
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from pixkiln.model_zoo.atomic import atomic_file, atomic_folder
from pixkiln.model_zoo.card import CARD_FILE, ModelCard, Preprocessing, read_card
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.model.end_to_end import EndToEndModel, Outputs
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.tasks.evaluation import onnx_resize
from pixkiln.tasks.evaluation.onnx_opencv import make_portable
from pixkiln.tasks.evaluation.onnx_session import open_session

Predict = Callable[[NDArray[np.uint8]], list[Any]]
"""From a batch of pixels to a list of outputs, of which the first is each class's probability."""

_TOLERANCE = 1e-3
_ENGINE_TOLERANCE = 1e-4


class _ExportedModel(nn.Module):
    """N x size x size x 3 bytes in; the named fields of `Outputs` out."""

    def __init__(self, folder: Path, names: list[str], *, skips: bool) -> None:
        super().__init__()
        self.skips = skips
        self.model = EndToEndModel(folder)
        self.names = names

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, ...]:
        images = self.model.normalize(pixels).contiguous()
        outputs = self.model.outputs(self.model.score(images, skips=self.skips))
        if len(self.names) > 1:
            return tuple(getattr(outputs, name) for name in self.names)
        return outputs.probabilities


class _EngineModel(nn.Module):
    """Gives all that `rank_classes` needs."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = EndToEndModel(folder)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        images = self.model.normalize(pixels).contiguous()
        return self.model.outputs_and_embedding(self.model.score(images))


def write_engine(folder: Path, path: Path) -> str | None:
    """Write the ONNX copy that pixkiln itself predicts with. Returns why it is unusable, if so."""
    model = _EngineModel(folder).eval()
    images = _test_images(model.model.card.preprocessing)[-3:]
    with torch.no_grad():
        expected = model(torch.from_numpy(images))[0].numpy()
    try:
        with warnings.catch_warnings(action="ignore"):  # The exporters warn about internals.
            # ONNX Runtime optimizes the graph when it loads it, and is quicker at that.
            _as_onnx(_trace(model, images[:2]), optimize=False).save(path)
        predict = _onnx_predictor(path)
        found = np.concatenate([predict(images[:1])[0], predict(images)[0][1:]])
    except (OSError, MemoryError, ImportError):  # These say nothing about the model.
        raise
    except Exception as error:  # Exporters raise many types, for operators that they lack.
        return str(error).strip().partition("\n")[0] or type(error).__name__
    if not np.allclose(found, expected, rtol=0, atol=_ENGINE_TOLERANCE):
        return "its probabilities differ."
    return None


def was_trained_on_jpeg(card: ModelCard) -> bool:
    """A model that does not say most likely was."""
    suffix = card.provenance.get("file_suffix", "")
    return Image.registered_extensions().get(suffix, "JPEG") in ("JPEG", "MPO")


def output_names(card: ModelCard, *, with_decision: bool) -> list[str]:
    """With a target recall, the label is not always the most probable class."""
    has_label = bool(card.recall_targets) and not card.multi_label
    return ["probabilities", *["decision"] * with_decision, *["label"] * has_label]


def export(
    folder: Path,
    kind: str,
    target: Path,
    *,
    with_decision: bool = False,
    input_size: tuple[int, int] | None = None,
    is_jpeg: bool = True,
    skips: bool = False,
) -> float:
    """Returns the largest difference between a probability of the copy and of the original.

    An ONNX file takes pixels of any size, or of `input_size`, and resizes them as `predict` does
    those of a JPEG file or of any other.
    `skips` is that of `EndToEndModel.score`. A pt2 file always skips.
    """
    card = read_card(folder)
    if with_decision and not card.calibration:
        raise InputError("This model was stored without thresholds, so it has no decision to give.")
    if kind == "folder" and target.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"The output cannot be inside the model's own folder, {folder}.")
    names = output_names(card, with_decision=with_decision)
    original = _predict_with(folder, names)
    images = squares = _test_images(card.preprocessing)
    atomic = atomic_folder if kind == "folder" else atomic_file
    with atomic(target) as draft:
        if kind == "folder":
            shutil.copytree(folder, draft, dirs_exist_ok=True)
            copy = _predict_with(draft, names)
        else:
            with warnings.catch_warnings(action="ignore"):  # The exporters warn about internals.
                model = _ExportedModel(folder, names, skips=skips or kind == "pt2")
                program = _trace(model.eval(), images[:2])
                if kind == "onnx":
                    resizing = _write_onnx(program, card, names, input_size, is_jpeg, draft)
                    copy = _onnx_predictor(draft)
                    if input_size:
                        images = np.stack([_stretched(image, input_size) for image in images[-2:]])
                        (squares,) = _onnx_predictor(resizing.SerializeToString())(images)
                else:
                    copy = _write_pt2(program, json.dumps(card.to_json()), draft)
        # Two batch sizes show that the batch dimension is dynamic.
        batches = (slice(1), slice(None))
        return max(_compare(copy(images[part]), original(squares[part]), kind) for part in batches)


def _compare(copy: list[Any], original: list[Any], kind: str) -> float:
    """Returns the largest difference in a probability, unless the outputs are too different."""
    difference = float(np.abs(copy[0] - original[0]).max())
    if np.isnan(difference) or difference > _TOLERANCE:
        problem = f"by {difference:.2g} in a probability"
    elif not all(map(np.array_equal, copy[1:], original[1:])):
        problem = "in a decision or a label"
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
        images.append(_stretched(noise, (size, size)))
    return np.stack(images)


def _stretched(pixels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(pixels).resize(size[::-1]))


def _trace(model: nn.Module, example: NDArray[np.uint8]) -> torch.export.ExportedProgram:
    dynamic_batch = {0: torch.export.Dim.AUTO}
    return torch.export.export(model, (torch.from_numpy(example),), dynamic_shapes=(dynamic_batch,))


def _predict_with(folder: Path, names: list[str]) -> Predict:
    engine = Engine(folder, "cpu")

    def predict(pixels: NDArray[np.uint8]) -> list[Any]:
        outputs = engine.outputs(pixels)
        return [outputs[Outputs._fields.index(name)] for name in names]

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


def _write_onnx(
    program: torch.export.ExportedProgram,
    card: ModelCard,
    names: list[str],
    input_size: tuple[int, int] | None,
    is_jpeg: bool,
    path: Path,
) -> onnx.ModelProto:
    """Returns the part that resizes."""
    network = _as_onnx(program, "square", output_names=names).model_proto
    make_portable(network)
    resizing = onnx_resize.resizer(network, card.preprocessing.size, input_size, is_jpeg=is_jpeg)
    whole = onnx.compose.merge_models(resizing, network, [(onnx_resize.OUTPUT, "square")])
    whole.metadata_props.add(key=CARD_FILE, value=json.dumps(card.to_json()))
    path.write_bytes(whole.SerializeToString())
    return resizing


def _as_onnx(
    program: torch.export.ExportedProgram, input_name: str = "pixels", **options: Any
) -> torch.onnx.ONNXProgram:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    converted = torch.onnx.export(
        program, dynamo=True, verbose=False, input_names=[input_name], **options
    )
    if converted is None:
        raise PixkilnError("torch's ONNX exporter gave no model.")
    return converted


def _onnx_predictor(model: Path | bytes) -> Predict:
    session = open_session(model)
    return lambda pixels: list(session.run(None, {"pixels": pixels}))
