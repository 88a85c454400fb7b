"""Registered versions: adding, finding, listing and downloading them, and moving their aliases."""

import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.registry import lookup
from pixkiln.tasks.registry.address import (
    has_separate_registry,
    local_database,
    local_uri,
    registry_uri,
)
from pixkiln.tasks.registry.connection import (
    SHORT_TIMEOUT_SECONDS,
    create_if_missing,
    none_if_missing,
    with_retries,
)
from pixkiln.tasks.registry.version import WEIGHTS_TAG, ModelVersion
from pixkiln.tasks.runtime.home import cache_entry, cached_folder

_MLFLOW_MODEL = "model"
_MODEL_FOLDER = f"{_MLFLOW_MODEL}/artifacts/model"
_CLOCK_TICK_SECONDS = 0.02

_PAGE_SIZE = 1000  # The most models that MLflow returns at once.


def find(
    name: str, which: str | int, timeout_seconds: float = SHORT_TIMEOUT_SECONDS
) -> ModelVersion | None:
    """By alias, by number, or "latest". None if it does not exist; an outage is an error."""

    def call(mlflow: MlflowClient) -> Any:
        if isinstance(which, int):
            return none_if_missing(lambda: mlflow.get_model_version(name, str(which)))
        if which == "latest":
            newest = mlflow.search_model_versions(
                f"name = '{name}'", max_results=1, order_by=["version_number DESC"]
            )
            return newest[0] if newest else None
        return none_if_missing(lambda: mlflow.get_model_version_by_alias(name, which))

    entity = with_retries(call, timeout_seconds)
    return _as_record(entity) if entity else None


def require(name: str, which: str | int) -> ModelVersion:
    """Like `find`, but a missing version is an error that says what exists."""
    version = find(name, which)
    if version:
        return version
    latest = find(name, "latest")
    if latest is None:
        models = with_retries(lambda mlflow: mlflow.search_registered_models())
        names = [model.name for model in models]
        hint = suggest(name, names) if names else " The registry is empty: train one first."
        raise InputError(f'No model "{name}" is registered.{hint}')
    newest = f"its newest version is {latest.number}"
    if isinstance(which, int):
        raise InputError(f'"{name}" has no version {which}; {newest}.')
    aliases = with_retries(lambda mlflow: mlflow.get_registered_model(name).aliases)
    hint = suggest(which, sorted(aliases))
    if which == "champion":
        hint = (
            f" To see why none was promoted, run `pixkiln models {shlex.quote(name)} --json`. "
            f"To use that version anyway, give {name}/{latest.number}."
        )
    raise InputError(f'"{name}" has no alias "{which}"; {newest}.{hint}')


def find_by_run(name: str, run_id: str, timeout_seconds: float) -> ModelVersion | None:
    existing = with_retries(lambda mlflow: _versions_of_run(mlflow, name, run_id), timeout_seconds)
    return _as_record(existing[0]) if existing else None


def _versions_of_run(mlflow: MlflowClient, name: str, run_id: str) -> list[Any]:
    return list(mlflow.search_model_versions(f"name = '{name}' AND run_id = '{run_id}'"))


def register(
    name: str,
    run_id: str,
    *,
    model_folder: Path,
    files: list[Path],
    tags: Mapping[str, str],
    timeout_seconds: float,
) -> ModelVersion:
    """Add the run's model as a version, unless that was done already."""
    from pixkiln.tasks.registry.packaging import save_mlflow_model  # Imports pandas.

    all_tags = {**tags, WEIGHTS_TAG: read_card(model_folder).weights_sha256}

    def call(mlflow: MlflowClient) -> Any:
        existing = _versions_of_run(mlflow, name, run_id)
        if existing:
            return existing[0]
        with tempfile.TemporaryDirectory() as scratch:
            packaged = save_mlflow_model(model_folder, Path(scratch))
            mlflow.log_artifacts(run_id, str(packaged), _MLFLOW_MODEL)
        for file in files:
            mlflow.log_artifact(run_id, str(file))
        create_if_missing(lambda: mlflow.create_registered_model(name))
        source = f"{mlflow.get_run(run_id).info.artifact_uri}/{_MLFLOW_MODEL}"
        return mlflow.create_model_version(name, source, run_id, all_tags)

    return _as_record(with_retries(call, timeout_seconds))


def model_folder(version: ModelVersion, timeout_seconds: float = SHORT_TIMEOUT_SECONDS) -> Path:
    """A cached copy of the version's model folder. None of the version's code is downloaded."""
    if WEIGHTS_TAG not in version.tags:
        raise InputError(f"{version.uri} was not registered by pixkiln.")

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            fetched = fetch_model_folder(version, Path(scratch), timeout_seconds)
            shutil.copytree(fetched, folder, dirs_exist_ok=True)

    return cached_folder("models", version.cache_key, fill)


def fetch_model_folder(
    version: ModelVersion, into: Path, timeout_seconds: float = SHORT_TIMEOUT_SECONDS
) -> Path:
    folder = fetch_artifact(version, _MODEL_FOLDER, into, timeout_seconds)
    read_card(folder)  # A damaged folder must not enter the cache.
    return folder


