"""The registry of models: finding, reading and adding versions, and changing the champion."""

import json
import os
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pixkiln.model_zoo.card import ModelCard, read_card
from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.config.parameters import MODEL_NAME
from pixkiln.tasks.data.manifest import MANIFEST_FILE, Entry, read_manifest, used
from pixkiln.tasks.registry import lookup
from pixkiln.tasks.registry.address import (
    has_separate_registry,
    local_database,
    local_uri,
    registry_uri,
)
from pixkiln.tasks.registry.champions import (
    GATE,
    Cause,
    Change,
    change_tag,
    full_history,
    recorded_changes,
)
from pixkiln.tasks.registry.connection import (
    SHORT_TIMEOUT_SECONDS,
    create_if_missing,
    none_if_missing,
    transferring,
    with_retries,
)
from pixkiln.tasks.registry.lock import promotion_lock
from pixkiln.tasks.registry.version import (
    CHANGE_TAG_PREFIX,
    VERDICT_TAG,
    WEIGHTS_TAG,
    ListedVersion,
    ModelSummary,
    ModelVersion,
    number_of,
)
from pixkiln.tasks.runtime.home import cache_entry, cached_folder
from pixkiln.tasks.storage.base import in_deployment

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")

_REFERENCE = re.compile(
    rf"(?:models:/)?(?P<name>{MODEL_NAME})(?:@(?P<alias>[\w-]+)|/(?P<number>\d+|latest))?"
)
_MLFLOW_MODEL = "model"
_MODEL_FOLDER = f"{_MLFLOW_MODEL}/artifacts/model"
_CLOCK_TICK_SECONDS = 0.02
_PAGE_SIZE = 1000  # The most models that MLflow returns at once.


def parse_reference(reference: str) -> tuple[str, str | int] | None:
    """The model's name, and an alias or a number. None if the text is a path."""
    match = _REFERENCE.fullmatch(reference)
    if not match:
        return None
    selector = match["alias"] or match["number"] or "champion"
    return match["name"], int(selector) if selector.isdigit() else selector


