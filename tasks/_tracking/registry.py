"""Registered versions: adding, finding and fetching them, and their aliases."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.tasks._home import cached_folder
from pixkiln.tasks._tracking.connection import BRIEFLY, or_none, patiently, unless_exists
from pixkiln.tasks._tracking.version import WEIGHTS_TAG, Version

_MLFLOW_MODEL = "model"
_MODEL_FOLDER = f"{_MLFLOW_MODEL}/artifacts/model"


def _version(found: Any) -> Version:
    return Version(name=found.name, number=int(found.version), run_id=found.run_id, tags=found.tags)


def find(name: str, which: str | int, patience: float = BRIEFLY) -> Version | None:
    """By alias, by number, or "latest". None if it does not exist; an outage is an error."""

    def call(mlflow: MlflowClient) -> Any:
        if isinstance(which, int):
            return or_none(lambda: mlflow.get_model_version(name, str(which)))
        if which == "latest":
            newest = mlflow.search_model_versions(f"name = '{name}'", 1, ["version_number DESC"])
            return newest[0] if newest else None
        return or_none(lambda: mlflow.get_model_version_by_alias(name, which))

    found = patiently(call, patience)
    return _version(found) if found else None


def require(name: str, which: str | int) -> Version:
    if version := find(name, which):
        return version
    if not (latest := find(name, "latest")):
        names = patiently(lambda mlflow: [m.name for m in mlflow.search_registered_models()])
        hint = suggest(name, names) if names else " None is yet: train one first."
        raise InputError(f'No model "{name}" is registered.{hint}')
    aliases = patiently(lambda mlflow: mlflow.get_registered_model(name).aliases)
    missing = f"version {which}" if isinstance(which, int) else f'alias "{which}"'
    hint = "" if isinstance(which, int) else suggest(which, aliases)
    raise InputError(f'"{name}" has no {missing}; its newest version is {latest.number}.{hint}')


def register(
    name: str,
    run_id: str,
    *,
    model_folder: Path,
    files: list[Path],
    tags: Mapping[str, str],
    patience: float,
) -> Version:
    """Add the run's model as a version, unless that was done already."""
    from pixkiln.tasks._tracking.packaging import save_mlflow_model

    tags = {**tags, WEIGHTS_TAG: read_card(model_folder).weights_sha256}

    def call(mlflow: MlflowClient) -> Any:
        if done := mlflow.search_model_versions(f"name = '{name}' AND run_id = '{run_id}'"):
            return done[0]
        with tempfile.TemporaryDirectory() as scratch:
            packaged = save_mlflow_model(model_folder, Path(scratch))
            mlflow.log_artifacts(run_id, str(packaged), _MLFLOW_MODEL)
        for file in files:
            mlflow.log_artifact(run_id, str(file))
        unless_exists(lambda: mlflow.create_registered_model(name))
        source = f"{mlflow.get_run(run_id).info.artifact_uri}/{_MLFLOW_MODEL}"
        return mlflow.create_model_version(name, source, run_id, dict(tags))

    return _version(patiently(call, patience))


def model_folder(version: Version, patience: float = BRIEFLY) -> Path:
    """A local copy of the version's model folder. None of the version's code is fetched."""
    if WEIGHTS_TAG not in version.tags:
        raise InputError(f"{version.uri} was not registered by pixkiln.")

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            fetched = fetch_artifact(version, _MODEL_FOLDER, Path(scratch), patience)
            read_card(fetched)
            shutil.copytree(fetched, folder, dirs_exist_ok=True)

    return cached_folder("models", version.cache_key, fill)


def fetch_artifact(version: Version, path: str, into: Path, patience: float = BRIEFLY) -> Path:
    return Path(
        patiently(lambda m: m.download_artifacts(version.run_id, path, str(into)), patience)
    )


def set_alias(version: Version, alias: str, patience: float = BRIEFLY) -> None:
    patiently(
        lambda mlflow: mlflow.set_registered_model_alias(version.name, alias, str(version.number)),
        patience,
    )


def set_tag(version: Version, key: str, value: str, patience: float = BRIEFLY) -> None:
    patiently(
        lambda mlflow: mlflow.set_model_version_tag(version.name, str(version.number), key, value),
        patience,
    )


def make_champion(version: Version, patience: float = BRIEFLY) -> None:
    """Aliases have no compare-and-set, so call this under the promotion lock."""
    name = version.name
    champion = find(name, "champion", patience)
    if champion and champion.number != version.number:
        set_alias(champion, "previous", patience)
    set_alias(version, "champion", patience)
    challenger = find(name, "challenger", patience)
    if challenger and challenger.number == version.number:
        patiently(lambda mlflow: mlflow.delete_registered_model_alias(name, "challenger"), patience)
