"""What `pixkiln models` prints."""

import re
from typing import Any

from pixkiln.deployments.cli.options import format_columns, show
from pixkiln.tasks.config.parameters import MODEL_NAME
from pixkiln.tasks.evaluation.gate import Verdict
from pixkiln.tasks.registry.champions import Change
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import (
    ACCURACY_TAG,
    COMMAND_TAG,
    DATASET_TAG,
    RECIPE_TAG,
    VERDICT_TAG,
    WEIGHTS_TAG,
    ListedVersion,
)

Record = dict[str, Any]

_DIGEST_CHARACTERS = 8


def show_models(json: bool) -> None:
    """A shared registry may also hold models that pixkiln did not make. They are left out."""
    registry = Registry()
    records = []
    for name in registry.model_names():
        versions = registry.list_versions(name) if re.fullmatch(MODEL_NAME, name) else []
        if any(WEIGHTS_TAG in version.tags for version in versions):
            records.append(_model_record(name, versions))

    table: list[list[object]] = [["model", "versions", "champion", "accuracy"]]
    for record in records:
        champion = record["champion"] or "-"
        table.append([record["name"], record["versions"], champion, _percent(record["accuracy"])])
    lines = format_columns(table) if records else ["No model is registered yet."]
    show(json, {"models": records}, *lines)


def show_versions(name: str, json: bool) -> None:
    registry = Registry()
    registry.require(name, "latest")
    records = [_version_record(version) for version in registry.list_versions(name)]
    table = [["version", "aliases", "accuracy", "registered", "data", "recipe", "command"]]
    table += [_version_row(record) for record in records]
    history = [_change_record(change) for change in registry.history(name)]
    lines = format_columns(table)
    if any(change["time"] for change in history):
        changes = [["champion", "since", "by", "reason"], *map(_change_row, history)]
        lines += ["", *format_columns(changes)]
    show(json, {"name": name, "versions": records, "history": history}, *lines)


def _change_record(change: Change) -> Record:
    return {
        "version": change.version,
        "by": change.by,
        "reason": change.reason,
        "time": change.time and change.time.isoformat(timespec="seconds"),
        "kind": change.kind,
    }


def _change_row(record: Record) -> list[str]:
    return [str(record[key] or "-") for key in ("version", "time", "by", "reason")]


def _model_record(name: str, versions: list[ListedVersion]) -> Record:
    champion = next((version for version in versions if "champion" in version.aliases), None)
    return {
        "name": name,
        "versions": len(versions),
        "champion": champion.number if champion else None,
        "accuracy": _accuracy(champion) if champion else None,
    }


def _version_record(version: ListedVersion) -> Record:
    verdict = version.tags.get(VERDICT_TAG)
    return {
        "version": version.number,
        "aliases": version.aliases,
        "accuracy": _accuracy(version),
        "registered": version.registered.isoformat(timespec="seconds"),
        "dataset_digest": version.tags.get(DATASET_TAG),
        "recipe": version.tags.get(RECIPE_TAG),
        "command": version.tags.get(COMMAND_TAG) or None,
        "reason": Verdict.from_json(verdict).reason if verdict else None,
    }


def _version_row(record: Record) -> list[str]:
    cells = [
        str(record["version"]),
        ",".join(record["aliases"]),
        _percent(record["accuracy"]),
        record["registered"].partition("T")[0],
        (record["dataset_digest"] or "")[:_DIGEST_CHARACTERS],
        record["recipe"],
        record["command"],
    ]
    return [cell or "-" for cell in cells]


def _accuracy(version: ListedVersion) -> float | None:
    stored = version.tags.get(ACCURACY_TAG)
    return float(stored) if stored else None


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"