@dataclass(frozen=True)
class Registry:
    """The MLflow registry that the environment names. The first request to it imports mlflow."""

    timeout_seconds: float = SHORT_TIMEOUT_SECONDS
    """How long a request waits for an outage to end."""

    # Finding versions

    def resolve(self, reference: str) -> tuple[ModelVersion, Path] | None:
        """The version that a user's text names, and its folder. None if the text is a path.

        This needs no mlflow if the folder is in the cache.
        """
        parsed = parse_reference(reference)
        if parsed is None:
            return None
        name, which = parsed
        cached = lookup.find_cached(name, which)
        if cached:
            return cached

        is_also_a_folder = not in_deployment.get() and Path(reference).is_dir()
        version = self.find(name, which) if is_also_a_folder else self.require(name, which)
        if version is None:
            return None
        folder = self.model_folder(version)
        self.refresh_snapshot()
        return version, folder

    def find(self, name: str, which: str | int) -> ModelVersion | None:
        """By alias, by number, or "latest". None if it does not exist; an outage is an error."""

        def call(mlflow: "MlflowClient") -> Any:
            if isinstance(which, int):
                return none_if_missing(lambda: mlflow.get_model_version(name, str(which)))
            if which == "latest":
                newest = mlflow.search_model_versions(
                    f"name = '{name}'", max_results=1, order_by=["version_number DESC"]
                )
                return newest[0] if newest else None
            return none_if_missing(lambda: mlflow.get_model_version_by_alias(name, which))

        entity = self._request(call)
        return _as_record(entity) if entity else None

    def require(self, name: str, which: str | int) -> ModelVersion:
        """Like `find`, but a missing version is an error that says what exists."""
        version = self.find(name, which)
        if version:
            return version
        latest = self.find(name, "latest")
        if latest is None:
            names = self.model_names()
            hint = suggest(name, names) if names else " The registry is empty: train one first."
            raise InputError(f'No model "{name}" is registered.{hint}')
        newest = f"its newest version is {latest.number}"
        if isinstance(which, int):
            raise InputError(f'"{name}" has no version {which}; {newest}.')
        aliases = self._model(name).aliases
        hint = suggest(which, sorted(aliases))
        if which == "champion" and "pending" in aliases:
            hint = (
                f" Version {aliases['pending']} waits for approval. To approve it, run: "
                f"pixkiln promote {shlex.quote(name)} pending, or use the form of promote/version."
            )
        elif which == "champion":
            hint = (
                f" To use that version anyway, give {name}/{latest.number}. Its report says why it "
                f"was not promoted, and so does `pixkiln models {shlex.quote(name)} --json`."
            )
        raise InputError(f'"{name}" has no alias "{which}"; {newest}.{hint}')

    def find_by_run(self, name: str, run_id: str) -> ModelVersion | None:
        return self._request(lambda mlflow: _version_of_run(mlflow, name, run_id))

    def find_by_weights(self, sha256: str) -> ModelVersion | None:
        """A version of any model that has these weights."""
        if not sha256.isalnum():  # It comes from a model card, and goes into a query.
            return None
        query = f"tags.`{WEIGHTS_TAG}` = '{sha256}'"
        return self._request(lambda mlflow: _first_version(mlflow, query))

    def model_names(self) -> list[str]:
        models = self._request(lambda mlflow: list(_all_pages(mlflow.search_registered_models)))
        return sorted(model.name for model in models)

    def list_versions(self, name: str) -> list[ListedVersion]:
        """The newest first. A name that is not registered has none."""

        def call(mlflow: "MlflowClient") -> list[ListedVersion]:
            entities = list(_all_pages(partial(mlflow.search_model_versions, f"name = '{name}'")))
            # A search does not return the aliases.
            aliases = mlflow.get_registered_model(name).aliases if entities else {}
            return [_as_listed(entity, aliases) for entity in entities]

        return sorted(self._request(call), key=lambda version: -version.number)

    def history(self, name: str) -> list[Change]:
        """Each change of the model's champion, oldest first."""
        versions = self.list_versions(name)
        return full_history(self._model(name).tags, versions) if versions else []

    def summaries(self) -> list[ModelSummary]:
        """Each model that pixkiln has made. Its older versions are not read, however many."""
        found = self._request(lambda mlflow: list(_all_pages(mlflow.search_registered_models)))
        summaries = []
        for model in found:
            known = {int(entity.version): entity for entity in model.latest_versions or ()}
            has_history = any(key.startswith(CHANGE_TAG_PREFIX) for key in model.tags)
            if not any(has_history or WEIGHTS_TAG in entity.tags for entity in known.values()):
                continue
            champion = None
            if number := int(model.aliases.get("champion", 0)):
                entity = known.get(number) or self._request(partial(_entity, model.name, number))
                champion = _as_listed(entity, model.aliases)
            summary = ModelSummary(
                name=model.name,
                newest=_as_listed(known[max(known)], model.aliases),
                champion=champion,
                champion_since=full_history(model.tags, [champion])[-1].time if champion else None,
                pending=int(model.aliases.get("pending", 0)) or None,
            )
            summaries.append(summary)
        return summaries

    # Reading a version's files

    def model_folder(self, version: ModelVersion) -> Path:
        """A cached copy of the version's model folder. None of the version's code is downloaded."""
        if WEIGHTS_TAG not in version.tags:
            raise InputError(f"{version.uri} was not registered by pixkiln.")

        # Not a hard link into a local store: damage to the cache would then reach the original.
        def fill(folder: Path) -> None:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                for file in list(self.fetch_model_folder(version, Path(scratch)).iterdir()):
                    file.rename(folder / file.name)

        return cached_folder("models", version.cache_key, fill)

    def card(self, version: ModelVersion) -> ModelCard:
        return read_card(self.model_folder(version))

    def manifest(self, version: ModelVersion) -> list[Entry]:
        """The entries of the dataset that the version was trained on."""
        with tempfile.TemporaryDirectory() as scratch:
            return list(read_manifest(self.fetch_artifact(version, MANIFEST_FILE, Path(scratch))))

    def labels(self, version: ModelVersion) -> dict[bytes, str]:
        """Each image's label when the version was trained, by the image's digest."""
        return {entry.digest: entry.label for entry in used(self.manifest(version))}

    def fetch_model_folder(self, version: ModelVersion, into: Path) -> Path:
        folder = self.fetch_artifact(version, _MODEL_FOLDER, into)
        read_card(folder)  # A damaged folder must not enter the cache.
        return folder

    def fetch_artifact(self, version: ModelVersion, path: str, into: Path) -> Path:
        def call(mlflow: "MlflowClient") -> Path:
            run_id = version.run_id
            if has_separate_registry() and not none_if_missing(lambda: mlflow.get_run(run_id)):
                return _fetch_beside_source(mlflow, version, path, into)
            with transferring():
                return Path(mlflow.download_artifacts(run_id, path, str(into)))

        return self._request(call)

    # Changing the registry

    def register(
        self, name: str, run_id: str, *, model: Path, files: list[Path], tags: Mapping[str, str]
    ) -> ModelVersion:
        """Add the run's model folder as a version, unless that was done already."""
        from pixkiln.tasks.registry.packaging import save_mlflow_model  # Imports pandas.

        all_tags = {**tags, WEIGHTS_TAG: read_card(model).weights_sha256}

        def call(mlflow: "MlflowClient") -> ModelVersion:
            existing = _version_of_run(mlflow, name, run_id)
            if existing:
                return existing
            with tempfile.TemporaryDirectory() as scratch, transferring():
                packaged = save_mlflow_model(model, Path(scratch))
                mlflow.log_artifacts(run_id, str(packaged), _MLFLOW_MODEL)
                for file in files:
                    mlflow.log_artifact(run_id, str(file))
            create_if_missing(lambda: mlflow.create_registered_model(name))
            source = f"{mlflow.get_run(run_id).info.artifact_uri}/{_MLFLOW_MODEL}"
            return _as_record(mlflow.create_model_version(name, source, run_id, all_tags))

        return self._request(call)

    def promote(
        self,
        version: ModelVersion,
        expected_champion: ModelVersion | None,
        *,
        to: Literal["champion", "challenger", "pending"] = "champion",
        tags: Mapping[str, str] | None = None,
        reason: str = "",
    ) -> bool:
        """Give the version an alias and tags. False if another version is the champion by now."""
        with self.lock(version.name):
            champion = self.find(version.name, "champion")
            if number_of(champion) != number_of(expected_champion):
                return False
            if to == "champion":
                self.make_champion(version, Cause(asked_for=GATE, by=GATE, reason=reason))
            else:
                self.set_aside(version, to)
            self.set_tags(version, tags or {})
        return True

    def lock(self, name: str) -> AbstractContextManager[None]:
        """Inside this, no other process changes the model's champion. A new name is registered."""
        return promotion_lock(name, self.timeout_seconds)

    def make_champion(self, version: ModelVersion, cause: Cause | None = None) -> None:
        """For a caller that holds the `lock`. The champion so far becomes `previous`."""
        name = version.name
        self.finish_change(name)
        champion, changes = self._recorded(name)
        if champion == version.number:
            self._remove_aliases(name, champion, "challenger", "pending")
            return
        cause = cause or Cause(asked_for=version.number)
        change = Change(**vars(cause), version=version.number, replaced=champion, is_finished=False)
        self._write_change(name, max(changes, default=0) + 1, change)
        self._set_alias(name, version.number, "champion")
        self.finish_change(name)

    def finish_change(self, name: str) -> Change | None:
        """For a caller that holds the `lock`. Returns the change that was unfinished, if any."""
        _, changes = self._recorded(name)
        position = max(changes, default=0)
        change = changes.get(position)
        if change is None or change.is_finished:
            return None
        if change.replaced and self.find(name, change.replaced):
            self._set_alias(name, change.replaced, "previous")
        self._remove_aliases(name, change.version, "challenger", "pending")
        if change.kind == "approval":
            self._mark_approved(self.require(name, change.version), change.by)
        self._write_change(name, position, replace(change, is_finished=True))
        return change

    def set_aside(self, version: ModelVersion, alias: Literal["challenger", "pending"]) -> None:
        """For a caller that holds the `lock`. A version has at most one of these aliases."""
        self._set_alias(version.name, version.number, alias)
        other = "pending" if alias == "challenger" else "challenger"
        self._remove_aliases(version.name, version.number, other)

    def set_tags(self, version: ModelVersion, tags: Mapping[str, str]) -> None:
        def call(mlflow: "MlflowClient") -> None:
            for key, value in tags.items():
                mlflow.set_model_version_tag(version.name, str(version.number), key, value)

        self._request(call)

    def refresh_snapshot(self) -> None:
        """Save what the local registry holds now, so that `lookup` can answer without mlflow."""
        if registry_uri() != local_uri() or os.environ.get("MLFLOW_WORKSPACE"):
            return
        if local_database().stat().st_mtime_ns % 10**9 == 0:
            return  # This file system keeps whole seconds, so a later write could go unnoticed.
        stamp = lookup.database_stamp()
        # Once the file system's clock has ticked, each write is read below or changes the stamp.
        time.sleep(_CLOCK_TICK_SECONDS)
        lookup.save_snapshot(stamp, self._request(_cached_versions))

    def _recorded(self, name: str) -> tuple[int | None, dict[int, Change]]:
        """The champion's number, and the changes that led to it."""
        model = self._model(name)
        champion = int(model.aliases["champion"]) if "champion" in model.aliases else None
        return champion, recorded_changes(model.tags, champion)

    def _mark_approved(self, version: ModelVersion, by: str | None) -> None:
        verdict = json.loads(version.tags.get(VERDICT_TAG, "{}"))
        if verdict.get("pending"):
            reason = f"Approved by {by}. {verdict['reason']}"
            verdict |= {"promoted": True, "pending": False, "reason": reason}
            self.set_tags(version, {VERDICT_TAG: json.dumps(verdict)})

    def _write_change(self, name: str, position: int, change: Change) -> None:
        key, value = change_tag(position), change.to_json()
        self._request(lambda mlflow: mlflow.set_registered_model_tag(name, key, value))

    def _set_alias(self, name: str, number: int, alias: str) -> None:
        self._request(lambda mlflow: mlflow.set_registered_model_alias(name, alias, str(number)))

    def _remove_aliases(self, name: str, number: int, *aliases: str) -> None:
        def call(mlflow: "MlflowClient") -> None:
            for alias, holder in mlflow.get_registered_model(name).aliases.items():
                if alias in aliases and int(holder) == number:
                    mlflow.delete_registered_model_alias(name, alias)

        self._request(call)

    def _model(self, name: str) -> Any:
        return self._request(lambda mlflow: mlflow.get_registered_model(name))

    def _request(self, call: Callable[["MlflowClient"], T]) -> T:
        return with_retries(call, self.timeout_seconds)


