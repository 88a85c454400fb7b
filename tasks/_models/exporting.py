"""A model as one file that runs without pixkiln, checked before it takes its name."""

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
from pixkiln.model_zoo._card import CARD_FILE, ModelCard
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._inputs import Normalize, averaged_logits
from pixkiln.model_zoo._networks.build import build_network
from pixkiln.model_zoo._weights import read_model

Runner = Callable[[NDArray[np.uint8]], Any]
_TOLERANCE = 1e-3


class _Whole(nn.Module):
    """N x size x size x 3 bytes in, N x classes probabilities out."""

    def __init__(self, card: ModelCard, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.network, self.normalise = build_network(card), Normalize(card.preprocessing)
        self.network.load_state_dict(weights)
        self.views = card.preprocessing.views

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels).contiguous()
        return averaged_logits(self.network, images, self.views).softmax(1)


def export(folder: Path, kind: str, target: Path) -> float:
    """Returns the largest difference between a probability of the copy's and the original's."""
    card, weights = read_model(folder)
    original, probes = Classifier.load(folder, device="cpu"), _probes(card.preprocessing.size)
    with (atomic_folder if kind == "folder" else atomic_file)(target) as draft:
        if kind == "folder":
            shutil.copytree(folder, draft, dirs_exist_ok=True)
            run: Runner = Classifier.load(draft, device="cpu")._probabilities
        else:
            whole, write = _Whole(card, weights).eval(), {"onnx": _onnx, "pt2": _pt2}[kind]
            with warnings.catch_warnings(action="ignore"):  # The exporters' notes on their insides.
                run = write(whole, torch.from_numpy(probes[:2]), json.dumps(card.to_json()), draft)
        difference = np.max(
            [
                np.abs(run(batch) - original._probabilities(batch)).max()
                for batch in (probes[:1], probes)
            ]
        )
        if not difference <= _TOLERANCE:
            raise PixkilnError(
                f"The {kind} copy differs from the original by {difference:.2g} in a probability, "
                "so it was not kept."
            )
    return float(difference)


def _probes(size: int) -> NDArray[np.uint8]:
    """Noise of every grain, from flat colour to single pixels."""
    random = np.random.default_rng(0)
    grains = (random.integers(0, 256, (n, n, 3), np.uint8) for n in (4, 1, 2, 8, 12, 16, size))
    return np.stack([np.asarray(Image.fromarray(grain).resize((size, size))) for grain in grains])


def _program(whole: _Whole, example: Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(whole, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))


def _pt2(whole: _Whole, example: Tensor, card: str, path: Path) -> Runner:
    with path.open("wb") as file:
        torch.export.save(_program(whole, example), file, extra_files={CARD_FILE: card})
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda pixels: loaded(torch.from_numpy(pixels)).detach().numpy()


def _onnx(whole: _Whole, example: Tensor, card: str, path: Path) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names: dict[str, Any] = {"input_names": ["pixels"], "output_names": ["probabilities"]}
    program = torch.onnx.export(_program(whole, example), dynamo=True, verbose=False, **names)
    if program is None:
        raise PixkilnError("torch's ONNX exporter gave no model.")
    program.model.metadata_props[CARD_FILE] = card
    path.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})[0]
