"""Bare weights: a state dict in a file, with no card that says what it is."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.home import cached_folder, fingerprint
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.store import describe_file

CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)

_SUFFIXES = (".pth", ".pth.tar", ".pt", ".safetensors", ".bin", ".ckpt")
_TUTORIAL_CARD = ModelCard(
    network="simple_cnn", classes=CIFAR10_CLASSES, preprocessing=Preprocessing(size=32)
)


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    tensors: dict[str, Any]


def is_weights_file(reference: str) -> bool:
    return reference.lower().endswith(_SUFFIXES) or Path(reference).is_file()


def check_weights_file(reference: str) -> Path:
    path = local_path(reference)
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    return path


def read_state_dict(path: Path) -> WeightsFile:
    from safetensors import SafetensorError
    from safetensors.torch import load_file  # Imports torch.

    from pixkiln.model_zoo.model.weights import read_weights_file

    if path.suffix.lower() != ".safetensors":
        return WeightsFile(path, read_weights_file(path))
    try:
        return WeightsFile(path, load_file(path))
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}).") from None


def as_model_folder(weights: WeightsFile, card: ModelCard) -> Path:
    """Wrap the weights as a model folder in the cache, with no list of training images."""
    from pixkiln.model_zoo.model.weights import write_model  # Imports torch.

    def fill(folder: Path) -> None:
        draft = folder / "draft"
        write_model(draft, card, weights.tensors, b"")
        for file in draft.iterdir():
            shutil.move(file, folder)
        draft.rmdir()

    stamp = describe_file(str(weights.path), "").stamp
    return cached_folder("models", fingerprint(str(weights.path), stamp, card.to_json()), fill)


def tutorial_card(weights: WeightsFile) -> ModelCard | None:
    """The card of the CIFAR-10 tutorial's `cifar10.pth`, if these weights have its shapes."""
    from pixkiln.model_zoo.networks.build import build_network  # Imports torch.

    expected = build_network(_TUTORIAL_CARD).state_dict()
    return _TUTORIAL_CARD if _shapes(weights.tensors) == _shapes(expected) else None


def _shapes(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in tensors.items()}