def _entity(name: str, number: int, mlflow: "MlflowClient") -> Any:
    return mlflow.get_model_version(name, str(number))


def _version_of_run(mlflow: "MlflowClient", name: str, run_id: str) -> ModelVersion | None:
    return _first_version(mlflow, f"name = '{name}' AND run_id = '{run_id}'")


def _first_version(mlflow: "MlflowClient", query: str) -> ModelVersion | None:
    found = mlflow.search_model_versions(query)
    return _as_record(found[0]) if found else None


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search(max_results=_PAGE_SIZE)
    yield from page
    while page.token:
        page = search(max_results=_PAGE_SIZE, page_token=page.token)
        yield from page


def _fetch_beside_source(
    mlflow: "MlflowClient", version: ModelVersion, path: str, into: Path
) -> Path:
    """A shared registry also holds versions whose runs are in somebody else's tracking store."""
    from mlflow.artifacts import download_artifacts

    source = mlflow.get_model_version_download_uri(version.name, str(version.number))
    uri = f"{source.removesuffix(_MLFLOW_MODEL)}{path}"
    # An address that starts with mlflow-artifacts: means the server that the version is on.
    with transferring():
        return Path(download_artifacts(uri, dst_path=str(into), tracking_uri=registry_uri()))


def _cached_versions(mlflow: "MlflowClient") -> dict[tuple[str, str | int], ModelVersion]:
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


def _as_listed(entity: Any, aliases: dict[str, str]) -> ListedVersion:
    version = _as_record(entity)
    return ListedVersion(
        **vars(version),
        aliases=sorted(alias for alias, number in aliases.items() if int(number) == version.number),
        registered=datetime.fromtimestamp(entity.creation_timestamp / 1000, UTC),
    )
