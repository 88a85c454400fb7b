"""From what the user typed as a model, or as weights, to a model folder on this machine."""

from dataclasses import dataclass, fields
from pathlib import Path

from pixkiln.model_zoo.card import CARD_FILE, ModelCard, read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.registry import state_dicts
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import ModelVersion
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage.base import local_path

_FORMAT_1_PREPROCESSING = ("size", "mean", "std", "views")


@dataclass(frozen=True, kw_only=True)
class ResolvedModel:
    """One exact model, wherever its name or alias may point later."""

    title: str
    version: str
    """The registered version's number, or else the start of the weights' digest."""
    folder: Path
    name: str | None
    """The name of the registered model, if it is one."""
    key: str
    """A short digest that tells this model's prediction rows from any other model's."""


def resolve(model: str | None, weights: str | None) -> ResolvedModel:
    return resolve_tutorial_weights(weights) if weights else resolve_model(model or "")


def resolve_model(reference: str) -> ResolvedModel:
    """A registered name wins over a folder of that name. `./name` is always a folder."""
    load_settings().trust_networks()
    registered = Registry().resolve(reference)
    if registered:
        return _registered(*registered)
    if reference.startswith("models:"):
        raise InputError(f'"{reference}" is neither models:/NAME@alias nor models:/NAME/3.')

    path = local_path(reference)
    # A run's output folder and an MLflow model each hold a model folder.
    for inner in (path / "model", path / "artifacts" / "model"):
        if (inner / CARD_FILE).is_file():
            return _unregistered(inner, str(path))
    return _unregistered(path, str(path))


def resolve_tutorial_weights(reference: str) -> ResolvedModel:
    weights = state_dicts.read_state_dict(state_dicts.check_weights_file(reference))
    card = state_dicts.tutorial_card(weights)
    if card is None:
        raise InputError(
            f"{weights.path} is not the tutorial's SimpleCNN, and a state dict does not store "
            "its classes and preprocessing. Give a model folder or a registered model."
        )
    return _unregistered(state_dicts.as_model_folder(weights, card), str(weights.path))


def _registered(version: ModelVersion, folder: Path) -> ResolvedModel:
    return ResolvedModel(
        title=version.uri,
        version=str(version.number),
        folder=folder,
        name=version.name,
        key=fingerprint(version.number, version.cache_key)[:12],
    )


def _unregistered(folder: Path, title: str) -> ResolvedModel:
    card = read_card(folder)
    return ResolvedModel(
        title=title,
        version=f"sha256:{card.weights_sha256[:12]}",
        folder=folder,
        name=None,
        key=_folder_key(card),
    )


def _folder_key(card: ModelCard) -> str:
    """Stored rows hold this key, so a field that format 1 lacks counts only where it is set."""
    preprocessing = {}
    for field in fields(card.preprocessing):
        value = getattr(card.preprocessing, field.name)
        if field.name in _FORMAT_1_PREPROCESSING or value != field.default:
            preprocessing[field.name] = value
    calibration = [card.calibration.to_json()] if card.calibration else []
    return fingerprint(card.weights_sha256, card.classes, preprocessing, *calibration)[:12]