def fetch_artifact(
    version: ModelVersion, path: str, into: Path, timeout_seconds: float = SHORT_TIMEOUT_SECONDS
) -> Path:
    def call(mlflow: MlflowClient) -> Path:
        if has_separate_registry() and not none_if_missing(lambda: mlflow.get_run(version.run_id)):
            return _fetch_beside_source(mlflow, version, path, into)
        return Path(mlflow.download_artifacts(version.run_id, path, str(into)))

    return with_retries(call, timeout_seconds)


def _fetch_beside_source(
    mlflow: MlflowClient, version: ModelVersion, path: str, into: Path
) -> Path:
    """A shared registry also holds versions whose runs are in somebody else's tracking store."""
    source = mlflow.get_model_version_download_uri(version.name, str(version.number))
    uri = f"{source.removesuffix(_MLFLOW_MODEL)}{path}"
    # An address that starts with mlflow-artifacts: means the server that the version is on.
    return Path(download_artifacts(uri, dst_path=str(into), tracking_uri=registry_uri()))


def set_alias(
    version: ModelVersion, alias: str, timeout_seconds: float = SHORT_TIMEOUT_SECONDS
) -> None:
    def call(mlflow: MlflowClient) -> None:
        mlflow.set_registered_model_alias(version.name, alias, str(version.number))

    with_retries(call, timeout_seconds)


def set_tag(
    version: ModelVersion, key: str, value: str, timeout_seconds: float = SHORT_TIMEOUT_SECONDS
) -> None:
    def call(mlflow: MlflowClient) -> None:
        mlflow.set_model_version_tag(version.name, str(version.number), key, value)

    with_retries(call, timeout_seconds)


def make_champion(version: ModelVersion, timeout_seconds: float = SHORT_TIMEOUT_SECONDS) -> None:
    """Aliases have no compare-and-set, so call this under the promotion lock."""
    name = version.name
    champion = find(name, "champion", timeout_seconds)
    if champion and champion.number != version.number:
        set_alias(champion, "previous", timeout_seconds)
    set_alias(version, "champion", timeout_seconds)
    challenger = find(name, "challenger", timeout_seconds)
    if challenger and challenger.number == version.number:
        with_retries(
            lambda mlflow: mlflow.delete_registered_model_alias(name, "challenger"), timeout_seconds
        )


def refresh_snapshot() -> None:
    """Save what the local registry holds now, so that `lookup` can answer without mlflow."""
    if registry_uri() != local_uri() or os.environ.get("MLFLOW_WORKSPACE"):
        return
    if local_database().stat().st_mtime_ns % 10**9 == 0:
        return  # This file system keeps whole seconds only, so a later write could go unnoticed.
    stamp = lookup.database_stamp()
    # Once the file system's clock has ticked, each write is either read below or changes the stamp.
    time.sleep(_CLOCK_TICK_SECONDS)
    lookup.save_snapshot(stamp, with_retries(_cached_versions))


def _cached_versions(mlflow: MlflowClient) -> dict[tuple[str, str | int], ModelVersion]:
    """The versions whose model folder is in the cache, by number and by each of their aliases."""
    versions: dict[tuple[str, str | int], ModelVersion] = {}
    for version in map(_as_record, mlflow.search_model_versions()):
        if cache_entry("models", version.cache_key).exists():
            versions[version.name, version.number] = version
    for model in mlflow.search_registered_models(max_results=1000):
        for alias, number in model.aliases.items():
            aliased = versions.get((model.name, int(number)))
            if aliased:
                versions[model.name, alias] = aliased
    return versions


def _as_record(entity: Any) -> ModelVersion:
    return ModelVersion(
        name=entity.name, number=int(entity.version), run_id=entity.run_id, tags=entity.tags
    )


@dataclass(frozen=True, kw_only=True)
class ListedVersion(ModelVersion):
    """A version, with its aliases and the time of its registration."""

    aliases: list[str]
    registered: datetime


def model_names() -> list[str]:
    models = with_retries(lambda mlflow: list(_all_pages(mlflow.search_registered_models)))
    return sorted(model.name for model in models)


def list_versions(name: str) -> list[ListedVersion]:
    """The newest first. A name that is not registered has none."""

    def call(mlflow: MlflowClient) -> list[ListedVersion]:
        entities = list(_all_pages(partial(mlflow.search_model_versions, f"name = '{name}'")))
        # A search does not return the aliases.
        aliases = mlflow.get_registered_model(name).aliases if entities else {}
        return [_as_listed(entity, aliases) for entity in entities]

    return sorted(with_retries(call), key=lambda version: -version.number)


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search(max_results=_PAGE_SIZE)
    yield from page
    while page.token:
        page = search(max_results=_PAGE_SIZE, page_token=page.token)
        yield from page


def _as_listed(entity: Any, aliases: dict[str, str]) -> ListedVersion:
    number = int(entity.version)
    return ListedVersion(
        name=entity.name,
        number=number,
        run_id=entity.run_id,
        tags=entity.tags,
        aliases=sorted(alias for alias, target in aliases.items() if int(target) == number),
        registered=datetime.fromtimestamp(entity.creation_timestamp / 1000, UTC),
    )
