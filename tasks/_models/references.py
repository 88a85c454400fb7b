"""From what the user typed as a model, or as weights, to a model folder on this machine."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pixkiln.model_zoo._card import (
    CARD_FILE,
    SCORES_FILE,
    SEEN_FILE,
    WEIGHTS_FILE,
    ModelCard,
    Preprocessing,
    read_card,
)
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._home import cached_folder, fingerprint
from pixkiln.tasks._parameters import MODEL_NAME
from pixkiln.tasks._settings import load_settings
from pixkiln.tasks._storage.files import check_writable, describe_file, in_deployment, local_path
from pixkiln.tasks._tracking.shortcut import find_cached
from pixkiln.tasks._tracking.version import Version

_REGISTERED = re.compile(
    rf"(?:models:/)?(?P<name>{MODEL_NAME})(?:@(?P<alias>[\w-]+)|/(?P<number>\d+|latest))?"
)
_WEIGHTS_SUFFIXES = (".pth", ".pt", ".safetensors", ".bin", ".ckpt")
_CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)


@dataclass(frozen=True, kw_only=True)
class ResolvedModel:
    """One exact model, wherever its name may point later."""

    title: str
    version: str
    """The registered version's number, or else the start of the weights' digest."""
    folder: Path
    name: str | None
    """The registered model, if it is one."""
    key: str
    """A short digest of all that a row says of the model."""


def resolve(model: str | None, weights: str | None) -> ResolvedModel:
    return resolve_tutorial_weights(weights) if weights else resolve_model(model or "")


def resolve_model(reference: str) -> ResolvedModel:
    """A registered name wins over a folder of that name; `./name` is always a folder."""
    load_settings().trust_networks()
    if found := _REGISTERED.fullmatch(reference):
        name, which = found["name"], found["alias"] or found["number"] or "champion"
        which = int(which) if which.isdigit() else which
        if known := find_cached(name, which):
            return _registered(*known)
        from pixkiln.tasks._tracking import registry

        is_folder = not in_deployment.get() and Path(reference).is_dir()
        version = registry.find(name, which) if is_folder else registry.require(name, which)
        if version:
            return _registered(version, registry.model_folder(version))
    if reference.startswith("models:"):
        raise InputError(f'"{reference}" is neither models:/NAME@alias nor models:/NAME/3.')
    path = local_path(reference)
    inside = (path / "model", path / "artifacts" / "model")  # A run's output; an MLflow model.
    return _unregistered(next((p for p in inside if (p / CARD_FILE).is_file()), path), str(path))


def _registered(version: Version, folder: Path) -> ResolvedModel:
    key = fingerprint(version.number, version.cache_key)[:12]
    number = str(version.number)
    return ResolvedModel(
        title=version.uri, version=number, folder=folder, name=version.name, key=key
    )


def _unregistered(folder: Path, title: str) -> ResolvedModel:
    card = read_card(folder)
    version = f"sha256:{card.weights_sha256[:12]}"
    key = fingerprint(card.weights_sha256, card.classes, vars(card.preprocessing))[:12]
    return ResolvedModel(title=title, version=version, folder=folder, name=None, key=key)


def check_model_target(folder: Path) -> None:
    """A model folder replaces nothing but another."""
    check_writable(folder.parent)
    ours = {CARD_FILE, WEIGHTS_FILE, SEEN_FILE, SCORES_FILE}
    if folder.exists() and not (folder.is_dir() and {p.name for p in folder.iterdir()} <= ours):
        raise InputError(f"{folder} exists and is not a model folder. Choose another output.")


def is_weights_file(reference: str) -> bool:
    return reference.lower().endswith(_WEIGHTS_SUFFIXES) or Path(reference).is_file()


def check_weights_file(reference: str) -> Path:
    if not (path := local_path(reference)).is_file():
        raise InputError(f"The weights file {path} does not exist.")
    return path


def read_state_dict(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from pixkiln.model_zoo._weights import read_weights_file

    if path.suffix.lower() != ".safetensors":
        return read_weights_file(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}).") from None


def as_model_folder(path: Path, card: ModelCard, weights: Mapping[str, Any]) -> Path:
    """Wrap bare weights. What they were trained on is not known."""
    from pixkiln.model_zoo._weights import write_model

    def fill(folder: Path) -> None:
        write_model(folder / "draft", card, weights, b"")
        for file in (folder / "draft").iterdir():
            shutil.move(file, folder)
        (folder / "draft").rmdir()

    key = fingerprint(str(path), describe_file(str(path), "").stamp, card.to_json())
    return cached_folder("models", key, fill)


def tutorial_card(weights: Mapping[str, Any]) -> ModelCard | None:
    """The card of the tutorial's cifar10.pth, if these weights have its shape."""
    from pixkiln.model_zoo._simple_cnn import SimpleCNN

    expected = SimpleCNN(len(_CIFAR10_CLASSES), 32).state_dict()
    if {k: v.shape for k, v in expected.items()} != {k: v.shape for k, v in weights.items()}:
        return None
    return ModelCard(
        network="simple_cnn", classes=_CIFAR10_CLASSES, preprocessing=Preprocessing(size=32)
    )


def resolve_tutorial_weights(reference: str) -> ResolvedModel:
    weights = read_state_dict(path := check_weights_file(reference))
    if not (card := tutorial_card(weights)):
        raise InputError(
            f"{path} is not the tutorial's SimpleCNN, and other bare weights say nothing of their "
            "classes and preprocessing. Give a model folder or a registered model."
        )
    return _unregistered(as_model_folder(path, card, weights), str(path))
